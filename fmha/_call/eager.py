"""Attention with a gradient in eager mode: one autograd node around the two plans.

It keeps clear of `torch.library`, whose overhead would exceed the rest of the call.
"""

import copy
from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._call import changes, derivatives, plans, repeats, second_order
from fmha._call.lowering import in_standard_form
from fmha._ops.xformers import adapter
from fmha._spec import flat_heads
from fmha._spec.formats import lse_dtype, output_dtype_of
from fmha._spec.memory import are_plain, resolved, savable
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.sinks import add_sinks, must_follow
from fmha._spec.validation import refuse_forward_mode
from fmha.attn_bias._base import Bias

Tensor = torch.Tensor
_is_grad_enabled, _count_modes = torch.is_grad_enabled, torch._C._len_torch_dispatch_stack


def attend(
    request: Request, tensors: Tensors, attn_bias: Bias, plan: plans.Plan | None
) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is wanted."""
    if "sinks" in tensors and plan and _sinks_must_follow(plan, tensors):
        return _with_later_sinks(request, tensors, attn_bias)
    results = _apply((request, tensors, attn_bias, None, plan), *tensors.values())
    out, lse = results if type(results) is tuple else (results, None)
    if attn_bias is not None and out.grad_fn.origin is not None:
        changes.watch((out,), attn_bias=attn_bias)
    return out, lse


def _sinks_must_follow(plan: plans.Plan, tensors: Tensors) -> bool:
    """The `Context` of an op's `apply` may be its own, and so cannot be made to count sinks."""
    return plan.op._style.has_apply or must_follow(tensors.get("bias"))


def _with_later_sinks(request: Request, tensors: Tensors, attn_bias: Bias) -> tuple[Tensor, Tensor]:
    dtype, sinks = tensors["q"].dtype, tensors.pop("sinks")
    unrounded = request._replace(output_dtype=lse_dtype(dtype), wants_lse=True)
    out, lse = attend(unrounded, tensors, attn_bias, None)
    wanted = output_dtype_of(dtype, request.output_dtype, request.is_partial)
    if not request.axes:
        return add_sinks(out, lse, sinks, wanted)
    groups = flat_heads.groups_of(tensors["k"], request.axes)
    out = flat_heads.to_rank_five("out", out, request.axes, groups)
    out, lse = add_sinks(out, lse, sinks, wanted)
    return flat_heads.from_rank_five("out", out, request.axes, tensors), lse


