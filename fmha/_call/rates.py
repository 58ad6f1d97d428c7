"""Derivatives along a direction, in terms of the operators: tangents, and second derivatives.

A direction, `along`, has a tensor for each input that moves, under that input's name.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import torch

from fmha._call import operators
from fmha._call.lowering import RESULT_TENSORS
from fmha._call.operators import TWICE_DIFFERENTIATED, function_of
from fmha._spec.float8 import is_float8
from fmha._spec.formats import lse_dtype
from fmha._spec.functions import CAPTURED, captured_numbers, is_captured
from fmha._spec.problem import DIRECTIONS, Tensors
from fmha._spec.request import Request
from fmha._spec.validation import refuse_forward_mode

Tensor = torch.Tensor
_INPUTS = ("q", "k", "v", "bias")  # Those that have derivatives, beside the captured ones.


def is_jvp(transform: Any) -> bool:
    return transform.key() == torch._C._functorch.TransformType.Jvp


def count_jvps() -> int:
    """The `torch.func.jvp` in progress. A compiled one leaves no trace in `forward_ad`."""
    return sum(map(is_jvp, torch._C._functorch.get_interpreter_stack() or ()))


# What torch.compiler.assume_constant_result does, without importing Dynamo.
count_jvps._dynamo_marked_constant = True  # type: ignore[attr-defined]


def refuse_nesting() -> NoReturn:
    refuse_forward_mode("twice over", "For a Hessian, use torch.func.hessian: jacfwd of jacrev.")


def owing(request: Request, names: Collection[str]) -> Request:
    """For a backward that gives the gradients of the tensors of these names."""
    trained = captured_numbers(list(names))
    return request._replace(needs_gradient=True, needs_bias_grad="bias" in names, trained=trained)


def owed(request: Request, names: Sequence[Any], found: Sequence[Any]) -> dict[Any, Any]:
    """Of something for each of the backward's results, all but the empty stand-ins."""
    is_owed = True, True, True, request.needs_bias_grad, bool(request.trained)
    return dict(itertools.compress(zip(names, found, strict=True), is_owed))


def by_captured(request: Request, tensors: Tensors, vector: Tensor | None) -> Tensors:
    """The parts of a vector that is laid out as "dcaptured", by the names of their tensors."""
    if vector is None or not request.trained:
        return {}
    function = function_of(request, tensors)._replace(dcaptured=vector)
    parts = function.gradients().items()
    return {f"{CAPTURED}{i}": x.to(function.captured[i].dtype) for i, x in parts}


def _as_vector(request: Request, tensors: Tensors, parts: Tensors) -> Tensor:
    """The inverse of `by_captured`."""
    flat = [parts[f"{CAPTURED}{number}"].flatten() for number in request.trained]
    return torch.cat(flat).to(lse_dtype(tensors["q"].dtype))


def by_input(request: Request, tensors: Tensors, found: Sequence[Tensor | None]) -> Tensors:
    """Something for each of the backward's results, as a direction."""
    named = {n: x for n, x in owed(request, (*_INPUTS, CAPTURED), found).items() if x is not None}
    vector = named.pop(CAPTURED, None)
    return named | by_captured(request, tensors, vector)


def with_gradients(tensors: Tensors, grad_out: Tensor | None, grad_lse: Tensor | None) -> Tensors:
    given = {"grad_out": torch.zeros_like(tensors["out"]) if grad_out is None else grad_out}
    return tensors | given | ({} if grad_lse is None else {"grad_lse": grad_lse})


def _is_input(name: str) -> bool:
    return name in _INPUTS or is_captured(name)


def _directed(request: Request, tensors: Tensors, along: Tensors) -> tuple[Request, Tensors]:
    """The call with a direction, as the operators take it."""
    for name in along:
        if not _is_input(name) or is_float8(tensors[name]):
            refuse_forward_mode(f"for a tangent of {name} ({tensors[name].dtype})", "Detach it.")
    request = owing(request, along)
    directions = {f"along_{name}": along[name] for name in _INPUTS if name in along}
    if request.trained:
        directions["along_captured"] = _as_vector(request, tensors, along)
    return request, tensors | directions


