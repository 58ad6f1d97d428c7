"""Turns a problem into launches. Reads shapes and strides, never values."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch

from fmha._ops.draft import Draft, Step
from fmha._ops.steps import launch_triton
from fmha._spec.addressing import Operand, address, steps
from fmha._spec.extents import Extents
from fmha._spec.float8 import SCALE_TENSORS
from fmha._spec.formats import SCALE_SHIFT_TENSORS, Format, dtype_name, format_of, output_size
from fmha._spec.problem import Problem, Tensors
from fmha._spec.target import Target
from fmha.backends import _split_k, _triton_programs
from fmha.backends._split_k import Split
from fmha.backends.triton_splitk._arguments import (
    Config,
    Lengths,
    MergeConfig,
    Operands,
    Results,
    Sizes,
)
from fmha.native._triton import ByScore, Launch, Rows, Specialized, bind

_KERNELS = "fmha.backends.triton_splitk._kernels.attention:"
SMALLEST_BLOCK = 16  # Of a matrix product.
WIDEST_VALUE = 512

# The most rows and keys of a tile, by the start of the architecture's name. AMD's consumer cards
# have few registers, and gfx10 has no matrix instructions.
_LARGEST_TILES = {"gfx10": (16, 16), "gfx11": (16, 32), "gfx12": (32, 32)}
_LARGEST_TILE = (64, 256)
_ACCUMULATORS = 8192  # Rows times head size that stay in registers.
_LATENT_ROWS = 32  # Twice that, at the cost of a few spills outside the loop over keys.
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
    keys, stages = tuning.block_keys, tuning.stages
    stages = min(stages, _MOST_AMD_STAGES) if target.vendor == "amd" else stages
    while True:
        # The last stage of Triton's pipeline is in registers.
        used = max(stages - 1, 1) * keys * key_bytes + fixed_bytes
        if used <= target.shared_memory or (keys, stages) == (SMALLEST_BLOCK, 1):
            return keys, stages, used
        keys, stages = (keys // 2, stages) if keys > SMALLEST_BLOCK else (keys, stages - 1)


def _key_blocks(key_size: int, value_size: int) -> tuple[int, int]:
    """The widths of the key's first block and of its tail, which is 0 if it has none.

    A key that is wider than its value is cut where it is padded least, at best where that ends.
    """
    whole = _power_of_two(key_size)
    if key_size <= value_size:
        return whole, 0
    firsts = _power_of_two(value_size), whole, max(whole // 2, SMALLEST_BLOCK)
    return min(((n, _power_of_two(key_size - n) if n < key_size else 0) for n in firsts), key=sum)


def _may_share_tiles(problem: Problem) -> bool:
    """Whether a tile of keys holds the values too, in a call where both have one address."""
    k, v = problem.k, problem.v
    if v.shape[-1] >= k.shape[-1] or steps(k) != steps(v):
        return False
    return _key_blocks(k.shape[-1], v.shape[-1])[0] == _power_of_two(v.shape[-1])


def _float8_name(problem: Problem, target: Target) -> str:
    packed = "e4m3fnuz" if target.vendor == "amd" else "e4m3fn"
    names = {Format.FP8: packed, Format.FLOAT8: dtype_name(problem.k.dtype).removeprefix("float8_")}
    return names.get(format_of(problem), "")


def _tiling(problem: Problem, target: Target, tuning: Tuning, shares_tiles: bool) -> Tiling:
    extents, layout = Extents.of(problem), problem.mask.layout
    heads, key_size = problem.q.shape[3:]
    value_size = output_size(problem.q, problem.v)
    value_block, key_blocks = _power_of_two(value_size), _key_blocks(key_size, value_size)
    block_size = max(value_block, *key_blocks)
    if not target.is_gpu:
        target = _INTERPRETER
    # With forced splits the rest of the batch must not shape the kernel, or it could change bits.
    wanted_rows = heads if tuning.splits else heads * extents.max_queries
    most_rows, most_keys = _LARGEST_TILES.get(target.arch[:5], _LARGEST_TILE)
    # A latent head's program has a processor to itself, and takes all of its room.
    is_latent = shares_tiles and value_block == WIDEST_VALUE and target.vendor == "nvidia"
    most_rows = min(most_rows, _LATENT_ROWS if is_latent else _ACCUMULATORS // block_size)
    if format_of(problem) is Format.INT4:
        tuning = tuning._replace(stages=1)  # Staged words would meet in bank conflicts.
    block_rows = min(max(_power_of_two(wanted_rows), tuning.block_rows), most_rows)
    masks = (x.itemsize for x in (problem.mask.bias, problem.mask.dense) if x is not None)
    columns = sum(key_blocks) + value_block
    key_bytes = 2 * (columns - shares_tiles * value_block) + block_rows * sum(masks)
    if is_latent:
        fixed_bytes = block_rows * (2 * sum(key_blocks) + 4 * tuning.block_keys)
    else:
        fixed_bytes = 2 * block_rows * columns
        most_keys = min(most_keys, _power_of_two(_STAGE_BYTES // key_bytes // 2 + 1))
    tuning = tuning._replace(block_keys=min(tuning.block_keys, most_keys))
    block_keys, stages, used = _fit(tuning, target, key_bytes, fixed_bytes)
    if is_latent and layout is not None and layout.pages is not None:
        stages = 2 * stages - 1  # Triton gives half of them to the page table.
    warps = _MOST_WARPS if block_rows * block_size >= _ACCUMULATORS else tuning.warps
    most = _MOST_RESIDENT
    if target.vendor == "nvidia":
        size = block_rows * block_size // (2 if format_of(problem) is Format.INT4 else 1)
        most = min(most, _MORE_RESIDENT_WARPS.get(size, _RESIDENT_WARPS) // warps)
    resident = max(min(target.shared_memory // used, most), 1)
    split = Split.of(
        extents, tuning.splits, target.multiprocessors * resident, block_rows, block_keys
    )
    config = Config(
        key_size=key_size,
        key_block=key_blocks[0],
        tail_block=key_blocks[1],
        value_size=value_size,
        value_block=value_block,
        shares_tiles=shares_tiles,
        block_rows=block_rows,
        block_keys=block_keys,
        page_size=0 if layout is None else layout.page_size,
        int4_groups=tuning.int4_groups * (format_of(problem) is Format.INT4),
        float8=_float8_name(problem, target),
        converts_fp8=(target.capability or (0, 0)) >= (8, 9),
    )
    return Tiling(config, split, warps, stages)


def _cache_rows(x: Operand | None, problem: Problem, *, as_bytes: bool = False) -> Rows | None:
    if x is None:
        return None
    strides = [n * (x.dtype.itemsize if as_bytes else 1) for n in _split_k.cache_steps(x, problem)]
    return Rows(x._replace(dtype=torch.uint8) if as_bytes else x, *map(Specialized, (*strides, 0)))


def _operands(draft: Draft) -> Operands:
    find, problem, q = draft.operands.get, draft.problem, draft.operands["q"]
    has_octets = format_of(problem) in (Format.FP8, Format.FLOAT8)
    k, v = (_cache_rows(find(name), problem, as_bytes=has_octets) for name in "kv")
    words = (_cache_rows(find(name), problem) for name in (*SCALE_SHIFT_TENSORS, *SCALE_TENSORS))
    masks = (x and ByScore(x, *map(Specialized, x.steps)) for x in map(find, ("dense", "bias")))
    slopes: Any = find("alibi_slopes")
    slopes = slopes and Rows(slopes, *map(Specialized, (slopes.steps[0], 0, *slopes.steps[1:])))
    queries = Rows(q, *map(Specialized, q.steps[:4]))
    values = _triton_programs.values_of(draft, "forward")
    return Operands._make((queries, k, v, *words, *masks, slopes, values, None))


def tilings(problem: Problem, target: Target, tuning: Tuning) -> list[Tiling]:
    """That for any addresses; then, if there is one, that for a value at the key's address."""
    ways = (False, True) if _may_share_tiles(problem) else (False,)
    return [_tiling(problem, target, tuning, shares_tiles) for shares_tiles in ways]


