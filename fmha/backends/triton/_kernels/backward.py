"""The backward kernels: dQ first, which also prepares the row statistics, then dK, dV and dBias.

Each recomputes the probabilities. That takes 7 matrix products instead of 5, but every gradient
row has a single writer, so there is no float32 copy of dQ and the result repeats bit for bit.
"""

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence, nan_if, seen_keys
from fmha.backends.triton._arguments import KernelProblem, Schedule, Statistics
from fmha.backends.triton._kernels.captured import add_shares
from fmha.backends.triton._kernels.dropout import keep_tile
from fmha.backends.triton._kernels.masks import INFINITY, apply_masks
from fmha.backends.triton._kernels.memory import (
    Span,
    head_index,
    key_pointers,
    key_span,
    keys_between,
    load_rows,
    lse_offsets,
    query_span,
    score_pointers,
    store_rows,
)
from fmha.backends.triton._kernels.normalise import has_coarse_row, is_whole, split_lse, weights
from fmha.backends.triton._kernels.schedule import Share, in_results, own_keys, own_queries
from fmha.backends.triton._kernels.scores import (
    LOG2_E,
    chained,
    exponential,
    modified_scores,
    row_products,
)
from fmha.backends.triton._kernels.walk import next_tile, plan_walk, seeing_queries, visible_keys
from fmha.native._triton import ByScore, Rows


@triton.jit
def _statistic_offsets(
    statistics: Statistics,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    config: tl.constexpr,
) -> tl.tensor:
    tile = head_index(call, seq, head) * statistics.tiles
    if config.has_layout:
        tile += seq.q_begin // statistics.tile + seq.number
    return tl.multiple_of(tile * statistics.tile + queries.position, 16) + queries.offsets


@triton.jit
def _query_gradient(
    tiles: tl.tuple,
    saved: tl.tuple,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    share: Share,
    k_tiles: tl.tensor,
    v_tiles: tl.tensor,
    statistics: Statistics,
    grad_q: Rows,
    row_sums: tl.tensor,
    dcaptured: tl.tensor,
    config: tl.constexpr,
) -> None:
    q, do = tiles
    lse, delta, grad_lse, is_coarse = saved
    q0 = queries.position
    peak = tl.where(lse == -INFINITY, INFINITY, lse)
    rest = tl.full((config.block_q,), 0.0, tl.float32)
    if config.natural:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if is_coarse:
            peak, rest = split_lse(q, lse, call, seq, head, queries, k_tiles, config)
    shift = peak * LOG2_E
    slots = _statistic_offsets(statistics, call, seq, head, queries, config)
    tl.store(statistics.peak + slots, peak)
    tl.store(statistics.rest + slots, rest)
    tl.store(statistics.delta + slots, delta)
    if statistics.shift is not None:
        tl.store(statistics.shift + slots, nan_if(True) if config.natural else shift)

    total = tl.full((config.block_q,), 0.0, tl.float32)
    ds_total = tl.full((config.block_q,), 0.0, tl.float32)
    dq = tl.full((config.block_q, config.qk_width), 0.0, tl.float32)
    extent = visible_keys(call, seq, head, queries, share, config)
    for stretch in range(extent.stretches):
        walk = plan_walk(call, seq, head, q0, extent, stretch, config)
        pending = walk.live
        for step in tl.range(walk.count, num_stages=config.stages):
            k0, mixed, pending = next_tile(walk, step, pending, -config.block_k, config)
            keys = key_span(call, seq, k0, config)
            k = load_rows(call.k, k_tiles, seq, 0, keys, call.qk_size, config.qk_width, config)
            v = load_rows(call.v, v_tiles, seq, 0, keys, call.v_size, config.v_width, config)
            products = row_products(q, k, config)
            dp = tl.dot(do, tl.trans(v), input_precision=config.precision)
            scores, slope = modified_scores(products, call, seq, head, queries, keys, config)
            scores = apply_masks(scores, call, seq, head, queries, keys, mixed, config)
            if config.natural:
                p = weights(scores, peak[:, None], rest[:, None], config)
            else:
                p = exponential(scores, shift[:, None], call, config)
            if config.has_dropout:
                keep = keep_tile(call, seq, head, q0, k0, config)
                dp = tl.where(keep, dp * call.dropout.keep_scale, 0.0)
            ds = p * (dp - delta[:, None])
            total += tl.sum(p, 1)  # The compiler drops these sums where nothing reads them.
            ds_total += tl.sum(ds, 1)
            dq = tl.dot(
                chained(ds, slope, config).to(k.dtype), k, dq, input_precision=config.precision
            )
            if dcaptured is not None:  # Here, since the other kernel may make two passes.
                add_shares(dcaptured, products, ds, call, seq, head, queries, keys, config)

    has_keys = total != 0.0
    total = tl.where(has_keys, total, 1.0)
    has_every_key = has_keys & is_whole(-tl.log(total), lse)
    if q.dtype == tl.float32:  # It shows even the rounding of a small LSE.
        total = tl.where(has_every_key, total, 1.0)
        tl.debug_barrier()
        tl.store(statistics.rest + slots, rest + tl.log2(total))
        dq *= (1.0 / total)[:, None]
    if row_sums is not None:
        # Over all of a row's keys the terms cancel, but for that of the LSE and for noise.
        sums = tl.where(has_every_key, grad_lse, ds_total)
        tl.store(row_sums + lse_offsets(call, seq, head, queries), sums, mask=queries.valid)
    store_rows(grad_q, in_results(seq, share), head, queries, call.qk_size, dq * call.scale, config)


