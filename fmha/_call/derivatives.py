"""Makes the operators differentiable, and teaches them `torch.vmap` and `torch.func.grad`.

Each operator has a `torch.autograd.Function`, which takes the `Request` with the tensors' names,
and then the tensors. The operator itself turns to it, so a graph that holds the operator can be
differentiated or transformed at any later time.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._functorch import pyfunctorch
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad

from fmha._call import flops, mapping, operators, repeats, second_order
from fmha._call.lowering import RESULT_TENSORS
from fmha._call.operators import DIRECTIONS, GRADIENTS, TWICE_DIFFERENTIATED, Operator, function_of
from fmha._call.schema import from_arguments
from fmha._spec.functions import CAPTURED, captured_numbers
from fmha._spec.memory import savable
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scores import MODIFIERS
from fmha._spec.validation import refuse_forward_mode
from fmha.dispatch._overrides import without_float8_forward

Tensor = torch.Tensor
_Head = tuple[Request, tuple[str, ...]]


def without_float8(request: Request, tensors: Tensors) -> tuple[Request, Tensors]:
    """The backward of a call with a `precision`, as that of the same call without one.

    The LSE of FP8 products does not fit the scores that a backward op computes: where those are
    large, its weights would be far off, or overflow. So the forward is repeated without FP8. That
    is no step of the backward's plan, since sinks and second derivatives read its results too.
    """
    if request.precision is None:
        return request, tensors
    forward = request.forward
    request = request._replace(
        precision=None,
        forward=None if forward and forward.SUPPORTS_FLOAT8_QUERY else forward,
        overrides=without_float8_forward(request.overrides),
    )
    inputs = {name: x for name, x in tensors.items() if name not in RESULT_TENSORS}
    out, lse = operators.attention(request._replace(output_dtype=tensors["out"].dtype), inputs)
    return request, tensors | {"out": out, "lse": lse}


def input_gradients(ctx: Any, request: Request, tensors: Tensors) -> Tensors:
    """Those of the `GRADIENTS` that are owed, for a function that called `repeats.watch`."""
    # In rank 4, the operator takes no key with fewer heads than the query.
    sums = ctx.repeats and tensors["q"].ndim == 5 and repeats.sums_suffice(ctx)
    given = repeats.narrowed(ctx, tensors) if sums else tensors
    results = _owed(request, GRADIENTS, operators.attention_backward(request, given))
    if sums:
        repeats.widen(ctx, results, is_traced=bool(torch._C._len_torch_dispatch_stack()))
    return results


def _owed(request: Request, names: Sequence[str], found: Sequence[Tensor]) -> Tensors:
    """Of something for each of the `GRADIENTS`, all but the empty stand-ins."""
    is_owed = True, True, True, request.needs_bias_grad, bool(request.trained)
    return dict(itertools.compress(zip(names, found, strict=True), is_owed))


def _by_captured(request: Request, tensors: Tensors, vector: Tensor | None) -> Tensors:
    """The parts of a vector that is laid out as "dcaptured", by the names of their tensors."""
    if vector is None or not request.trained:
        return {}
    function = function_of(request, tensors)._replace(dcaptured=vector)
    parts = function.gradients().items()
    return {f"{CAPTURED}{i}": x.to(function.captured[i].dtype) for i, x in parts}


def by_argument(
    ctx: Any, request: Request, results: Tensors, tensors: Tensors
) -> tuple[Tensor | None, ...]:
    """What a function's backward returns: those `results`, and the gradients of modifiers."""
    captured = _by_captured(request, tensors, results.get("dcaptured"))
    gradients: list[Tensor | None] = [None]
    for name, is_needed in zip(ctx.arguments, ctx.needs_input_grad[1:], strict=True):
        if is_needed and name in MODIFIERS and (gradient := MODIFIERS[name].gradient):
            saved = tensors["out"], tensors["lse"], tensors["grad_out"], tensors.get("grad_lse")
            gradients.append(gradient(tensors[name], *saved))
        else:
            gradients.append(results.get(f"d{name}", captured.get(name)) if is_needed else None)
    return tuple(gradients)


class _OperatorFunction(torch.autograd.Function):
    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_forward_mode()


def _save(ctx: Any, inputs: Sequence[Any], **results: Tensor) -> None:
    (ctx.request, ctx.arguments), *tensors = inputs
    ctx.names = (*ctx.arguments, *results)
    ctx.save_for_backward(*tensors[:3], *map(savable, tensors[3:]), *results.values())


