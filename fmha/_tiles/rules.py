"""Each form of a mask as a `Rule`, and the rules that two of them make together."""

import functools
import operator
from collections.abc import Iterable, Sequence

import torch

from fmha._spec.mask import CELL, SOME_HIDDEN, SOME_VISIBLE, AnyTiles, PooledTiles, Ranges
from fmha._tiles import pytorch
from fmha._tiles.format import WORD, cells_in
from fmha._tiles.pool import Rule, flags

Tensor = torch.Tensor
Index = tuple[Tensor, ...]


def cell_edges(size: int, device: torch.device, side: int = CELL) -> tuple[Tensor, Tensor]:
    """The first and the last position of each cell, or of each square of that `side`."""
    first = torch.arange(0, size, side, device=device)
    return first, (first + side - 1).clamp_(max=size - 1)


def at(x: Tensor, *index: Tensor) -> Tensor:
    """``x[index]``, as if `x` were broadcast from the right. No repeat is gathered twice."""
    pairs = zip(x.shape, index[len(index) - x.ndim :], strict=True)
    return x[tuple(i if size > 1 else i.new_zeros((1, 1, 1)) for size, i in pairs)]


def both(a: Rule, b: Rule) -> Rule:
    cells = (a.cells & b.cells & SOME_VISIBLE) | ((a.cells | b.cells) & SOME_HIDDEN)
    return Rule(cells, lambda *place: a.visible(*place) & b.visible(*place))


def either(a: Rule, b: Rule) -> Rule:
    cells = ((a.cells | b.cells) & SOME_VISIBLE) | (a.cells & b.cells & SOME_HIDDEN)
    return Rule(cells, lambda *place: a.visible(*place) | b.visible(*place))


def of_diagonals(low: int, high: int, queries: int, keys: int, device: torch.device) -> Rule:
    """``low <= key - query <= high``."""
    top, bottom = (x[:, None] for x in cell_edges(queries, device))
    left, right = cell_edges(keys, device)
    some_visible = (right >= top + low) & (left <= bottom + high)
    cells = flags(some_visible, (left < bottom + low) | (right > top + high))
    return Rule(cells, lambda _, query, key: (key >= query + low) & (key <= query + high))


def of_tiles(tiles: AnyTiles) -> Rule:
    """A single row or column stands for all."""

    def visible(leading: Index, query: Tensor, key: Tensor) -> Tensor:
        if isinstance(tiles, PooledTiles):
            slot = at(tiles.slots, *leading, query[:, :1] // CELL, key[..., :1] // CELL)
            words = tiles.by_query.reshape(-1, CELL, 2)[slot, query % CELL, key // WORD % 2]
        else:
            key = key.clamp(max=tiles.by_key.shape[-2] - 1)
            words = at(tiles.by_query, *leading, query, key // WORD)
        return words & (1 << key % WORD).int() != 0

    return Rule(tiles.cells, visible)


def of_ranges(ranges: Ranges, keys: int) -> Rule:
    left, right = cell_edges(keys, ranges.start.device)
    some, whole = [], []
    for bounds in pytorch.bound(*ranges, keys).unbind(-2):
        low, high, inner_low, inner_high = bounds.split(1, -1)
        some.append((low <= right) & (left < high))
        whole.append((inner_low <= left) & (right < inner_high))

    def visible(leading: Index, query: Tensor, key: Tensor) -> Tensor:
        pairs = zip(ranges.start.unbind(-1), ranges.end.unbind(-1), strict=True)
        return _any(
            [(at(a, *leading, query) <= key) & (key < at(b, *leading, query)) for a, b in pairs]
        )

    return Rule(flags(_any(some), ~_any(whole)), visible)


def of_boxes(starts: Sequence[Tensor], ends: Sequence[Tensor], places: Sequence[Tensor]) -> Rule:
    """A query sees a key if ``start <= place < end`` along every axis."""
    axes = [[x.int() for x in each] for each in zip(starts, ends, places, strict=True)]

    def extremes(x: Tensor) -> Sequence[Tensor]:
        return torch.cat([x, x[-1:].expand(-len(x) % CELL)]).view(-1, CELL).aminmax(dim=1)

    missed, cut = [], []
    for start, end, place in axes:
        (low, inner_low), (inner_high, high) = extremes(start), extremes(end)
        first, last = extremes(place)
        missed.append((last < low[:, None]) | (first >= high[:, None]))
        cut.append((first < inner_low[:, None]) | (last >= inner_high[:, None]))

    def visible(leading: Index, query: Tensor, key: Tensor) -> Tensor:
        outside = (
            (place[key] < start[query]) | (place[key] >= end[query]) for start, end, place in axes
        )
        return ~_any(outside)

    return Rule(flags(~_any(missed), _any(cut)), visible)


def of_blocks(blocks: Tensor, sides: tuple[int, int], queries: int, keys: int) -> Rule:
    """Bool ``[..., rows, columns]``, each of which stands for a block with these `sides`."""

    def any_in_cell(x: Tensor) -> Tensor:
        for axis, side, size in (-2, sides[0], queries), (-1, sides[1], keys):
            first, last = (edge // side for edge in cell_edges(size, x.device))
            found = x.index_select(axis, first)
            for step in range(1, 1 if side % CELL == 0 else (CELL - 2) // side + 2):
                found |= x.index_select(axis, (first + step).minimum(last))
            x = found
        return x

    def visible(leading: Index, query: Tensor, key: Tensor) -> Tensor:
        query = query if sides[0] % CELL else query[:, :1]
        key = key if sides[1] % CELL else key[..., :1]
        return at(blocks, *leading, query // sides[0], key // sides[1])

    return Rule(flags(any_in_cell(blocks), any_in_cell(~blocks)), visible)


def in_shape(rule: Rule, leading: Sequence[int], queries: int, keys: int) -> Rule:
    return rule._replace(cells=rule.cells.expand(*leading, cells_in(queries), cells_in(keys)))


def _any(masks: Iterable[Tensor]) -> Tensor:
    return functools.reduce(operator.or_, masks)
