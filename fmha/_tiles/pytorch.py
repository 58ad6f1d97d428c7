"""Mask summaries in plain PyTorch, for any device and for tracing."""

import torch
from torch.nn.functional import pad

from fmha._spec.mask import CELL, SOME_HIDDEN, SOME_VISIBLE, Tiles
from fmha._tiles.format import WORD, RangeSummary, cells_in, words_in

Tensor = torch.Tensor
_BYTE = 8


def classify(dense: Tensor) -> Tiles:
    cells = _any_in_cell(dense) * SOME_VISIBLE + _any_in_cell(~dense) * SOME_HIDDEN
    by_key = -dense.mT.int() if dense.shape[-2] == 1 else _pack(dense.mT)
    return Tiles(cells.to(torch.uint8).contiguous(), _pack(dense), by_key.contiguous())


def unpack(tiles: Tiles) -> Tensor:
    """Bool ``[..., M|1, N]``. It takes no slice, which would tie a traced graph to some sizes."""
    key = torch.arange(tiles.by_key.shape[-2], device=tiles.by_key.device)
    octets = tiles.by_query.view(torch.uint8).index_select(-1, key // _BYTE)
    return (octets & _bit_values(key.device)[key % _BYTE]).bool()


def summarize(start: Tensor, end: Tensor, keys: int) -> RangeSummary:
    start, end = start.clamp(0, keys), end.clamp(0, keys)
    is_empty = start >= end
    high = _by_cell(end.masked_fill(is_empty, 0), 0).amax(-2)
    low = _by_cell(start.masked_fill(is_empty, keys), keys).amin(-2).minimum(high)
    bounds = torch.stack([low, high, _by_cell(start, 0).amax(-2), _by_cell(end, keys).amin(-2)], -1)

    # Whether each cell of queries touches each cell of keys takes a byte for 4096 scores.
    first_key = torch.arange(cells_in(keys), device=start.device)[:, None, None] * CELL
    touches = ((low.unsqueeze(-3) < first_key + CELL) & (high.unsqueeze(-3) > first_key)).any(-1)
    touches = pad(touches, (1, 0)).byte()  # Where no other does, this one is the first and last.
    last = touches.shape[-1] - 1 - touches.flip(-1).argmax(-1)
    reach = torch.stack([touches.argmax(-1) - 1, last], -1) * touches.amax(-1, keepdim=True)
    return RangeSummary(bounds.contiguous(), reach.int().contiguous())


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
