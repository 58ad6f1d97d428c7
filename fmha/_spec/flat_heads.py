"""Views between fmha's rank 5 and the orders of axes in which all heads lie on one."""

from collections.abc import Mapping, Sequence

import torch

from fmha._spec.request import HEADS_FIRST, HEADS_FIRST_TO_LAST, PAGES, TOKENS

Tensor = torch.Tensor
# The input whose rows a tensor has.
ROWS_OF = {
    "q": "q",
    "out": "q",
    "grad_out": "q",
    "dq": "q",
    "k": "k",
    "v": "v",
    "dk": "k",
    "dv": "v",
}


def groups_of(key: Tensor, axes: int) -> int:
    return key.shape[1 if axes >= HEADS_FIRST else -2]


def is_turned(name: str, axes: int) -> bool:
    """Whether the caller's tensor of this name has its heads before its rows."""
    is_output = axes == HEADS_FIRST_TO_LAST and name in ("out", "grad_out")
    return axes >= HEADS_FIRST and name in ROWS_OF and not is_output


def is_by_token(name: str, axes: int) -> bool:
    """Whether all axes of the caller's tensor before its heads are the rows of a batch of 1."""
    return axes == TOKENS or (axes == PAGES and ROWS_OF[name] == "q")


def to_rank_five(name: str, x: Tensor, axes: int, groups: int) -> Tensor:
    """`groups` is the number of key heads. A tensor without such axes is returned as it is."""
    if name not in ROWS_OF:
        return x
    if is_turned(name, axes):
        x = x.transpose(1, 2)
    elif is_by_token(name, axes):
        x = x.flatten(0, -3).unsqueeze(0)
    if ROWS_OF[name] != "q":
        return x.unsqueeze(3)
    return x.unflatten(2, (groups, x.shape[2] // max(groups, 1)))


def from_rank_five(name: str, x: Tensor, axes: int, given: Mapping[str, Tensor]) -> Tensor:
    """`given` has the caller's own query, key and value."""
    if name not in ROWS_OF:
        return x
    x = x.flatten(2, 3)
    if is_by_token(name, axes):
        return x.reshape(*given[ROWS_OF[name]].shape[:-2], *x.shape[2:])
    return x.transpose(1, 2) if is_turned(name, axes) else x


def check_heads_last(query: Tensor, key: Tensor, value: Tensor, axes: int) -> None:
    """What must hold for `to_rank_five`. The call's usual checks follow."""
    if key.ndim != value.ndim or any(
        x.ndim != 4 and not (is_by_token(name, axes) and x.ndim == 3)
        for name, x in (("q", query), ("k", key))
    ):
        form = "[tokens, heads, size]" if axes == TOKENS else "[batch, length, heads, size]"
        raise ValueError(
            f"query, key and value are {list(query.shape)}, {list(key.shape)} and "
            f"{list(value.shape)}; each must be {form}."
        )
    heads, groups = query.shape[-2], key.shape[-2]
    if groups != value.shape[-2] or (heads != groups and (groups == 0 or heads % groups)):
        raise ValueError(
            f"query, key and value have {heads}, {groups} and {value.shape[-2]} heads; the last "
            "two must be equal, and divide the first."
        )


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
