"""Divides the sequences of a layout into runs, going by its tensors."""

import collections
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fmha._spec.formats import output_size
from fmha._spec.mask import Band, Layout, MaskPart
from fmha._spec.pages import key_rows
from fmha._spec.problem import Problem
from fmha._spec.sequences import broken_sequences, check_sequences, key_spans, query_boundaries
from fmha.backends._seen_keys import reach
from fmha.backends.portable._batch import size, spans
from fmha.backends.portable._run import RowRuns, Run

Tensor = torch.Tensor

# Off the CPU, a call of up to this size, padding included, does not wait for its lengths.
_SMALL_CALL_ROWS = 2**14
_SMALL_CALL_SCORES = 2**23
# There launches are dear, so one padded batch may do this many times the work of exact ones.
_PADDING_ALLOWANCE = 4
# Copying a sequence of up to this many elements into a batch costs less than a call of its own.
_SHORT_SEQUENCE = 2**17
_GATHERED_ELEMENTS = 2**21  # The most that one such batch holds.


class Runs(NamedTuple):
    runs: Iterator[Run]  # They cover each query that has keys exactly once.
    broken_rows: Tensor | None  # Bool [M]: the queries of broken sequences, which no run covers.

    def poison(self, *results: Tensor) -> None:
        """Writes NaN to the broken rows of tensors ``[1, M, ...]``."""
        if self.broken_rows is not None:
            for x in results:
                x.masked_fill_(self.broken_rows.view(-1, *[1] * (x.ndim - 2)), torch.nan)


class _Bounds(NamedTuple):
    """On the length of any sequence."""

    queries: int
    keys: int


def divide(problem: Problem, layout: Layout) -> Runs:
    rows = problem.q.shape[1], key_rows(problem)
    begin, end = key_spans(layout)
    q_start = layout.q_start.long()
    # For each sequence: its first query, its queries, its first key position and its keys.
    extents = torch.stack([q_start[:-1], q_start.diff(), begin, end - begin])
    avoids_host = _avoids_host(problem, layout)
    if _is_on_host(problem):
        check_sequences(layout, *rows)
        if not avoids_host:
            return Runs(_exact_runs(problem, layout, extents, extents.tolist()), None)

    broken = broken_sequences(layout, *rows)
    if avoids_host:
        bounds = _certain_bounds(problem, layout)
        if not _is_small(layout, bounds):  # Nothing else limits the work of a captured graph.
            bounds = _Bounds(min(layout.max_q, bounds.queries), min(layout.max_k, bounds.keys))
        broken |= (extents[1] > bounds.queries) | (extents[3] > bounds.keys)
        runs = _padded_runs(problem, layout, extents.masked_fill(broken, 0), bounds)
    else:
        runs = _runs_in_few_launches(problem, layout, extents.masked_fill(broken, 0))
    return Runs(runs, _rows_of(broken, query_boundaries(layout, rows[0]), rows[0]))


def _is_on_host(problem: Problem) -> bool:
    """Whether the lengths are at hand, so that a broken sequence can be an error."""
    return problem.q.is_cpu


def _avoids_host(problem: Problem, layout: Layout) -> bool:
    if _is_on_host(problem):
        return False
    q = problem.q
    if q.is_meta or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return True
    return _is_small(layout, _certain_bounds(problem, layout))


def _certain_bounds(problem: Problem, layout: Layout) -> _Bounds:
    """Those that only a broken sequence exceeds, whatever has been written to the layout."""
    keys = key_rows(problem)
    if layout.pages is not None:
        keys = layout.pages.shape[1] * layout.page_size
    elif layout.kind is MaskPart.PADDED:
        keys = min(layout.max_k, keys)
    return _Bounds(problem.q.shape[1], keys)


def _is_small(layout: Layout, bounds: _Bounds) -> bool:
    count = layout.num_sequences
    rows, scores = count * sum(bounds), count * bounds.queries * bounds.keys
    return rows <= _SMALL_CALL_ROWS and scores <= _SMALL_CALL_SCORES


def _rows_of(chosen: Tensor, q_start: Tensor, rows: int) -> Tensor:
    """Bool ``[rows]``: whether one of the `chosen` sequences claims the row."""
    begin, end = q_start[:-1], q_start[1:]
    claims = (chosen & (begin < end)).long()
    steps = q_start.new_zeros(rows + 1).index_add_(0, begin, claims).index_add_(0, end, -claims)
    return steps[:-1].cumsum(0) > 0


