"""`NeighborhoodMask`: each token of an image or a video sees a window around itself."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fmha._spec.mask import CELL, SOME_HIDDEN, SOME_VISIBLE
from fmha._tiles import rules
from fmha.attn_bias import _bricks
from fmha.attn_bias._base import Device
from fmha.attn_bias._bricks import Axis
from fmha.attn_bias._mask_mod import check_can_build
from fmha.attn_bias._positions import as_integer, default_device, with_version_counters
from fmha.attn_bias._tile_mask import TileMask, outside_graphs

Tensor = torch.Tensor
_MOST_AXES = 3
_MOST_TOKENS = 2**20  # Their cells take 1.25 GiB in each order.


class NeighborhoodMask(TileMask):
    """The queries and keys are a grid's tokens in raster order, with the last axis fastest.

    Along each axis a query sees `window` keys: ``window // 2`` before itself, and the rest from
    itself on. At the border the window shifts inward and keeps its size, as in NATTEN. Where that
    pays, a call moves the tokens into bricks of the grid and back, so that fewer tiles are in use.

    Args:
        grid: One to three sizes.
        window: A size for each axis, or one for all.
        dilation: Likewise: the step between a window's keys.
        causal: Likewise. Along such an axis the window ends at the query, and is cut at the border.
        device: By default a GPU if there is one. Building waits for it.
    """

    # The same mask for the tokens in bricks, with the token of each row and the row of each token.
    _in_bricks: TileMask | None = None
    _query_origins: Tensor | None = None
    _query_places: Tensor | None = None
    _key_origins: Tensor | None = None
    _key_places: Tensor | None = None
    _saved_keys = 0  # About how many fewer each query then pays for, the copies counted.

    def __init__(
        self,
        grid: int | Sequence[int],
        window: int | Sequence[int],
        *,
        dilation: int | Sequence[int] = 1,
        causal: bool | Sequence[bool] = False,
        device: Device | None = None,
    ) -> None:
        axes = _checked_axes(grid, window, dilation, causal)
        self.grid, self.window, self.dilation, self.causal = zip(*axes, strict=True)
        outside_graphs(lambda: self._build(axes, default_device(device)))

    def _build(self, axes: Sequence[Axis], device: torch.device) -> None:
        check_can_build(device)
        every = torch.arange(math.prod(self.grid), device=device)
        vars(self).update(vars(_tiles_of(axes, every, every)))
        cutting = _bricks.best_cutting(axes)
        saved = _bricks.cost_of(*_tiles_in_use(self._cells)) - cutting.cost
        saved_keys = int(saved * _bricks.TILE**2 / len(every))
        if saved_keys <= 0:
            return
        with with_version_counters():
            tables = [
                x.to(device, torch.int32).view(1, 1, 1, -1)
                for cuts in (cutting.queries, cutting.keys)
                for x in _bricks.order_of(axes, cuts)
            ]
        self._query_origins, self._query_places, self._key_origins, self._key_places = tables
        self._in_bricks = _tiles_of(axes, tables[0].flatten(), tables[2].flatten())
        self._saved_keys = saved_keys

    def __repr__(self) -> str:
        words = [f"grid={self.grid}", f"window={self.window}"]
        words += [f"dilation={self.dilation}"] * (max(self.dilation) > 1)
        words += [f"causal={self.causal}"] * any(self.causal)
        return f"NeighborhoodMask({', '.join(words)})"


def _checked_axes(grid: Any, window: Any, dilation: Any, causal: Any) -> list[Axis]:
    sizes = _each(grid, 1)
    if not 1 <= len(sizes) <= _MOST_AXES:
        raise ValueError(f"grid is {grid}; it must have 1 to {_MOST_AXES} sizes")
    columns: list[list[Any]] = []
    for name, given in ("grid", sizes), ("window", window), ("dilation", dilation):
        columns.append([as_integer(name, x, 1) for x in _each(given, len(sizes))])
    columns.append(_each(causal, len(sizes)))
    for name, column in zip(("window", "dilation", "causal"), columns[1:], strict=True):
        if len(column) != len(sizes):
            raise ValueError(
                f"{name} is {tuple(column)}; it must be one value, or one for each of the "
                f"{len(sizes)} axes of grid"
            )
    if any(x not in (True, False) for x in columns[3]):
        raise ValueError(f"causal is {causal!r}; it must be True or False, or that for each axis")
    if math.prod(columns[0]) > _MOST_TOKENS:
        raise ValueError(f"grid is {tuple(columns[0])}; it may have at most {_MOST_TOKENS} tokens")
    axes = [Axis._make(x) for x in zip(*columns[:3], map(bool, columns[3]), strict=True)]
    for number, axis in enumerate(axes):
        if axis.window * axis.dilation > axis.length:
            raise ValueError(
                f"window is {axis.window} and dilation {axis.dilation} on axis {number}, where "
                f"grid is {axis.length}; their product must be at most that"
            )
    return axes


def _each(given: Any, count: int) -> list[Any]:
    is_many = isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0
    return list(given) if is_many else [given] * count


def _tiles_of(axes: Sequence[Axis], queries: Tensor, keys: Tensor) -> TileMask:
    """For rows that hold these tokens. A row of -1 sees nothing, and is not seen."""
    starts, ends, places, step = [], [], [], 1
    for axis in reversed(axes):
        # The lines of a dilated axis lie end to end, so that a window is one run.
        query, key = (x // step % axis.length for x in (queries, keys))
        line = query % axis.dilation
        length = (axis.length - 1 - line) // axis.dilation + 1
        start, end = (x + line * axis.length for x in axis.reach(query // axis.dilation, length))
        starts.append(start)
        ends.append(end.where(queries >= 0, start))
        place = key // axis.dilation + key % axis.dilation * axis.length
        places.append(place.where(keys >= 0, -1))
        step *= axis.length
    return TileMask._built(rules.of_boxes(starts, ends, places), (len(queries), len(keys)))


def _tiles_in_use(cells: Tensor) -> tuple[int, int]:
    """Those that a kernel visits, and those of them that it need not mask."""
    side = _bricks.TILE // CELL
    cells = torch.nn.functional.pad(cells, (0, -cells.shape[1] % side, 0, -len(cells) % side))
    cells = cells.unflatten(1, (-1, side)).unflatten(0, (-1, side))
    visible, hidden = ((cells & bit).amax((1, 3)) != 0 for bit in (SOME_VISIBLE, SOME_HIDDEN))
    return int(visible.count_nonzero()), int((visible & ~hidden).count_nonzero())
