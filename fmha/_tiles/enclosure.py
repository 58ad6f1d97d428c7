"""Finds a band that holds all that pooled tiles show, and whether it says the same.

Kernels search only within a band for tiles to visit, and order their work by it. A mask that is a
band needs no tiles at all.
"""

import torch

from fmha._spec.mask import CELL, SOME_VISIBLE, Band, PooledTiles
from fmha._tiles import pool, rules

Tensor = torch.Tensor


def enclosure(tiles: PooledTiles, queries: int, keys: int) -> tuple[Band | None, bool]:
    """Only bands that a mask class states, so that any op can be told of them."""
    shift = keys - queries
    diagonals = _first_diagonals(tiles, queries, keys)
    if diagonals is not None and _is_made_of(tiles, *diagonals, queries, keys):
        low, high = diagonals
        is_exact = (low, high) == (1 - queries, 0) or low <= shift <= high
        return _band(low, high, queries, keys), is_exact
    low, high = _outer_diagonals(tiles, keys)
    # Rounded, so that the masks of one batch after another share plans.
    low = shift - _rounded_up(shift - low)
    return _band(low, high and shift + _rounded_up(high - shift), queries, keys), False


def _band(low: int, high: int, queries: int, keys: int) -> Band | None:
    """One that holds ``low <= key - query <= high``."""
    left, right = max(keys - queries - low, 0), max(high - keys + queries, 0)
    if low > 1 - queries:
        return Band(left, right, True)
    if high >= keys - 1:
        return None
    return Band(None, 0, high != 0) if high == 0 or right == 0 else Band(keys, right, True)


def _rounded_up(reach: int) -> int:
    unit = 1 << max(reach.bit_length() - 3, 0)
    return max(-(-reach // unit) * unit, 0)


def _first_diagonals(tiles: PooledTiles, queries: int, keys: int) -> tuple[int, int] | None:
    """Those that show in the first row and column, unless there is a gap between them."""
    slots = tiles.slots[(0,) * (tiles.slots.ndim - 2)]
    shifts = torch.arange(CELL, device=slots.device)

    def line(bits: Tensor, own: Tensor) -> Tensor:
        words = bits.reshape(-1, 2 * CELL).view(torch.int64)[own, :1]
        return (words >> shifts & 1).flatten()

    column, row = line(tiles.by_key, slots[:, 0])[1:queries], line(tiles.by_query, slots[0])[:keys]
    shown = torch.cat([column.flip(0), row]).nonzero()[:, 0] + (1 - queries)
    if not len(shown):
        return None
    low, high = shown[[0, -1]].tolist()
    return (low, high) if high - low + 1 == len(shown) else None


def _is_made_of(tiles: PooledTiles, low: int, high: int, queries: int, keys: int) -> bool:
    rule = rules.of_diagonals(low, high, queries, keys, tiles.cells.device)
    if not tiles.cells.eq(rule.cells).all():
        return False
    band = pool.build(rule, queries, keys)
    is_alike = torch.equal(pool.words_of(band), pool.words_of(tiles))
    return is_alike and bool(tiles.slots.eq(band.slots).all())


def _outer_diagonals(tiles: PooledTiles, keys: int) -> tuple[int, int]:
    """To within a cell, but exact for a causal mask."""
    live = (tiles.cells & SOME_VISIBLE).view(-1, *tiles.cells.shape[-2:]).amax(0)
    row = live.amax(1).nonzero()[:, 0]
    if not len(row):
        return 0, 0
    first, last = live.argmax(1)[row], live.shape[1] - 1 - live.flip(1).argmax(1)[row]
    low, high = torch.stack([(first - row).min(), (last - row).max()]).tolist()
    is_causal = high == 0 and not _shows_later_keys(tiles, keys)
    return (low - 1) * CELL + 1, 0 if is_causal else (high + 1) * CELL - 1


def _shows_later_keys(tiles: PooledTiles, keys: int) -> bool:
    """In the cells on the diagonal."""
    slots = tiles.slots.diagonal(0, -2, -1)
    within = torch.arange(CELL, device=slots.device)
    present = keys - CELL * torch.arange(slots.shape[-1], device=slots.device)
    columns = torch.where(present < CELL, (1 << present.clamp(max=CELL - 1)) - 1, -1)
    return bool((pool.words_of(tiles)[slots] & (-2 << within) & columns[:, None]).any())
