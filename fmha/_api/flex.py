"""PyTorch's ``flex_attention``, on our dispatch."""

from typing import TYPE_CHECKING, Any

import torch

from fmha._api import block_masks
from fmha._api.max_scores import unraised_max_scores
from fmha._call.attend import attend
from fmha._call.describe import MAX_SCORES
from fmha._spec import flat_heads
from fmha._spec.functions import ScoreMod, check_is_function
from fmha._spec.request import HEADS_FIRST, HEADS_FIRST_CONTIGUOUS
from fmha._spec.validation import check_types

if TYPE_CHECKING:  # That module imports Dynamo, which takes seconds.
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

Tensor = torch.Tensor


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """A replacement for PyTorch's compiled ``flex_attention``, which needs no `torch.compile`.

    Args:
        query: ``[B, heads, M, K]``.
        key: ``[B|1, heads, N, K]``.
        value: ``[B|1, heads, N, Kv]``.
        score_mod: As for `memory_efficient_attention`.
        block_mask: PyTorch's. Its full blocks are visible, its ``mask_mod`` decides in the partial
            ones, and all others are hidden.
        scale: By default ``K ** -0.5``.
        enable_gqa: The key's and the value's number of heads need only divide the query's.
        return_lse: Also returns the log-sum-exp, ``[B, heads, M]``, which is differentiable.
        kernel_options: Ignored, since they tune PyTorch's kernels.
        return_aux: PyTorch's ``AuxRequest``. An ``AuxOutput`` is then returned too, with the
            log-sum-exp and each query's largest score as requested, both in natural units.

    Returns:
        ``[B, heads, M, Kv]``, with its axes in memory in the order of the query's.
    """
    arguments = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse, return_aux
    if block_mask is not None and torch.compiler.is_dynamo_compiling():
        from fmha._call.dynamo import may_break_graph

        if may_break_graph():  # Only outside a graph can the block mask be remembered.
            return _attend_outside_graphs(*arguments)
    return _attend(*arguments)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    return_aux: Any,
) -> Any:
    _check_tensors(query, key, value, enable_gqa)
    wants_lse, wants_max = _wanted(return_lse, return_aux)
    if key.shape[0] != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    if score_mod is not None:
        check_is_function(score_mod)
    mask, function, confirm = None, score_mod, None
    if block_mask is not None:
        mask, function, confirm = block_masks.converted(block_mask, score_mod, query, key.shape[2])

    keywords: dict[str, Any] = {} if function is None else {"score_mod": function}
    if wants_max:
        grouped = flat_heads.to_rank_five("q", query, HEADS_FIRST, key.shape[1])
        keywords[MAX_SCORES] = unraised_max_scores(grouped)

    order = _order_in_memory(query)
    axes = HEADS_FIRST_CONTIGUOUS if order == [0, 1, 2, 3] else HEADS_FIRST
    out, lse = attend(query, key, value, mask, 0.0, scale, None, None, keywords, axes, wants_lse)
    if confirm is not None and not confirm():
        options = scale, enable_gqa, return_lse, return_aux
        return _attend(query, key, value, score_mod, block_mask, *options)
    if axes == HEADS_FIRST and not out.permute(order).is_contiguous():
        out = out.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])
    lse = lse.flatten(1, 2) if wants_lse else None
    if return_aux is None:
        return (out, lse) if wants_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    # Autograd has saved the largest scores, and the caller may change this.
    return out, AuxOutput(lse, keywords[MAX_SCORES][0].flatten(1, 2).clone() if wants_max else None)


_attend_outside_graphs = torch._disable_dynamo(_attend)


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    """What must hold for the axes to be found. The call's usual checks follow."""
    check_types(query, key, value)
    q, k, v = query.shape, key.shape, value.shape
    if not len(q) == len(k) == len(v) == 4:
        need = "each must be [batch, heads, length, size]"
    elif k[:3] != v[:3] or q[3] != k[3]:
        need = "the key must have the value's first three sizes, and the query's last"
    elif k[0] != q[0] and k[0] != 1:
        need = "the key and value must have the query's batch size, or 1"
    elif q[1] != k[1] and not enable_gqa:
        need = "for heads to share a key, pass enable_gqa=True"
    elif q[1] != k[1] and (k[1] == 0 or q[1] % k[1]):
        need = "the key's number of heads must divide the query's"
    else:
        return
    raise ValueError(f"query, key and value are {list(q)}, {list(k)} and {list(v)}; {need}.")


def _wanted(return_lse: bool, return_aux: Any) -> tuple[bool, bool]:
    """The LSE, and the largest scores."""
    if return_aux is None:
        return bool(return_lse), False
    if not (hasattr(return_aux, "lse") and hasattr(return_aux, "max_scores")):
        raise TypeError(
            f"return_aux must be an AuxRequest or None, not {type(return_aux).__name__}."
        )
    if return_lse:
        raise ValueError("return_lse and return_aux are both given; pass only the second.")
    return bool(return_aux.lse), bool(return_aux.max_scores)


def _order_in_memory(query: Tensor) -> list[int]:
    """Its axes from the outermost. A batch of one entry, or of repeats, stays first."""
    strides = query.stride()
    inner = [1, 2] if strides[1] >= strides[2] else [2, 1]
    if query.shape[0] == 1 or strides[0] == 0:
        return [0, *inner, 3]
    ahead = [axis for axis in inner if query.shape[axis] > 1 and strides[axis] > strides[0]]
    return [*ahead, 0, *[axis for axis in inner if axis not in ahead], 3]
