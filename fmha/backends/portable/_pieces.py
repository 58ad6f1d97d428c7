"""Cuts a batch where its masks differ, so that each batch entry and head skips its own keys."""

import itertools
from typing import NamedTuple

import torch

from fmha._spec.problem import BackwardInputs
from fmha.backends.portable._batch import ALL, Batch, map_keys, part, spans

Tensor = torch.Tensor
_FEWEST_SCORES = 2**16  # A smaller piece would spend its time in Python.


class Piece(NamedTuple):
    entries: slice
    groups: slice
    heads: slice

    def rows_of(self, x: Tensor) -> Tensor:
        """From ``[B, M, G, H, D]``."""
        return x[self.entries, :, self.groups, self.heads]

    def keys_of(self, x: Tensor) -> Tensor:
        """From ``[B, N, G, D]``."""
        return x[self.entries, :, self.groups]

    def heads_of(self, x: Tensor) -> Tensor:
        """From ``[B|1, G|1, H|1, ...]``."""
        return part(x, *self, *[ALL] * (x.ndim - 3))

    def batch(self, whole: Batch) -> Batch:
        problem, slopes = whole.problem, whole.problem.alibi_slopes
        inner = map_keys(problem, self.keys_of)._replace(
            q=self.rows_of(problem.q),
            mask=problem.mask.map_tensors(self.heads_of),
            alibi_slopes=None if slopes is None else self.heads_of(slopes),
            max_scores=None if problem.max_scores is None else self.heads_of(problem.max_scores),
        )
        lengths = whole.lengths and (whole.lengths[0][self.entries], whole.lengths[1][self.entries])
        return whole._replace(
            problem=inner,
            sequences=whole.numbers(self.entries),
            lengths=lengths,
            key_rows=None if whole.key_rows is None else whole.key_rows[self.entries],
            first_head=self.groups.start * problem.q.shape[3] + self.heads.start,
        )

    def saved(self, whole: BackwardInputs) -> BackwardInputs:
        return whole._replace(
            out=self.rows_of(whole.out),
            lse=self.heads_of(whole.lse),
            grad_out=self.rows_of(whole.grad_out),
            grad_lse=None if whole.grad_lse is None else self.heads_of(whole.grad_lse),
        )


def pieces(batch: Batch) -> list[Piece]:
    """Empty if the batch is best left whole."""
    if not batch.can_skip:
        return []
    count, queries, groups, heads, _ = batch.problem.q.shape
    sizes, steps = (count, groups, heads), [count, groups, heads]
    scores = count * groups * heads * queries * batch.problem.k.shape[1]
    varies = [any(x.shape[axis] > 1 for x in batch.hiding_tensors) for axis in range(3)]
    varies[1] |= varies[2]  # A piece's heads are consecutive, as dropout numbers them.
    for axis, length in enumerate(sizes):
        if varies[axis]:
            if scores < _FEWEST_SCORES * length:
                break
            steps[axis], scores = 1, scores // length
    cuts = (spans(0, length, step) for length, step in zip(sizes, steps, strict=True))
    return [] if tuple(steps) == sizes else [Piece(*cut) for cut in itertools.product(*cuts)]
