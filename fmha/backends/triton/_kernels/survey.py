"""Examines a layout before the attention kernels run, so that they meet only intact sequences.

What makes a sequence broken is defined in `fmha._spec.sequences`. Those kernels also find their
tiles by bisection, so a sequence that begins inside an earlier one's queries counts as broken too;
and in the backward, where a packed key has one writer, one that begins inside earlier keys.
"""

import triton
import triton.language as tl

from fmha.backends._triton_keys import (
    KeySource,
    clamp,
    has_bad_page,
    is_impossible,
    nan_if,
    read_keys,
    read_span,
)
from fmha.backends.triton._arguments import StatedLayout
from fmha.backends.triton._kernels.masks import INFINITY

_FILL_ROWS = tl.constexpr(64)
_FILL_COLUMNS = tl.constexpr(64)


@triton.jit
def check_pages(layout: StatedLayout, bad_pages: tl.tensor, width: tl.constexpr) -> None:
    """A program for each sequence notes whether a page that holds its keys is not in the cache."""
    number = tl.program_id(0)
    source = KeySource(layout.pages, layout.pages_per_sequence, layout.page_size, layout.k_rows)
    keys = read_keys(layout, number, layout.key_positions, layout.slot)
    tl.store(bad_pages + number, has_bad_page(source, number, keys, (0, 1), width).to(tl.int32))


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _taken(starts: tl.tensor, number: tl.tensor, rows: tl.tensor, before: tl.tensor) -> tl.tensor:
    """Where the rows of all earlier sequences end. `before` is that of the previous turn."""
    begin, end = tl.load(starts + tl.maximum(number - 1, 0)), tl.load(starts + number)
    end = tl.where(is_impossible(begin, end, rows, None), 0, end)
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
    """Writes `spans`, and the results of the rows that no intact sequence owns. One program a head.

    A broken span may cover rows of intact sequences. The attention kernel overwrites those.
    """
    count, rows, zero = layout.sequences, layout.q_rows, tl.full((), 0, tl.int32)
    _fill(result, lse, size, rows, (zero, tl.load(layout.q_start)), 0.0, -INFINITY)
    _fill(result, lse, size, rows, (tl.load(layout.q_start + count), rows), 0.0, -INFINITY)
    tl.debug_barrier()

    nan = nan_if(True)
    queries_before, keys_before = zero, zero
    for first in range(0, count, width):
        index = first + tl.arange(0, width)
        number = tl.minimum(index, count - 1)
        q_begin, q_len, bad_queries = read_span(layout.q_start, number, rows, None)
        k_begin, k_len, bad_keys = read_keys(layout, number, layout.key_positions, layout.slot)
        q_taken = _taken(layout.q_start, number, rows, queries_before)
        queries_before = tl.max(q_taken)
        broken = bad_queries | bad_keys | (q_begin < q_taken)
        if bad_pages is not None:
            broken |= tl.load(bad_pages + number) != 0
        k_taken = number * 0
        if lse is None and layout.k_len is None:
            k_taken = _taken(layout.k_start, number, layout.k_rows, keys_before)
            keys_before = tl.max(k_taken)
            broken |= (k_begin < k_taken) & (k_len > 0)

        is_written = (index < count) & (tl.program_id(0) == 0)
        k_begin = tl.where(broken, k_taken, tl.maximum(k_begin, k_taken))
        tl.store(spans + index, tl.where(broken, q_taken, q_begin), mask=is_written)
        tl.store(spans + count + index, tl.where(broken, 0, q_len), mask=is_written)
        tl.store(spans + 2 * count + index, k_begin, mask=is_written)
        tl.store(spans + 3 * count + index, tl.where(broken, 0, k_len), mask=is_written)

        pending = tl.min(tl.where(broken, index, count))
        while pending < count:
            span = tl.load(layout.q_start + pending), tl.load(layout.q_start + pending + 1)
            _fill(result, lse, size, rows, span, nan, nan)
            pending = tl.min(tl.where(broken & (index > pending), index, count))
