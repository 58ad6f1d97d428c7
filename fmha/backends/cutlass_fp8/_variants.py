"""The compiled variants and their tile shapes. Shared memory is checked when a row compiles."""

import functools
from typing import NamedTuple

import torch

from fmha._spec.formats import dtype_name
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass._machine import WGMMA_ELEMENTS
from fmha.backends.cutlass._sm90.tuning import WARPGROUP_ROWS
from fmha.native._compile import Unit
from fmha.native._source import Entry, unit_of

UNIT_PREFIX = "cutlass-fp8"


class Tuning(NamedTuple):
    warpgroups: int  # Each owns 64 queries.
    tile_keys: int
    query_stages: int = 2
    key_stages: int = 4  # Of keys, and as many of values.
    stages_output: bool = False  # Through shared memory and TMA, where there is room.
    cost: float = 1.0  # Time for a score, relative to the head size's other rows.

    @property
    def tile_queries(self) -> int:
        return self.warpgroups * WARPGROUP_ROWS

    @property
    def constants(self) -> dict[str, int]:
        """Those that follow from the others."""
        return {
            "part_columns": 64,  # Of the output, in one product.
            "running_parts": 2 if self.warpgroups == 2 else 1,  # As registers allow.
            # Of the weights, whose codes then have more error. A small tile's are more accurate to
            # begin with. These shares leave both with about the error of a running maximum.
            "logarithmic_quarters": 3 if self.tile_keys <= SMALL_TILE_KEYS else 2,
        }


SMALL_TILE_KEYS = 128

# By (key size, value size). A call runs the row that wastes least on its lengths. Each size has one
# with small tiles, which most scales by block need.
TUNINGS: dict[tuple[int, int], tuple[Tuning, ...]] = {
    (64, 64): (Tuning(3, 192, stages_output=True), Tuning(3, 128, stages_output=True, cost=1.04)),
    (128, 128): (Tuning(2, 256, key_stages=3), Tuning(3, 128, stages_output=True, cost=1.03)),
    (192, 128): (Tuning(2, 256, key_stages=2), Tuning(3, 128, query_stages=1, cost=1.01)),
    (256, 256): (Tuning(2, 128, query_stages=1, key_stages=3),),
}

# Softcap and sparse masks. Tiles are whole cells of a sparse mask.
TUNINGS_WITH_SPARE_REGISTERS = TUNINGS | {
    (64, 64): (Tuning(3, 128, stages_output=True),),
    (128, 128): (Tuning(2, 128, stages_output=True),),
    (192, 128): (Tuning(2, 128),),
}

# Scales by key lengthen the softmax, which a third warpgroup hides best. They take shared memory.
TUNINGS_BY_KEY = {
    (64, 64): (Tuning(3, 128, stages_output=True),),
    (128, 128): (Tuning(3, 128),),
    (192, 128): (Tuning(3, 128, query_stages=1),),
    (256, 256): (Tuning(2, 128, key_stages=2),),
}


def head_sizes(key_dim: int, value_dim: int) -> tuple[int, int]:
    """The smallest that hold these; the rest is padded with zeros."""
    return min(sizes for sizes in TUNINGS if sizes[0] >= key_dim and sizes[1] >= value_dim)


class Variant(NamedTuple):
    """Everything that is fixed at compile time. Lengths and bands are not."""

    out_dtype: torch.dtype  # Unless the output is float32, which every variant can write.
    key_dim: int
    value_dim: int
    scores: ScoreKind = ScoreKind.PLAIN  # Or capped.
    sparse: bool = False  # Can skip tiles under a dense mask or key ranges.
    cache: bool = False  # Follows an agenda.
    scales_by_key: bool = False  # Otherwise the keys of a tile share their scales.
    writes_lse: bool = False  # That takes every weight's exponential, and their exact sum.

    @property
    def tunings(self) -> tuple[Tuning, ...]:
        sizes, needs_spare = (self.key_dim, self.value_dim), self.scores or self.sparse
        if not self.scales_by_key:
            return (TUNINGS_WITH_SPARE_REGISTERS if needs_spare else TUNINGS)[sizes]
        warpgroups = TUNINGS_WITH_SPARE_REGISTERS[sizes][0].warpgroups
        rows = TUNINGS_BY_KEY[sizes]
        return tuple(x._replace(warpgroups=warpgroups) for x in rows) if needs_spare else rows

    def unit(self) -> Unit:
        return _unit(self)


@functools.cache
def _unit(variant: Variant) -> Unit:
    element, entries = WGMMA_ELEMENTS[variant.out_dtype], []
    for row in variant.tunings:
        fields = {**variant._asdict(), **row._asdict(), **row.constants}
        constants = {name: value for name, value in fields.items() if isinstance(value, int)}
        source = "sm90/fp8/kernel.cuh", "sm90::fp8::run<{}>", element, constants, "fmha_fp8"
        entries.append(Entry(*source))
    name = f"{UNIT_PREFIX}-{dtype_name(variant.out_dtype)}-k{variant.key_dim}-v{variant.value_dim}"
    name += "-capped" * bool(variant.scores) + "-sparse" * variant.sparse
    name += "-cache" * variant.cache + "-scales-by-key" * variant.scales_by_key
    name += "-lse" * variant.writes_lse
    return unit_of(name, "90a", entries)
