"""Plans and launches the kernel that gives an additive bias its gradient, for both families."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from fmha._core.capability import dtype_name
from fmha._core.mask import MaskPart
from fmha._core.problem import Problem
from fmha._core.target import target_of
from fmha.backends._native_training._alignment import readable
from fmha.backends._native_training._extras import Extras, Fields, ScoreKind, must_copy_bias
from fmha.backends._native_training._params import (
    Signature,
    address,
    bound_limits,
    mask_addresses,
    problem_struct,
)
from fmha.backends.cutlass import _variants
from fmha.backends.cutlass._sm80 import tuning
from fmha.backends.cutlass._sm80.variants import ELEMENTS, Entry, Machine, unit_of
from fmha.native import _load
from fmha.native._compile import Unit
from fmha.native._streams import current_stream

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel

# Starting and finishing a block takes about as long as this many tiles of scores.
_BLOCK_OVERHEAD_STEPS = 2
# With this many rounds of blocks the last one is a small part, and splits gain nothing.
_ENOUGH_ROUNDS = 6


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
    dtype: torch.dtype, head_size: int, scores: ScoreKind, machine: Machine
) -> Tuning | HopperTuning:
    """Large tiles, since the kernel reads all four inputs from the L2 cache for each."""
    if dtype == torch.float32:
        return Tuning(64, 64, 32, 2, row_warps=2)
    if scores is not ScoreKind.STAGED_BIAS or machine.shared_limit == tuning.SMALL:
        return Tuning(128, 64, 32, 2)
    if machine.has_wgmma and head_size <= 64:
        return HopperTuning(192, 128, 32, 4) if head_size <= 32 else HopperTuning(192, 128, 64, 2)
    if head_size <= 32:
        return Tuning(128, 64, 32, 2, warps=4, resident_blocks=2)
    if machine.shared_limit == tuning.MEDIUM:
        return Tuning(128, 128, 32, 3)
    return Tuning(128, 128, 64, 2)


def entry_for(
    dtype: torch.dtype, head_size: int, dropout: bool, scores: ScoreKind, machine: Machine
) -> Entry:
    row = tuning_for(dtype, head_size, scores, machine)
    constants = {
        "dropout": dropout,
        "scores": scores,
        "one_chunk": head_size <= row.chunk,
        "shared_limit": machine.shared_limit if row.tile_keys > 64 else tuning.SMALL,
        **row._asdict(),
    }
    if isinstance(row, HopperTuning):
        element = _variants.ELEMENTS[dtype]
        return Entry("bias_grad/hopper.cuh", "bias_grad::hopper::run<{}>", element, constants)
    return Entry("bias_grad/kernel.cuh", "bias_grad::run<{}>", ELEMENTS[dtype], constants)


def unit_for(
    dtype: torch.dtype, head_size: int, dropout: bool, scores: ScoreKind, machine: Machine
) -> Unit:
    row = tuning_for(dtype, head_size, scores, machine)
    size = f"k{row.chunk}" if head_size <= row.chunk else "any"
    words = ["cutlass-bias-gradient", dtype_name(dtype), size, scores.name.lower()]
    words += ["dropout"] * dropout
    if isinstance(row, HopperTuning):
        words, machine = [*words, "wgmma"], machine._replace(arch="90a")
    return unit_of(
        "-".join(words), machine.arch, [entry_for(dtype, head_size, dropout, scores, machine)]
    )


def units_for(
    dtype: torch.dtype, head_size: int, dropout: bool, scores: ScoreKind, machine: Machine
) -> list[Unit]:
    """Those that a call of this kind may need, whatever the alignment of its bias."""
    kinds = [scores]
    if scores is ScoreKind.STAGED_BIAS:
        kinds = [ScoreKind.ANY_TERMS] + kinds * (dtype != torch.float32)
    return [unit_for(dtype, head_size, dropout, kind, machine) for kind in kinds]


def scores_for(call: Signature, bias: torch.Tensor) -> ScoreKind:
    """`bias` is the tensor that the kernel will read."""
    if call.scores is not ScoreKind.STAGED_BIAS:
        return call.scores
    stages = call.dtype != torch.float32 and not must_copy_bias(bias, ScoreKind.STAGED_BIAS)
    return ScoreKind.STAGED_BIAS if stages else ScoreKind.ANY_TERMS


class Division(NamedTuple):
    summed: tuple[bool, ...]  # For keys, queries, heads, groups and sequences, as in steps.cuh.
    splits: int
    accumulates: bool  # Sequences that share keys add to the same entries.


def divide(
    call: Signature, shape: tuple[int, ...], row: Tuning | HopperTuning, machine: Machine
) -> Division:
    summed = [size == 1 for size in reversed(shape)]
    if call.layout is not None:  # Sequences lie at rows and columns of their own.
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
    if call.layout is not None and not summed[0] and not summed[1]:
        splits = 1  # Each would take a whole gradient, which is far larger than its tiles.
    accumulates = call.layout is MaskPart.GAPPY and summed[1] and not summed[0]
    return Division(tuple(summed), splits, accumulates)


def workspace_bytes(problem: Problem, machine: Machine) -> int:
    """Beyond the gradient itself. With splits the gradient is small, so this has a fixed bound."""
    call, bias = Signature.of(problem), problem.mask.bias
    assert bias is not None
    row = tuning_for(call.dtype, max(call.key_dim, call.value_dim), call.scores, machine)
    _, splits, accumulates = divide(call, bias.shape, row, machine)
    return 4 * bias.numel() * (splits + 1 if splits > 1 else accumulates)


def bias_gradient(
    problem: Problem,
    grad_out: torch.Tensor,
    row_terms: torch.Tensor,
    extras: Extras,
    machine: Machine | None = None,
) -> torch.Tensor:
    """In the shape and dtype of ``problem.mask.bias``.

    `row_terms` and `extras` are those that the backward was launched with.
    """
    bias, read_bias = problem.mask.bias, extras.tensors[0]
    assert bias is not None and read_bias is not None
    (q, k, v, grad_out), strides = zip(*map(readable, (*problem[:3], grad_out)), strict=True)
    call = Signature.of(problem)
    device = q.get_device()
    kernel, params, (_, splits, accumulates), adds_shares = _plan(
        call,
        scores_for(call, read_bias),
        machine or Machine.of(target_of(q.device)),
        device,
        strides,
        extras.fields + bound_limits(call),
        bias.shape,
    )
    allocate = bias.new_empty if call.layout is None else bias.new_zeros
    shares = gradient = None
    if splits > 1:
        shares = allocate((splits, *bias.shape), dtype=torch.float32)
    if splits == 1 or adds_shares:
        gradient = allocate(bias.shape, dtype=torch.float32 if accumulates else bias.dtype)
    addresses = (
        *map(address, (q, k, v, None, None)),
        *mask_addresses(problem),
        *extras.addresses,
        *map(address, (None, grad_out, *(None,) * 4, shares, None, row_terms, gradient)),
    )
    kernel.launch(params, addresses, current_stream(device))
    if gradient is None:
        assert shares is not None
        gradient = shares.sum(0)
    return gradient.to(bias.dtype)


@functools.lru_cache(maxsize=1024)
def _plan(
    call: Signature,
    scores: ScoreKind,
    machine: Machine,
    device: int,
    strides: tuple[tuple[int, ...], ...],
    extras: Fields,
    shape: tuple[int, ...],
) -> tuple[Kernel, bytes, Division, bool]:
    """The last result says whether the launch also adds up the splits' shares."""
    q, k, v, grad_out = strides
    params = problem_struct(call, device, extras, q=q, k=k, v=v, grad_out=grad_out)
    head_size = max(call.key_dim, call.value_dim)
    row = tuning_for(call.dtype, head_size, scores, machine)
    division = divide(call, shape, row, machine)
    params.grad_bias_summed = sum(summed << axis for axis, summed in enumerate(division.summed))
    params.grad_bias_splits = division.splits
    params.accumulate_grad_bias = division.accumulates
    unit = unit_for(call.dtype, head_size, call.p > 0, scores, machine)
    kernel = _load.load(unit, _variants.symbol())
    return kernel, bytes(params), division, isinstance(row, HopperTuning)
