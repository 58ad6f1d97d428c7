"""The backward kernels: dQ first, which also prepares the row statistics, then dK, dV and dBias.

Each recomputes the probabilities. That takes 7 matrix products instead of 5, but every gradient
row has a single writer, so there is no float32 copy of dQ and the result repeats bit for bit.
"""

import triton
import triton.language as tl

from fmha.backends.triton._arguments import Call, Rows, Schedule, Scores, Statistics
from fmha.backends.triton._kernels.dropout import keep_tile
from fmha.backends.triton._kernels.masks import INFINITY, apply_masks
from fmha.backends.triton._kernels.memory import (
    Span,
    head_index,
    key_pointers,
    key_span,
    load_rows,
    lse_offsets,
    query_span,
    score_pointers,
    store_rows,
)
from fmha.backends.triton._kernels.schedule import Lane, own_keys, own_queries
from fmha.backends.triton._kernels.scores import LOG2_E, exponential, modified_scores
from fmha.backends.triton._kernels.walk import next_tile, plan_walk, seeing_queries, visible_keys

_LSE_ROUNDING = tl.constexpr(2.0**-22)  # Relative; two units in the last place of a float32.


@triton.jit
def _lse_correction(total: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """The factor that makes a row's probabilities sum to 1, if only rounding kept them from it.

    Next to a bias of finfo.min, the LSE has no bits left for the log of the sum. A larger gap means
    that the LSE covers more keys than this call has, as in ring attention, and must stay.
    """
    total = tl.where(total == 0.0, 1.0, total)
    return tl.where(tl.abs(tl.log(total)) <= tl.abs(lse) * _LSE_ROUNDING, 1.0 / total, 1.0)


@triton.jit
def _statistic_offsets(
    statistics: Statistics,
    call: Call,
    lane: Lane,
    head: tl.tensor,
    queries: Span,
    config: tl.constexpr,
) -> tl.tensor:
    tile = head_index(call, lane, head) * statistics.tiles
    if config.has_layout:
        tile += lane.q_begin // statistics.tile + lane.sequence
    return tl.multiple_of(tile * statistics.tile + queries.position, 16) + queries.offsets


@triton.jit
def attention_backward_queries(
    call: Call,
    schedule: Schedule,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    out: Rows,
    grad_out: Rows,
    lse: tl.tensor,
    grad_lse: tl.tensor,
    has_grad_lse: tl.tensor,
    statistics: Statistics,
    grad_q: Rows,
    config: tl.constexpr,
) -> None:
    lane, head, q0 = own_queries(call, schedule, config)
    if q0 >= lane.q_len:
        return
    queries = query_span(lane, q0, config)
    q = load_rows(call.q, None, lane, head, queries, call.qk_size, config.qk_width, config)
    do = load_rows(grad_out, None, lane, head, queries, call.v_size, config.v_width, config)
    o = load_rows(out, None, lane, head, queries, call.v_size, config.v_width, config)

    rows = lse_offsets(call, lane, head, queries)
    row_lse = tl.load(lse + rows, mask=queries.valid, other=-INFINITY)
    empty = row_lse == -INFINITY
    shift = tl.where(empty, INFINITY, row_lse if config.natural else row_lse * LOG2_E)
    delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1)
    if has_grad_lse:
        delta -= tl.load(grad_lse + rows, mask=queries.valid, other=0.0)
    delta = tl.where(empty, 0.0, delta)
    rows = _statistic_offsets(statistics, call, lane, head, queries, config)
    tl.store(statistics.shift + rows, shift)
    tl.store(statistics.delta + rows, delta)

    total = tl.full((config.block_q,), 0.0, tl.float32)
    dq = tl.full((config.block_q, config.qk_width), 0.0, tl.float32)
    extent = visible_keys(call, lane, head, q0, config)
    for stretch in range(extent.stretches):
        walk = plan_walk(call, lane, head, q0, extent, stretch, config)
        pending = walk.live
        for step in range(walk.count):
            k0, mixed, pending = next_tile(walk, step, pending, config.block_k, config)
            keys = key_span(call, lane, k0, config)
            k = load_rows(call.k, k_tiles, lane, 0, keys, call.qk_size, config.qk_width, config)
            v = load_rows(call.v, v_tiles, lane, 0, keys, call.v_size, config.v_width, config)
            products = tl.dot(q, tl.trans(k), input_precision=config.precision)
            dp = tl.dot(do, tl.trans(v), input_precision=config.precision)
            scores, cap_slope = modified_scores(products, call, lane, head, queries, keys, config)
            scores = apply_masks(scores, call, lane, head, queries, keys, mixed, config)
            p = exponential(scores, shift[:, None], call, config)
            if config.natural:
                total += tl.sum(p, 1)
            if config.has_dropout:
                keep = keep_tile(call, lane, head, q0, k0, config)
                dp = tl.where(keep, dp * call.dropout.keep_scale, 0.0)
            ds = p * (dp - delta[:, None]) * cap_slope
            dq = tl.dot(ds.to(k.dtype), k, dq, input_precision=config.precision)

    if config.natural:
        correction = _lse_correction(total, row_lse)
        tl.store(statistics.correction + rows, correction)
        dq *= correction[:, None]
    store_rows(grad_q, lane, head, queries, call.qk_size, dq * call.scale, config)