def of_forward(request: Request, tensors: Tensors, along: Tensors) -> tuple[Tensor, ...]:
    """The output, the LSE, and their tangents. No op has those with FP8 products."""
    assert "sinks" not in tensors
    request, tensors = _directed(request, tensors, along)
    plain = request._replace(needs_gradient=False, needs_bias_grad=False, wants_lse=True)
    return operators.attention_and_tangents(plain._replace(precision=None), tensors)


def second(request: Request, tensors: Tensors, along: Tensors, wanted: Collection[str]) -> Tensors:
    """The gradients, at least those `wanted`, of the backward's results times a direction."""
    # The operator gives an input a gradient only if the direction has that input.
    still = [x for x in dict.fromkeys((*"qkv", *wanted)) if _is_input(x) and x not in along]
    along = along | {name: torch.zeros_like(tensors[name]) for name in still}
    request, directed = _directed(request, tensors, along)
    found = operators.attention_double_backward(request, directed)
    results = dict(zip(TWICE_DIFFERENTIATED, found, strict=True))
    return results | by_captured(request, tensors, results[CAPTURED])


def through_tangents(
    request: Request,
    tensors: Tensors,
    directions: Tensors,
    grads: Sequence[Tensor | None],
    wanted: Collection[str],
) -> Tensors:
    """The `wanted` gradients of the arguments of `of_forward`, given those of its four results.

    The tangents times their gradients equal the direction times the backward of those gradients.
    So that backward is the direction's gradient, and its own derivative gives the inputs theirs.
    """
    moving = request._replace(needs_gradient=True, needs_bias_grad="along_bias" in directions)
    given, results = with_gradients(tensors, *grads[2:]), {}
    if any(name in directions for name in wanted):
        results = owed(moving, DIRECTIONS, operators.attention_backward(moving, given))
    if inputs := [name for name in wanted if _is_input(name)]:
        along = by_input(moving, tensors, [*map(directions.get, DIRECTIONS)])
        bends = second(moving, given, along, inputs)
        pairs = zip(grads, (bends["out"], bends["lse"]), strict=False)
        given = with_gradients(tensors, *(y if x is None else x + y for x, y in pairs))
        request = owing(request, inputs)
        first = by_input(request, tensors, operators.attention_backward(request, given))
        results |= {name: first[name] + bends[name] for name in inputs}
    return results


def of_backward(request: Request, tensors: Tensors, tangents: Tensors) -> tuple[Tensor, ...]:
    """The tangents of the backward's results.

    With ``delta = sum(grad_out * out) - grad_lse`` and the LSE held fixed, those results are one
    function's gradient, so their tangent is a second derivative. They are linear in ``grad_out``
    and ``delta``, and the LSE only scales each row, so the other tangents make one more backward.
    """
    lse, grad_out = tensors["lse"], tensors["grad_out"].to(tensors["lse"].dtype)
    out_rate, lse_rate, grad_out_rate, grad_lse_rate = (
        tangents[name].to(lse.dtype) if name in tangents else torch.zeros_like(like)
        for name, like in zip(RESULT_TENSORS, (grad_out, lse) * 2, strict=True)
    )
    by_row = lse_rate.movedim(-1, 1).reshape(*grad_out.shape[:-1], 1)
    products = (grad_out * out_rate).sum(-1).movedim(1, -1).reshape(lse.shape)
    moved_out = (grad_out_rate - by_row * grad_out).to(tensors["grad_out"].dtype)
    moved_lse = grad_lse_rate - products - lse_rate * tensors.get("grad_lse", 0)
    found = operators.attention_backward(request, with_gradients(tensors, moved_out, moved_lse))

    # The backward reads sinks only through the output and the LSE.
    along = {name: x for name, x in tangents.items() if name not in (*RESULT_TENSORS, "sinks")}
    if not along:
        return tuple(found)
    names = by_input(request, tensors, found)
    bends = second(request, tensors, along, names)
    if request.trained:
        bends[CAPTURED] = _as_vector(request, tensors, bends)
    terms = owed(request, range(len(found)), [bends[name] for name in (*_INPUTS, CAPTURED)])
    return tuple(x + terms[i] if i in terms else x for i, x in enumerate(found))
