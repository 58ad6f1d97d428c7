"""The compiled variants: which one serves a call, and the source that instantiates it."""

import functools
from typing import NamedTuple

import torch

from fmha._spec.formats import dtype_name
from fmha.backends._native_functions import Function, with_function
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass._machine import ELEMENTS, SMALL, Machine, Needs
from fmha.backends.cutlass._sm80 import tuning
from fmha.backends.cutlass._sm80.tuning import BackwardTuning, ForwardTuning, WideTuning
from fmha.native._compile import Unit
from fmha.native._source import Entry, unit_of

UNIT_PREFIX = "cutlass-sm80"
_AnyTuning = ForwardTuning | BackwardTuning | WideTuning


class Variant(NamedTuple):
    """Everything that is fixed at compile time. Lengths and bands are not."""

    machine: Machine
    dtype: torch.dtype
    key_dim: int
    value_dim: int
    dropout: bool
    scores: ScoreKind
    sparse: bool
    cache: bool = False  # The forward follows an agenda.
    function: Function | None = None

    @staticmethod
    @functools.cache
    def serving(
        machine: Machine,
        dtype: torch.dtype,
        sizes: tuple[int, int],
        dropout: bool = False,
        scores: ScoreKind = ScoreKind.PLAIN,
        sparse: bool = False,
    ) -> "Variant":
        """The one with the smallest head sizes that hold these; the rest is padded with zeros."""
        rows = [row for row in tuning.FORWARD[machine.shared_limit] if row[0] == dtype.itemsize]
        row = min(row for row in rows if row[1] >= sizes[0] and row[2] >= sizes[1])
        variant = Variant(machine, dtype, *row[1:], dropout, scores, sparse or bool(scores))
        can_stage = _reads_aligned_bias(variant.forward_tuning, dtype)
        if scores is ScoreKind.STAGED_BIAS and not can_stage:
            return variant._replace(scores=ScoreKind.ANY_TERMS)
        return variant

    @property
    def forward_tuning(self) -> ForwardTuning | WideTuning:
        return tuning.FORWARD[self.machine.shared_limit][self._row]

    @property
    def backward_tuning(self) -> BackwardTuning | WideTuning:
        return tuning.BACKWARD[self.machine.shared_limit][self._row]

    def forward_entries(self) -> list[Entry]:
        row = self.forward_tuning
        if isinstance(row, WideTuning):
            return [self._entry(row, "wide", "run_pass<{}, fmha::sm80::wide::kOutput>")]
        if self.scores is ScoreKind.STAGED_BIAS or self.function:  # They take those registers.
            row = row._replace(holds_queries=False)
        flags = {"cache": self.cache, "sparse": self.sparse and not self.cache}
        return [self._entry(row, "forward", "run<{}>", **flags)]

    def backward_entries(self, deterministic: bool) -> list[Entry]:
        """To be launched in this order."""
        row = self.backward_tuning
        if isinstance(row, WideTuning):
            return [self._entry(row, "wide", "run_backward<{}>")]
        flags = {"deterministic": deterministic, "wide_atomics": self.machine.wide_atomics}
        entries = [self._entry(row, "backward", "run<{}>", **flags)]
        if deterministic:
            second = tuning.query_gradient_pass(self.dtype.itemsize, self.key_dim)
            function = "run_pass<{}, fmha::sm80::wide::kQueryGradient>"
            entries.append(self._entry(second, "wide", function))
        return entries

    def forward_unit(self) -> Unit:
        return _unit(self, "forward", False)

    def backward_unit(self, deterministic: bool = False) -> Unit:
        has_own_kernel = deterministic and isinstance(self.backward_tuning, BackwardTuning)
        return _unit(self._replace(cache=False), "backward", has_own_kernel)

    @property
    def _row(self) -> tuning.Row:
        return self.dtype.itemsize, self.key_dim, self.value_dim

    def _least_shared_memory(self, row: _AnyTuning) -> int:
        """Among the targets that use this row: it must fit all of them."""
        return min(
            (
                limit
                for table in (tuning.FORWARD, tuning.BACKWARD)
                for limit, rows in table.items()
                if rows[self._row] == row
            ),
            default=SMALL,
        )

    def _entry(self, row: _AnyTuning, kernel: str, function: str, **more: int) -> Entry:
        scores = self.scores
        if scores is ScoreKind.STAGED_BIAS and not _reads_aligned_bias(row, self.dtype):
            scores = ScoreKind.ANY_TERMS
        constants = {
            "key_dim": self.key_dim,
            "value_dim": self.value_dim,
            "dropout": self.dropout,
            "scores": scores,
            "sparse": self.sparse,
            "shared_limit": self._least_shared_memory(row),
            **row._asdict(),
            **more,
        }
        element = ELEMENTS[self.dtype]
        return Entry(f"sm80/{kernel}.cuh", f"sm80::{kernel}::{function}", element, constants)


def variant_for(needs: Needs, machine: Machine) -> Variant | None:
    if needs.dtype not in ELEMENTS or max(needs.sizes) > tuning.MAX_HEAD:
        return None
    # Plain scores are masked and compared before they are scaled.
    scores = needs.scores or (ScoreKind.PLAIN if needs.has_positive_scale else ScoreKind.ANY_TERMS)
    variant = Variant.serving(
        machine, needs.dtype, needs.sizes, needs.dropout, scores, needs.sparse
    )._replace(function=needs.function)
    if isinstance(variant.forward_tuning, WideTuning):
        return None if needs.page_size or machine.forced_splits else variant
    return variant._replace(cache=needs.cache)


def _reads_aligned_bias(row: _AnyTuning, dtype: torch.dtype) -> bool:
    """That takes 16-bit elements, and warps whose scores are whole groups of 32 keys wide."""
    if isinstance(row, WideTuning) or dtype == torch.float32:
        return False
    row_warps = row.score_row_warps if isinstance(row, BackwardTuning) else row.warps
    return row.tile_keys * row_warps // row.warps % 32 == 0


@functools.cache
def _unit(variant: Variant, direction: str, deterministic: bool) -> Unit:
    words = [UNIT_PREFIX, direction, dtype_name(variant.dtype)]
    words += [f"k{variant.key_dim}", f"v{variant.value_dim}"]
    words += [variant.scores.name.lower() if variant.scores else "sparse"] * variant.sparse
    words += ["dropout"] * variant.dropout + ["deterministic"] * deterministic
    words += ["cache"] * variant.cache
    is_forward = direction == "forward"
    entries = variant.forward_entries() if is_forward else variant.backward_entries(deterministic)
    return with_function(unit_of("-".join(words), variant.machine.arch, entries), variant.function)
