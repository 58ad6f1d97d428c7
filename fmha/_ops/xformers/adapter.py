"""Between `apply` and the rest of fmha, both ways.

`forward` and `backward` call an op's `apply` with what xFormers would give it. The two functions
that end in ``by_run`` are the `apply` of an op that implements `run`.
"""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch

from fmha._ops import steps
from fmha._ops.capability import float8_reasons
from fmha._ops.xformers.inputs import (
    Context,
    Gradients,
    Inputs,
    bias_needs_gradient,
    bias_tensor,
    with_bias_tensor,
)
from fmha._spec.dropout import draw_seed
from fmha._spec.formats import kernel_output_dtype, lse_dtype
from fmha._spec.geometry import Geometry, cache_rows
from fmha._spec.mask import Layout
from fmha._spec.memory import resolved
from fmha._spec.problem import BackwardInputs, Problem, Tensors
from fmha._spec.sinks import add_sinks
from fmha._spec.target import on_device


@contextlib.contextmanager
def _as_in_eager_mode(device: torch.device) -> Iterator[None]:
    """No graph is recorded, but an op may record one of its own, even inside a custom operator."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.AutogradFunctionality, torch.is_inference_mode_enabled()),
        exclude(keys.ADInplaceOrView, False),
        torch.no_grad(),
        torch._C._DisableAutocast(),
        on_device(device),
    ):
        yield


def _inputs_for(op: Any, inputs: Inputs) -> Inputs:
    """Rank 4 or 5 and, for an op in xFormers' style, nothing left to broadcast."""
    inputs = copy.copy(inputs._plain())
    inputs.sinks = None  # They are added afterwards.
    held = bias_tensor(inputs.attn_bias)
    inputs.normalize_bmhk()
    inputs._join_pages()
    query, tensor = inputs.query, bias_tensor(inputs.attn_bias)
    if not op._style.has_run:
        inputs.key, inputs.value = (
            x.expand(-1, -1, *query.shape[2:-1], -1) for x in (inputs.key, inputs.value)
        )
        if tensor is not None:
            rows = cache_rows(query, inputs.key)
            scores = (query.shape[0], *query.shape[2:-1], query.shape[1], rows)
            tensor = tensor.to(query.dtype).expand(scores)
    if tensor is not None and held is not None and tensor is not held:
        tensor = tensor.detach().requires_grad_(held.requires_grad)
        inputs.attn_bias = with_bias_tensor(inputs.attn_bias, tensor)
    return inputs


def forward(
    op: Any, geometry: Geometry, inputs: Inputs, needs_context: bool
) -> tuple[torch.Tensor, Context | None]:
    """The output in the caller's rank. The context is the op's own, so its LSE may be padded."""
    if geometry.is_empty and not op._style.has_run:
        out = inputs.query.new_zeros(geometry.out_shape, dtype=inputs.get_output_dtype())
        lse = inputs.query.new_full(geometry.lse_shape, -torch.inf, dtype=torch.float32)
        return out, Context(lse, out)
    with _as_in_eager_mode(inputs.device):
        out, context = op.apply(_inputs_for(op, inputs), needs_context)
    if needs_context and context is None:
        raise RuntimeError(f"{op.NAME}.apply(needs_gradient=True) returned no Context.")
    return out.reshape(geometry.out_shape).contiguous().detach(), context


def check_context_survives(
    forward: Any, backward: Any, context: Context, p: float, layout: Layout | None
) -> None:
    """Only the output and the packed LSE reach the backward operator."""
    is_padded = layout is not None and not forward.VARLEN_LSE_PACKED
    if p or is_padded or type(context) is not Context or context.op_bw not in (None, backward):
        raise NotImplementedError(
            f"{forward.NAME} keeps state in its Context (for dropout, a padded LSE or its "
            "own backward), which cannot pass through torch.compile or a function transform. "
            "Implement run() in place of apply(), or call it eagerly."
        )


def backward_op(forward: Any, context: Context, asked: Any, chosen: Any) -> Any:
    """The backward op, now that the forward has had its chance to pin one."""
    pinned = context.op_bw
    if pinned is not None and asked is not None and pinned is not asked:
        raise ValueError(
            f"The backward op is {asked.NAME}, but {forward.NAME} can be followed only by "
            f"{pinned.NAME}. Name that one, or leave the backward op None."
        )
    if pinned is None and chosen is None:
        raise NotImplementedError(
            f"No backward op can repeat the dropout of {forward.NAME}, and it set no Context.op_bw."
        )
    return pinned or chosen


