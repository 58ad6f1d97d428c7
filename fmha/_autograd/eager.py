"""Attention in eager mode."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._autograd import applied_function, bound, direct, operators, second_order, traced
from fmha._autograd.arguments import flatten
from fmha._core import repeats
from fmha._core.alibi import lower_slopes
from fmha._core.dropout import draw_seed
from fmha._core.inputs import Bias, ScaleShift, lse_dtype
from fmha._core.mask import MaskSpec
from fmha._core.memory import are_plain, savable
from fmha._core.problem import BackwardInputs
from fmha._core.sinks import add_sinks, must_follow, sinks_gradient
from fmha._core.validation import check_tensors, check_types, refuse_forward_mode
from fmha._tiles import classify
from fmha.attn_bias._lowering import lower
from fmha.dispatch._record import notify, observers
from fmha.dispatch._routes import Options, Route, abandon, find_route
from fmha.native import BuildError

Tensor = torch.Tensor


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
    seed: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """The output and, if wanted, the LSE. `seed` is that of an attempt that failed to build."""
    try:
        mask = lower(attn_bias, query, key)
    except Exception:
        # Validation waits for a cache miss, but a fault in the tensors is the one to report.
        check_tensors(query, key, value)
        raise
    tensors: tuple[Tensor | None, ...] = (query, key, value)
    if attn_bias is not None:
        tensors += mask.tensors()
    if slopes is not None:
        check_tensors(query, key, value)
        slopes = lower_slopes(slopes, query, mask.layout)
    if slopes is not None or sinks is not None or scale_shift is not None:
        tensors += (slopes, sinks, *(scale_shift or ()))
    if not are_plain(tensors):
        return traced.attend(query, key, value, attn_bias, options, scale_shift, sinks, slopes)
    bias = mask.bias
    needs_gradient = torch.is_grad_enabled() and (
        query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or (bias is not None and bias.requires_grad)
        or (sinks is not None and sinks.requires_grad)
    )
    try:
        # fmt: off
        route = find_route(query, key, value, attn_bias, mask, options, needs_gradient,
                           scale_shift, slopes)
        # fmt: on
    except RuntimeError:
        check_types(query, key, value)  # A nested tensor has no shape to look a route up by.
        raise
    # The context of an op that uses `apply` may be its own, so autograd adds the sinks there too.
    if sinks is not None and (route.uses_apply or (needs_gradient and must_follow(bias))):
        unrounded = options._replace(output_dtype=lse_dtype(query.dtype))
        sinkless = scale_shift, None, slopes, seed
        out, lse = attend(query, key, value, attn_bias, unrounded, True, *sinkless)
        return add_sinks(out, lse, sinks, route.output_dtype)
    if route.p and seed is None and not route.uses_apply:
        seed = _new_seed(route, query)

    try:
        if route.uses_apply:
            inputs = options.inputs(query, key, value, attn_bias, scale_shift, slopes)
            out, lse = applied_function.attend(route, inputs, mask, needs_gradient, wants_lse)
        elif needs_gradient:
            if route.classifies:
                mask = _classified(mask, query, key)
            # A second derivative flows through the LSE too, so that has to be in the graph.
            has_lse = wants_lse or route.has_second_derivatives or sinks is not None
            result = _apply_direct(
                query, key, value, bias, (route, mask, has_lse, slopes, seed), sinks
            )
            out, lse = result if has_lse else (result, None)
        else:
            out, lse = _forward(
                route, query, key, value, mask, seed, wants_lse, scale_shift, sinks, slopes
            )
    except BuildError as error:
        abandon(route, route.forward, error)
        extras = scale_shift, sinks, slopes, seed
        return attend(query, key, value, attn_bias, options, wants_lse, *extras)
    finally:  # Checkpointing ends its second forward with an exception.
        if observers and not route.is_abandoned:
            notify(route.decision)
    if route.output_dtype is not route.kernel_dtype:
        out = out.to(route.output_dtype)
    return out, lse


def _new_seed(route: Route, query: Tensor) -> Tensor:
    if route.forward.DROPOUT_FOLLOWS_SEED:
        return draw_seed(query.device)
    return query.new_empty(1, dtype=torch.int64)  # The op fills it in.


def _forward(
    route: Route,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: MaskSpec,
    seed: Tensor | None,
    wants_lse: bool,
    scale_shift: ScaleShift | None,
    sinks: Tensor | None,
    slopes: Tensor | None,
) -> tuple[Tensor, Any]:
    """The output and the LSE in the caller's rank."""
    is_plain = scale_shift is None and sinks is None and slopes is None
    if is_plain and (
        route.device_index is None or route.device_index == torch._C._cuda_getDevice()
    ):
        launch = route.bound_forward or bound.bind_forward(route, query, key, value, mask, seed)
        if results := launch(query, key, value, mask.layout, seed):
            return results
    out, lse = direct.forward(
        route, query, key, value, mask, seed, scale_shift, sinks, slopes, wants_lse
    )
    # Detached, since autograd forbids some updates in place to a view.
    out = route.geometry.restore_query(out).detach()
    return out, route.geometry.restore_lse(lse).detach() if wants_lse else None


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
        rest: tuple[Route, MaskSpec, bool, Tensor | None, Tensor | None],
        sinks: Tensor | None,
    ) -> Any:
        route, mask, wants_lse, slopes, seed = rest
        out, lse = _forward(route, query, key, value, mask, seed, True, None, sinks, slopes)
        # Every tensor goes through save_for_backward, where checkpointing can drop it and an
        # update in place is caught.
        held = mask.tensors()
        others = sinks, slopes, *held
        if held or sinks is not None or slopes is not None:
            others, mask = tuple(map(savable, others)), mask.without_tensors()
        ctx.save_for_backward(query, key, value, out, lse, seed, *others)
        ctx.route, ctx.mask, ctx.repeats = route, mask, None
        if route.sums_repeats:
            repeats.watch(ctx, key, value)
        if not wants_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Any:
        # Checkpointing lets the tensors be unpacked only once.
        saved, route = ctx.saved_tensors, ctx.route
        if forward_ad._current_level >= 0:
            _refuse_tangents(grad_out, grad_lse)
        records_graph = torch.is_grad_enabled()
        if (
            route.is_abandoned
            or (records_graph and route.has_second_derivatives)
            or not are_plain((grad_out, grad_lse, *saved))
            or (route.sums_repeats and not repeats.sums_suffice(ctx))
        ):
            return _operator_gradients(ctx, saved, grad_out, grad_lse)
        try:
            if records_graph:
                with torch.no_grad():
                    gradients, sources = _direct_gradients(ctx, saved, grad_out, grad_lse)
                return second_order.guard(gradients, (*sources, grad_out, grad_lse))
            if grad_lse is None and (gradients := _bound_gradients(ctx, saved, grad_out)):
                gradients = *gradients, None, None, None
            else:
                gradients = _direct_gradients(ctx, saved, grad_out, grad_lse)[0]
        except BuildError as error:
            abandon(route, route.backward, error)
            return _operator_gradients(ctx, saved, grad_out, grad_lse)
        return tuple(repeats.widened(ctx, gradients)) if route.sums_repeats else gradients


