"""The host side of the backward pass."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from fmha._ops.draft import Draft
from fmha._spec.addressing import VECTOR, Operand
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem
from fmha.backends.triton import _division, _operands, _plan
from fmha.backends.triton._arguments import Config, KernelProblem, KeyResults, Schedule, Statistics
from fmha.backends.triton._tuning import Tiling
from fmha.native._triton import Launch, Rows


def bias_mode(bias: tuple[int, ...], q: tuple[int, ...], layout: MaskPart | None) -> str | None:
    """See `KeyResults`. `None` for a bias that is constant along keys: the dQ kernel sums it."""
    if bias[4] == 1:
        return None
    if bias[3] == 1:
        return "add_per_key"
    is_shared = bias[:3] != (q[0], q[2], q[3])
    return "add" if is_shared or layout is MaskPart.PAGED else "store"  # A page may occur twice.


def _key_schedules(
    problem: Problem, call: KernelProblem, tiling: Tiling, dbias: Operand | None, splits: int
) -> Iterator[Schedule]:
    """One schedule; or in deterministic mode one for each party that adds to the same memory."""
    sequences, groups, layout = call.sequences, call.groups, problem.mask.layout
    if layout is None:
        count = math.ceil(call.k_rows / tiling.keys)
    elif layout.kind is MaskPart.PACKED:
        count, sequences = call.k_rows // tiling.keys + sequences, 1
    else:
        count = max(math.ceil(layout.max_k / tiling.keys), 1)

    sequence_step, group_step = sequences, groups
    if problem.deterministic:
        shares_bias = dbias is not None and dbias.shape[0] < call.q.ptr.shape[0]
        if shares_bias or (layout is not None and layout.may_share_keys):
            sequence_step = 1
        if dbias is not None and dbias.shape[1] < groups:
            group_step = 1
    strands = sequence_step * group_step * splits
    section = min(_plan.section_strands(call, call.q_rows * call.heads) * splits, strands)
    order = _plan.sequences_first(call)
    starts = itertools.product(range(0, sequences, sequence_step), range(0, groups, group_step))
    for sequence, group in starts:
        yield Schedule(count, strands, section, group_step * splits, group, sequence, order, splits)


def _streamed_queries(
    call: KernelProblem, grad_out: Rows, tiling: Tiling, config: Config
) -> tuple[Any, Any]:
    if not tiling.tma or call.layout is not None:
        return None, None
    outer = (call.sequences, call.groups, call.heads, call.q_rows)
    return (
        _plan.streamed(call.q, (*outer, call.qk_size), (tiling.queries, config.qk_width)),
        _plan.streamed(grad_out, (*outer, call.v_size), (tiling.queries, config.v_width)),
    )


def _query_launches(draft: Draft, call: KernelProblem) -> tuple[list[Launch], Statistics]:
    problem, operands = draft.problem, draft.operands
    tiling = _division.tuning_of(problem, draft.target).backward_queries
    division = _division.backward_queries(problem, draft.target)
    config = _plan.config_of(call, tiling, draft)
    schedule = _plan.query_schedule(call, tiling, division)
    rows = (schedule.strands // division.splits * schedule.tiles * tiling.queries,)
    peak, rest, delta = (draft.allocate(x, rows, torch.float32) for x in Statistics._fields[:3])
    shift = None if config.natural else draft.allocate("shift", rows, torch.float32)
    statistics = Statistics(peak, rest, delta, shift, schedule.tiles, tiling.queries)
    row_sums = None
    if draft.needs_bias_grad and operands["bias"].shape[4] == 1:
        row_sums = draft.allocate("row_sums", operands["lse"].shape, torch.float32, zeroed=True)
    if division.splits > 1:
        dq = _plan.allocate_shares(draft, "dq", operands["q"].shape, division.splits)
    else:
        dq = draft.allocate("dq", operands["q"].shape, operands["q"].dtype)
    arguments = (
        *_plan.streamed_keys(call, tiling, config),
        _plan.as_rows(operands["out"]),
        _plan.as_rows(operands["grad_out"]),
        operands["lse"],
        operands.get("grad_lse", operands["lse"]),
        int("grad_lse" in operands),
        statistics,
        _plan.as_rows(dq),
        row_sums,
        operands.get("dcaptured"),
    )
    kernel, configs = "backward:attention_backward_queries", config.with_fallback()
    launch = _plan.attention(kernel, tiling, call, schedule, arguments, configs)
    return [*_plan.survey(draft, call, dq, None), launch], statistics


def _key_launches(draft: Draft, call: KernelProblem, statistics: Statistics) -> list[Launch]:
    """Gradients start as zeros wherever kernels add or skip, and are float32 wherever they add."""
    tiling, operands = (
        _division.tuning_of(draft.problem, draft.target).backward_keys,
        draft.operands,
    )
    splits = _division.backward_keys(draft.problem, draft.target).splits
    config, layout = _plan.config_of(call, tiling, draft), draft.problem.mask.layout
    kind, shared = layout and layout.kind, layout is not None and layout.may_share_keys
    dtype, skips_keys = torch.float32 if shared else operands["q"].dtype, layout is not None
    if splits > 1:
        dk, dv = (_plan.allocate_shares(draft, f"d{x}", operands[x].shape, splits) for x in "kv")
    else:
        dk, dv = (
            draft.allocate(f"d{x}", operands[x].shape, dtype, zeroed=skips_keys) for x in "kv"
        )

    bias, mode, dbias, grad_bias = operands.get("bias"), None, None, None
    if bias is not None and draft.needs_bias_grad:
        mode = bias_mode(bias.shape, operands["q"].shape, kind)
    if bias is not None and mode is not None:
        dtype = bias.dtype if mode == "store" else torch.float32
        dbias = draft.allocate("dbias", bias.shape, dtype, zeroed=True)
        grad_bias = _plan.as_scores(dbias, layout is None and bias.shape[4] % VECTOR == 0)

    both = KeyResults(True, True, kind is MaskPart.PACKED, shared, mode)
    passes = [both]
    if tiling.two_passes:
        passes = [both._replace(grad_v=False), both._replace(grad_k=False, bias_mode=None)]
    grad_out = _plan.as_rows(operands["grad_out"])
    streamed = _streamed_queries(call, grad_out, tiling, config)
    arguments = *streamed, grad_out, statistics, _plan.as_rows(dk), _plan.as_rows(dv), grad_bias
    kernel, configs = "backward:attention_backward_keys", config.with_fallback()
    return [
        _plan.attention(kernel, tiling, call, schedule, arguments, (results, *configs))
        for results in passes
        for schedule in _key_schedules(draft.problem, call, tiling, dbias, splits)
    ]


def launches(draft: Draft) -> list[Launch]:
    """They fill buffers for `finish`. Adds those, and any copies, to the draft."""
    draft.cast("grad_out", draft.problem.q.dtype)
    draft.make_dense("lse", torch.float32)
    draft.make_dense("grad_lse", torch.float32)
    _operands.prepare(draft, "q", "k", "v", "out", "grad_out")
    call = _plan.as_call(draft)
    first, statistics = _query_launches(draft, call)
    return first + _key_launches(draft, call, statistics)


def finish(draft: Draft, problem: Problem) -> None:
    """Gives the filled buffers the shapes and dtypes of the problem's tensors."""
    for name, x in zip(("dq", "dk", "dv"), problem[:3], strict=True):
        if draft.operands[name].shape[0] > len(x):
            draft.finish(name, functools.partial(_summed_shares, len(x), x.dtype))
        else:
            draft.finish_as(name, x.dtype)
        _operands.trim(draft, name, x.shape[-1])
    bias = draft.operands.get("bias")
    if bias is not None and "row_sums" in draft.operands:
        draft.finish("dbias", functools.partial(_summed_rows, bias), "row_sums")
    elif bias is not None and draft.needs_bias_grad:
        draft.finish_as("dbias", bias.dtype)


def _summed_shares(batch: int, dtype: torch.dtype, shares: torch.Tensor) -> torch.Tensor:
    return shares.unflatten(0, (batch, -1)).sum(1).to(dtype)


def _summed_rows(bias: Operand, row_sums: torch.Tensor) -> torch.Tensor:
    return row_sums[..., None].sum_to_size(bias.shape).to(bias.dtype)