@triton.jit
def attention_backward_queries(
    call: KernelProblem,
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
    row_sums: tl.tensor,
    dcaptured: tl.tensor,
    config: tl.constexpr,
    fallback: tl.constexpr,
) -> None:
    """`row_sums`, shaped as the LSE, takes the gradient of a bias that is constant along keys."""
    seq, head, q0, share = own_queries(call, schedule, config)
    if (q0 < 0) | (q0 >= seq.q_len):
        return
    queries = query_span(seq, q0, config)
    rows = lse_offsets(call, seq, head, queries)
    row_lse = tl.load(lse + rows, mask=queries.valid, other=-INFINITY)
    row_grad_lse = tl.load(grad_lse + rows, mask=queries.valid & (has_grad_lse != 0), other=0.0)
    q = load_rows(call.q, None, seq, head, queries, call.qk_size, config.qk_width, config)
    do = load_rows(grad_out, None, seq, head, queries, call.v_size, config.v_width, config)
    o = load_rows(out, None, seq, head, queries, call.v_size, config.v_width, config)
    delta = tl.sum(o.to(tl.float32) * do.to(tl.float32), 1) - row_grad_lse
    delta = tl.where(row_lse == -INFINITY, 0.0, delta)
    is_coarse = has_coarse_row(row_lse)

    tiles, saved = (q, do), (row_lse, delta, row_grad_lse, is_coarse)
    # fmt: off
    if fallback is not None:  # noqa: SIM102 (as above)
        if is_coarse:
            _query_gradient(
                tiles, saved, call, seq, head, queries, share, k_tiles, v_tiles,
                statistics, grad_q, row_sums, dcaptured, fallback,
            )
            return
    _query_gradient(
        tiles, saved, call, seq, head, queries, share, k_tiles, v_tiles,
        statistics, grad_q, row_sums, dcaptured, config,
    )
    # fmt: on


@triton.jit
def _write_bias_gradient(
    grad_bias: ByScore,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    ds: tl.tensor,
    results: tl.constexpr,
) -> None:
    """`ds` is ``[keys, queries]``."""
    pointers, valid = score_pointers(grad_bias, seq, head, queries, keys, True)
    if results.bias_mode == "add":
        tl.atomic_add(pointers, ds, mask=valid, sem="relaxed")
    else:
        tl.store(pointers, ds.to(grad_bias.ptr.dtype.element_ty), mask=valid)


