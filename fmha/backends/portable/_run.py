"""Takes some sequences of a layout out as a batch, and puts their results back in place."""

from typing import NamedTuple

import torch

from fmha._spec import pages
from fmha._spec.mask import MaskSpec, PooledTiles, Ranges
from fmha._spec.problem import BackwardInputs, Problem, ProblemGradients
from fmha.backends.portable._batch import Batch, map_keys


class RowRuns(NamedTuple):
    """`count` runs of `length` rows of a ``[1, rows, ...]`` tensor."""

    count_and_length: tuple[int, int]
    where: int | torch.Tensor  # The first row of adjacent runs, or every row's index.
    valid: torch.Tensor | None = None  # False on padding, which reads as 0 and is never written.

    def take(self, x: torch.Tensor) -> torch.Tensor:
        """``[count, length, ...]``. A paged cache may also be ``[pages, page_size, ...]``."""
        if isinstance(self.where, int):
            count, length = self.count_and_length
            return x[0].narrow(0, self.where, count * length).unflatten(0, (count, length))
        if x.shape[0] != 1:
            return self._without_padding(x[self.where // x.shape[1], self.where % x.shape[1]])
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
    """Sequences that are computed as one batch."""

    sequences: torch.Tensor  # Their numbers.
    queries: RowRuns
    keys: RowRuns
    lengths: tuple[torch.Tensor, torch.Tensor] | None = None  # As in `Batch`, as are the next.
    keys_before: int = 0
    keys_after: int = 0

    def batch(self, problem: Problem) -> Batch:
        mask = problem.mask
        dense, bias = (None if x is None else self._scores(x) for x in (mask.dense, mask.bias))
        tiles, ranges, slopes = mask.tiles, mask.ranges, problem.alibi_slopes
        first_rows = key_rows = None
        if isinstance(tiles, PooledTiles):
            first_rows = mask.layout and mask.layout.q_start
        elif tiles is not None:  # The engines read nothing else of them.
            tiles = tiles._replace(by_query=self._by_query(tiles.by_query))
        if ranges is not None:
            ranges = Ranges(*map(self._by_query, ranges))
        if tiles or ranges:
            key_rows = self.keys.indices(pages.key_rows(problem), problem.k.device)
        if slopes is not None and len(slopes) > 1:
            slopes = slopes[self.sequences]
        inner = map_keys(problem, self.keys.take)._replace(
            q=self.queries.take(problem.q),
            mask=MaskSpec(None, mask.band, dense, bias, tiles, ranges),
            alibi_slopes=slopes,
        )
        if problem.max_scores is not None:
            inner = inner._replace(
                max_scores=torch.full_like(self._take_rows(problem.max_scores), -torch.inf)
            )
        left_out = self.keys_before, self.keys_after
        return Batch(inner, self.sequences, self.lengths, key_rows, 0, *left_out, first_rows)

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
