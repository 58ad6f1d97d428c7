"""From an expression to the `Program` for one call's sizes."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from fmha._expressions.assembly import ANY, Assembly, as_float32, is_normal
from fmha._expressions.derive import ONE, derivative
from fmha._expressions.faults import counted_faults
from fmha._expressions.graph import (
    BOOL,
    FLOAT,
    INDICES,
    INT,
    Expression,
    Graph,
    Node,
    before_steps,
    needed,
    pruned,
)
from fmha._expressions.program import INT32, INT64, BoundProgram, Program, Share, Varies


class Captured(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    start: int | None  # Of its gradient in "dcaptured", if it is owed one.


@functools.lru_cache(256)  # Each op asks, for its reasons, its estimate and its plan.
def lower(
    expression: Expression,
    captured: tuple[Captured, ...],
    counts: tuple[int, ...],
    scale: float,
    softcap: float | None,
    is_coarse: bool,
    is_backward: bool,
) -> BoundProgram:
    """`counts` bound the `INDICES`. With `is_coarse`, the weights are about to have 16 bits."""
    graph, result = _after_softcap(expression, softcap)
    stepping = before_steps(graph.nodes)
    lowering = _Lowering(graph, captured, dict(zip(INDICES, counts, strict=True)), scale)
    lowering.exact, lowering.is_coarse = stepping, is_coarse
    score, slope, shares = lowering.guarded(result), None, []
    if is_backward:
        slope = lowering.rate(result, graph.add("score", FLOAT))
        for number, node in enumerate(graph.nodes.copy()):
            is_owed = node.op == "load" and captured[node.value].start is not None
            if is_owed and derivative(graph, result, number) is not None:
                shares.append(Share(lowering.place(number), lowering.rate(result, number)))
    return _bound(lowering.to, tuple(x.dtype for x in captured), score, slope, shares)


def _after_softcap(expression: Expression, softcap: float | None) -> tuple[Graph, int]:
    graph = Graph()
    score = graph.add("score", FLOAT)
    if softcap is not None:
        cap = graph.constant(softcap)
        score = graph.apply("mul", graph.apply("tanh", graph.apply("div", score, cap)), cap)
    return graph, graph.include(expression, {"score": score})


def _bound(
    assembly: Assembly, dtypes: Any, score: int, slope: int | None, shares: Sequence[Share]
) -> BoundProgram:
    results = [x for x in (score, slope, *(x for share in shares for x in share)) if x is not None]
    kept, numbers = pruned(assembly.graph.nodes, results)
    floats: list[Any] = []
    integers: list[Any] = []
    nodes = []
    for node in kept:
        if node.op == "number":
            values = floats if node.kind == FLOAT else integers
            values.append(node.value[0])
            node = node._replace(value=len(values) - 1)
        nodes.append(node)
    new: Any = {**numbers, None: None}
    program = Program(
        tuple(nodes),
        tuple(assembly.facts[old].varies for old in numbers),
        dtypes,
        new[score],
        new[slope],
        tuple(Share(new[place], new[factor]) for place, factor in shares),
    )
    return BoundProgram(program, tuple(map(as_float32, floats)), tuple(integers))


class _Lowering:
    exact: set[int]  # The expression's nodes that are computed as written.
    is_coarse: bool

    def __init__(
        self, graph: Graph, captured: Sequence[Captured], counts: Mapping[str, int], scale: float
    ) -> None:
        self.to = Assembly()
        self._graph, self._captured, self._counts, self._scale = graph, captured, counts, scale
        self._lowered: dict[int, int] = {}
        self._indices: dict[int, list[int]] = {}  # Of each load, inside its tensor.
        self._faults: dict[int, list[int]] = {}  # Of each node.
        self._new_faults: list[int] = []  # Of the one that is being lowered.

    def guarded(self, result: int) -> int:
        """The result, or NaN where an index is outside its tensor or a divisor is 0."""
        to, score = self.to, self._of(result)
        counted = counted_faults(self._graph.nodes, result, self._faults, self._of, to.apply)
        nan, zero = to.literal(math.nan, FLOAT), to.literal(0, FLOAT)
        for varies in Varies:  # Added apart, so that each kind is found only as often as it varies.
            if faults := [x for x in counted if to.facts[x].varies == varies]:
                is_faulty = functools.reduce(functools.partial(to.apply, "or"), faults)
                score = to.apply("add", score, to.apply("where", is_faulty, nan, zero))
        return score

    def rate(self, result: int, variable: int) -> int | None:
        found = derivative(self._graph, result, variable)
        if found is None:
            return self.to.literal(0, FLOAT)
        return None if found == ONE else self._of(found)

    def place(self, load: int) -> int:
        shape, _, _, start = self._captured[self._graph.nodes[load].value]
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        offset = self._offset(self._indices[load], strides)
        return self.to.apply("add", offset, self.to.number(start or 0))

    def _of(self, result: int) -> int:
        for number in needed(self._graph.nodes, [result]):
            if number not in self._lowered and self._graph.nodes[number].op != "constant":
                self._faults[number] = self._new_faults = []
                self._lowered[number] = self._lower(number, self._graph.nodes[number])
        return self._operand(result)

    def _operand(self, number: int) -> int:
        op, kind, _, value = self._graph.nodes[number]
        if op != "constant":
            return self._lowered[number]
        return self.to.literal(value, BOOL) if kind == BOOL else self.to.number(value)

    def _lower(self, number: int, node: Node) -> int:
        to, op, args = self.to, node.op, [self._operand(i) for i in node.args]
        if op == "score":
            return to.apply("mul", to.input("product"), to.number(float(self._scale)))
        if op in INDICES:
            return to.input(op, self._counts[op])
        if op == "load":
            return self._load(number, node, args)
        if op == "detach":
            return args[0]
        if op == "cast":
            whole = INT32 if to.kind(args[0]) == BOOL else INT64
            return to.cast(args[0], whole if node.kind == INT else FLOAT)
        if op in ("floor_divide", "remainder"):
            return self._divide(op, *args)
        if op.startswith("shift"):
            return self._shift(op, *args)
        if node.kind == FLOAT and number not in self.exact:
            return self._quickly(op, *args)
        return to.apply(op, *args)

    def _quickly(self, op: str, *args: int) -> int:
        """Within a few roundings, or within those of a 16-bit weight."""
        to, x, y = self.to, args[0], args[-1]
        if op == "mul":
            return self._product(x, y)
        if op == "div" and (divisor := to.known(y)) and is_normal(1 / divisor):
            return self._product(x, to.number(1 / divisor))
        if op in ("add", "sub") and (fused := self._fused(op, x, y)) is not None:
            return fused
        if op == "pow" and (base := to.known(x)) is not None and 0 < base < math.inf:
            if self.is_coarse:
                return to.apply("fast_exp2", self._product(y, to.number(math.log2(base))))
            return to.apply("exp", self._product(y, to.number(math.log(base))))
        if self.is_coarse:
            if op == "div":
                return to.apply("mul", x, to.apply("fast_reciprocal", y))
            if op == "exp":
                return to.apply("fast_exp2", self._product(x, to.number(math.log2(math.e))))
            if op == "log":
                return self._product(to.apply("fast_log2", x), to.number(math.log(2)))
            # Off the score, it is rarely computed for each pair, and may be a large term.
            if op == "tanh" and to.facts[x].varies == Varies.SCORE:
                return to.apply("fast_tanh", x)
        return to.apply(op, *args)

    def _product(self, x: int, y: int) -> int:
        """Constant factors are multiplied here, and one is always the last operand."""
        to = self.to
        x, y = (y, x) if to.known(x) is not None else (x, y)
        inner, factor = to.graph.nodes[x], to.known(y)
        if factor is not None:
            own = to.known(inner.args[1] if inner.op == "mul" else x)
            if own is not None and is_normal(own * factor):
                both = to.number(own * factor)
                return to.apply("mul", inner.args[0], both) if inner.op == "mul" else both
        return to.apply("mul", x, y)

    def _fused(self, op: str, x: int, y: int) -> int | None:
        """With the product that varies most, unless that is found less often than the sum."""
        to, nodes = self.to, self.to.graph.nodes
        if nodes[y].op == "mul" and to.facts[y].varies >= to.facts[x].varies:
            a, b = nodes[y].args
            return to.apply("fma", to.apply("neg", a) if op == "sub" else a, b, x)
        if nodes[x].op == "mul" and to.facts[x].varies >= to.facts[y].varies:
            return to.apply("fma", *nodes[x].args, to.apply("neg", y) if op == "sub" else y)
        return None

    def _load(self, number: int, node: Node, given: list[int]) -> int:
        shape, strides, dtype, _ = self._captured[node.value]
        indices = self._indices[number] = [*map(self._inside, given, shape)]
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        kind, values = node.kind, (0, 1) if node.kind == BOOL else ANY
        if kind == INT:
            limits = torch.iinfo(dtype)
            kind, values = INT64 if limits.bits == 64 else INT32, (limits.min, limits.max)
        offset = self.to.cast(self._offset(indices, strides), INT32 if last < 2**31 else INT64)
        return self.to.load(node.value, kind, offset, last, values)

    def _inside(self, index: int, size: int) -> int:
        """A negative index counts from the end."""
        to, (low, high) = self.to, self.to.range(index)
        if low < 0:
            is_negative = to.apply("lt", index, to.literal(0, INT32))
            from_end = to.apply("add", index, to.number(size))
            within = min(low + size, 0), max(high, size - 1)
            index = to.apply("where", is_negative, from_end, index, within=within)
        inside = self._clamped(index, size - 1)
        if inside != index:
            self._new_faults.append(to.apply("ne", inside, index))
        return inside

    def _clamped(self, x: int, most: int) -> int:
        if self.to.range(x)[0] < 0:
            x = self.to.apply("maximum", x, self.to.literal(0, INT32))
        if self.to.range(x)[1] > most:
            x = self.to.apply("minimum", x, self.to.number(most))
        return x

    def _offset(self, indices: Sequence[int], strides: Sequence[int]) -> int:
        """Summed from the terms that vary least."""
        to = self.to
        terms = [
            index
            if axis == len(strides) and stride == 1
            else to.apply("mul", index, to.number(stride))
            for axis, (index, stride) in enumerate(zip(indices, strides, strict=True), 1)
        ]
        terms.sort(key=lambda x: to.facts[x].varies)
        return functools.reduce(functools.partial(to.apply, "add"), terms or [to.literal(0, INT32)])

    def _shift(self, op: str, x: int, count: int) -> int:
        """As in PyTorch, a count outside 0 to 63 shifts every bit out."""
        to = self.to
        if (inside := self._clamped(count, 63)) == count:
            return to.apply(op, x, count)
        emptied = to.literal(0, INT32) if op == "shift_left" else to.apply(op, x, to.number(63))
        return to.apply("where", to.apply("eq", inside, count), to.apply(op, x, inside), emptied)

    def _divide(self, op: str, x: int, y: int) -> int:
        to, divisor, (low, high) = self.to, self.to.known(y), self.to.range(x)
        if divisor is None or divisor <= 0:
            return self._divide_slowly(op, x, y)
        if divisor & divisor - 1 == 0:
            if op == "remainder":
                return to.apply("and", x, to.number(divisor - 1))
            return to.apply("shift_right", x, to.number(divisor.bit_length() - 1))
        below = min(low // divisor, 0)
        if high - below * divisor >= 2**31 or divisor >= 2**31:
            return self._divide_slowly(op, x, y)
        # Below 2^31, a product with this rounded reciprocal errs by less than 1 / divisor.
        shift = 31 + divisor.bit_length()
        raised = to.apply("sub", x, to.number(below * divisor)) if below else x
        scaled = to.apply("mul", raised, to.number(2**shift // divisor + 1, INT64))
        quotient = to.apply("shift_right", scaled, to.number(shift, INT64))
        if op == "floor_divide":
            return to.apply("add", quotient, to.number(below)) if below else quotient
        multiple = to.apply("mul", quotient, to.number(divisor))
        return to.apply("sub", raised, multiple, within=(0, divisor - 1))

    def _divide_slowly(self, op: str, x: int, y: int) -> int:
        to = self.to
        zero, one, (low, high) = to.literal(0, INT32), to.literal(1, INT32), to.range(y)
        is_zero = to.apply("eq", y, zero)
        if low <= 0 <= high:
            self._new_faults.append(is_zero)
        y = to.apply("where", is_zero, one, y)
        quotient = to.apply("quotient", x, y)
        rest = to.apply("sub", x, to.apply("mul", quotient, y))
        is_opposed = to.apply("ne", to.apply("lt", rest, zero), to.apply("lt", y, zero))
        overshoots = to.apply("and", is_opposed, to.apply("ne", rest, zero))
        if op == "floor_divide":
            return to.apply("sub", quotient, to.cast(overshoots, INT32))
        within = min(low + 1, 0), max(high - 1, 0)
        return to.apply("where", overshoots, to.apply("add", rest, y), rest, within=within)