def _launches(draft: Draft, tiling: Tiling) -> list[Launch]:
    problem, find, extents = draft.problem, draft.operands.get, Extents.of(draft.problem)
    config, split, warps, stages = tiling
    results = Results._make(map(find, Results._fields))
    known = _split_k.kernel_sizes(problem, split)
    lengths = Lengths._make(map(find, Lengths._fields))
    sizes = [int(known[x]) for x in Sizes._fields]
    programs = split.workers * _split_k.strips(extents, config.block_rows)
    function = _triton_programs.generate(problem, draft.target, "forward")
    config = dataclasses.replace(config, function=function)
    scaling = (1.0, None) if function else (problem.scale, problem.softcap)
    arguments = _operands(draft), lengths, results, *scaling, *sizes
    attend = Launch(_KERNELS + "attend_to_pieces", programs, arguments, (config,), warps, stages)
    if split.splits == 1:
        return [attend]
    programs = extents.sequences * extents.groups * extents.max_queries * extents.heads
    constants = (MergeConfig(config.value_size, config.value_block),)
    arguments = lengths.q_start, results, *sizes
    return [attend, Launch(_KERNELS + "merge_pieces", programs, arguments, constants)]


def alternatives(draft: Draft, tuning: Tuning) -> list[list[Launch]]:
    """The launches of each of the `tilings`. Adds the copies and buffers to the draft."""
    draft.make_readable("q", "k", "v", vector=1)
    ways = tilings(draft.problem, draft.target, tuning)
    columns, parked_rows = ways[0].config.value_size, max(way.split.parked_rows for way in ways)
    draft.allocate_results(columns)
    draft.allocate("columns", [parked_rows * columns], torch.float32)
    draft.allocate("weights", [parked_rows * 2], torch.float32)
    draft.allocate("pieces", [Extents.of(draft.problem).sequences * 2], torch.int32)
    return [_launches(draft, way) for way in ways]


def plan(draft: Draft, tuning: Tuning) -> None:
    ways, target, device = alternatives(draft, tuning), draft.target, draft.device.index
    if len(ways) == 1:
        launch_triton(draft, ways[0])
        return

    # A plan serves tensors at any address. Few programs use both ways, so each is compiled late.
    @functools.cache
    def bound(shares_tiles: bool) -> list[Step]:
        return [bind(launch, target, device) for launch in ways[shares_tiles]]

    def step(tensors: Tensors) -> None:
        for start in bound(tensors["k"].data_ptr() == tensors["v"].data_ptr()):
            start(tensors)

    bound(address(draft.problem.k) == address(draft.problem.v))
    draft.then(step)
