"""Biases over packed queries whose keys lie in the pages that a table lists."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch

from fmha._core.mask import Band, Layout, MaskPart
from fmha.attn_bias import _cached
from fmha.attn_bias._base import CAUSAL_FROM_BOTTOM_RIGHT, AttentionBias, Device
from fmha.attn_bias._seqinfo import _GappySeqInfo, _PaddedSeqLenInfo, _SeqLenInfo
from fmha.attn_bias._varlen import VarlenBias, kernel_ready

_PaddedT = TypeVar("_PaddedT", bound="PagedBlockDiagonalPaddedKeysMask")
_GappyT = TypeVar("_GappyT", bound="PagedBlockDiagonalGappyKeysMask")


class PagedBias(VarlenBias):
    """`materialize` takes the width that the tables address, and returns that of the cache."""

    _UNPAGED_TYPE: ClassVar[type[AttentionBias]]
    k_seqinfo: _PaddedSeqLenInfo | _GappySeqInfo
    block_tables: torch.Tensor
    page_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        capacity, last = self._capacity(), max(self.k_seqinfo.seqlen_py or [0])
        if last > capacity:
            raise ValueError(
                f"a sequence's keys end at position {last}, but its pages hold {capacity}; give "
                "block_tables more pages"
            )

    def _capacity(self) -> int:
        capacity = _cached.table_capacity(self.block_tables, self.page_size)
        rows, count = self.block_tables.shape[0], self.q_seqinfo.seqstart.shape[0] - 1
        if rows != count:
            raise ValueError(f"block_tables has {rows} rows for {count} sequences; give one each")
        return capacity

    def _first_positions(self) -> torch.Tensor | None:
        """Where each sequence begins within its pages, unless all begin at 0."""
        return self.k_seqinfo.seqstart if isinstance(self.k_seqinfo, _GappySeqInfo) else None

    def _layout(self, queries: int, keys: int, device: torch.device) -> Layout:
        q_start, max_q = self._query_layout(queries, device)
        capacity, page_size = self._capacity(), self.page_size
        if keys % page_size:
            raise ValueError(f"key has {keys} rows, which is not whole pages of {page_size}")
        first = self._first_positions()
        layout = Layout(
            MaskPart.PAGED,
            q_start,
            None if first is None else kernel_ready(first, device),
            kernel_ready(self.k_seqinfo.seqlen, device),
            max_q,
            capacity,  # Decoding loops advance `seqlen` on the device, past `max_seqlen`.
            kernel_ready(self.block_tables, device),
            page_size,
        )
        # Reading a table on a GPU would stall every call.
        if self.block_tables.is_cpu and not torch.compiler.is_compiling():
            self._check_pages(keys // page_size)
        return layout

    def _check_pages(self, cache_pages: int) -> None:
        table, first = self.block_tables, self._first_positions()
        outside = (table < 0) | (table >= cache_pages)
        if not outside.any():
            return
        ends = self.k_seqinfo.seqlen.cpu()[:, None]
        begins = 0 if first is None else first.cpu()[:-1, None]
        page_starts = torch.arange(table.shape[1], device="cpu") * self.page_size
        used = (page_starts < ends) & (page_starts + self.page_size > begins) & (ends > begins)
        for row, column in (outside & used).nonzero().tolist():
            raise ValueError(
                f"block_tables[{row}, {column}] is {int(table[row, column])}, but key holds "
                f"{cache_pages} pages of {self.page_size} rows"
            )

    def _addressed_keys(self) -> int:
        return self.block_tables.shape[0] * self._capacity()

    def _key_rows(self, keys: int, device: torch.device) -> tuple[Iterable[torch.Tensor], int]:
        if keys != self._addressed_keys():
            raise ValueError(
                f"shape ends with {keys}; for a paged mask it must be sequences * pages per "
                f"sequence * page_size, {self._addressed_keys()}"
            )
        table, size = self.block_tables.to(device, torch.int64), self.page_size
        ends, gappy = self.k_seqinfo.seqlen_py, self._first_positions() is not None
        begins = self.k_seqinfo.seqstart_py if gappy else [0] * len(ends)
        positions = (torch.arange(*span, device=device) for span in zip(begins, ends, strict=False))
        rows = (
            pages[t // size] * size + t % size for pages, t in zip(table, positions, strict=True)
        )
        return rows, (int(table.max()) + 1) * size if table.numel() else 0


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
        cls: type[_PaddedT],
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: torch.Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> _PaddedT:
        capacity = _cached.table_capacity(block_tables, page_size)
        device = block_tables.device if device is None else device
        infos = _cached.padded_infos(q_seqlen, capacity, kv_seqlen, device)
        return cls(*infos, block_tables, page_size)


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(PagedBlockDiagonalPaddedKeysMask):
    """Paged keys; causal, with each sequence's last query aligned to its last key."""

    _UNPAGED_TYPE = _cached.BlockDiagonalCausalWithOffsetPaddedKeysMask

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM_RIGHT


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
        cls: type[_GappyT],
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: torch.Tensor,
        page_size: int,
        *,
        device: Device | None = None,
    ) -> _GappyT:
        """`kv_seqstarts` has one offset for each sequence, counted within its own pages."""
        _cached.table_capacity(block_tables, page_size)
        device = block_tables.device if device is None else device
        infos = _cached.gappy_infos(q_seqlen, kv_seqstarts, kv_seqlen, paged=True, device=device)
        return cls(*infos, block_tables, page_size)


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(PagedBlockDiagonalGappyKeysMask):
    """Paged keys from an offset; causal, with the last query aligned to the last key."""

    _UNPAGED_TYPE = _cached.BlockDiagonalCausalWithOffsetGappyKeysMask

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM_RIGHT
