"""The host side of the backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from fmha._core.mask import MaskPart
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients
from fmha._core.target import Target
from fmha.backends.triton import _operands, _plan
from fmha.backends.triton._arguments import (
    ALIGNMENT,
    Call,
    Config,
    KeyResults,
    Rows,
    Schedule,
    Statistics,
)
from fmha.backends.triton._operands import Operand, Operands, Settings, Tensors, readable, trimmed
from fmha.backends.triton._plan import Launch, Plan, Streamed, Survey
from fmha.backends.triton._tuning import Tiling

_SHARING_KEYS = (MaskPart.GAPPY, MaskPart.PAGED)


def gather(problem: Problem, saved: BackwardInputs, target: Target) -> tuple[Settings, Tensors]:
    settings, tensors = _operands.gather(problem, target, saved.needs_bias_grad)
    out, lse, grad_out = saved[:3]
    if grad_out.dtype is not problem.q.dtype:
        grad_out = grad_out.to(problem.q.dtype)
    tensors.update(out=readable(out), grad_out=readable(grad_out), lse=lse.float().contiguous())
    if saved.grad_lse is not None:
        tensors["grad_lse"] = saved.grad_lse.float().contiguous()
    return settings, tensors


def bias_mode(bias: tuple[int, ...], q: tuple[int, ...], layout: MaskPart | None) -> str | None:
    """See `KeyResults`. `None` for a bias that is constant along keys: the dQ kernel sums it."""
    if bias[4] == 1:
        return None
    if bias[3] == 1:
        return "add_per_key"
    is_shared = bias[:3] != (q[0], q[2], q[3])
    return "add" if is_shared or layout is MaskPart.PAGED else "store"  # A page may occur twice.


def _key_schedules(
    settings: Settings, call: Call, tiling: Tiling, dbias: Operand | None
) -> Iterator[Schedule]:
    """One schedule; or in deterministic mode one for each party that adds to the same memory."""
    sequences, groups = call.sequences, call.groups
    if settings.layout is None:
        count = _plan.ceil_div(call.k_rows, tiling.keys)
    elif settings.layout is MaskPart.PACKED:
        count, sequences = call.k_rows // tiling.keys + sequences, 1
    else:
        count = max(_plan.ceil_div(settings.max_keys, tiling.keys), 1)

    sequence_step, group_step = sequences, groups
    if settings.deterministic:
        shares_bias = dbias is not None and dbias.shape[0] < call.q.ptr.shape[0]
        if shares_bias or settings.layout in _SHARING_KEYS:
            sequence_step = 1
        if dbias is not None and dbias.shape[1] < groups:
            group_step = 1
    lanes = sequence_step * group_step
    section = min(_plan.section_lanes(call, call.q_rows * call.heads), lanes)
    order = _plan.sequences_first(call)
    starts = itertools.product(range(0, sequences, sequence_step), range(0, groups, group_step))
    for sequence, group in starts:
        yield Schedule(count, lanes, section, group_step, group, sequence, order)


def _streamed_queries(
    call: Call, grad_out: Rows, tiling: Tiling, config: Config
) -> tuple[Streamed, Streamed] | tuple[None, None]:
    if not tiling.tma or call.layout is not None:
        return None, None
    outer = (call.sequences, call.groups, call.heads, call.q_rows)
    return (
        Streamed(call.q, (*outer, call.qk_size), (tiling.queries, config.qk_width)),
        Streamed(grad_out, (*outer, call.v_size), (tiling.queries, config.v_width)),
    )


def _plan_queries(settings: Settings, operands: Operands, call: Call) -> tuple[Plan, Statistics]:
    tiling = _plan.tuning_of(call, settings).backward_queries
    config = _plan.config_of(call, tiling, settings)
    schedule = _plan.query_schedule(call, tiling)
    rows = (schedule.lanes * schedule.tiles * tiling.queries,)
    peak, rest, delta, shift = (
        _plan.buffer(x, rows, torch.float32) for x in Statistics._fields[:4]
    )
    statistics = Statistics(
        peak, rest, delta, None if config.natural else shift, schedule.tiles, tiling.queries
    )
    bias, row_sums = operands.get("bias"), None
    if bias is not None and settings.needs_bias_grad and bias.shape[4] == 1:
        row_sums = _plan.buffer("row_sums", operands["lse"].shape, torch.float32)
    dq = _plan.buffer("dq", operands["q"].shape, operands["q"].dtype)
    arguments = (
        _plan.as_rows(operands["out"]),
        _plan.as_rows(operands["grad_out"]),
        operands["lse"],
        operands.get("grad_lse", operands["lse"]),
        int("grad_lse" in operands),
        statistics,
        _plan.as_rows(dq),
        row_sums,
    )
    streamed = _plan.streamed_keys(call, tiling, config)
    configs = config.with_fallback()
    launch = Launch("backward_queries", tiling, call, schedule, streamed, arguments, configs)
    own = Plan([dq, *filter(None, statistics[:4])], [row_sums] if row_sums else [], [launch])
    return _plan.survey(settings, operands, call, dq, None).then(own), statistics


def _plan_keys(settings: Settings, operands: Operands, call: Call, statistics: Statistics) -> Plan:
    """Gradients start as zeros wherever kernels add or skip, and are float32 wherever they add."""
    tiling = _plan.tuning_of(call, settings).backward_keys
    config = _plan.config_of(call, tiling, settings)
    q, shared = operands["q"], settings.layout in _SHARING_KEYS
    dtype = torch.float32 if shared else q.dtype
    dk, dv = (_plan.buffer(f"d{name}", operands[name].shape, dtype) for name in "kv")
    empty, zeroed = ([dk, dv], []) if settings.layout is None else ([], [dk, dv])

    bias, mode, dbias, grad_bias = operands.get("bias"), None, None, None
    if bias is not None and settings.needs_bias_grad:
        mode = bias_mode(bias.shape, q.shape, settings.layout)
    if bias is not None and mode is not None:
        dbias = _plan.buffer("dbias", bias.shape, bias.dtype if mode == "store" else torch.float32)
        grad_bias = _plan.as_scores(dbias, bias.shape[4] % ALIGNMENT == 0, settings)
        zeroed.append(dbias)

    both = KeyResults(True, True, settings.layout is MaskPart.PACKED, shared, mode)
    passes = [both]
    if tiling.two_passes:
        passes = [both._replace(grad_v=False), both._replace(grad_k=False, bias_mode=None)]
    grad_out = _plan.as_rows(operands["grad_out"])
    streamed = _streamed_queries(call, grad_out, tiling, config)
    arguments = (grad_out, statistics, _plan.as_rows(dk), _plan.as_rows(dv), grad_bias)
    configs = config.with_fallback()
    launches: list[Launch | Survey] = [
        Launch("backward_keys", tiling, call, schedule, streamed, arguments, (results, *configs))
        for results in passes
        for schedule in _key_schedules(settings, call, tiling, dbias)
    ]
    return Plan(empty, zeroed, launches)


def plan(settings: Settings, operands: Operands) -> Plan:
    """Fills "dq", "dk", "dv" and perhaps "dbias" or "row_sums", for `finish_gradients`."""
    call = _plan.as_call(settings, operands)
    first, statistics = _plan_queries(settings, operands, call)
    return first.then(_plan_keys(settings, operands, call, statistics))


def finish_gradients(problem: Problem, saved: BackwardInputs, tensors: Tensors) -> ProblemGradients:
    """Gives the filled buffers the shapes and dtypes of their tensors."""
    dq, dk, dv, dbias = tensors["dq"], tensors["dk"], tensors["dv"], tensors.get("dbias")
    if dk.dtype is not dq.dtype:
        dk, dv = dk.to(dq.dtype), dv.to(dq.dtype)
    bias = problem.mask.bias
    if bias is not None and saved.needs_bias_grad:
        if dbias is None:
            dbias = tensors["row_sums"][..., None].sum_to_size(bias.shape)
        dbias = dbias.to(bias.dtype)
    return ProblemGradients(
        trimmed(dq, problem.q), trimmed(dk, problem.k), trimmed(dv, problem.v), dbias
    )
