"""The operators ``fmha::attention`` and ``fmha::attention_backward``.

They dispatch when they run, not when they are traced. So a graph holds no guard on a size that
only the choice of op depends on, and `record` sees compiled calls.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._autograd import applied, direct
from fmha._autograd.arguments import SCHEMA, TENSOR_COUNT, Arguments
from fmha._autograd.rebuild import rebuild_bias
from fmha._core import execution, repeats
from fmha._core.inputs import Context, Inputs, lse_dtype, output_dtype_of
from fmha._core.mask import MaskSpec
from fmha._core.memory import are_plain, resolved, savable
from fmha._core.problem import BackwardInputs, ProblemGradients
from fmha._core.sequences import check_sequences
from fmha._core.sinks import add_sinks, sinks_gradient
from fmha._core.validation import refuse_forward_mode
from fmha.dispatch import _overrides, _registry
from fmha.dispatch._record import notify
from fmha.dispatch._routes import Route, abandon, find_route
from fmha.dispatch._selection import dropout_generator
from fmha.native import BuildError

Tensor = torch.Tensor
# The backward operator takes these ahead of the forward's arguments.
RESULTS_SCHEMA = "Tensor out, Tensor lse, Tensor grad_out, Tensor? grad_lse"
RESULT_COUNT = 4


def checked_call(arguments: Sequence[Any]) -> Arguments:
    """What a graph could not check, since it had no values. A GPU's are left to the kernels."""
    # An operator would drop a tangent without a word. Inside an autograd.Function there is none.
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        refuse_forward_mode()
    call = Arguments(*arguments)
    if not are_plain(arguments[:TENSOR_COUNT]):
        call = resolved("", call)
    if call.q_start is not None and call.q_start.is_cpu and (layout := call.mask().layout):
        check_sequences(layout, call.query.shape[1], call.key.shape[1])
    return call


def plain_results(*results: Any) -> Sequence[Any]:
    """The tensors of `RESULTS_SCHEMA`, as kernels can read them."""
    if are_plain(results):
        return results
    names = "the output", "the LSE", "the output's gradient", "the LSE's gradient"
    return [resolved(name, x) for name, x in zip(names, results, strict=True)]


def dispatch(call: Arguments, is_backward: bool = False) -> tuple[Route, Inputs, MaskSpec]:
    """In a backward, a key that is still expanded is owed a gradient for each head."""
    # A backward that names its forward may follow an eager one, whose dropout no graph carried.
    mask, options = call.mask(), call.options(is_traced=not (is_backward and call.forward_op))
    forced = _overrides.parse(options.overrides)[:2]
    attn_bias = None
    if _registry.any_reads_inputs((options.forward, options.backward, *forced)):
        attn_bias = rebuild_bias(mask, call.query.ndim, call.key.shape[1])
    tensors = (call.query, call.key, call.value)
    extras = call.scale_shift(), call.slopes
    route = find_route(
        *tensors, attn_bias, mask, options, call.needs_gradient, *extras, is_backward
    )
    return route, options.inputs(*tensors, attn_bias, *extras), mask


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = checked_call(arguments)
    while True:
        route, inputs, mask = dispatch(call)
        try:
            results = _run_forward(call, route, inputs, mask)
        except BuildError as error:
            abandon(route, route.forward, error)
        else:
            notify(route.decision)
            return results


def _run_forward(
    call: Arguments, route: Route, inputs: Inputs, mask: MaskSpec
) -> tuple[Tensor, Tensor]:
    geometry = route.geometry
    if not route.uses_apply:
        extras = call.scale_shift(), call.sinks, call.contiguous_slopes()
        out, lse = direct.forward(route, *call[:3], mask, call.seed, *extras)
        out, lse = geometry.restore_query(out), geometry.restore_lse(lse)
    else:
        out, context = applied.forward(route.forward, geometry, inputs, True)
        assert context is not None
        lse = execution.packed_lse(context.lse, geometry, mask.layout)
        if call.needs_gradient:
            _check_context_survives(route, context, mask)
        if call.sinks is not None:
            out, lse = add_sinks(out, lse, call.sinks, route.output_dtype)
    return out.to(route.output_dtype), lse.to(lse_dtype(call.query.dtype)).contiguous()


def _check_context_survives(route: Route, context: Context, mask: MaskSpec) -> None:
    """Only the output and the packed LSE reach the backward operator."""
    is_padded = mask.layout is not None and not route.forward.VARLEN_LSE_PACKED
    if (
        route.p
        or is_padded
        or type(context) is not Context
        or context.op_bw not in (None, route.backward)
    ):
        raise NotImplementedError(
            f"{route.forward.NAME} keeps state in its Context (for dropout, a padded LSE or its "
            "own backward), which cannot pass through torch.compile or a function transform. "
            "Implement run() in place of apply(), or call it eagerly."
        )