def _refuse_tangents(*grads: Tensor | None) -> None:
    if any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in grads):
        refuse_forward_mode()


def _bound_gradients(ctx: Any, tensors: Any, grad_out: Tensor | None) -> Any:
    """dq, dk and dv, or None. Autograd has made the tensors' device current."""
    query, key, value, out, lse, seed, sinks, slopes, *mask_tensors = tensors
    if grad_out is None or sinks is not None or slopes is not None:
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


def _operator_gradients(
    ctx: Any, tensors: Any, grad_out: Tensor | None, grad_lse: Tensor | None
) -> Any:
    """Through the operator, which torch can map, differentiate and unwrap the tensors of.

    It dispatches anew, so it also replaces an op that failed to build, and gives each repeat of an
    expanded key its own gradient.
    """
    query, key, value, out, lse, seed, sinks, slopes, *mask_tensors = tensors
    route, mask = ctx.route, ctx.mask.with_tensors(mask_tensors)
    options = route.options._replace(forward=route.forward)
    call = flatten((query, key, value), mask, seed, options, needs_gradient=True, slopes=slopes)
    call = call._replace(needs_bias_grad=ctx.needs_input_grad[3])
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    results = out, lse, grad_out, grad_lse
    *gradients, dbias = operators.input_gradients(operators.attention_backward, ctx, results, call)
    needs_dsinks = ctx.needs_input_grad[5]
    dsinks = sinks_gradient(sinks, out, lse, grad_out, grad_lse) if needs_dsinks else None
    return *gradients, dbias if call.needs_bias_grad else None, None, dsinks


# Function.apply spends microseconds on function transforms, which never come this way.
_apply_direct = super(torch.autograd.Function, FmhaAttention).apply