def backward(
    op: Any, inputs: Inputs, context: Context, grad: torch.Tensor, bias: tuple[int, ...] | None
) -> Tensors:
    """Gradients shaped as the query, key and value, and one of the rank-5 shape `bias`."""
    if context.grad_lse is not None and not op._style.has_run:
        raise NotImplementedError(
            f"The loss depends on the LSE, but {op.NAME} implements only apply(), which takes no "
            "gradient for it. Use another backward op."
        )
    context = copy.copy(resolved("ctx", context))
    if inputs.query.ndim == 3:
        grad = grad.unsqueeze(2)
        context.out = context.out.reshape(grad.shape)
    with _as_in_eager_mode(inputs.device):
        grads = op.apply(context, _inputs_for(op, inputs), grad)
    results = {}
    for name, x in ("dq", inputs.query), ("dk", inputs.key), ("dv", inputs.value):
        result = getattr(grads, name)
        result = result.squeeze(2) if x.ndim == 3 else result
        results[name] = result.reshape(*x.shape[:2], *result.shape[2:]).sum_to_size(x.shape)
    if bias is None:
        return results
    if (db := grads.db) is None:
        raise RuntimeError(f"{op.NAME}.apply() returned no gradient for the bias.")
    if db.numel() != torch.Size(bias).numel():
        db = (db.unsqueeze(2) if db.ndim == 4 else db).sum_to_size(bias)
    return results | {"dbias": db.reshape(bias)}


def _refuse_scales(op: Any, problem: Problem) -> None:
    """A direct call of `apply` has not been through the dispatcher."""
    if problem.k_scale is not None and not op.SUPPORTS_FLOAT8_KV:
        raise ValueError(f"key and value are {problem.k.dtype}, which {op.NAME} cannot read.")
    if problem.score_mod is not None and not op.SUPPORTS_SCORE_MOD:
        raise ValueError(f"score_mod is given, which {op.NAME} does not support.")
    for reason in float8_reasons(op, problem):
        raise ValueError(f"{op.NAME} {reason}. Call memory_efficient_attention, which adapts them.")


def forward_by_run(
    op: Any, inputs: Inputs, needs_gradient: bool
) -> tuple[torch.Tensor, Context | None]:
    inputs._check_arguments()
    inputs = inputs._plain()
    mask = resolved("attn_bias", inputs._lower_mask())  # A user's bias makes a tensor of its own.
    geometry = inputs._geometry(joins_pages=not op.SUPPORTS_PAGE_AXIS)
    with torch.no_grad(), torch._C._DisableAutocast(), on_device(inputs.device):
        seed = draw_seed(inputs.device) if inputs.p else None
        problem = inputs._problem(geometry, mask)._replace(seed=seed, sinks=None)
        _refuse_scales(op, problem)
        run = steps.empty_results if geometry.is_empty else op.run
        out, lse = run(problem, needs_gradient)
        out, lse = out.view(geometry.out_shape), lse.view(geometry.lse_shape)
        if inputs.sinks is not None:
            out, lse = add_sinks(out, lse, inputs.sinks, out.dtype)
        out = out.to(inputs.get_output_dtype())
    return out, Context(lse, out, rng_state=seed) if needs_gradient else None


def backward_by_run(op: Any, context: Context, inputs: Inputs, grad: torch.Tensor) -> Gradients:
    if inputs.p and context.rng_state is None:
        raise ValueError("With dropout, ctx must be the forward's: it has no rng_state.")
    inputs._check_arguments()
    inputs, context, grad = inputs._plain(), resolved("ctx", context), resolved("grad", grad)
    with torch.enable_grad():  # So that the lowered bias tells whether it needs a gradient.
        mask = resolved("attn_bias", inputs._lower_mask())
    geometry = inputs._geometry(joins_pages=True, per_head=True)
    dtype = kernel_output_dtype(inputs.query.dtype, context.out.dtype)
    with torch.no_grad(), torch._C._DisableAutocast(), on_device(inputs.device):
        lse = geometry.packed_lse(context.lse, mask.layout).to(lse_dtype(dtype))
        results = {"out": context.out.to(dtype), "lse": lse, "grad_out": grad.to(dtype)}
        results |= {} if context.grad_lse is None else {"grad_lse": context.grad_lse}
        saved = BackwardInputs.of(
            {name: geometry.lower(name, x) for name, x in results.items()},
            op.SUPPORTS_ATTN_BIAS_GRAD and bias_needs_gradient(inputs, mask),
        )
        problem = inputs._problem(geometry, mask)
        problem = problem._replace(seed=context.rng_state, out_dtype=dtype, sinks=None)
        _refuse_scales(op, problem)
        *gradients, db = (steps.empty_gradients if geometry.is_empty else op.run)(problem, saved)
        named = zip(("dq", "dk", "dv"), gradients, strict=True)
        dq, dk, dv = (geometry.restore(name, x, geometry.result_shape(name)) for name, x in named)
    if db is None or mask.bias is None or not saved.needs_bias_grad:
        return Gradients(dq, dk, dv)
    db, held = geometry.restore("dbias", db, mask.bias.shape), bias_tensor(inputs.attn_bias)
    if held is not None and db.numel() == held.numel():
        db = db.reshape(held.shape)
    return Gradients(dq, dk, dv, db)
