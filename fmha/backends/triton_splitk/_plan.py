"""Turns a problem into launches. Reads shapes and strides, never values."""

from typing import Any, NamedTuple

import torch

from fmha._ops.draft import Draft
from fmha._spec.addressing import Operand
from fmha._spec.extents import Extents
from fmha._spec.formats import SCALE_SHIFT_TENSORS, Format, format_of
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.backends import _split_k
from fmha.backends._split_k import Split
from fmha.backends.triton_splitk._arguments import (
    Config,
    Lengths,
    MergeConfig,
    Operands,
    Results,
    Sizes,
)
from fmha.native._triton import ByScore, Launch, Rows, Specialized

_KERNELS = "fmha.backends.triton_splitk._kernels.attention:"
SMALLEST_BLOCK = 16  # Of a matrix product.

# The most rows and keys of a tile, by the start of the architecture's name. AMD's consumer cards
# have few registers, and gfx10 has no matrix instructions.
_LARGEST_TILES = {"gfx10": (16, 16), "gfx11": (16, 32), "gfx12": (32, 32)}
_LARGEST_TILE = (64, 256)
_ACCUMULATORS = 8192  # Rows times head size that stay in registers.
_STAGE_BYTES = 32 * 1024
_MOST_RESIDENT = 4
# The warps whose registers fit an NVIDIA multiprocessor; more with the smallest tiles, by their
# accumulators. Workers that do not all run at once would leave a second round half empty.
_RESIDENT_WARPS, _MORE_RESIDENT_WARPS = 8, {256: 16, 512: 16, 1024: 12}
_MOST_AMD_STAGES = 2  # Its loads go through registers, where a third stage would spill.
_MOST_WARPS = 8
# Large enough to take every path that a GPU does.
_INTERPRETER = Target("cpu", "cpu", "cpu", shared_memory=96 * 1024, multiprocessors=2)


class Tuning(NamedTuple):
    """The class attributes of an op."""

    splits: int | None
    int4_groups: int
    block_rows: int
    block_keys: int
    warps: int
    stages: int


class Tiling(NamedTuple):
    config: Config
    split: Split
    warps: int
    stages: int


def _power_of_two(size: int) -> int:
    return max(1 << (size - 1).bit_length(), SMALLEST_BLOCK)


