"""What an op without FP8 products is asked in place of an FP8 call, and how reports tell of it."""

from collections.abc import Sequence

from fmha._ops.capability import Question
from fmha._spec import widening
from fmha._spec.float8 import WIDE_DTYPE
from fmha._spec.formats import dtype_name
from fmha._spec.problem import Problem

_LABELS = {("q",): "the query is", ("q", "k", "v"): "query, key and value are"}


def asks_for_float8(problem: Problem) -> bool:
    return problem.q_scale is not None or problem.precision is not None


def widened_question(question: Question, names: tuple[str, ...]) -> Question:
    problem = question.problem
    if not asks_for_float8(problem) and problem.scale_block == 1:
        return question
    return question._replace(problem=widening.example(problem, names))


def note(problem: Problem, names: tuple[str, ...], why: str) -> str:
    """For a call that `asks_for_float8`, and runs on an op without it."""
    if names:
        return f"{_LABELS[names]} widened to {dtype_name(WIDE_DTYPE)}, since {why}"
    return f"the products are in {dtype_name(problem.q.dtype)} and not in FP8, since {why}"


def copies(problem: Problem, names: tuple[str, ...]) -> Sequence[str]:
    """As `Resources.copies`."""
    labels = {"q": "query", "k": "key", "v": "value"}
    wide = [f"{labels[x]}: it is widened to {dtype_name(WIDE_DTYPE)}" for x in names]
    spread = widening.spread_scales(problem, names)
    return [*wide, *(f"{x}: it is repeated for each row of a block" for x in spread)]
