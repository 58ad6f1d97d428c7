"""Plans and launches the kernels that summarize masks. Importing this module imports Triton."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fmha._core.mask import Tiles
from fmha._core.triton_launch import Launch, run
from fmha._tiles import kernels
from fmha._tiles.format import WORD, RangeSummary, cells_in, words_in

Tensor = torch.Tensor
Sizes = tuple[int, ...]
_VECTOR_BYTES = kernels.VECTOR_BYTES.value


class Tuning(NamedTuple):
    """A program's tile. Each side is a multiple of 128 entries, so that it writes the padding."""

    bands: int  # Of 32 queries.
    words: int  # Of 32 keys.
    warps: int


# On an H100, tiles of 256x256 take 0.45 ms a GiB; 128x128, which writes half sectors, takes 0.80.
BY_VECTOR = Tuning(bands=8, words=8, warps=4)
BY_BYTE = Tuning(bands=4, words=4, warps=16)
_ROW_WORDS = 16
_REACH_CELLS, _REACH_STEP = 4, 512


def classify(dense: Tensor) -> Tiles:
    tiles, launch = plan_classify(dense)
    run(launch)
    return tiles


def summarize(start: Tensor, end: Tensor, keys: int) -> RangeSummary:
    summary, launches = plan_summarize(start, end, keys)
    for launch in launches:
        run(launch)
    return summary


def plan_classify(dense: Tensor) -> tuple[Tiles, Launch]:
    """The tiles, not yet filled, and the launch that fills them."""
    is_aligned = dense.data_ptr() % _VECTOR_BYTES == 0
    shapes, is_transposed, launch = _plan_for(dense.shape, dense.stride(), is_aligned)
    cells = dense.new_empty(shapes[0], dtype=torch.uint8)
    by_query = dense.new_empty(shapes[1], dtype=torch.int32)
    by_key = by_query.new_empty(shapes[2])
    bits = (by_key, by_query) if is_transposed else (by_query, by_key)
    return Tiles(cells, by_query, by_key), launch._replace(tensors=(dense, cells, *bits))


@functools.lru_cache(maxsize=256)
def _plan_for(shape: Sizes, strides: Sizes, is_aligned: bool) -> tuple[list[Sizes], bool, Launch]:
    """The tiles' shapes, whether the mask is read transposed, and a launch without tensors."""
    *leading, queries, keys = shape
    shapes = [
        (*leading, cells_in(queries), cells_in(keys)),
        (*leading, queries, words_in(keys)),
        (*leading, keys, 1 if queries == 1 else words_in(queries)),
    ]
    (batch, groups, heads), (*outer, row_stride, key_stride) = _in_rank_five(shape, strides)
    planes = batch * groups * heads
    if queries == 1:
        programs = planes * _tiles_in(keys, _ROW_WORDS)
        arguments = (groups, heads, keys), (*outer, key_stride), (_ROW_WORDS, key_stride == 1)
        return shapes, False, Launch(kernels.classify_row, programs, (), *arguments, warps=4)

    is_transposed = row_stride == 1 and key_stride > 1
    cell_strides = (1, cells_in(keys)) if is_transposed else (cells_in(keys), 1)
    if is_transposed:
        queries, keys, row_stride, key_stride = keys, queries, key_stride, row_stride
    steps, adjacent = [*outer, row_stride], key_stride == 1
    vectors = adjacent and is_aligned and not any(n % _VECTOR_BYTES for n in (keys, *steps))
    if vectors:
        steps = [step // _VECTOR_BYTES for step in steps]
    bands, words, warps = BY_VECTOR if vectors else BY_BYTE
    launch = Launch(
        kernels.classify_matrix,
        programs=planes * _tiles_in(queries, bands) * _tiles_in(keys, words),
        tensors=(),
        sizes=(groups, heads, queries, keys, *cell_strides),
        strides=(*steps, key_stride),
        constants=(bands, words, adjacent, vectors),
        warps=warps,
    )
    return shapes, is_transposed, launch


def plan_summarize(start: Tensor, end: Tensor, keys: int) -> tuple[RangeSummary, list[Launch]]:
    (batch, groups, heads), strides = _in_rank_five(start.shape, start.stride())
    if strides != _in_rank_five(end.shape, end.stride())[1]:
        return plan_summarize(start.contiguous(), end.contiguous(), keys)
    *leading, queries, ranges = start.shape
    planes, query_cells, key_cells = batch * groups * heads, cells_in(queries), cells_in(keys)
    bounds = start.new_empty((*leading, query_cells, ranges, 4))
    reach = start.new_empty((*leading, key_cells, 2))
    return RangeSummary(bounds, reach), [
        Launch(
            kernels.bound_ranges,
            planes * query_cells * ranges,
            (start, end, bounds),
            (groups, heads, queries, keys, ranges),
            strides,
            constants=(),
            warps=1,
        ),
        Launch(
            kernels.find_reach,
            planes * -(-key_cells // _REACH_CELLS),
            (bounds, reach),
            (query_cells, key_cells, ranges),
            strides=(),
            constants=(_REACH_CELLS, _REACH_STEP),
            warps=4,
        ),
    ]


def _in_rank_five(shape: Sizes, strides: Sizes) -> tuple[Sizes, Sizes]:
    """The three leading sizes, and all five strides, with 0 for an axis of size 1."""
    absent = 5 - len(shape)
    steps = [step if size > 1 else 0 for size, step in zip(shape, strides, strict=True)]
    return (1,) * absent + tuple(shape[:-2]), (0,) * absent + tuple(steps)


def _tiles_in(size: int, words: int) -> int:
    return -(-size // (words * WORD))
