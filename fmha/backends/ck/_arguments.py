"""Puts a call into the structs of csrc/include/fmha_params.h, as csrc/hip reads them."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import torch

from fmha._core.problem import Problem
from fmha._core.target import target_of
from fmha.backends._native_training._extras import Fields, row_strides
from fmha.backends._native_training._params import (
    Signature,
    address,
    mask_addresses,
    problem_struct,
)
from fmha.backends.ck import _variants
from fmha.backends.ck._variants import Variant
from fmha.native import _load, _streams

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel

# CK compares one random byte for each score.
DROPOUT_STEPS = 256

# The fields of ``fmha_buffers``, in order.
BUFFERS = (
    *("q", "k", "v", "out", "lse", "q_start", "k_start", "k_len", "seed", "bias"),
    *("alibi_slopes", "sinks", "cells", "by_query", "by_key"),
    *("range_start", "range_end", "range_bounds", "range_reach", "counters"),
    *("grad_out", "grad_lse", "dq", "dk", "dv", "workspace"),
    *("grad_key_bias", "row_terms", "grad_bias"),
)


def dropout_rate(p: float) -> float:
    """The nearest that CK can draw. Kept scores are scaled for it, so the result is unbiased."""
    return round(p * DROPOUT_STEPS) / DROPOUT_STEPS


def must_copy_bias(bias: torch.Tensor, keys: int) -> bool:
    return keys > 1 and (bias.shape[-1] == 1 or bias.stride(-1) != 1)


def readable_bias(problem: Problem, variant: Variant) -> torch.Tensor | None:
    """With contiguous rows and no repeated ones. Zeros where only the instance wants a bias."""
    bias, keys = problem.mask.bias, problem.k.shape[1]
    if bias is None:
        return problem.q.new_zeros(1, 1, 1, 1, keys) if variant.row.bias else None
    bias = bias[tuple(slice(None) if step else slice(1) for step in bias.stride()[:-1])]
    return bias.expand(*bias.shape[:-1], keys).contiguous() if must_copy_bias(bias, keys) else bias


def launch(
    direction: str, problem: Problem, fields: dict[str, object], **tensors: torch.Tensor | None
) -> None:
    """`fields` are those of ``fmha_problem`` that the call's signature does not give."""
    if (bias := tensors["bias"]) is not None:
        fields = {**fields, "bias": (*row_strides(bias), 1)}
    device = problem.q.device
    call = Signature.of(problem)._replace(p=dropout_rate(problem.p))
    kernel, params = _plan(direction, Variant.of(problem), call, device, tuple(fields.items()))
    addresses = {name: address(tensor) for name, tensor in tensors.items()}
    addresses.update(zip(BUFFERS[5:9], mask_addresses(problem), strict=True))
    buffers = tuple(addresses.get(name, 0) for name in BUFFERS)
    kernel.launch(params, buffers, _streams.current_stream(device.index))


@functools.lru_cache(maxsize=1024)
def _plan(
    direction: str, variant: Variant, call: Signature, device: torch.device, fields: Fields
) -> tuple[Kernel, bytes]:
    unit = _variants.unit(variant, direction, target_of(device).arch)
    params = problem_struct(call, device.index or 0, fields)
    return _load.load(unit, _variants.SYMBOL), bytes(params)
