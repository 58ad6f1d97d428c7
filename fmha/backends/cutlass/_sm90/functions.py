"""Tile shapes for a score function, by the registers that it takes.

With `is_crowded`, a variant has a sparse mask, dropout or other terms.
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
_ROOM = {2: 204, 3: 140}
_CROWD = 16


def forward(costs: Costs, sizes: tuple[int, int], is_crowded: bool) -> ForwardTuning:
    usual = tuning.FORWARD_WITH_SPARE_REGISTERS[sizes][0]
    rows = [] if costs.instructions > _LONG else [usual]
    if rows and max(sizes) <= _SMALL_HEAD and not is_crowded:
        rows.insert(0, ForwardTuning(3, 128, key_stages=4))
    for row in rows:
        held = 3 * row.tile_keys // 4 + sizes[1] // 2 + costs.words_by_key * _dealt(row.tile_keys)
        if held + _CROWD * is_crowded <= _ROOM[row.warpgroups]:
            return row
    return usual._replace(tile_keys=64)


def backward(costs: Costs, sizes: tuple[int, int], is_crowded: bool) -> BackwardTuning:
    row = tuning.BACKWARD_WITH_SOFTCAP[sizes]
    is_light = not (is_crowded or costs.keeps_products or costs.instructions > _LIGHT)
    if row.is_narrow and is_light and costs.words_by_query <= 1:
        return tuning.BACKWARD_WITH_SPARE_REGISTERS[sizes]
    return row


def _dealt(tile: int) -> int:
    """How many of a tile's diagonals a lane evaluates for its warp. Columns are fewer."""
    return tile // 24 + 1
