"""The one form in which both implementations of the merge see their tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

Tensor = torch.Tensor
Chunks = Tensor | Sequence[Tensor]
# For each sequence, the rows ``begin:end`` of the result that a part holds, end to end.
Spans = tuple[tuple[int, int], ...]


class Part(NamedTuple):
    """Views of the caller's tensors, with any strides."""

    out: Tensor  # [B, rows, G, H, K]
    lse: Tensor  # [B, G, H, rows] or, padded, [sequences, G, H, at least the longest span]
    spans: Spans

    @staticmethod
    def of(out: Tensor, lse: Tensor, spans: Spans) -> "Part":
        """From tensors with or without an axis of groups."""
        return Part(*(out.unsqueeze(2), lse.unsqueeze(1)) if out.ndim == 4 else (out, lse), spans)

    @property
    def is_padded(self) -> bool:
        # With a single sequence, padding only makes the last axis longer.
        return self.lse.shape[0] != self.out.shape[0]


class Merge(NamedTuple):
    """What a validated merge does, apart from its tensors."""

    layout: str
    out_shape: tuple[int, ...]  # In the caller's layout, as is the next.
    lse_shape: tuple[int, ...]
    whole: Spans  # Every row. Without packed sequences this is one span.
    spans: tuple[Spans, ...]  # Of each part.
    out_dtype: torch.dtype

    def parts(self, outs: Chunks, lses: Chunks) -> list[Part]:
        return [self._part(*each) for each in zip(outs, lses, self.spans, strict=True)]

    def whole_part(self, out: Tensor, lse: Tensor) -> Part:
        """The result, or its gradient."""
        return self._part(out, lse, self.whole)

    def restore(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `whole_part`, contiguous."""
        out = out.transpose(0, 1) if self.layout == "sbhd" else out
        return out.contiguous().view(self.out_shape), lse.contiguous().view(self.lse_shape)

    def _part(self, out: Tensor, lse: Tensor, spans: Spans) -> Part:
        if self.layout == "sbhd":
            out = out.transpose(0, 1)
        elif self.layout == "thd":
            out, lse = out[None], lse[None] if lse.ndim < out.ndim else lse
        return Part.of(out, lse, spans)
