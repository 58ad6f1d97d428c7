"""How a tiled kernel divides a call among its blocks, by the estimated time of each way."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fmha._spec import addressing, cost
from fmha._spec.cost import Card, Estimate, Traffic, Walk
from fmha._spec.extents import Extents
from fmha._spec.problem import Problem

_SPLITS = (1, 2, 3, 4, 5, 6, 8, 11, 16, 22, 32, 44, 64, 128)
MOST_SPLITS = max(_SPLITS)
# Splits stop at this many works for each multiprocessor, which also bounds their workspace.
MOST_ROUNDS = 6
_MOST_LATE_ROUNDS, _MOST_LATE_SPLITS = 2, 16  # The same, where only the last works are split.
_PIECE_STARTS = 3  # Such a work also writes a piece, and finds no keys in the L2 cache.
_STRIP = 16  # A warp's rows.
_MERGE_STEP = 0.05  # Microseconds that a merge takes for each split of a row.
_CLEARLY_FASTER = 0.98  # A way must beat a simpler one by this factor.


class Rates(NamedTuple):
    """Fitted to a kernel's times on Hopper, in microseconds of a multiprocessor kept full."""

    speed: float  # Of its products, as a share of what the card's instructions give attention.
    start: float  # For a block to begin and end.
    set_up: float  # For each call: its launches, and filling its pipelines.
    turn: float = 0.0  # For each step, beside its arithmetic.
    alone: float = 1.0  # How much slower a block is without the others that would fill it.
    least: float = 0.0  # For a block's work, however little that is.
    lag: float = 0.0  # The share of a work by which blocks that wait for each other fall behind.
    idle: float = 1.0  # What a strip of a tile that holds no query costs, as a share of a full one.
    packing: float = 1.0  # How much slower a step is where heads share the tile.

    def pace(self, card: Card, tile: tuple[int, int], columns: int, speed: float = 1.0) -> "Pace":
        """For a tile of queries and keys whose products sum over `columns`."""
        step = self.turn + card.step(math.prod(tile), columns, self.speed * speed)
        return Pace(*tile, step, self)


_OTHERS_FORWARD = Rates(speed=0.9, start=2.0, set_up=15.0)
_OTHERS_BACKWARD = Rates(speed=0.65, start=4.0, set_up=30.0)


class Pace(NamedTuple):
    queries: int
    keys: int
    step: float  # The time for one such tile of scores.
    rates: Rates


class Division(NamedTuple):
    estimate: Estimate
    packed_heads: int = 1  # That share a tile of queries.
    splits: int = 1  # Blocks that share the walk of one tile.
    whole_strands: int = 0  # So many first groups of the batch are not split.
    split_queries: int = 0  # Unless 0, a forward splits only so many first ones of each sequence.


def shares_sparse_mask(problem: Problem) -> bool:
    """Whether the heads of a group skip the same tiles."""
    tensors = problem.mask._replace(layout=None, bias=None).tensors().values()
    return not any(addressing.steps(x)[2] for x in tensors)


def piece_rows(problem: Problem, splits: int, split_queries: int = 0) -> int:
    """Of a forward that splits every sequence alike."""
    batch, queries = problem.q.shape[:2]
    return splits * batch * (split_queries or queries) if splits > 1 else 0


def piece_bytes(problem: Problem, rows: int) -> int:
    """A forward's workspace: for each head of each row, a float32 output and two numbers."""
    return 4 * rows * problem.q.shape[2:4].numel() * (problem.v.shape[-1] + 2)


