"""Dispatch on an `Inputs`, under the names that xFormers' ``fmha.dispatch`` has."""

from collections import deque
from typing import Any

from fmha._ops.base import BwOpType, FwOpType
from fmha._ops.capability import Question
from fmha._ops.xformers.inputs import Inputs
from fmha._spec.request import Request
from fmha._spec.target import target_of
from fmha.dispatch import _registry
from fmha.dispatch._overrides import state
from fmha.dispatch._selection import Selection

_use_fa3 = True


def _decision(inputs: Inputs, **fields: Any) -> Any:
    problem = inputs.to_problem()
    request = Request(inputs.p, overrides=state.text, **fields)
    trains_bias = request.needs_gradient and problem.mask.needs_gradient
    question = Question(inputs, problem, target_of(inputs.device), trains_bias)
    return Selection(question, request).insist()


def _dispatch_fw(inp: Inputs, needs_gradient: bool) -> FwOpType:
    """The forward op for `inp`, or `NotImplementedError`."""
    return _decision(inp, needs_gradient=needs_gradient).forward


def _dispatch_bw(inp: Inputs, varlen_lse_packed: bool | None = None) -> BwOpType:
    """The backward op for `inp`, or `NotImplementedError`."""
    flags = {"needs_gradient": True, "is_backward": True, "has_packed_lse": varlen_lse_packed}
    return _decision(inp, **flags).backward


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