def backward_inputs(
    route: Route,
    call: Arguments,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
) -> BackwardInputs:
    geometry = route.geometry
    return BackwardInputs(
        geometry.lower_query(out.to(route.kernel_dtype)),
        geometry.lower_lse(lse),
        geometry.lower_query(grad_out.to(route.kernel_dtype)),
        None if grad_lse is None else geometry.lower_lse(grad_lse),
        call.needs_bias_grad,
    )


def _backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, *arguments: Any
) -> tuple[Tensor, ...]:
    call, results = checked_call(arguments), plain_results(out, lse, grad_out, grad_lse)
    route, inputs, mask = dispatch(call, is_backward=True)
    while True:
        try:
            gradients = _run_backward(call, route, inputs, mask, *results)
            break
        except BuildError as error:
            assert route.backward is not None
            generator = dropout_generator(route.forward)
            abandon(route, route.backward, error)
            route, inputs, mask = dispatch(call, is_backward=True)
            if route.p and dropout_generator(route.forward) != generator:
                raise  # No other op can repeat the dropout of the forward that has run.
    return tuple(
        out.new_empty(0) if gradient is None else gradient.to(like.dtype).contiguous()
        for gradient, like in zip(gradients, arguments, strict=False)
    )


def _run_backward(
    call: Arguments,
    route: Route,
    inputs: Inputs,
    mask: MaskSpec,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
) -> ProblemGradients:
    if not route.uses_apply:
        saved = backward_inputs(route, call, out, lse, grad_out, grad_lse)
        return direct.backward(route, call[:3], mask, call.seed, saved, call.contiguous_slopes())
    assert route.backward is not None
    # A compiled graph passes zeros for the gradient of an LSE that nothing used.
    if grad_lse is not None and not route.backward._implements_run and not grad_lse.any():
        grad_lse = None
    context = Context(lse, out, grad_lse=grad_lse)
    return applied.backward(route.backward, route.geometry, inputs, mask, context, grad_out)


attention = torch.library.custom_op(
    "fmha::attention", _forward, mutates_args=(), schema=f"({SCHEMA}) -> (Tensor, Tensor)"
)
attention_backward = torch.library.custom_op(
    "fmha::attention_backward",
    _backward,
    mutates_args=(),
    schema=f"({RESULTS_SCHEMA}, {SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)


@attention.register_fake
def _forward_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Arguments(*arguments)
    query, shape = call.query, call.query.shape
    size = shape[-1] if call.value.dtype == torch.int32 else call.value.shape[-1]
    dtype = output_dtype_of(query.dtype, call.output_dtype, call.is_partial)
    return (
        query.new_empty((*shape[:-1], size), dtype=dtype),
        query.new_empty((shape[0], *(shape[2:-1] or (1,)), shape[1]), dtype=lse_dtype(query.dtype)),
    )


@attention_backward.register_fake
def _backward_shapes(out: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    call = Arguments(*arguments[RESULT_COUNT - 1 :])
    likes = (call.query, call.key, call.value, call.bias if call.needs_bias_grad else None)
    return tuple(out.new_empty(0) if x is None else x.new_empty(x.shape) for x in likes)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:3], *map(savable, inputs[3:TENSOR_COUNT]))
    repeats.watch(ctx, *inputs[1:3])
    ctx.constants = inputs[TENSOR_COUNT:]
    ctx.set_materialize_grads(False)


def differentiate(
    backward: Callable[..., Sequence[Tensor]],
    ctx: Any,
    grad_out: Tensor | None,
    grad_lse: Tensor | None,
) -> tuple[Tensor | None, ...]:
    """A gradient for each argument, through `backward`, which stands for the backward operator."""
    out, lse, *tensors = ctx.saved_tensors
    needs = ctx.needs_input_grad
    call = Arguments(*tensors, *ctx.constants)
    call = call._replace(needs_gradient=True, needs_bias_grad=needs[3])
    results = out, lse, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse
    gradients: list[Tensor | None] = [None] * len(call)
    if any(needs[:4]):
        count = 4 if call.needs_bias_grad else 3
        gradients[:count] = input_gradients(backward, ctx, results, call)[:count]
    if call.sinks is not None and needs[TENSOR_COUNT - 1]:
        gradients[TENSOR_COUNT - 1] = sinks_gradient(call.sinks, *results)
    return tuple(gradients)


def input_gradients(
    backward: Callable[..., Sequence[Tensor]], ctx: Any, results: Sequence[Any], call: Arguments
) -> Sequence[Tensor | None]:
    """Those of the query, key, value and bias, for a function that called `repeats.watch`."""
    # In rank 4, the operator takes no key with fewer heads than the query.
    if not ctx.repeats or call.query.ndim != 5 or not repeats.sums_suffice(ctx):
        return backward(*results, *call)
    key, value = repeats.narrowed(ctx, call.key, call.value)
    gradients = backward(*results, *call._replace(key=key, value=value))
    return repeats.widened(ctx, gradients, is_traced=bool(torch._C._len_torch_dispatch_stack()))


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
    return differentiate(attention_backward, ctx, grad_out, grad_lse)


attention.register_autograd(_differentiate, setup_context=setup_context)
