"""Turns a problem into launches. Reads shapes and strides, never values."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fmha._core.decoding import Extents, longest_sequence
from fmha._core.problem import Problem
from fmha._core.quantization import CacheFormat, cache_format
from fmha._core.target import Target
from fmha.backends.triton_splitk._arguments import (
    Config,
    Lengths,
    MergeConfig,
    Operands,
    Results,
    Rows,
    Scores,
    Sizes,
)

SMALLEST_BLOCK = 16  # Of a matrix product.

# The most rows and keys of a tile, by the start of the architecture's name. AMD's consumer cards
# have few registers, and gfx10 has no matrix instructions.
_LARGEST_TILES = {"gfx10": (16, 16), "gfx11": (16, 32), "gfx12": (32, 32)}
_LARGEST_TILE = (64, 256)
_ACCUMULATORS = 8192  # Rows times head size that stay in registers.
_STAGE_BYTES = 32 * 1024
_MOST_RESIDENT = 4
_MOST_AMD_STAGES = 2  # Its loads go through registers, where a third stage would spill.
_TILES_NOT_WORTH_CUTTING = 3  # A second kernel costs as much as reading these in one program.
_MERGE_WARPS = 4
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


class Plan(NamedTuple):
    config: Config
    sizes: Sizes
    options: dict[str, int]  # For Triton's compiler.

    @property
    def rows(self) -> int:
        return self.sizes.max_queries * self.sizes.heads

    @property
    def slots(self) -> int:
        """Of the workspace; each holds one piece's result for every group and row."""
        splits, workers = self.sizes.splits, self.sizes.workers
        return 2 * workers if splits == 0 else workers * (splits > 1)

    @property
    def workspace_bytes(self) -> int:
        parked = self.slots * self.sizes.groups * self.rows
        return 4 * (parked * (self.config.head_size + 2) + 2 * self.sizes.sequences)


class Launch(NamedTuple):
    kernel: str
    programs: int
    arguments: tuple[Any, ...]
    options: dict[str, int]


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


def plan(problem: Problem, target: Target, tuning: Tuning) -> Plan:
    _, queries, groups, heads, head_size = problem.q.shape
    extents, layout = Extents.of(problem), problem.mask.layout
    block_size = _power_of_two(head_size)
    if not target.is_gpu:
        target = _INTERPRETER
    # With forced splits the rest of the batch must not shape the kernel, or it could change bits.
    wanted_rows = heads if tuning.splits else heads * extents.queries
    most_rows, most_keys = _LARGEST_TILES.get(target.arch[:5], _LARGEST_TILE)
    most_rows = min(most_rows, _ACCUMULATORS // block_size)
    tuning = tuning._replace(block_keys=min(tuning.block_keys, most_keys))
    if cache_format(problem) is CacheFormat.INT4:
        tuning = tuning._replace(stages=1)  # Staged words would meet in bank conflicts.
    block_rows = min(max(_power_of_two(wanted_rows), tuning.block_rows), most_rows)
    masks = (x.itemsize for x in (problem.mask.bias, problem.mask.dense) if x is not None)
    key_bytes = 4 * block_size + block_rows * sum(masks)
    block_keys, stages, used = _fit(tuning, target, key_bytes, 4 * block_rows * block_size)
    resident = max(min(target.shared_memory // used, _MOST_RESIDENT), 1)
    lanes = groups * -(-extents.queries * heads // block_rows)
    workers, splits = target.multiprocessors * resident // lanes, tuning.splits
    if splits is None:
        cuts = workers > 1 and extents.visible_keys > _TILES_NOT_WORTH_CUTTING * block_keys
        splits = 0 if cuts else 1

    config = Config(
        head_size=head_size,
        block_size=block_size,
        block_rows=block_rows,
        block_keys=block_keys,
        page_size=0 if layout is None else layout.page_size,
        int4_groups=tuning.int4_groups * (cache_format(problem) is CacheFormat.INT4),
        fp8_factor=128.0 if target.vendor == "amd" else 256.0,
        converts_fp8=(target.capability or (0, 0)) >= (8, 9),
    )
    sizes = Sizes(
        sequences=extents.sequences,
        queries=queries,
        keys=problem.k.shape[1],
        groups=groups,
        heads=heads,
        max_queries=extents.queries,
        max_keys=longest_sequence(problem),
        window_left=extents.window_left,
        window_right=extents.window_right,
        bottom_right=int(extents.bottom_right),
        table_width=0 if layout is None or layout.pages is None else layout.pages.shape[1],
        splits=splits,
        workers=extents.sequences * splits or workers,
    )
    warps = _MOST_WARPS if block_rows * block_size == _ACCUMULATORS else tuning.warps
    return Plan(config, sizes, {"num_warps": warps, "num_stages": stages})


def needs_copy(tensor: torch.Tensor) -> bool:
    return tensor.stride(-1) != 1


def _strides(tensor: torch.Tensor) -> list[int]:
    return [step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)]


def _rows(tensor: torch.Tensor, as_bytes: bool = False) -> Rows:
    if needs_copy(tensor):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    if as_bytes:
        tensor = tensor.view(torch.uint8)
    batch, row, group, *rest = _strides(tensor)
    return Rows(tensor, batch, row, group, rest[0] if len(rest) > 1 else 0)


def _scores(tensor: torch.Tensor | None) -> Scores | None:
    if tensor is None:
        return None
    return Scores(
        tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor, *_strides(tensor)
    )


def _operands(problem: Problem) -> Operands:
    is_fp8 = cache_format(problem) is CacheFormat.FP8
    k_words, v_words = (
        None if x is None else _rows(x.unsqueeze(3))
        for x in (problem.k_scale_shift, problem.v_scale_shift)
    )
    k, v = _rows(problem.k, is_fp8), _rows(problem.v, is_fp8)
    masks = _scores(problem.mask.dense), _scores(problem.mask.bias)
    slopes = problem.alibi_slopes
    slope_rows = None if slopes is None else Rows(slopes, *_strides(slopes[:, None]))
    return Operands(_rows(problem.q), k, v, k_words, v_words, *masks, slope_rows)


def launches(problem: Problem, plan: Plan) -> tuple[list[Launch], Results]:
    config, sizes, options = plan
    q, layout = problem.q, problem.mask.layout
    batch, queries, groups, heads, head_size = q.shape
    parked = plan.slots * groups * plan.rows
    results = Results(
        out=q.new_empty(q.shape, dtype=problem.out_dtype),
        lse=q.new_empty((batch, groups, heads, queries), dtype=torch.float32),
        sinks=problem.sinks,
        columns=q.new_empty(parked * head_size, dtype=torch.float32),
        weights=q.new_empty(parked * 2, dtype=torch.float32),
        pieces=q.new_empty(sizes.sequences * 2, dtype=torch.int32),
    )
    lengths = Lengths(None, None, None, None)
    if layout is not None:
        lengths = Lengths(layout.q_start, layout.k_start, layout.k_len, layout.pages)
    programs = sizes.workers * groups * -(-plan.rows // config.block_rows)
    first = (_operands(problem), lengths, results, problem.scale, problem.softcap, *sizes, config)
    steps = [Launch("attend_to_pieces", programs, first, options)]
    if sizes.splits != 1:
        programs = sizes.sequences * groups * plan.rows
        second = (lengths.q_start, results, *sizes, MergeConfig(head_size, config.block_size))
        steps.append(Launch("merge_pieces", programs, second, {"num_warps": _MERGE_WARPS}))
    return steps, results