def _saved(ctx: Any) -> tuple[Tensors, dict[str, bool]]:
    """The tensors, and whether each argument needs a gradient."""
    needs = dict(zip(ctx.arguments, ctx.needs_input_grad[1:], strict=True))
    return dict(zip(ctx.names, ctx.saved_tensors, strict=True)), needs


class FmhaAttentionOperator(_OperatorFunction):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs, out=output[0], lse=output[1])
        repeats.watch(ctx, *inputs[2:4])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*output[2:])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> Any:
        tensors, needs = _saved(ctx)
        tensors["grad_out"] = torch.zeros_like(tensors["out"]) if grad_out is None else grad_out
        if grad_lse is not None:
            tensors["grad_lse"] = grad_lse
        request = ctx.request._replace(needs_gradient=True, needs_bias_grad=bool(needs.get("bias")))
        request = request._replace(trained=captured_numbers([x for x in needs if needs[x]]))
        request, tensors = without_float8(request, tensors)
        is_owed = request.trained or any(map(needs.get, ("q", "k", "v", "bias")))
        results = input_gradients(ctx, request, tensors) if is_owed else {}
        return by_argument(ctx, request, results, tensors)


class FmhaAttentionAndMaxOperator(FmhaAttentionOperator):
    """Its third result has no derivative."""


class FmhaAttentionBackwardOperator(_OperatorFunction):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor) -> Any:
        tensors, needs = _saved(ctx)
        tensors.update(_owed(ctx.request, DIRECTIONS, directions))
        # An outer transform may differentiate a bias that the inner one held fixed.
        if needs.get("bias") and "along_bias" not in tensors:
            tensors["along_bias"] = torch.zeros_like(tensors["bias"])
        request = ctx.request._replace(needs_bias_grad="along_bias" in tensors)
        if trained := captured_numbers([x for x in needs if needs[x]]):  # Likewise.
            along = _by_captured(request, tensors, tensors.get("along_captured"))
            request = request._replace(trained=tuple(sorted({*trained, *request.trained})))
            names = [f"{CAPTURED}{number}" for number in request.trained]
            parts = [along[x] if x in along else torch.zeros_like(tensors[x]) for x in names]
            tensors["along_captured"] = torch.cat([x.flatten() for x in parts])
        found = operators.attention_double_backward(request, tensors)
        results = dict(zip(TWICE_DIFFERENTIATED, found, strict=True))
        results |= _by_captured(request, tensors, results["captured"])
        return None, *(results.get(name) if needs[name] else None for name in needs)


class FmhaAttentionDoubleBackwardOperator(_OperatorFunction):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        """Saves nothing, since the backward only raises."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        second_order.refuse_third()


def _connect(operator: Operator, function: Any) -> None:
    overload = getattr(torch.ops.fmha, operator.name).default

    def forward(head: _Head, *tensors: Tensor) -> tuple[Tensor, ...]:
        return operator(head[0], dict(zip(head[1], tensors, strict=True)))

    def under_transform(*arguments: Any) -> Any:
        innermost = pyfunctorch.retrieve_current_functorch_interpreter()
        if not isinstance(innermost, pyfunctorch.FunctionalizeInterpreter):
            return through_function(*arguments)
        # This one has no rule for a function. The operator changes nothing, so it is passed on.
        transform: Any = FunctorchFunctionalizeAPI(innermost)
        unwrapped = transform.unwrap_tensors(arguments)
        with transform.redispatch_to_next():
            results = overload(*unwrapped)
        return transform.wrap_tensors(results)

    def through_function(*arguments: Any) -> Any:
        request, tensors = from_arguments(arguments, operator.leading)
        return function.apply((request, tuple(tensors)), *tensors.values())

    def differentiably(*arguments: Any) -> Any:
        has_tangents = forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
        if has_tangents or (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)):
            return through_function(*arguments)
        with torch._C._AutoDispatchBelowAutograd():
            return overload(*arguments)

    function.forward = staticmethod(forward)
    function.vmap = staticmethod(functools.partial(mapping.mapped, operator))
    # The second key comes first in the dispatcher whenever a function transform is active.
    for key, kernel in (
        ("Autograd", differentiably),
        ("FuncTorchDynamicLayerFrontMode", under_transform),
    ):
        operators.library.impl(operator.name, torch._disable_dynamo(kernel), key)


# Whoever takes these from here gets them with their derivatives.
attention, attention_and_max = operators.attention, operators.attention_and_max
_connect(operators.attention, FmhaAttentionOperator)
_connect(operators.attention_and_max, FmhaAttentionAndMaxOperator)
_connect(operators.attention_backward, FmhaAttentionBackwardOperator)
_connect(operators.attention_double_backward, FmhaAttentionDoubleBackwardOperator)
flops.register()
