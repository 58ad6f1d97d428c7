"""The compiled variants: which one serves a call, and the source that instantiates it."""

import functools
from typing import NamedTuple

import torch

from fmha._spec.formats import dtype_name
from fmha.backends._native_functions import Function, with_function
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass._machine import ELEMENTS, Machine, Needs
from fmha.native._compile import Unit
from fmha.native._source import Entry, unit_of

UNIT_PREFIX = "cutlass-short"


class Tuning(NamedTuple):
    tile_keys: tuple[int, ...]  # A kernel for each: the keys that a warp takes at a time.
    resident_warps: int  # On a multiprocessor. It limits the registers.


class Kernel(NamedTuple):
    tile_keys: int
    strips_of_heads: bool = False  # A warp's rows are heads of one query, not queries of one head.


FOR_FEW_QUERIES = Kernel(16, strips_of_heads=True)
# By head size.
FORWARD = {
    32: Tuning((16, 32, 64), 20),
    64: Tuning((16, 32, 64), 16),
    96: Tuning((16, 32, 64), 12),
    128: Tuning((16, 32, 64), 12),
}
BACKWARD = {
    32: Tuning((16, 32), 20),
    64: Tuning((16, 32), 16),
    96: Tuning((16, 32), 8),
    128: Tuning((16, 32), 8),
}
_CROWDED = 16  # So many resident warps leave a backward no registers for a bias or a softcap.


class Variant(NamedTuple):
    """Everything that is fixed at compile time."""

    arch: str
    dtype: torch.dtype
    size: int  # Of both heads.
    dropout: bool
    scores: ScoreKind
    sparse: bool
    function: Function | None = None

    def tuning(self, is_backward: bool) -> Tuning:
        row = (BACKWARD if is_backward else FORWARD)[self.size]
        if is_backward and self.scores and row.resident_warps >= _CROWDED:
            return row._replace(resident_warps=row.resident_warps - 4)
        return row

    def kernels(self, is_backward: bool) -> tuple[Kernel, ...]:
        usual = tuple(map(Kernel, self.tuning(is_backward).tile_keys))
        return usual if is_backward or self.sparse or self.dropout else (*usual, FOR_FEW_QUERIES)

    def forward_unit(self) -> Unit:
        return _unit(self, is_backward=False)

    def backward_unit(self, deterministic: bool = False) -> Unit:
        """One kernel serves both modes."""
        return _unit(self, is_backward=True)


def variant_for(needs: Needs, machine: Machine) -> Variant | None:
    size = min((size for size in FORWARD if size >= max(needs.sizes)), default=None)
    if size is None or needs.dtype not in (torch.float16, torch.bfloat16):
        return None
    if needs.page_size or machine.forced_splits:
        return None
    # Plain scores are masked and compared before they are scaled.
    scores = needs.scores or (ScoreKind.PLAIN if needs.has_positive_scale else ScoreKind.ANY_TERMS)
    sparse = needs.sparse or bool(scores)
    return Variant(machine.arch, needs.dtype, size, needs.dropout, scores, sparse, needs.function)


@functools.cache
def _unit(variant: Variant, is_backward: bool) -> Unit:
    direction, entries = "backward" if is_backward else "forward", []
    for tile_keys, strips_of_heads in variant.kernels(is_backward):
        # Aligned pieces of a bias cover 32 keys.
        is_narrow = variant.scores is ScoreKind.STAGED_BIAS and tile_keys < 32
        constants = {
            "key_dim": variant.size,
            "value_dim": variant.size,
            "dropout": variant.dropout,
            "scores": ScoreKind.ANY_TERMS if is_narrow else variant.scores,
            "sparse": variant.sparse,
            "tile_keys": tile_keys,
            "strips_of_heads": strips_of_heads,
            "resident_warps": variant.tuning(is_backward).resident_warps,
        }
        header, function = f"short_keys/{direction}.cuh", f"short_keys::{direction}::run<{{}}>"
        entries.append(Entry(header, function, ELEMENTS[variant.dtype], constants))
    words = [UNIT_PREFIX, direction, dtype_name(variant.dtype), f"k{variant.size}"]
    words += [variant.scores.name.lower() if variant.scores else "sparse"] * variant.sparse
    name = "-".join(words + ["dropout"] * variant.dropout)
    return with_function(unit_of(name, variant.arch, entries), variant.function)
