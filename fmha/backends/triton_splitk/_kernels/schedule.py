"""Where sequences lie, and how their keys are divided among workers.

The sequences' tiles of keys are laid end to end and cut into equal shares, one for each worker.
Every program works the cuts out from the lengths, so nothing is planned on the host. Whatever the
length tensors hold, every row that comes out of here lies inside its tensor: a sequence with an
impossible span of queries has none, and likewise with keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fmha.backends.triton_splitk._arguments import Lengths, Sizes

# Starting and finishing a sequence takes about as long as this many tiles.
SEQUENCE_COST = tl.constexpr(1)
_SCAN_WIDTH = tl.constexpr(128)


class Sequence(NamedTuple):
    """Its fields are scalars, or vectors over several sequences."""

    index: tl.tensor
    batch: tl.tensor
    first_query: tl.tensor
    queries: tl.tensor
    first_key: tl.tensor  # A row of the cache or, if paged, a position in the sequence's pages.
    keys: tl.tensor
    bad_queries: tl.tensor
    bad_keys: tl.tensor


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.maximum(low, tl.minimum(value, high))


@triton.jit
def is_impossible(begin: tl.tensor, end: tl.tensor, limit: tl.tensor, most: tl.tensor) -> tl.tensor:
    return (begin < 0) | (end < begin) | (end > limit) | (end - begin > most)


@triton.jit
def read_queries(q_start: tl.tensor, sizes: Sizes, index: tl.tensor) -> Sequence:
    """The sequence, as if it had no keys."""
    zero = index * 0
    batch, first_query, queries, is_bad = index, zero, zero + sizes.queries, zero != 0
    if q_start is not None:
        batch, begin, end = zero, tl.load(q_start + index), tl.load(q_start + index + 1)
        is_bad = is_impossible(begin, end, sizes.queries, sizes.max_queries)
        first_query, queries = tl.where(is_bad, 0, begin), tl.where(is_bad, 0, end - begin)
    return Sequence(index, batch, first_query, queries, zero, zero, is_bad, zero != 0)


@triton.jit
def read_sequence(lengths: Lengths, sizes: Sizes, index: tl.tensor) -> Sequence:
    own = read_queries(lengths.q_start, sizes, index)
    begin, end, is_bad = own.first_key, own.keys + sizes.keys, own.bad_keys
    if lengths.q_start is not None:
        if lengths.k_start is not None:
            begin = tl.load(lengths.k_start + index)
        if lengths.k_len is None:
            end = tl.load(lengths.k_start + index + 1)
        elif lengths.pages is None:
            # The sum cannot overflow, and is impossible whenever either term was cut.
            end = clamp(begin, -1, sizes.keys) + clamp(
                tl.load(lengths.k_len + index), -1, sizes.keys + 1
            )
        else:
            end = tl.load(lengths.k_len + index)
        limit = sizes.keys if lengths.pages is None else sizes.max_keys
        is_bad = is_impossible(begin, end, limit, sizes.max_keys)
        begin, end = tl.where(is_bad, 0, begin), tl.where(is_bad, 0, end)
    return Sequence(
        index, own.batch, own.first_query, own.queries, begin, end - begin, own.bad_queries, is_bad
    )


@triton.jit
def visible(sequence: Sequence, sizes: Sizes, query: tl.tensor) -> tl.tuple:
    """The first position that the sequence's `query`-th query sees, and the end of them."""
    diagonal = query + sizes.bottom_right * (sequence.keys - sequence.queries)
    begin = tl.where(sizes.window_left < 0, 0, diagonal - sizes.window_left)
    end = tl.where(sizes.window_right < 0, sequence.keys, diagonal + sizes.window_right + 1)
    first = sequence.first_key
    return first + clamp(begin, 0, sequence.keys), first + clamp(end, 0, sequence.keys)


@triton.jit
def needed(sequence: Sequence, sizes: Sizes, config: tl.constexpr) -> tl.tuple:
    """The positions that any query sees, and their tiles. An empty sequence still has one."""
    begin = visible(sequence, sizes, 0)[0]
    end = tl.where(sequence.queries > 0, visible(sequence, sizes, sequence.queries - 1)[1], begin)
    return begin, end, tl.maximum(tl.cdiv(end - begin, config.block_keys), 1)


@triton.jit
def _costs(lengths: Lengths, sizes: Sizes, first: tl.tensor, config: tl.constexpr) -> tl.tensor:
    index = first + tl.arange(0, _SCAN_WIDTH)
    sequence = read_sequence(lengths, sizes, tl.minimum(index, sizes.sequences - 1))
    return tl.where(index < sizes.sequences, needed(sequence, sizes, config)[2] + SEQUENCE_COST, 0)


@triton.jit
def find_share(lengths: Lengths, sizes: Sizes, worker: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """The size of a share, the first sequence that reaches into this one, and where it begins."""
    total = 0
    for first in range(0, sizes.sequences, _SCAN_WIDTH):
        total += tl.sum(_costs(lengths, sizes, first, config))
    size = tl.cdiv(total - SEQUENCE_COST, sizes.workers)  # Nothing follows the last sequence.
    index, offset, passed = 0, 0, 0
    for first in range(0, sizes.sequences, _SCAN_WIDTH):
        costs = _costs(lengths, sizes, first, config)
        is_earlier = passed + tl.cumsum(costs) <= worker * size
        index += tl.sum(is_earlier.to(tl.int32))
        offset += tl.sum(tl.where(is_earlier, costs, 0))
        passed += tl.sum(costs)
    return size, index, offset


@triton.jit
def slot_of(sizes: Sizes, first_worker: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Where a piece's result is kept.

    A share holds at most two unfinished sequences: one that began earlier, and one that begins in
    it.
    """
    worker = first_worker + piece
    return tl.where(sizes.splits > 0, worker, 2 * worker + (piece == 0).to(tl.int32))
