"""What the backends that generate kernels from a score function share."""

import torch

from fmha._expressions.graph import ATEN, FLOAT, Expression, Node
from fmha._expressions.lower import Captured, lower
from fmha._expressions.program import BoundProgram
from fmha._spec.extents import FEW_QUERIES, Extents, longest_alike
from fmha._spec.functions import ScoreFunction
from fmha._spec.problem import Problem

_UNCHANGED = ScoreFunction(Expression((Node("score", FLOAT),)))
_MOST_NODES = 512  # Each is compiled once for every score that a thread holds.


def program_reasons(problem: Problem, direction: str) -> list[str]:
    """Why no kernel can be generated. Ask this before `program_of`."""
    if (function := problem.score_mod) is None:
        return []
    nodes = function.expression.nodes
    names = dict.fromkeys(x.op.removeprefix(ATEN) for x in nodes if x.op.startswith(ATEN))
    reasons = [f"score_mod uses {name}, which it cannot generate code for" for name in names]
    if len(nodes) > _MOST_NODES:
        reasons.append(f"score_mod has {len(nodes)} operations; needs at most {_MOST_NODES}")
    if direction == "backward" and function.trained and problem.deterministic:
        reasons.append(
            "deterministic algorithms are on, and it adds the gradients of score_mod's tensors in "
            "any order"
        )
    return reasons


def program_of(problem: Problem, direction: str) -> BoundProgram:
    """It includes the scale and any softcap, and for a call without a function only those."""
    function, is_backward = problem.score_mod or _UNCHANGED, direction == "backward"
    starts = dict(zip(function.trained, function.starts, strict=False)) if is_backward else {}
    captured = tuple(
        Captured(tuple(x.shape), x.stride(), x.dtype, starts.get(number))
        for number, x in enumerate(function.captured)
    )
    is_coarse = problem.q.dtype in (torch.float16, torch.bfloat16)
    options = problem.scale, problem.softcap, is_coarse, is_backward
    return lower(function.expression, captured, _counts(problem), *options)


def _counts(problem: Problem) -> tuple[int, int, int, int]:
    """Bounds that hold whatever a layout's tensors say, and while a cache grows under one plan."""
    call, layout = Extents.of(problem), problem.mask.layout
    keys = call.keys
    if layout is not None and layout.pages is not None:
        keys = layout.pages.shape[1] * layout.page_size
    elif layout is None and call.queries <= FEW_QUERIES:
        keys = longest_alike(keys)
    return call.sequences, call.groups * call.heads, call.queries, keys
