"""Attention for whatever traces or intercepts: torch.compile, transforms, modes, subclasses.

Dynamo traces this module, so it holds no cache and branches on no sequence length.
"""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

from fmha._autograd import operators, transforms
from fmha._autograd.arguments import flatten
from fmha._core import validation
from fmha._core.alibi import lower_slopes
from fmha._core.dropout import draw_seed
from fmha._core.geometry import is_expanded, needs_per_head_gradients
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
) -> tuple[Tensor, Tensor]:
    validation.check_tensors(query, key, value)
    validation.check_options(options.p, options.scale, options.output_dtype)
    validation.check_softcap(options.softcap)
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
    if sinks is not None and needs_gradient and must_follow(mask.bias):
        unrounded = options._replace(output_dtype=lse_dtype(query.dtype))
        out, lse = attend(query, key, value, attn_bias, unrounded, scale_shift, None, slopes)
        dtype = output_dtype_of(query.dtype, options.output_dtype, options.is_partial)
        return add_sinks(out, lse, sinks, dtype)
    if query.ndim == 5 and scale_shift is None and not needs_per_head_gradients(key, value):
        key, value = _one_head(key), _one_head(value)
    seed = draw_seed(query.device) if options.p > 0 else None
    extras = scale_shift, sinks, slopes
    arguments = flatten((query, key, value), mask, seed, options, needs_gradient, *extras)
    if is_transformed:
        return transforms.Attention.apply(*arguments)
    return operators.attention(*arguments)


def _one_head(tensor: Tensor) -> Tensor:
    """The whole gradient goes to the first repeat; the backward of expand() adds them all up."""
    return tensor.narrow(3, 0, 1) if is_expanded(tensor) else tensor
