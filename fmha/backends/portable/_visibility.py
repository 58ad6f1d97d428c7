"""A strip of queries with its keys, and which of their scores are hidden."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from fmha._spec.mask import CELL, PooledTiles, Ranges
from fmha.backends.portable._batch import ALL, Batch, band_limits, part, size

Tensor = torch.Tensor
BYTE = 8
_CELL_BYTES = CELL // BYTE
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Strip(NamedTuple):
    """Some queries, and keys that hold all they can see."""

    rows: slice
    span: slice  # From the first of those keys to the last.
    picked: Tensor | None = None  # Their ascending positions, unless they are the whole span.

    @property
    def width(self) -> int:
        return size(self.span) if self.picked is None else len(self.picked)

    def positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Of the queries, ``[rows, 1]``, and of the keys."""
        rows = torch.arange(self.rows.start, self.rows.stop, device=device)[:, None]
        if self.picked is not None:
            return rows, self.picked
        return rows, torch.arange(self.span.start, self.span.stop, device=device)

    def select(self, x: Tensor, axis: int) -> Tensor:
        """The strip's keys along `axis`, unless that is broadcast."""
        if x.shape[axis] == 1:
            return x
        if self.picked is None:
            return x.narrow(axis, self.span.start, size(self.span))
        if axis == x.ndim - 1:  # Here index_select would copy one column at a time.
            return x.gather(axis, self.picked.expand(*x.shape[:-1], -1))
        return x.index_select(axis, self.picked)

    def add_to(self, x: Tensor, axis: int, values: Tensor) -> None:
        if self.picked is None or x.shape[axis] == 1:
            self.select(x, axis).add_(values)
        else:
            x.index_add_(axis, self.picked, values.to(x.dtype))

    def scores_of(self, x: Tensor, entries: slice = ALL, groups: slice = ALL) -> Tensor:
        """From a tensor that broadcasts to ``[B, G, H, M, N]``, the part over this strip."""
        return self.select(part(x, entries, groups, ALL, self.rows, ALL), 4)


def seen_by_any(batch: Batch, strip: Strip) -> Tensor:
    """Bool ``[keys]``: False only where the dense mask or the tiles hide a key from every query."""
    mask, allowed = batch.problem.mask, []
    if mask.dense is not None:
        allowed.append(strip.scores_of(mask.dense).view(torch.uint8).amax(3, keepdim=True) != 0)
    if mask.tiles is not None:  # To within a byte.
        columns = _key_rows(batch, strip, ALL) // BYTE
        first, last = map(int, columns.aminmax())
        octets = tile_octets(batch, strip, slice(first, last + 1))
        allowed.append(_take(octets.amax(3, keepdim=True), columns - first) != 0)
    return _all_of(allowed).flatten(0, 3).any(0).expand(strip.width)


