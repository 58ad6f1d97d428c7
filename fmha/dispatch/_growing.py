"""Tells a cache that grows at each step from one that keeps its length, by the calls before it."""

from __future__ import annotations

from fmha._core.decoding import MOST_QUERIES
from fmha._core.problem import Problem

_CAPACITY = 1024
# By the number of keys. The first answer stands, so that `explain` agrees with a cached route.
_answers: dict[int, bool] = {}


def is_growing(problem: Problem) -> bool:
    """Whether the call has a few queries, and a few more keys than an earlier one like it."""
    queries, keys = problem.q.shape[1], problem.k.shape[1]
    if queries > MOST_QUERIES:
        return False
    return _answers.get(keys, any(keys - step in _answers for step in range(1, MOST_QUERIES + 1)))


def remember(problem: Problem) -> None:
    """For a call that runs, and not one that is only explained."""
    if problem.q.shape[1] <= MOST_QUERIES and problem.mask.layout is None:
        answer = is_growing(problem)
        if len(_answers) >= _CAPACITY:
            _answers.clear()
        _answers[problem.k.shape[1]] = answer
