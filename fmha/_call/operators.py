"""The operators ``fmha::attention`` and its kin: what each computes, and its shapes.

They dispatch when they run, not when they are traced. So a graph holds no guard on a size that
only the choice of op depends on, and `record` sees compiled calls.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fmha._call import compiled_function, plans, second_order
from fmha._call.lowering import RESULT_TENSORS, examine
from fmha._call.schema import SCHEMA, from_arguments, to_arguments
from fmha._spec import float8
from fmha._spec.formats import lse_dtype, output_dtype_of, output_size
from fmha._spec.functions import ScoreFunction
from fmha._spec.geometry import cache_rows, is_expanded
from fmha._spec.mask import MaskSpec
from fmha._spec.memory import are_plain, resolved
from fmha._spec.problem import DIRECTIONS, BackwardInputs, Tensors
from fmha._spec.request import Request
from fmha._spec.scores import MODIFIERS
from fmha._spec.sequences import check_sequences
from fmha._spec.target import on_device
from fmha.dispatch._selection import Selection

Tensor = torch.Tensor
_Body = Callable[[Request, Tensors], Sequence[Tensor]]
GRADIENTS = ("dq", "dk", "dv", "dbias", "dcaptured")  # The backward's results.
# What the double backward returns a gradient for.
TWICE_DIFFERENTIATED = (*RESULT_TENSORS, "q", "k", "v", "bias", "captured")
# The names that an error uses for a tensor.
_PUBLIC_NAMES = {"q": "query", "k": "key", "v": "value", "grad_out": "the output's gradient"}

library = torch.library.Library("fmha", "FRAGMENT")


class Operator(NamedTuple):
    name: str
    leading: tuple[str, ...]  # The tensors that it takes ahead of the call's own.

    def __call__(self, request: Request, tensors: Tensors) -> tuple[Tensor, ...]:
        overload = getattr(torch.ops.fmha, self.name).default
        if callable(dict(request.numbers).get("score_mod")):
            return compiled_function.call(overload, self.leading, request, tensors)
        return overload(*to_arguments(request, tensors, self.leading))


def _define(operator: Operator, results: int, body: _Body, shapes: _Body) -> Operator:
    name, leading = operator
    optional = ("grad_lse", *DIRECTIONS)
    ahead = "".join(f"Tensor{'?' * (x in optional)} {x}, " for x in leading)
    schema = f"{name}({ahead}{SCHEMA}) -> ({', '.join(['Tensor'] * results)})"
    library.define(schema, tags=[torch.Tag.pt2_compliant_tag])

    def kernel(*arguments: Any) -> Sequence[Tensor]:
        return body(*runnable(*from_arguments(arguments, leading)))

    def fake(*arguments: Any) -> Sequence[Tensor]:
        return shapes(*from_arguments(arguments, leading))

    torch.library.register_kernel(f"fmha::{name}", None, kernel, lib=library)
    torch.library.register_fake(f"fmha::{name}", fake, lib=library)
    return operator


def runnable(request: Request, tensors: Tensors) -> tuple[Request, Tensors]:
    if not are_plain(tensors.values()):
        tensors = {name: resolved(_PUBLIC_NAMES.get(name, name), x) for name, x in tensors.items()}
    return (request, tensors) if len(tensors) == 3 else settled(request, tensors)


def settled(request: Request, tensors: Tensors) -> tuple[Request, Tensors]:
    """Settles what a graph could not, since it had no values. A GPU's are left to the kernels."""
    for name in tensors.keys() & _NUMBERS:
        number = float(tensors.pop(name))
        changed: Any = {"numbers": tuple((dict(request.numbers) | {name: number}).items())}
        request = request._replace(**changed if name in MODIFIERS else {name: number})
    for name in tensors.keys() & float8.ALL_SCALES:
        tensors[name] = float8.on_device(name, tensors[name], tensors["k"].device)
    if request.layout is not None and tensors["q_start"].is_cpu:
        layout: Any = MaskSpec.of(None, request.layout, tensors).layout
        check_sequences(layout, tensors["q"].shape[1], cache_rows(tensors["q"], tensors["k"]))
    return request, tensors


_NUMBERS = {"p", "scale", *(name for name, x in MODIFIERS.items() if not x.is_tensor)}


def _forward(request: Request, tensors: Tensors) -> tuple[Tensor, Tensor]:
    results = plans.run(request, tensors)[1]
    dtype = output_dtype_of(tensors["q"].dtype, request.output_dtype, request.is_partial)
    lse = results["lse"] if request.wants_lse else _forward_shapes(request, tensors)[1].zero_()
    return results["out"].to(dtype), lse


def _forward_shapes(request: Request, tensors: Tensors) -> tuple[Tensor, Tensor]:
    query, shape = tensors["q"], tensors["q"].shape
    dtype = output_dtype_of(query.dtype, request.output_dtype, request.is_partial)
    return (
        query.new_empty((*shape[:-1], output_size(query, tensors["v"])), dtype=dtype),
        query.new_empty((shape[0], *(shape[2:-1] or (1,)), shape[1]), dtype=lse_dtype(query.dtype)),
    )


def _forward_and_max(request: Request, tensors: Tensors) -> tuple[Tensor, ...]:
    max_scores = _forward_shapes(request, tensors)[1].fill_(-torch.inf)
    return *_forward(request, tensors | {"max_scores": max_scores}), max_scores


def _forward_and_max_shapes(request: Request, tensors: Tensors) -> tuple[Tensor, ...]:
    out, lse = _forward_shapes(request, tensors)
    return out, lse, torch.empty_like(lse)


