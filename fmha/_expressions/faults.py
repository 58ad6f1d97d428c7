"""Which faults reach a result. A fault is an index outside its tensor, or an integer division by 0.

One does not count in the branch that a `where` leaves, nor beside an operand that settles an "and"
or an "or". So a function may guard a table by a test of its index.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from fmha._expressions.graph import BOOL, Node, needed

_T = TypeVar("_T")  # A condition: a tensor, or a program's node.


def counted_faults(
    nodes: Sequence[Node],
    result: int,
    own: Mapping[int, Sequence[_T]],
    value_of: Callable[[int], _T],
    apply: Callable[..., _T],
) -> list[_T]:
    """The result is faulty where any of these holds. `apply` takes "and", "or" and "not"."""
    found: dict[int, dict[object, _T]] = {}
    either = functools.partial(functools.reduce, functools.partial(apply, "or"))
    for number in needed(nodes, [result]):
        op, _, args, _ = node = nodes[number]
        faults: dict[object, _T] = {(number, i): x for i, x in enumerate(own.get(number, ()))}
        for place, operand in enumerate(args):
            if found[operand] and _is_optional(node, place):
                decider = args[0] if op == "where" else args[1 - place]
                is_used = value_of(decider)
                is_used = apply("not", is_used) if op == "or" or place == 2 else is_used
                is_used = either([is_used, *found[decider].values()])
                faults[number, place] = apply("and", is_used, either(found[operand].values()))
            else:
                faults |= found[operand]
        found[number] = faults
    return list(found[result].values())


def always_used(nodes: Sequence[Node]) -> list[Node]:
    """Those whose faults count at every score."""
    used = {len(nodes) - 1}
    for number, node in reversed(list(enumerate(nodes))):
        if number in used:
            used.update(x for place, x in enumerate(node.args) if not _is_optional(node, place))
    return [nodes[number] for number in sorted(used)]


def _is_optional(node: Node, place: int) -> bool:
    return place > 0 if node.op == "where" else node.op in ("and", "or") and node.kind == BOOL
