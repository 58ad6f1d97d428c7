"""Views between PyTorch's order of axes, ``[B, heads, length, size]``, and fmha's rank 5."""

from collections.abc import Sequence

import torch

Tensor = torch.Tensor
_BY_QUERY = ("q", "out", "grad_out", "dq")
_BY_KEY = ("k", "v", "dk", "dv")


def to_rank_five(name: str, x: Tensor, groups: int) -> Tensor:
    """`groups` is the number of key heads. A tensor without such axes is returned as it is."""
    if name in _BY_QUERY:
        return x.transpose(1, 2).unflatten(2, (groups, x.shape[1] // max(groups, 1)))
    return x.transpose(1, 2).unsqueeze(3) if name in _BY_KEY else x


def from_rank_five(name: str, x: Tensor) -> Tensor:
    return x.flatten(2, 3).transpose(1, 2) if name in _BY_QUERY + _BY_KEY else x


def are_alike(query: Tensor, key: Tensor, value: Tensor, has_groups: bool) -> bool:
    """Whether the tensors are ``[B, heads, length, size]``, and none has to be broadcast."""
    q, k, v = query.shape, key.shape, value.shape
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] and k[:2] == v[:2]):
        return False
    return q[1] == k[1] or (has_groups and k[1] > 0 and q[1] % k[1] == 0)


def check_mask(mask: Tensor, scores: Sequence[int]) -> None:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise ValueError(f"attn_mask is {mask.dtype}; it must be bool or floating point")
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size != 1 and size != wanted for size, wanted in pairs):
        raise ValueError(
            f"attn_mask is {list(mask.shape)}, which does not broadcast to the scores, "
            f"{list(scores)}; give each axis that size or 1"
        )


def grouped(x: Tensor, groups: int) -> Tensor:
    """From a tensor that broadcasts to ``[B, heads, M, N]``, one for ``[B, G, H, M, N]``."""
    x = x[(None,) * (4 - x.ndim)]
    return x.unsqueeze(1) if x.shape[1] == 1 else x.unflatten(1, (groups, -1))