def _forward_and_tangents(request: Request, tensors: Tensors) -> tuple[Tensor, ...]:
    """The output, the LSE, and then their tangents."""
    for name in "k", "v":  # Repeats of one head count as one only if they move alike.
        along: Any = tensors.get(f"along_{name}", tensors[name])
        if is_expanded(tensors[name]) and not is_expanded(along):
            tensors[name] = tensors[name].contiguous()
    results = plans.run(request, tensors)[1]
    dtype = output_dtype_of(tensors["q"].dtype, request.output_dtype, request.is_partial)
    out, lse = results["out"].to(dtype), results["lse"]
    if "out_rate" not in results:  # Some size is 0.
        return out, lse, torch.zeros_like(out), torch.zeros_like(lse)
    return out, lse, results["out_rate"].view_as(out).to(dtype), results["lse_rate"].view_as(lse)


def _forward_and_tangents_shapes(request: Request, tensors: Tensors) -> tuple[Tensor, ...]:
    return *_forward_shapes(request, tensors), *_forward_shapes(request, tensors)


def function_of(request: Request, tensors: Tensors) -> ScoreFunction:
    return ScoreFunction.of(dict(request.numbers)["score_mod"], tensors, request.trained)


def _likes(request: Request, tensors: Tensors) -> list[Tensor]:
    """A tensor of the shape and dtype of each gradient. An empty one stands for none."""
    bias = tensors["bias"] if request.needs_bias_grad else tensors["out"].new_empty(0)
    length = function_of(request, tensors).starts[-1] if request.trained else 0
    captured = tensors["lse"].new_empty(length, dtype=lse_dtype(tensors["q"].dtype))
    return [tensors["q"], tensors["k"], tensors["v"], bias, captured]


def _backward(request: Request, tensors: Tensors) -> list[Tensor]:
    results = plans.run(request, tensors)[1]
    dbias = results["dbias"] if request.needs_bias_grad else tensors["out"].new_empty(0)
    dcaptured = results["dcaptured"] if request.trained else _likes(request, tensors)[-1]
    gradients = (results[name].to(tensors["q"].dtype) for name in ("dq", "dk", "dv"))
    return [x.contiguous() for x in (*gradients, dbias, dcaptured)]


def _backward_shapes(request: Request, tensors: Tensors) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _likes(request, tensors)]


def _double_backward(request: Request, tensors: Tensors) -> list[Tensor]:
    """The backward is taken as a function of the forward's output and LSE too.

    Their gradients go back through the forward's own node, which covers sinks without any op
    knowing of them.
    """
    lowering, question = examine(request, tensors, None)
    selection, geometry = Selection(question, request), lowering.geometry
    if (op := selection.differentiable_backward()) is None:
        asked = (x for x in selection.candidates if x.op._DIRECTION == "backward")
        second_order.refuse("".join(f"\n  {x.op.NAME}: {'; '.join(x.reasons)}" for x in asked))
    results = _double_backward_shapes(request, tensors)
    if geometry.is_empty:
        return [x.zero_() for x in results]

    problem = question.problem._replace(seed=tensors.get("seed"), sinks=None)
    named = [(name, name) for name in RESULT_TENSORS] + [(x[6:], x) for x in DIRECTIONS]
    dtype = tensors["out"].dtype
    lowered: Tensors = {n: lowering.lowered(n, tensors[x], dtype) for n, x in named if x in tensors}
    saved = BackwardInputs.of(lowered, request.needs_bias_grad)
    along = {name: lowered[name] for name in "qkv"}
    direction = problem._replace(mask=problem.mask._replace(bias=lowered.get("bias")), **along)
    if (function := problem.score_mod) is not None and request.trained:
        problem = problem._replace(score_mod=function._replace(dcaptured=results[-1].zero_()))
        direction = direction._replace(score_mod=function._replace(dcaptured=lowered["captured"]))
    with torch._C._DisableAutocast(), on_device(problem.q.device):
        second = op._differentiate(problem, saved, direction)
    by_row = second.delta.movedim(3, 1).unsqueeze(4)
    found = by_row * saved.grad_out, second.lse, second.grad_out + by_row * saved.out, -second.delta
    every = *found, *second.inputs, None
    for name, result, x in zip(TWICE_DIFFERENTIATED, results, every, strict=True):
        if x is not None and result.numel():
            result.copy_(geometry.restore(f"d{name}", x, result.shape))
    return results


def _double_backward_shapes(request: Request, tensors: Tensors) -> list[Tensor]:
    likes = *[tensors["out"], tensors["lse"]] * 2, *_likes(request, tensors)
    return [x.new_empty(x.shape) for x in likes]


attention = _define(Operator("attention", ()), 2, _forward, _forward_shapes)
attention_and_max = _define(
    Operator("attention_and_max", ()), 3, _forward_and_max, _forward_and_max_shapes
)
attention_and_tangents = _define(
    Operator("attention_and_tangents", DIRECTIONS),
    4,
    _forward_and_tangents,
    _forward_and_tangents_shapes,
)
attention_backward = _define(
    Operator("attention_backward", RESULT_TENSORS), len(GRADIENTS), _backward, _backward_shapes
)
attention_double_backward = _define(
    Operator("attention_double_backward", DIRECTIONS + RESULT_TENSORS),
    len(TWICE_DIFFERENTIATED),
    _double_backward,
    _double_backward_shapes,
)
