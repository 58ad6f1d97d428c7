"""Cuts off the keys that the band hides from every query, for other libraries' kernels.

Those rows may hold NaN. The kernels load whole tiles, and would multiply it by a weight of zero.
"""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from fmha._core.mask import Band
from fmha._core.problem import Problem, ProblemGradients


def effective_band(problem: Problem) -> Band | None:
    """The problem's band, less any side that hides nothing."""
    layout, band = problem.mask.layout, problem.mask.band
    if band is None:
        return None
    if layout is None:
        queries, keys = problem.q.shape[1], problem.k.shape[1]
    else:
        queries, keys = layout.max_q, layout.max_k
    # The farthest that a key can lie to the left and to the right of the diagonal.
    to_left, to_right = (keys - 1, queries - 1) if band.bottom_right else (queries - 1, keys - 1)
    left = None if band.left is None or band.left >= to_left else band.left
    right = None if band.right is None or band.right >= to_right else band.right
    return None if left is None and right is None else Band(left, right, band.bottom_right)


def narrowed(problem: Problem) -> Problem:
    """The same attention over fewer keys. For a layout, see `fmha.backends._confined`."""
    before, after = _unseen(problem)
    if not before and not after:
        return problem
    seen = slice(before, problem.k.shape[1] - after)
    mask = problem.mask
    if mask.bias is not None and mask.bias.shape[-1] > 1:
        mask = mask._replace(bias=mask.bias[..., seen])
    return problem._replace(k=problem.k[:, seen], v=problem.v[:, seen], mask=mask)


def widened(problem: Problem, gradients: ProblemGradients) -> ProblemGradients:
    """The gradients of `problem`, from those of its narrowed form."""
    ends = _unseen(problem)
    if not any(ends):
        return gradients
    dq, dk, dv, dbias = gradients
    if dbias is not None and problem.mask.bias is not None and problem.mask.bias.shape[-1] > 1:
        dbias = pad(dbias, ends)
    return ProblemGradients(dq, _pad_rows(dk, ends), _pad_rows(dv, ends), dbias)


def _pad_rows(x: torch.Tensor, ends: tuple[int, int]) -> torch.Tensor:
    return pad(x, (0, 0, 0, 0, *ends))


def _unseen(problem: Problem) -> tuple[int, int]:
    """How many of the first and of the last keys. The band's own corner never loses any."""
    band = problem.mask.band
    if band is None or problem.mask.layout is not None:
        return 0, 0
    reach = band.left if band.bottom_right else band.right
    count = 0 if reach is None else max(problem.k.shape[1] - problem.q.shape[1] - reach, 0)
    return (count, 0) if band.bottom_right else (0, count)
