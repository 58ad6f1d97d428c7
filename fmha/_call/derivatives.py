"""Makes the operators differentiable, and teaches them `torch.vmap`, `grad` and `jvp`.

Each operator has a `torch.autograd.Function`, which takes the `Request` with the tensors' names,
and then the tensors. The operator itself turns to it, so a graph that holds the operator can be
differentiated or transformed at any later time.
"""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch._functorch import pyfunctorch
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad

from fmha._call import flops, mapping, operators, rates, repeats, second_order
from fmha._call.lowering import RESULT_TENSORS
from fmha._call.operators import GRADIENTS, Operator
from fmha._call.schema import from_arguments
from fmha._spec.formats import lse_dtype, output_dtype_of
from fmha._spec.memory import savable
from fmha._spec.problem import DIRECTIONS, Tensors
from fmha._spec.request import Request
from fmha._spec.scores import MODIFIERS
from fmha._spec.sinks import add_sinks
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
    results = rates.owed(request, GRADIENTS, operators.attention_backward(request, given))
    if sums:
        repeats.widen(ctx, results, is_traced=bool(torch._C._len_torch_dispatch_stack()))
    return results


def by_argument(
    ctx: Any, request: Request, results: Tensors, tensors: Tensors
) -> tuple[Tensor | None, ...]:
    """What a function's backward returns: those `results`, and the gradients of modifiers."""
    captured = rates.by_captured(request, tensors, results.get("dcaptured"))
    gradients: list[Tensor | None] = [None]
    for name, is_needed in zip(ctx.arguments, ctx.needs_input_grad[1:], strict=True):
        if is_needed and name in MODIFIERS and (gradient := MODIFIERS[name].gradient):
            saved = tensors["out"], tensors["lse"], tensors["grad_out"], tensors.get("grad_lse")
            gradients.append(gradient(tensors[name], *saved))
        else:
            gradients.append(results.get(f"d{name}", captured.get(name)) if is_needed else None)
    return tuple(gradients)


def _save(ctx: Any, inputs: Sequence[Any], **results: Tensor) -> None:
    (ctx.request, ctx.arguments, *_), *tensors = inputs
    ctx.names = (*ctx.arguments, *results)
    saved = *tensors[:3], *map(savable, tensors[3:]), *results.values()
    ctx.save_for_backward(*saved)
    ctx.save_for_forward(*saved)
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> tuple[Tensors, dict[str, bool]]:
    """The tensors, and whether each argument needs a gradient."""
    needs = dict(zip(ctx.arguments, ctx.needs_input_grad[1:], strict=True))
    return dict(zip(ctx.names, ctx.saved_tensors, strict=True)), needs


def _tangents(ctx: Any, given: Sequence[Tensor | None]) -> tuple[Tensors, Tensors]:
    """In a function's `jvp`: the tensors, and the tangents of those that have one."""
    if rates.count_jvps() > 1:  # What a `jvp` computes would have no tangent in the outer one.
        rates.refuse_nesting()
    along = {name: x for name, x in zip(ctx.arguments, given[1:], strict=True) if x is not None}
    return dict(zip(ctx.names, ctx.saved_tensors, strict=True)), along


def _backward(ctx: Any, tensors: Tensors, needs: dict[str, bool]) -> tuple[Tensor | None, ...]:
    request = rates.owing(ctx.request, [name for name in needs if needs[name]])
    request, tensors = without_float8(request, tensors)
    is_owed = request.trained or any(map(needs.get, ("q", "k", "v", "bias")))
    results = input_gradients(ctx, request, tensors) if is_owed else {}
    return by_argument(ctx, request, results, tensors)


