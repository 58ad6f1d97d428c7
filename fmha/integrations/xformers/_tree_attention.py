"""Attention of draft tokens over a cache and over each other."""

import torch

from fmha._api.attention import memory_efficient_attention_partial
from fmha._merge import merge_attentions
from fmha._ops.base import FwOpType
from fmha._spec.validation import check_types
from fmha.attn_bias import AttentionBias

Tensor = torch.Tensor


def tree_attention(
    q: Tensor,
    spec_k: Tensor,
    spec_v: Tensor,
    cache_k: Tensor,
    cache_v: Tensor,
    spec_attn_bias: Tensor,
    prefix_attn_bias: AttentionBias,
    prefix_op: FwOpType | None = None,
    suffix_op: FwOpType | None = None,
    autotune: bool = False,
    quantized_kv_scales: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """One softmax over a sequence's cache and its draft tokens. The result is shaped as `q`.

    Args:
        q: ``[B, Tq, (G,) H, K]``.
        spec_k, spec_v: ``[B, Tk, (G,) H, K]``, the draft tokens'.
        cache_k, cache_v: ``[B, N, (G,) H, K]``; a batch of 1 if paged. uint8 holds FP8 codes.
        spec_attn_bias: ``[Tq, Tk]``, added to the scores of the draft tokens.
        prefix_attn_bias: A padded or paged mask with ``Tq`` queries in each of ``B`` sequences.
        prefix_op, suffix_op: Force the op for the cache, and for the draft tokens.
        autotune: Ignored: fmha's kernels are tuned by rule.
        quantized_kv_scales: The coefficient words of an FP8 cache's keys and values.
    """
    check_types(q, cache_k, cache_v)
    if q.ndim not in (4, 5) or not q.ndim == cache_k.ndim == cache_v.ndim:
        raise ValueError(
            f"q is {list(q.shape)} and cache_k is {list(cache_k.shape)}; both must be "
            "[B, length, H, K] or [B, length, G, H, K]"
        )
    keys, values = (x.flatten(0, 1)[None] for x in (cache_k, cache_v))
    scale_shift = None
    if keys.dtype == torch.uint8:
        if quantized_kv_scales is None:
            raise ValueError("cache_k is uint8, which means FP8; pass quantized_kv_scales too")
        keys, values = keys.view(torch.int32), values.view(torch.int32)
        k_words, v_words = (x.reshape(keys.shape[:-1]) for x in quantized_kv_scales)
        scale_shift = k_words, v_words
    prefix, prefix_lse = memory_efficient_attention_partial(
        q.flatten(0, 1)[None],
        keys,
        values,
        prefix_attn_bias,
        op=prefix_op,
        fp8_scale_shift=scale_shift,
    )
    suffix, suffix_lse = memory_efficient_attention_partial(
        q, spec_k, spec_v, spec_attn_bias, op=suffix_op
    )
    prefix_lse = prefix_lse[0].unflatten(-1, q.shape[:2]).movedim(-2, 0)
    outputs = [prefix.view(suffix.shape), suffix]
    return merge_attentions(outputs, [prefix_lse, suffix_lse], output_dtype=q.dtype)[0]
