"""The attention functions."""

from __future__ import annotations

from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._autograd import changes, eager, traced
from fmha._core import autocast
from fmha._core.causal_bias import MAY_HOLD_ONE, without_causal_bias
from fmha._core.chunks import KeysAfter, checked_keys_after
from fmha._core.inputs import Bias, ScaleShift
from fmha._core.ops import AttentionOp, FwOpType
from fmha._core.scalars import python_number
from fmha._core.sinks import check_sinks
from fmha._core.validation import check_scale_shift, check_types, refuse_dropout
from fmha.dispatch._overrides import state, with_named_op
from fmha.dispatch._registry import split_ops
from fmha.dispatch._routes import Options

Tensor = torch.Tensor
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_AS_GIVEN = (float, type(None))
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    fp8_scale_shift: ScaleShift | None = None,
) -> Tensor:
    """``dropout(softmax(scale * query @ key.T + attn_bias), p) @ value``, for each head.

    Differentiable in the query, key, value, a bias tensor and sinks: twice with the portable and
    reference backends, and once with the others. A query that sees no key gives zeros.

    Args:
        query: ``[B, M, H, K]``; ``[B, M, K]`` for one head; ``[B, M, G, H, K]`` for grouped heads.
        key: ``[B, N, ..., K]``, in the query's rank. With grouped heads, ``[B, N, G, 1, K]`` or
            that expanded along ``H``.
        value: As the key, with a head size ``Kv`` of its own.
        attn_bias: One of `fmha.attn_bias`, or a tensor that broadcasts to ``[B, (G,) H, M, N]``:
            added to the scores or, if bool, True where a query may attend.
        p: The dropout probability. It always applies: pass 0 to evaluate.
        scale: By default ``K ** -0.5``.
        op: Forces a ``(forward, backward)`` pair, in which None is chosen as usual, or a backend.
        output_dtype: By default the query's.
        softcap: Turns a scaled score ``s`` into ``softcap * tanh(s / softcap)``, before the bias.
        alibi_slopes: ``[(G,) H]``, or that for each sequence. After the bias, the score of query
            ``i`` and key ``j`` of a sequence loses ``slope * abs(i + N - M - j)``.
        sinks: ``[(G,) H]``: one more score in each head's softmax, with a value of zero. It is not
            scaled or capped, counts in the LSE, and is differentiable.
        fp8_scale_shift: The coefficients of the key and of the value, from `quantize_fp8`.

    Returns:
        A contiguous tensor shaped as the query, with ``Kv`` last.

    Raises:
        ValueError: The arguments do not fit together, or a forced op cannot run them.
        NotImplementedError: No op can run them.
    """
    options = _options(p, scale, output_dtype, op, softcap)
    return _attend(
        query, key, value, attn_bias, options, False, fp8_scale_shift, sinks, alibi_slopes
    )[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    fp8_scale_shift: ScaleShift | None = None,
) -> Tensor:
    """`memory_efficient_attention` for inference: it records no graph, whatever its inputs."""
    with torch.set_grad_enabled(False):
        options = _options(p, scale, output_dtype, op, softcap)
        return _attend(
            query, key, value, attn_bias, options, False, fp8_scale_shift, sinks, alibi_slopes
        )[0]


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    fp8_scale_shift: ScaleShift | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and its log-sum-exp, ``[B, (G,) H, M]``: what a manual backward call needs."""
    refuse_dropout(p, "memory_efficient_attention_forward_requires_grad")
    options = _options(p, scale, output_dtype, op, softcap)
    return _attend(
        query, key, value, attn_bias, options, True, fp8_scale_shift, sinks, alibi_slopes
    )


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    fp8_scale_shift: ScaleShift | None = None,
    keys_after: KeysAfter | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over one chunk of the keys: an output and log-sum-exp for `merge_attentions`.

    Both are differentiable. The output is float32 by default, so that it is rounded only once.

    Args:
        keys_after: How many keys of the sequence follow this chunk: a number, or an integer tensor
            with one for each sequence. Required with `alibi_slopes`, whose distances it corrects.
    """
    refuse_dropout(p, "memory_efficient_attention_partial")
    options = _options(p, scale, output_dtype, op, softcap, is_partial=True)
    after = checked_keys_after(keys_after, alibi_slopes, is_required=True)
    return _attend(
        query, key, value, attn_bias, options, True, fp8_scale_shift, sinks, alibi_slopes, after
    )


def _options(
    p: float,
    scale: float | None,
    output_dtype: torch.dtype | None,
    op: Any,
    softcap: float | None,
    is_partial: bool = False,
) -> Options:
    forward, backward, overrides = None, None, state.text
    if isinstance(op, str):
        overrides = with_named_op(overrides, op)
    elif op is not None:
        forward, backward = split_ops(op)
    if type(p) is not float or type(scale) not in _AS_GIVEN or type(softcap) not in _AS_GIVEN:
        p, scale, softcap = python_number(p), python_number(scale), python_number(softcap)
    return Options(p, scale, output_dtype, is_partial, forward, backward, overrides, softcap)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias,
    options: Options,
    wants_lse: bool,
    scale_shift: ScaleShift | None,
    sinks: Tensor | None,
    slopes: Tensor | None = None,
    keys_after: KeysAfter | None = None,
) -> tuple[Tensor, Any]:
    if attn_bias is not None and isinstance(attn_bias, MAY_HOLD_ONE):
        attn_bias = without_causal_bias(attn_bias, query, key)
    if sinks is not None:
        check_types(query, key, value)
        check_sinks(sinks, query)
    if scale_shift is not None:
        check_types(query, key, value)
        check_scale_shift(scale_shift, query, key, value)
    is_compiling = torch.compiler.is_compiling()
    if (
        is_compiling
        or type(query) not in _PLAIN_TYPES
        or type(key) not in _PLAIN_TYPES
        or type(value) not in _PLAIN_TYPES
        or query.is_meta
        or keys_after is not None
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        check_types(query, key, value)
        query, key, value = autocast.cast_inputs(query, key, value)
        results = traced.attend(
            query, key, value, attn_bias, options, scale_shift, sinks, slopes, keys_after
        )
    else:
        if torch._C._is_any_autocast_enabled():
            query, key, value = autocast.cast_inputs(query, key, value)
        results = eager.attend(
            query, key, value, attn_bias, options, wants_lse, scale_shift, sinks, slopes
        )
    has_extras = attn_bias is not None or sinks is not None or slopes is not None
    if has_extras and not is_compiling and _saved_tensor_hooks(True) is not None:
        changes.watch(
            results, attn_bias=attn_bias, sinks=sinks, alibi_slopes=slopes, keys_after=keys_after
        )
    return results
