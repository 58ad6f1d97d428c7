"""The host side of the forward pass."""

from __future__ import annotations

import torch

from fmha._core.problem import Problem
from fmha._core.target import Target
from fmha.backends.triton import _operands, _plan
from fmha.backends.triton._operands import Operands, Settings, Tensors
from fmha.backends.triton._plan import Launch, Plan


def gather(problem: Problem, target: Target) -> tuple[Settings, Tensors]:
    settings, tensors = _operands.gather(problem, target)
    if problem.sinks is not None:
        tensors["sinks"] = problem.sinks
    return settings, tensors


def plan(settings: Settings, operands: Operands) -> Plan:
    """Fills "out", its heads still padded, and "lse"."""
    call = _plan.as_call(settings, operands)
    tiling = _plan.tuning_of(call, settings).forward
    config = _plan.config_of(call, tiling, settings)
    batch, q_rows, groups, heads, _ = operands["q"].shape
    out = _plan.buffer("out", (batch, q_rows, groups, heads, call.v_size), settings.out_dtype)
    lse = _plan.buffer("lse", (batch, groups, heads, q_rows), torch.float32)
    launch = Launch(
        "forward",
        tiling,
        call,
        _plan.query_schedule(call, tiling),
        _plan.streamed_keys(call, tiling, config),
        (_plan.as_rows(out), lse, operands.get("sinks")),
        config.with_fallback(),
    )
    return _plan.survey(settings, operands, call, out, lse).then(Plan([out, lse], [], [launch]))
