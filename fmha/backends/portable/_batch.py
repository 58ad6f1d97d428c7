"""What both engines compute on: a batch of equally long sequences."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from fmha._spec.float8 import SCALE_TENSORS, moved
from fmha._spec.formats import SCALE_SHIFT_TENSORS, lse_dtype
from fmha._spec.mask import PooledTiles
from fmha._spec.problem import BackwardInputs, Problem, ProblemGradients, Tensors
from fmha.backends._seen_keys import reach

ALL = slice(None)
# From here on, the rounding of a float32 score or LSE shows in ``exp(score - lse)``.
LARGE_SCORE = 256.0
_BY_KEY = ("k", "v", *SCALE_SHIFT_TENSORS, *SCALE_TENSORS)


class Batch(NamedTuple):
    """A problem without a layout, of non-zero size."""

    problem: Problem
    sequences: torch.Tensor | None = None  # [B]: the entries' numbers for dropout, if not 0 to B.
    # Queries and keys that each entry really has, when the tensors are padded with zeros.
    lengths: tuple[torch.Tensor, torch.Tensor] | None = None
    # [B, N]: the columns that the keys have in the tiles and ranges, unless that is their position.
    key_rows: torch.Tensor | None = None
    first_head: int = 0  # Numbers the heads for dropout.
    # Keys that were left out before and after these, and that dropout and ALiBi still count.
    keys_before: int = 0
    keys_after: int = 0
    # By a sequence's number, the row of pooled tiles at which its queries start, if not 0.
    first_rows: torch.Tensor | None = None

    def numbers(self, entries: slice) -> torch.Tensor:
        """What dropout calls these batch entries."""
        if self.sequences is None:
            return torch.arange(entries.start, entries.stop, device=self.problem.q.device)
        return self.sequences[entries]

    @property
    def is_band_only(self) -> bool:
        return self.problem.mask.is_positional and self.lengths is None

    @property
    def hiding_tensors(self) -> list[torch.Tensor]:
        """One ``[B|1, G|1, H|1, M|1, _]`` for each mask that may hide any score: its shape."""
        mask = self.problem.mask
        tiles = mask.tiles and mask.tiles.by_query
        if isinstance(mask.tiles, PooledTiles):
            count, queries = self.problem.q.shape[:2]
            count = -1 if self.first_rows is None else count
            tiles = mask.tiles.slots[..., :1, :1].expand(count, -1, -1, queries, -1)
        found = mask.dense, tiles, mask.ranges and mask.ranges.end
        return [x for x in found if x is not None]

    @property
    def can_skip(self) -> bool:
        """Whether to look at those masks. Off the CPU, that would stall the device."""
        return self.problem.q.is_cpu and bool(self.hiding_tensors)


def size(span: slice) -> int:
    return span.stop - span.start


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def part(tensor: torch.Tensor, *index: slice) -> torch.Tensor:
    """``tensor[index]``, leaving broadcast axes as they are."""
    kept = (ALL if n == 1 else i for n, i in zip(tensor.shape, index, strict=True))
    return tensor[tuple(kept)]


def band_limits(batch: Batch) -> tuple[int | None, int | None]:
    """Bounds on ``key - query`` where a key is visible."""
    band = batch.problem.mask.band
    if band is None or (band.bottom_right and batch.lengths is not None):
        return None, None
    diagonal = batch.problem.k.shape[1] - batch.problem.q.shape[1] if band.bottom_right else 0
    return (
        None if band.left is None else diagonal - band.left,
        None if band.right is None else diagonal + band.right,
    )


def within_reach(problem: Problem) -> Batch:
    """A problem without a layout, less the keys that its band hides from every query."""
    count, keys = problem.k.shape[:2]
    mask = problem.mask
    seen = reach(mask.band, problem.q.shape[1], keys)
    if size(seen) == keys:
        return Batch(problem)
    dense, bias = (
        None if x is None else part(x, ALL, ALL, ALL, ALL, seen) for x in (mask.dense, mask.bias)
    )
    inner = map_keys(problem, lambda x: x[:, seen])
    inner = inner._replace(mask=mask._replace(dense=dense, bias=bias))
    key_rows = None
    if mask.tiles or mask.ranges:
        key_rows = torch.arange(seen.start, seen.stop, device=problem.k.device).expand(count, -1)
    return Batch(inner, key_rows=key_rows, keys_before=seen.start, keys_after=keys - seen.stop)


def map_keys(problem: Problem, change: Callable[[torch.Tensor], torch.Tensor]) -> Problem:
    """Applies `change` to every tensor that starts with ``[B, N, G]``."""
    held = {name: getattr(problem, name) for name in _BY_KEY}
    changed: Tensors = {name: moved(x, change) for name, x in held.items() if x is not None}
    return problem._replace(**changed)


def zero_gradient(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A contiguous accumulator, wide enough to sum in unless `dtype` says otherwise."""
    return tensor.new_zeros(tensor.shape, dtype=dtype or lse_dtype(tensor.dtype))


def zero_gradients(
    problem: Problem, saved: BackwardInputs, query_dtype: torch.dtype | None = None
) -> ProblemGradients:
    """A `zero_gradient` for each input that is owed one."""
    dk, dv, bias = zero_gradient(problem.k), zero_gradient(problem.v), problem.mask.bias
    dbias = zero_gradient(bias, dk.dtype) if bias is not None and saved.needs_bias_grad else None
    return ProblemGradients(zero_gradient(problem.q, query_dtype), dk, dv, dbias)
