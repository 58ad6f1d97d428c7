"""The kernels that put rows in another order. Importing this module imports Triton."""

import triton
import triton.language as tl


@triton.jit
def _head_of(x: tl.tuple, batch: tl.tensor, group: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.ptr + batch * x.batch_stride + group * x.group_stride + head * x.head_stride


@triton.jit
def _move(
    move: tl.tuple,
    index: tl.tuple,
    batch: tl.tensor,
    group: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    columns: tl.constexpr,
    sums: tl.constexpr,
) -> None:
    source, target = move.source, move.target
    for first in range(0, move.size, columns):
        column = first + tl.arange(0, columns)[None, :]
        is_inside = (row < rows)[:, None] & (column < move.size)
        place = row[:, None].to(tl.int64) * target.row_stride + column
        if sums:
            wide: tl.constexpr = tl.float64 if source.ptr.dtype.element_ty.is_fp64() else tl.float32
            total = tl.full(place.shape, 0, wide)
        for head in range(move.heads):
            origin = tl.load(_head_of(index, batch, group, head) + row, row < rows, other=-1)
            origin = origin[:, None]
            offset = origin.to(tl.int64) * source.row_stride + column
            x = tl.load(_head_of(source, batch, group, head) + offset, is_inside & (origin >= 0), 0)
            if sums:
                total += x.to(wide)
            else:
                # The targets outgrow the L2 cache, and would only push the queries out of it.
                own = _head_of(target, batch, group, head) + place
                tl.store(own, x, is_inside, eviction_policy="evict_first")
        if sums:
            tl.store(_head_of(target, batch, group, 0) + place, total, is_inside)


@triton.jit
def take_rows(
    first: tl.tuple,
    second: tl.tuple,
    numbers: tl.tuple,
    index: tl.tuple,
    groups: tl.tensor,
    rows: tl.tensor,
    block: tl.constexpr,
    columns: tl.constexpr,
    sums: tl.constexpr,
) -> None:
    """A program fills `block` rows of one group in each target. `sums` adds up the heads."""
    blocks = tl.cdiv(rows, block)
    group, batch = tl.program_id(0) % groups, tl.program_id(0) // groups // blocks
    row = tl.program_id(0) // groups % blocks * block + tl.arange(0, block)
    _move(first, index, batch, group, row, rows, columns, sums)
    if second is not None:
        _move(second, index, batch, group, row, rows, columns, sums)
    if numbers is not None:
        _move(numbers, index, batch, group, row, rows, 1, sums)


@triton.jit
def compact_keys(
    mask: tl.tuple,
    order: tl.tensor,
    places: tl.tensor,
    starts: tl.tensor,
    ends: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    first: tl.tensor,
    blocks: tl.tensor,
    block: tl.constexpr,
) -> None:
    """A program counts the kept keys before each of `block` positions, which begin at `first`.

    Positions run beyond the keys on both sides, so that each query's two edges are among them.
    """
    plane, begin = tl.program_id(0) // blocks, first + tl.program_id(0) % blocks * block
    kept = _head_of(mask, plane // heads // groups, plane // heads % groups, plane % heads)
    earlier = tl.full((block,), 0, tl.int32)
    for start in range(0, tl.minimum(begin, keys), block):
        key = start + tl.arange(0, block)
        is_earlier = key < tl.minimum(begin, keys)
        earlier += (tl.load(kept + key * mask.row_stride, is_earlier, other=0) != 0).to(tl.int32)

    key = begin + tl.arange(0, block)
    is_key = (key >= 0) & (key < keys)
    is_kept = tl.load(kept + key * mask.row_stride, is_key, other=0) != 0
    before = tl.sum(earlier, 0) + tl.cumsum(is_kept.to(tl.int32), 0) - is_kept.to(tl.int32)
    by_key, by_query = plane.to(tl.int64) * keys, plane.to(tl.int64) * queries
    tl.store(places + by_key + key, tl.where(is_kept, before, -1), is_key)
    # Hidden keys mark the unused rows from the end, which takes no total.
    place = tl.where(is_kept, before, keys - 1 - (key - before))
    tl.store(order + by_key + place, tl.where(is_kept, key, -1), is_key)
    query = key - low
    tl.store(starts + by_query + query, before, (query >= 0) & (query < queries))
    query = key - high - 1
    tl.store(ends + by_query + query, before, (query >= 0) & (query < queries))
