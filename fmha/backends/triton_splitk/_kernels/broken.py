"""Fills the rows that attention does not write: those of impossible spans, and those of none."""

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence, clamp, is_impossible, nan_if
from fmha.backends.triton_splitk._arguments import Results, Sizes
from fmha.backends.triton_splitk._kernels.partial import store_rows

_ROWS = tl.constexpr(8)  # Of the queries, set against `_SEQUENCES` at a time.
_SEQUENCES = tl.constexpr(128)


@triton.jit
def leaves_rows(sizes: Sizes, seq: Sequence, bad_queries: tl.tensor) -> tl.tensor:
    """Whether there are rows in or beside the sequence that attention may not write."""
    end = seq.q_begin + seq.q_len
    is_late = (seq.number == 0) & (seq.q_begin > 0)
    is_short = (seq.number == sizes.sequences - 1) & (end < sizes.queries)
    return bad_queries | is_late | is_short


@triton.jit
def fill_left_rows(
    q_start: tl.tensor, results: Results, sizes: Sizes, seq: Sequence, config: tl.constexpr
) -> None:
    """NaN where only impossible spans hold a row, and the result of no keys where none does.

    Such a span may reach over other sequences, so each row is set against them all.
    """
    number = seq.number
    stated = tl.load(q_start + number), tl.load(q_start + number + 1)
    low = tl.where(number == 0, 0, tl.minimum(stated[0], stated[1]))
    high = tl.where(number == sizes.sequences - 1, sizes.queries, tl.maximum(stated[0], stated[1]))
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
        out = tl.broadcast_to(value[:, None], [_ROWS, config.value_block])
        for head in range(sizes.heads):
            place = seq.batch, query, seq.group * sizes.heads + head
            is_left = (query < high) & (claim < 2)
            store_rows(results, sizes, place, out, value - float("inf"), is_left, config)
