"""Mask summaries in plain PyTorch, for any device and for tracing."""

import torch
from torch.nn.functional import pad

from fmha._spec.mask import CELL, SOME_HIDDEN, SOME_VISIBLE, AnyTiles, PooledTiles, Tiles
from fmha._tiles.format import WORD, RangeSummary, cells_in, words_in

Tensor = torch.Tensor
_BYTE = 8


def classify(dense: Tensor) -> Tiles:
    cells = _any_in_cell(dense) * SOME_VISIBLE + _any_in_cell(~dense) * SOME_HIDDEN
    by_key = -dense.mT.int() if dense.shape[-2] == 1 else _pack(dense.mT)
    return Tiles(cells.to(torch.uint8).contiguous(), _pack(dense), by_key.contiguous())


def unpack(tiles: AnyTiles, *sizes: int) -> Tensor:
    """Bool ``[..., M|1, N]``. Pooled tiles need their `sizes`, ``M`` and ``N``.

    It takes no slice, which would tie a traced graph to some sizes.
    """
    if isinstance(tiles, PooledTiles):
        queries, keys = sizes
        words = _rows_of(tiles.by_query, tiles.slots, queries)
    else:
        words, keys = tiles.by_query, tiles.by_key.shape[-2]
    key = torch.arange(keys, device=words.device)
    octets = words.view(torch.uint8).index_select(-1, key // _BYTE)
    return (octets & _bit_values(key.device)[key % _BYTE]).bool()


def unpool(tiles: AnyTiles, queries: int, keys: int) -> Tiles:
    if not isinstance(tiles, PooledTiles):
        return tiles

    def matrix(pool: Tensor, slots: Tensor, rows: int, columns: int) -> Tensor:
        word = torch.arange(words_in(columns), device=pool.device)
        present = ((1 << (columns - word * WORD).clamp(0, WORD)) - 1).int()
        slots = slots.index_select(-1, (word[::2] // 2).clamp(max=slots.shape[-1] - 1))
        return _rows_of(pool, slots, rows).bitwise_and_(present)

    by_query = matrix(tiles.by_query, tiles.slots, queries, keys)
    by_key = matrix(tiles.by_key, tiles.slots.mT, keys, queries)
    return Tiles(tiles.cells, by_query, -by_key[..., :1] if queries == 1 else by_key)


def _rows_of(pool: Tensor, slots: Tensor, rows: int) -> Tensor:
    """The words ``[..., rows, 2 * C]`` of the cells that have these ``[..., R, C]`` slots."""
    row = torch.arange(rows, device=pool.device)
    place = slots.index_select(-2, row // CELL) * CELL + (row % CELL).int()[:, None]
    return pool[(0,) * (pool.ndim - 2)][place].flatten(-2)


def bound(start: Tensor, end: Tensor, keys: int) -> Tensor:
    """`RangeSummary.bounds`."""
    start, end = start.clamp(0, keys), end.clamp(0, keys)
    is_empty = start >= end
    high = _by_cell(end.masked_fill(is_empty, 0), 0).amax(-2)
    low = _by_cell(start.masked_fill(is_empty, keys), keys).amin(-2).minimum(high)
    return torch.stack([low, high, _by_cell(start, 0).amax(-2), _by_cell(end, keys).amin(-2)], -1)


def summarize(start: Tensor, end: Tensor, keys: int, with_reach: bool) -> RangeSummary:
    bounds = bound(start, end, keys).contiguous()
    if not with_reach:
        return RangeSummary(bounds)
    low, high = bounds[..., 0], bounds[..., 1]
    # Whether each cell of queries touches each cell of keys takes a byte for 4096 scores.
    first_key = torch.arange(cells_in(keys), device=start.device)[:, None, None] * CELL
    touches = ((low.unsqueeze(-3) < first_key + CELL) & (high.unsqueeze(-3) > first_key)).any(-1)
    touches = pad(touches, (1, 0)).byte()  # Where no other does, this one is the first and last.
    last = touches.shape[-1] - 1 - touches.flip(-1).argmax(-1)
    reach = torch.stack([touches.argmax(-1) - 1, last], -1) * touches.amax(-1, keepdim=True)
    return RangeSummary(bounds, reach.int().contiguous())


def _by_cell(x: Tensor, neutral: int) -> Tensor:
    """``[..., M, R]`` as ``[..., cells, 64, R]``."""
    cells = cells_in(x.shape[-2])
    return pad(x, (0, 0, 0, cells * CELL - x.shape[-2]), value=neutral).unflatten(-2, (cells, CELL))


def _any_in_cell(entries: Tensor) -> Tensor:
    for _ in range(2):
        cells = cells_in(entries.shape[-1])
        padded = pad(entries, (0, cells * CELL - entries.shape[-1]))
        entries = padded.unflatten(-1, (cells, CELL)).any(-1).mT
    return entries


def _bit_values(device: torch.device) -> Tensor:
    return 1 << torch.arange(_BYTE, dtype=torch.uint8, device=device)


def _pack(entries: Tensor) -> Tensor:
    *outer, size = entries.shape
    words = words_in(size)
    if entries.numel() == 0:
        return entries.new_zeros((*outer, words), dtype=torch.int32)
    padded = pad(entries, (0, words * WORD - size)).unflatten(-1, (-1, _BYTE))
    octets = (padded * _bit_values(entries.device)).sum(-1, dtype=torch.uint8)
    return octets.flatten().view(torch.int32).view(*outer, words)