class FmhaAttentionOperator(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs, out=output[0], lse=output[1])
        repeats.watch(ctx, *inputs[2:4])

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> Any:
        tensors, needs = _saved(ctx)
        return _backward(ctx, rates.with_gradients(tensors, grad_out, grad_lse), needs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """This repeats the forward. It serves a transform that lies outside `torch.func.grad`."""
        tensors, along = _tangents(ctx, tangents)
        return rates.of_forward(ctx.request, {x: tensors[x] for x in ctx.arguments}, along)[2:]


class FmhaAttentionAndMaxOperator(FmhaAttentionOperator):
    """Its third result has no derivative."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        FmhaAttentionOperator.setup_context(ctx, inputs, output)
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return *FmhaAttentionOperator.jvp(ctx, *tangents), None


class FmhaAttentionComputed(FmhaAttentionOperator):
    """For results that are at hand. They follow the names, and any tangents follow them."""

    @staticmethod
    def forward(head: tuple[Any, ...], *tensors: Tensor) -> tuple[Tensor, Tensor]:
        return head[2].detach(), head[3].detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        FmhaAttentionOperator.setup_context(ctx, inputs, output)
        ctx.tangents = inputs[0][4:]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        found, ctx.tangents = ctx.tangents, ()
        return found or FmhaAttentionOperator.jvp(ctx, *tangents)


def with_graph(request: Request, tensors: Tensors, *tangents: Tensor) -> tuple[Tensor, Tensor]:
    """The "out" and "lse" among `tensors`, as if the operator had just made them from the rest."""
    inputs = {name: x for name, x in tensors.items() if name not in RESULT_TENSORS}
    head = request, tuple(inputs), tensors["out"], tensors["lse"], *tangents
    return FmhaAttentionComputed.apply(head, *inputs.values())


class FmhaAttentionAndTangentsOperator(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        FmhaAttentionOperator.setup_context(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        tensors, needs = _saved(ctx)
        directions = {name: tensors.pop(name) for name in DIRECTIONS if name in tensors}
        if grads[2] is None and grads[3] is None:  # The tangent was detached, as in MeanFlow.
            return _backward(ctx, rates.with_gradients(tensors, *grads[:2]), needs)
        wanted = [name for name in needs if needs[name]]
        results = rates.through_tangents(ctx.request, tensors, directions, grads, wanted)
        return None, *(results.get(name) if needs[name] else None for name in needs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        rates.refuse_nesting()


class FmhaAttentionBackwardOperator(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs)

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        tensors, needs = _saved(ctx)
        along = rates.by_input(ctx.request, tensors, directions)
        results = rates.second(ctx.request, tensors, along, [x for x in needs if needs[x]])
        return None, *(results.get(name) if needs[name] else None for name in needs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return rates.of_backward(ctx.request, *_tangents(ctx, tangents))


class FmhaAttentionDoubleBackwardOperator(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        """Saves nothing, since its derivatives only raise."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        second_order.refuse_third()

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        second_order.refuse_third()


def _in_forward_mode(operator: Operator, request: Request, tensors: Tensors) -> Any:
    """A forward's results, unless its function is to compute them.

    A function learns its tangents only after its forward, which a fused kernel would then repeat.
    """
    if "sinks" in tensors:  # They only rescale each row, which torch can differentiate.
        sinks, dtype = tensors.pop("sinks"), tensors["q"].dtype
        wanted = output_dtype_of(dtype, request.output_dtype, request.is_partial)
        unrounded = request._replace(output_dtype=lse_dtype(dtype), wants_lse=True)
        out, lse, *rest = operator(unrounded, tensors)
        return *add_sinks(out, lse, sinks, wanted), *rest
    transforms = torch._C._functorch.get_interpreter_stack()
    if operator is not operators.attention or (transforms and not rates.is_jvp(transforms[-1])):
        return None
    real = {name: x for name, x in tensors.items() if x.is_floating_point()}
    duals = {name: forward_ad.unpack_dual(x, level=0) for name, x in real.items()}
    along = {name: x.tangent for name, x in duals.items() if x.tangent is not None}
    # The vmap of torch.autograd.functional would map the results along with their tangents.
    if not along or any(map(torch._C._functorch.is_legacy_batchedtensor, along.values())):
        return None
    primals = tensors | {name: duals[name].primal for name in along}
    out, lse, *tangents = rates.of_forward(request, primals, along)
    if out.requires_grad and not transforms:  # A backward may follow that needs the dual inputs.
        return with_graph(
            request._replace(precision=None), tensors | {"out": out, "lse": lse}, *tangents
        )
    return tuple(forward_ad.make_dual(*x, level=0) for x in zip((out, lse), tangents, strict=True))


def _mapped_with_tangents(info: Any, in_dims: Sequence[Any], head: _Head, *given: Tensor) -> Any:
    """Under `jacfwd` only the tangents are mapped, and the results must stay unmapped."""
    results, dims = mapping.mapped(operators.attention_and_tangents, info, in_dims, head, *given)
    mapped = {name for name, dim in zip(head[1], in_dims[1:], strict=True) if dim is not None}
    if info.batch_size and mapped.issubset(DIRECTIONS):
        return (results[0][0].clone(), results[1][0].clone(), *results[2:]), (None, None, 0, 0)
    return results, dims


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
        is_forward_mode = forward_ad._current_level >= 0 or rates.count_jvps()
        if is_forward_mode and not operator.leading and torch._C._is_fwd_grad_enabled():
            results = _in_forward_mode(operator, request, tensors)
            if results is not None:
                return results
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
_connect(operators.attention_and_tangents, FmhaAttentionAndTangentsOperator)
FmhaAttentionAndTangentsOperator.vmap = staticmethod(_mapped_with_tangents)  # type: ignore[method-assign]
flops.register()
