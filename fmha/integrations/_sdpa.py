"""PyTorch's ``scaled_dot_product_attention``, on our dispatch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fmha._core.causal_bias import causal_mask, is_causal_bias
from fmha._core.inputs import Bias
from fmha._core.validation import check_types
from fmha.attn_bias import LowerTriangularFromBottomRightMask, LowerTriangularMask, MaskedBias
from fmha.integrations import _heads_first

Tensor = torch.Tensor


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
    check_types(query, key, value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim < 2:
            raise ValueError(f"{name} is {list(x.shape)}; it needs a length and a head size")
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (_in_rank(x, max(rank, 4)) for x in (query, key, value))
    batch, heads, groups = _common_axes(q, k, v, enable_gqa)
    out_shape = (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]
    scores = (*out_shape[:-1], k.shape[-2])
    q, k, v = _spread(q, batch, heads), _spread(k, batch, groups), _spread(v, batch, groups)

    band, mask = _split_mask(attn_mask, is_causal, scores)
    bias: Bias = band
    if mask is not None:
        mask = _in_rank(mask, max(rank, 4))
        shared = all(size == 1 for size in mask.shape[:-3])
        mask = mask.flatten(0, -4) if shared else _spread(mask, batch, mask.shape[-3])
        bias = mask = _heads_first.grouped(mask, groups)
        if band is not None:
            is_bool = mask.dtype == torch.bool
            bias = MaskedBias(mask, base=band) if is_bool else MaskedBias(bias=mask, base=band)
    elif heads == groups and q.is_contiguous() and k.is_contiguous() and v.is_contiguous():
        # With each head a batch entry of its own, our layout and PyTorch's are one.
        q, k, v = (x.flatten(0, 1).unsqueeze(1) for x in (q, k, v))
    out = _heads_first.attend(q, k, v, bias, p=dropout_p, scale=scale)
    out = out.transpose(1, 2).reshape(out_shape)
    return out.contiguous() if query.is_contiguous() else out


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
    fix = (
        "the last two must divide the first"
        if enable_gqa
        else "to share some, pass enable_gqa=True"
    )
    raise ValueError(f"query, key and value have {q_heads}, {k_heads} and {v_heads} heads; {fix}")


def _spread(x: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    """``[all of the batch, heads, rows, columns]``."""
    if x.shape[-3] != 1 and x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], -3)
    shape = (*batch, heads, *x.shape[-2:])
    return (x if x.shape == shape else x.expand(shape)).flatten(0, -4)


def _split_mask(
    mask: Tensor | None, is_causal: bool, scores: Sequence[int]
) -> tuple[LowerTriangularMask | LowerTriangularFromBottomRightMask | None, Tensor | None]:
    band = LowerTriangularMask() if is_causal else None
    if mask is None:
        return band, None
    if not isinstance(mask, Tensor):
        raise TypeError(
            f"attn_mask must be a tensor or None, not {type(mask).__name__}. The classes of "
            "fmha.attn_bias go to fmha.memory_efficient_attention."
        )
    if is_causal_bias(mask):
        if is_causal:
            raise ValueError("attn_mask is a CausalBias and is_causal is True; give only one")
        return causal_mask("attn_mask", mask, *scores[-2:]), None
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask is {mask.dtype}; it must be bool or floating point")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(
            f"attn_mask is {list(mask.shape)}, which does not broadcast to the scores, "
            f"{list(scores)}; give each axis that size or 1"
        )
    return band, mask
