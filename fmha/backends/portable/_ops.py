"""The operators: split by layout and by mask, then hand each batch to an engine."""

import torch

from fmha._ops import steps
from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, GeneralOp
from fmha._ops.draft import Draft
from fmha._ops.steps import empty_results
from fmha._spec import formats
from fmha._spec.formats import lse_dtype
from fmha._spec.mask import Layout
from fmha._spec.problem import (
    BackwardInputs,
    Problem,
    ProblemGradients,
    Resources,
    ResultsAndRates,
    SecondGradients,
)
from fmha._spec.target import Target
from fmha.backends.portable import _fused, _second, _tiled, _whole
from fmha.backends.portable._batch import Batch, within_reach, zero_gradient, zero_gradients
from fmha.backends.portable._layout import divide
from fmha.backends.portable._pieces import pieces


class _Capabilities(GeneralOp):
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (0, 0)
    SUPPORTS_SCORE_MOD = True

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        """An estimate from above: which engine runs depends on values too."""
        q, k, v = problem.q, problem.k, problem.v
        wide = lse_dtype(q.dtype)
        # Each tensor may be held in the wide dtype, and so may its gradient and a part of that.
        copies = 1 if cls._DIRECTION == "forward" else 2 if q.dtype == wide else 3
        elements = copies * (q.numel() + k.numel() + v.numel())
        tile = _tiled.tile_bytes(problem, target.device_type == "cpu")
        return Resources(workspace_bytes=elements * wide.itemsize + tile)


class FwOp(_Capabilities, AttentionFwOpBase):
    """Tiled PyTorch, for any device and dtype."""

    NAME = "portableF"
    SUPPORTS_QUANTIZED_KV = SUPPORTS_FLOAT8_KV = SUPPORTS_PAGE_AXIS = SUPPORTS_MAX_SCORES = True
    _MAY_SKIP_LSE = _HAS_TANGENTS = True

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        return formats.cache_reasons(problem)

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        in_parts = steps.forward_step(draft, lambda problem: cls.run(problem, needs_gradient))
        draft.then(_whole.step_for(draft, in_parts) or in_parts)

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        if problem.mask.layout is None:
            return _forward(within_reach(problem))
        out, lse = empty_results(problem)
        division = divide(problem, problem.mask.layout)
        for run in division.runs:
            batch = run.batch(problem)
            run_out, run_lse = _forward(batch)
            if problem.max_scores is not None and (found := batch.problem.max_scores) is not None:
                run.queries.raise_to(_rows_first(problem.max_scores), _rows_first(found))
            run.queries.add_to(out, run_out)
            run.queries.raise_to(_rows_first(lse), _rows_first(run_lse))
        division.poison(out, _rows_first(lse))
        return out, lse

    @classmethod
    def _push_forward(cls, problem: Problem, direction: Problem) -> ResultsAndRates:
        if problem.mask.layout is None:
            return _second.push_forward(Batch(problem), direction)
        totals, division = _second.unseeing_results(problem), divide(problem, problem.mask.layout)
        for run in division.runs:
            own = _second.push_forward(run.batch(problem), run.batch(direction).problem)
            run.queries.add_to(totals.out, own.out)
            run.queries.add_to(totals.out_rate, own.out_rate)
            run.queries.raise_to(_rows_first(totals.lse), _rows_first(own.lse))
            run.queries.add_to(_rows_first(totals.lse_rate), _rows_first(own.lse_rate))
        division.poison(totals.out, _rows_first(totals.lse))
        return totals


class BwOp(_Capabilities, AttentionBwOpBase):
    """Tiled PyTorch, for any device and dtype."""

    NAME = "portableB"
    SUPPORTS_ATTN_BIAS_GRAD = True
    _DIFFERENTIABLE = True

    @classmethod
    def run(cls, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        layout, bias = problem.mask.layout, problem.mask.bias
        if layout is None:
            dq, dk, dv, dbias = _backward(Batch(problem), saved)
        else:
            dq, dk, dv, dbias = _backward_by_runs(problem, layout, saved)
        dq, dk, dv = (x.to(problem.q.dtype).contiguous() for x in (dq, dk, dv))
        if dbias is not None and bias is not None:
            dbias = dbias.to(bias.dtype)
        return ProblemGradients(dq, dk, dv, dbias)

    @classmethod
    def _differentiate(
        cls, problem: Problem, saved: BackwardInputs, direction: Problem
    ) -> SecondGradients:
        if problem.mask.layout is None:
            return _second.differentiate(Batch(problem), saved, direction)
        totals = _second.zero_results(problem, saved)
        division = divide(problem, problem.mask.layout)
        for run in division.runs:
            along = run.batch(direction).problem
            own = _second.differentiate(run.batch(problem), run.saved(saved), along)
            run.add_gradients(totals.inputs, own.inputs)
            run.queries.add_to(totals.grad_out, own.grad_out)
            run.queries.add_to(_rows_first(totals.lse), _rows_first(own.lse))
            run.queries.add_to(_rows_first(totals.delta), _rows_first(own.delta))
        division.poison(totals.inputs.dq, totals.grad_out)
        return totals


def _forward(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    if not (cuts := pieces(batch)):
        return _engine_forward(batch)
    out, lse = empty_results(batch.problem)
    for piece in cuts:
        piece_out, piece_lse = _engine_forward(piece.batch(batch))
        piece.rows_of(out).copy_(piece_out)
        piece.heads_of(lse).copy_(piece_lse)
    return out, lse


def _backward(batch: Batch, saved: BackwardInputs) -> ProblemGradients:
    if not (cuts := pieces(batch)):
        return _engine_backward(batch, saved)
    dq, dk, dv, dbias = zero_gradients(batch.problem, saved, batch.problem.q.dtype)
    for piece in cuts:
        grads = _engine_backward(piece.batch(batch), piece.saved(saved))
        piece.rows_of(dq).copy_(grads.dq)
        piece.keys_of(dk).add_(grads.dk)
        piece.keys_of(dv).add_(grads.dv)
        if dbias is not None and grads.dbias is not None:
            piece.heads_of(dbias).add_(grads.dbias)
    return ProblemGradients(dq, dk, dv, dbias)


def _engine_forward(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    return (_fused if _fused.runs_forward(batch) else _tiled).forward(batch)


def _engine_backward(batch: Batch, saved: BackwardInputs) -> ProblemGradients:
    return (_fused if _fused.runs_backward(batch, saved) else _tiled).backward(batch, saved)


def _backward_by_runs(problem: Problem, layout: Layout, saved: BackwardInputs) -> ProblemGradients:
    dtype, bias = problem.q.dtype, problem.mask.bias
    wide = lse_dtype(dtype)
    dq = zero_gradient(problem.q, dtype)
    key_dtype = wide if layout.may_share_keys else dtype
    dk, dv = zero_gradient(problem.k, key_dtype), zero_gradient(problem.v, key_dtype)
    dbias = zero_gradient(bias, wide) if bias is not None and saved.needs_bias_grad else None
    totals = ProblemGradients(dq, dk, dv, dbias)
    division = divide(problem, layout)
    for run in division.runs:
        run.add_gradients(totals, _backward(run.batch(problem), run.saved(saved)))
    division.poison(dq)
    return totals


def _rows_first(lse: torch.Tensor) -> torch.Tensor:
    return lse.movedim(3, 1)
