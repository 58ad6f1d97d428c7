"""Biases over packed queries whose keys lie in a contiguous cache with unused rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from fmha._core.mask import Band, Layout, MaskPart
from fmha.attn_bias._base import CAUSAL_FROM_BOTTOM_RIGHT, Device, causal_window, two_sided_window
from fmha.attn_bias._seqinfo import _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo, as_lengths
from fmha.attn_bias._varlen import VarlenBias, kernel_ready

if TYPE_CHECKING:
    from fmha.attn_bias import _paged

_PaddedT = TypeVar("_PaddedT", bound="BlockDiagonalPaddedKeysMask")
_GappyT = TypeVar("_GappyT", bound="BlockDiagonalGappyKeysMask")
_PagedPaddedT = TypeVar("_PagedPaddedT", bound="_paged.PagedBlockDiagonalPaddedKeysMask")
_PagedGappyT = TypeVar("_PagedGappyT", bound="_paged.PagedBlockDiagonalGappyKeysMask")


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
    if not isinstance(page_size, int) or page_size < 1:
        raise ValueError(f"page_size is {page_size!r}; it must be a positive integer")
    return block_tables.shape[1] * page_size


def _check_paged_type(paged_type: Any, unpaged_base: type) -> None:
    if not issubclass(getattr(paged_type, "_UNPAGED_TYPE", object), unpaged_base):
        raise ValueError(
            f"paged_type is {paged_type!r}; it must be Paged{unpaged_base.__name__} or a subclass"
        )


@dataclass(eq=False)
class BlockDiagonalPaddedKeysMask(VarlenBias):
    """Each query sees the used keys of its sequence's slot; the slots have one size."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls: type[_PaddedT],
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Device | None = None,
    ) -> _PaddedT:
        """Sequence ``s`` has `kv_seqlen[s]` keys from row ``s * kv_padding``."""
        if hasattr(cls, "from_seqlens_local"):
            raise TypeError(f"{cls.__name__} needs a window: call from_seqlens_local")
        return cls(*padded_infos(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(
        self, window_left: int, window_right: int
    ) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        band = self._band()
        if band is not None and band.right == 0 and window_right != 0:
            self._warn_rule_changes(
                "make_local_attention", "drops causality; window_right=0 keeps it"
            )
        return BlockDiagonalLocalAttentionPaddedKeysMask(
            self.q_seqinfo, self.k_seqinfo, window_left, window_right
        )

    def make_paged(
        self, block_tables: torch.Tensor, page_size: int, paged_type: type[_PagedPaddedT]
    ) -> _PagedPaddedT:
        """The same lengths, shared with this mask, over a paged cache."""
        _check_paged_type(paged_type, BlockDiagonalPaddedKeysMask)
        k_info = dataclasses.replace(
            self.k_seqinfo, padding=table_capacity(block_tables, page_size)
        )
        paged = paged_type(self.q_seqinfo, k_info, block_tables, page_size)
        if self._band() not in (None, paged._band()):
            self._warn_rule_changes("make_paged", _RULE_DROPPED.format(paged_type.__name__))
        return paged

    def _layout(self, queries: int, keys: int, device: torch.device) -> Layout:
        q_start, max_q = self._query_layout(queries, device)
        info = self.k_seqinfo
        self._checked_longest(info, "key", keys)
        k_start, k_len = kernel_ready(info.seqstart, device), kernel_ready(info.seqlen, device)
        # Decoding loops advance `seqlen` on the device, so only the slot is a safe bound.
        return Layout(MaskPart.PADDED, q_start, k_start, k_len, max_q, info.padding)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """Padded keys; causal, with each sequence's last query aligned to its last used key."""

    causal_diagonal: Any = None  # Accepted and unused.

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM_RIGHT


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

    q_seqinfo: _SeqLenInfo
    k_seqinfo: _GappySeqInfo

    @classmethod
    def from_seqlens(
        cls: type[_GappyT],
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: Device | None = None,
    ) -> _GappyT:
        """`kv_seqstarts` has each sequence's first key row, and then the number of key rows."""
        return cls(*gappy_infos(q_seqlen, kv_seqstarts, kv_seqlen, paged=False, device=device))

    def make_paged(
        self,
        block_tables: torch.Tensor,
        page_size: int,
        notional_padding: int,
        paged_type: type[_PagedGappyT],
    ) -> _PagedGappyT:
        """The pages of sequence ``s`` stand for the rows from ``s * notional_padding``."""
        _check_paged_type(paged_type, BlockDiagonalGappyKeysMask)
        capacity, info = table_capacity(block_tables, page_size), self.k_seqinfo
        if notional_padding % page_size:
            raise ValueError(
                "Notional padding should be divisible by the page size, but notional_padding is "
                f"{notional_padding} and page_size is {page_size}"
            )
        offsets = [start - s * notional_padding for s, start in enumerate(info.seqstart_py[:-1])]
        for index, offset in enumerate(offsets):
            if not 0 <= offset < capacity:
                raise ValueError(
                    f"sequence {index} starts at row {info.seqstart_py[index]}, outside the "
                    f"{capacity} rows from {index} * notional_padding that its pages stand for"
                )
        k_info = _GappySeqInfo.from_seqlens_gappy(
            offsets, info.seqlen_py, paged=True, device=info.seqstart.device
        )
        paged = paged_type(self.q_seqinfo, k_info, block_tables, page_size)
        if self._band() not in (None, paged._band()):
            self._warn_rule_changes("make_paged", _RULE_DROPPED.format(paged_type.__name__))
        return paged

    def _layout(self, queries: int, keys: int, device: torch.device) -> Layout:
        q_start, max_q = self._query_layout(queries, device)
        info = self.k_seqinfo
        max_k = self._checked_longest(info, "key", keys)
        k_start, k_len = kernel_ready(info.seqstart, device), kernel_ready(info.seqlen, device)
        return Layout(MaskPart.GAPPY, q_start, k_start, k_len, max_q, max_k)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetGappyKeysMask(BlockDiagonalGappyKeysMask):
    """Gappy keys; causal, with each sequence's last query aligned to its last key."""

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM_RIGHT


_RULE_DROPPED = "drops this mask's window or causality: {} alone decides what is visible"
