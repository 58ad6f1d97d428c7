"""Where sequences lie, and how their keys are divided among workers.

The sequences' tiles of keys are laid end to end and cut into equal shares, one for each worker.
Every program works the cuts out from the lengths, so nothing is planned on the host. Whatever the
length tensors hold, every row that comes out of here lies inside its tensor: a sequence with an
impossible span of queries has none, and likewise with keys.
"""

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence, band_limits, read_keys, read_span, seen_keys
from fmha.backends.triton_splitk._arguments import Lengths, Sizes

# Starting and finishing a sequence takes about as long as this many tiles.
SEQUENCE_COST = tl.constexpr(1)
_SCAN_WIDTH = tl.constexpr(128)
_UNBOUNDED = tl.constexpr(2**30)  # A reach that exceeds every length.


@triton.jit
def read_queries(q_start: tl.tensor, sizes: Sizes, number: tl.tensor, group: tl.tensor) -> tl.tuple:
    """A `Sequence` as if it had no keys, and whether its queries are impossible."""
    zero = number * 0
    batch, q_begin, q_len, is_bad = number, zero, zero + sizes.queries, zero != 0
    if q_start is not None:
        batch = zero
        q_begin, q_len, is_bad = read_span(q_start, number, sizes.queries, sizes.max_queries)
    return Sequence(number, batch, group, q_begin, q_len, zero, zero, zero, zero), is_bad


@triton.jit
def read_sequence(lengths: Lengths, sizes: Sizes, number: tl.tensor, group: tl.tensor) -> tl.tuple:
    """A `Sequence`, whether its queries are impossible, and whether its keys are."""
    own, bad_queries = read_queries(lengths.q_start, sizes, number, group)
    k_begin, k_len, bad_keys = own.k_begin, own.k_len + sizes.keys, own.k_len != 0
    if lengths.q_start is not None:
        limit = sizes.keys if lengths.pages is None else sizes.max_keys
        k_begin, k_len, bad_keys = read_keys(lengths, number, limit, sizes.max_keys)
    left = tl.where(sizes.window_left < 0, _UNBOUNDED, sizes.window_left)
    right = tl.where(sizes.window_right < 0, _UNBOUNDED, sizes.window_right)
    low, high = band_limits(own.q_len, k_len, left, right, sizes.bottom_right)
    seq = Sequence(number, own.batch, group, own.q_begin, own.q_len, k_begin, k_len, low, high)
    return seq, bad_queries, bad_keys


@triton.jit
def visible(seq: Sequence, first: tl.tensor, end: tl.tensor) -> tl.tuple:
    """The span of positions that queries ``first:end`` see. It lies within the sequence's keys."""
    low, high = seen_keys(seq, first, end)
    return seq.k_begin + tl.minimum(low, seq.k_len), seq.k_begin + tl.maximum(high, 0)


@triton.jit
def needed(seq: Sequence, config: tl.constexpr) -> tl.tuple:
    """The positions that any query sees, and their tiles. An empty sequence still has one."""
    begin, end = visible(seq, 0, seq.q_len)
    end = tl.where(seq.q_len > 0, end, begin)
    return begin, end, tl.maximum(tl.cdiv(end - begin, config.block_keys), 1)


@triton.jit
def _costs(lengths: Lengths, sizes: Sizes, first: tl.tensor, config: tl.constexpr) -> tl.tensor:
    number = first + tl.arange(0, _SCAN_WIDTH)
    seq = read_sequence(lengths, sizes, tl.minimum(number, sizes.sequences - 1), first * 0)[0]
    return tl.where(number < sizes.sequences, needed(seq, config)[2] + SEQUENCE_COST, 0)


@triton.jit
def find_share(lengths: Lengths, sizes: Sizes, worker: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """The size of a share, the first sequence that reaches into this one, and where it begins."""
    total = 0
    for first in range(0, sizes.sequences, _SCAN_WIDTH):
        total += tl.sum(_costs(lengths, sizes, first, config))
    size = tl.cdiv(total - SEQUENCE_COST, sizes.workers)  # Nothing follows the last sequence.
    number, offset, passed = 0, 0, 0
    for first in range(0, sizes.sequences, _SCAN_WIDTH):
        costs = _costs(lengths, sizes, first, config)
        is_earlier = passed + tl.cumsum(costs) <= worker * size
        number += tl.sum(is_earlier.to(tl.int32))
        offset += tl.sum(tl.where(is_earlier, costs, 0))
        passed += tl.sum(costs)
    return size, number, offset


@triton.jit
def slot_of(sizes: Sizes, first_worker: tl.tensor, piece: tl.tensor) -> tl.tensor:
    """Where a piece's result is kept.

    A share holds at most two unfinished sequences: one that began earlier, and one that begins in
    it.
    """
    worker = first_worker + piece
    return tl.where(sizes.splits > 0, worker, 2 * worker + (piece == 0).to(tl.int32))