def hidden_by_masks(
    batch: Batch, strip: Strip, entries: slice = ALL, groups: slice = ALL
) -> Tensor | None:
    """Bool, to broadcast to the strip's scores. None if no dense mask, tile or range hides any."""
    mask, allowed = batch.problem.mask, []
    if mask.dense is not None:
        allowed.append(strip.scores_of(mask.dense, entries, groups))
    if mask.tiles is not None:
        key_rows = _key_rows(batch, strip, entries)
        span = bytes_of(strip.span) if batch.key_rows is None else slice(0, None)
        octets = tile_octets(batch, strip, span, entries, groups)
        octets = _take(octets, key_rows // BYTE - span.start)
        allowed.append((octets & (1 << key_rows % BYTE).to(torch.uint8)).bool())
    if mask.ranges is not None:
        ranges = Ranges(*(part(x, entries, groups, ALL, strip.rows, ALL) for x in mask.ranges))
        allowed.append(_covered(ranges, _key_rows(batch, strip, entries)))
    if not allowed:
        return None
    visible = _all_of(allowed)
    return None if batch.can_skip and visible.view(torch.uint8).min() else ~visible


def hide(scores: Tensor, hidden: Tensor) -> None:
    """``scores.masked_fill_(hidden, -inf)``.

    On a CPU that takes a branch for each score, which an irregular mask makes four times slower
    than the same work on the bits.
    """
    if not scores.is_cpu:
        scores.masked_fill_(hidden, -torch.inf)
        return
    bits = scores.view(_INTEGERS[scores.dtype.itemsize])
    kept = hidden.view(torch.uint8).to(bits.dtype).sub_(1)
    bits &= kept
    bits |= kept.bitwise_not_().bitwise_and_(scores.new_full((), -torch.inf).view(bits.dtype))


def band_edges(batch: Batch, strip: Strip) -> Iterator[tuple[slice, Tensor]]:
    """The strip's columns that the band cuts through, and bool ``[rows, columns]`` of hidden."""
    low, high = band_limits(batch)
    rows, keys, device = strip.rows, strip.span, batch.problem.q.device
    if strip.picked is not None:
        row, key = strip.positions(device)
        if low is not None and keys.start < rows.stop - 1 + low:
            yield ALL, key < row + low
        if high is not None and keys.stop > rows.start + high + 1:
            yield ALL, key > row + high
        return
    if low is not None and (width := min(keys.stop, rows.stop - 1 + low) - keys.start) > 0:
        edge = torch.ones(size(rows), width, dtype=torch.bool, device=device)
        yield slice(0, width), edge.tril_(rows.start + low - keys.start - 1)
    if high is not None and (first := max(keys.start, rows.start + high + 1)) < keys.stop:
        edge = torch.ones(size(rows), keys.stop - first, dtype=torch.bool, device=device)
        yield slice(first - keys.start, None), edge.triu_(rows.start + high - first + 1)


def _key_rows(batch: Batch, strip: Strip, entries: slice) -> Tensor:
    """``[B|1, 1, 1, 1, keys]``: the columns of the tiles and ranges that the strip's keys have."""
    if batch.key_rows is None:
        return strip.positions(batch.problem.q.device)[1].view(1, 1, 1, 1, -1)
    return strip.select(batch.key_rows[entries], 1)[:, None, None, None]


def bytes_of(keys: slice) -> slice:
    return slice(keys.start // BYTE, -(-keys.stop // BYTE))


def tile_octets(
    batch: Batch, strip: Strip, span: slice, entries: slice = ALL, groups: slice = ALL
) -> Tensor:
    """``[B|1, G|1, H|1, rows|1, bytes]``: that `span` of bytes of the strip's rows of tiles."""
    tiles = batch.problem.mask.tiles
    assert tiles is not None
    if not isinstance(tiles, PooledTiles):
        words = part(tiles.by_query, entries, groups, ALL, strip.rows, ALL)
        return words.view(torch.uint8)[..., span]
    first = span.start // _CELL_BYTES
    stop = None if span.stop is None else -(-span.stop // _CELL_BYTES)
    slots = part(tiles.slots, entries, groups, ALL, ALL, ALL)[..., first:stop]
    rows = torch.arange(strip.rows.start, strip.rows.stop, device=slots.device)[:, None]
    if batch.first_rows is None:
        slots = slots.index_select(3, rows[:, 0] // CELL)
    else:
        rows = batch.first_rows[batch.numbers(entries)].view(-1, 1, 1, 1, 1) + rows
        rows = rows.clamp(0, slots.shape[3] * CELL - 1)  # Padding, and broken sequences.
        index = (rows // CELL).expand(-1, *slots.shape[1:3], -1, slots.shape[4])
        slots = slots.expand(len(rows), -1, -1, -1, -1).gather(3, index)
    pool = tiles.by_query[0, 0, 0].view(torch.int64)
    octets = pool.take(rows % CELL + slots.long() * CELL).view(torch.uint8)
    skipped = first * _CELL_BYTES
    return octets[..., span.start - skipped : None if span.stop is None else span.stop - skipped]


def _take(octets: Tensor, columns: Tensor) -> Tensor:
    count = max(len(octets), len(columns))
    columns = columns.expand(count, *octets.shape[1:4], -1)
    return octets.expand(count, -1, -1, -1, -1).gather(4, columns)


def _covered(ranges: Ranges, key_rows: Tensor) -> Tensor:
    key_rows, visible = key_rows.int(), None
    for start, end in zip(ranges.start.split(1, 4), ranges.end.split(1, 4), strict=True):
        inside = (start <= key_rows) & (key_rows < end)
        visible = inside if visible is None else visible | inside
    assert visible is not None
    return visible


def _all_of(masks: list[Tensor]) -> Tensor:
    return masks[0] if len(masks) == 1 else masks[0] & _all_of(masks[1:])
