"""Attention in eager mode, for a route with an op that overrides `apply`."""

from __future__ import annotations

import copy
from typing import Any

import torch

from fmha._autograd import applied, changes, second_order
from fmha._core import execution, repeats
from fmha._core.inputs import Inputs, bias_tensor, with_bias_tensor
from fmha._core.mask import MaskSpec
from fmha._core.memory import savable
from fmha.dispatch._routes import Route

Tensor = torch.Tensor


def attend(
    route: Route, inputs: Inputs, mask: MaskSpec, needs_gradient: bool, wants_lse: bool
) -> tuple[Tensor, Any]:
    if needs_gradient:
        tensors = inputs.query, inputs.key, inputs.value, mask.bias
        out, lse = FmhaAppliedAttention.apply(*tensors, (route, inputs, mask))
        changes.watch((out,), attn_bias=inputs.attn_bias)
    else:
        out, context = applied.forward(route.forward, route.geometry, inputs, wants_lse)
        lse = context and execution.packed_lse(context.lse, route.geometry, mask.layout)
    return out.to(route.output_dtype), lse


class FmhaAppliedAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        rest: tuple[Route, Inputs, MaskSpec],
    ) -> tuple[Tensor, Tensor]:
        route, inputs, mask = rest
        out, context = applied.forward(route.forward, route.geometry, inputs, True)
        assert context is not None
        ctx.op = None if route.geometry.is_empty else applied.backward_op(route, context)
        held = bias_tensor(inputs.attn_bias)
        others = map(savable, (bias, held, inputs.alibi_slopes))
        ctx.save_for_backward(query, key, value, *others, context.out, context.lse)
        ctx.route, ctx.context = route, copy.copy(context)
        ctx.context.out = ctx.context.lse = None
        ctx.attn_bias = None if held is inputs.attn_bias else inputs.attn_bias
        repeats.watch(ctx, key, value)
        ctx.set_materialize_grads(False)
        return out, execution.packed_lse(context.lse, route.geometry, mask.layout).detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        query, key, value, bias, held, slopes, out, lse = ctx.saved_tensors
        route, context = ctx.route, copy.copy(ctx.context)
        context.out, context.lse, context.grad_lse = out, lse, grad_lse
        attn_bias = ctx.attn_bias if held is None else with_bias_tensor(ctx.attn_bias, held)
        sums = ctx.repeats and query.ndim == 5 and repeats.sums_suffice(ctx)
        if sums:
            key, value = repeats.narrowed(ctx, key, value)
        inputs = route.options.inputs(query, key, value, attn_bias, None, slopes)
        grad = out.new_zeros(route.geometry.out_shape) if grad_out is None else grad_out
        arguments = route.geometry, inputs, MaskSpec(bias=bias), context, grad
        is_forced = "backward" in route.forced
        gradients = applied.backward_or_next(ctx.op, *arguments, is_forced=is_forced)
        if torch.is_grad_enabled():
            sources = (query, key, value, bias, grad_out, grad_lse)
            return *second_order.guard(gradients, sources), None
        return *(repeats.widened(ctx, gradients) if sums else gradients), None
