"""Builds pooled tiles from a rule, a few cells at a time. It waits for the device.

Entries past the end repeat the last query and key. So a rule is never asked about them, and equal
masks give equal tensors.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from fmha._spec.mask import CELL, HIDDEN_SLOT, SOME_HIDDEN, SOME_VISIBLE, VISIBLE_SLOT, PooledTiles

Tensor = torch.Tensor
MIXED = SOME_VISIBLE | SOME_HIDDEN
_FIRST_MIXED_SLOT = 2
_SLAB = 2**18  # Cells that are searched, and have their equal bits found, together.
# Cells that are evaluated together: a CPU's share stays in its cache, and a GPU's grows with the
# work, so that there are not much more than `_MOST_ROUNDS` rounds of launches.
_CPU_CELLS, _LEAST_GPU_CELLS, _MOST_GPU_CELLS, _MOST_ROUNDS = 128, 512, 4096, 1024
_BYTES_TO_BITS = 0x0102040810204080  # Gathers the lowest bits of eight bytes in the top byte.


class Rule(NamedTuple):
    """A mask ``[*leading, M, N]`` that is not stored."""

    # uint8 [*leading, ceil(M / 64), ceil(N / 64)]. A cell that is `MIXED` may prove not to be.
    cells: Tensor
    # From an index [n, 1, 1] for each leading axis, and the queries [n, 64, 1] and keys [n, 1, 64]
    # of n cells, a bool tensor that broadcasts to [n, 64, 64].
    visible: Callable[[tuple[Tensor, ...], Tensor, Tensor], Tensor]


def flags(some_visible: Tensor, some_hidden: Tensor) -> Tensor:
    return some_visible.byte() * SOME_VISIBLE | some_hidden.byte() * SOME_HIDDEN


def build(rule: Rule, queries: int, keys: int) -> PooledTiles:
    """The cells have the rule's leading axes, and the pool as many of size 1."""
    cells = rule.cells.clone(memory_format=torch.contiguous_format)
    slots = cells.eq(SOME_VISIBLE).int().mul_(VISIBLE_SLOT)
    found, count = [cells.new_empty((0, CELL), dtype=torch.int64)], _FIRST_MIXED_SLOT
    for index, words in _evaluated(rule, cells, queries, keys):
        own = flags(words.ne(0).any(1), words.ne(-1).any(1))
        cells.view(-1)[index] = own
        slots.view(-1)[index] = torch.where(own == SOME_VISIBLE, VISIBLE_SLOT, HIDDEN_SLOT).int()
        mixed = own.eq(MIXED).nonzero()[:, 0]
        if len(mixed):
            distinct, which = words[mixed].unique(dim=0, return_inverse=True)
            slots.view(-1)[index[mixed]] = which.int() + count
            found.append(distinct)
            count += len(distinct)
    words = torch.cat(found)
    if len(found) > 2:
        found.clear()
        words, which = words.unique(dim=0, return_inverse=True)
        renamed = pad(which + _FIRST_MIXED_SLOT, (_FIRST_MIXED_SLOT, 0)).int()
        renamed[VISIBLE_SLOT] = VISIBLE_SLOT
        for slab in slots.view(-1).split(_SLAB):
            slab.copy_(renamed[slab])
    unused = _steady(len(words) + _FIRST_MIXED_SLOT) - len(words) - _FIRST_MIXED_SLOT
    by_query = pad(words, (0, 0, _FIRST_MIXED_SLOT, unused))
    by_query[VISIBLE_SLOT] = -1
    by_key = torch.cat([_packed(bits_of(x).mT) for x in by_query.split(_LEAST_GPU_CELLS)])
    shape = (*(1,) * (cells.ndim - 2), -1, 2)
    by_query, by_key = (x.view(torch.int32).view(shape) for x in (by_query, by_key))
    return PooledTiles(cells, by_query, by_key, slots)


def words_of(tiles: PooledTiles) -> Tensor:
    """Int64 ``[P, 64]``: a word for each query of each slot."""
    return tiles.by_query.reshape(-1, 2 * CELL).view(torch.int64)


def bits_of(words: Tensor) -> Tensor:
    """Bool ``[n, 64, 64]`` from words ``[n, 64]``."""
    bit = 1 << torch.arange(8, dtype=torch.uint8, device=words.device)
    return (words.view(torch.uint8)[..., None] & bit).bool().view(-1, CELL, CELL)


def count_visible(tiles: PooledTiles, queries: int, keys: int) -> int:
    words, total = words_of(tiles), 0
    for rows, height in _inner_and_last(queries):
        for columns, width in _inner_and_last(keys):
            uses = tiles.slots[..., rows, columns].flatten().bincount(minlength=len(words))
            parts = (bits_of(x)[:, :height, :width] for x in words.split(_LEAST_GPU_CELLS))
            total += int((uses * torch.cat([x.sum((1, 2)) for x in parts])).sum())
    return total


def _inner_and_last(size: int) -> list[tuple[slice, int]]:
    return [(slice(-1), CELL), (slice(-1, None), (size - 1) % CELL + 1)]


def _evaluated(
    rule: Rule, cells: Tensor, queries: int, keys: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """The flat indices of some mixed cells, and their words ``[n, 64]``."""
    slabs = cells.view(-1).split(_SLAB)
    counts = torch.stack([x.eq(MIXED).count_nonzero() for x in slabs]).tolist()
    step = min(max(sum(counts) // _MOST_ROUNDS, _LEAST_GPU_CELLS), _MOST_GPU_CELLS)
    step = _CPU_CELLS if cells.is_cpu else step
    within = torch.arange(CELL, device=cells.device)

    def words_at(index: Tensor) -> Tensor:
        place, rest = [], index.view(-1, 1, 1)
        for size in reversed(cells.shape):
            place.append(rest % size)
            rest = rest // size
        column, row, *leading = place
        query = (row * CELL + within[:, None]).clamp_(max=queries - 1)
        key = (column * CELL + within).clamp_(max=keys - 1)
        return _packed(
            rule.visible((*reversed(leading),), query, key).expand(len(index), CELL, CELL)
        )

    waiting = cells.new_empty(0, dtype=torch.int64)
    for number, (slab, count) in enumerate(zip(slabs, counts, strict=True)):
        if count:
            waiting = torch.cat([waiting, slab.eq(MIXED).nonzero()[:, 0] + number * _SLAB])
        while len(waiting) >= 8 * step or (len(waiting) and number == len(slabs) - 1):
            index, waiting = waiting[: 8 * step], waiting[8 * step :]
            yield index, torch.cat([words_at(x) for x in index.split(step)])


def _packed(bits: Tensor) -> Tensor:
    eights = bits.contiguous().view(torch.int64) * _BYTES_TO_BITS
    return eights.view(torch.uint8)[..., 7::8].contiguous().view(torch.int64).squeeze(-1)


def _steady(count: int) -> int:
    """Rounded up, so that the masks of one batch after another share plans and graphs."""
    unit = max(64, 1 << max(count.bit_length() - 3, 0))
    return -(-count // unit) * unit
