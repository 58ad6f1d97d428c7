"""Asks a route's ops, once, for the launches that `fmha._core.binding` describes."""

from __future__ import annotations

import torch

from fmha._autograd.direct import problem_of
from fmha._core.binding import BoundBackward, BoundForward
from fmha._core.geometry import Heads
from fmha._core.mask import MaskSpec
from fmha._core.ops import AttentionOpBase
from fmha._core.problem import BackwardInputs
from fmha.dispatch._routes import Route

Tensor = torch.Tensor
_KEPT_BACKWARDS = 8


def _declines(*_: object) -> None:
    return None


def _may_bind(route: Route, op: type[AttentionOpBase], mask: MaskSpec) -> bool:
    # A subclass that replaces `run` alone means something else than its parent's `_bind`.
    owner = next(base for base in op.__mro__ if "run" in vars(base))
    return (
        "_bind" in vars(owner)
        and mask.is_positional
        and route.geometry.heads is not Heads.DISTINCT
        and not route.geometry.is_empty
    )


def bind_forward(
    route: Route, query: Tensor, key: Tensor, value: Tensor, mask: MaskSpec, seed: Tensor | None
) -> BoundForward:
    launch = None
    if _may_bind(route, route.forward, mask):
        problem = problem_of(route, query, key, value, mask, seed)
        launch = route.forward._bind(problem, route.geometry, route.backward is not None)
    route.bound_forward = launch = launch or _declines
    return launch


def bind_backward(
    route: Route,
    strides: tuple[object, ...],
    tensors: tuple[Tensor, ...],
    mask: MaskSpec,
    seed: Tensor | None,
) -> BoundBackward:
    """`strides` are those of the `tensors`: hooks on saved tensors may change even the inputs'."""
    query, key, value, out, lse, grad_out = tensors
    op, geometry, launch = route.backward, route.geometry, None
    if op is not None and _may_bind(route, op, mask) and lse.is_contiguous():
        problem = problem_of(route, query, key, value, mask, seed)
        out, grad_out = geometry.lower_query(out), geometry.lower_query(grad_out)
        saved = BackwardInputs(out, geometry.lower_lse(lse), grad_out, None, False)
        launch = op._bind(problem, saved, geometry.of_gradients())
    if len(route.bound_backwards) >= _KEPT_BACKWARDS:
        route.bound_backwards.clear()
    route.bound_backwards[strides] = launch = launch or _declines
    return launch
