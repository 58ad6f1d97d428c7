"""The operator ``fmha::attention_double_backward``: the derivative of the backward operator.

The backward is taken as a function of the forward's output and LSE too. Their gradients go back
through the forward's own node, which covers sinks without any op knowing of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fmha._autograd import direct, operators, second_order
from fmha._autograd.arguments import SCHEMA, TENSOR_COUNT, Arguments
from fmha._autograd.operators import RESULT_COUNT, RESULTS_SCHEMA
from fmha._core import execution
from fmha._core.memory import resolved, savable

Tensor = torch.Tensor
# The gradients that arrived for dq, dk, dv and dbias. They come ahead of the backward's arguments.
_DIRECTION_SCHEMA = "Tensor along_q, Tensor along_k, Tensor along_v, Tensor? along_bias"
_DIRECTION_COUNT = 4
LEADING_COUNT = _DIRECTION_COUNT + RESULT_COUNT


def _double_backward(*arguments: Any) -> tuple[Tensor, ...]:
    """The gradients of out, lse, grad_out and grad_lse, then of query, key, value and bias."""
    along_q, along_k, along_v, along_bias = resolved("a gradient", arguments[:_DIRECTION_COUNT])
    results = arguments[_DIRECTION_COUNT:LEADING_COUNT]
    out, lse, grad_out, grad_lse = operators.plain_results(*results)
    call = operators.checked_call(arguments[LEADING_COUNT:])
    route, _, mask = operators.dispatch(call, is_backward=True)
    op, geometry = route.backward, route.geometry
    if op is None or route.uses_apply or not op._DIFFERENTIABLE:
        second_order.refuse()
    likes = _differentiated(out, lse, call)
    if geometry.is_empty:
        return tuple(x.new_zeros(x.shape) for x in likes)

    problem = direct.problem_of(route, *call[:3], mask, call.seed, call.contiguous_slopes())
    direction = direct.problem_of(
        route, along_q, along_k, along_v, mask._replace(bias=along_bias), None
    )
    saved = operators.backward_inputs(route, call, out, lse, grad_out, grad_lse)
    with torch._C._DisableAutocast(), execution.on_device(out.device):
        second = op._differentiate(problem, saved, direction)
    by_row = second.delta.movedim(3, 1).unsqueeze(4)
    gradients = (
        by_row * saved.grad_out,
        second.lse,
        second.grad_out + by_row * saved.out,
        -second.delta,
        *execution.restore_gradients(geometry, second.inputs, mask.bias),
    )
    return tuple(
        like.new_empty(0) if x is None else x.to(like.dtype).contiguous().view(like.shape)
        for x, like in zip(gradients, likes, strict=True)
    )


def _differentiated(out: Tensor, lse: Tensor, call: Arguments) -> tuple[Tensor, ...]:
    """A tensor of the shape and dtype of each result."""
    bias = call.bias if call.bias is not None and call.needs_bias_grad else out.new_empty(0)
    return out, lse, out, lse, call.query, call.key, call.value, bias


attention_double_backward = torch.library.custom_op(
    "fmha::attention_double_backward",
    _double_backward,
    mutates_args=(),
    schema=f"({_DIRECTION_SCHEMA}, {RESULTS_SCHEMA}, {SCHEMA}) -> ({', '.join(['Tensor'] * 8)})",
)


@attention_double_backward.register_fake
def _shapes(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse = arguments[_DIRECTION_COUNT : _DIRECTION_COUNT + 2]
    likes = _differentiated(out, lse, Arguments(*arguments[LEADING_COUNT:]))
    return tuple(x.new_empty(x.shape) for x in likes)


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """For the backward operator."""
    ctx.save_for_backward(*map(savable, inputs[: RESULT_COUNT + TENSOR_COUNT]))
    ctx.constants = inputs[RESULT_COUNT + TENSOR_COUNT :]


def differentiate(
    double_backward: Callable[..., Sequence[Tensor]], ctx: Any, *direction: Tensor | None
) -> tuple[Tensor | None, ...]:
    """A gradient for each argument of the backward operator."""
    tensors, needs = ctx.saved_tensors, ctx.needs_input_grad
    call = Arguments(*tensors[RESULT_COUNT:], *ctx.constants)
    along_bias = direction[3] if call.needs_bias_grad else None
    # An outer transform may differentiate a bias that the inner one held fixed.
    if along_bias is None and call.bias is not None and needs[RESULT_COUNT + 3]:
        along_bias = torch.zeros_like(call.bias)
    call = call._replace(needs_bias_grad=along_bias is not None)
    found = double_backward(*direction[:3], along_bias, *tensors[:RESULT_COUNT], *call)
    return tuple(
        found[index] if index < len(found) and needs[index] else None
        for index in range(RESULT_COUNT + len(call))
    )


def _differentiate(ctx: Any, *direction: Tensor | None) -> Any:
    return differentiate(attention_double_backward, ctx, *direction)


operators.attention_backward.register_autograd(_differentiate, setup_context=setup_context)
attention_double_backward.register_autograd(second_order.refuse_third)
