"""The two kernels: attention over pieces of sequences, and the merge of sequences that were cut."""

import triton
import triton.language as tl

from fmha.backends._triton_keys import (
    KeySource,
    Sequence,
    evaluate,
    has_bad_page,
    key_slots,
    nan_if,
    raise_largest,
)
from fmha.backends.triton_splitk._arguments import Lengths, Operands, Results, Sizes
from fmha.backends.triton_splitk._kernels.broken import fill_left_rows, leaves_rows
from fmha.backends.triton_splitk._kernels.cache import (
    load_coefficients,
    load_rows,
    load_tile,
    row_pointers,
)
from fmha.backends.triton_splitk._kernels.float8 import follow_units, in_units, query_units
from fmha.backends.triton_splitk._kernels.partial import finish, finite, merge_parked, park
from fmha.backends.triton_splitk._kernels.schedule import (
    SEQUENCE_COST,
    find_share,
    needed,
    read_queries,
    read_sequence,
    slot_of,
    visible,
)
from fmha.native._triton import ByScore

_PAGES = tl.constexpr(512)  # Checked at a time.


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where the exponential form cancels, its series takes over."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 0.04, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _load_scores(
    tensor: ByScore, place: tl.tuple, query: tl.tensor, head: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    first = (
        tensor.ptr
        + place[0].to(tl.int64) * tensor.batch_stride
        + place[1].to(tl.int64) * tensor.group_stride
    )
    rows = first + head.to(tl.int64) * tensor.head_stride + query.to(tl.int64) * tensor.query_stride
    return tl.load(rows[:, None] + place[2][None, :] * tensor.key_stride, mask, other=0)


