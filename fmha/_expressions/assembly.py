"""Builds a program's nodes, and follows the range of each integer to choose its width."""

import ctypes
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fmha._expressions.graph import BOOL, COMPARISONS, FLOAT, Graph
from fmha._expressions.program import INT32, INT64, Varies

Range = tuple[int, int]  # The least and the greatest.
ANY: Range = -(2**63), 2**63 - 1
_NARROW: Range = -(2**31), 2**31 - 1
# Each takes its extremes at corners of the operands' ranges.
_BY_CORNERS: dict[str, Callable[..., int]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg")},
    **{"minimum": min, "maximum": max, "not": operator.invert},
    **{"shift_left": operator.lshift, "shift_right": operator.rshift},
}


class Facts(NamedTuple):
    inputs: frozenset[str] = frozenset()  # Among "product", "query" and "key".
    # How much the value grows when the query and the key both advance by 1, if that is known.
    lean: int | None = 0
    range: Range = ANY

    @property
    def varies(self) -> Varies:
        if "product" in self.inputs:
            return Varies.SCORE
        if len(self.inputs) == 2:
            return Varies.DIAGONAL if self.lean == 0 else Varies.PAIR
        return Varies[next(iter(self.inputs), "nothing").upper()]


class Assembly:
    """Ranges hold for positions inside a sequence. Elsewhere a result may be anything."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.facts: dict[int, Facts] = {}
        self._uses = itertools.count()

    def kind(self, node: int) -> str:
        return self.graph.nodes[node].kind

    def range(self, node: int) -> Range:
        return self.facts[node].range

    def known(self, node: int) -> Any:
        """Its value if it is a `number`, or else None."""
        op, _, _, value = self.graph.nodes[node]
        return value[0] if op == "number" else None

    def input(self, name: str, count: int = 0) -> int:
        if name == "product":
            return self._add(name, FLOAT, (), None, Facts(frozenset([name]), None))
        moves = name in ("query", "key")
        facts = Facts(frozenset([name] * moves), int(moves), (0, max(count - 1, 0)))
        return self._add(name, INT32, (), None, facts)

    def number(self, value: float, kind: str | None = None) -> int:
        """A node of its own for each use, so that equal numbers give the same form as others."""
        if isinstance(value, int):
            facts, kind = Facts(range=(value, value)), kind or _width((value, value))
        else:
            facts, kind = Facts(), FLOAT
        return self._add("number", kind, (), (value, next(self._uses)), facts)

    def literal(self, value: float, kind: str) -> int:
        return self._add("literal", kind, (), value, Facts(range=(value == 1, value == 1)))

    def load(self, tensor: int, kind: str, offset: int, last: int, values: Range) -> int:
        args = offset, self.number(last, self.kind(offset))
        return self._add("load", kind, args, tensor, self._facts_of(args)._replace(range=values))

    def cast(self, node: int, kind: str) -> int:
        if self.kind(node) == kind:
            return node
        if (value := self.known(node)) is not None and isinstance(value, int) and kind != FLOAT:
            return self.number(value, kind)
        facts = self.facts[node]
        if FLOAT in (kind, self.kind(node)):
            facts = self._facts_of([node])
        return self._add("cast", kind, (node,), None, facts)

    def apply(self, op: str, *args: int, within: Range = ANY) -> int:
        """Widens integer operands as the result needs. The caller knows it to lie `within`."""
        ahead, operands = (args[:1], args[1:]) if op == "where" else ((), args)
        kinds, facts = [self.kind(x) for x in operands], self._facts_of(args)
        if kinds[0] in (BOOL, FLOAT):
            kind = BOOL if op in COMPARISONS else kinds[0]
            values = (0, 1) if kind == BOOL else ANY
            return self._add(op, kind, args, None, facts._replace(range=values))
        low, high = _range_of(op, [self.range(x) for x in operands])
        values = max(low, within[0]), min(high, within[1])
        kind = INT64 if INT64 in kinds else _width(values)
        if op.startswith("shift") and self.range(args[1])[1] > 31:
            kind = INT64
        facts = facts._replace(range=values, lean=self._lean(op, args, facts.lean))
        args = (*ahead, *(self.cast(x, kind) for x in operands))
        if op in COMPARISONS:
            return self._add(op, BOOL, args, None, facts)
        return self.cast(self._add(op, kind, args, None, facts), _width(values))

    def _add(self, op: str, kind: str, args: Sequence[int], value: Any, facts: Facts) -> int:
        node = self.graph.add(op, kind, args, value)
        self.facts.setdefault(node, facts)
        return node

    def _facts_of(self, args: Sequence[int]) -> Facts:
        given = [self.facts[x] for x in args]
        inputs = frozenset[str]().union(*(x.inputs for x in given))
        return Facts(inputs, 0 if all(x.lean == 0 for x in given) else None)

    def _lean(self, op: str, args: Sequence[int], otherwise: int | None) -> int | None:
        leans = [self.facts[x].lean for x in args]
        if None not in leans and op in ("add", "sub", "neg"):
            return _BY_CORNERS[op](*leans)
        factors = [x for x in map(self.known, args) if x is not None]
        if None not in leans and op == "mul" and factors:
            return factors[0] * sum(x or 0 for x in leans)
        return otherwise


def as_float32(number: float) -> float:
    return ctypes.c_float(number).value


def is_normal(number: float) -> bool:
    """Whether it keeps all its digits in float32."""
    return math.isfinite(as_float32(number)) and abs(number) >= 2.0**-126


def _width(values: Range) -> str:
    return INT32 if _NARROW[0] <= values[0] and values[1] <= _NARROW[1] else INT64


def _range_of(op: str, ranges: Sequence[Range]) -> Range:
    lows, highs = zip(*ranges, strict=True)
    low, high = min(lows), max(highs)
    if op in COMPARISONS:
        return 0, 1
    if op in _BY_CORNERS:
        corners = [_BY_CORNERS[op](*corner) for corner in itertools.product(*ranges)]
        low, high = min(corners), max(corners)
    elif op == "abs":
        low, high = max(low, -high, 0), max(high, -low)
    elif op == "quotient":
        high = max(highs[0], -lows[0])
        low = 0 if low >= 0 else -high
    elif op == "and" and max(lows) >= 0:
        low, high = 0, min(top for bottom, top in ranges if bottom >= 0)
    elif op != "where":  # Bitwise.
        high = (1 << max(high, ~low).bit_length()) - 1
        low = 0 if low >= 0 else ~high
    return (low, high) if ANY[0] <= low and high <= ANY[1] else ANY
