"""Which tile a program owns. `Schedule` describes the grid, and its strands and sections."""

from typing import NamedTuple

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence, band_limits
from fmha.backends.triton._arguments import KernelProblem, Schedule


class Share(NamedTuple):
    """Which of `count` equal parts of its walk a program takes."""

    index: tl.tensor
    count: tl.tensor


@triton.jit
def whole_walk() -> Share:
    return Share(tl.full((), 0, tl.int32), tl.full((), 1, tl.int32))


@triton.jit
def in_results(seq: Sequence, share: Share) -> Sequence:
    """The sequence in a tensor of results, which has a batch entry for each share."""
    batch = seq.batch * share.count + share.index
    return Sequence(
        seq.number,
        batch,
        seq.group,
        seq.q_begin,
        seq.q_len,
        seq.k_begin,
        seq.k_len,
        seq.lowest,
        seq.highest,
    )


@triton.jit
def head_rows(schedule: Schedule, config: tl.constexpr) -> tl.tensor:
    """How many queries of each head a tile holds."""
    rows = tl.full((), config.block_q, tl.int32)
    if config.packs_heads:
        rows //= schedule.packed_heads
    return rows


@triton.jit
def _decode_program(schedule: Schedule) -> tuple[tl.tensor, tl.tensor, tl.tensor, Share]:
    """The numbers of the sequence, head and tile. Strands vary fastest, so tiles start in order."""
    section_programs = schedule.section * schedule.tiles
    first_strand = tl.program_id(0) // section_programs * schedule.section
    within = tl.program_id(0) % section_programs
    width = tl.minimum(schedule.section, schedule.strands - first_strand)
    strand = first_strand + within % width
    number, head = strand // schedule.heads, strand % schedule.heads
    if schedule.sequences_first:
        sequences = schedule.strands // schedule.heads
        number, head = strand % sequences, strand // sequences
    share = Share(head % schedule.splits, schedule.splits)
    head = schedule.first_head + head // schedule.splits
    return schedule.first_sequence + number, head, within // width, share


@triton.jit
def _search(
    starts: tl.tensor, count: tl.tensor, slot: tl.tensor, block: tl.tensor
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
def _sequence(
    call: KernelProblem, number: tl.tensor, group: tl.tensor, config: tl.constexpr
) -> Sequence:
    zero = tl.full((), 0, tl.int32)
    if config.has_layout:
        spans, count, batch = call.layout.spans + number, call.sequences, zero
        q_begin, q_len = tl.load(spans), tl.load(spans + count)
        k_begin, k_len = tl.load(spans + 2 * count), tl.load(spans + 3 * count)
    else:
        batch, q_begin, q_len, k_begin, k_len = number, zero, call.q_rows, zero, call.k_rows
    lowest, highest = band_limits(q_len, k_len, call.left, call.right, call.bottom_right)
    return Sequence(number, batch, group, q_begin, q_len, k_begin, k_len, lowest, highest)


@triton.jit
def own_queries(
    call: KernelProblem, schedule: Schedule, config: tl.constexpr
) -> tuple[Sequence, tl.tensor, tl.tensor, Share]:
    """This program's sequence, first head and first query. Late tiles, long if causal, go first."""
    number, pack, tile, share = _decode_program(schedule)
    tile, rows = schedule.tiles - 1 - tile, head_rows(schedule, config)
    if config.has_layout:
        number, tile = _search(call.layout.spans, call.sequences, tile, rows)
    packs = tl.cdiv(call.heads, schedule.packed_heads)
    seq = _sequence(call, number, pack // packs, config)
    return seq, pack % packs * schedule.packed_heads, tile * rows, share


@triton.jit
def own_keys(
    call: KernelProblem, schedule: Schedule, packed: tl.constexpr, config: tl.constexpr
) -> tuple[Sequence, tl.tensor, Share]:
    """This program's sequence and first key."""
    number, group, tile, share = _decode_program(schedule)
    if packed:
        starts = call.layout.spans + 2 * call.sequences
        number, tile = _search(starts, call.sequences, tile, config.block_k)
    return _sequence(call, number, group, config), tile * config.block_k, share
