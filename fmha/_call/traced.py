"""Attention for whatever traces or intercepts: torch.compile, transforms, modes, subclasses.

Dynamo traces this module, so it holds no cache and branches on no sequence length.
"""

import math

import torch
from torch.autograd import forward_ad

from fmha._call import chunks, derivatives, rates, repeats, sharded
from fmha._call.schema import as_number_tensor
from fmha._spec import float8, validation
from fmha._spec.dropout import draw_seed
from fmha._spec.formats import (
    SCALE_SHIFT_TENSORS,
    check_scale_shift,
    lse_dtype,
    output_dtype_of,
    output_size,
)
from fmha._spec.geometry import is_expanded
from fmha._spec.mask import MaskSpec
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scalars import is_numpy
from fmha._spec.scores import MODIFIERS, check_scores
from fmha._spec.sinks import add_sinks, must_follow

Tensor = torch.Tensor


def attend(
    request: Request, tensors: Tensors, keys_after: chunks.KeysAfter | None = None
) -> tuple[Tensor, Tensor]:
    """For a call whose mask is lowered. Any "max_scores" among `tensors` are replaced."""
    if any(sharded.is_sharded(x) for x in tensors.values()):
        return _attend_by_shard(request, tensors, keys_after)
    request, tensors = checked(request, tensors)
    query = tensors["q"]
    if float8.is_float8(query):
        if request.needs_gradient:
            float8.refuse_gradient(query.dtype)
    # Under vmap a tensor does not tell whether the one that it wraps requires grad.
    elif torch.is_grad_enabled() and torch._C._are_functorch_transforms_active():
        request = request._replace(needs_gradient=True)
    chunk = None
    if keys_after is not None:
        chunk, request, tensors = chunks.placed(request, tensors, keys_after)
    dtype, sinks = output_dtype_of(query.dtype, request.output_dtype, request.is_partial), None
    trains_bias = request.needs_gradient and must_follow(tensors.get("bias"))
    if "sinks" in tensors and (chunk is not None or trains_bias):
        request, sinks = request._replace(output_dtype=lse_dtype(query.dtype)), tensors.pop("sinks")
    is_plain_cache = query.ndim == 5 and SCALE_SHIFT_TENSORS[0] not in tensors
    if is_plain_cache and not repeats.may_train(tensors["k"], tensors["v"]):
        for name in "k", "v":  # So that no compiler stores the repeats.
            scale = tensors.get(f"{name}_scale")
            has_one_scale = scale is None or scale.ndim == 0 or scale.shape[3] == 1
            if is_expanded(tensors[name]) and has_one_scale:
                tensors[name] = tensors[name].narrow(3, 0, 1)
    if request.p > 0 and "seed" not in tensors:
        tensors["seed"] = draw_seed(query.device)
    if tensors.pop("max_scores", None) is None:
        out, lse = derivatives.attention(request, tensors)
    else:
        out, lse, tensors["max_scores"] = derivatives.attention_and_max(request, tensors)
    if chunk is not None:
        out, lse = chunk.results(out, lse)
    return (out, lse) if sinks is None else add_sinks(out, lse, sinks, dtype)


def _attend_by_shard(
    request: Request, tensors: Tensors, keys_after: chunks.KeysAfter | None
) -> tuple[Tensor, Tensor]:
    def run(request: Request, local: Tensors) -> tuple[Tensor, Tensor]:
        return attend(request, local, local.pop("keys_after", keys_after))

    if "max_scores" in tensors:
        raise ValueError("The largest scores are not for DTensors; pass each one's to_local().")
    standard = checked(request, tensors.copy())[1]
    tensors = tensors | {name: standard[name] for name in float8.ALL_SCALES if name in standard}
    shape, size = tensors["q"].shape, output_size(tensors["q"], tensors["v"])
    results = {"out": (*shape[:-1], size), "lse": (shape[0], *(shape[2:-1] or (1,)), shape[1])}
    out, lse = sharded.locally(run, request, sharded.by_head(tensors, keys_after), results)
    return out, lse


def checked(request: Request, tensors: Tensors) -> tuple[Request, Tensors]:
    """Checks what can be known while tracing, and gives the call as the operators take it."""
    has_tangents = forward_ad._current_level >= 0
    if has_tangents and torch.compiler.is_compiling():  # After these, Dynamo runs the call eagerly.
        if not rates.count_jvps():  # The operator could not tell that its tensors are dual.
            validation.refuse_forward_mode("in a compiled dual_level", "Use torch.func.jvp.")
        if "score_mod" in dict(request.numbers):
            validation.refuse_forward_mode("with a compiled score_mod", "Allow a graph break.")
    query, key, value = tensors["q"], tensors["k"], tensors["v"]
    page_size = request.layout.page_size if request.layout else 0
    validation.check_tensors(query, key, value, page_size)
    scores = {name: x for name, x in tensors.items() if name in MODIFIERS}
    numbers = {"p": request.p, "scale": request.scale, **dict(request.numbers)}
    for name, number in list(numbers.items()):
        if is_numpy(number):  # Its value is known only when the operator runs.
            tensors[name], numbers[name] = as_number_tensor(number), 1.0
    p, scale = numbers.pop("p"), numbers.pop("scale")
    validation.check_options(p, scale, request.output_dtype)
    check_scores({**numbers, **scores}, query, MaskSpec.of(None, request.layout, tensors).layout)
    if SCALE_SHIFT_TENSORS[0] in tensors:
        check_scale_shift([tensors[name] for name in SCALE_SHIFT_TENSORS], query, key, value)
    float8.check_block(request.scale_block, query, key, page_size)
    for name in float8.ALL_SCALES:
        if name in tensors:
            float8.check_scale(name, tensors[name], tensors[name[0]], request.scale_block)
            if tensors[name].ndim:  # The operator takes rank 0, or that of the cache's rows.
                tensors[name] = float8.broadcastable(tensors[name], tensors[name[0]].shape)
    for name, x in scores.items():
        if MODIFIERS[name].by_sequence:  # The operator takes [sequences or 1, heads].
            x = x if has_tangents else x.detach()  # A tangent is to be refused, not lost.
            tensors[name] = MODIFIERS[name].lower(x, math.prod(query.shape[2:-1]))
    return request._replace(p=p, scale=scale, numbers=tuple(numbers.items())), tensors
