"""The formula and its derivatives, written to be read. It shares no code with other backends."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fmha._expressions.evaluate import Evaluation
from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, GeneralOp
from fmha._spec import dropout, float8, formats, pages
from fmha._spec.mask import CELL, PooledTiles
from fmha._spec.problem import (
    BackwardInputs,
    Problem,
    ProblemGradients,
    Resources,
    ResultsAndRates,
    SecondGradients,
)
from fmha._spec.sequences import broken_sequences, check_sequences, key_spans, query_boundaries
from fmha._spec.target import Target

_LIVE_SCORE_MATRICES = 4
_LARGE_SCORE = 256


class _Sequence(NamedTuple):
    """A sequence of a layout, or without one all the batch entries together."""

    numbers: range
    rows: slice
    key_rows: torch.Tensor


class _Capabilities(GeneralOp):
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (0, 0)
    SUPPORTS_SCORE_MOD = True

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        return ["device is mps, which has no float64"] if target.device_type == "mps" else []

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        count, queries, groups, heads, _ = problem.q.shape
        layout = problem.mask.layout
        area = queries * problem.k.shape[1] if layout is None else layout.max_q * layout.max_k
        matrix_bytes = count * groups * heads * area * torch.float64.itemsize
        return Resources(workspace_bytes=_LIVE_SCORE_MATRICES * matrix_bytes)


class FwOp(_Capabilities, AttentionFwOpBase):
    """The formula in float64."""

    NAME = "referenceF"
    SUPPORTS_QUANTIZED_KV = SUPPORTS_FLOAT8_KV = SUPPORTS_PAGE_AXIS = SUPPORTS_MAX_SCORES = True
    _HAS_TANGENTS = True

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        return super().problem_reasons(problem, target) + formats.cache_reasons(problem)

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        q, value_size = problem.q, formats.output_size(problem.q, problem.v)
        count, queries, groups, heads, _ = q.shape
        out = q.new_zeros(*q.shape[:-1], value_size, dtype=problem.out_dtype)
        lse_dtype = torch.promote_types(q.dtype, torch.float32)
        lse = q.new_full((count, groups, heads, queries), -torch.inf, dtype=lse_dtype)
        for sequence in _sequences(problem):
            weights, lse[..., sequence.rows] = _softmax(problem, sequence)
            if problem.max_scores is not None:
                problem.max_scores[..., sequence.rows] = _final_scores(problem, sequence).amax(-1)
            kept = weights * _dropout_factors(problem, sequence)
            out[:, sequence.rows] = _over_keys(kept, _rows(problem, sequence)[2])
        for rows in _broken_rows(problem):
            out[:, rows] = lse[..., rows] = torch.nan
        return out, lse

    @classmethod
    def _push_forward(cls, problem: Problem, direction: Problem) -> ResultsAndRates:
        out, lse = cls.run(problem, False)
        out_rate, lse_rate = torch.zeros_like(out), torch.zeros_like(lse)
        for sequence in _sequences(problem):
            weights = _softmax(problem, sequence)[0]
            kept = weights * _dropout_factors(problem, sequence)
            scores_rate = _rates(problem, direction, sequence, weights)[1]
            lse_rate[..., sequence.rows] = mean = (weights * scores_rate).sum(-1)
            v, v_rate = (_rows(x, sequence)[2] for x in (problem, direction))
            kept_rate = kept * (scores_rate - mean[..., None])
            out_rate[:, sequence.rows] = _over_keys(kept_rate, v) + _over_keys(kept, v_rate)
        return ResultsAndRates(out, out_rate, lse, lse_rate)


class BwOp(_Capabilities, AttentionBwOpBase):
    """The formula's derivatives in float64."""

    NAME = "referenceB"
    SUPPORTS_ATTN_BIAS_GRAD = True
    _DIFFERENTIABLE = True

    @classmethod
    def run(cls, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        dq, dk, dv, dbias = _zero_gradients(problem, saved)
        for sequence in _sequences(problem):
            q, k, _ = _rows(problem, sequence)
            grad_out, key_rows = saved.grad_out[:, sequence.rows].double(), sequence.key_rows
            _, kept, dscores = _score_gradient(problem, sequence, saved)
            dcapped = dscores
            if function := _function_at(problem, sequence):
                dcapped = function.pull_back(dscores, _captured_gradients(problem))
            dproducts = dcapped * _cap_derivatives(problem, sequence)[0] * problem.scale
            dq[:, sequence.rows] = _over_keys(dproducts, k)
            dk.index_add_(1, key_rows, _over_queries(dproducts, q))
            dv.index_add_(1, key_rows, _over_queries(kept, grad_out))
            _add_block(dbias, sequence, dscores)
        for rows in _broken_rows(problem):
            dq[:, rows] = torch.nan
        dtype, bias = problem.q.dtype, problem.mask.bias
        dbias = None if dbias is None or bias is None else dbias.to(bias.dtype)
        return ProblemGradients(dq.to(dtype), dk.to(dtype), dv.to(dtype), dbias)

    @classmethod
    def _differentiate(
        cls, problem: Problem, saved: BackwardInputs, direction: Problem
    ) -> SecondGradients:
        """A name that ends in ``_rate`` is a rate of change along `direction`."""
        dq, dk, dv, dbias = gradients = _zero_gradients(problem, saved)
        dgrad_out, dlse, ddelta = (dq.new_zeros(x.shape) for x in (saved.out, saved.lse, saved.lse))
        for sequence in _sequences(problem):
            rows, key_rows, scale = sequence.rows, sequence.key_rows, problem.scale
            q, k, v = _rows(problem, sequence)
            q_rate, k_rate, v_rate = _rows(direction, sequence)
            grad_out = saved.grad_out[:, rows].double()
            weights, kept, dscores = _score_gradient(problem, sequence, saved)
            slope, curvature = _cap_derivatives(problem, sequence)

            products_rate, scores_rate = _rates(problem, direction, sequence, weights)
            capped_rate, along = products_rate * slope, _captured_gradients(direction)
            dscores_rate = dscores * scores_rate + kept * _pairs(grad_out, v_rate)
            dcapped, dcapped_rate = dscores, dscores_rate
            if function := _function_at(problem, sequence):
                rates = dscores_rate, capped_rate, along, _captured_gradients(problem)
                dcapped, dcapped_rate = (
                    function.pull_back(dscores, {}),
                    function.pull_back_rate(dscores, *rates),
                )
            dproducts = dcapped * slope * scale
            dproducts_rate = (dcapped_rate * slope + dcapped * curvature * products_rate) * scale

            dq[:, rows] = _over_keys(dproducts_rate, k) + _over_keys(dproducts, k_rate)
            dk.index_add_(1, key_rows, _over_queries(dproducts_rate, q))
            dk.index_add_(1, key_rows, _over_queries(dproducts, q_rate))
            dv.index_add_(1, key_rows, _over_queries(kept * scores_rate, grad_out))
            _add_block(dbias, sequence, dscores_rate)
            dgrad_out[:, rows] = _over_keys(kept * scores_rate, v) + _over_keys(kept, v_rate)
            dlse[..., rows] = -dscores_rate.sum(-1)
            ddelta[..., rows] = -(weights * scores_rate).sum(-1)
        for rows in _broken_rows(problem):
            dq[:, rows] = dgrad_out[:, rows] = torch.nan
        return SecondGradients(gradients, dgrad_out, dlse, ddelta)


# The three products between rows ``[B, m, G, H, d]``, keys ``[B, n, G, d]`` and scores.
_pairs = functools.partial(torch.einsum, "bmghd,bngd->bghmn")
_over_keys = functools.partial(torch.einsum, "bghmn,bngd->bmghd")
_over_queries = functools.partial(torch.einsum, "bghmn,bmghd->bngd")


def _rows(problem: Problem, sequence: _Sequence) -> list[torch.Tensor]:
    """The sequence's queries, keys and values. Those that the band hides from all are zero."""
    rows, size = sequence.key_rows, problem.k.shape[1]
    is_seen = _in_band(problem, sequence).any(0)[:, None, None]

    def own(x: torch.Tensor) -> torch.Tensor:
        return x[rows // size, rows % size][None] if pages.has_page_axis(problem) else x[:, rows]

    def real(x: torch.Tensor, words: Any, scale: torch.Tensor | None) -> torch.Tensor:
        words = None if words is None else own(words)
        values = formats.real_values(float8.moved(x, own), words, torch.float64)
        return (values if scale is None else values * own(scale)[..., None]).where(is_seen, 0)

    k = real(problem.k, problem.k_scale_shift, problem.k_scale)
    v = real(problem.v, problem.v_scale_shift, problem.v_scale)
    return [problem.q[:, sequence.rows].double(), k, v]


def _in_band(problem: Problem, sequence: _Sequence) -> torch.Tensor:
    """Bool ``[m, n]``."""
    queries, keys = sequence.rows.stop - sequence.rows.start, len(sequence.key_rows)
    visible = torch.ones(queries, keys, dtype=torch.bool, device=problem.q.device)
    if (band := problem.mask.band) is not None:
        diagonal = keys - queries if band.bottom_right else 0
        if band.left is not None:
            visible = visible.triu(diagonal - band.left)
        if band.right is not None:
            visible = visible.tril(diagonal + band.right)
    return visible


def _block(x: torch.Tensor, problem: Problem, sequence: _Sequence) -> torch.Tensor:
    """The sequence's part of a tensor that broadcasts to the scores."""
    whole = x.expand(-1, -1, -1, problem.q.shape[1], pages.key_rows(problem))
    return whole[..., sequence.rows, sequence.key_rows]


def _add_block(dbias: torch.Tensor | None, sequence: _Sequence, dscores: torch.Tensor) -> None:
    if dbias is not None:
        block = dbias if dbias.shape[3] == 1 else dbias[:, :, :, sequence.rows]
        columns = sequence.key_rows * (dbias.shape[4] > 1)
        block.index_add_(4, columns, dscores.sum_to_size(*block.shape[:4], len(columns)))


def _zero_gradients(problem: Problem, saved: BackwardInputs) -> ProblemGradients:
    dq, dk, dv = (x.new_zeros(x.shape, dtype=torch.float64) for x in problem[:3])
    bias = problem.mask.bias if saved.needs_bias_grad else None
    return ProblemGradients(dq, dk, dv, None if bias is None else dq.new_zeros(bias.shape))


def _sequences(problem: Problem) -> Iterator[_Sequence]:
    layout, device = problem.mask.layout, problem.q.device
    if layout is None:
        count, queries = problem.q.shape[:2]
        key_rows = torch.arange(problem.k.shape[1], device=device)
        yield _Sequence(range(count), slice(0, queries), key_rows)
        return
    if problem.q.is_cpu:
        check_sequences(layout, problem.q.shape[1], pages.key_rows(problem))
    broken = broken_sequences(layout, problem.q.shape[1], pages.key_rows(problem)).tolist()
    q_start, begin, end = (x.tolist() for x in (layout.q_start, *key_spans(layout)))
    for s in range(layout.num_sequences):
        if not broken[s] and q_start[s] < q_start[s + 1] and begin[s] < end[s]:
            rows = torch.arange(begin[s], end[s], device=device)
            if layout.pages is not None:
                size = layout.page_size
                rows = layout.pages[s, rows // size].long() * size + rows % size
            yield _Sequence(range(s, s + 1), slice(q_start[s], q_start[s + 1]), rows)


def _broken_rows(problem: Problem) -> list[slice]:
    """The queries of each broken sequence."""
    if (layout := problem.mask.layout) is None:
        return []
    q_start = query_boundaries(layout, problem.q.shape[1]).tolist()
    broken = broken_sequences(layout, problem.q.shape[1], pages.key_rows(problem)).tolist()
    return [slice(q_start[s], q_start[s + 1]) for s, is_broken in enumerate(broken) if is_broken]


def _scores(problem: Problem, sequence: _Sequence) -> torch.Tensor:
    """``[B, G, H, m, n]``, before the function and the bias."""
    q, k, _ = _rows(problem, sequence)
    scores, cap = _pairs(q, k) * problem.scale, problem.softcap
    return scores if cap is None else cap * torch.tanh(scores / cap)


def _cap_derivatives(problem: Problem, sequence: _Sequence) -> tuple[Any, Any]:
    """The first and second derivatives of the softcap, at each score."""
    if problem.softcap is None:
        return 1.0, 0.0
    tanh = _scores(problem, sequence) / problem.softcap
    slope = 1 - tanh.square()
    return slope, -2 * tanh * slope / problem.softcap


def _function_at(problem: Problem, sequence: _Sequence) -> Evaluation | None:
    if problem.score_mod is None:
        return None
    scores = _scores(problem, sequence)
    b, g, h, i, j = (torch.arange(size, device=scores.device) for size in scores.shape)
    batch, head = b + sequence.numbers.start, g[:, None] * len(h) + h
    indices = batch.view(-1, 1, 1, 1, 1), head[..., None, None], i[:, None], j
    return problem.score_mod.at(scores, indices, formats.lse_dtype(problem.q.dtype))


def _captured_gradients(problem: Problem) -> dict[int, torch.Tensor]:
    return {} if problem.score_mod is None else problem.score_mod.gradients()


def _rates(
    problem: Problem, direction: Problem, sequence: _Sequence, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """How fast the scaled products and the final scores change along `direction`."""
    (q, k, _), (q_rate, k_rate, _) = _rows(problem, sequence), _rows(direction, sequence)
    products_rate = (_pairs(q_rate, k) + _pairs(q, k_rate)) * problem.scale
    scores_rate = products_rate * _cap_derivatives(problem, sequence)[0]
    if function := _function_at(problem, sequence):
        scores_rate = function.rate(scores_rate, _captured_gradients(direction), weights)
    if direction.mask.bias is not None:
        scores_rate = scores_rate + _block(direction.mask.bias, problem, sequence)
    return products_rate, scores_rate.masked_fill(weights == 0, 0)


def _final_scores(problem: Problem, sequence: _Sequence) -> torch.Tensor:
    """``[B, G, H, m, n]``, with -inf where hidden."""
    mask = problem.mask
    scores = _scores(problem, sequence)
    if function := _function_at(problem, sequence):
        scores = function.value().expand_as(scores)
    queries, keys = scores.shape[3:]
    visible = _in_band(problem, sequence)
    if mask.dense is not None:
        visible = visible & _block(mask.dense, problem, sequence)
    key_rows = sequence.key_rows
    if isinstance(mask.tiles, PooledTiles):
        row = torch.arange(problem.q.shape[1], device=scores.device)[sequence.rows, None]
        slots = mask.tiles.slots[..., row // CELL, key_rows // CELL].long()
        words = mask.tiles.by_query[0, 0, 0][slots * CELL + row % CELL, key_rows // 32 % 2]
        visible = visible & ((words >> key_rows % 32) & 1 == 1)
    elif mask.tiles is not None:
        words = mask.tiles.by_query.expand(-1, -1, -1, problem.q.shape[1], -1)
        visible = visible & ((words[..., sequence.rows, key_rows // 32] >> key_rows % 32) & 1 == 1)
    if mask.ranges is not None:
        start, end = (x[..., sequence.rows, :, None] for x in mask.ranges)
        visible = visible & ((start <= key_rows) & (key_rows < end)).any(-2)

    if mask.bias is not None:
        scores = scores + _block(mask.bias, problem, sequence)
    if (slopes := problem.alibi_slopes) is not None:
        slopes = slopes if len(slopes) == 1 else slopes[list(sequence.numbers)]
        i, j = (torch.arange(n, device=scores.device) for n in (queries, keys))
        scores = scores - slopes.double()[..., None, None] * (i[:, None] + keys - queries - j).abs()
    return scores.masked_fill(~visible, -torch.inf)


def _softmax(problem: Problem, sequence: _Sequence) -> tuple[torch.Tensor, torch.Tensor]:
    """Weights ``[B, G, H, m, n]`` and their LSE."""
    scores = _final_scores(problem, sequence)
    lse = scores.logsumexp(-1)
    return scores.softmax(-1).masked_fill(lse[..., None] == -torch.inf, 0), lse


def _dropout_factors(problem: Problem, sequence: _Sequence) -> torch.Tensor | float:
    if problem.seed is None or problem.p == 0:
        return 1.0
    groups, heads = problem.q.shape[2:4]
    queries, keys = range(sequence.rows.stop - sequence.rows.start), range(len(sequence.key_rows))
    keep = dropout.keep_mask(
        problem.seed, problem.p, sequence.numbers, range(groups * heads), queries, keys
    )
    return keep.unflatten(1, (groups, heads)).double() * dropout.keep_scale(problem.p)


def _score_gradient(
    problem: Problem, sequence: _Sequence, saved: BackwardInputs
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The weights before and after dropout, and the gradient of the scores."""
    rows = sequence.rows
    weights, lse = _softmax(problem, sequence)
    factors = _dropout_factors(problem, sequence)
    grad_out, (q, k, v) = saved.grad_out[:, rows].double(), _rows(problem, sequence)
    dweights = _pairs(grad_out, v) * factors

    # The saved results are rounded, so they are used only for rows that were merged with keys
    # this call does not have: those whose LSE is larger than rounding explains.
    saved_lse, empty = saved.lse[..., rows], lse == -torch.inf
    # A score rounds as the terms of its sum do, which may be far larger than the score.
    terms = _pairs(q.abs(), k.abs()) * abs(problem.scale) * _cap_derivatives(problem, sequence)[0]
    magnitude = lse.abs() + (weights * terms).sum(-1)
    # Taking a kernel's few roundings for a merge is harmless, unless they are large in themselves.
    ulps = torch.where(magnitude < _LARGE_SCORE, 1 + lse.abs(), 8 * magnitude)
    merged = (saved_lse - lse > torch.finfo(saved_lse.dtype).eps * ulps) & ~empty
    delta = torch.where(
        merged,
        torch.einsum("bmghd,bmghd->bghm", grad_out, saved.out[:, rows].double()),
        (weights * dweights).sum(-1),
    )
    weights = weights * torch.where(merged, (lse - saved_lse).exp(), 1)[..., None]
    if saved.grad_lse is not None:
        delta = delta - saved.grad_lse[..., rows].masked_fill(empty, 0)
    return weights, weights * factors, weights * (dweights - delta[..., None])