def _runs_in_few_launches(problem: Problem, layout: Layout, extents: Tensor) -> Iterator[Run]:
    on_host = _, q_lens, _, k_lens = extents.tolist()
    bounds = _Bounds(max(q_lens, default=0), max(k_lens, default=0))
    band = problem.mask.band
    scores = sum(m * size(reach(band, m, n)) for m, n in zip(q_lens, k_lens, strict=True))
    if layout.num_sequences * bounds.queries * bounds.keys <= _PADDING_ALLOWANCE * scores:
        return _padded_runs(problem, layout, extents, bounds)
    return _exact_runs(problem, layout, extents, on_host)


def _exact_runs(
    problem: Problem, layout: Layout, extents: Tensor, on_host: list[list[int]]
) -> Iterator[Run]:
    """Sequences of the same lengths form batches: views where they are adjacent, else copies."""
    q_starts, q_lens, begins, k_lens = on_host
    alike = collections.defaultdict(list)
    for sequence, lengths in enumerate(zip(q_lens, k_lens, strict=True)):
        if all(lengths):
            alike[lengths].append(sequence)
    device, depth = extents.device, problem.q.shape[-1] + output_size(problem.q, problem.v)
    heads, key_heads = problem.q.shape[2:4].numel(), problem.k.shape[2]

    for (queries, keys), members in alike.items():
        seen = reach(problem.mask.band, queries, keys)
        width, left_out = size(seen), (seen.start, keys - seen.stop)
        are_adjacent = layout.kind is MaskPart.PACKED and width == keys
        neighbours = _consecutive(members) if are_adjacent else [(s, 1) for s in members]
        elements = (queries * heads + width * key_heads) * depth
        if layout.pages is None and (len(neighbours) == 1 or elements > _SHORT_SEQUENCE):
            for first, count in neighbours:
                numbers = torch.arange(first, first + count, device=device)
                q_rows = RowRuns((count, queries), q_starts[first])
                k_rows = RowRuns((count, width), begins[first] + seen.start)
                yield Run(numbers, q_rows, k_rows, None, *left_out)
            continue
        q_offsets = torch.arange(queries, device=device)
        k_offsets = torch.arange(seen.start, seen.stop, device=device)
        step = max(_GATHERED_ELEMENTS // elements, 1)
        for numbers in torch.tensor(members, device=device).split(step):
            first_query, _, first_key, _ = extents[:, numbers, None]
            q_rows = RowRuns((len(numbers), queries), first_query + q_offsets)
            k_rows = RowRuns(
                (len(numbers), width), _key_rows(layout, numbers, first_key + k_offsets)
            )
            yield Run(numbers, q_rows, k_rows, None, *left_out)


def _consecutive(numbers: list[int]) -> list[tuple[int, int]]:
    """The first and the count of each stretch of ascending `numbers` that has no gap."""
    stretches = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    return [(next(pairs)[1], 1 + sum(1 for _ in pairs)) for _, pairs in stretches]


def _key_rows(layout: Layout, sequences: Tensor, positions: Tensor) -> Tensor:
    if layout.pages is None:
        return positions
    pages = layout.pages[sequences[:, None], positions // layout.page_size].long()
    return pages * layout.page_size + positions % layout.page_size


def _padded_runs(
    problem: Problem, layout: Layout, extents: Tensor, bounds: _Bounds
) -> Iterator[Run]:
    """Leaves the lengths on the device, by padding every sequence to `bounds`."""
    if not all(bounds):
        return
    device = extents.device
    q_offsets, k_offsets = (torch.arange(n, device=device) for n in bounds)
    # A batch gathers no more rows than the inputs have, or than a small call may.
    fitting = min(problem.q.shape[1] // bounds.queries, key_rows(problem) // bounds.keys)
    step = max(fitting, _SMALL_CALL_ROWS // sum(bounds), 1)
    for span in spans(0, layout.num_sequences, step):
        numbers = torch.arange(span.start, span.stop, device=device)
        q_starts, q_lens, begins, k_lens = extents[:, span, None]
        q_valid, k_valid = (
            q_offsets < q_lens,
            _in_reach(problem.mask.band, k_offsets, q_lens, k_lens),
        )
        q_rows = (q_starts + q_offsets) * q_valid
        k_rows = _key_rows(layout, numbers, (begins + k_offsets) * k_valid) * k_valid
        queries = RowRuns((size(span), bounds.queries), q_rows, q_valid)
        keys = RowRuns((size(span), bounds.keys), k_rows, k_valid)
        yield Run(numbers, queries, keys, (q_lens, k_lens))


def _in_reach(band: Band | None, positions: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
    """Whether some query sees the key: `reach`, for lengths that stay on the device."""
    seen = (positions < keys) & (queries > 0)
    if band is not None and band.bottom_right and band.left is not None:
        seen &= positions >= keys - queries - band.left
    if band is not None and not band.bottom_right and band.right is not None:
        seen &= positions - queries < band.right
    return seen
