"""Entry points that leave autograd to the caller."""

from __future__ import annotations

from typing import Any

import torch

from fmha._api import _options, refuse_dropout
from fmha._autograd import applied, operators
from fmha._autograd.arguments import flatten
from fmha._core import autocast, execution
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
from fmha._core.ops import BwOpType, FwOpType
from fmha._core.validation import check_types
from fmha.attn_bias._broadcast import in_rank_five
from fmha.dispatch._queries import choose_backward, route_of
from fmha.dispatch._record import notify
from fmha.dispatch._registry import requested_ops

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
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, key and value, given `grad`, that of the output.

    `output` and `lse` come from `memory_efficient_attention_forward_requires_grad`, or from a merge
    of which these keys were one chunk. The LSE may be padded. It accounts for any sinks.
    """
    refuse_dropout(p, "memory_efficient_attention_backward")
    check_types(query, key, value)
    if (held := bias_tensor(attn_bias)) is not None and held.requires_grad:
        attn_bias = with_bias_tensor(attn_bias, held.detach())
    tensors = autocast.cast_inputs(query, key, value)
    inputs = Inputs(*tensors, attn_bias, p, scale, softcap=softcap, alibi_slopes=alibi_slopes)
    backward = _traced if torch.compiler.is_compiling() else _memory_efficient_attention_backward
    gradients = backward(Context(lse, output), inputs, grad, op)
    dq, dk, dv = gradients.dq, gradients.dk, gradients.dv
    return dq.to(query.dtype), dk.to(key.dtype), dv.to(value.dtype)


def _traced(ctx: Context, inp: Inputs, grad: Tensor, op: BwOpType | str | None) -> Gradients:
    """The backward as one operator, which keeps Dynamo out of the dispatcher and the backends."""
    mask = inp._lower_mask()
    geometry = Geometry.of(inp.query, inp.key, inp.value)
    _check_results(geometry, inp.device, grad=grad, output=ctx.out, lse=ctx.lse)
    lse = execution.packed_lse(ctx.lse, geometry, mask.layout).to(lse_dtype(inp.query.dtype))
    options = _options(inp.p, inp.scale, ctx.out.dtype, op, inp.softcap)
    tensors, slopes = (inp.query, inp.key, inp.value), inp._lower_slopes(mask)
    call = flatten(tensors, mask, None, options, needs_gradient=True, slopes=slopes)
    with torch.no_grad():
        return Gradients(*operators.attention_backward(ctx.out, lse, grad, None, *call)[:3])


def _memory_efficient_attention_forward(inp: Inputs, op: FwOpType | None) -> Tensor:
    """The forward of any `Inputs`, subclasses included."""
    return _forward(inp, op, needs_gradient=False)[0]


def _memory_efficient_attention_forward_requires_grad(
    inp: Inputs, op: FwOpType | None
) -> tuple[Tensor, Context]:
    """The forward of any `Inputs`, and the `Context` for its backward."""
    return _forward(inp, op, needs_gradient=True)


def _forward(inputs: Inputs, op: FwOpType | None, needs_gradient: bool) -> tuple[Tensor, Any]:
    # Only dropout ties the forward to a backward op.
    route = route_of(inputs, op, needs_gradient and bool(inputs.p))
    notify(route.decision)
    out, context = applied.forward(route.forward, route.geometry, inputs, needs_gradient)
    if context is not None and inputs.p and context.op_bw is None:
        context.op_bw = route.backward
    return out, context


def _memory_efficient_attention_backward(
    ctx: Context, inp: Inputs, grad: Tensor, op: BwOpType | str | None
) -> Gradients:
    """The backward of `_memory_efficient_attention_forward_requires_grad`."""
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
    dq, dk, dv, db = applied.backward(chosen, geometry, inp, MaskSpec(bias=mask.bias), ctx, grad)
    held = bias_tensor(inp.attn_bias)
    if db is not None and held is not None:
        db = db.sum_to_size(in_rank_five(held, inp.query.ndim).shape).reshape(held.shape)
    return Gradients(dq, dk, dv, db)


def _check_results(geometry: Geometry, device: torch.device, **results: Tensor) -> None:
    for name, tensor in results.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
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
