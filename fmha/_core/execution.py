"""Calls an op's `run` on behalf of code that thinks in the caller's rank."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import torch

from fmha._core.geometry import Geometry
from fmha._core.inputs import lse_dtype
from fmha._core.mask import Layout
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients

if TYPE_CHECKING:
    from fmha._core.ops import AttentionBwOpBase, AttentionFwOpBase


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def run_forward(
    op: type[AttentionFwOpBase], geometry: Geometry, problem: Problem, needs_gradient: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and LSE in the problem's form."""
    if not geometry.is_empty:
        return op.run(problem, needs_gradient)
    batch, rows, groups, heads, _ = problem.q.shape
    out_shape = (batch, rows, groups, heads, geometry.out_shape[-1])
    return (
        problem.q.new_zeros(out_shape, dtype=problem.out_dtype),
        problem.q.new_full(
            (batch, groups, heads, rows), -torch.inf, dtype=lse_dtype(problem.q.dtype)
        ),
    )


def run_backward(
    op: type[AttentionBwOpBase],
    geometry: Geometry,
    problem: Problem,
    saved: BackwardInputs,
    bias: torch.Tensor | None,
) -> ProblemGradients:
    """Gradients in the caller's rank; `bias` is the mask's, before its heads were regrouped."""
    if geometry.is_empty:
        dq, dk, dv = (x.new_zeros(x.shape) for x in (problem.q, problem.k, problem.v))
        dbias = None if problem.mask.bias is None else torch.zeros_like(problem.mask.bias)
    else:
        dq, dk, dv, dbias = op.run(problem, saved)
    if bias is None or not saved.needs_bias_grad:
        dbias = None
    elif dbias is None:
        raise RuntimeError(f"{op.NAME} declares SUPPORTS_ATTN_BIAS_GRAD but returned none.")
    return restore_gradients(geometry, (dq, dk, dv, dbias), bias)


def restore_gradients(
    geometry: Geometry,
    gradients: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None],
    bias: torch.Tensor | None,
) -> ProblemGradients:
    dq, dk, dv, dbias = gradients
    if bias is not None and dbias is not None:
        dbias = geometry.restore_bias_gradient(dbias, bias.shape)
    return ProblemGradients(
        geometry.restore_query(dq),
        geometry.restore_key_gradient(dk, geometry.k_shape),
        geometry.restore_key_gradient(dv, geometry.v_shape),
        dbias,
    )


def packed_lse(lse: torch.Tensor, geometry: Geometry, layout: Layout | None) -> torch.Tensor:
    """`lse` without the padding that other libraries' kernels give it."""
    wanted = geometry.lse_shape
    rows = wanted[-1]
    if lse.ndim == len(wanted) and lse.shape[1:-1] == wanted[1:-1]:
        if lse.shape[0] == wanted[0] and lse.shape[-1] >= rows:
            return lse[..., :rows]
        if layout and lse.shape[0] == layout.num_sequences and lse.shape[-1] >= layout.max_q:
            row = torch.arange(rows, device=lse.device)
            sequence = torch.searchsorted(layout.q_start, row, right=True) - 1
            return lse[sequence, ..., row - layout.q_start[sequence]].movedim(0, -1)[None]
    raise ValueError(
        f"lse has shape {list(lse.shape)}, but a query of {list(geometry.q_shape)} needs "
        f"{list(wanted)} (the last axis may be longer). Pass the one that the forward returned."
    )
