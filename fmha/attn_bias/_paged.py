"""Biases over packed queries whose keys lie in the pages that a table lists."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from typing_extensions import Self

from fmha._spec.mask import Layout, MaskPart
from fmha.attn_bias import _cached
from fmha.attn_bias._base import CAUSAL_FROM_BOTTOM_RIGHT, AttentionBias, Device
from fmha.attn_bias._mirror import Reading
from fmha.attn_bias._positions import INT32_MAX, as_host_integer, as_integer, kernel_ready
from fmha.attn_bias._seqinfo import _GappySeqInfo, _PaddedSeqLenInfo, _PagedSpanInfo, _SeqLenInfo
from fmha.attn_bias._varlen import VarlenBias


@dataclass(eq=False)
class PagedBias(VarlenBias):
    """`materialize` takes the width that the tables address, and returns that of the cache."""

    _KIND = MaskPart.PAGED
    _UNPAGED_TYPE: ClassVar[type[AttentionBias]]
    _CAUSAL_TYPE: ClassVar[type[AttentionBias]]  # What `make_paged` gives a causal mask instead.
    k_seqinfo: _PaddedSeqLenInfo | _GappySeqInfo
    block_tables: torch.Tensor
    page_size: int
    _shared_prefix: int = field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.page_size = as_integer("page_size", self.page_size, 1)
        capacity, info = self._capacity(), self.k_seqinfo
        if info._is_stated:
            return
        if self._is_on_host():
            info._read()
        # Lengths that have changed on a GPU are left to the kernels.
        info._notice_updates()
        is_known = self._is_on_host() or info._knows_lengths
        last = max(info._seqlen_py or [0]) if is_known else 0
        if last > capacity:
            raise ValueError(
                f"a sequence's keys end at position {last}, but its pages hold {capacity}; give "
                "block_tables more pages"
            )

    def with_shared_prefix(self, n: int) -> Self:
        """Says that the first `n` tokens are the same pages for all sequences, to be read once.

        It is a hint, which changes no result even where it is false. The result shares this mask's
        tensors.
        """
        n, capacity = as_host_integer("n", n, 0), self._capacity()
        if n > capacity:
            raise ValueError(
                f"n is {n}, but a row of block_tables holds {capacity} tokens; a shared prefix can "
                "be no longer"
            )
        return self._with(_shared_prefix=n)

    def _capacity(self) -> int:
        capacity = _cached.table_capacity(self.block_tables, self.page_size)
        rows, count = self.block_tables.shape[0], self.q_seqinfo._seqstart.shape[0] - 1
        if rows != count:
            raise ValueError(f"block_tables has {rows} rows for {count} sequences; give one each")
        return capacity

    def _positions(self, device: torch.device) -> tuple[torch.Tensor | None, torch.Tensor]:
        """Where each sequence begins within its pages, unless all begin at 0, and where it ends."""
        info = self.k_seqinfo
        if isinstance(info, _PagedSpanInfo):
            return info._positions_on(device)
        first = kernel_ready(info._seqstart, device) if isinstance(info, _GappySeqInfo) else None
        return first, kernel_ready(info._seqlen, device)

    def _arranged(self, max_q: int, max_k: int, keys: int, device: torch.device) -> Layout:
        capacity, page_size = self._capacity(), as_integer("page_size", self.page_size, 1)
        if keys % page_size:
            raise ValueError(f"key has {keys} rows, which is not whole pages of {page_size}")
        return Layout(
            MaskPart.PAGED,
            self._query_starts(device),
            *self._positions(device),
            max_q,
            capacity,  # Decoding loops advance `seqlen` on the device, past `max_seqlen`.
            kernel_ready(self.block_tables, device),
            page_size,
            self._shared_prefix,
        )

    def _page_state(self) -> tuple[object, ...]:
        table = self.block_tables
        form = isinstance(table, torch.Tensor) and (table.shape, table.stride())
        return id(table), form, self.page_size, self._shared_prefix

    def _is_on_host(self) -> bool:
        return super()._is_on_host() and self.block_tables.is_cpu

    def _is_surely_whole(self, reading: Reading, layout: Layout, keys: int) -> bool:
        last = reading.longest if layout.k_start is None else reading.furthest
        if reading.lowest < 0 or last > layout.max_k or not self.block_tables.numel():
            return False
        lowest, highest = self.block_tables.aminmax()
        return int(lowest) >= 0 and int(highest) < keys // layout.page_size

    def _addressed_keys(self) -> int:
        return self.block_tables.shape[0] * self._capacity()

    def _width(self, keys: int) -> int:
        if keys != self._addressed_keys():
            raise ValueError(
                f"shape ends with {keys}; for a paged mask it must be sequences * pages per "
                f"sequence * page_size, {self._addressed_keys()}"
            )
        highest = int(self.block_tables.max()) if self.block_tables.numel() else -1
        width = max(highest + 1, 0) * int(self.page_size)
        if width > INT32_MAX:
            raise ValueError(f"block_tables holds {highest}; no cache has so many pages")
        return width

    def _key_rows(self, device: torch.device) -> Iterable[torch.Tensor]:
        table, size = self.block_tables.to(device, torch.int64), self.page_size
        info = self.k_seqinfo
        starts, ends = values = info._values()
        begins = starts if isinstance(info, _GappySeqInfo) else [0] * len(ends)
        if isinstance(info, _PagedSpanInfo):
            begins, ends = info._spans(values)
        positions = (torch.arange(*span, device=device) for span in zip(begins, ends, strict=False))
        return (
            pages[t // size] * size + t % size for pages, t in zip(table, positions, strict=True)
        )


@dataclass(eq=False)
class PagedBlockDiagonalPaddedKeysMask(PagedBias):
    """Each query sees its sequence's keys, which fill the pages in its row of `block_tables`."""

    _UNPAGED_TYPE = _cached.BlockDiagonalPaddedKeysMask
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _PaddedSeqLenInfo
    block_tables: torch.Tensor
    page_size: int

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: torch.Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> Self:
        capacity = _cached.table_capacity(block_tables, page_size)
        device = block_tables.device if device is None else device
        infos = _cached.padded_infos(q_seqlen, capacity, kv_seqlen, device)
        return cls(*infos, block_tables, page_size)

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens_q: torch.Tensor,
        kv_seqlen: torch.Tensor,
        block_tables: torch.Tensor,
        page_size: int,
        *,
        max_seqlen_q: int,
    ) -> Self:
        """As `from_seqlens`, on tensors such as `BlockDiagonalMask.from_cu_seqlens` takes."""
        q_info = _SeqLenInfo._of_queries(cu_seqlens_q, max_seqlen_q)
        capacity = _cached.table_capacity(block_tables, page_size)
        k_info = _PaddedSeqLenInfo._of_keys(kv_seqlen, cu_seqlens_q.shape[0] - 1, capacity)
        return cls(q_info, k_info, block_tables, page_size)


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """Paged keys; causal, with each sequence's last query aligned to its last key."""

    _UNPAGED_TYPE = _cached.BlockDiagonalCausalWithOffsetPaddedKeysMask
    _RULE = CAUSAL_FROM_BOTTOM_RIGHT


