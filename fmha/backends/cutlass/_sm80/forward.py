"""Plans and launches the forward kernel."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from fmha._core.problem import Problem
from fmha.backends._native_training._alignment import readable
from fmha.backends._native_training._extras import Fields, extras_of
from fmha.backends._native_training._params import (
    Signature,
    address,
    mask_addresses,
    problem_struct,
)
from fmha.backends.cutlass._sm80.variants import Machine, Variant
from fmha.backends.cutlass._variants import symbol
from fmha.native import _load
from fmha.native._streams import current_stream

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel


def forward(
    problem: Problem, needs_gradient: bool, machine: Machine
) -> tuple[torch.Tensor, torch.Tensor]:
    (q, k, v), strides = zip(*map(readable, problem[:3]), strict=True)
    call = Signature.of(problem)
    variant = Variant.of(call, machine)
    device = q.get_device()
    extras = extras_of(problem, variant.scores)
    if needs_gradient:
        _load.build_in_background(
            variant.deterministic_backward_unit if problem.deterministic else variant.backward_unit
        )
    kernel, params = _plan(call, variant, device, strides, extras.fields, problem.out_dtype)

    batch, queries, groups, heads = call[:4]
    out = q.new_empty((batch, queries, groups, heads, call.value_dim), dtype=problem.out_dtype)
    lse = q.new_empty((batch, groups, heads, queries), dtype=torch.float32)
    addresses = (*map(address, (q, k, v, out, lse)), *mask_addresses(problem), *extras.addresses)
    kernel.launch(params, addresses, current_stream(device))
    return out, lse


@functools.lru_cache(maxsize=1024)
def _plan(
    call: Signature,
    variant: Variant,
    device: int,
    strides: tuple[tuple[int, ...], ...],
    extras: Fields,
    out_dtype: torch.dtype,
) -> tuple[Kernel, bytes]:
    q, k, v = strides
    params = problem_struct(call, device, extras, q=q, k=k, v=v)
    params.out_is_float32 = out_dtype == torch.float32
    return _load.load(variant.forward_unit, symbol()), bytes(params)
