"""The forward kernel: a program keeps one tile of queries and streams the keys they see."""

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence, raise_largest
from fmha.backends.triton._arguments import KernelProblem, Schedule
from fmha.backends.triton._kernels.dropout import keep_tile
from fmha.backends.triton._kernels.masks import INFINITY, apply_masks
from fmha.backends.triton._kernels.memory import (
    Span,
    key_span,
    load_rows,
    lse_offsets,
    packed_span,
    store_rows,
)
from fmha.backends.triton._kernels.schedule import Share, head_rows, in_results, own_queries
from fmha.backends.triton._kernels.scores import (
    COARSE,
    LOG2_E,
    exponential,
    modified_scores,
    row_products,
)
from fmha.backends.triton._kernels.walk import next_tile, plan_walk, visible_keys
from fmha.native._triton import Rows


@triton.jit
def _attend(
    q: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    share: Share,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    sinks: tl.tensor,
    max_scores: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The output of the tile `q`, and its LSE in two parts: the peak, and the rest."""
    q0 = queries.position
    to_shift = 1.0 if config.natural else call.scale * LOG2_E
    to_base2 = LOG2_E if config.natural else 1.0
    peak = tl.full((config.block_q,), -INFINITY, tl.float32)
    total = tl.full((config.block_q,), 0.0, tl.float32)
    largest = peak  # Without the sink. The compiler drops it where nothing reads it.
    if sinks is not None:  # A first key, whose value is zero.
        peak = tl.load(sinks, queries.valid & (share.index == 0), -INFINITY) * (LOG2_E / to_base2)
        total += 1.0
    weighted = tl.full((config.block_q, config.v_width), 0.0, tl.float32)
    extent = visible_keys(call, seq, head, queries, share, config)
    for stretch in range(extent.stretches):
        walk = plan_walk(call, seq, head, q0, extent, stretch, config)
        pending = walk.live
        for step in tl.range(walk.count, num_stages=config.stages):
            k0, mixed, pending = next_tile(walk, step, pending, -config.block_k, config)
            keys = key_span(call, seq, k0, config)
            k = load_rows(call.k, k_tiles, seq, 0, keys, call.qk_size, config.qk_width, config)
            products = row_products(q, k, config)
            scores, _ = modified_scores(products, call, seq, head, queries, keys, config)
            scores = apply_masks(scores, call, seq, head, queries, keys, mixed, config)

            own_peak = tl.max(scores, 1)
            new_peak, largest = tl.maximum(peak, own_peak * to_shift), tl.maximum(largest, own_peak)
            shift = tl.where(new_peak == -INFINITY, 0.0, new_peak)
            p = exponential(scores, shift[:, None], call, config)
            decay = tl.exp2((peak - shift) * to_base2)
            total = total * decay + tl.sum(p, 1)
            peak = new_peak

            if config.has_dropout:
                p = tl.where(keep_tile(call, seq, head, q0, k0, config), p, 0.0)
            v = load_rows(call.v, v_tiles, seq, 0, keys, call.v_size, config.v_width, config)
            weighted *= decay[:, None]
            weighted = tl.dot(p.to(v.dtype), v, weighted, input_precision=config.precision)

    if max_scores is not None:
        if config.natural:
            raise_largest(max_scores, largest, total, queries.valid)
        else:  # A total that is not a number sends the tile to the fallback, which tells why.
            raise_largest(max_scores, largest * call.scale, 0.0, queries.valid)
    # A row without keys has a peak of -inf, which is then its LSE, and an output of 0.
    total = tl.where(total == 0.0, 1.0, total)
    factor = 1.0 / total
    if config.has_dropout:
        factor *= call.dropout.keep_scale
    return weighted * factor[:, None], peak * (to_base2 / LOG2_E), tl.log(total)


@triton.jit
def attention_forward(
    call: KernelProblem,
    schedule: Schedule,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    out: Rows,
    lse: tl.tensor,
    rests: tl.tensor,
    sinks: tl.tensor,
    max_scores: tl.tensor,
    config: tl.constexpr,
    fallback: tl.constexpr,
) -> None:
    """With `rests`, the keys are split: `out` and `lse` take each share's output and peak."""
    seq, head, q0, share = own_queries(call, schedule, config)
    if (q0 < 0) | (q0 >= seq.q_len):
        return
    queries, heads = packed_span(call, seq, head, q0, head_rows(schedule, config), config)
    if sinks is not None:
        sinks += seq.group * call.heads + heads
    if max_scores is not None:
        max_scores += lse_offsets(call, seq, heads, queries)
    own, by_row = in_results(seq, share), heads[:, None]
    slots = lse_offsets(call, own, heads, queries)
    q = load_rows(call.q, None, seq, by_row, queries, call.qk_size, config.qk_width, config)
    rows, row_lse, rest = _attend(
        q, call, seq, head, queries, share, k_tiles, v_tiles, sinks, max_scores, config
    )
    store_rows(out, own, by_row, queries, call.v_size, rows, config)
    if rests is None:
        row_lse += rest
    else:
        tl.store(rests + slots, rest, mask=queries.valid)
    tl.store(lse + slots, row_lse, mask=queries.valid)

    # A folded exponent is one fused multiply-add, so the largest weight is not 1 but 2 to the
    # rounding error of the maximum. Where that was coarse, at the end or so much so on the way that
    # a weight overflowed, the tile is done again. Checking afterwards keeps the loop as short.
    if fallback is not None:
        is_fine = (tl.abs(row_lse) < COARSE) | (row_lse == -INFINITY)
        is_fine &= tl.abs(tl.sum(rows, 1)) < INFINITY
        if tl.min(is_fine.to(tl.int32)) == 0:
            q = load_rows(call.q, None, seq, by_row, queries, call.qk_size, config.qk_width, config)
            rows, row_lse, rest = _attend(
                q, call, seq, head, queries, share, k_tiles, v_tiles, sinks, max_scores, fallback
            )
            tl.debug_barrier()
            store_rows(out, own, by_row, queries, call.v_size, rows, config)
            tl.store(lse + slots, row_lse + rest, mask=queries.valid)
