"""Carries a score function through Dynamo, which cannot follow torch.fx's proxies.

Dynamo is given the function on tensors of rank 0, followed by the operator, as the body of a
higher-order operator. It guards on what the function reads, and lifts the tensors that it captures.
When the graph is traced further or run, the body is run on proxies, and leaves only the operator.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.base_hop import BaseHOP
from torch.overrides import TorchFunctionMode

from fmha._call.schema import from_arguments, to_arguments
from fmha._expressions.graph import INDICES
from fmha._spec.functions import ScoreFunction
from fmha._spec.problem import Tensors
from fmha._spec.request import Request

Tensor = torch.Tensor
_NAME = "fmha_with_score_function"
# The operator is also given the function's inputs and its result, so that they can be found again.
*_INPUTS, _RESULT = _MARKED = tuple(f"function_{x}" for x in ("score", *INDICES, "result"))


def call(
    operator: Callable[..., Any], leading: Sequence[str], request: Request, tensors: Tensors
) -> Any:
    """`request` still holds the user's function."""
    from fmha._call.dynamo import allow_aliases

    allow_aliases(_NAME)
    numbers, query = dict(request.numbers), tensors["q"]
    function = numbers.pop("score_mod")
    request = request._replace(numbers=tuple(numbers.items()))

    def apply(*inputs: Tensor) -> Any:
        with _IndexAxisByAxis():
            return function(*inputs)

    def body(*inputs: Tensor) -> Any:
        if not torch.compiler.is_dynamo_compiling():  # It gave up on the function.
            traced = ScoreFunction.traced(function, query.device)
            return operator(*_arguments(request, tensors, traced, leading))
        # To Dynamo, entering a mode is a side effect.
        result = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(
            apply, *inputs
        )
        result = result if isinstance(result, Tensor) else torch.full_like(inputs[0], result)
        marked = dict(zip(_MARKED, (*inputs, result), strict=True))
        return operator(*to_arguments(request, tensors | marked, leading))

    dtypes = torch.float32, *[torch.int32] * len(INDICES)
    inputs = [torch.zeros((), dtype=dtype, device=query.device) for dtype in dtypes]
    return _with_function(body, *inputs, leading=",".join(leading))


def _arguments(
    request: Request, tensors: Tensors, function: ScoreFunction, leading: Sequence[str]
) -> Sequence[Any]:
    """The operator's, for a call that does not have its function yet."""
    if function.changes_nothing:
        return to_arguments(request, tensors, leading)
    request = request._replace(numbers=(*request.numbers, ("score_mod", function.expression)))
    trained = tuple(number for number, x in enumerate(function.captured) if x.requires_grad)
    if trained and torch.is_grad_enabled() and not leading:
        request = request._replace(needs_gradient=True, trained=trained)
    return to_arguments(request, tensors | function.tensors(), leading)


class _IndexAxisByAxis(TorchFunctionMode):
    """PyTorch would read an index of rank 0 on the host. `_Body` turns these back into indexing."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__getitem__ or func is getitem:  # Export has the second.
            x, indices = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if all(isinstance(i, (int, Tensor)) and getattr(i, "ndim", 0) == 0 for i in indices):
                for i in indices:
                    x = torch.ops.aten.index.Tensor(x, [i]) if isinstance(i, Tensor) else x[i]
                return x
        return func(*args, **kwargs or {})


class _WithFunction(BaseHOP):
    def __call__(self, subgraph: Any, *operands: Any, leading: str = "") -> Any:
        if not isinstance(subgraph, fx.GraphModule):
            return torch._disable_dynamo(subgraph)(*operands)
        body = _Body(subgraph, leading.split(",") if leading else [])
        return body.results(operands)


class _Body(fx.Interpreter):
    """Runs up to the operator inside the tracer, and from there on outside it."""

    def __init__(self, module: fx.GraphModule, leading: Sequence[str]) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._leading = leading

    def results(self, operands: Sequence[Any]) -> Any:
        nodes = list(self.graph.nodes)
        inputs = [x for x in nodes if x.op == "placeholder"]
        self.env = dict(zip(inputs, operands, strict=True))
        last = max(i for i, x in enumerate(nodes) if getattr(x.target, "namespace", "") == "fmha")
        operator: Any = nodes[last].target
        marked: Any = from_arguments(nodes[last].args, self._leading)[1]

        def score_mod(*symbols: Any) -> Any:
            self.env.update(zip(map(marked.get, _INPUTS), symbols, strict=True))
            self._run_all(nodes[:last])
            return self.env[marked[_RESULT]]

        function = ScoreFunction.traced(score_mod, self.env[marked[_INPUTS[0]]].device)
        arguments = self.fetch_args_kwargs_from_env(nodes[last])[0]
        request, tensors = from_arguments(arguments, self._leading)
        tensors = {n: x for n, x in tensors.items() if n not in _MARKED}
        self.env[nodes[last]] = operator(*_arguments(request, tensors, function, self._leading))
        self._run_all(nodes[last + 1 :])
        return self.env[nodes[-1]]

    def _run_all(self, nodes: Sequence[fx.Node]) -> None:
        for node in nodes:
            if node not in self.env:
                self.env[node] = self.run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.aten.index.Tensor and len(args[1]) == 1:
            return args[0][args[1][0]]
        return super().call_function(target, args, kwargs)


_with_function = _WithFunction(_NAME)
