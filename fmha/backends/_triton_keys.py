"""Triton helpers that prefill and decoding share: sequences, their band, and their keys' rows.

A key's *position* is its row of a contiguous cache, or its place in its sequence's pages. A
sequence is *broken*, as `fmha._spec.sequences` defines, by an impossible span or a bad page.
"""

from typing import NamedTuple

import triton
import triton.language as tl

_NAN_BITS = tl.constexpr(0x7FC00000)


class Sequence(NamedTuple):
    """One sequence, as one group of heads sees it. Fields are scalars, or vectors over several."""

    number: tl.tensor
    batch: tl.tensor  # Its entry on the tensors' batch axis; 0 under a layout.
    group: tl.tensor
    q_begin: tl.tensor  # The row of its query 0.
    q_len: tl.tensor
    k_begin: tl.tensor  # The position of its key 0.
    k_len: tl.tensor
    lowest: tl.tensor  # The band: its query i sees its keys from i + lowest to i + highest.
    highest: tl.tensor


class KeySource(NamedTuple):
    """A cache of `rows` keys, and the page table that leads from positions to them."""

    pages: tl.tensor  # int32 [sequences, table_width], or None if the cache is contiguous.
    table_width: tl.tensor
    page_size: tl.tensor
    rows: tl.tensor


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.maximum(low, tl.minimum(x, high))


@triton.jit
def nan_if(condition: tl.tensor) -> tl.tensor:
    """NaN if `condition`, else 0. Made from bits: Triton takes a NaN constant for a changed one."""
    return tl.where(condition, _NAN_BITS, 0).to(tl.float32, bitcast=True)


@triton.jit
def raise_largest(
    pointers: tl.tensor, largest: tl.tensor, total: tl.tensor, mask: tl.tensor
) -> None:
    """For `Problem.max_scores`. A maximum passes over a NaN, but the weights' `total` has it."""
    largest = tl.where(total != total, nan_if(True), largest)
    tl.atomic_max(pointers, largest, mask=mask, sem="relaxed")


@triton.jit
def is_impossible(begin: tl.tensor, end: tl.tensor, limit: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Whether a span runs backwards, leaves ``0:limit``, or is longer than `most`, if not None."""
    is_outside = (begin < 0) | (end < begin) | (end > limit)
    return is_outside if most is None else is_outside | (end - begin > most)


@triton.jit
def read_span(starts: tl.tensor, number: tl.tensor, limit: tl.tensor, most: tl.tensor) -> tl.tuple:
    """A packed sequence's start and length, and whether they are impossible; if so, both are 0."""
    begin, end = tl.load(starts + number), tl.load(starts + number + 1)
    is_bad = is_impossible(begin, end, limit, most)
    return tl.where(is_bad, 0, begin), tl.where(is_bad, 0, end - begin), is_bad


@triton.jit
def read_keys(layout: tl.tuple, number: tl.tensor, limit: tl.tensor, most: tl.tensor) -> tl.tuple:
    """As `read_span`, for the keys of any layout: a struct with `k_start`, `k_len` and `pages`."""
    begin = number * 0 if layout.k_start is None else tl.load(layout.k_start + number)
    if layout.k_len is None:
        end = tl.load(layout.k_start + number + 1)
    elif layout.pages is None:
        # The sum cannot overflow, and is impossible whenever either term was cut.
        end = clamp(begin, -1, limit) + clamp(tl.load(layout.k_len + number), -1, limit + 1)
    else:
        end = tl.load(layout.k_len + number)
    is_bad = is_impossible(begin, end, limit, most)
    return tl.where(is_bad, 0, begin), tl.where(is_bad, 0, end - begin), is_bad


@triton.jit
def band_limits(
    q_len: tl.tensor, k_len: tl.tensor, left: tl.tensor, right: tl.tensor, bottom_right: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """`lowest` and `highest` of a band that reaches `left` and `right` keys from its diagonal."""
    diagonal = bottom_right * (k_len - q_len)
    return diagonal - left, diagonal + right


@triton.jit
def seen_keys(seq: Sequence, first: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The keys that the band shows to queries ``first:end``, as a start and an end.

    Both count from the sequence's key 0. If it shows none, the end may lie before the start.
    """
    return tl.maximum(first + seq.lowest, 0), tl.minimum(end + seq.highest, seq.k_len)


@triton.jit
def evaluate(
    config: tl.constexpr,
    values: tl.tuple,
    products: tl.tensor,
    seq: Sequence,
    head: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
) -> tl.tuple:
    """Runs ``config.function``. Positions that only pad a tile become the nearest real ones.

    So no load of the function leaves its tensor.
    """
    query, key = clamp(query, 0, seq.q_len - 1), clamp(key, 0, seq.k_len - 1)
    return config.function.evaluate(values, products, seq.number, head, query, key)


@triton.jit
def key_slots(
    source: KeySource, seq: Sequence, positions: tl.tensor, valid: tl.tensor, checked: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In a paged cache, the pages of `positions`, and their rows within those.

    Page numbers not yet `checked` are clamped to the cache.
    """
    table = source.pages + seq.number.to(tl.int64) * source.table_width
    pages = tl.load(table + positions // source.page_size, mask=valid, other=0)
    if not checked:
        pages = clamp(pages, 0, source.rows // source.page_size - 1)
    return pages, positions % source.page_size


@triton.jit
def has_bad_page(
    source: KeySource, number: tl.tensor, keys: tl.tuple, piece: tl.tuple, width: tl.constexpr
) -> tl.tensor:
    """Whether a page outside the cache holds any of `keys`, a first position and a count.

    Pages are checked in runs of `width`. A `piece` of ``(i, n)`` takes runs i, i + n, and so on.
    """
    table = source.pages + number.to(tl.int64) * source.table_width
    end = tl.where(keys[1] > 0, tl.cdiv(keys[0] + keys[1], source.page_size), 0)
    found = tl.full((width,), 0, tl.int32)
    for first in range(keys[0] // source.page_size + piece[0] * width, end, piece[1] * width):
        columns = first + tl.arange(0, width)
        pages = tl.load(table + columns, mask=columns < end, other=0)
        found |= ((pages < 0) | (pages >= source.rows // source.page_size)).to(tl.int32)
    return tl.max(found) != 0
