"""The table through which the kernels find any number of parts where they lie.

It is int64: a `TableRow` for each part, then the lists of spans that records point to. A span takes
`SPAN_WORDS`: its first row in the result, its end there, and its first row in the part.
"""

import array
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmha._merge.parts import Part, Spans
from fmha._spec.addressing import VECTOR_BYTES

SPAN_WORDS = 3


class TableRow(NamedTuple):
    out: int  # An address. Its next four strides count vectors of the launch's width.
    batch_stride: int
    row_stride: int
    group_stride: int
    head_stride: int
    column_stride: int
    is_float32: int
    lse: int  # An address.
    lse_outer_stride: int  # Between batch entries or, if padded, sequences.
    lse_group_stride: int
    lse_head_stride: int
    lse_row_stride: int
    is_padded: int
    spans: int  # An index into the table.


def vector_width(parts: Sequence[Part]) -> int:
    """How many adjacent elements every part can move at once."""
    width = VECTOR_BYTES // min(part.out.element_size() for part in parts)
    for out, _, _ in parts:
        *outer, last = out.stride()
        misaligned = any(n > 1 and step % width for n, step in zip(out.shape, outer, strict=False))
        if misaligned or last != 1 or out.shape[4] % width or out.data_ptr() % VECTOR_BYTES:
            return 1
    return width


def build(parts: Sequence[Part], vector: int) -> torch.Tensor:
    words: list[int] = []
    span_words: list[int] = []
    places: dict[Spans, int] = {}
    for part in parts:
        out, lse, spans = part
        if spans not in places:
            places[spans] = len(parts) * len(TableRow._fields) + len(span_words)
            first = 0
            for begin, end in spans:
                span_words += (begin, end, first)
                first += end - begin
        batch, row, group, head, column = out.stride()
        words += (out.data_ptr(), batch // vector, row // vector, group // vector, head // vector)
        words += (column, out.dtype == torch.float32, lse.data_ptr(), *lse.stride())
        words += (part.is_padded, places[spans])
    return _upload(words + span_words, parts[0].out.device)


def _upload(words: list[int], device: torch.device) -> torch.Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        # A graph would read a copy's source again at each replay, but it keeps kernel arguments.
        table = torch.zeros(len(words), dtype=torch.int64, device=device)
        torch._foreach_add_(table.unbind(), [int(word) for word in words])
        return table
    on_host = torch.frombuffer(array.array("q", words), dtype=torch.int64)
    return on_host.to(device, non_blocking=True, copy=True)
