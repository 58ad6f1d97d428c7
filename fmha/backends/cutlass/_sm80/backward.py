"""Plans and launches the backward kernels."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, NamedTuple

import torch

from fmha._core.mask import MaskPart
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients
from fmha.backends._native_training._alignment import readable
from fmha.backends._native_training._extras import Fields, extras_of
from fmha.backends._native_training._params import (
    Signature,
    address,
    bound_limits,
    mask_addresses,
    problem_struct,
)
from fmha.backends.cutlass._bias_grad import bias_gradient
from fmha.backends.cutlass._sm80.tuning import WideTuning
from fmha.backends.cutlass._sm80.variants import Machine, Variant
from fmha.backends.cutlass._variants import symbol
from fmha.native import _load
from fmha.native._streams import current_stream

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel

# A split must be long enough to repay its float32 additions and the launches around them.
_MIN_SPLIT_ROWS = 512
_STRIP_ROWS = 16
_ROW_TERMS_BYTES = 16


class Division(NamedTuple):
    """How the work is divided, and the memory that takes. c_api/plan.cuh has the same rules."""

    query_splits: int
    key_splits: int
    accumulates: bool  # Several blocks add to one key's dK and dV, in float32.
    query_sum_bytes: int
    workspace_bytes: int  # All of it: those sums, the row terms and the float32 gradients.


def divide(call: Signature, variant: Variant, deterministic: bool) -> Division:
    tuning = variant.backward_tuning
    heads, rows = call.groups * call.heads, call.batch * call.queries

    def splits(blocks: int, walked: int) -> int:
        """Where tiles are too few to fill the card, several blocks share the walk of each."""
        idle = variant.machine.multiprocessors // (call.sequences * max(blocks, 1))
        return 1 if deterministic else max(min(idle, walked // _MIN_SPLIT_ROWS), 1)

    if isinstance(tuning, WideTuning):
        slices = math.ceil(call.key_dim / tuning.slice)
        key_tiles = slices * math.ceil(call.max_keys / tuning.owned)
        key_splits = splits(
            heads * slices * math.ceil(call.max_queries / tuning.owned), call.max_keys
        )
        strips = 0
    else:
        key_tiles, key_splits = math.ceil(call.max_keys / tuning.tile_keys), 1
        strips = call.batch * math.ceil(call.queries / _STRIP_ROWS)
        if call.layout is not None:
            strips = call.queries // _STRIP_ROWS + call.sequences
    query_splits = splits(call.groups * key_tiles, call.max_queries * min(call.heads, 4))
    accumulates = query_splits > 1 or call.layout is MaskPart.GAPPY

    query_sum_bytes = 0 if deterministic else 4 * heads * strips * _STRIP_ROWS * variant.key_dim
    total = query_sum_bytes + heads * rows * _ROW_TERMS_BYTES
    if call.dtype != torch.float32:  # Else they are the results themselves.
        total += 4 * heads * rows * call.key_dim * (key_splits > 1)
        key_values = call.batch * call.keys * call.groups * (call.key_dim + call.value_dim)
        total += 4 * key_values * accumulates
    return Division(query_splits, key_splits, accumulates, query_sum_bytes, total)


def backward(problem: Problem, saved: BackwardInputs, machine: Machine) -> ProblemGradients:
    dtype = problem.q.dtype
    grad_out = saved.grad_out if saved.grad_out.dtype == dtype else saved.grad_out.to(dtype)
    inputs = (problem.q, problem.k, problem.v, saved.out, grad_out)
    (q, k, v, out, grad_out), strides = zip(*map(readable, inputs), strict=True)
    lse = saved.lse.contiguous()
    grad_lse = None if saved.grad_lse is None else saved.grad_lse.contiguous()
    call = Signature.of(problem)
    variant = Variant.of(call, machine)
    device = q.get_device()
    extras = extras_of(problem, variant.scores)
    fields = extras.fields
    if call.layout is MaskPart.GAPPY or saved.needs_bias_grad:
        fields += bound_limits(call)
    kernels, params, division = _plan(
        call, variant, device, strides, fields, out.dtype, problem.deterministic
    )

    dq = _gradient(q, accumulated=division.key_splits > 1)
    has_padding = call.layout is MaskPart.PADDED  # Which no block visits.
    dk, dv = (_gradient(x, accumulated=division.accumulates, zeroed=has_padding) for x in (k, v))
    row_terms = lse.new_empty((*lse.shape, _ROW_TERMS_BYTES // 4))
    query_sums = q.new_empty(division.query_sum_bytes, dtype=torch.uint8)
    addresses = (
        *map(address, (q, k, v, out, lse)),
        *mask_addresses(problem),
        *extras.addresses,
        *map(address, (None, grad_out, grad_lse, dq, dk, dv, query_sums, None, row_terms)),
    )
    for kernel in kernels:
        kernel.launch(params, addresses, current_stream(device))
    del query_sums
    dq, dk, dv = dq.to(dtype), dk.to(dtype), dv.to(dtype)
    if problem.mask.bias is None or not saved.needs_bias_grad:
        return ProblemGradients(dq, dk, dv)
    aligned = problem._replace(q=q, k=k, v=v)
    return ProblemGradients(
        dq, dk, dv, bias_gradient(aligned, grad_out, row_terms, extras, machine)
    )


def _gradient(like: torch.Tensor, *, accumulated: bool, zeroed: bool = False) -> torch.Tensor:
    if accumulated:
        return like.new_zeros(like.shape, dtype=torch.float32)
    return like.new_zeros(like.shape) if zeroed else like.new_empty(like.shape)


@functools.lru_cache(maxsize=1024)
def _plan(
    call: Signature,
    variant: Variant,
    device: int,
    strides: tuple[tuple[int, ...], ...],
    extras: Fields,
    out_dtype: torch.dtype,
    deterministic: bool,
) -> tuple[list[Kernel], bytes, Division]:
    q, k, v, out, grad_out = strides
    params = problem_struct(call, device, extras, q=q, k=k, v=v, out=out, grad_out=grad_out)
    division = divide(call, variant, deterministic)
    params.out_is_float32 = out_dtype == torch.float32
    params.query_splits, params.key_splits = division.query_splits, division.key_splits
    params.accumulate_dkv = division.accumulates
    unit = variant.deterministic_backward_unit if deterministic else variant.backward_unit
    count = len(variant.backward_entries(deterministic))
    return [_load.load(unit, symbol(index)) for index in range(count)], bytes(params), division
