"""What becomes of broken sequences, as `fmha._core.sequences` defines them, and of spare rows."""

import triton
import triton.language as tl

from fmha.backends.triton_splitk._arguments import Lengths, Results, Sizes
from fmha.backends.triton_splitk._kernels.partial import store_rows
from fmha.backends.triton_splitk._kernels.schedule import Sequence, clamp, is_impossible

_NAN_BITS = tl.constexpr(0x7FC00000)
_PAGES = tl.constexpr(512)  # Checked at a time.
_ROWS = tl.constexpr(8)  # Of the queries, set against `_SEQUENCES` at a time.
_SEQUENCES = tl.constexpr(128)


@triton.jit
def nan_if(condition: tl.tensor) -> tl.tensor:
    """Otherwise 0. Triton takes a constant NaN for one that has changed since it compiled."""
    return tl.where(condition, _NAN_BITS, 0).to(tl.float32, bitcast=True)


@triton.jit
def has_bad_keys(
    lengths: Lengths,
    sizes: Sizes,
    sequence: Sequence,
    piece: tl.tensor,
    pieces: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """The pieces of a sequence divide its pages among them, those outside the band included."""
    is_bad = sequence.bad_keys
    if lengths.pages is not None:
        table = lengths.pages + sequence.index.to(tl.int64) * sizes.table_width
        end = tl.cdiv(sequence.first_key + sequence.keys, config.page_size)
        end = tl.where(sequence.keys > 0, end, 0)
        begin = sequence.first_key // config.page_size + piece * _PAGES
        for first in range(begin, end, pieces * _PAGES):
            columns = first + tl.arange(0, _PAGES)
            pages = tl.load(table + columns, mask=columns < end, other=0)
            is_outside = (pages < 0) | (pages >= sizes.keys // config.page_size)
            is_bad |= tl.max(is_outside.to(tl.int32)) != 0
    return is_bad


@triton.jit
def leaves_rows(sizes: Sizes, sequence: Sequence) -> tl.tensor:
    """Whether there are rows in or beside the sequence that attention may not write."""
    end = sequence.first_query + sequence.queries
    is_late = (sequence.index == 0) & (sequence.first_query > 0)
    is_short = (sequence.index == sizes.sequences - 1) & (end < sizes.queries)
    return sequence.bad_queries | is_late | is_short


@triton.jit
def fill_left_rows(
    q_start: tl.tensor,
    results: Results,
    sizes: Sizes,
    index: tl.tensor,
    group: tl.tensor,
    config: tl.constexpr,
) -> None:
    """NaN where only impossible spans hold a row, and the result of no keys where none does.

    Such a span may reach over other sequences, so each row is set against them all.
    """
    stated = tl.load(q_start + index), tl.load(q_start + index + 1)
    low = tl.where(index == 0, 0, tl.minimum(stated[0], stated[1]))
    high = tl.where(index == sizes.sequences - 1, sizes.queries, tl.maximum(stated[0], stated[1]))
    high = clamp(high, 0, sizes.queries)
    for first in range(clamp(low, 0, high), high, _ROWS):
        query = first + tl.arange(0, _ROWS)
        claim = tl.full([_ROWS], 0, tl.int32)  # 1 by an impossible span, 2 by a possible one.
        for first_other in range(0, sizes.sequences, _SEQUENCES):
            other = tl.minimum(first_other + tl.arange(0, _SEQUENCES), sizes.sequences - 1)
            begin, end = tl.load(q_start + other), tl.load(q_start + other + 1)
            kind = tl.where(is_impossible(begin, end, sizes.queries, sizes.max_queries), 1, 2)
            holds = (begin[None, :] <= query[:, None]) & (query[:, None] < end[None, :])
            claim = tl.maximum(claim, tl.max(tl.where(holds, kind[None, :], 0), 1))
        value = nan_if(claim == 1)
        out = tl.broadcast_to(value[:, None], [_ROWS, config.block_size])
        for head in range(sizes.heads):
            place = index * 0, query, group * sizes.heads + head
            is_left = (query < high) & (claim < 2)
            store_rows(results, sizes, place, out, value - float("inf"), is_left, config)
