"""The Triton kernel that appends. `launch` defines its arguments, and `step` what they mean.

Triton cannot compare a struct with None if that holds a None, so constants tell which are absent.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fmha._append.stores import columns_of, heads_of, nan_where, store


@triton.jit
def _entry(table: tensor, row: tensor, exists: tensor) -> tensor:
    return tl.load(table.ptr + row * table.row_stride, exists, 0).to(tl.int64)


@triton.jit
def _owner(tokens: tensor, token: tensor, sequences: tensor, SEQUENCES: constexpr) -> tensor:
    """The token's sequence, or -1; its index among that sequence's tokens; and their number.

    Every sequence is asked, since a broken start could lead a bisection past the right one.
    """
    if tokens.starts is None:
        sequence, index, count = token // tokens.rows, token % tokens.rows, tokens.rows
    else:
        found = tl.full((SEQUENCES,), -1, tl.int32)
        for first in range(0, sequences, SEQUENCES):
            numbers = first + tl.arange(0, SEQUENCES)
            begins = _entry(tokens.starts, numbers, numbers < sequences)
            ends = _entry(tokens.starts, numbers + 1, numbers < sequences)
            is_own = (begins >= 0) & (begins <= token) & (token < ends) & (ends <= tokens.rows)
            found = tl.where(is_own, numbers, found)
        sequence = tl.max(found).to(tl.int64)
        begin = _entry(tokens.starts, sequence, sequence >= 0)
        index, count = token - begin, _entry(tokens.starts, sequence + 1, sequence >= 0) - begin
    return sequence, index, count


@triton.jit
def _place(places: tensor, sequence: tensor, index: tensor, count: tensor) -> tensor:
    """The token's place in its slot or pages, where those begin, and whether it is a key at all."""
    is_live = sequence >= 0
    if places.lengths is None:
        place = _entry(places.k_len, sequence, is_live) - count + index
    else:
        place = _entry(places.lengths, sequence, is_live) + index
    begin = place * 0
    if places.k_start is not None:
        start = _entry(places.k_start, sequence, is_live)
        is_live &= start >= 0
        if places.table is None:
            begin = start
        else:
            is_live &= place >= start
    return place, begin, is_live & (place >= 0)


@triton.jit
def _position(
    rotary: tensor, token: tensor, sequence: tensor, place: tensor, index: tensor, is_live: tensor
) -> tensor:
    position = place
    if rotary.positions is not None:
        position = _entry(rotary.positions, token, is_live)
    if rotary.first_positions is not None:
        position = _entry(rotary.first_positions, sequence, is_live) + index
    return position


@triton.jit
def _load(x: tensor, start: tensor, is_head: tensor, FORMAT: constexpr) -> tensor:
    columns = tl.arange(0, FORMAT.columns)[None, :]
    return tl.load(start + columns_of(x, columns), is_head & (columns < FORMAT.size), 0)


@triton.jit
def _rotated(
    x: tensor,
    source: tensor,
    start: tensor,
    is_head: tensor,
    rotary: tensor,
    position: tensor,
    is_live: tensor,
    ROTATION: constexpr,
) -> tensor:
    """`x` was loaded from `start`. A position that the tables lack gives NaN."""
    columns = tl.arange(0, x.shape[1])[None, :] - ROTATION.start
    if ROTATION.is_interleaved:
        is_first, partner, angle = columns % 2 == 0, columns ^ 1, columns // 2
    else:
        is_first = columns < ROTATION.half
        partner = tl.where(is_first, columns + ROTATION.half, columns - ROTATION.half)
        angle = tl.where(is_first, columns, partner)
    turns = is_live & (columns >= 0) & (columns < 2 * ROTATION.half)
    is_known = turns & (position >= 0) & (position < rotary.rows)
    cos_at = position * rotary.cos.row_stride + angle * rotary.cos.column_stride
    sin_at = position * rotary.sin.row_stride + angle * rotary.sin.column_stride
    cos = nan_where(~is_known, tl.load(rotary.cos.ptr + cos_at, is_known, 0).to(tl.float32))
    sin = tl.load(rotary.sin.ptr + sin_at, is_known, 0).to(tl.float32)
    others = start + columns_of(source, partner + ROTATION.start)
    other = tl.load(others, is_head & turns, 0).to(tl.float32)
    turned = x.to(tl.float32) * cos + tl.where(is_first, -other, other) * sin
    return tl.where(turns & is_head, turned.to(x.dtype), x)


