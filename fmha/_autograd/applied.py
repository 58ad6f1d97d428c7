"""Runs a route through `apply`, giving its ops what xFormers would give them."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator

import torch

from fmha._core import execution
from fmha._core.geometry import Geometry
from fmha._core.inputs import Context, Inputs, bias_tensor, with_bias_tensor
from fmha._core.mask import MaskSpec
from fmha._core.memory import resolved
from fmha._core.ops import AttentionOpBase, BwOpType, FwOpType
from fmha._core.problem import ProblemGradients
from fmha.dispatch._queries import replace_backward
from fmha.dispatch._routes import Route
from fmha.native import BuildError


@contextlib.contextmanager
def _as_in_eager_mode(device: torch.device) -> Iterator[None]:
    """No graph is recorded, but an op may record one of its own, even inside a custom operator."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.AutogradFunctionality, torch.is_inference_mode_enabled()),
        exclude(keys.ADInplaceOrView, False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        execution.on_device(device),
    ):
        yield


def _inputs_for(op: type[AttentionOpBase], inputs: Inputs) -> Inputs:
    """Rank 4 or 5 and, for an op in xFormers' style, nothing left to broadcast."""
    inputs = copy.copy(inputs._plain())
    held = bias_tensor(inputs.attn_bias)
    inputs.normalize_bmhk()
    query, tensor = inputs.query, bias_tensor(inputs.attn_bias)
    if not op._implements_run:
        inputs.key, inputs.value = (
            x.expand(-1, -1, *query.shape[2:-1], -1) for x in (inputs.key, inputs.value)
        )
        if tensor is not None:
            scores = (query.shape[0], *query.shape[2:-1], query.shape[1], inputs.key.shape[1])
            tensor = tensor.to(query.dtype).expand(scores)
    if tensor is not None and held is not None and tensor is not held:
        tensor = tensor.detach().requires_grad_(held.requires_grad)
        inputs.attn_bias = with_bias_tensor(inputs.attn_bias, tensor)
    return inputs


def forward(
    op: FwOpType, geometry: Geometry, inputs: Inputs, needs_context: bool
) -> tuple[torch.Tensor, Context | None]:
    """The output in the caller's rank. The context is the op's own, so its LSE may be padded."""
    if geometry.is_empty and not op._implements_run:
        out = inputs.query.new_zeros(geometry.out_shape, dtype=inputs.get_output_dtype())
        lse = inputs.query.new_full(geometry.lse_shape, -torch.inf, dtype=torch.float32)
        return out, Context(lse, out)
    with _as_in_eager_mode(inputs.device):
        out, context = op.apply(_inputs_for(op, inputs), needs_context)
    if needs_context and context is None:
        raise RuntimeError(f"{op.NAME}.apply(needs_gradient=True) returned no Context.")
    return out.reshape(geometry.out_shape).contiguous().detach(), context


def backward_op(route: Route, context: Context) -> BwOpType:
    """The backward op, now that the forward has had its chance to pin one."""
    pinned, asked = context.op_bw, route.options.backward
    if pinned is not None and asked is not None and pinned is not asked:
        raise ValueError(
            f"The backward op is {asked.NAME}, but {route.forward.NAME} can be followed only by "
            f"{pinned.NAME}. Name that one, or leave the backward op None."
        )
    op = pinned or route.backward
    if op is None:
        raise NotImplementedError(
            f"No backward op can repeat the dropout of {route.forward.NAME}, "
            "and it set no Context.op_bw."
        )
    return op


def backward_or_next(
    op: BwOpType,
    geometry: Geometry,
    inputs: Inputs,
    mask: MaskSpec,
    context: Context,
    grad: torch.Tensor,
    is_forced: bool,
) -> ProblemGradients:
    """`backward` on `op` or, if that fails to build and was not forced, on the next that can."""
    while True:
        try:
            return backward(op, geometry, inputs, mask, context, grad)
        except BuildError as error:
            if is_forced:
                raise
            is_packed = context.lse.shape[0] == inputs.query.shape[0]
            op = replace_backward(inputs, op, is_packed, error)


def backward(
    op: BwOpType,
    geometry: Geometry,
    inputs: Inputs,
    mask: MaskSpec,
    context: Context,
    grad: torch.Tensor,
) -> ProblemGradients:
    """Gradients shaped as the query, key, value and ``mask.bias``."""
    tensors = (inputs.query, inputs.key, inputs.value)
    bias = mask.bias if mask.bias is not None and mask.bias.requires_grad else None
    if geometry.is_empty:
        dq, dk, dv = (x.new_zeros(x.shape) for x in tensors)
        return ProblemGradients(dq, dk, dv, None if bias is None else torch.zeros_like(bias))
    if context.grad_lse is not None and not op._implements_run:
        raise NotImplementedError(
            f"The loss depends on the LSE, but {op.NAME} implements only apply(), which takes no "
            "gradient for it. Use another backward op."
        )
    context, grad = copy.copy(resolved("ctx", context)), resolved("grad", grad)
    if inputs.query.ndim == 3:
        grad = grad.unsqueeze(2)
        context.out = context.out.reshape(grad.shape)
    with _as_in_eager_mode(inputs.device):
        grads = op.apply(context, _inputs_for(op, inputs), grad)
    dq, dk, dv = (
        (result.squeeze(2) if x.ndim == 3 else result).sum_to_size(x.shape)
        for result, x in zip((grads.dq, grads.dk, grads.dv), tensors, strict=True)
    )
    if bias is None:
        return ProblemGradients(dq, dk, dv)
    if (db := grads.db) is None:
        raise RuntimeError(f"{op.NAME}.apply() returned no gradient for the bias.")
    if db.numel() == bias.numel():
        return ProblemGradients(dq, dk, dv, db.reshape(bias.shape))
    db = db.unsqueeze(2) if db.ndim == 4 else db
    return ProblemGradients(dq, dk, dv, db.sum_to_size(bias.shape))
