"""Tile shapes by target. Lengths matter only in that very short sequences get small tiles.

A table is keyed by the most that a row serves of the two head sizes together, each rounded up to a
power of two. Hopper's rows come from a sweep on an H100, but for its widest with a bias or in
float32. The others were chosen from the compiler's reports, to fit in shared memory with few
spills, and have not been timed.
"""

import enum
import functools
from typing import NamedTuple

from fmha._spec.target import Target


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False  # Stream tiles through descriptors, where the layout allows it.
    registers: int | None = None  # A cap for each thread, to fit more programs on an SM.
    two_passes: bool = False  # dK and dV in separate launches, where registers cannot hold both.
    # A cap for kernels that carry a fallback, whose rare loops would otherwise cost a program.
    registers_with_fallback: int | None = None


class Tuning(NamedTuple):
    """The query tile of `backward_keys` divides that of `backward_queries`; see `Statistics`."""

    forward: Tiling
    backward_queries: Tiling
    backward_keys: Tiling


class Kind(enum.Enum):
    """What a call asks of registers and shared memory."""

    PLAIN = "16-bit, with at most a band"
    GENERAL = "16-bit, with anything but a bias tile"
    STAGED = "16-bit, with room for tiles of a float32 bias"
    FLOAT32 = "float32, with that room too"


Table = dict[int, Tuning]


def _same(tiling: Tiling) -> Tuning:
    return Tuning(tiling, tiling, tiling)


def _family(half: Table, staged: Table, float32: Table) -> dict[Kind, Table]:
    return {Kind.PLAIN: half, Kind.GENERAL: half, Kind.STAGED: staged, Kind.FLOAT32: float32}


# For mma.sync, within the 99 KiB of consumer cards.
_NVIDIA = _family(
    half={
        128: Tuning(Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(32, 64, 4, 3)),
        256: Tuning(Tiling(128, 32, 4, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 2)),
        512: Tuning(Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(32, 32, 8, 2)),
    },
    staged={
        256: Tuning(Tiling(64, 32, 4, 2), Tiling(64, 32, 4, 2), Tiling(32, 64, 4, 2)),
        512: Tuning(Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 2), Tiling(32, 32, 8, 2)),
    },
    float32={
        128: Tuning(Tiling(64, 32, 4, 2), Tiling(64, 16, 4, 2), Tiling(16, 64, 4, 2)),
        256: _same(Tiling(16, 16, 4, 1)),
        512: _same(Tiling(16, 16, 8, 1)),
    },
)

_tma = functools.partial(Tiling, tma=True)
_THREE_TO_AN_SM = _tma(64, 64, 4, 3, registers_with_fallback=168)
_HOPPER_WIDE = {
    384: Tuning(_tma(128, 64, 8, 3), _tma(128, 64, 8, 2), _tma(32, 128, 8, 3)),
    512: Tuning(_tma(128, 64, 8, 2), _tma(128, 32, 8, 3), _tma(32, 128, 8, 3, two_passes=True)),
}
_HOPPER = {
    # Several small programs on an SM beat one large one: each runs its softmax under another's
    # matrix products. The caps and stage counts are what lets one more fit.
    Kind.PLAIN: {
        128: Tuning(
            Tiling(64, 64, 4, 3, registers=128),
            _tma(64, 64, 4, 2, registers=128),
            _tma(64, 64, 4, 3, registers=168),
        ),
        256: Tuning(_tma(64, 64, 4, 3), _tma(128, 64, 8, 3), _tma(64, 64, 4, 2)),
        **_HOPPER_WIDE,
    },
    Kind.GENERAL: {
        128: Tuning(_THREE_TO_AN_SM, _THREE_TO_AN_SM, _tma(64, 64, 4, 3)),
        256: Tuning(_tma(128, 64, 8, 3), _tma(128, 64, 8, 3), _tma(64, 128, 8, 3)),
        **_HOPPER_WIDE,
    },
    Kind.STAGED: {
        128: Tuning(_tma(64, 64, 4, 3), _tma(64, 64, 4, 3), _tma(64, 64, 4, 2)),
        256: Tuning(_tma(128, 64, 8, 3), _tma(64, 32, 4, 3), _tma(32, 64, 4, 2)),
        512: Tuning(_tma(128, 32, 8, 3), _tma(128, 32, 8, 2), _tma(32, 128, 8, 2, two_passes=True)),
    },
    Kind.FLOAT32: {
        **_NVIDIA[Kind.FLOAT32],
        128: Tuning(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(32, 64, 4, 2)),
        256: Tuning(Tiling(128, 32, 8, 1), Tiling(64, 32, 4, 1), Tiling(16, 16, 4, 1)),
    },
}

