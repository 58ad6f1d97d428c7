"""Plans and launches the kernels that summarize masks."""

import functools
from typing import NamedTuple

import torch

from fmha._spec.addressing import VECTOR_BYTES, Operand
from fmha._spec.mask import Tiles
from fmha._spec.problem import Tensors
from fmha._tiles.format import WORD, RangeSummary, cells_in, words_in
from fmha.native._triton import Launch, Stride, run

Tensor = torch.Tensor
Sizes = tuple[int, ...]
_KERNELS = "fmha._tiles.kernels:"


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
    results, launch = plan_classify(Operand.of("dense", dense))
    tensors = _allocate(dense, results)
    run(launch, {"dense": dense, **tensors})
    return Tiles(**tensors)


def summarize(start: Tensor, end: Tensor, keys: int, with_reach: bool) -> RangeSummary:
    if Operand.of("", start).steps != Operand.of("", end).steps:
        start, end = start.contiguous(), end.contiguous()
    results, launches = plan_summarize(Operand.of("start", start), Operand.of("end", end), keys)
    count = 2 if with_reach else 1
    tensors = _allocate(start, results[:count])
    for launch in launches[:count]:
        run(launch, {"start": start, "end": end, **tensors})
    return RangeSummary(**tensors)


def _allocate(like: Tensor, results: tuple[Operand, ...]) -> Tensors:
    return {x.name: like.new_empty(x.shape, dtype=x.dtype) for x in results}


@functools.lru_cache(maxsize=256)
def plan_classify(dense: Operand) -> tuple[tuple[Operand, ...], Launch]:
    """The tiles, and the launch that fills them."""
    *leading, queries, keys = dense.shape
    key_words = 1 if queries == 1 else words_in(queries)
    tiles = cells, by_query, by_key = (
        Operand("cells", (*leading, cells_in(queries), cells_in(keys)), (), torch.uint8),
        Operand("by_query", (*leading, queries, words_in(keys)), (), torch.int32),
        Operand("by_key", (*leading, keys, key_words), (), torch.int32),
    )
    (batch, groups, heads), (*outer, row_stride, key_stride) = _in_rank_five(dense)
    planes = batch * groups * heads
    if queries == 1:
        arguments = dense, *tiles, groups, heads, keys, *map(Stride, (*outer, key_stride))
        programs, constants = planes * _tiles_in(keys, _ROW_WORDS), (_ROW_WORDS, key_stride == 1)
        return tiles, Launch(_KERNELS + "classify_row", programs, arguments, constants)

    cell_strides = cells_in(keys), 1
    if row_stride == 1 and key_stride > 1:  # It is read transposed.
        cell_strides, by_query, by_key = cell_strides[::-1], by_key, by_query
        queries, keys, row_stride, key_stride = keys, queries, key_stride, row_stride
    steps, adjacent = [*outer, row_stride], key_stride == 1
    vectors = adjacent and dense.is_aligned and not any(n % VECTOR_BYTES for n in (keys, *steps))
    if vectors:
        steps = [step // VECTOR_BYTES for step in steps]
    bands, words, warps = BY_VECTOR if vectors else BY_BYTE
    sizes = groups, heads, queries, keys, *cell_strides
    return tiles, Launch(
        _KERNELS + "classify_matrix",
        planes * _tiles_in(queries, bands) * _tiles_in(keys, words),
        (dense, cells, by_query, by_key, *sizes, *map(Stride, (*steps, key_stride))),
        (bands, words, adjacent, vectors),
        warps,
    )


@functools.lru_cache(maxsize=256)
def plan_summarize(
    start: Operand, end: Operand, keys: int
) -> tuple[tuple[Operand, ...], list[Launch]]:
    """The bounds and the reach, and the launch that fills each."""
    (batch, groups, heads), strides = _in_rank_five(start)
    *leading, queries, ranges = start.shape
    planes, query_cells, key_cells = batch * groups * heads, cells_in(queries), cells_in(keys)
    bounds = Operand("bounds", (*leading, query_cells, ranges, 4), (), start.dtype)
    reach = Operand("reach", (*leading, key_cells, 2), (), start.dtype)
    first = start, end, bounds, groups, heads, queries, keys, ranges, *map(Stride, strides)
    second = bounds, reach, query_cells, key_cells, ranges
    programs = planes * -(-key_cells // _REACH_CELLS)
    return (bounds, reach), [
        Launch(_KERNELS + "bound_ranges", planes * query_cells * ranges, first, warps=1),
        Launch(_KERNELS + "find_reach", programs, second, (_REACH_CELLS, _REACH_STEP)),
    ]


def _in_rank_five(x: Operand) -> tuple[Sizes, Sizes]:
    """The three leading sizes, and all five steps."""
    absent = 5 - len(x.shape)
    return (1,) * absent + tuple(x.shape[:-2]), (0,) * absent + x.steps


def _tiles_in(size: int, words: int) -> int:
    return -(-size // (words * WORD))
