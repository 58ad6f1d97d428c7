"""The fast engine: torch's fused CPU kernel, on the inputs for which that kernel is right."""

from collections.abc import Iterator

import torch

from fmha._ops.steps import empty_results
from fmha._spec.formats import lse_dtype
from fmha._spec.problem import BackwardInputs, ProblemGradients
from fmha._spec.scores import scores_of
from fmha.backends.portable._batch import LARGE_SCORE, Batch, band_limits, size, zero_gradients
from fmha.backends.portable._strips import strips
from fmha.backends.portable._visibility import Strip, band_edges, hidden_by_masks, hide

FORWARD = torch._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

_STRIP_ROWS = 192  # The fewest for which the kernel uses its wider query blocks.
_SPARSE_STRIP_ROWS = 128  # Block-sparse masks are made of such tiles, or of halves of them.
_MASK_ELEMENTS = 2**24  # The most that one strip's additive mask may hold.
VECTOR_KEYS = 16  # With fewer keys than a SIMD register holds, the kernel turns NaN rows to zero.
_FEW_QUERIES = 16  # For these, looking through every key for NaN can cost more than attending.
_LARGE_TERMS = 8 * LARGE_SCORE  # Terms of this size round about as much as a sum of that size.
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


def takes(batch: Batch) -> bool:
    """Whether the kernel has what the batch asks for, whatever its tensors hold."""
    problem = batch.problem
    return (
        problem.q.is_cpu
        and problem.p == 0
        and not scores_of(problem)
        and problem.max_scores is None
        and problem.k.dtype == problem.q.dtype  # Not a quantized cache.
        and problem.scale >= _SMALLEST_SCALE  # The kernel scales the -inf of its causal mask.
        and problem.k.shape[-1] == problem.v.shape[-1]
        and batch.lengths is None
    )


def runs_forward(batch: Batch) -> bool:
    has_few_queries = batch.problem.q.shape[1] <= _FEW_QUERIES
    return (
        takes(batch)
        and not (has_few_queries and _sees_few_keys(batch))
        and not _may_hide_nan(batch)
    )


def runs_backward(batch: Batch, saved: BackwardInputs) -> bool:
    return (
        saved.grad_lse is None
        and not saved.needs_bias_grad
        and runs_forward(batch)
        and _has_small_scores(batch, saved.lse)
    )


def _has_small_scores(batch: Batch, lse: torch.Tensor) -> bool:
    """The kernel's weights are ``exp(score - lse)``, so they inherit the rounding of both."""
    problem = batch.problem
    q_norm, k_norm = (float(x.norm(dim=-1).max()) for x in (problem.q, problem.k))
    return q_norm * k_norm * problem.scale < _LARGE_TERMS and bool(
        lse.nan_to_num(neginf=0.0).abs().max() < LARGE_SCORE
    )


def _sees_few_keys(batch: Batch) -> bool:
    keys = batch.problem.k.shape[1]
    return batch.can_skip and sum(strip.width for strip in _strips(batch)) < keys // 4


def _may_hide_nan(batch: Batch) -> bool:
    q, k, bias = batch.problem.q, batch.problem.k, batch.problem.mask.bias
    if k.shape[1] >= VECTOR_KEYS and _whole(batch) is not None:
        return False
    return any(bool(x.amax().isnan()) for x in (q, k, bias) if x is not None)


