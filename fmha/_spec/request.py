"""The part of a call that is not tensors."""

from typing import Any, NamedTuple

import torch

from fmha._spec.mask import Band, LayoutForm

# How the axes of the query, key, value and output are ordered.
LENGTH_FIRST = 0  # fmha's own: [B, M, ..., K]. In the others, all heads lie on one axis.
HEADS_LAST = 1  # FlashAttention's: [B, M, heads, K].
TOKENS = 2  # [..., heads, K], whose leading axes are the rows of a batch of 1.
PAGES = 3  # The query as in `TOKENS`; the key and value [pages, page_size, heads, K].
HEADS_FIRST = 4  # PyTorch's: [B, heads, M, K]. The output's strides are fmha's to choose.
HEADS_FIRST_CONTIGUOUS = 5  # The same, with a contiguous output.
HEADS_FIRST_TO_LAST = 6  # transformers': the same inputs, and the output as in `HEADS_LAST`.
# What SDPA tries first: one of PyTorch's two, by the query's strides, if nothing has to broadcast.
AS_IN_SDPA, AS_IN_SDPA_WITH_GROUPS = 7, 8


class Request(NamedTuple):
    """Together with a dictionary of its tensors, this is a whole call. It can be hashed."""

    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False
    forward: Any = None  # The ops that the caller named.
    backward: Any = None
    overrides: str = ""  # The `force` and `disable` in effect.
    numbers: tuple[tuple[str, Any], ...] = ()  # The score modifiers that are not tensors.
    band: Band | None = None
    layout: LayoutForm | None = None
    # With False, "dense" and "bias" are as the caller gave them, and not yet as in a `MaskSpec`.
    is_lowered: bool = True
    bias_type: type | None = None
    axes: int = LENGTH_FIRST
    needs_gradient: bool = False
    needs_bias_grad: bool = False
    wants_lse: bool = True
    is_traced: bool = False  # By torch.compile or a function transform.
    scale_block: int | None = None
    precision: str | None = None  # In a backward: the forward's results are those of FP8 products.
    trained: tuple[int, ...] = ()  # The numbers of the captured tensors that are owed a gradient.
    # The rest is for a backward.
    is_backward: bool = False
    chosen: tuple[Any, Any] = (None, None)  # The ops that the forward settled on, if known.
    per_head: bool = False  # Each repeat of an expanded key or value gets its own gradient.
    has_packed_lse: bool | None = True  # An op in xFormers' style may have padded it by sequence.
