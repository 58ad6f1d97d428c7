"""Merges partial results as they arrive, in memory that does not grow with their number."""

import torch

from fmha._merge import fused, pytorch
from fmha._merge.parts import Part, Spans, Tensor
from fmha._spec.formats import lse_dtype

# In sizes of the result. Folding n parts into the total moves n + 2 tensors, so each part that
# waits saves traffic. With two, a ring's forward needs about as much memory as its backward.
_MOST_WAITING = 2


class RunningMerge:
    """Takes outputs ``[B, rows, (G,) H, K]`` with their LSEs, and may overwrite them."""

    def __init__(self, like: Tensor, shape: tuple[int, ...]) -> None:
        self._like, self._shape = like, shape
        self._whole: Spans = ((0, shape[1]),)
        self._total: Part | None = None
        self._waiting: list[Part] = []

    def add(self, rows: slice, out: Tensor, lse: Tensor) -> None:
        part = Part.of(out, lse, ((rows.start, rows.stop),))
        if self._total is None and part.spans == self._whole:
            self._total = part
        else:
            self._waiting.append(part)

    def make_room(self, rows: slice) -> None:
        """Call before computing a part. The last fold is thus always left to `finish`."""
        held = sum(part.out.shape[1] for part in self._waiting)
        if held + rows.stop - rows.start <= _MOST_WAITING * self._shape[1]:
            return
        if self._total is None:
            self._total = Part.of(*self._allocate(self._waiting[0].out.dtype), self._whole)
            self._total.lse.fill_(-torch.inf)
        begin = min(part.spans[0][0] for part in self._waiting)
        end = max(part.spans[0][1] for part in self._waiting)
        out, lse, _ = self._total
        touched = Part(out[:, begin:end], lse[..., begin:end], ((0, end - begin),))
        parts = [
            part._replace(spans=tuple((low - begin, high - begin) for low, high in part.spans))
            for part in self._waiting
        ]
        _merge_into(touched, [touched, *parts])
        self._waiting.clear()

    def finish(self, dtype: torch.dtype, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A head's sink is one more part, with its score for an LSE and an output of zero."""
        parts = [*self._waiting] if self._total is None else [self._total, *self._waiting]
        out, lse = self._allocate(dtype)
        if sinks is not None:
            zeros = lse.new_zeros(out.shape[-1]).expand(out.shape)
            scores = sinks.to(lse.dtype).reshape(*lse.shape[1:-1], 1).expand(lse.shape)
            parts.append(Part.of(zeros, scores, self._whole))
        if not parts:
            return out.zero_(), lse.fill_(-torch.inf)
        _merge_into(Part.of(out, lse, self._whole), parts)
        return out, lse

    def _allocate(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        like, (batch, rows, *heads, _) = self._like, self._shape
        lse = like.new_empty((batch, *heads, rows), dtype=lse_dtype(like.dtype))
        return like.new_empty(self._shape, dtype=dtype), lse


def _merge_into(result: Part, parts: list[Part]) -> None:
    records = [result, *parts]
    fits = fused.can_run([x.out for x in records], [x.lse for x in records], result.out.shape)
    if fits and fused.attempt(result.out.device, lambda: fused.launcher().forward(result, parts)):
        return
    out, lse = pytorch.merge(parts, result.spans)
    result.out.copy_(out)
    result.lse.copy_(lse)