@triton.jit
def _append_token(
    program: tensor,
    new: tensor,
    k: tensor,
    k_target: tensor,
    v: tensor,
    v_target: tensor,
    places: tensor,
    rotary: tensor,
    HEADS: constexpr,
    SEQUENCES: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    ROTATION: constexpr,
) -> None:
    token = (program // new.blocks).to(tl.int64)
    heads = program % new.blocks * HEADS + tl.arange(0, HEADS)[:, None]
    sequence, index, count = _owner(new, token, places.sequences, SEQUENCES)
    place, begin, is_live = _place(places, sequence, index, count)
    row = begin + place
    has_place = is_live & (place < places.slot) & (row < places.room)
    if places.table is not None:
        table, size = places.table, tl.maximum(places.page_size, 1)
        entry = table.ptr + sequence * table.row_stride + row // size * table.column_stride
        page, row = tl.load(entry, has_place, -1).to(tl.int64), row % size
    elif places.lengths is None:
        page = row * 0
    else:
        page = sequence
    has_place &= (page >= 0) & (page < places.pages)

    is_written = has_place & (heads < k.heads)
    start = heads_of(k.x, token // new.rows, token % new.rows, heads, k.heads_in_group)
    x = _load(k.x, start, is_written, KEY)
    if ROTATION is not None:
        position = _position(rotary, token, sequence, place, index, is_live)
        x = _rotated(x, k.x, start, is_written, rotary, position, is_live, ROTATION)
    store(k_target, (page, row, heads, k.heads_in_group), x, is_written, KEY)
    if VALUE is not None:
        is_written = has_place & (heads < v.heads)
        values = heads_of(v.x, token // new.rows, token % new.rows, heads, v.heads_in_group)
        y = _load(v.x, values, is_written, VALUE)
        store(v_target, (page, row, heads, v.heads_in_group), y, is_written, VALUE)


@triton.jit
def _rotate_query(
    program: tensor,
    queries: tensor,
    q: tensor,
    rotated: tensor,
    places: tensor,
    rotary: tensor,
    HEADS: constexpr,
    SEQUENCES: constexpr,
    KEY: constexpr,
    ROTATION: constexpr,
) -> None:
    token = (program // queries.blocks).to(tl.int64)
    heads = program % queries.blocks * HEADS + tl.arange(0, HEADS)[:, None]
    sequence, index, count = _owner(queries, token, places.sequences, SEQUENCES)
    if not ROTATION.queries_advance:
        index = index * 0
    place, _, is_live = _place(places, sequence, index, count)
    position = _position(rotary, token, sequence, place, index, is_live)
    outer, row, is_head = token // queries.rows, token % queries.rows, heads < q.heads
    start = heads_of(q.x, outer, row, heads, q.heads_in_group)
    x = _load(q.x, start, is_head, KEY)
    x = _rotated(x, q.x, start, is_head, rotary, position, is_live, ROTATION)
    columns = tl.arange(0, KEY.columns)[None, :]
    results = heads_of(rotated, outer, row, heads, q.heads_in_group) + columns
    tl.store(results, x, is_head & (columns < KEY.size))


@triton.jit
def _count_keys(
    program: tensor, new: tensor, places: tensor, new_lengths: tensor, SEQUENCES: constexpr
) -> None:
    numbers = program * SEQUENCES + tl.arange(0, SEQUENCES)
    exists = numbers < places.sequences
    total = _entry(places.lengths, numbers, exists)
    if new.starts is None:
        total += new.rows
    else:
        begins, ends = _entry(new.starts, numbers, exists), _entry(new.starts, numbers + 1, exists)
        is_whole = (begins >= 0) & (begins <= ends) & (ends <= new.rows)
        total = tl.where(is_whole, total + ends - begins, -1)
    total = tl.minimum(tl.maximum(total, -1), 2**31 - 1)
    tl.store(new_lengths + numbers, total.to(tl.int32), exists)


@triton.jit
def append(
    new: tensor,
    k: tensor,
    k_target: tensor,
    v: tensor,
    v_target: tensor,
    queries: tensor,
    q: tensor,
    rotated: tensor,
    places: tensor,
    rotary: tensor,
    new_lengths: tensor,
    HEADS: constexpr,
    SEQUENCES: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    ROTATION: constexpr,
    HAS_QUERY: constexpr,
) -> None:
    """A program takes `HEADS` heads of a new token, or of a query; or else `SEQUENCES` lengths."""
    program = tl.program_id(0)
    if program < new.programs:
        _append_token(
            program, new, k, k_target, v, v_target, places, rotary, HEADS, SEQUENCES, KEY, VALUE,
            ROTATION,
        )  # fmt: skip
    program -= new.programs
    if HAS_QUERY:
        if (program >= 0) & (program < queries.programs):
            _rotate_query(
                program, queries, q, rotated, places, rotary, HEADS, SEQUENCES, KEY, ROTATION
            )
        program -= queries.programs
    if new_lengths is not None:  # noqa: SIM102 (the first is decided when it is compiled)
        if program >= 0:
            _count_keys(program, new, places, new_lengths, SEQUENCES)
