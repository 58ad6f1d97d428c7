"""Hides scores within a tile. With `transposed`, tiles are ``[keys, queries]``."""

import math

import triton
import triton.language as tl

from fmha._spec.mask import CELL
from fmha.backends._triton_keys import Sequence
from fmha.backends.triton._arguments import KernelProblem
from fmha.backends.triton._kernels.memory import Span, along_keys, along_queries, table_rows

INFINITY = tl.constexpr(math.inf)
_WORD = tl.constexpr(32)
_CELL = tl.constexpr(CELL)


@triton.jit
def _load_words(
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    rows: Span,
    index: tl.tensor,
    wanted: tl.tensor,
    transposed: tl.constexpr,
) -> tl.tensor:
    """``[rows, index]``. Clamping also serves a mask that has one word for all columns."""
    bits, slots = call.bits.by_key if transposed else call.bits.by_query, call.bits.slots
    if slots is None:
        pointers = table_rows(bits, seq, head, rows.first + rows.offsets)[:, None]
        pointers += tl.minimum(index, bits.columns - 1)[None, :]
    else:
        row = (rows.first.to(tl.int32) + rows.offsets)[:, None]
        last = ((call.q_rows if transposed else call.k_rows) - 1) // _CELL
        own, other = row // _CELL, tl.minimum(index // (_CELL // _WORD), last)[None, :]
        cells = table_rows(slots, seq, head, other if transposed else own)
        slot = tl.load(cells + (own if transposed else other), rows.valid[:, None] & wanted, 0)
        pointers = table_rows(bits, seq, head, slot.to(tl.int64) * _CELL + row % _CELL)
        pointers += (index % (_CELL // _WORD))[None, :]
    return tl.load(pointers, mask=rows.valid[:, None] & wanted, other=0).to(tl.uint32, bitcast=True)


@triton.jit
def _tile_words(
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    rows: Span,
    columns: Span,
    mixed: tl.tensor,
    config: tl.constexpr,
    transposed: tl.constexpr,
) -> tl.tensor:
    """``[rows, words]``, such that the first bit is the tile's first column."""
    width: tl.constexpr = columns.offsets.shape[0]
    first = columns.first.to(tl.int32)
    index = first // _WORD + tl.arange(0, (width + _WORD - 1) // _WORD)
    words = _load_words(call, seq, head, rows, index, mixed, transposed)
    if config.has_layout or width < _WORD:
        following = _load_words(call, seq, head, rows, index + 1, mixed, transposed)
        pairs = following.to(tl.uint64) << _WORD | words.to(tl.uint64)
        words = (pairs >> (first % _WORD).to(tl.uint64)).to(tl.uint32)
    return words


@triton.jit
def _mask_by_bits(
    scores: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    mixed: tl.tensor,
    config: tl.constexpr,
    transposed: tl.constexpr,
) -> tl.tensor:
    if transposed:
        words = _tile_words(call, seq, head, keys, queries, mixed, config, True)
    elif config.skips_tiles:
        words = _tile_words(call, seq, head, queries, keys, mixed, config, False)
    else:  # Paged keys are not adjacent, so each is given a word of its own.
        words = _load_words(call, seq, head, queries, keys.offsets // _WORD, mixed, False)
        words >>= (keys.offsets % _WORD).to(tl.uint32)[None, :]
    if mixed:  # The loads stay outside, where the compiler can issue them ahead.
        selectors = (1 << tl.arange(0, scores.shape[1] // words.shape[1])).to(tl.uint32)
        chosen = (words[:, :, None] & selectors[None, None, :]).reshape(scores.shape)
        scores = tl.where(chosen != 0, scores, -INFINITY)
    return scores


@triton.jit
def _mask_by_ranges(
    scores: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    config: tl.constexpr,
    transposed: tl.constexpr,
) -> tl.tensor:
    starts = table_rows(call.ranges.start, seq, head, queries.first + queries.offsets)
    ends = table_rows(call.ranges.end, seq, head, queries.first + queries.offsets)
    key = along_keys(keys.first.to(tl.int32) + keys.offsets, transposed)
    visible = tl.full(scores.shape, 0, tl.int1)
    for r in tl.static_range(tl.constexpr(config.ranges)):
        start = along_queries(tl.load(starts + r, mask=queries.valid, other=0), transposed)
        end = along_queries(tl.load(ends + r, mask=queries.valid, other=0), transposed)
        visible |= (key >= start) & (key < end)
    return tl.where(visible, scores, -INFINITY)


@triton.jit
def _mask_edges(
    scores: tl.tensor,
    seq: Sequence,
    queries: Span,
    k0: tl.tensor,
    config: tl.constexpr,
    transposed: tl.constexpr,
) -> tl.tensor:
    """Hides the keys outside the band or past the end. Interior tiles pay for one branch.

    Bounds are worked out for each row, since a thread holds two rows but many columns.
    """
    q0 = queries.position
    on_edge = (k0 < q0 + queries.length - 1 + seq.lowest) | (
        k0 + config.block_k - 1 > q0 + seq.highest
    )
    if not transposed:  # There, a key past the end has a row to itself, which is never stored.
        on_edge |= k0 + config.block_k > seq.k_len
    elif config.function is not None:  # It may be NaN for a query past the end.
        on_edge |= q0 + config.block_q > seq.q_len
    if on_edge:
        rows = (tl.arange(0, scores.shape[0]) if transposed else queries.offsets)[:, None]
        columns = tl.arange(0, scores.shape[1])[None, :]
        if transposed:
            first, last = rows + (k0 - q0 - seq.highest), rows + (k0 - q0 - seq.lowest)
            if config.function is not None:
                last = tl.minimum(last, seq.q_len - 1 - q0)
        else:
            first, last = rows + (q0 - k0 + seq.lowest), rows + (q0 - k0 + seq.highest)
            last = tl.minimum(last, seq.k_len - 1 - k0)
        scores = tl.where((columns >= first) & (columns <= last), scores, -INFINITY)
    return scores


@triton.jit
def apply_masks(
    scores: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    mixed: tl.tensor,
    config: tl.constexpr,
    transposed: tl.constexpr = False,
) -> tl.tensor:
    """The scores with -inf where hidden. `mixed` comes from `next_tile`."""
    if config.has_bits:
        scores = _mask_by_bits(scores, call, seq, head, queries, keys, mixed, config, transposed)
    if config.ranges:  # noqa: SIM102 (one test is made at compile time, the other at run time)
        if mixed:
            scores = _mask_by_ranges(scores, call, seq, head, queries, keys, config, transposed)
    return _mask_edges(scores, seq, queries, keys.position, config, transposed)
