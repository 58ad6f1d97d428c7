"""Which tile a program owns."""

from typing import NamedTuple

import triton
import triton.language as tl

from fmha.backends.triton._arguments import Call, Schedule


class Lane(NamedTuple):
    """One sequence and one group of heads. Positions count from `q_begin` and `k_begin`."""

    sequence: tl.tensor
    batch: tl.tensor
    group: tl.tensor
    q_begin: tl.tensor
    q_len: tl.tensor
    k_begin: tl.tensor
    k_len: tl.tensor
    lowest: tl.tensor  # Query i sees the keys from i + lowest to i + highest.
    highest: tl.tensor


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def seen_keys(lane: Lane) -> tuple[tl.tensor, tl.tensor]:
    """The first key that the band shows to any query, and the end of them. Others may hold NaN."""
    return tl.maximum(lane.lowest, 0), tl.minimum(lane.q_len + lane.highest, lane.k_len)


@triton.jit
def _decode_program(schedule: Schedule) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Sequence, head and tile. Within a section heads vary fastest, so tiles start in order."""
    section_programs = schedule.section * schedule.tiles
    first_lane = tl.program_id(0) // section_programs * schedule.section
    within = tl.program_id(0) % section_programs
    width = tl.minimum(schedule.section, schedule.lanes - first_lane)
    lane = first_lane + within % width
    sequence, head = lane // schedule.heads, lane % schedule.heads
    if schedule.sequences_first:
        sequences = schedule.lanes // schedule.heads
        sequence, head = lane % sequences, lane // sequences
    return schedule.first_sequence + sequence, schedule.first_head + head, within // width


@triton.jit
def _search(
    starts: tl.tensor, count: tl.tensor, slot: tl.tensor, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence and tile in `slot`, where sequence s begins at ``starts[s] // block + s``.

    That numbering wastes at most one program a sequence, and needs no prefix sum. The tile is
    negative in a slot before the first sequence.
    """
    low = tl.full((), 0, tl.int32)
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // block + middle <= slot
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, slot - tl.load(starts + low) // block - low


@triton.jit
def _lane(call: Call, sequence: tl.tensor, group: tl.tensor, config: tl.constexpr) -> Lane:
    zero = tl.full((), 0, tl.int32)
    if config.has_layout:
        spans, count, batch = call.layout.spans + sequence, call.sequences, zero
        q_begin, q_len = tl.load(spans), tl.load(spans + count)
        k_begin, k_len = tl.load(spans + 2 * count), tl.load(spans + 3 * count)
    else:
        batch, q_begin, q_len, k_begin, k_len = sequence, zero, call.q_rows, zero, call.k_rows
    diagonal = call.bottom_right * (k_len - q_len)
    lowest, highest = diagonal - call.left, diagonal + call.right
    return Lane(sequence, batch, group, q_begin, q_len, k_begin, k_len, lowest, highest)


@triton.jit
def own_queries(
    call: Call, schedule: Schedule, config: tl.constexpr
) -> tuple[Lane, tl.tensor, tl.tensor]:
    """This program's lane, head and first query. Late tiles go first: if causal, they are long."""
    sequence, head, tile = _decode_program(schedule)
    tile = schedule.tiles - 1 - tile
    if config.has_layout:
        sequence, tile = _search(call.layout.spans, call.sequences, tile, config.block_q)
    lane = _lane(call, sequence, head // call.heads, config)
    return lane, head % call.heads, tile * config.block_q


@triton.jit
def own_keys(
    call: Call, schedule: Schedule, packed: tl.constexpr, config: tl.constexpr
) -> tuple[Lane, tl.tensor]:
    """This program's lane and first key."""
    sequence, group, tile = _decode_program(schedule)
    if packed:
        starts = call.layout.spans + 2 * call.sequences
        sequence, tile = _search(starts, call.sequences, tile, config.block_k)
    return _lane(call, sequence, group, config), tile * config.block_k
