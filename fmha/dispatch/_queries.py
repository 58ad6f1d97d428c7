"""Dispatch on an `Inputs`, under the names that xFormers' ``fmha.dispatch`` has."""

from __future__ import annotations

from collections import deque

import torch

from fmha._core.capability import Call
from fmha._core.geometry import Geometry
from fmha._core.inputs import Inputs
from fmha._core.mask import MaskSpec
from fmha._core.ops import AttentionOpBase, BwOpType, FwOpType
from fmha._core.target import target_of
from fmha.dispatch import _failures, _registry
from fmha.dispatch._overrides import state
from fmha.dispatch._routes import Options, Route, new_route, pass_over
from fmha.dispatch._selection import Selection, dropout_generator, lse_reasons
from fmha.native import BuildError

_use_fa3 = True


def route_of(inputs: Inputs, op: FwOpType | None, needs_gradient: bool) -> Route:
    scalars = (inputs.p, inputs.scale, inputs.output_dtype, inputs.is_partial)
    options = Options(*scalars, *_registry.requested_ops(op), state.text, inputs.softcap)
    return new_route(inputs, inputs._lower_mask(), options, needs_gradient)


def choose_backward(
    inputs: Inputs,
    mask: MaskSpec,
    op: BwOpType | None,
    lse_is_packed: bool | None,
    replaces: BwOpType | None = None,
) -> BwOpType:
    """With `replaces`, the op must repeat any dropout as that one would have."""
    selection = _backward_selection(inputs, mask, op)

    def more_reasons(op: type[AttentionOpBase]) -> list[str]:
        reasons = [] if lse_is_packed is None else lse_reasons(op, selection.call, lse_is_packed)
        if replaces and inputs.p and dropout_generator(op) != dropout_generator(replaces):
            reasons.append(f"cannot repeat the dropout of {replaces.NAME}")
        return reasons

    chosen = selection.choose("backward", more_reasons)
    if chosen is None:
        raise selection.refusal("backward")
    return chosen


def replace_backward(
    inputs: Inputs, op: BwOpType, lse_is_packed: bool, error: BuildError
) -> BwOpType:
    """The next backward op after `op`, which failed to build. Raises `error` if that was forced."""
    with torch.enable_grad():  # So that the lowered bias tells whether it needs a gradient.
        mask = inputs._lower_mask()
    selection = _backward_selection(inputs, mask, None)
    # Only its own forward knows the dropout of an op in xFormers' style.
    if selection.is_forced("backward") or (inputs.p and dropout_generator(op) is None):
        raise error
    pass_over(op, _failures.kind_of(selection.call), error)
    return choose_backward(inputs, mask, None, lse_is_packed, op)


def _backward_selection(inputs: Inputs, mask: MaskSpec, op: BwOpType | None) -> Selection:
    geometry = Geometry.of(inputs.query, inputs.key, inputs.value, per_head=True)
    problem = inputs._problem(geometry, mask)
    call = Call(inputs, problem, target_of(inputs.device), mask.needs_gradient)
    return Selection(call, None, op, state.text)


def _dispatch_fw(inp: Inputs, needs_gradient: bool) -> FwOpType:
    """The forward op for `inp`, or `NotImplementedError`."""
    return route_of(inp, None, needs_gradient).forward


def _dispatch_bw(inp: Inputs, varlen_lse_packed: bool | None = None) -> BwOpType:
    """The backward op for `inp`, or `NotImplementedError`."""
    return choose_backward(inp, inp._lower_mask(), None, varlen_lse_packed)


def _dispatch_fw_priority_list(inp: Inputs, needs_gradient: bool) -> deque[FwOpType]:
    """The forward ops that are tried on the device of `inp`, in order."""
    tried, _ = _registry.ordered(target_of(inp.device), inp.to_problem())
    return deque(backend.forward for backend in tried if backend.forward)


def fa3_available() -> bool:
    return _registry.resolve("flash3")[0].is_available()  # type: ignore[union-attr]


def _get_use_fa3() -> bool:
    return _use_fa3


def _set_use_fa3(use_flash_attention3: bool) -> None:
    """Kept for programs that call it. `fmha.flash3` is only an alias, so it changes no decision."""
    global _use_fa3
    _use_fa3 = use_flash_attention3
