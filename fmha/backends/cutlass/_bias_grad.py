"""Plans the kernel that gives an additive bias its gradient, for every family."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from fmha._ops.draft import Draft
from fmha._spec.extents import Extents
from fmha._spec.formats import dtype_name
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem
from fmha.backends._native_functions import Function, arguments_of, with_function
from fmha.backends._native_launch import Source, launch
from fmha.backends._native_training import (
    ScoreKind,
    bound_limits,
    must_copy_bias,
    params_of,
    score_kind,
)
from fmha.backends.cutlass._machine import ELEMENTS, MEDIUM, SMALL, WGMMA_ELEMENTS, Machine
from fmha.native._compile import Unit
from fmha.native._source import Entry, symbol, unit_of

# Starting and finishing a block takes about as long as this many tiles of scores.
_BLOCK_OVERHEAD_STEPS = 2
# With this many rounds of blocks the last one is a small part, and splits gain nothing.
_ENOUGH_ROUNDS = 6
# Measured on an H100, for a microsecond of one multiprocessor: the scores that the Hopper kernel
# gets through, and the bytes of dQ that it narrows while the others leave memory idle.
_SCORES_RATE, _NARROWING_RATE = 11_500, 45_000
_ASIDE_COUNTS = (2, 4, 6, 8, 12, 16, 22, 33)


class Tuning(NamedTuple):
    tile_queries: int
    tile_keys: int
    chunk: int  # Columns of the inputs in one stage.
    stages: int
    row_warps: int = 4
    warps: int = 8
    resident_blocks: int = 1


class HopperTuning(NamedTuple):
    tile_queries: int  # 64 for each warpgroup.
    tile_keys: int
    chunk: int  # It holds the whole head.
    stages: int
    part_keys: int = 64  # Of one product.
    resident_blocks: int = 1


def tuning_for(
    dtype: torch.dtype, head_size: int, scores: ScoreKind, machine: Machine, is_short: bool
) -> Tuning | HopperTuning:
    """Large tiles, since the kernel reads all four inputs from the L2 cache for each."""
    if is_short:
        return Tuning(64, 64, 32, 3, warps=4, resident_blocks=3)
    if dtype == torch.float32:
        return Tuning(64, 64, 32, 2, row_warps=2)
    if scores is not ScoreKind.STAGED_BIAS or machine.shared_limit == SMALL:
        return Tuning(128, 64, 32, 2)
    if machine.has_wgmma and head_size <= 64:
        return HopperTuning(192, 128, 32, 4) if head_size <= 32 else HopperTuning(192, 128, 64, 2)
    if head_size <= 32:
        return Tuning(128, 64, 32, 2, warps=4, resident_blocks=2)
    if machine.shared_limit == MEDIUM:
        return Tuning(128, 128, 32, 3)
    return Tuning(128, 128, 64, 2)


def entry_for(
    dtype: torch.dtype,
    head_size: int,
    dropout: bool,
    scores: ScoreKind,
    machine: Machine,
    is_short: bool = False,
) -> Entry:
    row = tuning_for(dtype, head_size, scores, machine, is_short)
    constants = {
        "dropout": dropout,
        "scores": scores,
        "one_chunk": head_size <= row.chunk,
        "shared_limit": machine.shared_limit if row.tile_keys > 64 else SMALL,
        **row._asdict(),
    }
    if isinstance(row, HopperTuning):
        element = WGMMA_ELEMENTS[dtype]
        return Entry("bias_grad/hopper.cuh", "bias_grad::hopper::run<{}>", element, constants)
    return Entry("bias_grad/kernel.cuh", "bias_grad::run<{}>", ELEMENTS[dtype], constants)


def unit_for(
    dtype: torch.dtype,
    head_size: int,
    dropout: bool,
    scores: ScoreKind,
    machine: Machine,
    is_short: bool = False,
    function: Function | None = None,
) -> Unit:
    row = tuning_for(dtype, head_size, scores, machine, is_short)
    size = f"k{row.chunk}" if head_size <= row.chunk else "any"
    words = ["cutlass-bias-gradient", dtype_name(dtype), size, scores.name.lower()]
    words += ["short"] * is_short + ["dropout"] * dropout
    if isinstance(row, HopperTuning):
        words, machine = [*words, "wgmma"], machine._replace(arch="90a")
    entry = entry_for(dtype, head_size, dropout, scores, machine, is_short)
    return with_function(unit_of("-".join(words), machine.arch, [entry]), function)


def units_for(
    dtype: torch.dtype,
    head_size: int,
    dropout: bool,
    scores: ScoreKind,
    machine: Machine,
    main: ScoreKind,
    is_short: bool,
    function: Function | None = None,
) -> list[Unit]:
    """Those that a call may need. If the `main` kernel stages the bias, it has been aligned."""
    kinds = [scores]
    if scores is ScoreKind.STAGED_BIAS and dtype == torch.float32:
        kinds = [ScoreKind.ANY_TERMS]
    elif scores is ScoreKind.STAGED_BIAS and main is not scores:
        kinds.append(ScoreKind.ANY_TERMS)
    return [
        unit_for(dtype, head_size, dropout, kind, machine, is_short, function) for kind in kinds
    ]


class Reduction(NamedTuple):
    summed: tuple[bool, ...]  # For keys, queries, heads, groups and sequences, as in steps.cuh.
    splits: int
    accumulates: bool  # Sequences that share keys add to the same entries.
    steps: int  # That the busiest block takes.


def divide(problem: Problem, row: Tuning | HopperTuning, machine: Machine) -> Reduction:
    call, layout, bias = Extents.of(problem), problem.mask.layout, problem.mask.bias
    assert bias is not None
    summed = [size == 1 for size in reversed(bias.shape)]
    if layout is not None:  # Sequences lie at rows and columns of their own.
        summed[-1] = summed[0] and summed[1]
    counts = (
        max(math.ceil(call.max_keys / row.tile_keys), 1),
        max(math.ceil(call.max_queries / row.tile_queries), 1),
        *(call.heads, call.groups, call.sequences),
    )
    steps = math.prod(count for count, is_summed in zip(counts, summed, strict=True) if is_summed)
    rounds = math.prod(counts) / steps / (machine.multiprocessors * row.resident_blocks)

    def time(splits: int) -> int:
        return math.ceil(rounds * splits) * (math.ceil(steps / splits) + _BLOCK_OVERHEAD_STEPS)

    splits = min(range(1, min(max(int(_ENOUGH_ROUNDS / rounds), 1), steps) + 1), key=time)
    if layout is not None and not summed[0] and not summed[1]:
        splits = 1  # Each would take a whole gradient, which is far larger than its tiles.
    accumulates = MaskPart.GAPPY in problem.mask.parts and summed[1] and not summed[0]
    return Reduction(tuple(summed), splits, accumulates, time(splits))


def multiprocessors_for_dq(problem: Problem, machine: Machine) -> int:
    """How many should narrow dQ while the rest run the Hopper kernel; 0 for one after the other.

    The first is bound by memory and the second by its exponentials, so together they take less.
    """
    call, size = Extents.of(problem), max(problem.q.shape[-1], problem.v.shape[-1])
    row = tuning_for(problem.q.dtype, size, score_kind(problem), machine, is_short=False)
    if not isinstance(row, HopperTuning):
        return 0
    visible = min(call.visible_keys / max(call.keys, 1), 1)
    step = row.tile_queries * row.tile_keys * visible / _SCORES_RATE
    moved = (4 + 2) * problem.q.numel()

    def time(aside: int) -> float:
        gradient = divide(problem, row, machine.without(aside)).steps * step
        if aside:
            return max(gradient, moved / (aside * _NARROWING_RATE))
        return gradient + machine.card.memory(moved).microseconds

    return min([0, *(x for x in _ASIDE_COUNTS if 2 * x <= machine.multiprocessors)], key=time)


def workspace_bytes(problem: Problem, machine: Machine, is_short: bool = False) -> int:
    """Beyond the gradient itself. With splits the gradient is small, so this has a fixed bound."""
    size, bias = max(problem.q.shape[-1], problem.v.shape[-1]), problem.mask.bias
    assert bias is not None
    row = tuning_for(
        problem.q.dtype, size, score_kind(problem, problem.score_mod is not None), machine, is_short
    )
    _, splits, accumulates, _ = divide(problem, row, machine)
    return 4 * bias.numel() * (splits + 1 if splits > 1 else accumulates)


def plan(draft: Draft, problem: Problem, machine: Machine, is_short: bool = False) -> None:
    """Follows the backward's steps, and leaves "dbias".

    `problem` has the bias that the gradient is shaped as, and the draft the one that is read.
    """
    allocate(draft, problem, machine, is_short)()


def allocate(
    draft: Draft, problem: Problem, machine: Machine, is_short: bool = False, aside: int = 0
) -> Callable[[], None]:
    """The first half of `plan`, which returns the second. `aside` multiprocessors narrow dQ."""
    machine = machine.without(aside)
    bias, read = problem.mask.bias, draft.examples["bias"]
    function = Function.of(problem, "backward")
    scores = score_kind(problem, function is not None)
    assert bias is not None
    dtype, size = problem.q.dtype, max(problem.q.shape[-1], problem.v.shape[-1])
    if scores is ScoreKind.STAGED_BIAS and (dtype == torch.float32 or must_copy_bias(read, scores)):
        scores = ScoreKind.ANY_TERMS
    row = tuning_for(dtype, size, scores, machine, is_short)
    summed, splits, accumulates, _ = divide(problem, row, machine)
    # On Hopper the launch also adds up the splits' shares.
    writes_gradient = splits == 1 or isinstance(row, HopperTuning)
    is_ragged = problem.mask.layout is not None  # Then no block writes between the sequences.
    pointers: dict[str, Source] = dict.fromkeys(("out", "lse", "grad_lse", "dq", "dk", "dv"))
    pointers["workspace"] = "dbias_shares" if splits > 1 else None
    if splits > 1:
        draft.allocate("dbias_shares", (splits, *bias.shape), torch.float32, zeroed=is_ragged)
    if writes_gradient:
        kind = torch.float32 if accumulates else bias.dtype
        pointers["grad_bias"] = draft.allocate("dbias", bias.shape, kind, zeroed=is_ragged).name
    params = params_of(
        draft,
        machine.multiprocessors,
        grad_bias_summed=sum(is_summed << axis for axis, is_summed in enumerate(summed)),
        grad_bias_splits=splits,
        accumulate_grad_bias=accumulates,
        dq_multiprocessors=aside,
        **bound_limits(Extents.of(problem)),
    )
    unit = unit_for(dtype, size, problem.p > 0, scores, machine, is_short, function)

    def add_launch() -> None:
        launch(draft, unit, symbol(), params, pointers, function=arguments_of(draft, function))
        if writes_gradient:
            draft.finish_as("dbias", bias.dtype)
        else:
            draft.finish("dbias", functools.partial(_sum_of_shares, bias.dtype), "dbias_shares")

    return add_launch


def _sum_of_shares(dtype: torch.dtype, shares: torch.Tensor) -> torch.Tensor:
    return shares.sum(0).to(dtype)
