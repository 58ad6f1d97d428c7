"""The functions of FlashAttention-3's ``flash_attn_interface``.

``num_splits``, ``pack_gqa`` and ``scheduler_metadata`` only tune its kernels, and are not read.
"""

from typing import Any

import torch

from fmha._merge import merge_attentions
from fmha.integrations.flash_attn import _attention, _cache, _float8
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
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over ``[B, length, heads, size]``. The key's heads need only divide the query's."""
    keywords = modifiers(softcap, None)
    if descales := _descales(q, qv, q_descale, k_descale, v_descale, attention_chunk):
        keywords = {**(keywords or {}), **_float8.batched_scales(q, k, v, descales)}
    options = 0.0, softmax_scale, settings(deterministic, sm_margin), keywords
    band = band_of(causal, window_size)
    results = _attention.batched(q, k, v, band, options, bool(return_attn_probs))
    return results if return_attn_probs else results[0]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Of ``[B, length, 3, heads, size]``; or, given `num_heads_q`, of all heads on one axis."""
    if getattr(qkv, "ndim", 5) == 4:
        others = qkv.shape[2] - (num_heads_q or qkv.shape[2])
        if not num_heads_q or others <= 0 or others % 2:
            raise ValueError(
                f"qkv has {qkv.shape[2]} heads and num_heads_q is {num_heads_q}; the rest must "
                "divide equally between the key and the value."
            )
        q, k, v = qkv.split([num_heads_q, others // 2, others // 2], 2)
    else:
        q, k, v = unbound("qkv", qkv, 5, 3)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, 1, None, deterministic, sm_margin, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention within each sequence of ``[tokens, heads, size]``."""
    keywords = modifiers(softcap, None)
    lengths = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    if descales := _descales(q, qv, q_descale, k_descale, v_descale, attention_chunk):
        keywords = {**(keywords or {}), **_float8.packed_scales(q, k, v, lengths[0], descales)}
    if seqused_q is not None:
        refuse(seqused_q=seqused_q)
    options = 0.0, softmax_scale, settings(deterministic, sm_margin), keywords
    band, wants_lse = band_of(causal, window_size), bool(return_attn_probs)
    results = _attention.packed(q, k, v, *lengths, band, options, wants_lse, seqused_k)
    return results if wants_lse else results[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = NO_WINDOW,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v`, if given, after the keys in the cache, and attends to all of them."""
    descales = _descales(k_cache, qv, q_descale, k_descale, v_descale, attention_chunk)
    cache = _cache.Cache(
        k_cache, v_cache, cache_seqlens, cache_batch_idx, cache_leftpad, page_table
    )
    new = None
    if not (k is v is rotary_cos is rotary_sin is None):
        rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens
        new = _cache.Tokens(k, v, *rotary, cu_seqlens_k_new)
    options = 0.0, softmax_scale, settings(False, sm_margin), modifiers(softcap, None)
    ragged = None if cu_seqlens_q is None else (cu_seqlens_q, max_seqlen_q)
    band = band_of(causal, window_size)
    step = q, cache, new, band, options, bool(return_softmax_lse), ragged
    results = _float8.step(*step, descales) if _float8.is_used(k_cache) else _cache.step(*step)
    return results if return_softmax_lse else results[0]


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Any]:
    """Merges ``[parts, B, M, heads, size]``. Here an LSE is ``[B, M, heads]``."""
    dtype = out_dtype if out is None else out.dtype
    merged, lse = merge_attentions(out_partial, lse_partial.mT, output_dtype=dtype)
    assert lse is not None
    return merged if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(*_: object, **__: object) -> None:
    """There is none to prepare: fmha's kernels divide their work as they run."""


def _descales(
    codes: Any, qv: Any, q_descale: Any, k_descale: Any, v_descale: Any, chunk: int
) -> dict[str, Any]:
    """By name, if there are any. It refuses them unless `codes` is float8, and the rest always."""
    if chunk or qv is not None:
        refuse(qv=qv, attention_chunk=chunk)
    if q_descale is k_descale is v_descale is None:
        return {}
    descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    if not _float8.is_used(codes):
        name = next(name for name, x in descales.items() if x is not None)
        found = getattr(codes, "dtype", type(codes).__name__)
        raise ValueError(f"{name} is for float8 inputs, but they are {found}. Leave it out.")
    return descales