@dataclass(eq=False)
class PagedBlockDiagonalGappyKeysMask(PagedBias):
    """Paged keys that begin at an offset into each sequence's pages."""

    _UNPAGED_TYPE = _cached.BlockDiagonalGappyKeysMask
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _GappySeqInfo
    block_tables: torch.Tensor
    page_size: int

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: torch.Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> Self:
        """`kv_seqstarts` has one offset for each sequence, counted within its own pages."""
        _cached.table_capacity(block_tables, page_size)
        device = block_tables.device if device is None else device
        infos = _cached.gappy_infos(q_seqlen, kv_seqstarts, kv_seqlen, paged=True, device=device)
        return cls(*infos, block_tables, page_size)

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens_q: torch.Tensor,
        kv_seqstarts: torch.Tensor,
        kv_seqlen: torch.Tensor,
        block_tables: torch.Tensor,
        page_size: int,
        *,
        max_seqlen_q: int,
    ) -> Self:
        """As `from_seqlens`, on tensors such as `BlockDiagonalMask.from_cu_seqlens` takes."""
        q_info = _SeqLenInfo._of_queries(cu_seqlens_q, max_seqlen_q)
        k_info = _PagedSpanInfo._of_keys(kv_seqstarts, kv_seqlen, cu_seqlens_q.shape[0] - 1)
        return cls(q_info, k_info, block_tables, page_size)


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    """Paged keys from an offset; causal, with the last query aligned to the last key."""

    _UNPAGED_TYPE = _cached.BlockDiagonalCausalWithOffsetGappyKeysMask
    _RULE = CAUSAL_FROM_BOTTOM_RIGHT


PagedBlockDiagonalPaddedKeysMask._CAUSAL_TYPE = PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
PagedBlockDiagonalGappyKeysMask._CAUSAL_TYPE = PagedBlockDiagonalCausalWithOffsetGappyKeysMask
