"""Biases over packed queries whose keys lie in a contiguous cache with unused rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from typing_extensions import Self

from fmha._spec.mask import Band, Layout, MaskPart
from fmha.attn_bias._base import (
    CAUSAL_FROM_BOTTOM_RIGHT,
    Device,
    causal_window,
    narrower,
    two_sided_window,
)
from fmha.attn_bias._positions import (
    INT32_MAX,
    as_host_integer,
    as_integer,
    as_lengths,
    check_lengths_tensor,
    kernel_ready,
)
from fmha.attn_bias._seqinfo import _GappySeqInfo, _PaddedSeqLenInfo, _PagedSpanInfo, _SeqLenInfo
from fmha.attn_bias._varlen import VarlenBias

_PagedT = TypeVar("_PagedT", bound=VarlenBias)


def padded_infos(
    q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], device: Device | None
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    q_lengths, k_lengths = as_lengths("q_seqlen", q_seqlen), as_lengths("kv_seqlen", kv_seqlen)
    return (
        _SeqLenInfo.from_seqlens(q_lengths, device=device),
        _PaddedSeqLenInfo.from_seqlens_padded(k_lengths, kv_padding, device=device),
    )


def gappy_infos(
    q_seqlen: Sequence[int],
    kv_seqstarts: Sequence[int],
    kv_seqlen: Sequence[int],
    *,
    paged: bool,
    device: Device | None,
) -> tuple[_SeqLenInfo, _GappySeqInfo]:
    starts, lengths = as_lengths("kv_seqstarts", kv_seqstarts), as_lengths("kv_seqlen", kv_seqlen)
    return (
        _SeqLenInfo.from_seqlens(as_lengths("q_seqlen", q_seqlen), device=device),
        _GappySeqInfo.from_seqlens_gappy(starts, lengths, paged, device=device),
    )


def table_capacity(block_tables: torch.Tensor, page_size: int) -> int:
    """The keys that one row of `block_tables` can address."""
    if not isinstance(block_tables, torch.Tensor):
        raise ValueError(f"block_tables is a {type(block_tables).__name__}; it must be a tensor")
    if block_tables.ndim != 2 or block_tables.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"block_tables is {block_tables.dtype} {list(block_tables.shape)}; it must be int32 "
            "[sequences, pages per sequence]"
        )
    pages = as_host_integer("pages", block_tables.shape[1], 0)  # torch.jit.trace makes a tensor.
    return pages * as_integer("page_size", page_size, 1)


def _paged_class(mask: VarlenBias, paged_type: Any, unpaged_base: type) -> Any:
    """`paged_type`, or its causal subclass where that is needed to keep the rule of `mask`."""
    if not issubclass(getattr(paged_type, "_UNPAGED_TYPE", object), unpaged_base):
        raise ValueError(
            f"paged_type is {paged_type!r}; it must be Paged{unpaged_base.__name__} or a subclass"
        )
    mask._check_derivable("make_paged")
    band = mask._band()
    if band is None or band.right != 0:
        return paged_type
    causal_type = vars(paged_type).get("_CAUSAL_TYPE", paged_type)
    if not issubclass(causal_type, paged_type._CAUSAL_TYPE):
        raise ValueError(
            f"this {type(mask).__name__} is causal, and paged_type, {paged_type.__name__}, is "
            "not; pass a causal one"
        )
    return causal_type


def _within_pages(info: _GappySeqInfo, notional_padding: int, capacity: int) -> _GappySeqInfo:
    if info._is_stated:
        tensors = info._seqstart[:-1], info._seqlen
        return _PagedSpanInfo._of_keys(*tensors, info._count(), notional_padding)
    starts, lengths = info._values()
    offsets = [start - s * notional_padding for s, start in enumerate(starts[:-1])]
    for index, offset in enumerate(offsets):
        if not 0 <= offset < capacity:
            raise ValueError(
                f"sequence {index} starts at row {starts[index]}, outside the "
                f"{capacity} rows from {index} * notional_padding that its pages stand for"
            )
    device = info._seqstart.device
    return _GappySeqInfo.from_seqlens_gappy(offsets, lengths, paged=True, device=device)


def _with_window_of(mask: VarlenBias, paged: _PagedT) -> _PagedT:
    band = mask._band()
    if band is None or (band.left is None and band.right == 0):  # The class says it all.
        return paged
    return paged.with_window(band.left, band.right)


@dataclass(eq=False)
class BlockDiagonalPaddedKeysMask(VarlenBias):
    """Each query sees the used keys of its sequence's slot; the slots have one size."""

    _KIND = MaskPart.PADDED
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device | None = None,
    ) -> Self:
        """Sequence ``s`` has `kv_seqlen[s]` keys from row ``s * kv_padding``."""
        if hasattr(cls, "from_seqlens_local"):
            raise TypeError(f"{cls.__name__} needs a window: call from_seqlens_local")
        return cls(*padded_infos(q_seqlen, kv_padding, kv_seqlen, device))

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens_q: torch.Tensor,
        kv_padding: int,
        kv_seqlen: torch.Tensor,
        *,
        max_seqlen_q: int,
    ) -> Self:
        """As `from_seqlens`, on tensors such as `BlockDiagonalMask.from_cu_seqlens` takes."""
        cls._check_needs_no_window()
        q_info = _SeqLenInfo._of_queries(cu_seqlens_q, max_seqlen_q)
        count, padding = cu_seqlens_q.shape[0] - 1, as_host_integer("kv_padding", kv_padding, 0)
        if count * padding > INT32_MAX:
            raise ValueError(
                f"{count} slots of kv_padding={padding} reach row {count * padding}; the limit is "
                f"{INT32_MAX}"
            )
        return cls(q_info, _PaddedSeqLenInfo._of_keys(kv_seqlen, count, padding))

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        """The keys in that window which this mask shows too: a causal mask stays causal."""
        self._check_derivable("make_local_attention")
        band = self._band() or Band(None, None, True)
        window_left = narrower(as_integer("window_left", window_left, 0), band.left)
        window_right = narrower(as_integer("window_right", window_right, 0), band.right)
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )

    def make_paged(
        self, block_tables: torch.Tensor, page_size: int, paged_type: type[_PagedT]
    ) -> _PagedT:
        """The same lengths, shared with this mask, over a paged cache."""
        paged_type = _paged_class(self, paged_type, BlockDiagonalPaddedKeysMask)
        k_info = self.k_seqinfo._sharing_tensors()
        k_info.padding = table_capacity(block_tables, page_size)
        # Each can now be updated through the other.
        k_info._is_lent = self.k_seqinfo._is_lent = True
        return _with_window_of(self, paged_type(self.q_seqinfo, k_info, block_tables, page_size))

    def _arranged(self, max_q: int, max_k: int, keys: int, device: torch.device) -> Layout:
        q_start, info = self._query_starts(device), self.k_seqinfo
        k_start, k_len = kernel_ready(info._seqstart, device), kernel_ready(info._seqlen, device)
        # Decoding loops advance `seqlen` on the device, so only the slot is a safe bound.
        return Layout(
            MaskPart.PADDED, q_start, k_start, k_len, max_q, as_integer("padding", info.padding, 0)
        )


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys; causal, with each sequence's last query aligned to its last used key."""

    _RULE = CAUSAL_FROM_BOTTOM_RIGHT
    causal_diagonal: Any = None  # Accepted and unused.


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys; bottom-right causal, limited to the latest `_window_size` keys."""

    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_size: int,
        *,
        device: Device | None = None,
    ) -> BlockDiagonalCausalLocalAttentionPaddedKeysMask:
        return cls(*padded_infos(q_seqlen, kv_padding, kv_seqlen, device), window_size)

    def _band(self) -> Band:
        return causal_window(self._window_size, bottom_right=True)


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys; a window on both sides of the bottom-right diagonal."""

    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
        *,
        device: Device | None = None,
    ) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        infos = padded_infos(q_seqlen, kv_padding, kv_seqlen, device)
        return cls(*infos, window_left, window_right)

    def _band(self) -> Band:
        return two_sided_window(self.window_left, self.window_right)


