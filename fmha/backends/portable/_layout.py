"""Cuts a problem with a layout into batches, and puts their results back in place."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fmha._core.mask import Layout, MaskPart, MaskSpec, Ranges
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients
from fmha.backends.portable._batch import Batch, spans

# Off the CPU, up to this much work on padding is accepted to avoid waiting for the lengths.
_PADDING_ALLOWANCE = 4


class Rows(NamedTuple):
    """`count` runs of `length` rows of a ``[1, rows, ...]`` tensor."""

    count_and_length: tuple[int, int]
    where: int | torch.Tensor  # The first row of adjacent runs, or every row's index.
    valid: torch.Tensor | None = None  # False on padding, which reads as 0 and is never written.

    def take(self, x: torch.Tensor) -> torch.Tensor:
        """``[count, length, ...]``"""
        if isinstance(self.where, int):
            count, length = self.count_and_length
            return x[0].narrow(0, self.where, count * length).unflatten(0, (count, length))
        rows = x[0].index_select(0, self.where.flatten()).unflatten(0, self.count_and_length)
        return self._without_padding(rows)

    def add_to(self, x: torch.Tensor, values: torch.Tensor) -> None:
        if isinstance(self.where, int):
            self.take(x).add_(values)
        else:
            values = self._without_padding(values).flatten(0, 1).to(x.dtype)
            x[0].index_add_(0, self.where.flatten(), values)

    def raise_to(self, x: torch.Tensor, values: torch.Tensor) -> None:
        """Stores `values`, which are -inf on padding, in rows that still hold -inf."""
        if isinstance(self.where, int):
            self.take(x).copy_(values)
        else:
            values = values.flatten(0, 1)
            index = self.where.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
            x[0].scatter_reduce_(0, index, values, "amax")

    def indices(self, rows: int, device: torch.device) -> torch.Tensor:
        """``[count, length]`` into an axis of `rows`, or ``[count, 1]`` if that is broadcast."""
        count, length = self.count_and_length
        if rows == 1:
            return torch.zeros(count, 1, dtype=torch.int64, device=device)
        if isinstance(self.where, int):
            return torch.arange(count * length, device=device).view(count, length) + self.where
        return self.where

    def _without_padding(self, values: torch.Tensor) -> torch.Tensor:
        if self.valid is None:
            return values
        return torch.where(self.valid.view(*self.valid.shape, *[1] * (values.ndim - 2)), values, 0)


class Run(NamedTuple):
    """Consecutive sequences that are computed as one batch."""

    first_sequence: int
    queries: Rows
    keys: Rows
    lengths: tuple[torch.Tensor, torch.Tensor] | None = None

    def batch(self, problem: Problem) -> Batch:
        mask = problem.mask
        dense, bias = (None if x is None else self._scores(x) for x in (mask.dense, mask.bias))
        tiles, ranges, slopes = mask.tiles, mask.ranges, problem.alibi_slopes
        key_rows, count = None, self.keys.count_and_length[0]
        if tiles is not None:  # The engines read nothing else of them.
            tiles = tiles._replace(by_query=self._by_query(tiles.by_query))
        if ranges is not None:
            ranges = Ranges(*map(self._by_query, ranges))
        if tiles or ranges:
            key_rows = self.keys.indices(problem.k.shape[1], problem.k.device)
        if slopes is not None and len(slopes) > 1:
            slopes = slopes.narrow(0, self.first_sequence, count)
        inner = problem._replace(
            q=self.queries.take(problem.q),
            k=self.keys.take(problem.k),
            v=self.keys.take(problem.v),
            mask=MaskSpec(None, mask.band, dense, bias, tiles, ranges),
            alibi_slopes=slopes,
        )
        return Batch(inner, self.first_sequence, self.lengths, key_rows)

    def saved(self, whole: BackwardInputs) -> BackwardInputs:
        return whole._replace(
            out=self.queries.take(whole.out),
            lse=self._take_rows(whole.lse),
            grad_out=self.queries.take(whole.grad_out),
            grad_lse=None if whole.grad_lse is None else self._take_rows(whole.grad_lse),
        )

    def add_gradients(self, totals: ProblemGradients, own: ProblemGradients) -> None:
        self.queries.add_to(totals.dq, own.dq)
        self.keys.add_to(totals.dk, own.dk)
        self.keys.add_to(totals.dv, own.dv)
        if totals.dbias is not None and own.dbias is not None:
            self._add_bias_gradient(totals.dbias, own.dbias)

    def _add_bias_gradient(self, total: torch.Tensor, values: torch.Tensor) -> None:
        rows_first = total[0].permute(2, 3, 0, 1)
        rows_first.index_put_(self._index(total), values.permute(0, 3, 4, 1, 2), accumulate=True)

    def _by_query(self, x: torch.Tensor) -> torch.Tensor:
        """From ``[1, G|1, H|1, M|1, _]``, the rows of each sequence."""
        return x if x.shape[3] == 1 else self._take_rows(x)

    def _take_rows(self, x: torch.Tensor) -> torch.Tensor:
        return self.queries.take(x.movedim(3, 1)).movedim(1, 3)

    def _scores(self, x: torch.Tensor) -> torch.Tensor:
        return x[0].permute(2, 3, 0, 1)[self._index(x)].permute(0, 3, 4, 1, 2)

    def _index(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        rows = self.queries.indices(x.shape[3], x.device)
        return rows[:, :, None], self.keys.indices(x.shape[4], x.device)[:, None]


def runs(problem: Problem, layout: Layout) -> Iterator[Run]:
    """Covers each query that has keys exactly once."""
    if _avoids_host(problem, layout):
        return _padded_runs(problem, layout)
    return _exact_runs(layout)


def _avoids_host(problem: Problem, layout: Layout) -> bool:
    q = problem.q
    if q.is_cpu:
        return False
    if q.is_meta or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    evenly_split = q.shape[1] * problem.k.shape[1] / layout.num_sequences
    return layout.num_sequences * layout.max_q * layout.max_k <= _PADDING_ALLOWANCE * evenly_split


def _extents(layout: Layout) -> torch.Tensor:
    """``[4, S]``: each sequence's first query, queries, first key position and keys."""
    count, k_start, k_len = layout.num_sequences, layout.k_start, layout.k_len
    begins = layout.q_start.new_zeros(count) if k_start is None else k_start[:count]
    if k_len is None:
        assert k_start is not None
        k_len = k_start.diff()
    elif layout.kind is MaskPart.PAGED:
        k_len = k_len - begins
    keys = k_len.clamp(0, layout.max_k)
    return torch.stack([layout.q_start[:-1], layout.q_start.diff(), begins, keys]).long()


