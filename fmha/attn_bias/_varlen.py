"""What the biases over several sequences in a batch of one have in common."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import torch

from fmha.attn_bias._base import AttentionBias, band_matrix
from fmha.attn_bias._seqinfo import _SeqLenInfo


class VarlenBias(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def __post_init__(self) -> None:
        self._check_counts()
        self._band()

    def _check_counts(self) -> None:
        queries, keys = self.q_seqinfo.seqstart.shape[0], self.k_seqinfo.seqstart.shape[0]
        if queries != keys:
            raise ValueError(
                f"{type(self).__name__} has {queries - 1} query sequences and {keys - 1} key "
                "sequences; q_seqlen and kv_seqlen need one entry for each sequence"
            )

    def _checked_longest(self, info: _SeqLenInfo, name: str, rows: int) -> int:
        """A bound on the sequences of `info`, which must span the `rows` of tensor `name`."""
        total, longest = info._extent()
        if total != rows:
            raise ValueError(
                f"attn_bias ({type(self).__name__}) describes {total} {name} rows, but {name} has "
                f"{rows}; the mask must account for every row"
            )
        return longest

    def _query_layout(self, queries: int, device: torch.device) -> tuple[torch.Tensor, int]:
        """`Layout.q_start` and `Layout.max_q`."""
        self._check_counts()
        longest = self._checked_longest(self.q_seqinfo, "query", queries)
        return kernel_ready(self.q_seqinfo.seqstart, device), longest

    def _key_rows(self, keys: int, device: torch.device) -> tuple[Iterable[torch.Tensor], int]:
        """The key rows of each sequence, and how many the materialised bias has."""
        self._checked_longest(self.k_seqinfo, "key", keys)
        return (torch.arange(*span, device=device) for span in self.k_seqinfo.intervals()), keys

    def _visible(self, queries: int, keys: int, device: torch.device) -> torch.Tensor:
        self._check_counts()
        self._checked_longest(self.q_seqinfo, "query", queries)
        key_rows, width = self._key_rows(keys, device)
        band = self._band()
        visible = torch.zeros(queries, width, dtype=torch.bool, device=device)
        for (start, end), rows in zip(self.q_seqinfo.intervals(), key_rows, strict=True):
            visible[start:end].index_add_(
                1, rows, band_matrix(band, end - start, len(rows), device)
            )
        return visible

    def _warn_rule_changes(self, method: str, change: str) -> None:
        warnings.warn(f"{type(self).__name__}.{method}() {change}", UserWarning, stacklevel=3)


def kernel_ready(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` as contiguous int32 on `device`. A copy is made anew for each call, never kept."""
    if tensor.device != device:
        if tensor.is_meta or _is_capturing(device):
            raise ValueError(
                f"attn_bias is on {tensor.device} and query on {device}; build the mask with "
                f"device='{device}' (a CUDA graph or a meta mask allows no automatic copy)"
            )
        tensor = tensor.to(device, non_blocking=tensor.is_cpu)
    if tensor.dtype != torch.int32:
        tensor = tensor.to(torch.int32)
    return tensor.contiguous()


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda" or torch.compiler.is_compiling():
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
