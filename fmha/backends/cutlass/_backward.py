"""Plans and launches the backward kernels."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from fmha._core.mask import MaskPart, MaskSpec
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients
from fmha.backends._native_training._alignment import readable
from fmha.backends._native_training._extras import Fields, extras_of, row_strides
from fmha.backends._native_training._params import (
    MAX_LENGTH,
    Signature,
    address,
    bound_limits,
    mask_addresses,
    problem_struct,
)
from fmha.backends.cutlass._tuning import SPACING_STEPS, drain_rounds
from fmha.backends.cutlass._variants import Variant, symbol
from fmha.native import _load
from fmha.native._streams import current_stream, work_counters

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel

# A split must be long enough to repay its float32 additions and the launches around them.
_MIN_SPLIT_STEPS = 16


class Division(NamedTuple):
    """How the work is divided, and the memory that takes."""

    query_splits: int
    accumulates: bool  # Several blocks add to one key's dK and dV, in float32.
    query_tiles: int
    scratch_bytes: int
    accumulator_bytes: int


def divide(call: Signature, deterministic: bool, multiprocessors: int) -> Division:
    variant = Variant.of(call)
    tile_queries, tile_keys = variant.backward_tuning[:2]
    sequence_tiles = math.ceil(call.max_queries / tile_queries)
    if call.layout is None:
        query_tiles = call.batch * sequence_tiles
    else:
        query_tiles = call.queries // tile_queries + call.sequences

    # Where key tiles are too few to fill the card, several blocks share the queries of each.
    blocks = call.sequences * call.groups * max(math.ceil(call.max_keys / tile_keys), 1)
    most_splits = min(sequence_tiles, sequence_tiles * call.heads // _MIN_SPLIT_STEPS)
    splits = 1 if deterministic else max(min(multiprocessors // blocks, most_splits), 1)
    accumulates = splits > 1 or call.layout is MaskPart.GAPPY

    # As in workspace.cuh: float32 dQ, two progress flags, and row terms unless they fit in dq.
    tile_bytes = 4 * (tile_queries * variant.key_dim + 2)
    term_bytes = 12 * tile_queries + 16
    if query_tiles * term_bytes > call.batch * call.queries * call.key_dim * 2:
        tile_bytes += term_bytes
    key_bytes = 4 * call.groups * (call.key_dim + call.value_dim)
    return Division(
        splits,
        accumulates,
        query_tiles,
        call.groups * call.heads * query_tiles * tile_bytes,
        call.batch * call.keys * key_bytes if accumulates else 0,
    )


def backward(problem: Problem, saved: BackwardInputs) -> ProblemGradients:
    dtype = problem.q.dtype
    grad_out = saved.grad_out if saved.grad_out.dtype == dtype else saved.grad_out.to(dtype)
    inputs = (problem.q, problem.k, problem.v, saved.out, grad_out)
    (q, k, v, out, grad_out), strides = zip(*map(readable, inputs), strict=True)
    lse = saved.lse.contiguous()
    grad_lse = None if saved.grad_lse is None else saved.grad_lse.contiguous()
    call = Signature.of(problem)
    device = q.get_device()
    extras = extras_of(problem, Variant.of(call).scores)
    fields, bias = extras.fields, problem.mask.bias
    grad_key_bias = row_terms = None
    if bias is not None:
        row_terms = lse.new_empty((*lse.shape, 4))
        if saved.needs_bias_grad and sums_key_bias_gradient(problem):
            grad_key_bias = lse.new_zeros(bias.shape)
            fields += (("grad_key_bias", row_strides(grad_key_bias)),)
        elif saved.needs_bias_grad:
            fields += bound_limits(call)
    kernel, params, division = _plan(
        call, device, strides, fields, out.dtype, problem.deterministic
    )

    dq = q.new_empty(q.shape)
    if division.accumulates:
        dk, dv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
    elif skips_keys(problem):
        dk, dv = k.new_zeros(k.shape), v.new_zeros(v.shape)
    else:
        dk, dv = k.new_empty(k.shape), v.new_empty(v.shape)
    workspace = q.new_empty(division.scratch_bytes, dtype=torch.uint8)
    stream = current_stream(device)
    counters = work_counters(device, stream)
    addresses = (
        *map(address, (q, k, v, out, lse)),
        *mask_addresses(problem),
        *extras.addresses,
        *map(address, (counters, grad_out, grad_lse, dq, dk, dv, workspace)),
        *map(address, (grad_key_bias, row_terms)),
    )
    kernel.launch(params, addresses, stream)
    del workspace
    if division.accumulates:
        dk, dv = dk.to(dtype), dv.to(dtype)
    if bias is None or row_terms is None or not saved.needs_bias_grad:
        return ProblemGradients(dq, dk, dv)
    if grad_key_bias is not None:
        return ProblemGradients(dq, dk, dv, grad_key_bias.to(bias.dtype))
    from fmha.backends.cutlass._bias_grad import bias_gradient

    aligned = problem._replace(q=q, k=k, v=v)
    return ProblemGradients(dq, dk, dv, bias_gradient(aligned, grad_out, row_terms, extras))


def trims_keys(mask: MaskSpec) -> bool:
    """Whether the kernels may take keys off the front of a sequence: see tma.cuh."""
    layout, band = mask.layout, mask.band
    if layout is None or band is None or layout.k_start is layout.q_start:
        return False
    return band.bottom_right and band.left is not None


def skips_keys(problem: Problem) -> bool:
    """Whether some keys may lie in no block's tile, so that their gradients must start as zeros."""
    return MaskPart.PADDED in problem.mask.parts or trims_keys(problem.mask)


