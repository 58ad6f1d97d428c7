"""Biases over sequences whose queries and keys both lie end to end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from typing_extensions import Self

from fmha._spec.extents import FEW_QUERIES, MANY_KEYS
from fmha._spec.mask import Band, Layout, MaskPart
from fmha.attn_bias import _layout_checks
from fmha.attn_bias._base import (
    CAUSAL,
    CAUSAL_FROM_BOTTOM_RIGHT,
    Device,
    causal_window,
    narrowed_window,
)
from fmha.attn_bias._positions import (
    as_host_integer,
    as_lengths,
    check_lengths_tensor,
    kernel_ready,
    smaller,
)
from fmha.attn_bias._seqinfo import _SeqLenInfo
from fmha.attn_bias._varlen import VarlenBias


@dataclass(eq=False)
class BlockDiagonalMask(VarlenBias):
    """Each query sees all the keys of its own sequence."""

    _KIND = MaskPart.PACKED
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo
    _batch_sizes: Sequence[int] | None = field(default=None, repr=False)

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: Device | None = None,
    ) -> Self:
        """From the length of each sequence; `kv_seqlen` defaults to `q_seqlen`."""
        q_lengths = as_lengths("q_seqlen", q_seqlen)
        k_lengths = q_lengths if kv_seqlen is None else as_lengths("kv_seqlen", kv_seqlen)
        q_info = _SeqLenInfo.from_seqlens(q_lengths, device=device)
        is_shared = k_lengths == q_lengths
        k_info = q_info if is_shared else _SeqLenInfo.from_seqlens(k_lengths, device=device)
        for info in (q_info, k_info)[is_shared:]:
            info._pad()
        return cls(q_info, k_info)

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens_q: torch.Tensor,
        cu_seqlens_k: torch.Tensor | None = None,
        *,
        max_seqlen_q: int,
        max_seqlen_k: int | None = None,
    ) -> Self:
        """From running sums of the lengths, ``[sequences + 1]``, which stay on their device.

        The mask holds the tensors themselves, and the maxima must bound whatever is written to
        them. The keys default to the queries' lengths. Rows after the last sequence give zeros.
        """
        cls._check_needs_no_window()
        q_info = _SeqLenInfo._of_queries(cu_seqlens_q, max_seqlen_q)
        bound = None if max_seqlen_k is None else as_host_integer("max_seqlen_k", max_seqlen_k, 0)
        if cu_seqlens_k is None or cu_seqlens_k is cu_seqlens_q:
            if bound is not None:
                q_info._state_bound(smaller(bound, q_info._bound))
            return cls(q_info, q_info)
        check_lengths_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0])
        return cls(q_info, _SeqLenInfo._stated(cu_seqlens_k, None, bound))

    def to(self, device: Device, non_blocking: bool = False) -> Self:
        moved = super().to(device, non_blocking)
        for new, old in (moved.q_seqinfo, self.q_seqinfo), (moved.k_seqinfo, self.k_seqinfo):
            if new is not old and new._padded is None:
                new._pad()
        return moved

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[torch.Tensor]) -> tuple[Self, torch.Tensor]:
        """Packs ``[batch, length, ...]`` tensors into ``[1, total, ...]``, and gives its mask."""
        packed, lengths = _pack("tensors", tensors)
        mask = cls.from_seqlens(lengths, device=packed.device)
        mask._batch_sizes = [x.shape[0] for x in tensors]
        return mask, packed

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[torch.Tensor],
        tensors_k: Sequence[torch.Tensor],
        tensors_v: Sequence[torch.Tensor] | None = None,
    ) -> tuple[Self, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """As `from_tensor_list`, for keys and values whose lengths differ from the queries'."""
        q, q_lengths = _pack("tensors_q", tensors_q)
        k, k_lengths = _pack("tensors_k", tensors_k)
        v, v_lengths = (None, k_lengths) if tensors_v is None else _pack("tensors_v", tensors_v)
        q_batches, k_batches = ([x.shape[0] for x in xs] for xs in (tensors_q, tensors_k))
        if q_batches != k_batches:
            raise ValueError(
                f"tensors_q has batch sizes {q_batches} and tensors_k {k_batches}; they must match"
            )
        if v_lengths != k_lengths:
            raise ValueError(
                f"tensors_k has lengths {k_lengths} and tensors_v {v_lengths}; they must match"
            )
        mask = cls.from_seqlens(q_lengths, k_lengths, device=q.device)
        mask._batch_sizes = q_batches
        return mask, q, k, v

    def split_queries(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Undoes `from_tensor_list`."""
        if self.q_seqinfo._values() != self.k_seqinfo._values():
            raise ValueError("query and key lengths differ: call split_queries or split_kv")
        return self.split_queries(tensor)

    # A derived mask keeps this one's window, and its alignment unless the method names one.

    def make_causal(self) -> BlockDiagonalMask:
        return self._derived("make_causal", None, bottom_right=False)

    def make_causal_from_bottomright(self) -> BlockDiagonalMask:
        return self._derived("make_causal_from_bottomright", None, bottom_right=True)

    def make_local_attention(self, window_size: int) -> BlockDiagonalMask:
        window_size = narrowed_window(window_size, self._band())
        return self._derived("make_local_attention", window_size, bottom_right=False)

    def make_local_attention_from_bottomright(self, window_size: int) -> BlockDiagonalMask:
        window_size = narrowed_window(window_size, self._band())
        return self._derived(
            "make_local_attention_from_bottomright", window_size, bottom_right=True
        )

    def _derived(self, method: str, window: int | None, *, bottom_right: bool) -> BlockDiagonalMask:
        self._check_derivable(method)
        band, shared = self._band(), (self.q_seqinfo, self.k_seqinfo, self._batch_sizes)
        if window is None and band is not None and band.left is not None:
            window = band.left + 1
        if bottom_right or (band is not None and band.bottom_right):
            if window is None:
                return BlockDiagonalCausalFromBottomRightMask(*shared)
            return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*shared, window)
        if window is None:
            return BlockDiagonalCausalMask(*shared)
        return BlockDiagonalCausalLocalAttentionMask(*shared, window)

    def _unequal_lengths(self) -> Iterator[tuple[int, int, int]]:
        """Index, queries and keys of each sequence with more queries than keys, if known."""
        if self.q_seqinfo is not self.k_seqinfo and not self.q_seqinfo._is_stated:
            spans = zip(self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True)
            for index, ((q_start, q_end), (k_start, k_end)) in enumerate(spans):
                if q_end - q_start > k_end - k_start:
                    yield index, q_end - q_start, k_end - k_start

    def _steady_layout(self, queries: int, keys: int, device: torch.device) -> Layout | None:
        """For a compiled graph: a layout whose sizes and bounds stay the same for new lengths."""
        infos = self.q_seqinfo, self.k_seqinfo
        q_start, k_start = (x._padded for x in infos)
        if q_start is None or k_start is None or not q_start.device == k_start.device == device:
            return None
        if any(x._is_lent or not x._knows_starts for x in infos):
            return None
        (q_total, max_q), (k_total, max_k) = infos[0]._extent(queries), infos[1]._extent(keys)
        if (max_q <= FEW_QUERIES) & (max_k >= MANY_KEYS):  # The decoders go by those bounds.
            return None
        _layout_checks.check_totals(self._KIND, q_total, k_total, queries, keys)
        return Layout(MaskPart.PACKED, q_start, k_start, None, queries, keys)

    def _arranged(self, max_q: int, max_k: int, keys: int, device: torch.device) -> Layout:
        q_start, shared = self._query_starts(device), self.k_seqinfo is self.q_seqinfo
        k_start = q_start if shared else kernel_ready(self.k_seqinfo._seqstart, device)
        return Layout(MaskPart.PACKED, q_start, k_start, None, max_q, max_k)


@dataclass(eq=False)
class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Causal within each sequence."""

    _RULE = CAUSAL


@dataclass(eq=False)
class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Causal within each sequence, whose last query is aligned to its last key."""

    _RULE = CAUSAL_FROM_BOTTOM_RIGHT

    def __post_init__(self) -> None:
        super().__post_init__()
        for index, queries, keys in self._unequal_lengths():
            raise ValueError(
                f"sequence {index} has {queries} queries and {keys} keys; aligned to the bottom "
                "right, it needs at least as many keys as queries"
            )


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """Causal within each sequence, limited to the latest `_window_size` keys."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for index, queries, keys in self._unequal_lengths():
            if queries - self._window_size >= keys:
                raise RuntimeError(
                    f"sequence {index} has {queries} queries and {keys} keys, so a window of "
                    f"{self._window_size} leaves its last query no key; widen the window"
                )

    def _band(self) -> Band:
        return causal_window(self._window_size, bottom_right=False)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """Bottom-right causal within each sequence, limited to the latest `_window_size` keys."""

    _window_size: int = 0

    def _band(self) -> Band:
        return causal_window(self._window_size, bottom_right=True)


def _pack(name: str, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
    if not tensors or any(x.ndim < 2 or x.shape[2:] != tensors[0].shape[2:] for x in tensors):
        raise ValueError(
            f"{name} has shapes {[list(x.shape) for x in tensors]}; it needs one or more "
            "[batch, length, ...] tensors that agree after the first two axes"
        )
    packed = torch.cat([x.flatten(0, 1) for x in tensors]).unsqueeze(0)
    return packed, [x.shape[1] for x in tensors for _ in range(x.shape[0])]
