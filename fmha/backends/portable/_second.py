"""The derivative of the backward, a tile at a time."""

import torch

from fmha._spec.formats import lse_dtype
from fmha._spec.problem import BackwardInputs, Problem, SecondGradients
from fmha.backends.portable._batch import Batch, zero_gradient, zero_gradients
from fmha.backends.portable._tiled import (
    captured_gradients,
    dropout_factors,
    per_group,
    share_of,
    softmax,
    tiles,
)


def zero_results(problem: Problem, saved: BackwardInputs) -> SecondGradients:
    by_row = (
        zero_gradient(x, lse_dtype(problem.q.dtype)) for x in (saved.grad_out, saved.lse, saved.lse)
    )
    return SecondGradients(zero_gradients(problem, saved), *by_row)


def differentiate(batch: Batch, saved: BackwardInputs, direction: Problem) -> SecondGradients:
    """A name that ends in ``_rate`` is a rate of change along `direction`."""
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

        scores_rate = products_rate = per_group(q_rate, tile.k.mT) + per_group(q, k_rate.mT)
        if (cap := problem.softcap) is not None:
            capped = (per_group(q, tile.k.mT) / cap).tanh()
            slope = 1 - capped.square()
            scores_rate = products_rate = products_rate * slope
        if function is not None:
            scores_rate = function.rate(products_rate, captured_gradients(direction), weights)
        if (bias_rate := direction.mask.bias) is not None:
            scores_rate = scores_rate + tile.strip.scores_of(bias_rate, tile.entries, tile.groups)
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
