"""An expression over one score and its indices, as a list of nodes."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

BOOL, INT, FLOAT = KINDS = "bool", "int", "float"  # In the order of promotion.
INDICES = ("batch", "head", "query", "key")
ATEN = "aten."  # Before the name of any other pointwise operator, which only PyTorch evaluates.
# Operands have the result's kind, but for `where`'s first, and those of comparisons and casts.
COMPARISONS = ("lt", "le", "eq", "ne")
OPERATIONS = frozenset({
    *("add", "sub", "mul", "neg", "abs", "minimum", "maximum", "where", "cast", *COMPARISONS),
    *("and", "or", "xor", "not", "floor_divide", "remainder", "shift_left", "shift_right"),
    *("div", "pow", "exp", "log", "log2", "tanh", "sqrt", "sin", "cos", "erf", "floor", "detach"),
})  # fmt: skip
_LEAVES = frozenset(("score", *INDICES, "constant", "load"))


class Node(NamedTuple):
    op: str
    kind: str
    args: tuple[int, ...] = ()  # Earlier nodes. Those of a load are its indices.
    # A constant's number; a load's captured tensor; the operands that an ATen operator has been
    # differentiated by.
    value: Any = None


class Expression(NamedTuple):
    """The last node is the result. It can be hashed, and holds no tensor."""

    nodes: tuple[Node, ...]

    def to_text(self) -> str:
        """Exported programs hold this, so its form is fixed. It has no comma or equals sign."""
        words = ((x.op, x.kind, "-" if x.value is None else x.value, *x.args) for x in self.nodes)
        return ";".join(" ".join(map(str, line)) for line in words)

    @staticmethod
    @functools.lru_cache(256)  # A compiled graph passes the text in every call.
    def from_text(text: str) -> "Expression":
        nodes: list[Node] = []
        for op, kind, word, *args in map(str.split, text.split(";")):
            if kind not in KINDS or not (op in OPERATIONS | _LEAVES or is_pointwise(op)):
                raise ValueError(f"A stored score_mod has the unknown operation {op} on {kind}.")
            value: Any = None
            if word != "-":
                value = _canonical(float(word)) if (op, kind) == ("constant", FLOAT) else int(word)
            nodes.append(Node(op, kind, tuple(map(int, args)), value))
        return Expression(tuple(nodes))


class Graph:
    """Nodes in the making. Each is known by its number, and equal ones are one."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.nodes = list(nodes)
        self._numbers = {node: number for number, node in enumerate(self.nodes)}

    def add(self, op: str, kind: str, args: Sequence[int] = (), value: Any = None) -> int:
        node = Node(op, kind, tuple(args), value)
        number = self._numbers.setdefault(node, len(self.nodes))
        if number == len(self.nodes):
            self.nodes.append(node)
        return number

    def apply(self, op: str, *args: int) -> int:
        """For operands that are promoted already."""
        return self.add(op, BOOL if op in COMPARISONS else self.nodes[args[-1]].kind, args)

    def constant(self, number: float, kind: str = FLOAT) -> int:
        value = _canonical(float(number)) if kind == FLOAT else int(number)
        return self.add("constant", kind, (), value)

    def include(self, expression: Expression, inputs: Mapping[str, int]) -> int:
        """Its result, with these nodes in place of the `inputs` of their names."""
        numbers: list[int] = []
        for op, kind, args, value in expression.nodes:
            operands = [numbers[i] for i in args]
            numbers.append(inputs[op] if op in inputs else self.add(op, kind, operands, value))
        return numbers[-1]

    def expression(self, result: int) -> Expression:
        return Expression(pruned(self.nodes, [result])[0])


def needed(nodes: Sequence[Node], results: Iterable[int]) -> list[int]:
    """The `results` and all that they are computed from, in order."""
    found = set(results)
    for number in range(max(found, default=-1), -1, -1):
        if number in found:
            found.update(nodes[number].args)
    return sorted(found)


def pruned(
    nodes: Sequence[Node], results: Iterable[int]
) -> tuple[tuple[Node, ...], dict[int, int]]:
    """The `needed` nodes, and the new number of each."""
    numbers = {old: new for new, old in enumerate(needed(nodes, results))}
    kept = (nodes[old] for old in numbers)
    return tuple(Node(*x[:2], tuple([numbers[i] for i in x.args]), x.value) for x in kept), numbers


def before_steps(nodes: Sequence[Node]) -> set[int]:
    """The nodes that come from indices alone, and are later compared or rounded to a whole number.

    T5's buckets are such. Their last bit decides a whole step, so every backend computes them as
    written, in float32.
    """
    has_score: list[bool] = []
    for node in nodes:
        has_score.append(node.op == "score" or any(has_score[i] for i in node.args))
    stepping = (
        node.args
        for node, is_moving in zip(nodes, has_score, strict=True)
        if not is_moving and (node.op == "floor" or node.kind != FLOAT)
    )
    return set(needed(nodes, (i for args in stepping for i in args)))


def kind_of(dtype: torch.dtype) -> str:
    return FLOAT if dtype.is_floating_point else BOOL if dtype == torch.bool else INT


def is_pointwise(op: str) -> bool:
    name = op.removeprefix(ATEN)
    packet: Any = getattr(torch.ops.aten, name, None)
    if name == op or name.endswith("_") or not hasattr(packet, "overloads"):
        return False
    return any(torch.Tag.pointwise in getattr(packet, x).tags for x in packet.overloads())


def _canonical(number: float) -> float:
    """Tuples that hold a NaN are equal only if it is the same object."""
    return math.nan if math.isnan(number) else number
