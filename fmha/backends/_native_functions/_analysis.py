"""What a program costs a kernel whose lanes hold fragments."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from fmha._expressions.graph import needed
from fmha._expressions.program import INT64, Program, Varies

# What is spelled where it is used, and so takes no register of its own.
LEAVES = frozenset(("number", "literal", "query", "key", "product"))
_AFFINE = LEAVES | {"add", "sub", "neg", "mul", "cast"}
_FETCH_SLOTS = 3  # A shuffle also waits for shared memory, which the products keep busy.
_BRIEF_SLOTS = 12
# About how many issue slots an operation takes, where that is not one.
_SLOTS = {
    **dict.fromkeys((*LEAVES, "neg", "abs"), 0),
    **dict.fromkeys(("fast_exp2", "fast_tanh", "fast_reciprocal", "load"), 4),
    **dict.fromkeys(("fast_log2", "div", "sqrt", "exp"), 10),
    **dict.fromkeys(("log", "log2", "tanh", "erf", "quotient"), 25),
    **dict.fromkeys(("pow", "sin", "cos"), 60),
}
# For each score of a lane: its columns or its diagonals, and those that it evaluates for its warp.
_OWN_SHARE, _DEALT_SHARE = 0.5, 0.1
BY_SCORE, MOVING = (Varies.PAIR, Varies.SCORE), tuple(Varies)[1:]


class Costs(NamedTuple):
    instructions: float  # For each score.
    # The registers for each column of a lane that hold what a score needs, where columns are keys
    # and where they are queries.
    words_by_key: int
    words_by_query: int
    keeps_products: bool  # A backward holds a register for each score until it has the gradient.


@functools.lru_cache(256)
def costs_of(program: Program) -> Costs:
    varies, rates = program.varies, rates_of(program)
    read = inputs_of(program, [program.score, *rates], BY_SCORE)
    parts = {level: [x for x in read if varies[x] is level] for level in MOVING}
    instructions = _slots(program, [program.score, *rates], BY_SCORE)
    for part in parts[Varies.KEY], parts[Varies.DIAGONAL]:
        slots = _slots(program, part)
        if is_costly(program, part):
            instructions += _DEALT_SHARE * slots + _OWN_SHARE * _words(program, part)
        else:
            instructions += _OWN_SHARE * slots
    for place, _ in program.shares:
        often = 1 if varies[place] in BY_SCORE else _DEALT_SHARE
        instructions += 3 + often * _slots(program, [place])
    by_key, by_query = (
        _words(program, parts[axis] + parts[Varies.DIAGONAL]) for axis in (Varies.KEY, Varies.QUERY)
    )
    later = [program.slope, *(x for share in program.shares for x in share)]
    keeps = any(x is not None and varies[x] is Varies.SCORE for x in later)
    return Costs(instructions, by_key, by_query, keeps)


def _words(program: Program, numbers: Iterable[int]) -> int:
    return sum(2 if program.nodes[x].kind == INT64 else 1 for x in numbers)


def _slots(program: Program, results: Iterable[int], levels: Iterable[Varies] = MOVING) -> float:
    own = own_nodes(program, results, levels)
    return sum(_SLOTS.get(program.nodes[x].op, 1) * _words(program, [x]) for x in own)


def own_nodes(program: Program, results: Iterable[int], levels: Iterable[Varies]) -> list[int]:
    """In order, the nodes of these `levels` that `results` reach through no other level."""
    own, wanted, levels = [], set(results), set(levels)
    for number in reversed(range(len(program.nodes))):
        node = program.nodes[number]
        if number in wanted and program.varies[number] in levels and node.op not in LEAVES:
            own.append(number)
            wanted.update(node.args)
    return own[::-1]


def inputs_of(program: Program, results: Iterable[int], levels: Iterable[Varies]) -> set[int]:
    """What `results` and their `own_nodes` take from other levels."""
    own = own_nodes(program, results := list(results), levels)
    read = {*results, *(x for number in own for x in program.nodes[number].args)} - set(own)
    return {x for x in read if program.nodes[x].op not in LEAVES}


def is_scattered(program: Program, place: int) -> bool:
    """Whether neighbouring positions may well share a place, as those in one bucket do."""
    moving = (x for x in needed(program.nodes, [place]) if program.varies[x])
    return any(program.nodes[x].op not in _AFFINE for x in moving)


def is_costly(program: Program, part: Sequence[int]) -> bool:
    """Whether a lane had better fetch these values from another than evaluate them."""
    return _slots(program, part) > _FETCH_SLOTS * _words(program, part)


def rates_of(program: Program) -> list[int]:
    """The derivatives that a backward evaluates for each score."""
    return [x for x in (program.slope, *(x.factor for x in program.shares)) if x is not None]


def is_brief(program: Program) -> bool:
    """Whether what needs no score has loads, and takes about as long as to start those."""
    nodes = [
        x for x, level in zip(program.nodes, program.varies, strict=True) if level < Varies.PAIR
    ]
    slots = sum(_SLOTS.get(x.op, 1) for x in nodes)
    return any(x.op == "load" for x in nodes) and slots <= _BRIEF_SLOTS


def numbers_of(program: Program, kind: str) -> list[int]:
    """Which of a `BoundProgram`'s integers, or floats, are of this kind."""
    return [node.value for node in program.nodes if node.op == "number" and node.kind == kind]