@dataclass(eq=False)
class BlockDiagonalGappyKeysMask(VarlenBias):
    """Each query sees its sequence's range of keys; ranges lie anywhere and may overlap."""

    _KIND = MaskPart.GAPPY
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _GappySeqInfo

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device | None = None,
    ) -> Self:
        """`kv_seqstarts` has each sequence's first key row, and then the number of key rows."""
        return cls(*gappy_infos(q_seqlen, kv_seqstarts, kv_seqlen, paged=False, device=device))

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens_q: torch.Tensor,
        kv_seqstarts: torch.Tensor,
        kv_seqlen: torch.Tensor,
        *,
        max_seqlen_q: int,
        max_seqlen_k: int | None = None,
    ) -> Self:
        """As `from_seqlens`, on tensors such as `BlockDiagonalMask.from_cu_seqlens` takes."""
        q_info = _SeqLenInfo._of_queries(cu_seqlens_q, max_seqlen_q)
        check_lengths_tensor("kv_seqstarts", kv_seqstarts, cu_seqlens_q.shape[0])
        check_lengths_tensor("kv_seqlen", kv_seqlen, cu_seqlens_q.shape[0] - 1)
        bound = None if max_seqlen_k is None else as_host_integer("max_seqlen_k", max_seqlen_k, 0)
        return cls(q_info, _GappySeqInfo._stated(kv_seqstarts, kv_seqlen, bound))

    def make_paged(
        self,
        block_tables: torch.Tensor,
        page_size: int,
        notional_padding: int,
        paged_type: type[_PagedT],
    ) -> _PagedT:
        """The pages of sequence ``s`` stand for the rows from ``s * notional_padding``."""
        paged_type = _paged_class(self, paged_type, BlockDiagonalGappyKeysMask)
        page_size = as_integer("page_size", page_size, 1)
        notional_padding = as_integer("notional_padding", notional_padding, 0)
        capacity, info = table_capacity(block_tables, page_size), self.k_seqinfo
        if notional_padding % page_size:
            raise ValueError(
                "Notional padding should be divisible by the page size, but notional_padding is "
                f"{notional_padding} and page_size is {page_size}"
            )
        k_info = _within_pages(info, notional_padding, capacity)
        return _with_window_of(self, paged_type(self.q_seqinfo, k_info, block_tables, page_size))

    def _arranged(self, max_q: int, max_k: int, keys: int, device: torch.device) -> Layout:
        q_start, info = self._query_starts(device), self.k_seqinfo
        k_start, k_len = kernel_ready(info._seqstart, device), kernel_ready(info._seqlen, device)
        return Layout(MaskPart.GAPPY, q_start, k_start, k_len, max_q, max_k)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    """Gappy keys; causal, with each sequence's last query aligned to its last key."""

    _RULE = CAUSAL_FROM_BOTTOM_RIGHT