def _fit(tuning: Tuning, target: Target, key_bytes: int, fixed_bytes: int) -> tuple[int, int, int]:
    """The keys of a tile and the stages that shared memory allows, and the bytes that they use."""
    keys = min(tuning.block_keys, _power_of_two(_STAGE_BYTES // key_bytes // 2 + 1))
    stages = min(tuning.stages, _MOST_AMD_STAGES) if target.vendor == "amd" else tuning.stages
    while True:
        # The last stage of Triton's pipeline is in registers.
        used = max(stages - 1, 1) * keys * key_bytes + fixed_bytes
        if used <= target.shared_memory or (keys, stages) == (SMALLEST_BLOCK, 1):
            return keys, stages, used
        keys, stages = (keys // 2, stages) if keys > SMALLEST_BLOCK else (keys, stages - 1)


def tiling_of(problem: Problem, target: Target, tuning: Tuning) -> Tiling:
    extents, layout = Extents.of(problem), problem.mask.layout
    heads, head_size = problem.q.shape[3:]
    block_size = _power_of_two(head_size)
    if not target.is_gpu:
        target = _INTERPRETER
    # With forced splits the rest of the batch must not shape the kernel, or it could change bits.
    wanted_rows = heads if tuning.splits else heads * extents.max_queries
    most_rows, most_keys = _LARGEST_TILES.get(target.arch[:5], _LARGEST_TILE)
    most_rows = min(most_rows, _ACCUMULATORS // block_size)
    tuning = tuning._replace(block_keys=min(tuning.block_keys, most_keys))
    if format_of(problem) is Format.INT4:
        tuning = tuning._replace(stages=1)  # Staged words would meet in bank conflicts.
    block_rows = min(max(_power_of_two(wanted_rows), tuning.block_rows), most_rows)
    masks = (x.itemsize for x in (problem.mask.bias, problem.mask.dense) if x is not None)
    key_bytes = 4 * block_size + block_rows * sum(masks)
    block_keys, stages, used = _fit(tuning, target, key_bytes, 4 * block_rows * block_size)
    warps = _MOST_WARPS if block_rows * block_size == _ACCUMULATORS else tuning.warps
    most = _MOST_RESIDENT
    if target.vendor == "nvidia":
        size = block_rows * block_size // (2 if format_of(problem) is Format.INT4 else 1)
        most = min(most, _MORE_RESIDENT_WARPS.get(size, _RESIDENT_WARPS) // warps)
    resident = max(min(target.shared_memory // used, most), 1)
    split = Split.of(
        extents, tuning.splits, target.multiprocessors * resident, block_rows, block_keys
    )
    config = Config(
        head_size=head_size,
        block_size=block_size,
        block_rows=block_rows,
        block_keys=block_keys,
        page_size=0 if layout is None else layout.page_size,
        int4_groups=tuning.int4_groups * (format_of(problem) is Format.INT4),
        fp8_factor=128.0 if target.vendor == "amd" else 256.0,
        converts_fp8=(target.capability or (0, 0)) >= (8, 9),
    )
    return Tiling(config, split, warps, stages)


def _rows(x: Operand | None, *, as_bytes: bool = False) -> Rows | None:
    if x is None:
        return None
    steps = [step * (x.dtype.itemsize if as_bytes else 1) for step in x.steps]
    x = x._replace(dtype=torch.uint8) if as_bytes else x
    return Rows(x, *map(Specialized, (*steps[:3], steps[3] if len(steps) == 5 else 0)))


def _operands(draft: Draft) -> Operands:
    find, is_fp8 = draft.operands.get, format_of(draft.problem) is Format.FP8
    k, v = (_rows(find(name), as_bytes=is_fp8) for name in "kv")
    words = (_rows(find(name)) for name in SCALE_SHIFT_TENSORS)
    masks = (x and ByScore(x, *map(Specialized, x.steps)) for x in map(find, ("dense", "bias")))
    slopes: Any = find("alibi_slopes")
    slopes = slopes and Rows(slopes, *map(Specialized, (slopes.steps[0], 0, *slopes.steps[1:])))
    return Operands._make((_rows(find("q")), k, v, *words, *masks, slopes, None))


def launches(draft: Draft, tuning: Tuning) -> list[Launch]:
    """Adds the copies and buffers to the draft."""
    draft.make_readable("q", "k", "v", vector=1)
    problem, find, extents = draft.problem, draft.operands.get, Extents.of(draft.problem)
    config, split, warps, stages = tiling_of(problem, draft.target, tuning)
    draft.allocate_results(config.head_size)
    results = Results(
        find("out"),
        find("lse"),
        find("sinks"),
        draft.allocate("columns", [split.parked_rows * config.head_size], torch.float32),
        draft.allocate("weights", [split.parked_rows * 2], torch.float32),
        draft.allocate("pieces", [extents.sequences * 2], torch.int32),
    )
    known = _split_k.kernel_sizes(problem, split)
    lengths = Lengths._make(map(find, Lengths._fields))
    sizes = [int(known[x]) for x in Sizes._fields]
    programs = split.workers * _split_k.strips(extents, config.block_rows)
    arguments = _operands(draft), lengths, results, problem.scale, problem.softcap, *sizes
    attend = Launch(_KERNELS + "attend_to_pieces", programs, arguments, (config,), warps, stages)
    if split.splits == 1:
        return [attend]
    programs = extents.sequences * extents.groups * extents.max_queries * extents.heads
    constants = (MergeConfig(config.head_size, config.block_size),)
    arguments = lengths.q_start, results, *sizes
    return [attend, Launch(_KERNELS + "merge_pieces", programs, arguments, constants)]
