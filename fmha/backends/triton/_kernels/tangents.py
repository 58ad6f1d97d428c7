"""Forward mode: the output, the LSE and their rates of change along a direction, in one walk.

The LSE's rate is the weighted mean of the scores' rates, and a weight's rate is that weight times
its score's rate less that mean. The mean is kept up to date like the maximum, and subtracted before
any product is rounded: where one key has nearly all the weight, little else is left.
"""

import triton
import triton.language as tl

from fmha.backends.triton._arguments import KernelProblem, Schedule
from fmha.backends.triton._kernels.dropout import keep_tile
from fmha.backends.triton._kernels.masks import INFINITY, apply_masks
from fmha.backends.triton._kernels.memory import (
    key_span,
    load_rows,
    lse_offsets,
    query_span,
    store_rows,
)
from fmha.backends.triton._kernels.schedule import own_queries
from fmha.backends.triton._kernels.scores import exponential, modified_scores, row_products
from fmha.backends.triton._kernels.walk import next_tile, plan_walk, visible_keys
from fmha.native._triton import Rows


@triton.jit
def attention_tangents(
    call: KernelProblem,
    schedule: Schedule,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    along_q: Rows,
    along_k: Rows,
    along_v: Rows,
    along_k_tiles: tl.tensor,
    along_v_tiles: tl.tensor,
    out: Rows,
    out_rate: Rows,
    lse: tl.tensor,
    lse_rate: tl.tensor,
    config: tl.constexpr,
) -> None:
    """A tangent that is None is zero, and its products are left out. Scores are natural."""
    seq, head, q0, share = own_queries(call, schedule, config)
    if (q0 < 0) | (q0 >= seq.q_len):
        return
    queries, qk_size, v_size = query_span(seq, q0, config), call.qk_size, call.v_size
    qk_width: tl.constexpr = config.qk_width
    v_width: tl.constexpr = config.v_width
    precision: tl.constexpr = config.precision
    q = load_rows(call.q, None, seq, head, queries, qk_size, qk_width, config)
    if along_q is not None:
        q_rate = load_rows(along_q, None, seq, head, queries, qk_size, qk_width, config)

    peak = tl.full((config.block_q,), -INFINITY, tl.float32)
    total = tl.full((config.block_q,), 0.0, tl.float32)
    mean = tl.full((config.block_q,), 0.0, tl.float32)
    weighted = tl.full((config.block_q, v_width), 0.0, tl.float32)
    weighted_rate = tl.full((config.block_q, v_width), 0.0, tl.float32)
    extent = visible_keys(call, seq, head, queries, share, config)
    for stretch in range(extent.stretches):
        walk = plan_walk(call, seq, head, q0, extent, stretch, config)
        pending = walk.live
        for step in range(walk.count):
            k0, mixed, pending = next_tile(walk, step, pending, -config.block_k, config)
            keys = key_span(call, seq, k0, config)
            k = load_rows(call.k, k_tiles, seq, 0, keys, qk_size, qk_width, config)
            products = row_products(q, k, config)
            rates = tl.full(products.shape, 0.0, tl.float32)
            if along_q is not None:
                rates = tl.dot(q_rate, tl.trans(k), rates, input_precision=precision)
            if along_k is not None:
                k_rate = load_rows(along_k, along_k_tiles, seq, 0, keys, qk_size, qk_width, config)
                rates = tl.dot(q, tl.trans(k_rate), rates, input_precision=precision)
            scores, slope = modified_scores(products, call, seq, head, queries, keys, config)
            scores = apply_masks(scores, call, seq, head, queries, keys, mixed, config)

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            shift = tl.where(new_peak == -INFINITY, 0.0, new_peak)
            p = exponential(scores, shift[:, None], call, config)
            decay = exponential(peak, shift, call, config)
            rates *= slope  # Like their mean, they still lack the scale.
            if config.function is not None:  # Its slope may be NaN where a score is hidden.
                rates = tl.where(p == 0, 0.0, rates)
            earlier = total * decay
            peak, total = new_peak, earlier + tl.sum(p, 1)
            new_mean = (mean * earlier + tl.sum(p * rates, 1)) / tl.where(total == 0.0, 1.0, total)
            drift, mean = (mean - new_mean) * call.scale, new_mean

            if config.has_dropout:
                p = tl.where(keep_tile(call, seq, head, q0, k0, config), p, 0.0)
            p_rate = p * ((rates - mean[:, None]) * call.scale)
            weighted *= decay[:, None]
            weighted_rate = weighted_rate * decay[:, None] + weighted * drift[:, None]
            v = load_rows(call.v, v_tiles, seq, 0, keys, v_size, v_width, config)
            p, p_rate = p.to(v.dtype), p_rate.to(v.dtype)
            weighted = tl.dot(p, v, weighted, input_precision=precision)
            weighted_rate = tl.dot(p_rate, v, weighted_rate, input_precision=precision)
            if along_v is not None:
                v_rate = load_rows(along_v, along_v_tiles, seq, 0, keys, v_size, v_width, config)
                weighted_rate = tl.dot(p, v_rate, weighted_rate, input_precision=precision)

    total = tl.where(total == 0.0, 1.0, total)
    factor = 1.0 / total
    if config.has_dropout:
        factor *= call.dropout.keep_scale
    store_rows(out, seq, head, queries, v_size, weighted * factor[:, None], config)
    store_rows(out_rate, seq, head, queries, v_size, weighted_rate * factor[:, None], config)
    slots = lse_offsets(call, seq, head, queries)
    tl.store(lse + slots, peak + tl.log(total), mask=queries.valid)
    tl.store(lse_rate + slots, mean * call.scale, mask=queries.valid)
