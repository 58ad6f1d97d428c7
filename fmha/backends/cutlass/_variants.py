"""The compiled variants: which one serves a call, and the source that instantiates it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmha.backends._native_training._extras import ScoreKind
from fmha.backends._native_training._params import Signature
from fmha.backends.cutlass import _tuning
from fmha.backends.cutlass._tuning import BackwardTuning, ForwardTuning
from fmha.native._compile import Unit
from fmha.native._source import Entry, symbol, unit_of

UNIT_PREFIX = "cutlass-sm90"
ELEMENTS = {torch.float16: "cutlass::half_t", torch.bfloat16: "cutlass::bfloat16_t"}


class Variant(NamedTuple):
    """Everything that is fixed at compile time. Lengths, layouts and bands are not."""

    dtype: torch.dtype
    key_dim: int
    value_dim: int
    dropout: bool
    scores: ScoreKind
    sparse: bool  # Can skip tiles under a dense mask or key ranges.

    @staticmethod
    @functools.cache
    def serving(
        dtype: torch.dtype,
        key_dim: int,
        value_dim: int,
        dropout: bool,
        scores: ScoreKind = ScoreKind.PLAIN,
        sparse: bool = False,
    ) -> Variant:
        """The one with the smallest head sizes that hold these; the rest is padded with zeros."""
        sizes = _tuning.BACKWARD_WITH_SOFTCAP if scores is ScoreKind.CAPPED else _tuning.BACKWARD
        dims = min(dims for dims in sizes if dims[0] >= key_dim and dims[1] >= value_dim)
        if scores is ScoreKind.STAGED_BIAS and dims not in _tuning.FORWARD_WITH_STAGED_BIAS:
            scores = ScoreKind.ANY_TERMS
        # Next to other terms, being ready for a sparse mask costs little, and halves the variants.
        return Variant(dtype, *dims, dropout, scores, sparse or scores >= ScoreKind.ANY_TERMS)

    @staticmethod
    def of(call: Signature) -> Variant:
        sizes = (call.key_dim, call.value_dim)
        return Variant.serving(call.dtype, *sizes, call.p > 0, call.scores, call.sparse)

    @property
    def forward_tunings(self) -> Sequence[ForwardTuning]:
        table = _tuning.FORWARD
        if self.scores is ScoreKind.STAGED_BIAS:
            table = _tuning.FORWARD_WITH_STAGED_BIAS
        elif self.sparse or self.dropout:
            table = _tuning.FORWARD_WITH_SPARE_REGISTERS
        return table[self.key_dim, self.value_dim]

    @property
    def backward_tuning(self) -> BackwardTuning:
        table = _tuning.BACKWARD
        if self.scores is ScoreKind.STAGED_BIAS:
            table = _tuning.BACKWARD_WITH_STAGED_BIAS
        elif self.scores is ScoreKind.CAPPED:
            table = _tuning.BACKWARD_WITH_SOFTCAP
        elif self.dropout:
            table = _tuning.BACKWARD_WITH_DROPOUT
        return table[self.key_dim, self.value_dim]

    @property
    def forward_unit(self) -> Unit:
        return _unit(self, "forward", tuple(self.forward_tunings))

    @property
    def backward_unit(self) -> Unit:
        return _unit(self, "backward", (self.backward_tuning,))


@functools.cache
def _unit(
    variant: Variant, direction: str, tunings: Sequence[ForwardTuning | BackwardTuning]
) -> Unit:
    header, function = f"sm90/{direction}/kernel.cuh", f"sm90::{direction}::run<{{}}>"
    entries = []
    for tuning in tunings:
        fields = {**variant._asdict(), **tuning._asdict()}
        constants = {name: value for name, value in fields.items() if isinstance(value, int)}
        entries.append(Entry(header, function, ELEMENTS[variant.dtype], constants))
    dtype = str(variant.dtype).removeprefix("torch.")
    name = f"{UNIT_PREFIX}-{direction}-{dtype}-k{variant.key_dim}-v{variant.value_dim}"
    name += f"-{variant.scores.name.lower()}" * bool(variant.scores)
    name += "-sparse" * variant.sparse + "-dropout" * variant.dropout
    return unit_of(name, "90a", entries)