@triton.jit
def _transposed_gradients(
    products: tl.tensor,
    v: tl.tensor,
    do: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    mixed: tl.tensor,
    statistics: Statistics,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As ``[keys, queries]``: what dropout keeps of P, dS, and the slope for `chained`."""
    rows = _statistic_offsets(statistics, call, seq, head, queries, config)
    scores, slope = modified_scores(products, call, seq, head, queries, keys, config, True)
    scores = apply_masks(scores, call, seq, head, queries, keys, mixed, config, True)
    if config.natural:
        peak, rest = tl.load(statistics.peak + rows), tl.load(statistics.rest + rows)
        p = weights(scores, peak[None, :], rest[None, :], config)
    else:
        p = exponential(scores, tl.load(statistics.shift + rows)[None, :], call, config)
    dp = tl.dot(v, tl.trans(do), input_precision=config.precision)
    kept = p
    if config.has_dropout:
        keep = tl.trans(keep_tile(call, seq, head, queries.position, keys.position, config))
        kept = tl.where(keep, p, 0.0)
        dp = tl.where(keep, dp * call.dropout.keep_scale, 0.0)
    return kept, p * (dp - tl.load(statistics.delta + rows)[None, :]), slope


@triton.jit
def _key_gradients(
    call: KernelProblem,
    seq: Sequence,
    k0: tl.tensor,
    share: Share,
    q_tiles: tl.tensor,
    do_tiles: tl.tensor,
    grad_out: Rows,
    statistics: Statistics,
    grad_k: Rows,
    grad_v: Rows,
    grad_bias: ByScore,
    results: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Works on transposed tiles, so that P and dS are left operands and stay in registers.

    Returns whether it stored them. A coarse row leaves NaN in folded ones, which are then dropped.
    """
    begin, end = seen_keys(seq, 0, seq.q_len)
    keys = keys_between(call, seq, k0, begin, end, config)
    k = load_rows(call.k, None, seq, 0, keys, call.qk_size, config.qk_width, config)
    v = load_rows(call.v, None, seq, 0, keys, call.v_size, config.v_width, config)

    dk = tl.full((config.block_k, config.qk_width), 0.0, tl.float32)
    dv = tl.full((config.block_k, config.v_width), 0.0, tl.float32)
    for head in range(call.heads):
        key_totals = tl.full((config.block_k,), 0.0, tl.float32)
        extent = seeing_queries(call, seq, head, k0, share, config)
        for stretch in range(extent.stretches):
            walk = plan_walk(call, seq, head, k0, extent, stretch, config, True)
            pending = walk.live
            for step in tl.range(walk.count, num_stages=config.stages):
                q0, mixed, pending = next_tile(walk, step, pending, config.block_q, config)
                queries = query_span(seq, q0, config)
                q = load_rows(
                    call.q, q_tiles, seq, head, queries, call.qk_size, config.qk_width, config
                )
                do = load_rows(
                    grad_out, do_tiles, seq, head, queries, call.v_size, config.v_width, config
                )
                products = row_products(k, q, config)
                p, ds, slope = _transposed_gradients(
                    products, v, do, call, seq, head, queries, keys, mixed, statistics, config
                )
                if results.grad_v:
                    dv = tl.dot(p.to(do.dtype), do, dv, input_precision=config.precision)
                if results.grad_k:
                    uncapped = chained(ds, slope, config).to(q.dtype)
                    dk = tl.dot(uncapped, q, dk, input_precision=config.precision)
                if results.bias_mode == "add_per_key":
                    key_totals += tl.sum(ds, 1)
                elif results.bias_mode is not None:
                    _write_bias_gradient(grad_bias, seq, head, queries, keys, ds, results)
        if results.bias_mode == "add_per_key":
            pointers, valid = key_pointers(grad_bias, seq, head, keys)
            tl.atomic_add(pointers, key_totals, mask=valid, sem="relaxed")

    keys = keys_between(call, seq, k0, None, seq.k_len, config)  # Hidden keys are owed zeros.
    is_usable = tl.full((), 1, tl.int1)
    if not config.natural:
        totals = tl.sum(dv if results.grad_v else dk, 1)
        is_usable = tl.min(((totals == totals) | ~keys.valid).to(tl.int32)) != 0
    if is_usable:
        own = in_results(seq, share)
        if config.has_dropout:
            dv *= call.dropout.keep_scale
        if results.grad_k:
            store_rows(grad_k, own, 0, keys, call.qk_size, dk * call.scale, config, results.shared)
        if results.grad_v:
            store_rows(grad_v, own, 0, keys, call.v_size, dv, config, results.shared)
    return is_usable


@triton.jit
def attention_backward_keys(
    call: KernelProblem,
    schedule: Schedule,
    q_tiles: tl.tensor,
    do_tiles: tl.tensor,
    grad_out: Rows,
    statistics: Statistics,
    grad_k: Rows,
    grad_v: Rows,
    grad_bias: ByScore,
    results: tl.constexpr,
    config: tl.constexpr,
    fallback: tl.constexpr,
) -> None:
    seq, k0, share = own_keys(call, schedule, results.packed, config)
    if (k0 < 0) | (k0 >= seq.k_len):
        return
    # Sequences that may share keys have no slot, so may outgrow the bound that sized the grid.
    stride = schedule.tiles * config.block_k
    turns = tl.cdiv(seq.k_len - k0, stride) if results.shared else 1
    for turn in range(turns):
        # fmt: off
        is_stored = _key_gradients(
            call, seq, k0 + turn * stride, share, q_tiles, do_tiles, grad_out, statistics,
            grad_k, grad_v, grad_bias, results, config,
        )
        if fallback is not None:  # noqa: SIM102 (as above)
            if not is_stored:
                _key_gradients(
                    call, seq, k0 + turn * stride, share, q_tiles, do_tiles, grad_out, statistics,
                    grad_k, grad_v, grad_bias, results, fallback,
                )
        # fmt: on
