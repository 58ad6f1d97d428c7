"""Dispatch on an `Inputs`, under the names that xFormers' ``fmha.dispatch`` has."""

from __future__ import annotations

from collections import deque

from fmha._core.capability import Call
from fmha._core.geometry import Geometry
from fmha._core.inputs import Inputs
from fmha._core.mask import MaskSpec
from fmha._core.ops import BwOpType, FwOpType
from fmha._core.target import target_of
from fmha.dispatch import _registry
from fmha.dispatch._overrides import state
from fmha.dispatch._routes import Options, Route, new_route
from fmha.dispatch._selection import Selection, lse_reasons

_use_fa3 = True


def route_of(inputs: Inputs, op: FwOpType | None, needs_gradient: bool) -> Route:
    scalars = (inputs.p, inputs.scale, inputs.output_dtype, inputs.is_partial)
    options = Options(*scalars, *_registry.requested_ops(op), state.text, inputs.softcap)
    return new_route(inputs, inputs._lower_mask(), options, needs_gradient)


def choose_backward(
    inputs: Inputs, mask: MaskSpec, op: BwOpType | None, lse_is_packed: bool | None
) -> BwOpType:
    problem = inputs._problem(Geometry.of(inputs.query, inputs.key, inputs.value), mask)
    call = Call(inputs, problem, target_of(inputs.device), mask.needs_gradient)
    selection = Selection(call, None, op, state.text)
    chosen = selection.choose(
        "backward", lambda op: [] if lse_is_packed is None else lse_reasons(op, call, lse_is_packed)
    )
    if chosen is None:
        raise selection.refusal("backward")
    return chosen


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
