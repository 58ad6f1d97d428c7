"""Plans the backward kernels, and the sums of what they write."""

import math

import torch

from fmha._ops.draft import Draft
from fmha._spec.addressing import unexpanded
from fmha._spec.problem import Problem
from fmha.backends._native_training import prepare_inputs
from fmha.backends.ck import _limits
from fmha.backends.ck._arguments import launch, prepare_bias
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


def plan(draft: Draft) -> None:
    problem, variant = draft.problem, Variant.of(draft.problem)
    batch, queries, groups, heads, key_dim = problem.q.shape
    keys, dtype, bias = problem.k.shape[1], variant.dtype, problem.mask.bias
    if _limits.span_bytes(queries, draft.operands["grad_out"].strides[1]) >= _limits.MAX_SPAN_BYTES:
        draft.make_dense("grad_out", dtype)
    prepare_inputs(draft)
    if bias is not None and variant.may_swamp:
        draft.prepare("bias", _clamped)
    prepare_bias(draft, variant)

    if draft.needs_bias_grad:
        draft.allocate("grad_bias", (batch, groups, heads, queries, keys), dtype, zeroed=True)
    draft.allocate("dq", (batch, groups, heads, queries, key_dim), torch.float32, zeroed=True)
    for name, x in ("dk", problem.k), ("dv", problem.v):
        shape = batch, keys, groups, *(heads,) * (heads > 1), x.shape[-1]
        # No block visits padding, or the keys of a sequence without queries.
        draft.allocate(name, shape, dtype, zeroed=problem.mask.layout is not None)
    draft.allocate("workspace", [workspace_bytes(problem)], torch.uint8)
    launch(draft, variant, "backward")
    draft.release("workspace")
    for name in ("dk", "dv") * (heads > 1):
        draft.finish(name, lambda x: x.sum(3))
    draft.finish("dq", lambda x: x.movedim(3, 1).to(dtype, memory_format=torch.contiguous_format))
    if bias is not None and draft.needs_bias_grad:
        bias_shape = bias.shape
        draft.finish("dbias", lambda x: x.sum_to_size(bias_shape), "grad_bias")


def _clamped(bias: torch.Tensor) -> torch.Tensor:
    bias = unexpanded(bias)
    clamped = bias.clamp(-_LARGEST_BIAS, _LARGEST_BIAS).contiguous()
    return clamped.masked_fill_(bias == -math.inf, -math.inf)
