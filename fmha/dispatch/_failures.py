"""The kernels that failed to build in this process, so that dispatch passes over their ops.

A failure counts against an op for one kind of call: what selects a kernel, lengths aside. So a new
length does not repeat a slow attempt, and the op's other kernels stay in use.
"""

from fmha._ops.base import AttentionOpBase
from fmha._ops.capability import Question
from fmha._spec.mask import MaskPart
from fmha._spec.scores import MODIFIERS, scores_of

Kind = tuple[object, ...]
_Op = type[AttentionOpBase]
_LONGEST_REASON = 300

_reasons: dict[tuple[_Op, Kind], str] = {}


def kind_of(question: Question) -> Kind:
    problem, target = question.problem, question.target
    # A dense mask may reach the backward as its tiles.
    parts = frozenset(MaskPart.TILES if x is MaskPart.DENSE else x for x in problem.mask.parts)
    return (
        *(target.arch, target.hypothetical, problem.q.dtype, problem.k.dtype),
        *(problem.q.shape[-1], problem.v.shape[-1], parts),
        *(bool(problem.p), *[name for name in scores_of(problem) if MODIFIERS[name].declared_by]),
        problem.score_mod and tuple(x.op for x in problem.score_mod.expression.nodes),
        problem.max_scores is None,
    )


def reasons_against(op: _Op, question: Question) -> list[str]:
    reason = _reasons.get((op, kind_of(question))) if _reasons else None
    return [reason] if reason else []


def remember(op: _Op, kind: Kind, error: Exception) -> None:
    summary = str(error).partition("\n")[0][:_LONGEST_REASON]
    _reasons[op, kind] = f"its kernel failed to build: {summary}"
