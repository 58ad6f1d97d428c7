"""Launches the backward kernels, and reduces what they write."""

from __future__ import annotations

import math

import torch

from fmha._core.problem import BackwardInputs, Problem, ProblemGradients
from fmha.backends._native_training._alignment import readable
from fmha.backends.ck import _limits
from fmha.backends.ck._arguments import launch, readable_bias
from fmha.backends.ck._variants import Variant

_LARGEST_BIAS = 2.0**127  # As kLargestBias in csrc/hip/row_pass.hpp.


def workspace_bytes(problem: Problem) -> int:
    """Of the Workspace in csrc/hip/row_pass.hpp."""
    batch, queries, groups, heads, _ = problem.q.shape
    _, keys, _, value_dim = problem.v.shape
    variant = Variant.of(problem)
    row_bytes = 2 * value_dim * variant.may_swamp + 2 * 4
    return batch * groups * heads * (queries * row_bytes + 2 * keys * variant.row.bias)


def accumulator_bytes(problem: Problem) -> int:
    """Float32 dq, and with grouped heads a dk and dv for each query head."""
    heads = problem.q.shape[3]
    per_head = 2 * heads * (problem.k.numel() + problem.v.numel()) * (heads > 1)
    return 4 * problem.q.numel() + per_head


def backward(problem: Problem, saved: BackwardInputs) -> ProblemGradients:
    grad_out = saved.grad_out.to(problem.q.dtype)
    if _limits.span_bytes(grad_out.shape[1], grad_out.stride(1)) >= _limits.MAX_SPAN_BYTES:
        grad_out = grad_out.contiguous()
    names = ("q", "k", "v", "out", "grad_out")
    inputs, strides = zip(*map(readable, (*problem[:3], saved.out, grad_out)), strict=True)
    fields = dict(zip(names, strides, strict=True), out_is_float32=saved.out.dtype.itemsize == 4)
    q, k, v = inputs[:3]
    batch, queries, groups, heads, key_dim = q.shape
    keys = k.shape[1]

    variant = Variant.of(problem)
    bias = readable_bias(problem, variant)
    if bias is not None and problem.mask.bias is not None and variant.may_swamp:
        hidden = bias == -math.inf
        bias = bias.clamp(-_LARGEST_BIAS, _LARGEST_BIAS).contiguous()
        bias.masked_fill_(hidden, -math.inf)
    dbias = q.new_zeros(batch, groups, heads, queries, keys) if saved.needs_bias_grad else None
    dq = q.new_zeros((batch, groups, heads, queries, key_dim), dtype=torch.float32)
    # No block visits padding, or the keys of a sequence without queries.
    new = q.new_empty if problem.mask.layout is None else q.new_zeros
    per_head = (heads,) * (heads > 1)
    dk, dv = (new((batch, keys, groups, *per_head, x.shape[-1])) for x in (k, v))
    launch(
        "backward",
        problem,
        fields,
        **dict(zip(names, inputs, strict=True)),
        lse=saved.lse.contiguous(),
        grad_lse=None if saved.grad_lse is None else saved.grad_lse.contiguous(),
        bias=bias,
        dq=dq,
        dk=dk,
        dv=dv,
        grad_bias=dbias,
        workspace=q.new_empty(workspace_bytes(problem), dtype=torch.uint8),
    )
    if per_head:
        dk, dv = dk.sum(3), dv.sum(3)
    if dbias is not None and problem.mask.bias is not None:
        dbias = dbias.sum_to_size(problem.mask.bias.shape)
    return ProblemGradients(q.new_empty(q.shape).copy_(dq.movedim(3, 1)), dk, dv, dbias)
