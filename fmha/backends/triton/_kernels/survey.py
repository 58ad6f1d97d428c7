"""Examines a layout before the attention kernels run, so that they meet only intact sequences.

What makes a sequence broken is defined in `fmha._core.sequences`. Those kernels also find their
tiles by bisection, so a sequence that begins inside an earlier one's queries counts as broken too;
and in the backward, where a packed key has one writer, one that begins inside earlier keys.
"""

import triton
import triton.language as tl

from fmha.backends.triton._arguments import StatedLayout
from fmha.backends.triton._kernels.masks import INFINITY, not_a_number
from fmha.backends.triton._kernels.schedule import clamp

_FILL_ROWS = tl.constexpr(64)
_FILL_COLUMNS = tl.constexpr(64)


@triton.jit
def _is_outside(begin: tl.tensor, end: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (begin < 0) | (end < begin) | (end > limit)


@triton.jit
def _keys(layout: StatedLayout, sequence: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The position of the first key, the number of keys, and whether those are impossible."""
    begin = (sequence * 0 if layout.k_start is None else tl.load(layout.k_start + sequence)).to(
        tl.int64
    )
    if layout.k_len is None:
        end = tl.load(layout.k_start + sequence + 1).to(tl.int64)
    else:
        end = tl.load(layout.k_len + sequence).to(tl.int64)
        if layout.pages is None:
            end += begin
    is_bad = _is_outside(begin, end, layout.key_positions) | (end - begin > layout.slot)
    return begin.to(tl.int32), tl.where(is_bad, 0, end - begin).to(tl.int32), is_bad


@triton.jit
def check_pages(layout: StatedLayout, bad_pages: tl.tensor, width: tl.constexpr) -> None:
    """A program for each sequence notes whether a page that holds its keys is not in the cache."""
    sequence = tl.program_id(0)
    begin, count, _ = _keys(layout, sequence)
    begin = tl.where(count > 0, begin, 0)
    end = tl.cdiv(begin + count, layout.page_size)
    table = layout.pages + sequence.to(tl.int64) * layout.pages_per_sequence
    found = tl.full((width,), 0, tl.int32)
    for first in range(begin // layout.page_size, end, width):
        columns = first + tl.arange(0, width)
        pages = tl.load(table + columns, mask=columns < end, other=0)
        found |= ((pages < 0) | (pages >= layout.k_rows // layout.page_size)).to(tl.int32)
    tl.store(bad_pages + sequence, tl.max(found))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _taken(starts: tl.tensor, sequence: tl.tensor, rows: tl.tensor, before: tl.tensor) -> tl.tensor:
    """Where the rows of all earlier sequences end. `before` is that of the previous turn."""
    begin, end = tl.load(starts + tl.maximum(sequence - 1, 0)), tl.load(starts + sequence)
    end = tl.where(_is_outside(begin, end, rows), 0, end)
    return tl.maximum(tl.associative_scan(end, 0, _larger), before)


@triton.jit
def _fill(
    result: tl.tensor,
    lse: tl.tensor,
    size: tl.tensor,
    q_rows: tl.tensor,
    span: tl.tuple,
    value: tl.tensor,
    lse_value: tl.tensor,
) -> None:
    """Sets this program's head in the rows of `span` that exist."""
    head, end = tl.program_id(0).to(tl.int64), clamp(span[1], 0, q_rows)
    tile = tl.full((_FILL_ROWS, _FILL_COLUMNS), value, tl.float32).to(result.dtype.element_ty)
    for first in range(clamp(span[0], 0, end), end, _FILL_ROWS):
        rows = first + tl.arange(0, _FILL_ROWS)
        pointers = result + (rows.to(tl.int64) * tl.num_programs(0) + head) * size
        for column in range(0, size, _FILL_COLUMNS):
            columns = column + tl.arange(0, _FILL_COLUMNS)[None, :]
            mask = (rows < end)[:, None] & (columns < size)
            tl.store(pointers[:, None] + columns, tile, mask=mask)
        if lse is not None:
            tl.store(lse + head * q_rows + rows, lse_value, mask=rows < end)


@triton.jit
def survey_sequences(
    layout: StatedLayout,
    bad_pages: tl.tensor,
    spans: tl.tensor,
    result: tl.tensor,
    lse: tl.tensor,
    size: tl.tensor,
    width: tl.constexpr,
) -> None:
    """A program for each head fills the rows that no intact sequence owns; the first, `spans`.

    A broken span may cover rows of intact sequences. The attention kernel overwrites those.
    """
    count, rows, zero = layout.sequences, layout.q_rows, tl.full((), 0, tl.int32)
    _fill(result, lse, size, rows, (zero, tl.load(layout.q_start)), 0.0, -INFINITY)
    _fill(result, lse, size, rows, (tl.load(layout.q_start + count), rows), 0.0, -INFINITY)
    tl.debug_barrier()

    nan = not_a_number()
    queries_before, keys_before = zero, zero
    for first in range(0, count, width):
        index = first + tl.arange(0, width)
        sequence = tl.minimum(index, count - 1)
        q_begin, q_end = tl.load(layout.q_start + sequence), tl.load(layout.q_start + sequence + 1)
        k_begin, k_len, broken = _keys(layout, sequence)
        q_taken = _taken(layout.q_start, sequence, rows, queries_before)
        queries_before = tl.max(q_taken)
        broken |= _is_outside(q_begin, q_end, rows) | (q_begin < q_taken)
        if bad_pages is not None:
            broken |= tl.load(bad_pages + sequence) != 0
        k_taken = sequence * 0
        if lse is None and layout.k_len is None:
            k_taken = _taken(layout.k_start, sequence, layout.k_rows, keys_before)
            keys_before = tl.max(k_taken)
            broken |= (k_begin < k_taken) & (k_len > 0)

        is_written = (index < count) & (tl.program_id(0) == 0)
        q_len = tl.where(broken, q_begin, q_end) - q_begin
        k_begin = tl.where(broken, k_taken, tl.maximum(k_begin, k_taken))
        tl.store(spans + index, tl.where(broken, q_taken, q_begin), mask=is_written)
        tl.store(spans + count + index, q_len, mask=is_written)
        tl.store(spans + 2 * count + index, k_begin, mask=is_written)
        tl.store(spans + 3 * count + index, tl.where(broken, 0, k_len), mask=is_written)

        pending = tl.min(tl.where(broken, index, count))
        while pending < count:
            span = tl.load(layout.q_start + pending), tl.load(layout.q_start + pending + 1)
            _fill(result, lse, size, rows, span, nan, nan)
            pending = tl.min(tl.where(broken & (index > pending), index, count))
