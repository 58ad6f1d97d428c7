"""Attention in eager mode."""

from __future__ import annotations

import copy
from typing import Any

import torch

from fmha._autograd import applied, bound, direct, operators, second_order
from fmha._autograd.arguments import flatten
from fmha._core import execution
from fmha._core.alibi import lower_slopes
from fmha._core.dropout import draw_seed
from fmha._core.geometry import needs_per_head_gradients
from fmha._core.inputs import Bias, Inputs, ScaleShift, bias_tensor, lse_dtype, with_bias_tensor
from fmha._core.mask import MaskSpec
from fmha._core.problem import BackwardInputs
from fmha._core.sinks import add_sinks, must_follow, sinks_gradient
from fmha._core.validation import check_tensors, check_types
from fmha._tiles import classify
from fmha.attn_bias._lowering import lower
from fmha.dispatch._record import notify, observers
from fmha.dispatch._routes import Options, Route, find_route

Tensor = torch.Tensor
_has_storage = torch._C._has_storage


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias,
    options: Options,
    wants_lse: bool,
    scale_shift: ScaleShift | None = None,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The output and, if wanted, the LSE."""
    try:
        mask = lower(attn_bias, query, key)
    except Exception:
        # Validation waits for a cache miss, but a fault in the tensors is the one to report.
        check_tensors(query, key, value)
        raise
    if slopes is not None:
        check_tensors(query, key, value)
        slopes = lower_slopes(slopes, query, mask.layout)
    bias = mask.bias
    needs_gradient = per_head = False
    if torch.is_grad_enabled():
        needs_gradient = query.requires_grad or (bias is not None and bias.requires_grad)
        if key.requires_grad or value.requires_grad:
            needs_gradient = True
            if 0 in key.stride() or 0 in value.stride():
                per_head = needs_per_head_gradients(key, value)
        elif sinks is not None and sinks.requires_grad:
            needs_gradient = True
    try:
        # fmt: off
        route = find_route(query, key, value, attn_bias, mask, options, needs_gradient, per_head,
                           scale_shift, slopes)
        # fmt: on
    except RuntimeError:
        check_types(query, key, value)  # A nested tensor has no shape to look a route up by.
        raise
    # The context of an op that uses `apply` may be its own, so autograd adds the sinks there too.
    if sinks is not None and (route.uses_apply or (needs_gradient and must_follow(bias))):
        unrounded = options._replace(output_dtype=lse_dtype(query.dtype))
        out, lse = attend(query, key, value, attn_bias, unrounded, True, scale_shift, None, slopes)
        return add_sinks(out, lse, sinks, route.output_dtype)
    if observers:
        notify(route.decision)

    if route.uses_apply:
        inputs = options.inputs(query, key, value, attn_bias, scale_shift, slopes)
        if needs_gradient:
            out, lse = FmhaAppliedAttention.apply(query, key, value, bias, (route, inputs, mask))
        else:
            out, context = applied.forward(route.forward, route.geometry, inputs, wants_lse)
            lse = context and execution.packed_lse(context.lse, route.geometry, mask.layout)
        return out.to(route.output_dtype), lse
    if needs_gradient:
        if route.classifies:
            mask = _classified(mask, query, key)
        # A second derivative flows through the LSE too, so that has to be in the graph.
        wants_lse = wants_lse or route.has_second_derivatives or sinks is not None
        result = _apply_direct(query, key, value, bias, (route, mask, wants_lse, slopes), sinks)
        out, lse = result if wants_lse else (result, None)
    else:
        out, lse, _ = _forward(
            route, query, key, value, mask, wants_lse, scale_shift, sinks, slopes
        )
    if route.output_dtype is not route.kernel_dtype:
        out = out.to(route.output_dtype)
    return out, lse


def _forward(
    route: Route,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: MaskSpec,
    wants_lse: bool,
    scale_shift: ScaleShift | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
) -> tuple[Tensor, Any, Tensor | None]:
    """The output and the LSE in the caller's rank, and the seed."""
    seed = None
    if route.p and route.forward.DROPOUT_FOLLOWS_SEED:
        seed = draw_seed(query.device)
    elif route.p:  # The op fills it in.
        seed = query.new_empty(1, dtype=torch.int64)
    is_plain = scale_shift is None and sinks is None and slopes is None
    if is_plain and (
        route.device_index is None or route.device_index == torch._C._cuda_getDevice()
    ):
        launch = route.bound_forward or bound.bind_forward(route, query, key, value, mask, seed)
        if results := launch(query, key, value, mask.layout, seed):
            return *results, seed
    out, lse = direct.forward(
        route, query, key, value, mask, seed, scale_shift, sinks, slopes, wants_lse
    )
    # Detached, since autograd forbids some updates in place to a view.
    out = route.geometry.restore_query(out).detach()
    return out, route.geometry.restore_lse(lse).detach() if wants_lse else None, seed


def _classified(mask: MaskSpec, query: Tensor, key: Tensor) -> MaskSpec:
    assert mask.dense is not None
    return mask._replace(dense=None, tiles=classify(mask.dense, query.shape[1], key.shape[1]))


