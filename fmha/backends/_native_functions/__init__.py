"""Score functions in the native kernels: what a unit is compiled for, and what it is given."""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmha._expressions.program import INT32, INT64, Program
from fmha._ops.draft import Draft
from fmha._spec.cost import Card, Estimate
from fmha._spec.extents import Extents
from fmha._spec.formats import dtype_name
from fmha._spec.functions import CAPTURED
from fmha._spec.problem import Problem, Tensors
from fmha.backends._native_functions import _source
from fmha.backends._native_functions._analysis import Costs as Costs
from fmha.backends._native_functions._analysis import costs_of as costs_of
from fmha.backends._native_functions._analysis import numbers_of
from fmha.backends._programs import program_of, program_reasons
from fmha.native._compile import Unit

UNIT_WORD = "-function"  # It is in the name of every unit that has one.
_MOST_BYTES = 640  # Of pointers and numbers: what the launcher has left beside a kernel's buffers.
# Adds to one line of the L2 cache take turns, so a large call spreads them over copies of a small
# gradient. A call with fewer scores would lose more by clearing and summing those.
_CONTENDED_SCORES, _MOST_COPIES, _COPIED_ELEMENTS, _LINE_ELEMENTS = 1 << 22, 128, 1 << 18, 32
_SLOTS_RATE = 128 * 1750  # Of a multiprocessor, in a microsecond: its lanes times its clock.


class Function(NamedTuple):
    """What a unit is compiled for. A forward that only reports its largest scores has one too."""

    program: Program
    is_backward: bool = False
    reports_max_scores: bool = False

    @staticmethod
    def of(problem: Problem, direction: str) -> "Function | None":
        """None also for one that `function_reasons` refuses."""
        is_backward = direction == "backward"
        reports = problem.max_scores is not None and not is_backward
        if (problem.score_mod is None and not reports) or function_reasons(problem, direction):
            return None
        return Function(program_of(problem, direction).program, is_backward, reports)


def function_reasons(problem: Problem, direction: str) -> list[str]:
    if (function := problem.score_mod) is None:
        return []
    reasons = program_reasons(problem, direction) + [
        f"score_mod reads a tensor of {dtype_name(dtype)}, which it cannot generate code for"
        for dtype in dict.fromkeys(x.dtype for x in function.captured)
        if dtype not in _source.ITEMS
    ]
    if reasons:
        return reasons
    _, floats, integers = program_of(problem, direction)
    # Bounded as if all integers had 64 bits, with the four fields that any function may have.
    size = 8 * (len(function.captured) + len(integers) + 4) + 4 * len(floats)
    if size > _MOST_BYTES:
        return [f"score_mod's numbers and tensors take {size} bytes; needs at most {_MOST_BYTES}"]
    return []


def function_estimate(problem: Problem, direction: str, card: Card) -> Estimate:
    """What a score function adds to any op's time. The scale that it replaces took one slot."""
    if problem.score_mod is None or program_reasons(problem, direction):
        return Estimate(0.0, "arithmetic")
    call, slots = Extents.of(problem), costs_of(program_of(problem, direction).program).instructions
    rows = call.batch * call.queries * call.groups * call.heads
    scores = rows * min(call.mean_keys, call.visible_keys)
    return Estimate(scores * max(slots - 1, 0) / (_SLOTS_RATE * card.multiprocessors), "arithmetic")


def with_function(unit: Unit, function: Function | None) -> Unit:
    if function is None:
        return unit
    prelude = _source.struct_of(*function)
    name = unit.name if UNIT_WORD in unit.name else unit.name + UNIT_WORD
    return unit._replace(name=name, source=prelude + unit.source)


class Arguments(NamedTuple):
    """The fields of a ``ScoreFunction``, which follow a kernel's other buffers."""

    tensors: Sequence[str]
    numbers: bytes


def arguments_of(draft: Draft, function: Function | None) -> Arguments | None:
    """Call `finish_gradient` after the launches that are given these."""
    if function is None:
        return None
    problem, program = draft.problem, function.program
    bound = program_of(problem, "backward" if function.is_backward else "forward")
    tensors = [f"{CAPTURED}{number}" for number in range(len(program.dtypes))]
    tensors += ["max_scores"] * function.reports_max_scores
    wide, narrow = (
        [bound.integers[i] for i in numbers_of(program, kind)] for kind in (INT64, INT32)
    )
    if program.shares:
        copies, length = _copies(problem)
        if copies > 1 and "dcaptured_copies" not in draft.operands:
            draft.allocate("dcaptured_copies", (copies, length), torch.float32, zeroed=True)
        tensors.append("dcaptured_copies" if copies > 1 else "dcaptured")
        wide, narrow = [length, *wide], [copies - 1, *narrow]
    layout = f"{len(wide)}q{len(narrow)}i{len(bound.floats)}f"
    return Arguments(tensors, struct.pack(layout, *wide, *narrow, *bound.floats))


def finish_gradient(draft: Draft) -> None:
    if "dcaptured_copies" not in draft.operands:
        return
    length = draft.operands["dcaptured"].shape[0]

    def add_copies(tensors: Tensors) -> None:
        torch.sum(tensors["dcaptured_copies"][:, :length], 0, out=tensors["dcaptured"])

    draft.then(add_copies)
    draft.release("dcaptured_copies")


def gradient_bytes(problem: Problem) -> int:
    """Of a backward's workspace."""
    copies, length = _copies(problem)
    return 4 * copies * length * (copies > 1)


def _copies(problem: Problem) -> tuple[int, int]:
    """How many copies of "dcaptured" are added to, a power of two, and the length of each."""
    call, length = Extents.of(problem), problem.score_mod.starts[-1] if problem.score_mod else 0
    padded = length + -length % _LINE_ELEMENTS
    scores = call.batch * call.queries * call.groups * call.heads * call.max_keys
    if scores < _CONTENDED_SCORES or not 0 < 2 * padded <= _COPIED_ELEMENTS:
        return 1, length
    return min(1 << (_COPIED_ELEMENTS // padded).bit_length() - 1, _MOST_COPIES), padded
