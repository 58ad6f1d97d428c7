"""Where every attention function goes: decides between the plan itself and the operator."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._call import autocast, changes, eager, traced
from fmha._call.chunks import KeysAfter
from fmha._call.describe import MAX_SCORES, describe, request_of, sort
from fmha._call.lowering import in_rank_five
from fmha._call.planning import Plan
from fmha._call.plans import add_plan, known_plan, run
from fmha._call.rearranged import MAY_REARRANGE, rearranged
from fmha._ops.xformers import scaled
from fmha._spec import flat_heads
from fmha._spec.formats import output_dtype_of
from fmha._spec.functions import is_captured
from fmha._spec.memory import PLAIN_TYPES, are_plain, is_intercepted
from fmha._spec.problem import Tensors
from fmha._spec.request import AS_IN_SDPA, HEADS_FIRST, HEADS_FIRST_CONTIGUOUS, LENGTH_FIRST
from fmha._spec.scores import MODIFIERS
from fmha._spec.validation import check_types
from fmha.attn_bias._base import Bias
from fmha.dispatch._overrides import state

Tensor = torch.Tensor
_is_autocast_on, _is_grad_enabled = torch._C._is_any_autocast_enabled, torch.is_grad_enabled


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias,
    p: float,
    scale: float | None,
    op: Any,
    output_dtype: torch.dtype | None,
    keywords: Mapping[str, Any] | None,
    axes: int = LENGTH_FIRST,
    wants_lse: bool = False,
    is_partial: bool = False,
    keys_after: KeysAfter | None = None,
) -> tuple[Any, Any]:
    """The output and, if wanted, the LSE. See `describe` for the arguments.

    With `AS_IN_SDPA`, both are None if the tensors need more than a plan.
    """
    may_move = attn_bias is not None and type(attn_bias) in MAY_REARRANGE and not axes
    if may_move and (call := rearranged(query, key, value, attn_bias, p, op, keywords)):
        (q, k, v, bias), wanted = call.inputs, (axes, wants_lse, is_partial, keys_after)
        op = call.settings if op is None else op
        out, lse = attend(q, k, v, bias, p, scale, op, output_dtype, keywords, *wanted)
        is_recorded = out.requires_grad and not torch.compiler.is_compiling()
        if is_recorded and changes.saved_tensor_hooks(True):
            changes.watch((out, lse), attn_bias=attn_bias)
        return call.results(out, lse if wants_lse else None)

    plan = None
    is_eager = not is_intercepted() and keys_after is None and forward_ad._current_level < 0
    if is_eager and {type(query), type(key), type(value)} <= PLAIN_TYPES:
        if _is_autocast_on():
            query, key, value = autocast.cast_inputs(query, key, value)
        tensors, rest = {"q": query, "k": key, "v": value}, None
        if attn_bias is not None or op is not None or keywords:
            rest = sort(attn_bias, op, keywords, tensors, axes)
        # These decide the `Request`, which is too slow to make in every call.
        options = p, scale, output_dtype, is_partial, wants_lse, axes, rest
        given = options, state.text, _is_grad_enabled()
        plan = known_plan(given, tensors, axes) or _first_plan(given, tensors, attn_bias)

    if plan is None:
        if axes >= AS_IN_SDPA:
            return None, None
        check_types(query, key, value)
        if scaled.is_any_scaled(query, key, value):
            if axes:  # Their scales are for fmha's own order of axes.
                query, key, value = map(scaled.dequantized, (query, key, value))
            q, k, v, output_dtype, keywords = scaled.unpacked(
                query, key, value, output_dtype, keywords, is_partial
            )
            wanted = axes, wants_lse, is_partial, keys_after
            return attend(q, k, v, attn_bias, p, scale, op, output_dtype, keywords, *wanted)
        if axes:
            q, k, v, bias = in_rank_five(query, key, value, attn_bias, axes)
            out, lse = attend(q, k, v, bias, p, scale, op, output_dtype, keywords, 0, wants_lse)
            out = flat_heads.from_rank_five("out", out, axes, {"q": query})
            return out.contiguous() if axes == HEADS_FIRST_CONTIGUOUS else out, lse
        arguments = *autocast.cast_inputs(query, key, value), attn_bias, p, scale, op, output_dtype
        request, tensors = describe(*arguments, keywords, is_partial, True, _may_pad(keywords))
        request = request._replace(wants_lse=wants_lse)
        query, (out, lse) = arguments[0], traced.attend(request, tensors, keys_after)
        if keywords and MAX_SCORES in keywords:
            keywords[MAX_SCORES][0] = tensors["max_scores"]
    elif plan.request.needs_gradient:
        out, lse = eager.attend(plan.request, tensors, attn_bias, plan)
    else:
        results = run(plan.request, tensors, attn_bias, None, plan)[1]
        out, lse = results["out"], results.get("lse")
    if output_dtype is not None or is_partial:
        out = out.to(output_dtype_of(query.dtype, output_dtype, is_partial))
    may_change = (keywords or attn_bias is not None) and out.requires_grad
    if may_change and not torch.compiler.is_compiling() and changes.saved_tensor_hooks(True):
        read = {**(keywords or {}), "score_mod": [x for n, x in tensors.items() if is_captured(n)]}
        changes.watch((out, lse), attn_bias=attn_bias, keys_after=keys_after, **read)
    return out, lse


def _first_plan(given: tuple[Any, ...], tensors: Tensors, attn_bias: Bias) -> Plan | None:
    """None for a call that must first change its axes, or go through the operator."""
    request, (query, key, value, *_) = request_of(tensors, *given[0]), tensors.values()
    check_types(query, key, value)
    if (request.axes and request.is_lowered) or query.is_meta or not are_plain(tensors.values()):
        return None
    if request.axes >= AS_IN_SDPA:
        if not flat_heads.are_alike(query, key, value, request.axes != AS_IN_SDPA):
            return None
        axes = HEADS_FIRST_CONTIGUOUS if query.is_contiguous() else HEADS_FIRST
        request = request._replace(axes=axes)
    # A NumPy array of rank 0 has no hash, but the request has its value.
    options = given if all(isinstance(x, Hashable) for x in given[0][:2]) else request
    plan = known_plan(options, tensors, request.axes)
    return plan or add_plan(request, tensors, attn_bias, options)


def _may_pad(keywords: Mapping[str, Any] | None) -> bool:
    """Whether empty sequences may be added, which a modifier for each sequence would not cover."""
    given = keywords or {}
    return not any(x.by_sequence and given.get(name) is not None for name, x in MODIFIERS.items())
