"""Attention for whatever traces or intercepts: torch.compile, transforms, modes, subclasses.

Dynamo traces this module, so it holds no cache and branches on no sequence length.
"""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

from fmha._autograd import operators, transforms
from fmha._autograd.arguments import flatten, with_stand_ins
from fmha._core import chunks, repeats, validation
from fmha._core.alibi import lower_slopes
from fmha._core.dropout import draw_seed
from fmha._core.geometry import is_expanded
from fmha._core.inputs import Bias, ScaleShift, lse_dtype, output_dtype_of
from fmha._core.sinks import add_sinks, must_follow
from fmha.attn_bias._lowering import lower
from fmha.dispatch._routes import Options

Tensor = torch.Tensor


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias,
    options: Options,
    scale_shift: ScaleShift | None = None,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    keys_after: chunks.KeysAfter | None = None,
) -> tuple[Tensor, Tensor]:
    known = check(query, key, value, options)
    mask = lower(attn_bias, query, key)
    if slopes is not None:
        slopes = lower_slopes(slopes, query, mask.layout)
    is_transformed = not torch.compiler.is_compiling() and (
        torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    )
    # Under vmap a tensor does not tell whether the one that it wraps requires grad.
    needs_gradient = torch.is_grad_enabled() and (
        is_transformed
        or query.requires_grad
        or key.requires_grad
        or value.requires_grad
        or mask.needs_gradient
        or (sinks is not None and sinks.requires_grad)
    )
    chunk = None
    if keys_after is not None and slopes is not None:
        chunk = chunks.place(query, key, mask, slopes, keys_after)
        (key, value), mask = chunk.key_and_value(key, value), chunk.mask
        if scale_shift is not None:
            scale_shift = chunk.keys(scale_shift[0]), chunk.keys(scale_shift[1])
    dtype = output_dtype_of(query.dtype, options.output_dtype, options.is_partial)
    later_sinks = None
    if sinks is not None and (chunk is not None or (needs_gradient and must_follow(mask.bias))):
        options = options._replace(output_dtype=lse_dtype(query.dtype))
        sinks, later_sinks = None, sinks
    if query.ndim == 5 and scale_shift is None and not repeats.may_train(key, value):
        key, value = _one_head(key), _one_head(value)
    seed = draw_seed(query.device) if known.p > 0 else None
    extras = scale_shift, sinks, slopes
    arguments = flatten((query, key, value), mask, seed, options, needs_gradient, *extras)
    out, lse = (transforms.Attention.apply if is_transformed else operators.attention)(*arguments)
    if chunk is not None:
        out, lse = chunk.results(out, lse)
    return (out, lse) if later_sinks is None else add_sinks(out, lse, later_sinks, dtype)


def check(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Options:
    """Checks what can be known while tracing, and returns the options as far as they are."""
    # Dynamo then falls back to eager mode, which refuses only where a tangent does arrive.
    if torch.compiler.is_compiling() and forward_ad._current_level >= 0:
        validation.refuse_forward_mode()
    known = with_stand_ins(options)
    validation.check_tensors(query, key, value)
    validation.check_options(known.p, known.scale, known.output_dtype)
    validation.check_softcap(known.softcap)
    return known


def _one_head(tensor: Tensor) -> Tensor:
    """So that no compiler stores the repeats."""
    return tensor.narrow(3, 0, 1) if is_expanded(tensor) else tensor
