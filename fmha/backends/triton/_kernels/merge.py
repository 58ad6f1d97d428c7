"""Merges the shares of a forward whose keys were split. A program takes one row of one head."""

import triton
import triton.language as tl

from fmha.backends.triton._kernels.masks import INFINITY
from fmha.native._triton import Rows


@triton.jit
def merge_shares(
    shares: tl.tensor,
    peaks: tl.tensor,
    rests: tl.tensor,
    out: Rows,
    lse: tl.tensor,
    splits: tl.tensor,
    queries: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    size: tl.tensor,
    most_splits: tl.constexpr,
    width: tl.constexpr,
) -> None:
    """`shares` is ``[B, splits, M, G, H, size]``, and the other two ``[B, splits, G, H, M]``.

    Peaks are subtracted before the rests are added, which a large peak would round away.
    """
    index = tl.program_id(0)
    head, row = index // queries % (groups * heads), index % queries
    batch, rows = index // queries // (groups * heads), queries * groups * heads
    split, columns = tl.arange(0, most_splits), tl.arange(0, width)
    first = (batch * splits + split) * rows
    peak = tl.load(peaks + first + index % rows, split < splits, -INFINITY)
    rest = tl.load(rests + first + index % rows, split < splits, 0.0)
    parts = tl.load(
        shares + (first + row * groups * heads + head)[:, None] * size + columns[None, :],
        (split < splits)[:, None] & (columns < size)[None, :],
        0.0,
    )
    highest = tl.max(peak)
    weights = tl.exp(peak - tl.where(highest == -INFINITY, 0.0, highest) + rest)
    total = tl.sum(weights)
    total = tl.where(total == 0.0, 1.0, total)
    merged = tl.sum(parts * weights[:, None], 0) / total
    offset = batch * out.batch_stride + row * out.row_stride
    offset += head // heads * out.group_stride + head % heads * out.head_stride
    tl.store(out.ptr + offset + columns, merged.to(out.ptr.dtype.element_ty), columns < size)
    tl.store(lse + index, highest + tl.log(total))
