"""Tile shapes for a score function, by the registers that it takes.

Each choice also says whether the kernel prepares the function under its product. With `is_crowded`,
a variant has a sparse mask, dropout or other terms.
"""

from fmha.backends._native_functions import Costs
from fmha.backends.cutlass._sm90 import tuning
from fmha.backends.cutlass._sm90.tuning import BackwardTuning, ForwardTuning

# The loop is unrolled over a tile. With more instructions for each score, a wide tile would
# outgrow the instruction cache, and take long to compile.
_LONG = 24
_LIGHT = 10  # With more, a backward would spill in its tall tile.
_SMALL_HEAD = 64
# What a consumer's registers leave for fragments: of two warpgroups, and of three.
_ROOM = {2: 204, 3: 132}
_CROWD = 16


def forward(costs: Costs, sizes: tuple[int, int], is_crowded: bool) -> tuple[ForwardTuning, bool]:
    usual = tuning.FORWARD_WITH_SPARE_REGISTERS[sizes][0]
    rows = [usual, usual._replace(tile_keys=64)]
    if costs.instructions > _LONG:
        del rows[0]
    elif max(sizes) <= _SMALL_HEAD and not is_crowded:
        rows.insert(
            0, ForwardTuning(3, 128, key_stages=4)
        )  # With fewer keys, two groups do better.
    for row in rows:
        held = 3 * row.tile_keys // 4 + sizes[1] // 2 + costs.words_by_key * _columns(row.tile_keys)
        if held + _CROWD * is_crowded <= _ROOM[row.warpgroups]:
            return row, True
    return rows[-1], False


def backward(costs: Costs, sizes: tuple[int, int], is_crowded: bool) -> tuple[BackwardTuning, bool]:
    row = tuning.BACKWARD_WITH_SOFTCAP[sizes]
    if not row.is_narrow:
        return row, False
    is_light = not (is_crowded or costs.keeps_products or costs.instructions > _LIGHT)
    if is_light and costs.words_by_query <= 1:
        row = tuning.BACKWARD_WITH_SPARE_REGISTERS[sizes]
    held = row.tile_queries + sum(sizes) // 2 + costs.words_by_query * _columns(row.tile_queries)
    return row, held + _CROWD * is_crowded <= _ROOM[2] + _CROWD


def _columns(tile: int) -> int:
    """A lane's columns, or its diagonals, which are two more."""
    return tile // 4 + 2
