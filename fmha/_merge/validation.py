"""Checks the arguments of a merge, and works out its plan."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fmha._merge.parts import Chunks, Merge, Spans, Tensor
from fmha._spec.validation import check_output_dtype
from fmha.attn_bias._positions import as_lengths

Rows = slice | Sequence[slice] | None
_LEADING_AXES = {"bshd": "BM", "sbhd": "MB", "thd": "M"}
_MEANINGS = {"B": "batch", "M": "rows", "G": "head groups", "H": "heads", "K": "head size"}


def as_chunks(name: str, chunks: Chunks) -> Chunks:
    """A stacked tensor stays whole, so that its gradient can be written in one piece."""
    if isinstance(chunks, Tensor):
        if chunks.ndim == 0:
            raise ValueError(f"{name} is a scalar; its first axis must count the chunks.")
        return chunks
    chunks = list(chunks)
    for index, chunk in enumerate(chunks):
        if not isinstance(chunk, Tensor):
            raise TypeError(f"{name}[{index}] must be a torch.Tensor, not {type(chunk).__name__}.")
    return chunks


def checked_merge(
    attn_split: Chunks,
    lse_split: Chunks,
    output_dtype: torch.dtype | None,
    layout: str,
    rows: Sequence[Rows] | None,
    seqlens: Sequence[int] | None,
) -> Merge:
    check_output_dtype(output_dtype)
    outs, lses = list(attn_split), list(lse_split)
    if len(outs) != len(lses) or not outs:
        raise ValueError(
            f"attn_split has {len(outs)} chunks and lse_split {len(lses)}; they need the same "
            "number, and at least one."
        )
    _check_storage(outs, lses)
    axes = _axes(layout, outs[0])
    lse_axes = [axis for axis in "BGHM" if axis in axes]
    sizes = dict(zip(axes, outs[0].shape, strict=True))
    covers = _one_for_each_chunk(rows, len(outs))
    if seqlens is None:
        whole: Spans = ((0, _count_rows(covers, outs, axes.index("M"))),)
    else:
        whole = _sequences(seqlens, sizes.get("B", 1))

    all_spans = []
    for index, (out, lse, cover) in enumerate(zip(outs, lses, covers, strict=True)):
        spans = _spans(f"rows[{index}]", cover, whole)
        lengths = [end - begin for begin, end in spans]
        own = {**sizes, "M": sum(lengths)}
        _check_shape(f"attn_split[{index}]", out, axes, own)
        if seqlens is None or not _is_padded(lse, own, lengths):
            _check_shape(f"lse_split[{index}]", lse, lse_axes, own, seqlens and lengths)
        all_spans.append(spans)
    sizes["M"] = whole[-1][1]
    out_shape, lse_shape = (tuple(sizes[axis] for axis in each) for each in (axes, lse_axes))
    dtype = output_dtype or outs[0].dtype
    return Merge(layout, out_shape, lse_shape, whole, tuple(all_spans), dtype)


def _check_storage(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    device = outs[0].device
    for name, chunks in (("attn_split", outs), ("lse_split", lses)):
        for index, chunk in enumerate(chunks):
            if chunk.is_nested or chunk.layout != torch.strided:
                raise ValueError(f"{name}[{index}] is a nested or sparse tensor; pass a dense one.")
            if chunk.device != device or not chunk.is_floating_point():
                raise ValueError(
                    f"{name}[{index}] is {chunk.dtype} on {chunk.device}; it must be floating "
                    f"point and on the device of attn_split[0], {device}."
                )


def _axes(layout: str, first: Tensor) -> list[str]:
    if not isinstance(layout, str) or layout not in _LEADING_AXES:
        raise ValueError(f"layout is {layout!r}; it must be 'bshd', 'sbhd' or 'thd'.")
    choices = [list(_LEADING_AXES[layout] + rest) for rest in ("HK", "GHK")]
    for axes in choices:
        if len(axes) == first.ndim:
            return axes
    raise ValueError(
        f"attn_split[0] has shape {list(first.shape)}; with layout={layout!r} it must be "
        f"{' or '.join(map(_bracketed, choices))}. Give an output without heads that axis with "
        ".unsqueeze(-2); for packed [M, H, K] chunks pass layout='thd'."
    )


def _bracketed(axes: Sequence[str]) -> str:
    return f"[{', '.join(axes)}]"


def _one_for_each_chunk(rows: Sequence[Rows] | None, count: int) -> Sequence[Rows]:
    if rows is None:
        return [None] * count
    if not isinstance(rows, (list, tuple)) or len(rows) != count:
        raise ValueError(
            f"rows is {rows!r:.80}; it must be a list with an entry for each of the {count} "
            "chunks: a slice, or None for all rows."
        )
    return [_with_plain_bounds(cover) for cover in rows]


def _with_plain_bounds(cover: Any) -> Any:
    """NumPy's integers, and the like, become Python's. What is wrong stays, to be reported."""
    if isinstance(cover, (list, tuple)):
        return [_with_plain_bounds(each) for each in cover]
    if not isinstance(cover, slice):
        return cover
    bounds = cover.start, cover.stop, cover.step
    try:
        return slice(*(x if x is None or isinstance(x, int) else operator.index(x) for x in bounds))
    except TypeError:
        return cover


def _count_rows(covers: Sequence[Rows], outs: Sequence[Tensor], axis: int) -> int:
    for cover, out in zip(covers, outs, strict=True):
        if cover is None and out.ndim > axis:
            return out.shape[axis]
    stops = [cover.stop for cover in covers if isinstance(cover, slice)]
    if not stops or not all(isinstance(stop, int) and stop >= 0 for stop in stops):
        raise ValueError(
            f"rows is {covers!r:.80}, which leaves the number of merged rows open. Give every "
            "slice a stop that is not negative, or pass seqlens."
        )
    return max(stops)


def _sequences(seqlens: Sequence[int], batch: int) -> Spans:
    starts = [0, *itertools.accumulate(as_lengths("seqlens", seqlens))]
    if batch != 1 or len(starts) == 1:
        raise ValueError(
            f"seqlens has {len(starts) - 1} entries and attn_split[0] a batch of {batch}; it must "
            "describe one or more sequences that lie end to end in a batch of 1."
        )
    return tuple(itertools.pairwise(starts))


def _spans(name: str, cover: Rows, whole: Spans) -> Spans:
    if cover is None:
        return whole
    if isinstance(cover, slice):
        low, high = _resolve(name, cover, 0, whole[-1][1])
        return tuple((min(max(low, a), b), min(max(high, a), b)) for a, b in whole)
    if not isinstance(cover, (list, tuple)) or len(cover) != len(whole):
        raise ValueError(
            f"{name} is {cover!r:.80}; it must be None, a slice, or a list with a slice for each "
            f"of the {len(whole)} sequences (see seqlens)."
        )
    return tuple(_resolve(f"{name}[{s}]", cover[s], *span) for s, span in enumerate(whole))


def _resolve(name: str, cover: slice, begin: int, end: int) -> tuple[int, int]:
    """Unlike indexing, this does not clip: a bound out of range is a mistake."""
    length = end - begin
    if isinstance(cover, slice) and cover.step in (None, 1):
        bounds = (cover.start or 0, length if cover.stop is None else cover.stop)
        if all(isinstance(bound, int) for bound in bounds):
            low, high = (bound + length if bound < 0 else bound for bound in bounds)
            if 0 <= low <= high <= length:
                return begin + low, begin + high
    raise ValueError(f"{name} is {cover!r}; it must be a slice, with step 1, of {length} rows.")


def _is_padded(lse: Tensor, sizes: dict[str, int], lengths: Sequence[int]) -> bool:
    leading = (len(lengths), *(sizes[axis] for axis in "GH" if axis in sizes))
    return tuple(lse.shape[:-1]) == leading and lse.shape[-1] >= max(lengths)


def _check_shape(
    name: str,
    chunk: Tensor,
    axes: Sequence[str],
    sizes: dict[str, int],
    padded_lengths: Sequence[int] | None = None,
) -> None:
    wanted = [sizes[axis] for axis in axes]
    if list(chunk.shape) == wanted:
        return
    fault, fix = f"rank {chunk.ndim}", ""
    if chunk.ndim == len(axes):
        axis = next(axis for axis, size in enumerate(wanted) if chunk.shape[axis] != size)
        fault = f"{chunk.shape[axis]} on axis {axis} ({_MEANINGS[axes[axis]]})"
        if axes[axis] == "M" and axes[-1] == "M":
            fix = " Slice off any padding, or describe it with seqlens."
        elif axes[axis] == "M":
            fix = " If it covers other rows than these, say which in `rows`."
    if padded_lengths:
        fix = (
            f" Padded, it needs the {len(padded_lengths)} sequences first and at least "
            f"{max(padded_lengths)} rows last."
        )
    raise ValueError(
        f"{name} has {fault}: it is {list(chunk.shape)}, and must be {wanted}, "
        f"{_bracketed(axes)}, to go with attn_split[0].{fix}"
    )
