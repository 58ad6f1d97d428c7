"""Derivatives of expressions, as more nodes of the same graph."""

import math

from fmha._expressions.graph import ATEN, FLOAT, Graph, Node, needed

# A rate is a node, None for 0, or this for 1. Those two follow from the expression's form, and not
# from its constants, so new numbers give a derivative of the same form.
ONE = -1
Rate = int | None


def derivative(graph: Graph, result: Rate, variable: int) -> Rate:
    """Of the node `result`, by the node `variable`: the score, or a load."""
    if result is None or result == ONE:
        return None
    rates: dict[int, Rate] = {variable: ONE}
    rules = _Rules(graph)
    for number in needed(graph.nodes, [result]):
        node = graph.nodes[number]
        given = [rates.get(i) for i in node.args]
        if number != variable and node.kind == FLOAT and any(x is not None for x in given):
            rates[number] = rules.rate(number, node, given)
    return rates.get(result)


def as_node(graph: Graph, rate: Rate) -> int:
    return graph.constant(rate is not None) if rate is None or rate == ONE else rate


class _Rules:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def rate(self, number: int, node: Node, rates: list[Rate]) -> Rate:
        graph, apply, op = self._graph, self._graph.apply, node.op
        if op in ("floor", "detach"):
            return None
        if op == "where":  # It selects, so that a NaN on the side not taken does no harm.
            return apply("where", node.args[0], *(as_node(graph, x) for x in rates[1:]))
        if op in ("minimum", "maximum"):
            x, y = node.args if op == "minimum" else node.args[::-1]
            first, second = (as_node(graph, rate) for rate in rates)
            mean = apply("mul", apply("add", first, second), graph.constant(0.5))
            either = apply("where", apply("lt", x, y), first, second)
            return apply("where", apply("eq", x, y), mean, either)
        total: Rate = None
        for place, rate in enumerate(rates):
            if rate is not None:
                term = self._term(number, node, place, rate)
                both = () if total is None else (as_node(graph, total), as_node(graph, term))
                total = apply("add", *both) if both else term
        return total

    def _term(self, number: int, node: Node, place: int, rate: int) -> int:
        """What the operand at `place` contributes."""
        graph, op = self._graph, node.op
        if op == "add" or (op, place) == ("sub", 0):
            return rate
        if op in ("sub", "neg"):
            return graph.constant(-1) if rate == ONE else graph.apply("neg", rate)
        if (op, place) == ("div", 0):
            return graph.apply("div", as_node(graph, rate), node.args[1])
        factor = self._partial(number, node, place)
        return factor if rate == ONE else graph.apply("mul", factor, rate)

    def _partial(self, y: int, node: Node, place: int) -> int:
        apply, constant, x = self._graph.apply, self._graph.constant, node.args[0]
        match node.op:
            case "mul":
                return node.args[1 - place]
            case "div":
                return apply("neg", apply("div", y, node.args[1]))
            case "abs":
                negative = apply("where", apply("lt", x, constant(0)), constant(-1), constant(0))
                return apply("where", apply("lt", constant(0), x), constant(1), negative)
            case "pow" if place == 0:
                lower = apply("pow", x, apply("sub", node.args[1], constant(1)))
                slope = apply("mul", node.args[1], lower)
                return apply("where", apply("eq", node.args[1], constant(0)), constant(0), slope)
            case "pow":
                slope = apply("mul", y, apply("log", x))
                return apply("where", apply("eq", x, constant(0)), constant(0), slope)
            case "exp":
                return y
            case "log":
                return apply("div", constant(1), x)
            case "log2":
                return apply("div", constant(math.log2(math.e)), x)
            case "tanh":
                return apply("sub", constant(1), apply("mul", y, y))
            case "sqrt":
                return apply("div", constant(0.5), y)
            case "sin":
                return apply("cos", x)
            case "cos":
                return apply("neg", apply("sin", x))
            case "erf":
                bell = apply("exp", apply("neg", apply("mul", x, x)))
                return apply("mul", bell, constant(2 / math.sqrt(math.pi)))
        assert node.op.startswith(ATEN), node.op
        return self._graph.add(node.op, FLOAT, node.args, (*(node.value or ()), place))
