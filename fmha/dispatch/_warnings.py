"""Says, once, that calls run on a slower backend than the user would expect."""

import inspect
import re
import warnings

from fmha._ops.base import AttentionOpBase
from fmha.dispatch import _registry
from fmha.dispatch._decision import Decision
from fmha.dispatch._order import FALLBACK
from fmha.dispatch._selection import Selection

_warned: set[frozenset[str]] = set()


def warn_of_failure(op: type[AttentionOpBase], error: Exception) -> None:
    _warn_once(
        frozenset(["build", _registry.backend_name(op)]),
        f"fmha could not build a kernel of {op.NAME}, so the next backend runs such calls, "
        f"perhaps more slowly: {error}",
    )


def warn_of_fallback(selection: Selection, decision: Decision) -> None:
    """Once for each set of reasons, when a GPU lands on the slow backend unasked."""
    if not decision.target.is_gpu or selection.question.problem.q.numel() == 0:
        return
    for op in (decision.forward, decision.backward):
        if op and _registry.backend_name(op) == FALLBACK and not selection.is_forced(op._DIRECTION):
            why = "".join(
                f"\n  {other.NAME}: {'; '.join(reasons)}"
                for other, reasons in decision.passed_over
                if other._DIRECTION == op._DIRECTION
            )
            # As a cache grows, so does a length that a reason names, and the ops change places.
            _warn_once(
                frozenset(re.sub(r"\b\d+\b", "", why).splitlines()),
                f"fmha is running {op.NAME} on the GPU, which is correct but slow, because:"
                f"{why}\nfmha.explain(query, key, value, ...) shows the whole decision.",
            )
            return


def _warn_once(topic: frozenset[str], message: str) -> None:
    if topic not in _warned:
        _warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=_level_of_caller())


def _level_of_caller() -> int:
    """The `stacklevel` at which a warning names the line that called fmha."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back and frame.f_back.f_globals.get("__name__", "")[:5] == "fmha.":
        level, frame = level + 1, frame.f_back
    return level
