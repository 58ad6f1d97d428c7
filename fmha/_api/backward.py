"""Entry points that leave autograd to the caller."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import Unpack

from fmha._call import autocast, chunks, operators, plans, sharded, traced
from fmha._call.describe import describe
from fmha._ops.base import BwOpType, FwOpType
from fmha._ops.xformers import scaled
from fmha._ops.xformers.inputs import Context, Gradients, Inputs, InputsFp8, bias_tensor
from fmha._spec.formats import lse_dtype
from fmha._spec.geometry import Geometry
from fmha._spec.mask import MaskSpec
from fmha._spec.memory import are_addressable, resolved
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scores import Scores, scores_of
from fmha._spec.validation import check_results, check_tensors, check_types, refuse_dropout
from fmha.attn_bias._base import Bias
from fmha.attn_bias._broadcast import in_rank_five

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
    keys_after: chunks.KeysAfter | None = None,
    **scores: Unpack[Scores],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, key and value, given `grad`, that of the output.

    `output` and `lse` come from `memory_efficient_attention_forward_requires_grad`, or from a merge
    of which these keys were one chunk. The LSE may be padded. It accounts for any sinks.
    With `alibi_slopes`, repeat a chunk's `keys_after`. Each repeat of an expanded key or value gets
    its own gradient.
    """
    refuse_dropout(p, "memory_efficient_attention_backward")
    check_types(query, key, value)
    after = chunks.checked_keys_after(keys_after, scores.get("alibi_slopes"), is_required=False)
    arguments = *autocast.cast_inputs(query, key, value), attn_bias, p, scale, op, None, scores
    results = {"out": output, "lse": lse, "grad_out": grad}
    with torch.no_grad():
        is_eager = after is None and are_addressable((*arguments[:3], *results.values()))
        request, tensors = describe(*arguments, lowers=not is_eager)
        if is_eager and are_addressable(tensors.values()):
            call = _as_backward(request, tensors, results)
            found = plans.run(*call, attn_bias, Context(lse, output))[1]
            dq, dk, dv = found["dq"], found["dk"], found["dv"]
        else:
            dq, dk, dv = _indirectly(*describe(*arguments, lowers=True), results, after)
    return dq.to(query.dtype), dk.to(key.dtype), dv.to(value.dtype)


def _indirectly(
    request: Request, tensors: Tensors, results: Tensors, after: chunks.KeysAfter | None
) -> Sequence[Tensor]:
    call = _as_backward(*traced.checked(request, tensors.copy()), results)
    if not any(sharded.is_sharded(x) for x in call[1].values()):
        return _through_operator(*call, after)

    def run(request: Request, local: Tensors) -> Sequence[Tensor]:
        own = {name: local.pop(name) for name in results}
        return _indirectly(request, local, own, local.pop("keys_after", after))

    whole = sharded.by_head(tensors, after) | {name: call[1][name] for name in results}
    return sharded.locally(run, request, whole, {f"d{x}": tensors[x].shape for x in "qkv"})


def _as_backward(
    request: Request, tensors: Tensors, results: Tensors, earlier: BwOpType | None = None
) -> tuple[Request, Tensors]:
    """`earlier` is the op that the forward chose."""
    if request.forward is not None and request.backward is None:
        raise ValueError(f"op is {request.forward.NAME}, a forward op; give a backward op.")
    if request.precision is not None:
        raise ValueError(
            f"precision is {request.precision!r}, but the LSE of FP8 products fits no backward op. "
            "Pass the output and LSE of a forward without it, or leave the backward to autograd."
        )
    query, lse, shape = tensors["q"], results["lse"], tensors["q"].shape
    is_packed = True
    usual = (shape[0], *(shape[2:-1] or (1,)), shape[1]) if len(shape) > 2 else None
    if torch.compiler.is_compiling() or not isinstance(lse, Tensor) or lse.shape != usual:
        page_size = request.layout.page_size if request.layout else 0
        check_tensors(query, tensors["k"], tensors["v"], page_size)
        geometry = Geometry.of(query, tensors["k"], tensors["v"])
        check_results(geometry.out_shape, query.device, results)
        is_packed = lse.ndim == 0 or lse.shape[0] == shape[0]
        lse = geometry.packed_lse(lse, MaskSpec.of(None, request.layout, tensors).layout)
    request = request._replace(
        forward=None,
        needs_gradient=True,
        is_backward=True,
        chosen=(None, earlier),
        per_head=True,
        has_packed_lse=is_packed,
    )
    return request, {**tensors, **results, "lse": lse}


