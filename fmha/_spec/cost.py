"""Estimates of a call's time on a GPU, from its sizes alone. All times are microseconds.

They order the ops, and choose among the ways in which one op can divide a call. Rates were measured
on an H100. Other cards' come from their makers' figures, and only their ratios matter.
"""

import math
from typing import NamedTuple

from fmha._spec.extents import Extents
from fmha._spec.problem import Problem
from fmha._spec.target import Target

LAUNCH = 2.0  # Of a kernel that follows another.
_SOFTMAX_COLUMNS = 144  # What is done to a score between products costs as much as this many.
_FLOAT32_SLOWDOWN = 3.0


class Estimate(NamedTuple):
    """An op's time for a call, and what takes most of it."""

    microseconds: float
    limit: str

    def __str__(self) -> str:
        time = self.microseconds
        text = f"{time:.0f} us" if time < 1000 else f"{time / 1000:.1f} ms"
        return f"about {text}, mostly {self.limit}"

    def then(self, other: "Estimate") -> "Estimate":
        return Estimate(self.microseconds + other.microseconds, max(self, other).limit)


class Card(NamedTuple):
    """The rates of one multiprocessor, for each microsecond, and how many there are."""

    operations: float  # That attention gets from mma.sync, in 16 bits.
    newest: float  # The factor on that for the card's own matrix instructions.
    bytes: float
    multiprocessors: int = 1

    @staticmethod
    def of(target: Target) -> "Card":
        card = _CARDS.get(target.arch, _OTHER_CARD)
        return card._replace(multiprocessors=max(target.multiprocessors, 1))

    def for_workers(self, count: int) -> "Card":
        """The same memory, behind so many places for a work."""
        return self._replace(bytes=self.bytes * self.multiprocessors / count, multiprocessors=count)

    def memory(self, count: float) -> Estimate:
        return Estimate(count / (self.bytes * self.multiprocessors), "memory")

    def step(self, scores: int, columns: int, speed: float) -> float:
        """For a tile of scores whose products sum over `columns`, at `speed` times mma.sync's."""
        return 2 * scores * (columns + _SOFTMAX_COLUMNS) / (self.operations * speed)


_CARDS = {
    "sm80": Card(3.0e6, 1.0, 16e3),
    "sm90": Card(4.6e6, 2.0, 21e3),
    "sm100": Card(4.6e6, 3.5, 44e3),
    "sm103": Card(4.6e6, 3.5, 44e3),
}
_OTHER_CARD = Card(1.5e6, 1.0, 8e3)


def launches(count: int) -> Estimate:
    return Estimate(count * LAUNCH, "launches")


def together(*parts: Estimate) -> Estimate:
    """Of things that overlap, though never perfectly where they take about as long."""
    return Estimate(sum(part.microseconds**3 for part in parts) ** (1 / 3), max(parts).limit)


def dtype_speed(problem: Problem) -> float:
    return 1 / _FLOAT32_SLOWDOWN if problem.q.dtype.itemsize > 2 else 1.0


class Traffic(NamedTuple):
    """The bytes of each tensor that a call touches."""

    q: float
    out: float
    kv: float

    @staticmethod
    def of(call: Extents, itemsize: int) -> "Traffic":
        rows = call.batch * call.queries * call.groups * call.heads * itemsize
        keys = call.sequences * min(call.mean_keys, call.visible_keys) * call.groups * itemsize
        both = call.key_dim + call.value_dim
        return Traffic(rows * call.key_dim, rows * call.value_dim, keys * both)

    @property
    def forward(self) -> float:
        return sum(self)

    @property
    def backward(self) -> float:
        """The least: each input read, and each gradient written, once."""
        return 2 * sum(self)


class Walk(NamedTuple):
    """For one head: the tiles of one axis, and the steps that each takes along the other."""

    tiles: float
    mean: float
    longest: float

    @staticmethod
    def of(call: Extents, queries: int, keys: int, owns_keys: bool = False) -> "Walk":
        """For tiles of `queries` by `keys`. Sparse masks are taken to hide nothing."""
        axes = (
            (call.mean_queries, call.max_queries, queries),
            (call.mean_keys, call.typical_keys, keys),
        )
        (rows, most_rows, owned), (columns, most_columns, walked) = axes[:: -1 if owns_keys else 1]
        each: float = math.ceil(rows / owned)
        if rows < most_rows:  # Ragged. Most rows lie in the longer sequences.
            each = min(rows / owned + 0.5, math.ceil(most_rows / owned)) if rows > owned / 2 else 1
            rows, columns = (rows + most_rows) / 2, (columns + most_columns) / 2
        left, right = (math.inf if x < 0 else x for x in (call.window_left, call.window_right))
        if owns_keys:
            left, right = right, left
        diagonal = (columns - rows) * call.bottom_right
        low, high = max(diagonal - left, -rows), min(diagonal + right + 1, columns)

        def below(reach: float) -> float:
            """The mean count of columns that lie before a row's own position plus `reach`."""
            first, last = (min(max(x, 0), columns) for x in (reach, reach + rows))
            return (
                (last**2 - first**2) / 2 + max(reach + rows - max(reach, columns), 0) * columns
            ) / rows

        # Each edge of the band that crosses the matrix wastes a part of a tile.
        edges = (low > -rows) + (high < columns)
        waste = edges * (min(owned, rows) + walked - math.gcd(owned, walked)) / 2
        # A tile takes a whole step, unless none of its rows sees anything.
        live = 1 if each <= 1 else max(min(rows, columns - low) - max(1 - high, 0), 1) / rows
        seen = (
            (below(high) - below(low) + live * waste) / walked
            if edges
            else math.ceil(columns / walked)
        )
        span = min(rows + high - 1, columns) - max(low, 0) + most_columns - columns
        longest = max(math.ceil(min(left + right + owned, span) / walked), 1)
        return Walk(call.sequences * each, min(max(seen, live), longest), longest)


def on_processors(works: float, mean: float, longest: float, processors: int) -> Estimate:
    """For works that take `mean` and at most `longest`, dealt longest first."""
    rounds = works / processors
    # Equal works end together after a whole round. Unequal ones fill each other's gaps.
    unevenness = min(2 * (longest / mean - 1), 1)
    filled = mean * (math.ceil(rounds) * (1 - unevenness) + (rounds + 0.2) * unevenness)
    time = max(filled, longest)
    return Estimate(time, "arithmetic" if time < 1.5 * rounds * mean else "its longest tile")
