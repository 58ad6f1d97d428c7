"""Attention in FlashAttention's layouts, for both of its interfaces. Dynamo traces this module."""

import functools
from typing import Any, NoReturn

import torch

from fmha._call.attend import attend
from fmha._spec.flat_heads import check_heads_last
from fmha._spec.mask import Band, LayoutForm
from fmha._spec.problem import Tensors
from fmha._spec.request import HEADS_LAST, PAGES, TOKENS
from fmha._spec.validation import check_types
from fmha.attn_bias import LocalAttentionFromBottomRightMask, LowerTriangularFromBottomRightMask
from fmha.attn_bias._laid_out import LaidOut
from fmha.integrations.flash_attn._options import bound, check_integers

Tensor = torch.Tensor
# The dropout rate, the scale, the `Settings` and the score modifiers.
Options = tuple[float, float | None, Any, dict[str, Any] | None]
_is_dynamo_tracing = torch.compiler.is_dynamo_compiling
_CAUSAL = LowerTriangularFromBottomRightMask()


def batched(
    q: Tensor, k: Tensor, v: Tensor, band: Band | None, options: Options, wants_lse: bool
) -> tuple[Tensor, Any]:
    """The LSE is ``[B, heads, M]``."""
    bias: Any = band and _CAUSAL
    if band is not None and band.left is not None and band.right is not None:
        bias = LocalAttentionFromBottomRightMask(band.left, band.right)
    p, scale, settings, scores = options
    out, lse = attend(q, k, v, bias, p, scale, settings, None, scores, HEADS_LAST, wants_lse)
    return out, lse.flatten(1, 2) if wants_lse else None


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: tuple[Tensor, Tensor],
    longest: tuple[Any, Any],
    band: Band | None,
    options: Options,
    wants_lse: bool,
    used_keys: Tensor | None = None,
    table: Tensor | None = None,
) -> tuple[Tensor, Any]:
    """`starts` and `longest` are those of the queries and of the keys."""
    (q_start, k_start), (max_q, max_k) = starts, longest
    tensors = {"q_start": q_start, "k_start": k_start}
    if type(q) is not Tensor or type(k) is not Tensor:
        check_types(q, k, v)
    q_shape, k_shape = q.shape, k.shape
    if len(q_shape) != 3 or len(k_shape) != (3 if table is None else 4):
        keys = "[tokens, heads, size]" if table is None else "[pages, page size, heads, size]"
        raise ValueError(
            f"q is {list(q_shape)} and k is {list(k_shape)}; they must be [tokens, heads, size] "
            f"and {keys}."
        )
    check_integers("cu_seqlens_q", q_start, 1, None, q)
    if k_start is not q_start:
        check_integers("cu_seqlens_k", k_start, 1, q_start.shape[0], q)
    is_kept = type(max_q) is type(max_k) is int and type(q) is Tensor and not _is_dynamo_tracing()
    sizes = max_q, max_k, q_shape[0], k_shape[0], k_start is q_start
    form = _kept_form(*sizes) if is_kept else _packed_form(*sizes)
    if table is not None:
        check_integers("block_table", table, 2, q_start.shape[0] - 1, q)
        lengths = {"q_start": q_start, "k_len": k_start.diff()}
        return paged(q, k, v, lengths, table, form.max_q, band, options, wants_lse)
    if used_keys is not None:
        check_integers("seqused_k", used_keys, 1, q_start.shape[0] - 1, q)
        form, tensors["k_len"] = form._replace(kind="PADDED", shares_starts=False), used_keys
    return by_tokens(q, k, v, LaidOut(band, form, tensors), options, wants_lse)


def _packed_form(max_q: Any, max_k: Any, queries: int, keys: int, shares: bool) -> LayoutForm:
    longest = bound("max_seqlen_q", max_q, queries), bound("max_seqlen_k", max_k, keys)
    return LayoutForm("PACKED", *longest, 0, shares)


_kept_form = functools.lru_cache(maxsize=16)(_packed_form)  # A model's layers have one.


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensors,
    table: Tensor,
    max_q: int,
    band: Band | None,
    options: Options,
    wants_lse: bool,
) -> tuple[Tensor, Any]:
    """`lengths` has the layout's other tensors."""
    size = k.shape[1]
    if size == 0 or k.shape[:2] != v.shape[:2]:
        _refuse_caches(k, v)
    form = LayoutForm("PAGED", max_q, table.shape[1] * size, size, False)
    return by_tokens(q, k, v, LaidOut(band, form, lengths | {"pages": table}), options, wants_lse)


def as_rows(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """Two caches ``[entries, rows, heads, size]`` as rows, and how many an entry is from the next.

    Servers keep keys and values in slices of one tensor. Those are viewed with the rows between
    their entries, which no sequence then owns.
    """
    shape = k.shape
    if shape == v.shape and shape[1] and k.is_contiguous() and v.is_contiguous():
        return k, v, shape[1]
    entries, rows = shape[:2]
    (k_entry, k_row, *_), (v_entry, v_row, *_) = k.stride(), v.stride()
    if k.shape[:2] != v.shape[:2] or rows == 0:
        _refuse_caches(k, v)
    step = k_entry // k_row if k_row else 0
    if step <= rows or (k_entry, v_entry) != (step * k_row, step * v_row) or not entries:
        return k, v, rows
    k, v = (
        x.as_strided(((entries - 1) * step + rows, *x.shape[2:]), x.stride()[1:]) for x in (k, v)
    )
    return k, v, step


def _refuse_caches(k: Tensor, v: Tensor) -> NoReturn:
    check_heads_last(k, k, v, HEADS_LAST)
    raise ValueError(
        f"the caches are {list(k.shape)} and {list(v.shape)}; their first two axes must "
        "agree, and hold at least one row."
    )


def by_tokens(
    q: Tensor, k: Tensor, v: Tensor, bias: LaidOut, options: Options, wants_lse: bool
) -> tuple[Tensor, Any]:
    """The LSE is ``[heads, tokens]``."""
    p, scale, settings, scores = options
    axes = PAGES if bias.form.page_size else TOKENS
    out, lse = attend(q, k, v, bias, p, scale, settings, None, scores, axes, wants_lse)
    return out, lse.flatten(0, 2) if wants_lse else None