def forward(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    problem = batch.problem
    # A mask is added in the kernel's input dtype, so a wider bias widens the inputs.
    bias = problem.mask.bias
    dtype = torch.promote_types(problem.out_dtype, problem.q.dtype if bias is None else bias.dtype)
    q, k, v = (_heads_first(x, dtype) for x in (problem.q, problem.k, problem.v))
    head_axes = problem.q.shape[2:4]

    causal = _whole(batch)
    if causal is not None:
        out, lse = FORWARD(q, k, v, is_causal=causal, scale=problem.scale)
        out = out.transpose(1, 2).to(problem.out_dtype).contiguous()
        return out.unflatten(2, head_axes), lse.contiguous().unflatten(1, head_axes)

    out, lse = empty_results(problem)
    for strip in _strips(batch):
        rows, mask = strip.rows, _additive_mask(batch, strip, dtype)
        inputs = q[:, :, rows], strip.select(k, 2), strip.select(v, 2)
        strip_out, strip_lse = FORWARD(*inputs, attn_mask=mask, scale=problem.scale)
        if mask is not None and not batch.is_band_only:
            # The kernel reports an LSE of 0 for a row with no key.
            strip_lse.masked_fill_(mask.amax(-1) == -torch.inf, -torch.inf)
        out.flatten(2, 3)[:, rows] = strip_out.transpose(1, 2)
        lse.flatten(1, 2)[:, :, rows] = strip_lse
    return out, lse


def backward(batch: Batch, saved: BackwardInputs) -> ProblemGradients:
    problem = batch.problem
    # The kernel sums gradients in its input dtype, which in half precision loses too much.
    dtype = lse_dtype(problem.q.dtype)
    tensors = saved.grad_out, problem.q, problem.k, problem.v, saved.out
    grad_out, q, k, v, out = (_heads_first(x, dtype) for x in tensors)
    lse = saved.lse.flatten(1, 2).to(dtype).nan_to_num(nan=torch.nan, neginf=0.0)

    causal = _whole(batch)
    if causal is not None:
        grads = _BACKWARD(grad_out, q, k, v, out, lse, 0.0, causal, scale=problem.scale)
        dq, dk, dv = (x.transpose(1, 2) for x in grads)
        return ProblemGradients(dq.unflatten(2, problem.q.shape[2:4]), dk, dv)

    dq, dk, dv, _ = zero_gradients(problem, saved, problem.q.dtype)
    for strip in _strips(batch):
        rows, mask = strip.rows, _additive_mask(batch, strip, dtype)
        inputs = grad_out[:, :, rows], q[:, :, rows], strip.select(k, 2), strip.select(v, 2)
        results = out[:, :, rows], lse[:, :, rows]
        grads = _BACKWARD(*inputs, *results, 0.0, False, attn_mask=mask, scale=problem.scale)
        strip_dq, strip_dk, strip_dv = (x.transpose(1, 2) for x in grads)
        dq.flatten(2, 3)[:, rows] = strip_dq
        strip.add_to(dk, 1, strip_dk)
        strip.add_to(dv, 1, strip_dv)
    return ProblemGradients(dq, dk, dv)


def _whole(batch: Batch) -> bool | None:
    """The kernel's ``is_causal`` if one call without a mask does the batch, else None."""
    return is_causal(batch) if batch.is_band_only else None


def is_causal(batch: Batch) -> bool | None:
    """None if the band is one that the kernel's flag cannot state."""
    low, high = band_limits(batch)
    queries, keys = batch.problem.q.shape[1], batch.problem.k.shape[1]
    if low is not None and low > 1 - queries:
        return None
    if high is None or high >= keys - 1:
        return False
    return True if high == 0 and keys <= queries else None


def _heads_first(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """``[B, heads, rows, K]`` with a unit last stride, which the kernel takes for granted."""
    x = x.flatten(2, -2).to(dtype)
    if x.stride(3) != 1 or x.stride(1) < x.shape[3]:
        x = x.clone(memory_format=torch.contiguous_format)
    return x.transpose(1, 2)


def _mask_axes(batch: Batch) -> tuple[int, int, int]:
    """The batch and head sizes of the additive mask: 1 where all entries can share one."""
    shapes = [x.shape for x in (*batch.hiding_tensors, batch.problem.mask.bias) if x is not None]
    count, _, groups, heads, _ = batch.problem.q.shape
    if all(shape[1:3] == (1, 1) for shape in shapes):
        groups = heads = 1
    # With `key_rows`, each entry reads other columns of a mask that they all share.
    by_entry = batch.key_rows is not None or any(shape[0] > 1 for shape in shapes)
    return (count if by_entry else 1), groups, heads


def _strips(batch: Batch) -> Iterator[Strip]:
    count, groups, heads = _mask_axes(batch)
    scores = _MASK_ELEMENTS // (count * groups * heads)
    skips_by_row = any(x.shape[3] > 1 for x in batch.hiding_tensors)
    height = _SPARSE_STRIP_ROWS if skips_by_row else _STRIP_ROWS
    return strips(batch, height, lambda width: max(scores // width, 1))


def _additive_mask(batch: Batch, strip: Strip, dtype: torch.dtype) -> torch.Tensor | None:
    """Contiguous ``[B|1, G*H|1, rows, keys]``, or None where it would be all zeros."""
    bias, hidden = batch.problem.mask.bias, hidden_by_masks(batch, strip)
    edges = list(band_edges(batch, strip))
    if bias is None and hidden is None and not edges:
        return None
    shape = (*_mask_axes(batch), size(strip.rows), strip.width)
    mask = batch.problem.q.new_zeros(shape, dtype=dtype)
    if bias is not None:
        mask.copy_(strip.scores_of(bias))
    if hidden is not None:
        hide(mask, hidden)
    for columns, edge in edges:
        mask[..., columns].masked_fill_(edge, -torch.inf)
    return mask.flatten(1, 2)
