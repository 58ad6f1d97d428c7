"""Evaluates an expression and its derivatives with PyTorch, on whole tensors that broadcast."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fmha._expressions.derive import ONE, Rate, derivative
from fmha._expressions.faults import counted_faults
from fmha._expressions.graph import (
    ATEN,
    BOOL,
    FLOAT,
    INDICES,
    INT,
    Expression,
    Graph,
    Node,
    before_steps,
    needed,
)

Tensor = torch.Tensor
ByTensor = Mapping[int, Tensor]  # Something for some captured tensors, in the shape of each.
_RENAMED = {
    **{op: f"bitwise_{op}" for op in ("and", "or", "xor", "not")},
    **{f"shift_{side}": f"bitwise_{side}_shift" for side in ("left", "right")},
}


class Evaluation:
    """An expression at some scores. Each node is computed when it is first needed, and kept.

    `indices` are integer tensors for `INDICES`. Floats have the dtype of `scores`, but those
    `before_steps` have `step_dtype`.

    A gradient of 0 passes nothing on, whatever the derivative: a hidden score may lie where the
    function is not defined.
    """

    def __init__(
        self,
        expression: Expression,
        captured: Sequence[Tensor],
        indices: Sequence[Tensor],
        scores: Tensor | None = None,
        step_dtype: torch.dtype = torch.float32,
    ) -> None:
        self._graph, self._captured = Graph(expression.nodes), captured
        self._result, self._device = len(expression.nodes) - 1, indices[0].device
        self._inputs = dict(zip(INDICES, indices, strict=True), score=scores)
        self._stepping, self._step_dtype = before_steps(expression.nodes), step_dtype
        self._dtype = step_dtype if scores is None else scores.dtype
        self._score = self._graph.add("score", FLOAT)
        self._values: dict[int, Tensor] = {}
        self._places: dict[int, list[Tensor]] = {}  # Of each load.
        self._faults: dict[int, list[Tensor]] = collections.defaultdict(list)

    def value(self) -> Tensor:
        """A score is NaN where `faults` says so."""
        value = self._of(self._result)
        faults = self.faults() if value.is_floating_point() else None
        return value if faults is None else torch.where(faults, torch.nan, value.to(self._dtype))

    def faults(self) -> Tensor | None:
        """Where an index lies outside its tensor, or an integer is divided by 0, to any effect."""
        self._of(self._result)
        found = counted_faults(self._graph.nodes, self._result, self._faults, self._of, _apply)
        return functools.reduce(torch.logical_or, found) if found else None

    def rate(self, scores_rate: Tensor, rates: ByTensor, weights: Tensor) -> Tensor:
        """How fast the value changes, given how its inputs do. It is 0 where `weights` are."""
        return torch.where(weights == 0, 0, self._rate_of(self._result, scores_rate, rates))

    def pull_back(self, gradient: Tensor, totals: ByTensor) -> Tensor:
        """The gradient of the given scores. Those of captured tensors are added to `totals`."""
        return self._distribute(lambda partial: self._times(gradient, partial), totals)

    def pull_back_rate(
        self,
        gradient: Tensor,
        gradient_rate: Tensor,
        scores_rate: Tensor,
        rates: ByTensor,
        totals: ByTensor,
    ) -> Tensor:
        """The rate of change of all that `pull_back` gives."""

        def term(partial: Rate) -> Tensor:
            bend = torch.where(gradient == 0, 0, self._rate_of(partial, scores_rate, rates))
            return self._times(gradient_rate, partial) + gradient * bend

        return self._distribute(term, totals)

    def _distribute(self, term: Callable[[Rate], Tensor], totals: ByTensor) -> Tensor:
        for load in self._loads(totals):
            self._of(load)
            total = totals[self._graph.nodes[load].value]
            found = term(derivative(self._graph, self._result, load))
            if places := torch.broadcast_tensors(*self._places[load]):
                total.index_put_(places, found.sum_to_size(places[0].shape).to(total.dtype), True)
            else:
                total += found.sum()
        return term(derivative(self._graph, self._result, self._score))

    def _rate_of(self, node: Rate, scores_rate: Tensor, rates: ByTensor) -> Tensor:
        total = self._times(scores_rate, derivative(self._graph, node, self._score))
        for load in self._loads(rates):
            self._of(load)
            own = rates[self._graph.nodes[load].value][tuple(self._places[load])].to(self._dtype)
            total = total + self._times(own, derivative(self._graph, node, load))
        return total

    def _loads(self, tensors: ByTensor) -> list[int]:
        nodes = enumerate(self._graph.nodes)
        return [number for number, x in nodes if x.op == "load" and x.value in tensors]

    def _times(self, x: Tensor, factor: Rate) -> Tensor:
        if factor is None:
            return torch.zeros_like(x)
        return x if factor == ONE else torch.where(x == 0, 0, x * self._of(factor))

    def _of(self, result: int) -> Tensor:
        for number in needed(self._graph.nodes, [result]):
            if number not in self._values:
                self._values[number] = self._compute(number, self._graph.nodes[number])
        return self._values[result]

    def _compute(self, number: int, node: Node) -> Any:
        is_stepping = number in self._stepping
        real = self._step_dtype if is_stepping or node.kind == BOOL else self._dtype
        dtype = {BOOL: torch.bool, INT: torch.int64, FLOAT: real}[node.kind]
        if node.op in self._inputs:
            given: Any = self._inputs[node.op]
            return given if node.op == "score" else given.long()
        if node.op == "constant":
            # By float64, since torch.full refuses a number that overflows.
            wide = torch.float64 if node.kind == FLOAT else dtype
            full = torch.full((), node.value, dtype=wide, device=self._device)
            return full.to(self._dtype) if node.kind == FLOAT else full
        args = [self._values[i] for i in node.args]
        if node.op == "load":
            return self._load(number, self._captured[node.value], args).to(dtype)
        if node.kind == FLOAT or all(i in self._stepping for i in node.args):
            args = [x.to(real) if x.is_floating_point() else x for x in args]
        if node.op == "cast":
            return args[0].to(dtype)
        if node.op.startswith(ATEN):
            nodes = [self._graph.nodes[i] for i in node.args]
            given = [x.value if x.op == "constant" else y for x, y in zip(nodes, args, strict=True)]
            operator = getattr(torch.ops.aten, node.op.removeprefix(ATEN))
            return _differentiated(operator, given, node.value or ()).to(dtype)
        if node.op in ("floor_divide", "remainder"):
            self._faults[number].append(is_zero := args[1] == 0)
            args[1] = args[1].masked_fill(is_zero, 1)
        return _apply(node.op, *args)

    def _load(self, number: int, tensor: Tensor, indices: list[Tensor]) -> Tensor:
        places = self._places[number] = []
        for index, size in zip(indices, tensor.shape, strict=True):
            self._faults[number].append((index < -size) | (index >= size))
            place = torch.where(index < 0, index + size, index).clamp(0, size - 1)
            # An index of rank 0 would be read on the host.
            places.append(place if place.ndim else place[None])
        return tensor[tuple(places)]


def _apply(op: str, *operands: Tensor) -> Tensor:
    return getattr(torch, _RENAMED.get(op, op))(*operands)


def _differentiated(operator: Any, operands: list[Any], places: Sequence[int]) -> Tensor:
    if not places:
        return operator(*operands)
    shape = torch.broadcast_shapes(*(x.shape for x in operands if isinstance(x, Tensor)))
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    # The body of a custom operator runs with autograd shut out.
    with torch.inference_mode(False), exclude(keys.AutogradFunctionality, False):
        operands = [x.expand(shape).clone() if isinstance(x, Tensor) else x for x in operands]
        variables = [operands[place].requires_grad_() for place in places]
        result = operator(*operands)
        for x in variables:
            if not result.requires_grad:
                return torch.zeros_like(result)
            (result,) = torch.autograd.grad(
                result.sum(), x, create_graph=True, materialize_grads=True
            )
    return result.detach()
