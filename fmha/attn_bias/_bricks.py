"""Cuts a grid into bricks of one tile each, so that a neighbourhood touches the fewest tiles.

Queries and keys have bricks of their own, and those of the keys may be offset by half a window.
Bricks at the border are padded. The count of tiles is a product over the axes, so every choice of
shapes can be tried.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

Tensor = torch.Tensor
TILE = 128  # The tokens on a side of most kernels' tiles.
_SIDES = [1 << power for power in range(TILE.bit_length())]
# As shares of the time for one tile of scores: masking it, and copying a brick of two tensors.
_MASKING, _COPYING = 0.2, 3.0


class Axis(NamedTuple):
    """With dilation, it is so many interleaved lines that do not see each other."""

    length: int
    window: int
    dilation: int
    is_causal: bool

    @property
    def lines(self) -> list[int]:
        return [len(range(first, self.length, self.dilation)) for first in range(self.dilation)]

    def reach(self, place: Tensor, line: Tensor | int) -> tuple[Tensor, Tensor]:
        """The first key that these places of a line of that length see, and one past the last."""
        if self.is_causal:
            return (place - self.window + 1).clamp(min=0), place + 1
        start = (place - self.window // 2).clamp(min=0).clamp(max=line - self.window)
        return start, start + self.window


class Cut(NamedTuple):
    """Of one axis."""

    side: int
    offset: int = 0  # The padding before each line.

    def bricks(self, line: int) -> int:
        return -(-(line + self.offset) // self.side)


class Cutting(NamedTuple):
    queries: tuple[Cut, ...]
    keys: tuple[Cut, ...]
    cost: float  # In tiles, with the copies.


def best_cutting(axes: Sequence[Axis]) -> Cutting:
    shapes = [x for x in itertools.product(_SIDES, repeat=len(axes)) if math.prod(x) == TILE]
    return min(
        (_cutting(axes, *pair) for pair in itertools.product(shapes, shapes)), key=lambda x: x.cost
    )


def cost_of(visited: int, full: int) -> float:
    return visited + _MASKING * (visited - full)


def _cutting(axes: Sequence[Axis], queries: Sequence[int], keys: Sequence[int]) -> Cutting:
    visited, full, key_cuts = zip(*map(_best_cut, axes, queries, keys), strict=True)
    cuts = tuple(map(Cut, queries)), key_cuts
    bricks = (
        math.prod(sum(map(cut.bricks, axis.lines)) for axis, cut in zip(axes, own, strict=True))
        for own in cuts
    )
    return Cutting(*cuts, cost_of(math.prod(visited), math.prod(full)) + _COPYING * sum(bricks))


@functools.lru_cache(maxsize=1024)
def _best_cut(axis: Axis, query_side: int, key_side: int) -> tuple[int, int, Cut]:
    """The pairs of bricks that meet along the axis, those that do so wholly, and the keys' cut."""
    behind = axis.window - 1 if axis.is_causal else axis.window // 2
    cuts = Cut(key_side), Cut(key_side, behind % key_side)
    return min(((*_pairs(axis, query_side, cut), cut) for cut in cuts), key=lambda x: x[0])


def _pairs(axis: Axis, query_side: int, cut: Cut) -> tuple[int, int]:
    visited = full = 0
    for line in set(axis.lines):
        first = torch.arange(0, line, query_side, device="cpu")
        ends = first, (first + query_side - 1).clamp(max=line - 1)
        (low, inner_high), (inner_low, high) = (
            [x + cut.offset for x in axis.reach(place, line)] for place in ends
        )
        count = axis.lines.count(line)
        visited += count * int(((high - 1) // cut.side - low // cut.side + 1).sum())
        full += count * int((inner_high // cut.side + -inner_low // cut.side).clamp(min=0).sum())
    return visited, full


def order_of(axes: Sequence[Axis], cuts: Sequence[Cut]) -> tuple[Tensor, Tensor]:
    """The token in each row of the bricks, or -1 for padding; and the row of each token."""
    origins = torch.zeros((), dtype=torch.int64, device="cpu")
    for axis, cut in zip(axes, cuts, strict=True):
        own = torch.cat(list(_padded_lines(axis, cut))).view(-1, cut.side)
        outer = origins[..., None, None]
        origins = torch.where((outer < 0) | (own < 0), -1, outer * axis.length + own)
    origins = origins.permute(*range(0, origins.ndim, 2), *range(1, origins.ndim, 2)).flatten()
    tokens = math.prod(axis.length for axis in axes)
    return origins, origins.argsort()[-tokens:]


def _padded_lines(axis: Axis, cut: Cut) -> Iterator[Tensor]:
    for first, line in enumerate(axis.lines):
        after = cut.bricks(line) * cut.side - line - cut.offset
        places = torch.arange(first, axis.length, axis.dilation, device="cpu")
        yield torch.nn.functional.pad(places, (cut.offset, after), value=-1)
