"""Chooses the teams of warps for a call; see csrc/cuda/short_keys/team.cuh."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from fmha._spec import cost
from fmha._spec.cost import Estimate, Traffic, Walk
from fmha._spec.extents import Extents
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._short_keys.variants import Variant

STRIP = SLAB = 16  # Queries and keys.
MOST_WARPS = 8
MOST_KEYS = MOST_WARPS * SLAB
_TEAMS_OF_ONE_WARP = 4  # In a block.
_RESERVED_BYTES = 1024  # Of shared memory, for each block.
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128)
_MOST_WAVES = 4  # Splits stop where the teams fill the card so many times.
_walk = functools.lru_cache(8)(Walk.of)


class Rates(NamedTuple):
    """Of one pass. Times are microseconds of a multiprocessor that is kept full."""

    products: int
    speed: float  # Of those, as a share of what the card's instructions give attention.
    step: float  # For each tile of a strip's scores, beside that arithmetic.
    strip: float  # To load and store one, for each 64 columns.
    slab: float  # Likewise.
    round: float  # For each warp of a team, even an idle one.
    set_up: float  # For the call.
    first_wait: float  # Of a team that is alone, for its keys.
    warps_to_fill: float  # One warp alone is this many times slower than a full multiprocessor.
    traffic: float  # Times the least that the pass could move.


_FORWARD = Rates(2, 1.57, 0.019, 0.054, 0.037, 0.027, 7.6, 1.45, 10, 0.93)
_BACKWARD = Rates(5, 0.75, 0.034, 0.175, 0.028, 0.013, 11.4, 2.6, 8.5, 1.23)
_SUM_PASSES = 8.8  # What each split's float32 additions cost, in passes over the keys and values.


class Teams(NamedTuple):
    estimate: Estimate
    entry: int  # The kernel's place in its unit.
    keys: int
    warps: int
    splits: int  # Teams that share the queries of a group.

    def fields(self) -> dict[str, Any]:
        return {"team_keys": self.keys, "team_warps": self.warps, "query_splits": self.splits}


@functools.lru_cache(64)
def best_teams(
    call: Extents, variant: Variant, machine: Machine, is_backward: bool, may_split: bool
) -> Teams | None:
    """None if the keys do not fit."""
    return min(every_way(call, variant, machine, is_backward, may_split), default=None)


def every_way(
    call: Extents, variant: Variant, machine: Machine, is_backward: bool, may_split: bool
) -> Iterator[Teams]:
    if call.max_keys > MOST_KEYS:
        return
    usual_strips = math.ceil(call.max_queries / STRIP) * call.heads
    for entry, (tile, of_heads) in enumerate(variant.kernels(is_backward)):
        strips = call.max_queries * math.ceil(call.heads / STRIP) if of_heads else usual_strips
        if of_heads and strips >= usual_strips:
            continue
        keys = math.ceil(max(call.max_keys, 1) / tile) * tile
        slabs = keys // SLAB
        for warps in sorted({slabs, 1, 2, 4, MOST_WARPS}):
            resident = _resident_teams(variant, slabs, warps, machine, is_backward)
            # A warp sums the gradients of one slab.
            if not resident or (is_backward and warps < slabs):
                continue
            room = (
                _MOST_WAVES * resident * machine.multiprocessors // (call.sequences * call.groups)
            )
            most = max(min(math.ceil(strips / warps), room), 1) if may_split else 1
            for splits in itertools.takewhile(most.__ge__, _SPLITS):
                way = entry, keys, warps, splits
                yield Teams(estimate_of(call, variant, machine, is_backward, *way), *way)


def estimate_of(
    call: Extents,
    variant: Variant,
    machine: Machine,
    is_backward: bool,
    entry: int,
    keys: int,
    warps: int,
    splits: int,
) -> Estimate:
    (tile, of_heads), size = variant.kernels(is_backward)[entry], variant.size
    rates = _BACKWARD if is_backward else _FORWARD
    card, traffic, slabs, width = machine.card, Traffic.of(call, 2), keys // SLAB, size / 64
    walk = _walk(call, 1 if of_heads else STRIP, tile)
    abreast = math.ceil(call.heads / STRIP) if of_heads else call.heads
    teams, strips = call.sequences * call.groups * splits, walk.tiles / call.sequences * abreast
    rounds = math.ceil(strips / warps / splits)

    step = rates.step + card.step(STRIP * tile, rates.products * size, rates.speed)
    strip = rates.strip * width + walk.mean * step
    team = strips / splits * strip + slabs * width * rates.slab + rounds * warps * rates.round
    busy = Estimate(math.ceil(teams / card.multiprocessors) * team, "arithmetic")

    slots = _resident_teams(variant, slabs, warps, machine, is_backward) * card.multiprocessors
    alone = rates.first_wait + rounds * strip * rates.warps_to_fill
    waits = Estimate(math.ceil(teams / slots) * alone, "waiting for memory")

    unread = traffic.q * (1 - call.seeing_share)
    moved = rates.traffic * (traffic.backward if is_backward else traffic.forward - unread)
    launches = Estimate(rates.set_up, "launches")
    if is_backward and splits > 1:  # They add to float32 sums, which torch zeroes and narrows.
        moved, launches = moved + splits * _SUM_PASSES * traffic.kv, launches.then(cost.launches(4))
    return cost.together(card.memory(moved), busy, waits).then(launches)


def _resident_teams(
    variant: Variant, slabs: int, warps: int, machine: Machine, is_backward: bool
) -> int:
    """On one multiprocessor."""
    resident_warps = variant.tuning(is_backward).resident_warps
    tile_bytes = 2 * STRIP * variant.size
    warp_bytes = 2 * tile_bytes + 384 + 1024 * slabs if is_backward else tile_bytes
    in_block = _TEAMS_OF_ONE_WARP if warps == 1 else 1
    block_bytes = in_block * (2 * slabs * tile_bytes + warps * warp_bytes)
    by_memory = (machine.shared_limit + _RESERVED_BYTES) // (block_bytes + _RESERVED_BYTES)
    return in_block * min(by_memory, resident_warps // (in_block * warps))