class FmhaAttention(torch.autograd.Function):
    """Reshapes inside the function, so that a call adds one node to the graph.

    Its name is what profiles and errors from autograd show.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None,
        rest: tuple[Route, MaskSpec, bool, Tensor | None],
        sinks: Tensor | None,
    ) -> Any:
        route, mask, wants_lse, slopes = rest
        out, lse, seed = _forward(route, query, key, value, mask, True, None, sinks, slopes)
        # Every tensor goes through save_for_backward, where checkpointing can drop it and an
        # update in place is caught.
        held = mask.tensors()
        ctx.save_for_backward(query, key, value, out, lse, seed, sinks, slopes, *held)
        ctx.route, ctx.mask = route, mask.without_tensors() if held else mask
        if not wants_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Any:
        # Checkpointing lets the tensors be unpacked only once.
        saved = ctx.saved_tensors
        if grad_lse is None and (gradients := _bound_gradients(ctx, saved, grad_out)):
            return *gradients, None, None, None
        records_graph = torch.is_grad_enabled() and ctx.route.has_second_derivatives
        if records_graph or _is_batched(grad_out) or _is_batched(grad_lse):
            return _operator_gradients(ctx, saved, grad_out, grad_lse)
        if torch.is_grad_enabled():
            with torch.no_grad():
                gradients, sources = _direct_gradients(ctx, saved, grad_out, grad_lse)
            return second_order.guard(gradients, (*sources, grad_out, grad_lse))
        return _direct_gradients(ctx, saved, grad_out, grad_lse)[0]


def _bound_gradients(ctx: Any, tensors: Any, grad_out: Tensor | None) -> Any:
    """dq, dk and dv, or None. Autograd has made the tensors' device current."""
    query, key, value, out, lse, seed, sinks, slopes, *mask_tensors = tensors
    is_plain = sinks is None and slopes is None and not torch.is_grad_enabled()
    if grad_out is None or not (is_plain and _has_storage(grad_out)):
        return None
    route, mask = ctx.route, ctx.mask.with_tensors(mask_tensors) if mask_tensors else ctx.mask
    strides = (
        query.stride(), key.stride(), value.stride(), out.stride(), lse.stride(), grad_out.stride()
    )  # fmt: skip
    launch = route.bound_backwards.get(strides) or bound.bind_backward(
        route, strides, (query, key, value, out, lse, grad_out), mask, seed
    )
    return launch(query, key, value, out, lse, grad_out, mask.layout, seed)


def _direct_gradients(
    ctx: Any, tensors: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> Any:
    """One for each argument of the forward, and the tensors that they depend on."""
    query, key, value, out, lse, seed, sinks, slopes, *mask_tensors = tensors
    route, needs = ctx.route, ctx.needs_input_grad
    mask, geometry = ctx.mask.with_tensors(mask_tensors), route.geometry
    out = geometry.lower_query(out)
    saved = BackwardInputs(
        out,
        geometry.lower_lse(lse),
        out.new_zeros(()).expand_as(out) if grad_out is None else geometry.lower_query(grad_out),
        None if grad_lse is None else geometry.lower_lse(grad_lse),
        needs[3],
    )
    gradients: Any = (None,) * 4
    if not needs[5] or any(needs[:4]):
        gradients = direct.backward(route, (query, key, value), mask, seed, saved, slopes)
    dsinks = sinks_gradient(sinks, *saved[:4]) if needs[5] else None
    return (*gradients, None, dsinks), (query, key, value, mask.bias, sinks)


def _is_batched(grad: Tensor | None) -> bool:
    """As it is under ``is_grads_batched``, or a vmap over the backward alone."""
    return grad is not None and not _has_storage(grad)


def _operator_gradients(
    ctx: Any, tensors: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> Any:
    """Through the operator, which torch can map and differentiate, unlike a kernel."""
    query, key, value, out, lse, seed, sinks, slopes, *mask_tensors = tensors
    route, mask = ctx.route, ctx.mask.with_tensors(mask_tensors)
    options = route.options._replace(forward=route.forward, backward=route.backward)
    call = flatten((query, key, value), mask, seed, options, needs_gradient=True, slopes=slopes)
    call = call._replace(needs_bias_grad=ctx.needs_input_grad[3])
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    *gradients, dbias = operators.attention_backward(out, lse, grad_out, grad_lse, *call)
    needs_dsinks = ctx.needs_input_grad[5]
    dsinks = sinks_gradient(sinks, out, lse, grad_out, grad_lse) if needs_dsinks else None
    return *gradients, dbias if call.needs_bias_grad else None, None, dsinks


# Function.apply spends microseconds on function transforms, which never come this way.
_apply_direct = super(torch.autograd.Function, FmhaAttention).apply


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
        results = context.out, context.lse
        ctx.save_for_backward(query, key, value, bias, held, inputs.alibi_slopes, *results)
        ctx.route, ctx.context = route, copy.copy(context)
        ctx.context.out = ctx.context.lse = None
        ctx.attn_bias = None if held is inputs.attn_bias else inputs.attn_bias
        ctx.set_materialize_grads(False)
        return out, execution.packed_lse(context.lse, route.geometry, mask.layout).detach()

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        query, key, value, bias, held, slopes, out, lse = ctx.saved_tensors
        route, context = ctx.route, copy.copy(ctx.context)
        context.out, context.lse, context.grad_lse = out, lse, grad_lse
        attn_bias = ctx.attn_bias if held is None else with_bias_tensor(ctx.attn_bias, held)
        inputs = route.options.inputs(query, key, value, attn_bias, None, slopes)
        grad = out.new_zeros(route.geometry.out_shape) if grad_out is None else grad_out
        mask = MaskSpec(bias=bias)
        gradients = applied.backward(ctx.op, route.geometry, inputs, mask, context, grad)
        if torch.is_grad_enabled():
            sources = (query, key, value, bias, grad_out, grad_lse)
            return *second_order.guard(gradients, sources), None
        return *gradients, None
