"""The compiled variants: which one serves a call, and the source that instantiates it."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch

from fmha._spec.formats import dtype_name
from fmha.backends._native_functions import Costs, Function, costs_of, with_function
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass._machine import WGMMA_ELEMENTS, Machine, Needs
from fmha.backends.cutlass._sm90 import functions, tuning
from fmha.backends.cutlass._sm90.tuning import BackwardTuning, ForwardTuning
from fmha.native._compile import Unit
from fmha.native._source import Entry, unit_of

UNIT_PREFIX = "cutlass-sm90"
MAX_HEAD = 256
_PAIR_HEAD = 64  # Up to this size, the work on the scores takes longer than the products.
_T = TypeVar("_T")


class Variant(NamedTuple):
    """Everything that is fixed at compile time. Lengths and bands are not."""

    dtype: torch.dtype
    key_dim: int
    value_dim: int
    dropout: bool
    scores: ScoreKind
    sparse: bool  # Can skip tiles under a dense mask or key ranges.
    cache: bool = False  # The forward follows an agenda.
    function: Function | None = None
    key_mask: bool = False  # In place of `sparse`: it masks every tile by one row of bits.

    @staticmethod
    @functools.cache
    def serving(
        dtype: torch.dtype,
        key_dim: int,
        value_dim: int,
        dropout: bool,
        scores: ScoreKind = ScoreKind.PLAIN,
        sparse: bool = False,
    ) -> "Variant":
        """The one with the smallest head sizes that hold these; the rest is padded with zeros."""
        sizes = (
            tuning.BACKWARD_WITH_SPARE_REGISTERS if dropout or scores or sparse else tuning.BACKWARD
        )
        if scores >= ScoreKind.CAPPED:
            sizes = tuning.BACKWARD_WITH_SOFTCAP
        dims = min(dims for dims in sizes if dims[0] >= key_dim and dims[1] >= value_dim)
        if scores is ScoreKind.STAGED_BIAS and dims not in tuning.FORWARD_WITH_STAGED_BIAS:
            scores = ScoreKind.ANY_TERMS
        # Next to other terms, being ready for a sparse mask costs little, and halves the variants.
        return Variant(dtype, *dims, dropout, scores, sparse or scores.has_terms)

    @property
    def forward_tunings(self) -> Sequence[ForwardTuning]:
        if self.function is not None:
            return (self._for_function(functions.forward),)
        table = tuning.FORWARD_OVER_A_CACHE if self.cache else tuning.FORWARD
        if self.scores is ScoreKind.STAGED_BIAS:
            table = tuning.FORWARD_WITH_STAGED_BIAS
            if self.dropout:  # A second row would spill.
                return table[self.key_dim, self.value_dim][:1]
        elif self.sparse or self.dropout:
            table = tuning.FORWARD_WITH_SPARE_REGISTERS
        return table[self.key_dim, self.value_dim]

    @property
    def backward_tuning(self) -> BackwardTuning:
        if self.function is not None:
            return self._for_function(functions.backward)
        table = tuning.BACKWARD
        if self.scores is ScoreKind.STAGED_BIAS:
            table = tuning.BACKWARD_WITH_STAGED_BIAS
        elif self.scores is ScoreKind.CAPPED:
            table = tuning.BACKWARD_WITH_SOFTCAP
        elif self.dropout:
            table = tuning.BACKWARD_WITH_DROPOUT
        elif self.sparse:
            table = tuning.BACKWARD_WITH_SPARE_REGISTERS
        return table[self.key_dim, self.value_dim]

    def forward_unit(self) -> Unit:
        own = self._replace(sparse=self.sparse and not self.cache)
        return _unit(own, "forward", tuple(self.forward_tunings))

    def backward_unit(self, deterministic: bool = False) -> Unit:
        """One kernel serves both modes."""
        return _unit(self._replace(cache=False), "backward", (self.backward_tuning,))

    def _for_function(self, choose: Callable[[Costs, tuple[int, int], bool], _T]) -> _T:
        assert self.function is not None
        sizes, is_crowded = (self.key_dim, self.value_dim), self.sparse or self.dropout
        return choose(costs_of(self.function.program), sizes, is_crowded)


def variant_for(needs: Needs, machine: Machine) -> Variant | None:
    fits = machine.has_wgmma and needs.dtype in WGMMA_ELEMENTS and max(needs.sizes) <= MAX_HEAD
    # Dropout counts positions from a sequence's first key, which tma.cuh may take off.
    if not fits or (needs.dropout and needs.hides_leading_keys):
        return None
    variant = Variant.serving(needs.dtype, *needs.sizes, needs.dropout, needs.scores, needs.sparse)
    # A copy must start at a multiple of 128 bytes, which a single narrow row does not.
    has_narrow_rows = any((size + 31) // 32 % 2 for size in (variant.key_dim, variant.value_dim))
    if not needs.has_countable_places or (needs.page_size % 2 and has_narrow_rows):
        return None
    is_pair_bias = variant.scores is ScoreKind.STAGED_BIAS and variant.key_dim <= _PAIR_HEAD
    if is_pair_bias and needs.has_short_key_mask and not needs.dropout:
        variant = variant._replace(sparse=False, key_mask=True)
    return variant._replace(cache=needs.cache, function=needs.function)


@functools.cache
def _unit(
    variant: Variant,
    direction: str,
    tunings: Sequence[ForwardTuning | BackwardTuning],
) -> Unit:
    header, function = f"sm90/{direction}/kernel.cuh", f"sm90::{direction}::run<{{}}>"
    entries = []
    for row in tunings:
        fields = {**variant._asdict(), **row._asdict()}
        constants = {name: value for name, value in fields.items() if isinstance(value, int)}
        if direction == "backward":
            del constants["cache"]
        entries.append(Entry(header, function, WGMMA_ELEMENTS[variant.dtype], constants))
    dtype = dtype_name(variant.dtype)
    name = f"{UNIT_PREFIX}-{direction}-{dtype}-k{variant.key_dim}-v{variant.value_dim}"
    name += f"-{variant.scores.name.lower()}" * bool(variant.scores)
    name += "-sparse" * variant.sparse + "-dropout" * variant.dropout + "-cache" * variant.cache
    name += "-key-mask" * variant.key_mask
    unit = with_function(unit_of(name, "90a", entries), variant.function)
    # This loop would spill the addresses of a bias; see csrc/cuda/common/base.cuh.
    is_tall = direction == "backward" and tunings[0].tile_queries > tuning.WARPGROUP_ROWS
    if is_tall and variant.scores.has_terms:
        return unit._replace(source="#define FMHA_FORGETS_LANE_INDEX\n" + unit.source)
    return unit
