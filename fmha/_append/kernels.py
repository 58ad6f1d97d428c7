"""The Triton kernel that appends. A program takes a few heads of one token."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

_NAN = constexpr(float("nan"))


@triton.jit
def _heads_of(x: tensor, outer: tensor, row: tensor, heads: tensor) -> tensor:
    """Pointers ``[heads, 1]`` to the first column of each head."""
    return x.ptr + outer * x.outer_stride + row * x.row_stride + heads[:, None] * x.head_stride


@triton.jit
def _rotated(
    start: tensor,
    stride: tensor,
    columns: tensor,
    is_inside: tensor,
    rotary: tensor,
    position: tensor,
    IS_INTERLEAVED: constexpr,
) -> tensor:
    x = tl.load(start + columns * stride, is_inside)
    if rotary is not None:
        half = rotary.half
        if IS_INTERLEAVED:
            is_first, partner, angle = columns % 2 == 0, columns ^ 1, columns // 2
        else:
            is_first, angle = columns < half, columns % half
            partner = tl.where(is_first, columns + half, columns - half)
        turns = columns < 2 * half
        is_known = turns & (position >= 0) & (position < rotary.positions)
        cos_at = position * rotary.cos_row_stride + angle * rotary.cos_column_stride
        sin_at = position * rotary.sin_row_stride + angle * rotary.sin_column_stride
        cos = tl.load(rotary.cos + cos_at, is_known, _NAN).to(tl.float32)
        sin = tl.load(rotary.sin + sin_at, is_known, _NAN).to(tl.float32)
        other = tl.load(start + partner * stride, is_inside & turns).to(tl.float32)
        turned = x.to(tl.float32) * cos + tl.where(is_first, -other, other) * sin
        x = tl.where(turns, turned.to(x.dtype), x)
    return x


@triton.jit
def append(
    k: tensor,
    v: tensor,
    k_cache: tensor,
    v_cache: tensor,
    q: tensor,
    rotated: tensor,
    lengths: tensor,
    new_lengths: tensor,
    table: tensor,
    positions: tensor,
    rotary: tensor,
    sizes: tensor,
    HEADS: constexpr,
    COLUMNS: constexpr,
    IS_INTERLEAVED: constexpr,
    QUERIES_ADVANCE: constexpr,
) -> None:
    """Without pages, each sequence has one page: its entry of the cache."""
    program = tl.program_id(0).to(tl.int64)
    block, token = program % sizes.head_blocks, program // sizes.head_blocks % sizes.tokens
    sequence = program // sizes.head_blocks // sizes.tokens
    heads, columns = block * HEADS + tl.arange(0, HEADS), tl.arange(0, COLUMNS)[None, :]
    length = tl.load(lengths.ptr + sequence * lengths.row_stride).to(tl.int64)
    total = tl.minimum(tl.maximum(length + sizes.new, -1), 2**31 - 1).to(tl.int32)
    tl.store(new_lengths + sequence, total, (block == 0) & (token == 0))

    first = length
    if rotary is not None:
        first = tl.load(positions.ptr + sequence * positions.row_stride).to(tl.int64)
        is_inside = (heads < sizes.heads)[:, None] & (columns < sizes.key_dim)
        is_inside &= token < sizes.queries
        start, position = _heads_of(q, sequence, token, heads), first + token * QUERIES_ADVANCE
        x = _rotated(start, q.column_stride, columns, is_inside, rotary, position, IS_INTERLEAVED)
        tl.store(_heads_of(rotated, sequence, token, heads) + columns, x, is_inside)

    at = length + token
    column, row, page = at // sizes.rows, at % sizes.rows, sequence
    has_place = (token < sizes.new) & (at >= 0) & (column < sizes.table_columns)
    if table is not None:
        entry = table.ptr + sequence * table.row_stride + column * table.column_stride
        page = tl.load(entry, has_place, -1).to(tl.int64)
    is_written = (has_place & (page >= 0) & (page < sizes.pages) & (heads < sizes.groups))[:, None]

    is_inside = is_written & (columns < sizes.key_dim)
    start = _heads_of(k, sequence, token, heads)
    x = _rotated(start, k.column_stride, columns, is_inside, rotary, first + token, IS_INTERLEAVED)
    tl.store(_heads_of(k_cache, page, row, heads) + columns * k_cache.column_stride, x, is_inside)
    is_inside = is_written & (columns < sizes.value_dim)
    x = tl.load(_heads_of(v, sequence, token, heads) + columns * v.column_stride, is_inside)
    tl.store(_heads_of(v_cache, page, row, heads) + columns * v_cache.column_stride, x, is_inside)