# AMD's data-centre cards: waves of 64 lanes with 512 registers each, and at least 64 KiB.
_CDNA_HALF = {
    256: Tuning(Tiling(128, 32, 4, 2), Tiling(64, 32, 4, 1), Tiling(32, 64, 4, 1)),
    512: Tuning(Tiling(64, 32, 4, 1), Tiling(64, 32, 4, 1), Tiling(32, 64, 4, 1)),
}
_CDNA = _family(
    half=_CDNA_HALF,
    staged=_CDNA_HALF,
    float32={256: _same(Tiling(32, 32, 4, 1)), 512: _same(Tiling(16, 16, 4, 1))},
)

# Its consumer cards have waves of 32 lanes with 256 registers. Even on the smallest tiles, the
# backward spills some above a head size of 64. RDNA 2 has no matrix instructions.
_SMALLEST = {512: _same(Tiling(16, 16, 8, 1))}
_RDNA2 = _family(_SMALLEST, _SMALLEST, _SMALLEST)
_RDNA3_HALF = {
    128: Tuning(Tiling(64, 32, 4, 1), Tiling(64, 16, 4, 1), Tiling(16, 64, 4, 1)),
    256: Tuning(Tiling(64, 16, 4, 1), Tiling(64, 16, 4, 1), Tiling(16, 16, 8, 1)),
    **_SMALLEST,
}
_RDNA3 = _family(_RDNA3_HALF, _RDNA3_HALF, _SMALLEST)

# By the longest sequence, which then is one tile.
SHORT = {16: _same(Tiling(16, 16, 1, 1)), 32: _same(Tiling(32, 32, 2, 1))}

# Unequal shapes and descriptors, so that tests without a GPU take the paths that Hopper does.
_INTERPRETER = {
    256: Tuning(_tma(128, 64, 4, 1), _tma(128, 64, 4, 1), _tma(64, 128, 4, 1)),
    512: _same(Tiling(64, 64, 4, 1, two_passes=True)),
}


def table_for(target: Target, kind: Kind) -> Table:
    if not target.is_gpu:
        return _INTERPRETER
    if target.vendor == "nvidia":
        return (_HOPPER if target.arch == "sm90" else _NVIDIA)[kind]
    if target.arch.startswith("gfx9"):
        return _CDNA[kind]
    return (_RDNA2 if target.arch.startswith("gfx10") else _RDNA3)[kind]


def tuning_for(target: Target, kind: Kind, widths: int, longest: int) -> Tuning:
    """`longest` is the most queries or keys of a sequence."""
    has_short_tiles = target.vendor != "amd" and kind is not Kind.FLOAT32 and widths <= 256
    if has_short_tiles and longest <= max(SHORT):
        return SHORT[min(most for most in SHORT if most >= longest)]
    table = table_for(target, kind)
    return table[min(most for most in table if most >= widths)]


def tangent_tiling(target: Target, is_float32: bool, widths: int) -> Tiling:
    """Like the dQ kernel, that of forward mode holds two tiles of rows and two of scores."""
    if target.arch == "sm90" and not is_float32:
        return _tma(64, 64, 4, 2) if widths <= 128 else _tma(128, 64, 8, 2)
    kind = Kind.FLOAT32 if is_float32 else Kind.STAGED
    table = _NVIDIA[kind] if target.vendor == "nvidia" else table_for(target, kind)
    return table[min(most for most in table if most >= widths)].backward_queries