def sums_key_bias_gradient(problem: Problem) -> bool:
    """Whether the main kernel also gives the bias its gradient, which it adds up in any order."""
    bias = problem.mask.bias
    return (
        bias is not None
        and bias.shape[3:] == (1, problem.k.shape[1])
        and not problem.deterministic
        and Variant.of(Signature.of(problem)).backward_tuning.is_narrow
    )


@functools.lru_cache(maxsize=1024)
def _plan(
    call: Signature,
    device: int,
    strides: tuple[tuple[int, ...], ...],
    extras: Fields,
    out_dtype: torch.dtype,
    deterministic: bool,
) -> tuple[Kernel, bytes, Division]:
    q, k, v, out, grad_out = strides
    params = problem_struct(call, device, extras, q=q, k=k, v=v, out=out, grad_out=grad_out)
    division = divide(call, deterministic, params.multiprocessors)
    params.out_is_float32 = out_dtype == torch.float32
    rounds = drain_rounds(call.band is not None, params.range_count > 0)
    params.drain_tiles = rounds * params.multiprocessors
    params.deterministic = deterministic
    params.query_splits = division.query_splits
    params.accumulate_dkv = division.accumulates
    params.query_tiles = division.query_tiles
    # Neighbouring key tiles find each other's queries in the L2 cache if they stay close in time.
    # In a narrow window they are offset by whole tiles, which the group's heads would multiply.
    reaches = (params.window_left, params.window_right)
    params.head_by_head = min(reaches) >= 0 and sum(reaches) < call.max_queries // 2
    if deterministic and not params.head_by_head:
        params.drain_tiles = _bundle_tiles(call, params.multiprocessors)
    return _load.load(Variant.of(call).backward_unit, symbol()), bytes(params), division


def _bundle_tiles(call: Signature, multiprocessors: int) -> int:
    """Enough key tiles that those of one head start `SPACING_STEPS` apart when heads take turns."""
    tile_queries, tile_keys = Variant.of(call).backward_tuning[:2]
    steps = call.heads * max(call.max_queries / tile_queries, 1) / (2 if call.band else 1)
    heads = SPACING_STEPS * multiprocessors / steps
    return min(math.ceil(heads * call.max_keys / tile_keys), MAX_LENGTH)
