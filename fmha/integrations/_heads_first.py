"""Attention on tensors in PyTorch's layout, ``[B, heads, length, size]``."""

from __future__ import annotations

from typing import Any

import torch

from fmha._api import memory_efficient_attention
from fmha._core.inputs import Bias

Tensor = torch.Tensor


def grouped(scores_like: Tensor, groups: int) -> Tensor:
    """``[B|1, heads|1, M|1, N|1]`` with its head axis split as `attend` splits the query's."""
    if scores_like.shape[1] == 1:
        return scores_like.unsqueeze(1)
    return scores_like.unflatten(1, (groups, -1))


def attend(query: Tensor, key: Tensor, value: Tensor, bias: Bias, **options: Any) -> Tensor:
    """Contiguous ``[B, M, heads, Kv]``. The call is in rank 5, so `bias` must fit that."""
    groups = key.shape[1]
    q = query.transpose(1, 2).unflatten(2, (groups, query.shape[1] // max(groups, 1)))
    k, v = key.transpose(1, 2).unsqueeze(3), value.transpose(1, 2).unsqueeze(3)
    return memory_efficient_attention(q, k, v, bias, **options).flatten(2, 3)
