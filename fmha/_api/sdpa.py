"""PyTorch's ``scaled_dot_product_attention``, on our dispatch."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fmha._call.attend import attend
from fmha._ops.xformers.scaled import dequantized
from fmha._spec import flat_heads
from fmha._spec.request import (
    AS_IN_SDPA,
    AS_IN_SDPA_WITH_GROUPS,
    HEADS_FIRST,
    HEADS_FIRST_CONTIGUOUS,
)
from fmha._spec.validation import check_types
from fmha.attn_bias import LowerTriangularMask, MaskedBias
from fmha.attn_bias._base import Bias
from fmha.attn_bias._causal_bias import causal_mask, is_causal_bias

Tensor = torch.Tensor
_CAUSAL = LowerTriangularMask()


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: ``[..., heads, M, K]``, or ``[M, K]``. The leading axes of the inputs broadcast.
        key: ``[..., heads, N, K]``.
        value: ``[..., heads, N, Kv]``.
        attn_mask: Broadcasts to ``[..., heads, M, N]``. Added to the scores or, if bool, True where
            a query may attend. It may also come from `torch.nn.attention.bias`.
        dropout_p: It always applies: pass 0 to evaluate.
        is_causal: Query ``i`` sees no key after ``i``. It may be combined with `attn_mask`.
        scale: By default ``K ** -0.5``.
        enable_gqa: The key's and the value's numbers of heads need only divide the query's.

    Returns:
        ``[..., heads, M, Kv]``; contiguous if the query is.
    """
    band: Bias = _CAUSAL if is_causal else None
    if getattr(query, "ndim", 0) == 4 and (attn_mask is None or type(attn_mask) is Tensor):
        bias = band if attn_mask is None else with_band(attn_mask, band)
        axes = AS_IN_SDPA_WITH_GROUPS if enable_gqa else AS_IN_SDPA
        out = attend(query, key, value, bias, dropout_p, scale, None, None, None, axes)[0]
        if out is not None:
            return out
    check_types(query, key, value)
    query, key, value = dequantized(query), dequantized(key), dequantized(value)
    axes = HEADS_FIRST_CONTIGUOUS if query.is_contiguous() else HEADS_FIRST
    (query, key, value), out_shape = _in_rank_four(query, key, value, enable_gqa)
    band, attn_mask = _split_mask(attn_mask, band, (*out_shape[:-1], key.shape[2]))
    bias = band if attn_mask is None else with_band(attn_mask, band)
    out = attend(query, key, value, bias, dropout_p, scale, None, None, None, axes)[0]
    return out if len(out_shape) == 4 else out.reshape(out_shape)


def with_band(mask: Tensor, band: Bias) -> Bias:
    if band is None:
        return mask
    return MaskedBias(*(None, mask) if mask.is_floating_point() else (mask, None), base=band)


def _in_rank_four(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[list[Tensor], tuple[int, ...]]:
    """The tensors with their batch axes broadcast and merged, and the shape of the output."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim < 2:
            raise ValueError(f"{name} is {list(x.shape)}; it needs a length and a head size")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (_in_rank(x, max(rank, 4)) for x in (query, key, value))
    batch, heads, groups = _common_axes(q, k, v, enable_gqa)
    spread = [_spread(q, batch, heads), _spread(k, batch, groups), _spread(v, batch, groups)]
    return spread, (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]


def _in_rank(x: Tensor, rank: int) -> Tensor:
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def _broadcast(sizes: Sequence[int]) -> int | None:
    others = [size for size in sizes if size != 1] or [1]
    return others[0] if all(size == others[0] for size in others) else None


def _common_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[list[int], int, int]:
    """The batch axes, the query heads, and the key and value heads that serve them."""
    *axes, head_counts = zip(q.shape[:-2], k.shape[:-2], v.shape[:-2], strict=True)
    batch = [size for size in map(_broadcast, axes) if size is not None]
    if len(batch) != len(axes):
        raise ValueError(
            f"the batch axes of query, key and value are {list(q.shape[:-3])}, "
            f"{list(k.shape[:-3])} and {list(v.shape[:-3])}; each must have one size, or 1"
        )
    q_heads, k_heads, v_heads = head_counts
    if (heads := _broadcast(head_counts)) is not None:
        return batch, heads, 1 if k_heads == 1 and v_heads == 1 else heads
    if enable_gqa and k_heads and v_heads and not q_heads % k_heads and not q_heads % v_heads:
        return batch, q_heads, k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)
    fix = "the last two must divide the first" if enable_gqa else "to share, pass enable_gqa=True"
    raise ValueError(f"query, key and value have {q_heads}, {k_heads} and {v_heads} heads; {fix}")


def _spread(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """``[all of the batch, heads, rows, columns]``."""
    if x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    shape = (*batch, heads, *x.shape[-2:])
    return (x if x.shape == shape else x.expand(shape)).flatten(0, -4)


def _split_mask(mask: Tensor | None, band: Bias, scores: Sequence[int]) -> tuple[Bias, Any]:
    """The causal mask, if any, and the tensor with its batch axes merged."""
    if mask is None:
        return band, None
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"attn_mask must be a tensor or None, not {type(mask).__name__}. The classes of "
            "fmha.attn_bias go to fmha.memory_efficient_attention."
        )
    if is_causal_bias(mask):
        if band is not None:
            raise ValueError("attn_mask is a CausalBias and is_causal is True; give only one")
        return causal_mask("attn_mask", mask, *scores[-2:]), None
    flat_heads.check_mask(mask, scores)
    mask = _in_rank(mask, max(len(scores), 4))
    if all(size == 1 for size in mask.shape[:-3]):
        return band, mask.flatten(0, -4)
    return band, _spread(mask, scores[:-3], mask.shape[-3])
