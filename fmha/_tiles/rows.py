"""Puts rows in an order in which more tiles are empty. Nothing here reads a tensor on the host.

Triton does the work on a GPU, and PyTorch elsewhere or while a call is traced.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from fmha._spec.addressing import VECTOR, Operand, contiguous_strides
from fmha._spec.memory import are_addressable
from fmha.native import _triton_support
from fmha.native._triton import AlignedStride, Launch, Rows, Stride, run

Tensor = torch.Tensor
_KERNELS = "fmha._tiles.row_kernels:"
_BLOCK_BYTES, _MOST_ROWS, _MOST_COLUMNS = 8192, 256, 128
_SCAN_BLOCK, _SCAN_WARPS = 4096, 16


class Compaction(NamedTuple):
    """The kept keys moved to the front, in their order. All are int32 ``[B|1, G|1, H|1, _]``."""

    order: Tensor  # The key that each row then holds; -1 after the kept ones.
    places: Tensor  # The row of each key; -1 for a hidden one.
    starts: Tensor  # For each query, the rows of the keys in its band.
    ends: Tensor


class _Move(NamedTuple):
    source: Rows
    target: Rows
    heads: int
    size: int


def compact(mask: Tensor, queries: int, low: int, high: int) -> Compaction:
    """For bool ``[B|1, G|1, H|1, N]``, under the band ``low <= key - query <= high``."""
    if are_addressable([mask]):
        launching = functools.partial(_launch_compact, mask, queries, low, high)
        if found := _triton_support.attempt("moves rows", mask.device, launching):
            return found
    keys = mask.shape[-1]
    before = pad(mask.cumsum(-1, dtype=torch.int32), (1, 0))
    key = torch.arange(keys, dtype=torch.int32, device=mask.device)
    place = torch.where(mask, before[..., :-1], keys - 1 - (key - before[..., :-1]))
    order = torch.empty_like(place).scatter(-1, place.long(), torch.where(mask, key, -1))
    query = torch.arange(queries, device=mask.device)
    edges = [before.index_select(-1, (query + x).clamp(0, keys)) for x in (low, high + 1)]
    return Compaction(order.contiguous(), torch.where(mask, place, -1).contiguous(), *edges)


def take(tensors: Sequence[Tensor], index: Tensor, heads: Sequence[int]) -> list[Tensor]:
    """Each ``[B, N, G, H|1, K]``, with the rows that ``[B|1, G|1, H|1, N']`` lists; zeros for -1.

    A result has so many `heads`: a single head is repeated for more, and several are added up for
    one. It is contiguous, but with ``K = 1`` its rows lie last, as those of a bias and an LSE do.
    """
    if are_addressable([*tensors, index]) and all(x.numel() for x in tensors):
        launching = functools.partial(_launch_take, tensors, index, heads)
        if found := _triton_support.attempt("moves rows", index.device, launching):
            return found
    return [_gathered(x, index, count) for x, count in zip(tensors, heads, strict=True)]


def _gathered(x: Tensor, index: Tensor, heads: int) -> Tensor:
    rows = index.movedim(-1, 1)[..., None]
    if index.shape[:3] == (1, 1, 1):
        moved = x.index_select(1, index.flatten().clamp(min=0))
    else:
        x = x.expand(-1, -1, -1, max(heads, x.shape[3]), -1)
        moved = x.gather(1, rows.clamp(min=0).long().expand(x.shape[0], -1, *x.shape[2:]))
    moved = torch.where(rows >= 0, moved, 0)
    if moved.shape[3] > heads:
        moved = moved.sum(3, keepdim=True, dtype=moved.dtype)
    moved = moved.expand(-1, -1, -1, heads, -1)
    return moved.movedim(1, 3).contiguous().movedim(3, 1) if x.shape[4] == 1 else moved.contiguous()


def _launch_compact(mask: Tensor, queries: int, low: int, high: int) -> Compaction:
    results, launch = plan_compact(Operand.of("mask", mask), queries, low, high)
    tensors = {x.name: mask.new_empty(x.shape, dtype=x.dtype) for x in results}
    run(launch, {"mask": mask, **tensors})
    return Compaction(**tensors)


@functools.lru_cache(maxsize=256)
def plan_compact(mask: Operand, queries: int, low: int, high: int) -> tuple[list[Operand], Launch]:
    batch, groups, heads, keys = mask.shape
    # No query's range changes, but the positions to visit get fewer.
    low, high = (min(max(x, -queries), keys) for x in (low, high))
    first = min(low, high + 1, 0)
    blocks = -(-(max(keys, queries + max(low, high + 1)) - first) // _SCAN_BLOCK)
    sizes = zip(Compaction._fields, (keys, keys, queries, queries), strict=True)
    results = [Operand(name, (batch, groups, heads, n), (), torch.int32) for name, n in sizes]
    kept = Rows(mask, *(Stride(mask.steps[axis]) for axis in (0, 3, 1, 2)))
    arguments = kept, *results, groups, heads, queries, keys, low, high, first, blocks
    programs = batch * groups * heads * blocks
    return results, Launch(
        _KERNELS + "compact_keys", programs, arguments, (_SCAN_BLOCK,), _SCAN_WARPS
    )


def _launch_take(sources: Sequence[Tensor], index: Tensor, heads: Sequence[int]) -> list[Tensor]:
    tensors = {
        f"source{i}": x if x.stride(4) == 1 or x.shape[4] == 1 else x.contiguous()
        for i, x in enumerate(sources)
    }
    tensors["index"] = index = index.contiguous()
    targets, launches = plan_take(
        *[Operand.of(*named) for named in tensors.items()], heads=(*heads,)
    )
    results = [index.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in targets]
    tensors.update(zip([x.name for x in targets], results, strict=True))
    for launch in launches:
        run(launch, tensors)
    return results


@functools.lru_cache(maxsize=256)
def plan_take(*operands: Operand, heads: tuple[int, ...]) -> tuple[list[Operand], list[Launch]]:
    """For the sources and then the index. Those with the same batch and groups share a launch."""
    *sources, index = operands
    rows, targets = index.shape[3], []
    moves: dict[tuple[int, int, bool], list[Any]] = {}
    for i, (x, count) in enumerate(zip(sources, heads, strict=True)):
        batch, _, groups, own, size = x.shape
        shape = batch, rows, groups, count, size
        rows_last = groups * count * rows, 1, count * rows, rows, 1
        target = Operand(
            f"target{i}", shape, rows_last if size == 1 else contiguous_strides(shape), x.dtype
        )
        width = size if size % VECTOR else AlignedStride(size)
        move = _Move(_rows(x), _rows(target), max(own, count), width)
        moves.setdefault((batch, groups, own > count), []).append(move)
        targets.append(target)

    launches = []
    by_head = Rows(index, *(Stride(index.steps[axis]) for axis in (0, 3, 1, 2)))
    for (batch, groups, sums), alike in moves.items():
        numbers = alike.pop() if len(alike) > 1 and alike[-1].size == 1 else None
        columns = min(1 << (max(x.size for x in alike) - 1).bit_length(), _MOST_COLUMNS)
        block = min(_BLOCK_BYTES // (columns * alike[0].source.ptr.dtype.itemsize), _MOST_ROWS)
        programs = batch * groups * -(-rows // block)
        for pair in itertools.zip_longest(alike[::2], alike[1::2]):
            arguments, numbers = (*pair, numbers, by_head, groups, rows), None
            launches.append(
                Launch(_KERNELS + "take_rows", programs, arguments, (block, columns, sums))
            )
    return targets, launches


def _rows(x: Operand) -> Rows:
    is_aligned = x.shape[4] > 1 and not any(step % VECTOR for step in x.steps[:4])
    return Rows(x, *map(AlignedStride if is_aligned else Stride, x.steps[:4]))