@triton.jit
def _write_bias_gradient(
    grad_bias: Scores,
    lane: Lane,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    ds: tl.tensor,
    results: tl.constexpr,
) -> None:
    """`ds` is ``[keys, queries]``."""
    pointers, valid = score_pointers(grad_bias, lane, head, queries, keys, True)
    if results.bias_mode == "add":
        tl.atomic_add(pointers, ds, mask=valid, sem="relaxed")
    else:
        tl.store(pointers, ds.to(grad_bias.ptr.dtype.element_ty), mask=valid)


@triton.jit
def _transposed_gradients(
    products: tl.tensor,
    v: tl.tensor,
    do: tl.tensor,
    call: Call,
    lane: Lane,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    mixed: tl.tensor,
    statistics: Statistics,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As ``[keys, queries]``: what dropout keeps of P, dS, and the cap's derivative."""
    rows = _statistic_offsets(statistics, call, lane, head, queries, config)
    scores, cap_slope = modified_scores(products, call, lane, head, queries, keys, config, True)
    scores = apply_masks(scores, call, lane, head, queries, keys, mixed, config, True)
    p = exponential(scores, tl.load(statistics.shift + rows)[None, :], call, config)
    if config.natural:
        p *= tl.load(statistics.correction + rows)[None, :]
    dp = tl.dot(v, tl.trans(do), input_precision=config.precision)
    kept = p
    if config.has_dropout:
        keep = tl.trans(keep_tile(call, lane, head, queries.position, keys.position, config))
        kept = tl.where(keep, p, 0.0)
        dp = tl.where(keep, dp * call.dropout.keep_scale, 0.0)
    return kept, p * (dp - tl.load(statistics.delta + rows)[None, :]), cap_slope


@triton.jit
def attention_backward_keys(
    call: Call,
    schedule: Schedule,
    q_tiles: tl.tensor,
    do_tiles: tl.tensor,
    grad_out: Rows,
    statistics: Statistics,
    grad_k: Rows,
    grad_v: Rows,
    grad_bias: Scores,
    results: tl.constexpr,
    config: tl.constexpr,
) -> None:
    """Works on transposed tiles, so that P and dS are left operands and stay in registers."""
    lane, k0 = own_keys(call, schedule, config)
    if k0 >= lane.k_len:
        return
    keys = key_span(call, lane, k0, config)
    k = load_rows(call.k, None, lane, 0, keys, call.qk_size, config.qk_width, config)
    v = load_rows(call.v, None, lane, 0, keys, call.v_size, config.v_width, config)

    dk = tl.full((config.block_k, config.qk_width), 0.0, tl.float32)
    dv = tl.full((config.block_k, config.v_width), 0.0, tl.float32)
    for head in range(call.heads):
        key_totals = tl.full((config.block_k,), 0.0, tl.float32)
        extent = seeing_queries(call, lane, head, k0, config)
        for stretch in range(extent.stretches):
            walk = plan_walk(call, lane, head, k0, extent, stretch, config, True)
            pending = walk.live
            for step in range(walk.count):
                q0, mixed, pending = next_tile(walk, step, pending, config.block_q, config)
                queries = query_span(lane, q0, config)
                q = load_rows(
                    call.q, q_tiles, lane, head, queries, call.qk_size, config.qk_width, config
                )
                do = load_rows(
                    grad_out, do_tiles, lane, head, queries, call.v_size, config.v_width, config
                )
                products = tl.dot(k, tl.trans(q), input_precision=config.precision)
                p, ds, cap_slope = _transposed_gradients(
                    products, v, do, call, lane, head, queries, keys, mixed, statistics, config
                )
                if results.grad_v:
                    dv = tl.dot(p.to(do.dtype), do, dv, input_precision=config.precision)
                if results.grad_k:
                    uncapped = (ds * cap_slope).to(q.dtype)
                    dk = tl.dot(uncapped, q, dk, input_precision=config.precision)
                if results.bias_mode == "add_per_key":
                    key_totals += tl.sum(ds, 1)
                elif results.bias_mode is not None:
                    _write_bias_gradient(grad_bias, lane, head, queries, keys, ds, results)
        if results.bias_mode == "add_per_key":
            pointers, valid = key_pointers(grad_bias, lane, head, keys)
            tl.atomic_add(pointers, key_totals, mask=valid, sem="relaxed")

    if config.has_dropout:
        dv *= call.dropout.keep_scale
    if results.grad_k:
        store_rows(grad_k, lane, 0, keys, call.qk_size, dk * call.scale, config, results.shared)
    if results.grad_v:
        store_rows(grad_v, lane, 0, keys, call.v_size, dv, config, results.shared)
