"""Tile shapes for each head size. Shared memory is checked when a row compiles, spills in CI."""

from typing import NamedTuple, TypeVar

from fmha._spec.mask import MaskSpec

WARP_ROWS = 16
WARPGROUP_ROWS = 64
_T = TypeVar("_T")


class ForwardTuning(NamedTuple):
    warpgroups: int  # Each owns 64 queries.
    tile_keys: int
    query_stages: int = 2
    key_stages: int = 2  # Of keys, and as many of values.
    stages_output: bool = True  # Through shared memory and TMA, where there is room.
    bias_stages: int = 2
    cost: float = 1.0  # Time for a score, relative to the head size's other rows.

    @property
    def tile_queries(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS


class BackwardTuning(NamedTuple):
    tile_queries: int
    tile_keys: int  # 128 selects the narrow main loop, fewer the wide one.
    key_stages: int = 1
    query_stages: int = 2
    grad_stages: int = 2
    bias_stages: int = 2
    dq_stages: int = 1  # A second lets the warpgroups go on while dQ waits for its turn.
    # The narrow loop keeps these in registers, which spares shared memory's bandwidth.
    held_key_columns: int = 0
    held_value_columns: int = 0

    @property
    def is_narrow(self) -> bool:
        return self.tile_keys == 2 * WARPGROUP_ROWS


def _small_heads(tuning: _T) -> dict[tuple[int, int], _T]:
    return {(size, size): tuning for size in (32, 48, 64)}


# By (key size, value size). A call runs the row that wastes least on its lengths.
FORWARD: dict[tuple[int, int], tuple[ForwardTuning, ...]] = {
    **_small_heads(
        (
            ForwardTuning(3, 128, key_stages=4),
            ForwardTuning(3, 96, key_stages=4, cost=1.04),
            ForwardTuning(4, 64, key_stages=4, cost=1.06),
            ForwardTuning(2, 128, key_stages=4, cost=1.17),  # For calls with few tiles.
        )
    ),
    (80, 80): (ForwardTuning(3, 96),),
    (96, 96): (ForwardTuning(3, 96),),
    (128, 128): (ForwardTuning(2, 128), ForwardTuning(3, 80, cost=0.97)),
    (192, 128): (ForwardTuning(2, 128, query_stages=1, stages_output=False),),
    (192, 192): (ForwardTuning(2, 96, query_stages=1, stages_output=False),),
    (256, 256): (ForwardTuning(2, 80, query_stages=1, stages_output=False),),
}

# Over a cache, a third stage covers the time that pages take. It has the room of the second
# queries, which only short works miss.
FORWARD_OVER_A_CACHE = FORWARD | {
    (128, 128): (
        ForwardTuning(2, 128, query_stages=1, key_stages=3, stages_output=False),
        ForwardTuning(3, 80, query_stages=1, key_stages=3, cost=0.97),
        ForwardTuning(2, 128, cost=1.02),
    )
}

# Dropout, sparse masks and score modifiers. Tiles are whole cells of a sparse mask.
FORWARD_WITH_SPARE_REGISTERS: dict[tuple[int, int], tuple[ForwardTuning, ...]] = {
    **_small_heads((ForwardTuning(2, 128, key_stages=4),)),
    (96, 96): (ForwardTuning(2, 128),),
    (128, 128): (ForwardTuning(2, 128),),
    (192, 128): (ForwardTuning(2, 64),),
    (192, 192): (ForwardTuning(2, 64, stages_output=False),),
    (256, 256): (ForwardTuning(2, 64, query_stages=1, stages_output=False),),
}

# The L2 cache is the limit, so tiles are tall. Wider heads leave shared memory no room for a bias.
FORWARD_WITH_STAGED_BIAS: dict[tuple[int, int], tuple[ForwardTuning, ...]] = {
    **_small_heads(
        (
            ForwardTuning(4, 64, query_stages=1, key_stages=3),
            ForwardTuning(3, 128, query_stages=1, cost=1.04),
        )
    ),
    (32, 32): (ForwardTuning(3, 128, query_stages=3, key_stages=3),),
    (96, 96): (ForwardTuning(2, 128, query_stages=1),),
    (128, 128): (ForwardTuning(2, 128, query_stages=1, stages_output=False),),
}

BACKWARD = {
    (32, 32): BackwardTuning(128, 128, key_stages=2, dq_stages=3),
    (48, 48): BackwardTuning(128, 128, key_stages=2, held_value_columns=48),
    (64, 64): BackwardTuning(128, 128, key_stages=2),
    (80, 80): BackwardTuning(64, 128, dq_stages=2, held_key_columns=80, held_value_columns=80),
    (96, 96): BackwardTuning(64, 128, dq_stages=2, held_value_columns=96),
    (128, 128): BackwardTuning(64, 128, dq_stages=2, held_value_columns=64),
    (192, 128): BackwardTuning(64, 96),
    (192, 192): BackwardTuning(64, 96),
    (256, 256): BackwardTuning(64, 80, grad_stages=1),
}

# Dropout, sparse masks and score modifiers.
BACKWARD_WITH_SPARE_REGISTERS = {
    sizes: row._replace(held_key_columns=0, held_value_columns=0)
    for sizes, row in BACKWARD.items()
    if sizes in FORWARD_WITH_SPARE_REGISTERS
}

BACKWARD_WITH_DROPOUT = {
    **BACKWARD_WITH_SPARE_REGISTERS,
    # A warpgroup's half of the keys must be whole 16-column patches.
    (256, 256): BackwardTuning(64, 64),
}

# With 64 queries the warpgroups split dQ by columns, which must be whole panels: 48 runs as 64.
BACKWARD_WITH_SOFTCAP = {
    sizes: BackwardTuning(64, 128, key_stages=2, dq_stages=2) if row.tile_queries > 64 else row
    for sizes, row in BACKWARD_WITH_DROPOUT.items()
    if sizes != (48, 48)
}

BACKWARD_WITH_STAGED_BIAS = {
    **_small_heads(BackwardTuning(128, 128, bias_stages=1)),
    (32, 32): BackwardTuning(128, 128, key_stages=2, bias_stages=1, dq_stages=3),
    (96, 96): BackwardTuning(64, 128, dq_stages=2),
    (128, 128): BackwardTuning(64, 128),
}

# In deterministic mode, the steps by which a key tile starts after the one that it waits for.
SPACING_STEPS = 3


def drain_rounds(mask: MaskSpec) -> int:
    """How many last tiles for each multiprocessor are dealt longest first; see scheduler.cuh."""
    if mask.ranges is not None:
        return 12  # Their longest tiles may come anywhere in the order.
    return 0 if mask.band is None else 2  # Without a band, a tile's place says nothing of its cost.
