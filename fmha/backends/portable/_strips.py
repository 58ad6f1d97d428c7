"""Finds the keys that each strip of queries has to visit, in time that follows their number."""

from collections.abc import Callable, Iterator

import torch

from fmha._spec.mask import CELL, SOME_VISIBLE, AnyTiles, PooledTiles, Ranges
from fmha.backends.portable._batch import ALL, Batch, band_limits, part, size, spans
from fmha.backends.portable._visibility import BYTE, Strip, bytes_of, seen_by_any, tile_octets

Tensor = torch.Tensor
_WORTH_GATHERING = 0.8  # With a larger share of a range of keys in use, a copy costs more.


def strips(batch: Batch, height: int, affordable: Callable[[int], int]) -> Iterator[Strip]:
    """Covers the visible scores. With only a band, every row of a strip sees at least one key.

    A strip has at most `height` rows, and at most as many as are `affordable` for its width.
    """
    queries, keys = batch.problem.q.shape[1], batch.problem.k.shape[1]
    low, high = band_limits(batch)
    first_row = 0 if high is None else max(0, -high)
    end_row = queries if low is None else min(queries, keys - low)
    search = _Search(batch) if batch.can_skip else None

    def cut(begin: int, end: int, step: int) -> Iterator[Strip]:
        for rows in spans(begin, end, step):
            start = 0 if low is None else max(0, rows.start + low)
            banded = Strip(
                rows, slice(start, keys if high is None else min(keys, rows.stop + high))
            )
            strip = banded if search is None else search.narrowed(banded)
            if strip is None:
                continue
            if size(rows) <= (fitting := affordable(strip.width)):
                yield strip
            else:
                yield from cut(rows.start, rows.stop, fitting)

    return cut(first_row, end_row, height)


class _Search:
    """Starts from the mask that names its keys most directly, and lets the others strike some."""

    def __init__(self, batch: Batch) -> None:
        self._batch, mask = batch, batch.problem.mask
        self._sorted_rows = self._for_all_queries = None
        if mask.ranges is not None and batch.key_rows is not None:
            self._sorted_rows = batch.key_rows.contiguous().sort(1)
        if mask.ranges is None and all(x.shape[3] == 1 for x in batch.hiding_tensors):
            whole = Strip(slice(0, 1), slice(0, batch.problem.k.shape[1]))
            self._for_all_queries = seen_by_any(batch, whole).nonzero().flatten()

    def narrowed(self, strip: Strip) -> Strip | None:
        """The same rows with fewer keys, or None if they see none."""
        seen = self._seen(strip)
        if not len(seen):
            return None
        span = slice(int(seen[0]), int(seen[-1]) + 1)
        return Strip(strip.rows, span, seen if len(seen) < _WORTH_GATHERING * size(span) else None)

    def _seen(self, strip: Strip) -> Tensor:
        """Ascending positions, among them all that a query of the strip sees in any head."""
        batch, mask = self._batch, self._batch.problem.mask
        if self._for_all_queries is not None:
            return _within(self._for_all_queries, strip.span)
        if mask.ranges is not None:
            seen = self._in_ranges(mask.ranges, strip)
            if not len(seen) or (mask.dense is None and mask.tiles is None):
                return seen
            return seen[seen_by_any(batch, strip._replace(picked=seen))]
        if mask.tiles is not None and batch.key_rows is None:
            return _in_tiles(batch, mask.tiles, strip)
        return seen_by_any(batch, strip).nonzero().flatten() + strip.span.start

    def _in_ranges(self, ranges: Ranges, strip: Strip) -> Tensor:
        start, end = (part(x, ALL, ALL, ALL, strip.rows, ALL).flatten(1).long() for x in ranges)
        if self._sorted_rows is None:
            return _union(*(x.clamp(strip.span.start, strip.span.stop) for x in (start, end)))
        # A range of rows is a range of places among an entry's sorted rows.
        rows, order = self._sorted_rows
        count, keys = rows.shape
        first_place = torch.arange(count, device=rows.device)[:, None] * keys
        start, end = (
            torch.searchsorted(rows, x.expand(count, -1).contiguous()) + first_place
            for x in (start, end)
        )
        return _within(order.flatten()[_union(start, end)].unique(), strip.span)


def _in_tiles(batch: Batch, tiles: AnyTiles, strip: Strip) -> Tensor:
    """To within a byte."""
    keys = strip.span
    if isinstance(tiles, PooledTiles):  # Its bits have to be gathered, so the cells come first.
        rows = slice(strip.rows.start // CELL, -(-strip.rows.stop // CELL))
        live = (tiles.cells[..., rows, :] & SOME_VISIBLE).flatten(0, 3).amax(0).nonzero().flatten()
        live = _within(live, slice(keys.start // CELL, -(-keys.stop // CELL)))
        if not len(live):
            return live
        keys = slice(int(live[0]) * CELL, (int(live[-1]) + 1) * CELL)
    span = bytes_of(keys)
    used = tile_octets(batch, strip, span).amax(3).flatten(0, 2).amax(0).nonzero() + span.start
    return _within((used * BYTE + torch.arange(BYTE, device=used.device)).flatten(), strip.span)


def _within(ascending: Tensor, span: slice) -> Tensor:
    first, stop = torch.searchsorted(ascending, ascending.new_tensor([span.start, span.stop]))
    return ascending[int(first) : int(stop)]


def _union(start: Tensor, end: Tensor) -> Tensor:
    """Ascending, every number that lies in one of the intervals."""
    start, order = start.flatten().sort()
    reached = torch.maximum(end.flatten()[order], start).cummax(0).values
    # Each interval contributes what lies beyond all those that start before it.
    counts = reached - torch.maximum(start, torch.cat([start[:1], reached[:-1]]))
    shifts = (reached - counts.cumsum(0)).repeat_interleave(counts)
    return shifts + torch.arange(len(shifts), device=start.device)
