"""Where every attention function goes: decides between the plan itself and the operator."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._call import autocast, changes, eager, plans, traced
from fmha._call.chunks import KeysAfter
from fmha._call.describe import describe
from fmha._call.lowering import in_rank_five
from fmha._spec import heads_first
from fmha._spec.formats import output_dtype_of
from fmha._spec.memory import PLAIN_TYPES, are_plain, is_intercepted
from fmha._spec.request import HEADS_FIRST_CONTIGUOUS, LENGTH_FIRST
from fmha._spec.scores import MODIFIERS
from fmha._spec.validation import check_types
from fmha.attn_bias._base import Bias

Tensor = torch.Tensor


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
) -> tuple[Tensor, Any]:
    """The output and, if wanted, the LSE. See `describe` for the arguments."""
    needs_operator = (
        is_intercepted()
        or type(query) not in PLAIN_TYPES
        or type(key) not in PLAIN_TYPES
        or type(value) not in PLAIN_TYPES
        or query.is_meta
        or keys_after is not None
        or forward_ad._current_level >= 0
    )
    if needs_operator or torch._C._is_any_autocast_enabled():
        check_types(query, key, value)
        query, key, value = autocast.cast_inputs(query, key, value)
    arguments = query, key, value, attn_bias, p, scale, op, output_dtype, keywords, is_partial

    if not needs_operator:
        request, tensors = describe(*arguments, wants_lse, axes)
        needs_operator = not are_plain(tensors.values())
    if axes and (needs_operator or request.is_lowered):
        q, k, v, bias = in_rank_five(query, key, value, attn_bias)
        out, lse = attend(q, k, v, bias, p, scale, op, output_dtype, keywords, wants_lse=wants_lse)
        out = heads_first.from_rank_five("out", out)
        return out.contiguous() if axes == HEADS_FIRST_CONTIGUOUS else out, lse

    if needs_operator:
        may_pad = not any(
            x.by_sequence and (keywords or {}).get(name) is not None
            for name, x in MODIFIERS.items()
        )
        out, lse = traced.attend(*describe(*arguments, lowers=True, may_pad=may_pad), keys_after)
    elif request.needs_gradient:
        out, lse = eager.attend(request, tensors, attn_bias)
    else:
        results = plans.run(request, tensors, attn_bias)[1]
        out, lse = results["out"], results.get("lse")
    if output_dtype is not None or is_partial:
        out = out.to(output_dtype_of(query.dtype, output_dtype, is_partial))
    may_change = (keywords or attn_bias is not None) and out.requires_grad
    if may_change and not torch.compiler.is_compiling() and changes.saved_tensor_hooks(True):
        changes.watch((out, lse), attn_bias=attn_bias, keys_after=keys_after, **keywords or {})
    return out, lse
