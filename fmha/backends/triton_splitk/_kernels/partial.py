"""Attention over some of the keys, as a value that can be parked, merged and finished.

It is a tuple: the largest score, the sum of exp(score - largest), and the undivided columns.
"""

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence
from fmha.backends.triton_splitk._arguments import Results, Sizes
from fmha.backends.triton_splitk._kernels.schedule import slot_of


@triton.jit
def finite(largest: tl.tensor) -> tl.tensor:
    """What to subtract from scores, so that a row that has seen no key gives 0 and not NaN."""
    return tl.where(largest == -float("inf"), 0.0, largest)


@triton.jit
def _store_columns(
    pointers: tl.tensor, columns: tl.tensor, exists: tl.tensor, config: tl.constexpr
) -> None:
    index = tl.arange(0, config.value_block)[None, :]
    mask = exists[:, None] & (index < config.value_size)
    tl.store(pointers[:, None] + index, columns.to(pointers.dtype.element_ty), mask)


@triton.jit
def store_rows(
    results: Results,
    sizes: Sizes,
    place: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    exists: tl.tensor,
    config: tl.constexpr,
) -> None:
    """`place` is the batch entry, the queries, and the heads counted over all groups."""
    batch, query, head = place[0].to(tl.int64), place[1], place[2]
    all_heads = sizes.groups * sizes.heads
    row_index = (batch * sizes.queries + query) * all_heads + head
    _store_columns(results.out + row_index * config.value_size, out, exists, config)
    tl.store(results.lse + (batch * all_heads + head) * sizes.queries + query, lse, exists)


@triton.jit
def finish(
    results: Results,
    sizes: Sizes,
    seq: Sequence,
    rows: tl.tensor,
    partial: tl.tuple,
    config: tl.constexpr,
) -> None:
    largest, total, columns = partial
    exists = rows < seq.q_len * sizes.heads
    query = seq.q_begin + rows // sizes.heads
    head = seq.group * sizes.heads + rows % sizes.heads
    kept = 1.0
    if results.sinks is not None:
        sink = tl.load(results.sinks + head)
        both = tl.maximum(largest, sink)
        kept = tl.exp(largest - finite(both))
        largest, total = both, total * kept + tl.exp(sink - finite(both))
    divisor = tl.where(total == 0, 1.0, total)
    out, lse = columns * (kept / divisor)[:, None], largest + tl.log(divisor)
    store_rows(results, sizes, (seq.batch, query, head), out, lse, exists, config)


@triton.jit
def _parked_row(
    sizes: Sizes, slot: tl.tensor, group: tl.tensor, row: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    return (slot.to(tl.int64) * sizes.groups + group) * sizes.max_queries * sizes.heads + row


@triton.jit
def park(
    results: Results,
    sizes: Sizes,
    slot: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    partial: tl.tuple,
    config: tl.constexpr,
) -> None:
    exists = rows < sizes.max_queries * sizes.heads
    index = _parked_row(sizes, slot, group, rows, config)
    tl.store(results.weights + 2 * index, partial[0], exists)
    tl.store(results.weights + 2 * index + 1, partial[1], exists)
    _store_columns(results.columns + index * config.value_size, partial[2], exists, config)


@triton.jit
def merge_parked(
    results: Results,
    sizes: Sizes,
    pieces: tl.tuple,
    group: tl.tensor,
    row: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:
    """One row's result, as a block of one row. `pieces` is the first worker and the count."""
    depth: tl.constexpr = 4096 // config.value_block
    column = tl.arange(0, config.value_block)[None, :]
    largest, total = tl.full([1], -float("inf"), tl.float32), tl.full([1], 0, tl.float32)
    columns = tl.full([1, config.value_block], 0, tl.float32)
    for first in range(0, pieces[1], depth):
        piece = first + tl.arange(0, depth)
        exists = piece < pieces[1]
        index = _parked_row(sizes, slot_of(sizes, pieces[0], piece), group, row, config)
        maxima = tl.load(results.weights + 2 * index, exists, other=-float("inf"))
        sums = tl.load(results.weights + 2 * index + 1, exists, other=0.0)
        pointers = results.columns + index[:, None] * config.value_size + column
        parts = tl.load(pointers, exists[:, None] & (column < config.value_size), other=0.0)

        peak = tl.maximum(largest, tl.max(maxima))
        decay, shares = tl.exp(largest - finite(peak)), tl.exp(maxima - finite(peak))
        largest, total = peak, total * decay + tl.sum(sums * shares)
        columns = columns * decay[:, None] + tl.sum(parts * shares[:, None], 0)[None, :]
    return largest, total, columns