@triton.jit
def _attend(
    operands: Operands,
    source: KeySource,
    sizes: Sizes,
    scale: tl.tensor,
    softcap: tl.tensor,
    seq: Sequence,
    rows: tl.tensor,
    span: tl.tuple,
    is_bad: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:
    """The partial result of `rows` over the positions in `span`."""
    exists = rows < seq.q_len * sizes.heads
    query, head = seq.q_begin + rows // sizes.heads, rows % sizes.heads
    pointers = row_pointers(operands.q, seq.batch, seq.group, query)
    pointers += head.to(tl.int64) * operands.q.head_stride
    size: tl.constexpr = config.key_size
    block: tl.constexpr = config.key_block
    tail_block: tl.constexpr = config.tail_block
    q = load_rows(pointers, exists, size, block)
    q_tail = load_rows(pointers + block, exists, size - block, tail_block) if tail_block else q
    if operands.k_scale is not None and q.dtype != tl.float16:
        q_units = query_units(q, q_tail)
        q, q_tail, scale = in_units(q, q_units), in_units(q_tail, q_units), scale * q_units[:, None]
    first_visible, end_visible = visible(seq, rows // sizes.heads, rows // sizes.heads + 1)
    end_visible = tl.where(exists, tl.minimum(end_visible, span[1]), 0)
    if operands.slopes is not None:
        slopes = row_pointers(operands.slopes, seq.number, seq.group, head * 0)
        slopes = tl.load(slopes + head * operands.slopes.head_stride)
        own_position = seq.k_begin + seq.k_len - seq.q_len + rows // sizes.heads

    largest = tl.full([config.block_rows], -float("inf"), tl.float32)
    total = tl.full([config.block_rows], 0, tl.float32) + nan_if(is_bad)  # Outlives every merge.
    columns = tl.full([config.block_rows, config.value_block], 0, tl.float32)
    units = tl.full([config.block_rows], 0, tl.float32)  # Of `columns`, over a float8 cache.
    for first in range(span[0], span[1], config.block_keys):
        positions = first + tl.arange(0, config.block_keys)
        valid = positions < span[1]
        place, key_rows = (seq.batch, seq.group, positions), positions
        if source.pages is not None:
            # A bad page makes its sequence NaN, whatever is read in its place.
            pages, in_page = key_slots(source, seq, positions, valid, checked=False)
            place, key_rows = (pages, seq.group, in_page), pages * config.page_size + in_page
        by_score = seq.batch, seq.group, key_rows.to(tl.int64)
        seen = (positions >= first_visible[:, None]) & (positions < end_visible[:, None])
        if operands.dense is not None:
            seen = _load_scores(operands.dense, by_score, query, head, seen) != 0
            valid = tl.max(seen.to(tl.int32), 0) != 0  # Keys that no row sees are not read.
        k = load_tile(operands.k, operands.k_scale_shift, place, valid, 0, size, block, config)
        k = k.to(q.dtype)
        if config.shares_tiles:
            v = k
        else:
            v = load_tile(
                operands.v, operands.v_scale_shift, place, valid,
                0, config.value_size, config.value_block, config,
            ).to(q.dtype)  # fmt: skip

        scores = tl.dot(q, tl.trans(k))
        if tail_block:
            k_tail = load_tile(operands.k, None, place, valid, block, size, tail_block, config)
            scores = tl.dot(q_tail, tl.trans(k_tail.to(q.dtype)), scores)
        if operands.k_scale is not None:
            scores *= load_coefficients(operands.k_scale, place, valid)[None, :]
        scores *= scale
        if softcap is not None:
            scores = softcap * _tanh(scores / softcap)
        if config.function is not None:
            scores = evaluate(
                config, operands.captures, scores, seq,
                (seq.group * sizes.heads + head)[:, None], (rows // sizes.heads)[:, None],
                (positions - seq.k_begin)[None, :],
            )[0]  # fmt: skip
        if operands.bias is not None:
            bias = _load_scores(operands.bias, by_score, query, head, seen).to(tl.float32)
            scores += bias
            if config.function is not None:  # It need not be defined where the bias hides a score.
                seen &= bias != -float("inf")
        if operands.slopes is not None:
            scores -= slopes[:, None] * tl.abs(own_position[:, None] - positions).to(tl.float32)
        scores = tl.where(seen, scores, -float("inf"))

        # Natural units: a bias at its dtype's minimum would overflow in units of log2.
        peak = tl.maximum(largest, tl.max(scores, 1))
        decay, weights = tl.exp(largest - finite(peak)), tl.exp(scores - finite(peak)[:, None])
        largest, total = peak, total * decay + tl.sum(weights, 1)
        if operands.v_scale is not None:
            weights *= load_coefficients(operands.v_scale, place, valid)[None, :]
            units, decay = follow_units(weights, units * decay)
            weights = in_units(weights, units)
        columns = tl.dot(weights.to(q.dtype), v, columns * decay[:, None])
    if operands.v_scale is not None:
        columns *= units[:, None]
    return largest, total, columns


# fmt: off
@triton.jit(do_not_specialize=Sizes._fields)
def attend_to_pieces(
    operands: Operands, lengths: Lengths, results: Results, scale: tl.tensor, softcap: tl.tensor,
    sequences: tl.int32, queries: tl.int32, keys: tl.int32, groups: tl.int32, heads: tl.int32,
    max_queries: tl.int32, max_keys: tl.int32, window_left: tl.int32, window_right: tl.int32,
    bottom_right: tl.int32, table_width: tl.int32, splits: tl.int32, workers: tl.int32,
    config: tl.constexpr,
) -> None:
    sizes = Sizes(
        sequences, queries, keys, groups, heads, max_queries, max_keys,
        window_left, window_right, bottom_right, table_width, splits, workers,
    )
    # fmt: on
    # Programs that start together take the same keys, for other rows and of adjacent groups.
    program, row_blocks = tl.program_id(0), tl.cdiv(max_queries * heads, config.block_rows)
    first_row = program % row_blocks * config.block_rows
    group, worker = program // row_blocks % groups, program // row_blocks // groups
    rows = first_row + tl.arange(0, config.block_rows)
    if splits > 0:
        share, number, offset = worker * 0 + 1, worker // splits, worker
    else:
        share, number, offset = find_share(lengths, sizes, worker, config)

    while (number < sequences) & (offset < (worker + 1) * share):
        seq, bad_queries, bad_keys = read_sequence(lengths, sizes, number, group)
        begin, end, tiles = needed(seq, config)
        if splits > 0:  # The cuts depend on this sequence alone, and so do its bits.
            each = tl.cdiv(tiles, splits)
            first_worker, count = number * splits, tl.cdiv(tiles, each)
            first_tile = (worker - first_worker) * each
        else:
            each, first_worker = share, offset // share
            count = (offset + tiles - 1) // share - first_worker + 1
            first_tile = worker * share - offset
        first_tile, end_tile = tl.maximum(first_tile, 0), tl.minimum(first_tile + each, tiles)

        if (splits != 1) & (worker == first_worker) & (group == 0) & (first_row == 0):
            tl.store(results.pieces + 2 * number, first_worker)
            tl.store(results.pieces + 2 * number + 1, count)
        if lengths.q_start is not None:  # noqa: SIM102 (known at compile time, unlike the next)
            if (worker == first_worker) & (first_row == 0) & leaves_rows(sizes, seq, bad_queries):
                fill_left_rows(lengths.q_start, results, sizes, seq, config)
        if (first_tile < end_tile) & (first_row < seq.q_len * heads):
            end = tl.minimum(begin + end_tile * config.block_keys, end)
            span = begin + first_tile * config.block_keys, end
            source = KeySource(lengths.pages, table_width, config.page_size, keys)
            piece = worker - first_worker
            if lengths.pages is not None:  # Its pieces divide all its pages, seen or not.
                stored = seq.k_begin, seq.k_len
                bad_keys |= has_bad_page(source, number, stored, (piece, count), _PAGES)
            partial = _attend(
                operands, source, sizes, scale, softcap, seq, rows, span, bad_keys, config
            )
            if results.max_scores is not None:
                site = (seq.batch.to(tl.int64) * groups + group) * heads + rows % heads
                pointers = results.max_scores + site * queries + seq.q_begin + rows // heads
                raise_largest(pointers, partial[0], partial[1], rows < seq.q_len * heads)
            if count == 1:
                finish(results, sizes, seq, rows, partial, config)
            else:
                slot = slot_of(sizes, first_worker, piece)
                park(results, sizes, slot, group, rows, partial, config)
        number, offset = number + 1, offset + tiles + SEQUENCE_COST


# fmt: off
@triton.jit(do_not_specialize=Sizes._fields)
def merge_pieces(
    q_start: tl.tensor, results: Results,
    sequences: tl.int32, queries: tl.int32, keys: tl.int32, groups: tl.int32, heads: tl.int32,
    max_queries: tl.int32, max_keys: tl.int32, window_left: tl.int32, window_right: tl.int32,
    bottom_right: tl.int32, table_width: tl.int32, splits: tl.int32, workers: tl.int32,
    config: tl.constexpr,
) -> None:
    sizes = Sizes(
        sequences, queries, keys, groups, heads, max_queries, max_keys,
        window_left, window_right, bottom_right, table_width, splits, workers,
    )
    # fmt: on
    program, max_rows = tl.program_id(0), max_queries * heads
    row, group = program % max_rows, program // max_rows % groups
    seq, _ = read_queries(q_start, sizes, program // max_rows // groups, group)
    recorded = results.pieces + 2 * seq.number
    pieces = tl.load(recorded), tl.load(recorded + 1)
    if (pieces[1] > 1) & (row < seq.q_len * heads):
        partial = merge_parked(results, sizes, pieces, group, row, config)
        finish(results, sizes, seq, row + tl.arange(0, 1), partial, config)
