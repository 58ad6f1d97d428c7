"""Tile shapes by shared memory, element size and head size.

Each row's shared memory is checked when it compiles. The largest table's main rows were chosen by
timing them on an H100. The others follow those, and how any ranks on another card is inferred.
"""

from typing import NamedTuple

from fmha.backends.cutlass._machine import LARGE, MEDIUM, SMALL


class ForwardTuning(NamedTuple):
    tile_queries: int
    tile_keys: int
    warps: int
    stages: int = 1
    resident_blocks: int = 1  # On one multiprocessor; it limits the registers.
    holds_queries: bool = False  # In registers.


class BackwardTuning(NamedTuple):
    tile_queries: int
    tile_keys: int
    # How many ways the warps divide the rows of S and dP, of dK and dV, and of dQ.
    score_row_warps: int
    key_row_warps: int
    query_row_warps: int
    stages: int = 2
    warps: int = 8
    resident_blocks: int = 1


class WideTuning(NamedTuple):
    """See stream.cuh. Most rows serve both the forward and the backward."""

    slice: int  # Columns of a result that one block holds.
    chunk: int
    stages: int
    pair_stages: int  # In the passes that take two products.
    resident: bool = False
    owned: int = 64
    walked: int = 128
    warps: int = 8


MAX_HEAD = 4096

# By the bytes of an element, the key size and the value size.
Row = tuple[int, int, int]

_SMALL_WIDE = {
    (2, 384, 384): WideTuning(384, 64, 3, 3),
    (2, 512, 512): WideTuning(512, 64, 3, 3),
    (2, 768, 768): WideTuning(384, 64, 3, 3),
    (2, MAX_HEAD, MAX_HEAD): WideTuning(512, 64, 3, 3),
    (4, 256, 256): WideTuning(256, 32, 2, 2),
    (4, MAX_HEAD, MAX_HEAD): WideTuning(512, 32, 2, 2),
}
_MEDIUM_WIDE = {
    **_SMALL_WIDE,
    (2, 384, 384): WideTuning(384, 128, 3, 3),
    (2, 512, 512): WideTuning(512, 128, 3, 3),
    (2, 768, 768): WideTuning(384, 128, 3, 3),
    (2, MAX_HEAD, MAX_HEAD): WideTuning(512, 128, 3, 3),
}
_LARGE_WIDE = {**_MEDIUM_WIDE, (2, 512, 512): WideTuning(512, 128, 4, 2, resident=True)}

_SMALL_FORWARD: dict[Row, ForwardTuning | WideTuning] = {
    (2, 32, 32): ForwardTuning(128, 64, 4, 2, 3, holds_queries=True),
    (2, 64, 64): ForwardTuning(128, 64, 4, 2, 2, holds_queries=True),
    (2, 96, 96): ForwardTuning(128, 64, 4, 1, 2),
    (2, 128, 128): ForwardTuning(128, 32, 4, 1, 2),
    (2, 192, 128): ForwardTuning(128, 64, 8),
    (2, 192, 192): ForwardTuning(128, 64, 8),
    (2, 256, 256): ForwardTuning(128, 32, 8),
    (4, 32, 32): ForwardTuning(128, 32, 4, 2, 2),
    (4, 64, 64): ForwardTuning(128, 32, 4, 1, 2),
    (4, 128, 128): ForwardTuning(128, 32, 8),
    # With 32 rows, a VAE's 4096 tokens fill the card without splits.
    (4, MAX_HEAD, MAX_HEAD): WideTuning(512, 32, 2, 2, owned=32),
}
_MEDIUM_FORWARD = {
    **_SMALL_FORWARD,
    (2, 96, 96): ForwardTuning(128, 64, 4, 2, 2),
    (2, 128, 128): ForwardTuning(128, 64, 4, 1, 2),
    (2, 192, 128): ForwardTuning(128, 32, 4, 1, 2),
    (2, 192, 192): ForwardTuning(64, 64, 4, 1, 2),
    (2, 256, 256): ForwardTuning(128, 64, 8),
    (4, MAX_HEAD, MAX_HEAD): WideTuning(512, 64, 3, 3, owned=32),
}
_LARGE_FORWARD = {
    **_MEDIUM_FORWARD,
    (2, 128, 128): ForwardTuning(128, 64, 4, 2, 2),
    (2, 192, 128): ForwardTuning(128, 64, 4, 1, 2),
    (2, 256, 256): ForwardTuning(64, 64, 4, 1, 2),
}
FORWARD = {
    SMALL: {**_SMALL_WIDE, **_SMALL_FORWARD},
    MEDIUM: {**_MEDIUM_WIDE, **_MEDIUM_FORWARD},
    LARGE: {**_LARGE_WIDE, **_LARGE_FORWARD},
}

_SMALL_BACKWARD: dict[Row, BackwardTuning | WideTuning] = {
    (2, 32, 32): BackwardTuning(32, 128, 1, 4, 2, warps=4, resident_blocks=2),
    (2, 64, 64): BackwardTuning(64, 128, 2, 4, 2),
    (2, 96, 96): BackwardTuning(64, 64, 4, 4, 4),
    (2, 128, 128): BackwardTuning(32, 128, 1, 4, 1, stages=1),
    (2, 192, 128): BackwardTuning(32, 64, 2, 2, 2),
    (2, 192, 192): BackwardTuning(32, 64, 2, 2, 2, stages=1),
    (2, 256, 256): WideTuning(256, 64, 3, 3),
    (4, 32, 32): BackwardTuning(64, 64, 2, 4, 4),
    (4, 64, 64): BackwardTuning(64, 64, 2, 2, 2, stages=1),
    (4, 128, 128): WideTuning(128, 32, 2, 2),
}
_MEDIUM_BACKWARD = {
    **_SMALL_BACKWARD,
    (2, 64, 64): BackwardTuning(32, 128, 1, 4, 1, warps=4, resident_blocks=2),
    (2, 96, 96): BackwardTuning(64, 128, 2, 4, 4),
    (2, 128, 128): BackwardTuning(64, 128, 2, 4, 2),
    (2, 192, 128): BackwardTuning(64, 64, 2, 2, 2),
    (2, 192, 192): BackwardTuning(64, 64, 2, 2, 2),
    (2, 256, 256): BackwardTuning(64, 64, 2, 2, 2, stages=1),
    (4, 64, 64): BackwardTuning(64, 128, 2, 4, 2, stages=1),
    (4, 128, 128): BackwardTuning(64, 64, 2, 2, 2, stages=1),
}
_LARGE_BACKWARD = {
    **_MEDIUM_BACKWARD,
    (2, 256, 256): BackwardTuning(64, 64, 2, 2, 2),
    (4, 64, 64): BackwardTuning(64, 128, 2, 4, 2),
}
BACKWARD = {
    SMALL: {**_SMALL_BACKWARD, **_SMALL_WIDE},
    MEDIUM: {**_MEDIUM_BACKWARD, **_MEDIUM_WIDE},
    LARGE: {**_LARGE_BACKWARD, **_LARGE_WIDE},
}


def query_gradient_pass(element_bytes: int, key_dim: int) -> WideTuning:
    """Gives dQ in a fixed order, beside a `BackwardTuning` that then gives only dK and dV."""
    chunk = 32 if element_bytes == 4 or key_dim % 64 else 64
    stages = 2 if element_bytes == 4 else 3
    return WideTuning(key_dim, chunk, stages, stages, owned=128, walked=64)
