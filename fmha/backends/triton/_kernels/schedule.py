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

    That numbering wastes at most one program a sequence, and needs no prefix sum.
    """
    low = tl.full((), 0, tl.int32)
    high = count
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(starts + middle) // block + middle <= slot
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low, tl.maximum(slot - tl.load(starts + low) // block - low, 0)


@triton.jit
def _lane(call: Call, sequence: tl.tensor, group: tl.tensor, config: tl.constexpr) -> Lane:
    """Bounds are clamped to the tensors, since the host cannot check lengths on the device."""
    zero = tl.full((), 0, tl.int32)
    if not config.has_layout:
        batch, q_begin, q_end, k_begin, k_end = sequence, zero, call.q_rows, zero, call.k_rows
    else:
        batch = zero
        q_begin = clamp(tl.load(call.layout.q_start + sequence), zero, call.q_rows)
        q_end = clamp(tl.load(call.layout.q_start + sequence + 1), q_begin, call.q_rows)
        k_begin = zero if call.layout.k_start is None else tl.load(call.layout.k_start + sequence)
        capacity = call.k_rows
        if call.layout.pages is not None:
            capacity = call.layout.pages_per_sequence * call.layout.page_size
            k_end = tl.load(call.layout.k_len + sequence)
        elif call.layout.k_len is not None:
            k_end = k_begin + tl.load(call.layout.k_len + sequence)
        else:
            k_end = tl.load(call.layout.k_start + sequence + 1)
        k_begin = clamp(k_begin, zero, capacity)
        k_end = clamp(k_end, k_begin, capacity)
    q_len, k_len = q_end - q_begin, k_end - k_begin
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
        sequence, tile = _search(call.layout.q_start, call.sequences, tile, config.block_q)
    lane = _lane(call, sequence, head // call.heads, config)
    return lane, head % call.heads, tile * config.block_q


@triton.jit
def own_keys(call: Call, schedule: Schedule, config: tl.constexpr) -> tuple[Lane, tl.tensor]:
    """This program's lane and first key."""
    sequence, group, tile = _decode_program(schedule)
    if config.has_layout and call.layout.k_len is None:
        sequence, tile = _search(call.layout.k_start, call.sequences, tile, config.block_k)
    return _lane(call, sequence, group, config), tile * config.block_k
