"""Derivatives along a direction, of the forward and of the backward, a tile at a time.

A name that ends in ``_rate`` is a rate of change along that direction.
"""

from typing import Any

import torch

from fmha._expressions.evaluate import Evaluation
from fmha._ops.steps import empty_results
from fmha._spec.formats import lse_dtype
from fmha._spec.problem import BackwardInputs, Problem, ResultsAndRates, SecondGradients
from fmha.backends.portable._batch import Batch, zero_gradient, zero_gradients
from fmha.backends.portable._tiled import (
    captured_gradients,
    dropout_factors,
    per_group,
    share_of,
    softmax,
    tiles,
)


def _scores_rate(
    rate: torch.Tensor,
    tile: Any,
    weights: torch.Tensor,
    function: Evaluation | None,
    direction: Problem,
) -> torch.Tensor:
    """From the `rate` of the scores after any softcap."""
    if function is not None:
        rate = function.rate(rate, captured_gradients(direction), weights)
    if (bias_rate := direction.mask.bias) is None:
        return rate
    # A bias of log(0) has no finite rate.
    return (rate + tile.strip.scores_of(bias_rate, tile.entries, tile.groups)).masked_fill_(
        weights == 0, 0
    )


def unseeing_results(problem: Problem) -> ResultsAndRates:
    out, lse = empty_results(problem)
    return ResultsAndRates(out, torch.zeros_like(out), lse, torch.zeros_like(lse))


def push_forward(batch: Batch, direction: Problem) -> ResultsAndRates:
    problem, results = batch.problem, unseeing_results(batch.problem)
    for tile in tiles(batch):
        dtype = tile.k.dtype
        q, q_rate = (tile.rows_of(x.q).to(dtype) * problem.scale for x in (problem, direction))
        k_rate, v_rate = (tile.keys_of(x).to(dtype) for x in (direction.k, direction.v))
        weights, lse, function = softmax(batch, tile, q)
        kept = weights * dropout_factors(batch, tile) if problem.p else weights

        products_rate = per_group(q_rate, tile.k.mT) + per_group(q, k_rate.mT)
        if problem.softcap is not None:
            products_rate /= per_group(q, tile.k.mT).div_(problem.softcap).cosh_().square_()
        scores_rate = _scores_rate(products_rate, tile, weights, function, direction)
        lse_rate = (weights * scores_rate).sum(-1, keepdim=True)
        out_rate = per_group(kept * (scores_rate - lse_rate), tile.v) + per_group(kept, v_rate)

        tile.rows_of(results.out).copy_(per_group(kept, tile.v))
        tile.rows_of(results.out_rate).copy_(out_rate)
        tile.lse_of(results.lse).copy_(lse)
        tile.lse_of(results.lse_rate).copy_(lse_rate)
    return results


def zero_results(problem: Problem, saved: BackwardInputs) -> SecondGradients:
    by_row = (
        zero_gradient(x, lse_dtype(problem.q.dtype)) for x in (saved.grad_out, saved.lse, saved.lse)
    )
    return SecondGradients(zero_gradients(problem, saved), *by_row)


def differentiate(batch: Batch, saved: BackwardInputs, direction: Problem) -> SecondGradients:
    problem, results = batch.problem, zero_results(batch.problem, saved)
    dq, dk, dv, dbias = results.inputs
    for tile in tiles(batch):
        dtype = tile.k.dtype
        q, q_rate = (tile.rows_of(x.q).to(dtype) * problem.scale for x in (problem, direction))
        k_rate, v_rate = (tile.keys_of(x).to(dtype) for x in (direction.k, direction.v))
        grad_out = tile.rows_of(saved.grad_out).to(dtype)

        weights, own_lse, function = softmax(batch, tile, q)
        share = share_of(problem, tile, q, weights, own_lse, tile.lse_of(saved.lse))
        weights *= share
        kept = weights * dropout_factors(batch, tile) if problem.p else weights
        delta = (grad_out * tile.rows_of(saved.out)).sum(-1, keepdim=True)
        if saved.grad_lse is not None:
            delta -= torch.where(share == 0, 0, tile.lse_of(saved.grad_lse))
        dscores = kept * per_group(grad_out, tile.v.mT) - weights * delta

        products_rate = per_group(q_rate, tile.k.mT) + per_group(q, k_rate.mT)
        if (cap := problem.softcap) is not None:
            capped = (per_group(q, tile.k.mT) / cap).tanh()
            slope = 1 - capped.square()
            products_rate *= slope
        scores_rate = _scores_rate(products_rate, tile, weights, function, direction)
        kept_rate = kept * scores_rate
        dscores_rate = dscores * scores_rate + kept * per_group(grad_out, v_rate.mT)

        tile.lse_of(results.lse).copy_(-dscores_rate.sum(-1, keepdim=True))
        tile.lse_of(results.delta).copy_(-(weights * scores_rate).sum(-1, keepdim=True))
        tile.rows_of(results.grad_out).copy_(per_group(kept_rate, tile.v) + per_group(kept, v_rate))
        tile.add_products(dv, kept_rate, grad_out)
        if dbias is not None:
            tile.add_to_scores(dbias, dscores_rate)
        if function is not None:
            captured = captured_gradients(direction), captured_gradients(problem)
            dscores_rate = function.pull_back_rate(dscores, dscores_rate, products_rate, *captured)
            dscores = function.pull_back(dscores, {})
        if cap is not None:
            dscores_rate = dscores_rate * slope - dscores * products_rate * capped * (2 / cap)
            dscores = dscores * slope
        dq_rate = per_group(dscores_rate, tile.k) + per_group(dscores, k_rate)
        tile.rows_of(dq).copy_(dq_rate * problem.scale)
        tile.add_products(dk, dscores_rate, q)
        tile.add_products(dk, dscores, q_rate)
    return results
