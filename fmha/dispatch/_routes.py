"""The cache of dispatch, so that a repeated call costs one dictionary look-up."""

from __future__ import annotations

import inspect
import re
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fmha._core import ops
from fmha._core.binding import BoundBackward, BoundForward
from fmha._core.capability import Call
from fmha._core.geometry import Geometry
from fmha._core.inputs import Bias, Inputs, InputsFp8, ScaleShift
from fmha._core.mask import MaskPart, MaskSpec
from fmha._core.ops import AttentionOpBase, BwOpType, FwOpType
from fmha._core.target import target_of
from fmha.dispatch import _failures, _growing, _registry
from fmha.dispatch._decision import Decision
from fmha.dispatch._order import FALLBACK
from fmha.dispatch._selection import Selection, dropout_generator
from fmha.native import BuildError

_CAPACITY = 2048


class Options(NamedTuple):
    """The arguments of a call that are not tensors."""

    p: float
    scale: float | None
    output_dtype: torch.dtype | None
    is_partial: bool
    forward: FwOpType | None
    backward: BwOpType | None
    overrides: str
    softcap: float | None = None
    is_traced: bool = False

    def inputs(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_bias: Bias,
        scale_shift: ScaleShift | None = None,
        slopes: torch.Tensor | None = None,
    ) -> Inputs:
        modifiers: dict[str, Any] = {"softcap": self.softcap, "alibi_slopes": slopes}
        if scale_shift is None:
            return Inputs(query, key, value, attn_bias, *self[:4], **modifiers)
        return InputsFp8(query, key, value, attn_bias, *self[:4], *scale_shift, **modifiers)


@dataclass(slots=True)
class Route:
    """All that can be worked out from a call's signature."""

    decision: Decision
    options: Options
    forward: FwOpType
    backward: BwOpType | None
    geometry: Geometry
    scale: float
    softcap: float | None
    p: float
    kernel_dtype: torch.dtype
    output_dtype: torch.dtype
    deterministic: bool
    uses_apply: bool  # An op overrides `apply`, so `run` cannot be called directly.
    has_second_derivatives: bool
    device_index: int | None  # Set only where another GPU could be the current one.
    classifies: bool  # Both ops get a dense mask's tiles, so that it is read once and not kept.
    sums_repeats: bool  # The backward gives an expanded key or value the sum over its repeats.
    kind: _failures.Kind
    forced: frozenset[str]  # The directions whose op may not be replaced.
    is_abandoned: bool = False  # One of its ops failed to build.
    # Filled in by the first call, and the second by the strides that the backward meets.
    bound_forward: BoundForward | None = None
    bound_backwards: dict[tuple[object, ...], BoundBackward] = field(default_factory=dict)


_routes: dict[tuple[object, ...], Route] = {}
_warned: set[frozenset[str]] = set()
ops.change_listeners.append(_routes.clear)


def find_route(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: Bias,
    mask: MaskSpec,
    options: Options,
    needs_gradient: bool,
    scale_shift: ScaleShift | None = None,
    slopes: torch.Tensor | None = None,
    per_head: bool = False,
) -> Route:
    """Validates and dispatches a call, unless one with the same signature came before."""
    layout, band, dense, bias, tiles, ranges = mask
    # fmt: off
    signature = (
        query.shape, query.stride(), query.dtype, query.device,
        key.shape, key.stride(), key.dtype, key.device,
        value.shape, value.stride(), value.dtype, value.device,
        type(attn_bias), band,
        layout and (layout.q_start.shape, layout.max_q, layout.max_k, layout.page_size,
                    layout.kind._name_, layout.k_start is layout.q_start),
        dense is not None and (dense.shape, dense.stride()),
        bias is not None and (bias.shape, bias.stride(), bias.dtype, bias.requires_grad),
        tiles and (tiles.by_query.shape, tiles.by_query.stride()),
        ranges and (ranges.start.shape, ranges.start.stride()),
        slopes is not None and slopes.shape,
        scale_shift and (scale_shift[0].stride(), scale_shift[1].stride()),
        options, needs_gradient, per_head, torch._C._get_deterministic_algorithms(),
    )
    # fmt: on
    try:
        return _routes[signature]
    except (KeyError, TypeError):  # An option that cannot be hashed fails validation below.
        pass
    inputs = options.inputs(query, key, value, attn_bias, scale_shift, slopes)
    route = new_route(inputs, mask, options, needs_gradient, per_head)
    # An op's own not_supported_reasons may look at anything, not only at the signature.
    if not any(op._overrides_reasons for op, _ in route.decision.candidates):
        if len(_routes) >= _CAPACITY:
            _routes.clear()
        _routes[signature] = route
    return route


