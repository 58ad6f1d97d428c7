"""What a program costs a kernel whose lanes hold fragments."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from fmha._expressions.graph import needed
from fmha._expressions.program import INT32, INT64, Program, Varies

# What is spelled where it is used, and so takes no register of its own.
LEAVES = frozenset(("number", "literal", "query", "key", "product"))
_AFFINE = LEAVES | {"add", "sub", "neg", "mul", "cast"}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}
_LONGEST_STEP = 4
_BRIEF_SLOTS = 12
# About how many issue slots an operation takes, where that is not one.
_SLOTS = {
    **dict.fromkeys((*LEAVES, "neg", "abs"), 0),
    **dict.fromkeys(("fast_exp2", "fast_tanh", "fast_reciprocal", "load"), 4),
    **dict.fromkeys(("fast_log2", "div", "sqrt", "exp"), 10),
    **dict.fromkeys(("log", "log2", "tanh", "erf", "quotient"), 25),
    **dict.fromkeys(("pow", "sin", "cos"), 60),
}
# A lane has two rows, and about half as many columns or diagonals as scores.
_OFTEN = {Varies.KEY: 0.5, Varies.DIAGONAL: 0.5, Varies.PAIR: 1.0, Varies.SCORE: 1.0}


class Costs(NamedTuple):
    instructions: float  # For each score.
    # The registers for each column of a lane that hold what a score needs, where columns are keys
    # and where they are queries.
    words_by_key: int
    words_by_query: int
    keeps_products: bool  # A backward holds a register for each score until it has the gradient.


@functools.lru_cache(256)
def costs_of(program: Program) -> Costs:
    nodes, varies = program.nodes, program.varies
    widths = [2 if node.kind == INT64 else 1 for node in nodes]
    instructions = sum(
        _SLOTS.get(node.op, 1) * width * _OFTEN.get(level, 0.0)
        for node, level, width in zip(nodes, varies, widths, strict=True)
    )
    instructions += 3 * len(program.shares)
    read = inputs_of(program, [program.score], (Varies.PAIR, Varies.SCORE))
    by_key, by_query = (
        sum(widths[i] for i in read if varies[i] in (axis, Varies.DIAGONAL))
        for axis in (Varies.KEY, Varies.QUERY)
    )
    later = [program.slope, *(x for share in program.shares for x in share)]
    keeps = any(x is not None and varies[x] is Varies.SCORE for x in later)
    return Costs(instructions, by_key, by_query, keeps)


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


@functools.lru_cache(256)
def runs_of(program: Program) -> dict[int, tuple[int, int]]:
    """The loads of neighbouring elements, with their offset's growth by query and by key."""
    rates: dict[int, tuple[int, int]] = {}
    runs = {}
    for number, (op, kind, args, _) in enumerate(program.nodes):
        if not program.varies[number] or op in ("query", "key"):
            rates[number] = int(op == "query"), int(op == "key")
        elif op in _SIGNS and kind == INT32 and all(x in rates for x in args):
            terms = list(zip(_SIGNS[op], args, strict=True))
            by_query, by_key = (sum(sign * rates[x][i] for sign, x in terms) for i in (0, 1))
            if max(abs(by_query), abs(by_key)) <= _LONGEST_STEP:
                rates[number] = by_query, by_key
        elif op == "load" and args[0] in rates and program.varies[number] < Varies.PAIR:
            runs[number] = rates[args[0]]
    return runs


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