def _paged_rows(layout: Layout, sequences: slice, positions: torch.Tensor) -> torch.Tensor:
    assert layout.pages is not None
    pages = layout.pages[sequences].long().gather(1, positions // layout.page_size)
    return pages * layout.page_size + positions % layout.page_size


def _exact_runs(layout: Layout) -> Iterator[Run]:
    """Reads the lengths on the host, and joins neighbours that have the same ones."""
    extents = _extents(layout)
    q_starts, q_lens, begins, k_lens = extents.tolist()
    first = 0
    for (queries, keys), members in itertools.groupby(zip(q_lens, k_lens, strict=True)):
        stop = first + len(list(members))
        # Only packed keys are adjacent; others would have to be copied to form a batch.
        step = stop - first if layout.kind is MaskPart.PACKED else 1
        for start in range(first, stop, step) if queries and keys else ():
            where = begins[start]
            if layout.kind is MaskPart.PAGED:
                positions = torch.arange(where, where + keys, device=extents.device)
                where = _paged_rows(layout, slice(start, start + 1), positions[None])
            yield Run(start, Rows((step, queries), q_starts[start]), Rows((step, keys), where))
        first = stop


def _padded_runs(problem: Problem, layout: Layout) -> Iterator[Run]:
    """Leaves the lengths on the device, by padding every sequence to the layout's bounds."""
    max_q, max_k = layout.max_q, layout.max_k
    if not max_q or not max_k:
        return
    extents = _extents(layout)
    q_offsets, k_offsets = (torch.arange(n, device=extents.device) for n in (max_q, max_k))
    # A batch gathers no more rows than the inputs have.
    step = max(min(problem.q.shape[1] // max_q, problem.k.shape[1] // max_k), 1)
    for sequences in spans(0, layout.num_sequences, step):
        q_starts, q_lens, begins, k_lens = extents[:, sequences, None]
        q_valid, k_valid = q_offsets < q_lens, k_offsets < k_lens
        q_rows, k_rows = (q_starts + q_offsets) * q_valid, (begins + k_offsets) * k_valid
        if layout.kind is MaskPart.PAGED:
            k_rows = _paged_rows(layout, sequences, k_rows) * k_valid
        queries = Rows((len(q_rows), max_q), q_rows, q_valid)
        keys = Rows((len(k_rows), max_k), k_rows, k_valid)
        yield Run(sequences.start, queries, keys, (q_lens, k_lens))
