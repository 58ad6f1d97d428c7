"""Attention that also reports its largest scores."""

from typing import Any

import torch
from typing_extensions import Unpack

from fmha._call.attend import attend
from fmha._call.describe import MAX_SCORES
from fmha._ops.base import AttentionOp, FwOpType
from fmha._spec.formats import lse_dtype
from fmha._spec.scores import Scores
from fmha._spec.validation import check_types
from fmha.attn_bias._base import Bias

Tensor = torch.Tensor


def attention_with_max_scores(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOpType | str | None = None,
    output_dtype: torch.dtype | None = None,
    by_query: bool = False,
    **scores: Unpack[Scores],
) -> tuple[Tensor, Tensor]:
    """`memory_efficient_attention`, and each head's largest score, as QK-clip needs it.

    The scores are those that enter the softmax: scaled, modified and masked, without sinks. They
    come from the forward kernel, have no gradient, and are -inf where nothing is visible.

    Args:
        by_query: Gives each query's largest score, ``[B, (G,) H, M]``, in place of ``[(G,) H]``.
    """
    check_types(query, key, value)
    keywords: Any = {**scores, MAX_SCORES: unraised_max_scores(query)}
    out = attend(query, key, value, attn_bias, p, scale, op, output_dtype, keywords)[0]
    (found,) = keywords[MAX_SCORES]
    if by_query:
        return out, found.clone()  # Autograd has saved it, and the caller may change this.
    if not found.numel():
        return out, found.new_full(found.shape[1:-1], -torch.inf)
    return out, found.amax((0, -1))


def unraised_max_scores(query: Tensor) -> list[Tensor]:
    """What `attend` takes under `MAX_SCORES`, for a query in fmha's own order of axes."""
    shape = *query.shape[:1], *(query.shape[2:-1] or (1,)), *query.shape[1:2]
    return [query.new_full(shape, -torch.inf, dtype=lse_dtype(query.dtype))]