@functools.lru_cache(64)
def by_queries(
    call: Extents, card: Card, pace: Pace, traffic: float, packs: tuple[int, ...], most_splits: int
) -> Division:
    """For a kernel whose blocks own queries.

    `packs` are the counts of heads that fit a tile. The earlier wins a tie.
    """
    rows = call.batch * call.queries * call.groups * call.heads
    strips = call.sequences * math.ceil(call.mean_queries / _STRIP) * call.groups * call.heads

    def ways() -> Iterator[Division]:
        for pack in (x for x in packs if x < 2 * call.heads):
            walk = Walk.of(call, pace.queries // pack, pace.keys)
            works = walk.tiles * call.groups * math.ceil(call.heads / pack)
            empty = max(1 - strips * _STRIP / (works * pace.queries), 0)
            step = pace.step * (pace.rates.packing if pack > 1 else 1)
            own = pace._replace(step=step * (1 - empty * (1 - pace.rates.idle)))
            for splits in _worth_trying(works, min(walk.longest, most_splits), card):
                estimate = estimate_of(works, walk, splits, own, card, traffic)
                if splits > 1:
                    estimate = _then_merged(estimate, splits, rows * call.value_dim, card)
                yield Division(estimate, pack, splits)

    return functools.reduce(_faster, ways())


@functools.lru_cache(64)
def with_last_round_filled(way: Division, call: Extents, card: Card, pace: Pace) -> Division:
    """Equal works of a forward may leave their last round half empty. This splits just those."""
    tile_rows, processors = pace.queries // way.packed_heads, card.multiprocessors
    strands = call.batch * call.groups * math.ceil(call.heads / way.packed_heads)
    tiles, steps = math.ceil(call.queries / tile_rows), math.ceil(call.keys / pace.keys)
    late = math.ceil(strands * tiles % processors / strands)  # Tiles of each strand.
    if way.splits > 1 or not 0 < late < tiles:
        return way
    work, whole = pace.rates.start + steps * pace.step, strands * (tiles - late)
    rounds = math.ceil(whole / processors)
    # Tiles are laid from the last strip back.
    queries = math.ceil(call.queries / _STRIP) * _STRIP - (tiles - late) * tile_rows
    values = call.batch * queries * call.groups * call.heads * call.value_dim

    def ways() -> Iterator[Division]:
        yield way
        most = min(_MOST_LATE_ROUNDS * processors // (strands * late), _MOST_LATE_SPLITS, steps)
        for splits in range(2, most + 1):
            piece = _PIECE_STARTS * pace.rates.start + math.ceil(steps / splits) * pace.step
            early = (rounds * processors - whole) * (work // piece)
            after = math.ceil(max(strands * late * splits - early, 0) / processors) * piece
            saved = (math.ceil(strands * tiles / processors) - rounds) * work - after
            estimate = way.estimate._replace(microseconds=way.estimate.microseconds - saved)
            estimate = _then_merged(estimate, splits, values, card)
            yield way._replace(estimate=estimate, splits=splits, split_queries=queries)

    fastest = min(ways(), key=lambda x: x.estimate.microseconds)
    return _faster(way, fastest)


def _then_merged(estimate: Estimate, splits: int, values: int, card: Card) -> Estimate:
    """Each split leaves float32 results, which another kernel reads."""
    pieces = card.memory(4 * (splits + 0.5) * values)
    return estimate.then(pieces).then(Estimate(cost.LAUNCH + splits * _MERGE_STEP, "launches"))


@functools.lru_cache(64)
def by_keys(call: Extents, card: Card, pace: Pace, traffic: float, most_splits: int) -> Division:
    """For a backward whose blocks own keys, and walk the queries of every head in their group."""
    walk = Walk.of(call, pace.queries, pace.keys, owns_keys=True)
    works, pace = walk.tiles * call.groups, pace._replace(step=pace.step * call.heads)

    def ways() -> Iterator[Division]:
        for splits in _worth_trying(works, min(walk.longest, most_splits), card):
            estimate = estimate_of(works, walk, splits, pace, card, traffic)
            if splits > 1:  # Each adds to float32 sums, which are zeroed and then narrowed.
                estimate = estimate.then(card.memory((splits + 2.5) * Traffic.of(call, 4).kv))
            yield Division(estimate, splits=splits)

    return functools.reduce(_faster, ways())


def undivided(
    problem: Problem, card: Card, tile: tuple[int, int], speed: float, direction: str
) -> Estimate:
    """The time of another library's kernels, taken neither to pack heads nor to split."""
    call, speed = Extents.of(problem), speed * cost.dtype_speed(problem)
    traffic = Traffic.of(call, problem.q.itemsize)
    if direction == "forward":
        pace = _OTHERS_FORWARD.pace(card, tile, call.key_dim + call.value_dim, speed)
        return by_queries(call, card, pace, traffic.forward, (1,), 1).estimate
    pace = _OTHERS_BACKWARD.pace(card, tile, 3 * call.key_dim + 2 * call.value_dim, speed)
    by_head = call._replace(groups=call.groups * call.heads, heads=1)
    main = by_keys(by_head, card, pace, traffic.backward, 1)
    return main.estimate.then(card.memory(2 * traffic.out + 5 * traffic.q))


def estimate_of(
    works: float, walk: Walk, splits: int, pace: Pace, card: Card, traffic: float
) -> Estimate:
    """Of one kernel, whose `works` are each shared by `splits` blocks."""
    rates = pace.rates
    longest = max(rates.start + math.ceil(walk.longest / splits) * pace.step, rates.least)
    mean = max(rates.start + walk.mean / splits * pace.step, rates.least)
    mean = longest if walk.mean == walk.longest else mean
    busy = cost.on_processors(works * splits, mean, longest, card.multiprocessors)
    busy = busy.then(Estimate(rates.lag * longest, busy.limit))
    busy = max(busy, Estimate(longest * rates.alone, "its longest tile"), key=lambda x: x[0])
    return cost.together(busy, card.memory(traffic)).then(Estimate(rates.set_up, "launches"))


def _worth_trying(works: float, steps: float, card: Card) -> Iterator[int]:
    most = max(min(MOST_ROUNDS * card.multiprocessors / works, steps), 1)
    return itertools.takewhile(lambda splits: splits <= most, _SPLITS)


def _faster(simpler: Division, other: Division) -> Division:
    is_clear = other.estimate.microseconds < _CLEARLY_FASTER * simpler.estimate.microseconds
    return other if is_clear else simpler
