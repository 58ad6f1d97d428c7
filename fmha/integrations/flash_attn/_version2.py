"""The functions of ``flash_attn``. docs/flash-attention.md lists where they differ."""

from typing import Any

import torch

from fmha.integrations.flash_attn import _attention, _cache
from fmha.integrations.flash_attn._options import (
    NO_WINDOW,
    Window,
    band_of,
    modifiers,
    refuse,
    settings,
    unbound,
)

Tensor = torch.Tensor


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over ``[B, length, heads, size]``. The key's heads need only divide the query's."""
    if return_attn_probs and dropout_p:
        refuse(**{"return_attn_probs with dropout": True})
    options = dropout_p, softmax_scale, settings(deterministic), modifiers(softcap, alibi_slopes)
    band = band_of(causal, window_size)
    out, lse = _attention.batched(q, k, v, band, options, bool(return_attn_probs))
    return (out, _as_returned(lse), out.new_empty(0)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within each sequence of ``[tokens, heads, size]``."""
    if return_attn_probs and dropout_p:
        refuse(**{"return_attn_probs with dropout": True})
    options = dropout_p, softmax_scale, settings(deterministic), modifiers(softcap, alibi_slopes)
    lengths = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    band, wants_lse = band_of(causal, window_size), bool(return_attn_probs)
    out, lse = _attention.packed(q, k, v, *lengths, band, options, wants_lse, None, block_table)
    return (out, _as_returned(lse), out.new_empty(0)) if wants_lse else out


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` of ``[B, length, 3, heads, size]``."""
    q, k, v = unbound("qkv", qkv, 5, 3)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_func` with ``[B, length, 2, heads, size]`` for the key and the value."""
    k, v = unbound("kv", kv, 5, 2)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    """`flash_attn_varlen_func` of ``[tokens, 3, heads, size]``."""
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    q, k, v = unbound("qkv", qkv, 4, 3)
    return flash_attn_varlen_func(q, k, v, *lengths, *options, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    """`flash_attn_varlen_func` with ``[tokens, 2, heads, size]`` for the key and the value."""
    k, v = unbound("kv", kv, 4, 2)
    return flash_attn_varlen_func(q, k, v, *options, **keywords)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v`, if given, after the keys in the cache, and attends to all of them."""
    cache = _cache.Cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    )
    new = None
    if not (k is v is rotary_cos is rotary_sin is None):
        new = _cache.Tokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    options = 0.0, softmax_scale, None, modifiers(softcap, alibi_slopes)
    band = band_of(causal, window_size)
    out, lse = _cache.step(q, cache, new, band, options, bool(return_softmax_lse))
    return (out, _as_returned(lse)) if return_softmax_lse else out


def _as_returned(lse: Tensor) -> Tensor:
    """In this interface, a query that sees no key has an LSE of +inf."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def unsupported(*_: object, **__: object) -> None:
    """For private functions that libraries import beside the public ones, and seldom call."""
    refuse(**{"Calling a private function of flash_attn.flash_attn_interface": True})
