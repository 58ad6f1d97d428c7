"""The kernels that summarize masks. Importing this module imports Triton.

An input's three leading axes have any strides. Outputs are contiguous, with those axes flattened
into one of *planes*.
"""

import triton
import triton.language as tl

from fmha._spec import mask
from fmha._tiles import format

_CELL = tl.constexpr(mask.CELL)
_WORD = tl.constexpr(format.WORD)
_LINE = tl.constexpr(format.LINE)
_SOME_VISIBLE = tl.constexpr(mask.SOME_VISIBLE)
_SOME_HIDDEN = tl.constexpr(mask.SOME_HIDDEN)
VECTOR_BYTES = tl.constexpr(16)


@triton.jit
def _plane_offset(
    plane: tl.tensor, groups: tl.tensor, heads: tl.tensor, strides: tl.tuple
) -> tl.tensor:
    batch, group, head = plane // heads // groups, plane // heads % groups, plane % heads
    return (
        batch.to(tl.int64) * strides[0]
        + group.to(tl.int64) * strides[1]
        + head.to(tl.int64) * strides[2]
    )


@triton.jit
def _words_in(size: tl.tensor) -> tl.tensor:
    return tl.cdiv(size, _LINE) * (_LINE // _WORD)


@triton.jit
def _present(word: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """The bits of a word that stand for keys before the end."""
    count = tl.minimum(tl.maximum(keys - word * _WORD, 0), _WORD).to(tl.int64)
    return ((1 << count) - 1).to(tl.uint32)


@triton.jit
def _key_offset(key: tl.tensor, key_stride: tl.tensor, adjacent: tl.constexpr) -> tl.tensor:
    """Only where it knows the stride to be 1 does Triton give neighbouring keys to a warp."""
    if adjacent:
        return key
    else:
        return key.to(tl.int64) * key_stride


@triton.jit
def _pack_vectors(
    rows: tl.tensor, is_row: tl.tensor, first_key: tl.tensor, keys: tl.tensor, words: tl.constexpr
) -> tl.tensor:
    """Packs four entries at a time: at the speed of memory there is no time to visit each one."""
    quad = tl.arange(0, words * 8)[None, None, :]
    column = first_key // 4 + quad
    is_key = column < keys // VECTOR_BYTES * 4  # Spelt so that whole vectors are seen to agree.
    x = tl.load(rows + column, is_row & is_key, other=0)
    # A byte's top bit becomes whether it is nonzero. One product gathers those in the top nibble.
    nonzero = (((x & 0x7F7F7F7F) + 0x7F7F7F7F) | x) & 0x80808080
    nibbles = (nonzero * 0x00204081) >> 28 << (quad % 8 * 4).to(tl.uint32)
    return tl.sum(tl.reshape(nibbles, (rows.shape[0], rows.shape[1], words, 8)), 3)


@triton.jit
def _pack_bytes(
    rows: tl.tensor,
    is_row: tl.tensor,
    first_key: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    words: tl.constexpr,
    adjacent: tl.constexpr,
) -> tl.tensor:
    key = first_key + tl.arange(0, words * _WORD)[None, None, :]
    x = tl.load(rows + _key_offset(key, key_stride, adjacent), is_row & (key < keys), other=0)
    bits = (x != 0).to(tl.uint32) << (key % _WORD).to(tl.uint32)
    return tl.sum(tl.reshape(bits, (rows.shape[0], rows.shape[1], words, _WORD)), 3)


@triton.jit
def _transpose_bits(x: tl.tensor) -> tl.tensor:
    """Transposes each 32x32 matrix of bits that lies along the last axis.

    A round swaps one bit of the row's number with that bit of the column's, then rotates the row's
    number to bring the next bit last. Five rounds restore the order.
    """
    outer: tl.constexpr = x.shape[0]
    inner: tl.constexpr = x.shape[1]
    for bit in tl.static_range(5):
        even, odd = tl.split(tl.reshape(x, (outer, inner, _WORD // 2, 2)))
        # The mask is 0x55555555, 0x33333333, ...: the columns in which the bit is clear.
        moved = ((even >> (1 << bit)) ^ odd) & (0xFFFFFFFF // ((1 << (1 << bit)) + 1))
        pairs = tl.join(even ^ (moved << (1 << bit)), odd ^ moved)
        x = tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), (outer, inner, _WORD))
    return x


@triton.jit
def _any_in_cell(x: tl.tensor) -> tl.tensor:
    """From words ``[32, bands, words]`` to ``[bands / 2, words / 2]``."""
    blocks = tl.reshape(tl.max(x, 0), (x.shape[1] // 2, 2, x.shape[2] // 2, 2))
    return tl.max(tl.max(blocks, 3), 1) != 0


@triton.jit
def classify_matrix(
    dense: tl.tensor,
    cells: tl.tensor,
    by_query: tl.tensor,
    by_key: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    cell_row_stride: tl.tensor,
    cell_key_stride: tl.tensor,
    batch_stride: tl.tensor,
    group_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    key_stride: tl.tensor,
    bands: tl.constexpr,
    words: tl.constexpr,
    adjacent: tl.constexpr,
    vectors: tl.constexpr,
) -> None:
    """A program takes `bands` of 32 queries by `words` of 32 keys.

    With `vectors`, rows are made of whole aligned vectors, and strides count those.
    """
    key_tiles, query_tiles = tl.cdiv(keys, words * _WORD), tl.cdiv(queries, bands * _WORD)
    first_word = tl.program_id(0) % key_tiles * words
    first_band = tl.program_id(0) // key_tiles % query_tiles * bands
    plane = tl.program_id(0) // key_tiles // query_tiles

    band = first_band + tl.arange(0, bands)
    row = band[None, :, None] * _WORD + tl.arange(0, _WORD)[:, None, None]
    is_row = row < queries
    offset = _plane_offset(plane, groups, heads, (batch_stride, group_stride, head_stride))
    offset += row.to(tl.int64) * row_stride
    if vectors:
        rows = dense.to(tl.pointer_type(tl.uint32)) + offset * (VECTOR_BYTES // 4)
        visible = _pack_vectors(rows, is_row, first_word * _WORD, keys, words)
    else:
        visible = _pack_bytes(
            dense + offset, is_row, first_word * _WORD, keys, key_stride, words, adjacent
        )

    plane = plane.to(tl.int64)
    word = first_word + tl.arange(0, words)
    row_words, key_words = _words_in(keys), _words_in(queries)
    tl.store(
        by_query + (plane * queries + row) * row_words + word[None, None, :],
        visible.to(tl.int32, bitcast=True),
        is_row & (word < row_words)[None, None, :],
    )
    key = word[None, :, None] * _WORD + tl.arange(0, _WORD)[None, None, :]
    tl.store(
        by_key + (plane * keys + key) * key_words + band[:, None, None],
        _transpose_bits(tl.permute(visible, (1, 2, 0))).to(tl.int32, bitcast=True),
        (key < keys) & (band < key_words)[:, None, None],
    )

    hidden = tl.where(is_row, visible ^ _present(word, keys)[None, None, :], 0)
    cell_row = first_band // 2 + tl.arange(0, bands // 2)[:, None]
    cell_key = first_word // 2 + tl.arange(0, words // 2)[None, :]
    cell_rows, cell_keys = tl.cdiv(queries, _CELL), tl.cdiv(keys, _CELL)
    cells += plane * cell_rows * cell_keys
    tl.store(
        cells + cell_row.to(tl.int64) * cell_row_stride + cell_key.to(tl.int64) * cell_key_stride,
        _cell_flags(_any_in_cell(visible), _any_in_cell(hidden)),
        (cell_row < cell_rows) & (cell_key < cell_keys),
    )


@triton.jit
def _cell_flags(some_visible: tl.tensor, some_hidden: tl.tensor) -> tl.tensor:
    flags = tl.where(some_visible, _SOME_VISIBLE, 0) | tl.where(some_hidden, _SOME_HIDDEN, 0)
    return flags.to(tl.uint8)


@triton.jit
def classify_row(
    dense: tl.tensor,
    cells: tl.tensor,
    by_query: tl.tensor,
    by_key: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    keys: tl.tensor,
    batch_stride: tl.tensor,
    group_stride: tl.tensor,
    head_stride: tl.tensor,
    key_stride: tl.tensor,
    words: tl.constexpr,
    adjacent: tl.constexpr,
) -> None:
    """For a mask that all queries share. A program takes `words` of 32 keys."""
    key_tiles = tl.cdiv(keys, words * _WORD)
    plane, first_word = tl.program_id(0) // key_tiles, tl.program_id(0) % key_tiles * words
    # A cell's two words have an axis of their own: Triton 3.6 can reduce over the wrong threads
    # along an axis that a reshape made of two.
    cell = first_word // 2 + tl.arange(0, words // 2)
    word, bit = cell[:, None] * 2 + tl.arange(0, 2)[None, :], tl.arange(0, _WORD)[None, None, :]
    key = word[:, :, None] * _WORD + bit
    dense += _plane_offset(plane, groups, heads, (batch_stride, group_stride, head_stride))
    x = tl.load(dense + _key_offset(key, key_stride, adjacent), key < keys, other=0)
    visible = (x != 0).to(tl.uint32)
    bits = tl.sum(visible << bit.to(tl.uint32), 2)

    plane, row_words, cell_keys = plane.to(tl.int64), _words_in(keys), tl.cdiv(keys, _CELL)
    tl.store(by_key + plane * keys + key, -visible.to(tl.int32), key < keys)
    tl.store(by_query + plane * row_words + word, bits.to(tl.int32, bitcast=True), word < row_words)
    flags = _cell_flags(tl.max(bits, 1) != 0, tl.max(bits ^ _present(word, keys), 1) != 0)
    tl.store(cells + plane * cell_keys + cell, flags, cell < cell_keys)


@triton.jit
def bound_ranges(
    starts: tl.tensor,
    ends: tl.tensor,
    bounds: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    ranges: tl.tensor,
    batch_stride: tl.tensor,
    group_stride: tl.tensor,
    head_stride: tl.tensor,
    row_stride: tl.tensor,
    range_stride: tl.tensor,
) -> None:
    """A program takes one range of one cell of queries. `starts` and `ends` have equal strides."""
    program, query_cells = tl.program_id(0), tl.cdiv(queries, _CELL)
    plane = program // ranges // query_cells
    row = program // ranges % query_cells * _CELL + tl.arange(0, _CELL)
    row = tl.minimum(row, queries - 1)  # Repeating the last query changes no bound.
    offset = _plane_offset(plane, groups, heads, (batch_stride, group_stride, head_stride))
    offset += row.to(tl.int64) * row_stride + (program % ranges).to(tl.int64) * range_stride
    start = tl.minimum(tl.maximum(tl.load(starts + offset), 0), keys)
    end = tl.minimum(tl.maximum(tl.load(ends + offset), 0), keys)

    high = tl.max(tl.where(start < end, end, 0), 0)
    bounds += program.to(tl.int64) * 4
    tl.store(bounds, tl.min(tl.where(start < end, start, high), 0))
    tl.store(bounds + 1, high)
    tl.store(bounds + 2, tl.max(start, 0))
    tl.store(bounds + 3, tl.min(end, 0))


@triton.jit
def find_reach(
    bounds: tl.tensor,
    reach: tl.tensor,
    query_cells: tl.tensor,
    key_cells: tl.tensor,
    ranges: tl.tensor,
    owned: tl.constexpr,
    step: tl.constexpr,
) -> None:
    """A program takes `owned` cells of keys, and walks a plane's bounds, `step` at a time."""
    key_tiles, count = tl.cdiv(key_cells, owned), query_cells * ranges
    plane = (tl.program_id(0) // key_tiles).to(tl.int64)
    cell = tl.program_id(0) % key_tiles * owned + tl.arange(0, owned)
    first_key = cell[:, None] * _CELL
    bounds += plane * count * 4
    first = tl.full((owned, step), 0, tl.int32) + count
    last = tl.full((owned, step), -1, tl.int32)
    for begin in range(0, count, step):
        index = begin + tl.arange(0, step)[None, :]
        low = tl.load(bounds + index * 4, index < count, other=0)
        high = tl.load(bounds + index * 4 + 1, index < count, other=0)
        touches = (low - _CELL < first_key) & (high > first_key)
        first = tl.where(touches, tl.minimum(first, index), first)
        last = tl.where(touches, index, last)

    end = (tl.max(last, 1) + ranges) // ranges
    reach += (plane * key_cells + cell) * 2
    tl.store(reach, tl.minimum(tl.min(first, 1) // ranges, end), cell < key_cells)
    tl.store(reach + 1, end, cell < key_cells)