def new_route(
    inputs: Inputs, mask: MaskSpec, options: Options, needs_gradient: bool, per_head: bool = False
) -> Route:
    inputs._check_arguments()
    geometry = Geometry.of(inputs.query, inputs.key, inputs.value, per_head)
    problem = inputs._problem(geometry, mask)
    _growing.remember(problem)
    needs_bias_grad = needs_gradient and mask.needs_gradient
    call = Call(inputs, problem, target_of(inputs.device), needs_bias_grad, options.is_traced)
    selection = Selection(call, options.forward, options.backward, options.overrides)
    decision = selection.decide(needs_gradient)
    forward, backward = decision.forward, decision.backward
    if forward is None:
        raise selection.refusal("forward")
    if needs_gradient and backward is None:
        pins_its_own = inputs.p and dropout_generator(forward) is None
        if selection.is_forced("backward") or not pins_its_own:
            raise selection.refusal("backward")
    _warn_of_fallback(selection, decision)
    has_many_gpus = inputs.query.is_cuda and torch.cuda.device_count() > 1
    return Route(
        decision=decision,
        options=options,
        forward=forward,
        backward=backward,
        geometry=geometry,
        scale=problem.scale,
        softcap=problem.softcap,
        p=problem.p,
        kernel_dtype=problem.out_dtype,
        output_dtype=inputs.get_output_dtype(),
        deterministic=problem.deterministic,
        uses_apply=any(op._overrides_apply for op in (forward, backward) if op),
        has_second_derivatives=backward is not None and backward._DIFFERENTIABLE,
        device_index=inputs.device.index if has_many_gpus else None,
        classifies=mask.dense is not None
        and inputs.query.is_cuda
        and not geometry.is_empty
        and all(op and MaskPart.TILES in op.SUPPORTED_MASK_PARTS for op in (forward, backward)),
        sums_repeats=geometry.sums_repeats,
        kind=_failures.kind_of(call),
        forced=frozenset(filter(selection.is_forced, ("forward", "backward"))),
    )


def abandon(route: Route, op: type[AttentionOpBase], error: BuildError) -> None:
    """After this, dispatch finds another op in place of `op`. Raises `error` if that was forced."""
    if op._DIRECTION in route.forced:
        raise error
    pass_over(op, route.kind, error)
    route.is_abandoned = True
    # Other routes stay: their kernels may have been built, and their backwards are still to come.
    for signature, other in list(_routes.items()):
        if other is route:
            _routes.pop(signature, None)


def pass_over(op: type[AttentionOpBase], kind: _failures.Kind, error: BuildError) -> None:
    """Keeps `op` from further calls of this kind, with one warning for each backend."""
    _failures.remember(op, kind, error)
    _warn_once(
        frozenset(["build", _registry.backend_name(op)]),
        f"fmha could not build a kernel of {op.NAME}, so the next backend runs such calls, "
        f"perhaps more slowly: {error}",
    )


def _warn_of_fallback(selection: Selection, decision: Decision) -> None:
    """Once for each set of reasons, when a GPU lands on the slow backend unasked."""
    if not decision.target.is_gpu or selection.call.problem.q.numel() == 0:
        return
    for op in (decision.forward, decision.backward):
        if op and _registry.backend_name(op) == FALLBACK and not selection.is_forced(op._DIRECTION):
            why = "".join(
                f"\n  {other.NAME}: {'; '.join(reasons)}"
                for other, reasons in decision.passed_over
                if other._DIRECTION == op._DIRECTION
            )
            # As a cache grows, so does a length that a reason names, and the ops change places.
            _warn_once(
                frozenset(re.sub(r"\b\d+\b", "", why).splitlines()),
                f"fmha is running {op.NAME} on the GPU, which is correct but slow, because:"
                f"{why}\nfmha.explain(query, key, value, ...) shows the whole decision.",
            )
            return


def _warn_once(topic: frozenset[str], message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=_level_of_caller())


def _level_of_caller() -> int:
    """The `stacklevel` at which a warning names the line that called fmha."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and frame.f_back.f_globals.get("__name__", "")[:5] == "fmha.":
        level, frame = level + 1, frame.f_back
    return level
