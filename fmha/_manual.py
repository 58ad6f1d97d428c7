"""Entry points that leave autograd to the caller."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._api import _options
from fmha._autograd import applied, operators, traced
from fmha._autograd.arguments import flatten
from fmha._core import autocast, chunks, execution
from fmha._core.alibi import lower_slopes
from fmha._core.causal_bias import without_causal_bias
from fmha._core.geometry import Geometry
from fmha._core.inputs import (
    Bias,
    Context,
    Gradients,
    Inputs,
    bias_tensor,
    lse_dtype,
    with_bias_tensor,
)
from fmha._core.mask import MaskSpec
from fmha._core.memory import are_plain
from fmha._core.ops import BwOpType, FwOpType
from fmha._core.validation import check_types, refuse_dropout
from fmha.attn_bias._broadcast import in_rank_five
from fmha.attn_bias._lowering import lower
from fmha.dispatch._queries import choose_backward, route_of
from fmha.dispatch._record import notify
from fmha.dispatch._registry import requested_ops
from fmha.dispatch._routes import Options, abandon
from fmha.native import BuildError

Tensor = torch.Tensor


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: BwOpType | str | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    keys_after: chunks.KeysAfter | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, key and value, given `grad`, that of the output.

    `output` and `lse` come from `memory_efficient_attention_forward_requires_grad`, or from a merge
    of which these keys were one chunk. The LSE may be padded. It accounts for any sinks.
    With `alibi_slopes`, repeat a chunk's `keys_after`. Each repeat of an expanded key or value gets
    its own gradient.
    """
    refuse_dropout(p, "memory_efficient_attention_backward")
    check_types(query, key, value)
    attn_bias = without_causal_bias(attn_bias, query, key)
    if (held := bias_tensor(attn_bias)) is not None and held.requires_grad:
        attn_bias = with_bias_tensor(attn_bias, held.detach())
    tensors = autocast.cast_inputs(query, key, value)
    after = chunks.checked_keys_after(keys_after, alibi_slopes, is_required=False)
    _check_types(grad=grad, output=output, lse=lse)
    options = _options(p, scale, output.dtype, op, softcap)
    inputs = options._replace(output_dtype=None).inputs(*tensors, attn_bias, None, alibi_slopes)
    if (
        torch.compiler.is_compiling()
        or after is not None
        or forward_ad._current_level >= 0
        or not are_plain((grad, output, lse, *tensors))
    ):
        gradients = _traced(Context(lse, output), inputs, grad, options, after)
    else:
        gradients = _memory_efficient_attention_backward(Context(lse, output), inputs, grad, op)
    dq, dk, dv = gradients.dq, gradients.dk, gradients.dv
    return dq.to(query.dtype), dk.to(key.dtype), dv.to(value.dtype)


def _traced(
    ctx: Context, inp: Inputs, grad: Tensor, options: Options, after: chunks.KeysAfter | None
) -> Gradients:
    """The backward as one operator, which torch can trace, map and unwrap the tensors of."""
    query, key, value, slopes = inp.query, inp.key, inp.value, inp.alibi_slopes
    traced.check(query, key, value, options._replace(output_dtype=None))
    mask, geometry = lower(inp.attn_bias, query, key), Geometry.of(query, key, value)
    _check_results(geometry, inp.device, grad=grad, output=ctx.out, lse=ctx.lse)
    lse = execution.packed_lse(ctx.lse, geometry, mask.layout).to(lse_dtype(query.dtype))
    slopes = None if slopes is None else lower_slopes(slopes, query, mask.layout)
    with torch.no_grad():
        chunk = None
        if after is not None and slopes is not None:
            chunk = chunks.place(query, key, mask, slopes, after)
            key, value, mask, lse = (
                chunk.keys(key),
                chunk.keys(value),
                chunk.mask,
                lse + chunk.penalty,
            )
        call = flatten((query, key, value), mask, None, options, needs_gradient=True, slopes=slopes)
        dq, dk, dv, _ = operators.attention_backward(ctx.out, lse, grad, None, *call)
        if chunk is not None:
            dk, dv = chunk.key_gradient(dk, inp.key), chunk.key_gradient(dv, inp.value)
    return Gradients(dq, dk, dv)


def _memory_efficient_attention_forward(inp: Inputs, op: FwOpType | None) -> Tensor:
    """The forward of any `Inputs`, subclasses included."""
    return _forward(inp, op, needs_gradient=False)[0]


def _memory_efficient_attention_forward_requires_grad(
    inp: Inputs, op: FwOpType | None
) -> tuple[Tensor, Context]:
    """The forward of any `Inputs`, and the `Context` for its backward."""
    return _forward(inp, op, needs_gradient=True)


def _forward(inputs: Inputs, op: FwOpType | None, needs_gradient: bool) -> tuple[Tensor, Any]:
    inputs._check_arguments()
    inputs = inputs._plain()
    # Only dropout ties the forward to a backward op.
    route = route_of(inputs, op, needs_gradient and bool(inputs.p))
    try:
        out, context = applied.forward(route.forward, route.geometry, inputs, needs_gradient)
    except BuildError as error:
        abandon(route, route.forward, error)
        return _forward(inputs, op, needs_gradient)
    notify(route.decision)
    if context is not None and inputs.p and context.op_bw is None:
        context.op_bw = route.backward
    return out, context


def _memory_efficient_attention_backward(
    ctx: Context, inp: Inputs, grad: Tensor, op: BwOpType | str | None
) -> Gradients:
    """The backward of `_memory_efficient_attention_forward_requires_grad`."""
    inp._check_arguments()
    inp = inp._plain()
    mask = inp._lower_mask()
    geometry = Geometry.of(inp.query, inp.key, inp.value)
    _check_results(geometry, inp.device, grad=grad, output=ctx.out, lse=ctx.lse)
    execution.packed_lse(ctx.lse, geometry, mask.layout)
    named_forward, asked = requested_ops(op)
    if asked is None and named_forward is not None:
        raise ValueError(f"op is {named_forward.NAME}, a forward op; give a backward op.")
    if asked is not None and ctx.op_bw is not None and asked is not ctx.op_bw:
        raise ValueError(f"op is {asked.NAME}, but only {ctx.op_bw.NAME} can follow this forward.")
    is_packed = ctx.lse.shape[0] == inp.query.shape[0]
    chosen = choose_backward(inp, mask, asked or ctx.op_bw, is_packed)
    arguments = geometry, inp, MaskSpec(bias=mask.bias), ctx, grad
    dq, dk, dv, db = applied.backward_or_next(chosen, *arguments, is_forced=asked is not None)
    held = bias_tensor(inp.attn_bias)
    if db is not None and held is not None:
        db = db.sum_to_size(in_rank_five(held, inp.query.ndim).shape).reshape(held.shape)
    return Gradients(dq, dk, dv, db)


def _check_types(**results: object) -> None:
    for name, tensor in results.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")


def _check_results(geometry: Geometry, device: torch.device, **results: Tensor) -> None:
    _check_types(**results)
    for name, tensor in results.items():
        if tensor.device != device or not tensor.is_floating_point():
            raise ValueError(
                f"{name} is {tensor.dtype} on {tensor.device}; it must be floating point and on "
                f"the query's device, {device}."
            )
        if name != "lse" and tensor.shape != geometry.out_shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but the output of these inputs has "
                f"{list(geometry.out_shape)}."
            )