class FmhaAttention(torch.autograd.Function):
    """Its name is what profiles and errors from autograd show."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Tensor) -> Any:
        """`call` holds the arguments of `plans.run`."""
        plan, results = plans.run(*call)
        out, lse = results["out"], results["lse"]
        ctx.plan, ctx.request = plan, plan.backward_request
        ctx.arguments, ctx.names = plan.arguments, plan.saved
        # Every tensor goes through save_for_backward, where checkpointing can drop it and an
        # update in place is caught.
        if plan.saves_more:
            _save_more(ctx, plan, call[1], call[2], results)
        else:
            ctx.save_for_backward(*inputs, out, lse)
        if not plan.shows_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None = None) -> Any:
        tensors = dict(zip(ctx.names, ctx.saved_tensors))  # noqa: B905 (strict is slower)
        tensors["grad_out"] = torch.zeros_like(tensors["out"]) if grad_out is None else grad_out
        if grad_lse is not None:
            tensors["grad_lse"] = grad_lse
        request = ctx.request
        if request.precision is not None or (
            forward_ad._current_level >= 0 and _has_tangents(ctx, grad_out, grad_lse)
        ):
            return _gradients_by_operator(ctx, tensors)
        if ctx.repeats and repeats.sums_suffice(ctx):
            request = request._replace(per_head=False)
        records_graph, has_modes = _is_grad_enabled(), _count_modes()
        is_direct = not (records_graph or has_modes)
        if is_direct and (plan := plans.known_backward(ctx.plan, request, tensors)):
            return _gradients(ctx, request, tensors, plan)

        is_differentiated = records_graph and ctx.plan.may_differentiate
        if has_modes or is_differentiated or not are_plain(tensors.values()):
            if ctx.context is None:
                return _gradients_by_operator(ctx, tensors)
            tensors = {name: resolved(name, x) for name, x in tensors.items()}
        with torch.no_grad():
            gradients = _gradients(ctx, request, tensors, None)
        sources = [x for name, x in tensors.items() if name not in ("out", "lse")]
        return second_order.guard(gradients, sources) if records_graph else gradients


# What a node holds unless `_save_more` says otherwise.
_Node: Any = FmhaAttention._backward_cls
_Node.origin = _Node.context = _Node.repeats = None


def _save_more(
    ctx: Any, plan: plans.Plan, tensors: Tensors, attn_bias: Bias, results: Tensors
) -> None:
    ctx.arguments = tuple(tensors)  # A plan that took over from a failed one also has its seed.
    saved = {**tensors, "out": results["out"], "lse": results["lse"]}
    for name in ctx.arguments[3:]:
        saved[name] = savable(saved[name])
    if "tiles" in results:
        saved.update(results["tiles"])
        del saved["dense"]
    if "seed" in results:
        saved["seed"] = results["seed"]
    if plan.reads_inputs:
        _keep_for_xformers(ctx, plan, attn_bias, results.get("context"), saved)
    if plan.sums_repeats:
        repeats.watch(ctx, tensors["k"], tensors["v"])
    ctx.names = tuple(saved)
    ctx.save_for_backward(*saved.values())


def _keep_for_xformers(
    ctx: Any, plan: plans.Plan, attn_bias: Bias, context: Any, saved: Tensors
) -> None:
    request, backward = ctx.request, plan.decision.backward
    if not isinstance(attn_bias, Tensor):  # A tensor is saved, and its object rebuilt from that.
        ctx.origin = attn_bias
    if context is not None and saved["out"].numel() and saved["k"].numel():
        backward = adapter.backward_op(plan.op, context, request.backward, backward)
        ctx.request, ctx.context = request._replace(chosen=(plan.op, backward)), copy.copy(context)
        saved.update(context_out=context.out, context_lse=context.lse)
        ctx.context.out = ctx.context.lse = None


def _gradients(ctx: Any, request: Request, tensors: Tensors, plan: plans.Plan | None) -> Any:
    context, needs = ctx.context, ctx.needs_input_grad
    if context is not None:
        context = copy.copy(context)
        context.out, context.lse = tensors["context_out"], tensors["context_lse"]
    results: Tensors = {}
    if needs[1] or needs[2] or needs[3] or request.needs_bias_grad or request.trained:
        plan, results = plans.run(request, tensors, ctx.origin, context, plan)
        if plan.sums_repeats:
            repeats.widen(ctx, results)
    if True not in needs[4:]:
        return None, results["dq"], results["dk"], results["dv"], *[None] * (len(needs) - 4)
    if request.axes and "sinks" in tensors:
        tensors = in_standard_form(request, tensors)[1]
    return derivatives.by_argument(ctx, request, results, tensors)


def _gradients_by_operator(ctx: Any, tensors: Tensors) -> tuple[Tensor | None, ...]:
    """Through the operator, which torch can map, differentiate and unwrap the tensors of."""
    request, standard = in_standard_form(ctx.request, tensors)
    request = request._replace(forward=request.chosen[0])
    standard.pop("max_scores", None)
    # A second derivative flows through the LSE, which costs each forward time to show.
    if _is_grad_enabled() and not ctx.plan.shows_lse and request.precision is None:
        standard["out"], standard["lse"] = derivatives.with_graph(request, standard)
    request, standard = derivatives.without_float8(request, standard)
    results = derivatives.input_gradients(ctx, request, standard)
    if axes := ctx.request.axes:
        results = {n: flat_heads.from_rank_five(n, x, axes, tensors) for n, x in results.items()}
    if "dbias" in results:
        results["dbias"] = results["dbias"].reshape(tensors["bias"].shape).to(tensors["bias"].dtype)
    return derivatives.by_argument(ctx, request, results, standard)


def _has_tangents(ctx: Any, *grads: Tensor | None) -> bool:
    found = any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in grads)
    if found and ctx.context is not None:
        refuse_forward_mode(f"for the backward of {ctx.plan.op.NAME}", "Force no op.")
    return found


# Function.apply spends microseconds on function transforms, which never come this way.
_apply = super(torch.autograd.Function, FmhaAttention).apply