def _through_operator(
    request: Request, tensors: Tensors, after: chunks.KeysAfter | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The backward as one operator, which torch can trace, map and unwrap the tensors of."""
    query, key, value = tensors["q"], tensors["k"], tensors["v"]
    check_results(Geometry.of(query, key, value).out_shape, query.device, tensors)
    tensors["lse"] = tensors["lse"].to(lse_dtype(query.dtype))
    if after is None:
        dq, dk, dv, *_ = operators.attention_backward(request, tensors)
        return dq, dk, dv
    chunk, request, tensors = chunks.placed(request, tensors, after)
    tensors["lse"] = tensors["lse"] + chunk.penalty
    dq, dk, dv, *_ = operators.attention_backward(request, tensors)
    return dq, chunk.key_gradient(dk, key), chunk.key_gradient(dv, value)


def _memory_efficient_attention_forward(inp: Inputs, op: FwOpType | None) -> Tensor:
    """The forward of any `Inputs`, subclasses included."""
    return _forward(inp, op, wants_context=False)[0]


def _memory_efficient_attention_forward_requires_grad(
    inp: Inputs, op: FwOpType | None
) -> tuple[Tensor, Context]:
    """The forward of any `Inputs`, and the `Context` for its backward."""
    return _forward(inp, op, wants_context=True)


@torch.no_grad()
def _forward(inputs: Inputs, op: FwOpType | None, wants_context: bool) -> tuple[Tensor, Any]:
    # Only dropout ties the forward to a backward op.
    inputs, request, tensors = _described(inputs, op, wants_context and bool(inputs.p))
    plan, results = plans.run(request._replace(wants_lse=wants_context), tensors, inputs)
    out = results["out"].to(inputs.get_output_dtype())
    if not wants_context:
        return out, None
    context = results.get("context") or Context(results["lse"], out, rng_state=results.get("seed"))
    if inputs.p and context.op_bw is None:
        context.op_bw = plan.decision.backward
    return out, context


@torch.no_grad()
def _memory_efficient_attention_backward(
    ctx: Context, inp: Inputs, grad: Tensor, op: BwOpType | str | None
) -> Gradients:
    """The backward of `_memory_efficient_attention_forward_requires_grad`."""
    inp, request, tensors = _described(inp, op, needs_gradient=True)
    asked, ctx = request.backward, resolved("ctx", ctx)
    if asked is not None and ctx.op_bw is not None and asked is not ctx.op_bw:
        raise ValueError(f"op is {asked.NAME}, but only {ctx.op_bw.NAME} can follow this forward.")
    if inp.p and ctx.rng_state is None and (ctx.op_bw is None or ctx.op_bw._style.has_run):
        raise ValueError("With dropout, ctx must be the forward's: it has no rng_state.")
    results = {"out": ctx.out, "lse": ctx.lse, "grad_out": resolved("grad", grad)}
    optional = {"grad_lse": ctx.grad_lse, "seed": ctx.rng_state}
    results.update({name: x for name, x in optional.items() if isinstance(x, Tensor)})
    if isinstance(ctx.out, Tensor) and inp.query.ndim == 3 and ctx.out.ndim == 4:
        results["out"] = ctx.out.squeeze(2)  # An op's `apply` was given a head axis.
    found = plans.run(*_as_backward(request, tensors, results, ctx.op_bw), inp, ctx)[1]
    db, held = found["dbias"] if request.needs_bias_grad else None, bias_tensor(inp.attn_bias)
    if db is not None and held is not None:
        db = db.sum_to_size(in_rank_five(held, inp.query.ndim).shape).reshape(held.shape)
    return Gradients(found["dq"], found["dk"], found["dv"], db)


def _unpacked(inputs: Inputs) -> Inputs:
    tensors = inputs.query, inputs.key, inputs.value
    check_types(*tensors)
    query, key, value, dtype, scales = scaled.unpacked(
        *tensors, inputs.output_dtype, inputs._given_scales(), inputs.is_partial
    )
    inputs = copy.copy(inputs)
    vars(inputs).update(query=query, key=key, value=value, output_dtype=dtype, **scales)
    return inputs


def _described(inputs: Inputs, op: Any, needs_gradient: bool) -> tuple[Inputs, Request, Tensors]:
    if scaled.is_any_scaled(inputs.query, inputs.key, inputs.value):
        inputs = _unpacked(inputs)
    inputs._check_arguments()
    inputs = inputs._plain()
    keywords = scores_of(inputs) | inputs._given_scales() | inputs._float8_options()
    if isinstance(inputs, InputsFp8):
        keywords["fp8_scale_shift"] = inputs._scale_shift()
    arguments = inputs.query, inputs.key, inputs.value, inputs.attn_bias, inputs.p, inputs.scale
    with torch.set_grad_enabled(needs_gradient):  # So that a lowered bias tells if it is trained.
        request, tensors = describe(
            *arguments, op, inputs.output_dtype, keywords, inputs.is_partial, lowers=True
        )
    # A user's bias makes a tensor of its own.
    tensors = {name: resolved("attn_bias", x) for name, x in tensors.items()}
    return inputs, request._replace(needs_gradient=needs_gradient), tensors
