"""Cuts off the keys that the band hides from every query, for kernels that are not ours.

Those rows may hold NaN. The kernels load whole tiles, and would multiply it by a weight of zero.
"""

import functools
import operator
from collections.abc import Callable

import torch
from torch.nn.functional import pad

from fmha._ops.draft import Draft
from fmha._spec.mask import Band
from fmha._spec.problem import Problem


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


def reach(band: Band | None, queries: int, keys: int) -> slice:
    """The keys that some query sees. Without the others, the band's diagonal stays where it is."""
    if band is not None and band.bottom_right and band.left is not None:
        return slice(max(keys - queries - band.left, 0), keys)
    if band is not None and not band.bottom_right and band.right is not None:
        return slice(0, min(queries + band.right, keys))
    return slice(0, keys)


def narrowed(problem: Problem) -> Problem:
    """The same attention over fewer keys. For a layout, see `fmha.backends._confined`."""
    tensors = problem.tensors()
    cut = {name: change(tensors[name]) for name, change in _cuts(problem).items()}
    return problem.with_tensors(tensors | cut) if cut else problem


def narrow(draft: Draft) -> None:
    """Adds the steps that make the draft's problem its `narrowed` form."""
    for name, change in _cuts(draft.problem).items():
        draft.prepare(name, change)


def widen(draft: Draft, problem: Problem) -> None:
    """Adds the steps that give `problem` its gradients, from those of its narrowed form."""
    for name, axis in _along_keys(problem):
        if name != "bias" or draft.needs_bias_grad:
            widths = (0, 0) * (-1 - axis) + _unseen(problem)
            draft.finish(f"d{name}", functools.partial(pad, pad=widths))


def _cuts(problem: Problem) -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    before, after = _unseen(problem)
    span = before, problem.k.shape[1] - before - after
    return {
        name: operator.methodcaller("narrow", axis, *span) for name, axis in _along_keys(problem)
    }


def _along_keys(problem: Problem) -> list[tuple[str, int]]:
    """The tensors that lose keys, each with its axis of them."""
    bias = problem.mask.bias
    has_columns = bias is not None and bias.shape[-1] > 1
    return [("k", -3), ("v", -3), *[("bias", -1)] * has_columns] * any(_unseen(problem))


def _unseen(problem: Problem) -> tuple[int, int]:
    """How many of the first and of the last keys. The band's own corner never loses any."""
    keys = problem.k.shape[1]
    seen = reach(None if problem.mask.layout else problem.mask.band, problem.q.shape[1], keys)
    return seen.start, keys - seen.stop
