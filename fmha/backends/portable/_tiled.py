"""The general engine: matrix products and a softmax over one tile of scores at a time.

A tile is a few rows with all of their visible keys, so its softmax is exact and needs no running
maximum.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fmha._expressions.evaluate import Evaluation
from fmha._ops.steps import empty_results
from fmha._spec import dropout, formats
from fmha._spec.formats import lse_dtype
from fmha._spec.pages import key_rows
from fmha._spec.problem import BackwardInputs, Problem, ProblemGradients
from fmha.backends.portable._batch import (
    ALL,
    LARGE_SCORE,
    Batch,
    band_limits,
    map_keys,
    part,
    size,
    spans,
    zero_gradients,
)
from fmha.backends.portable._dropout import keep_mask
from fmha.backends.portable._strips import strips
from fmha.backends.portable._visibility import Strip, band_edges, hidden_by_masks, hide

_ROW_STEP = 16  # The dropout generator works on blocks of 16 positions.
_LEAST_ROWS = 64  # With fewer, a matrix product waits on memory instead of arithmetic.
_LIVE_TILES = 4  # Scores, weights, their gradient, and the previous tile's.
_DROPOUT_BYTES = 40  # For a score: the generator's temporaries are int64.
_NODE_BYTES = 8  # For a score and each operation of a score function, with its derivative.
# Two ops' LSEs of one row differ by rounding of the LSE itself, and of its scores' partial sums.
_LSE_ROUNDING_ULPS = 4
_PRODUCT_ROUNDING_ULPS = 8


class _Budget(NamedTuple):
    scores: int
    band_rows: int  # Taller tiles waste more on the band's edges.


# A CPU wants tiles that stay in cache; an accelerator wants few launches.
_CPU_BUDGET = _Budget(scores=2**20, band_rows=128)
_ACCELERATOR_BUDGET = _Budget(scores=2**24, band_rows=1024)


class _Tile(NamedTuple):
    entries: slice
    groups: slice
    strip: Strip
    k: torch.Tensor  # [entries, groups, keys, K]
    v: torch.Tensor

    def rows_of(self, x: torch.Tensor) -> torch.Tensor:
        """From ``[B, M, G, H, D]``, a view ``[entries, groups, H, rows, D]``."""
        return x[self.entries, self.strip.rows, self.groups].permute(0, 2, 3, 1, 4)

    def keys_of(self, x: torch.Tensor) -> torch.Tensor:
        """From ``[B, N, G, D]``, ``[entries, groups, keys, D]``."""
        return self.strip.select(x[self.entries, :, self.groups].transpose(1, 2), 2)

    def add_products(self, x: torch.Tensor, scores: torch.Tensor, rows: torch.Tensor) -> None:
        """Adds ``scores.T @ rows``, summed over each group's heads, to ``[B, N, G, D]``."""
        values = scores.flatten(2, 3).mT @ rows.flatten(2, 3)
        self.strip.add_to(x[self.entries, :, self.groups].transpose(1, 2), 2, values)

    def add_to_scores(self, x: torch.Tensor, values: torch.Tensor) -> None:
        """Adds the tile's `values` to a tensor that broadcasts to ``[B, G, H, M, N]``."""
        target = part(x, self.entries, self.groups, ALL, self.strip.rows, ALL)
        width = min(target.shape[4], values.shape[4])
        self.strip.add_to(target, 4, values.sum_to_size(*target.shape[:4], width))

    def lse_of(self, x: torch.Tensor) -> torch.Tensor:
        """From ``[B, G, H, M]``, a view ``[entries, groups, H, rows, 1]``."""
        return x[self.entries, self.groups, :, self.strip.rows, None]


def forward(batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    problem = batch.problem
    out, lse = empty_results(problem)
    for tile in tiles(batch):
        q = tile.rows_of(problem.q).to(tile.k.dtype) * problem.scale
        weights, tile_lse, _ = softmax(batch, tile, q)
        if problem.p:
            weights *= dropout_factors(batch, tile)
        tile.rows_of(out).copy_(per_group(weights, tile.v))
        tile.lse_of(lse).copy_(tile_lse)
    return out, lse


def backward(batch: Batch, saved: BackwardInputs) -> ProblemGradients:
    problem = batch.problem
    dq, dk, dv, dbias = zero_gradients(problem, saved, problem.q.dtype)
    for tile in tiles(batch):
        dtype = tile.k.dtype
        q = tile.rows_of(problem.q).to(dtype) * problem.scale
        weights, own_lse, function = softmax(batch, tile, q)
        share = share_of(problem, tile, q, weights, own_lse, tile.lse_of(saved.lse))
        grad_out = tile.rows_of(saved.grad_out).to(dtype) * share
        delta = (grad_out * tile.rows_of(saved.out)).sum(-1, keepdim=True)
        if saved.grad_lse is not None:
            # An empty row's LSE is -inf, so the gradient that arrives for it may not be finite.
            delta -= torch.where(share == 0, 0, tile.lse_of(saved.grad_lse) * share)

        dscores, kept = per_group(grad_out, tile.v.mT), weights
        if problem.p:
            factors = dropout_factors(batch, tile)
            dscores *= factors
            kept = factors.mul_(weights)
        dscores.sub_(delta).mul_(weights)
        if dbias is not None:
            tile.add_to_scores(dbias, dscores)
        if function is not None:
            dscores = function.pull_back(dscores, captured_gradients(problem))
        if problem.softcap is not None:
            dscores /= per_group(q, tile.k.mT).div_(problem.softcap).cosh_().square_()

        tile.rows_of(dq).copy_(per_group(dscores, tile.k) * problem.scale)
        tile.add_products(dk, dscores, q)
        tile.add_products(dv, kept, grad_out)
    return ProblemGradients(dq, dk, dv, dbias)


def tile_bytes(problem: Problem, on_cpu: bool) -> int:
    """About the most that the temporaries of one tile take."""
    budget, keys = _CPU_BUDGET if on_cpu else _ACCELERATOR_BUDGET, key_rows(problem)
    least_rows = max(_LEAST_ROWS, _ROW_STEP * problem.q.shape[3])
    scores = min(problem.q.shape[:-1].numel() * keys, max(budget.scores, least_rows * keys))
    live = _LIVE_TILES * lse_dtype(problem.q.dtype).itemsize
    live += _NODE_BYTES * len(problem.score_mod.expression.nodes) if problem.score_mod else 0
    return scores * (live + _DROPOUT_BYTES * bool(problem.p))


def tiles(batch: Batch) -> Iterator[_Tile]:
    problem = batch.problem
    count, height, groups, heads, head_size = problem.q.shape
    budget = _CPU_BUDGET if problem.q.is_cpu else _ACCELERATOR_BUDGET
    if band_limits(batch) != (None, None) or batch.can_skip:
        height = min(height, budget.band_rows)

    def affordable(width: int) -> int:
        rows = max(budget.scores // width, _LEAST_ROWS) // heads
        return max(rows // _ROW_STEP, 1) * _ROW_STEP

    plan = list(strips(batch, height, affordable))
    if not plan:
        return
    # A tile also holds its rows of q, k and v, which outnumber the scores when sequences are short.
    depth = head_size + formats.output_size(problem.q, problem.v)
    largest = max(heads * size(x.rows) * (x.width + depth) + x.width * depth for x in plan)
    matrices = max(budget.scores // largest, 1)
    every_key = Strip(slice(0, 0), slice(0, problem.k.shape[1]))
    are_reused = sum(strip.width for strip in plan) > every_key.width
    chunks = spans(0, count, max(matrices // groups, 1)), spans(0, groups, matrices)
    for entries, some_groups in itertools.product(*chunks):
        loaded = _load(problem, entries, some_groups, every_key) if are_reused else None
        for strip in plan:
            if loaded is None:
                k, v = _load(problem, entries, some_groups, strip)
            else:
                k, v = (strip.select(x, 2) for x in loaded)
            yield _Tile(entries, some_groups, strip, k, v)


def _load(problem: Problem, entries: slice, groups: slice, strip: Strip) -> list[torch.Tensor]:
    """The strip's keys and values, widened or dequantized."""

    def rows(x: torch.Tensor) -> torch.Tensor:
        return strip.select(x[entries, :, groups].transpose(1, 2), 2).contiguous()

    own, dtype = map_keys(problem, rows), lse_dtype(problem.q.dtype)
    k = formats.real_values(own.k, own.k_scale_shift, dtype)
    v = formats.real_values(own.v, own.v_scale_shift, dtype)
    if own.k_scale is None or own.v_scale is None:
        return [k, v]
    return [k.mul_(own.k_scale.unsqueeze(-1)), v.mul_(own.v_scale.unsqueeze(-1))]


def per_group(x: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """``[..., H, rows, a] @ [..., a, b]``, without repeating `shared` for each head."""
    return (x.flatten(2, 3) @ shared).unflatten(2, x.shape[2:4])


def softmax(
    batch: Batch, tile: _Tile, q: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, Evaluation | None]:
    """The tile's weights and LSE, from its scaled queries; and any score function at its scores."""
    mask, function = batch.problem.mask, None
    scores = per_group(q, tile.k.mT)
    if (cap := batch.problem.softcap) is not None:
        scores.div_(cap).tanh_().mul_(cap)
    if (score_mod := batch.problem.score_mod) is not None:
        function = score_mod.at(scores, _indices(batch, tile))
        scores = torch.empty_like(scores).copy_(function.value())
    if mask.bias is not None:
        scores += tile.strip.scores_of(mask.bias, tile.entries, tile.groups)
    if (slopes := batch.problem.alibi_slopes) is not None:
        slopes = part(slopes, tile.entries, tile.groups, ALL)[..., None, None].to(scores.dtype)
        scores.addcmul_(slopes, _distances(batch, tile).to(scores.dtype), value=-1)
    if (masked := hidden_by_masks(batch, tile.strip, tile.entries, tile.groups)) is not None:
        hide(scores, masked)
    for columns, hidden in band_edges(batch, tile.strip):
        scores[..., columns].masked_fill_(hidden, -torch.inf)
    if batch.lengths is not None:
        scores.masked_fill_(_hidden_by_lengths(batch, tile, *batch.lengths), -torch.inf)

    peak = scores.amax(-1, keepdim=True)
    if batch.problem.max_scores is not None:
        tile.lse_of(batch.problem.max_scores).copy_(peak)
    weights = scores.softmax(-1)
    lse = peak - weights.amax(-1, keepdim=True).log()  # The largest weight is exp(peak - lse).
    if function is not None or not batch.is_band_only:
        empty = peak == -torch.inf
        if not empty.is_cpu or empty.any():
            weights.masked_fill_(empty, 0)
            lse.masked_fill_(empty, -torch.inf)
    return weights, lse, function


def captured_gradients(problem: Problem) -> dict[int, torch.Tensor]:
    return {} if problem.score_mod is None else problem.score_mod.gradients()


def _indices(batch: Batch, tile: _Tile) -> list[torch.Tensor]:
    """Of a score function."""
    device, heads = batch.problem.q.device, batch.problem.q.shape[3]
    rows, keys = tile.strip.positions(device)
    head = torch.arange(tile.groups.start * heads, tile.groups.stop * heads, device=device)
    head = (head + batch.first_head).view(-1, heads, 1, 1)
    return [batch.numbers(tile.entries).view(-1, 1, 1, 1, 1), head, rows, keys + batch.keys_before]


def _distances(batch: Batch, tile: _Tile) -> torch.Tensor:
    """From each key to the diagonal that is aligned to the bottom right."""
    q, k = batch.problem.q, batch.problem.k
    rows, keys = tile.strip.positions(q.device)
    if batch.lengths is None:
        return (rows + (k.shape[1] + batch.keys_after - q.shape[1]) - keys).abs_()
    q_len, k_len = (n[tile.entries].view(-1, 1, 1, 1, 1) for n in batch.lengths)
    return (rows + (k_len - q_len) - keys).abs_()


def _hidden_by_lengths(
    batch: Batch, tile: _Tile, q_len: torch.Tensor, k_len: torch.Tensor
) -> torch.Tensor:
    """Padding, and what a band hides when its diagonal depends on the true lengths."""
    rows, keys = tile.strip.positions(q_len.device)
    q_len, k_len = (n[tile.entries].view(-1, 1, 1, 1, 1) for n in (q_len, k_len))
    hidden = (rows >= q_len) | (keys >= k_len)
    band = batch.problem.mask.band
    if band is not None and band.bottom_right:
        diagonal = rows + k_len - q_len
        if band.left is not None:
            hidden |= keys < diagonal - band.left
        if band.right is not None:
            hidden |= keys > diagonal + band.right
    return hidden


def share_of(
    problem: Problem,
    tile: _Tile,
    q: torch.Tensor,
    weights: torch.Tensor,
    own_lse: torch.Tensor,
    saved_lse: torch.Tensor,
) -> torch.Tensor:
    """The fraction of each row's softmax that lies on these keys.

    It is below 1 when the saved LSE was merged over more keys. A shortfall that rounding explains
    is ignored, since a huge LSE keeps few or none of the digits that normalise its row. A score
    rounds as its terms do, and those may be far larger than their sum.
    """
    q_norm, k_norm = (x.norm(dim=-1, keepdim=True).nan_to_num_() for x in (q, tile.k))
    terms = q_norm * per_group(weights, k_norm)
    if problem.softcap is not None:
        terms.clamp_(max=problem.softcap)
    # Taking the rounding of small terms for a merge does less harm than the reverse.
    terms.masked_fill_(terms < LARGE_SCORE, 0)
    eps = torch.finfo(saved_lse.dtype).eps
    rounding = _LSE_ROUNDING_ULPS * eps * own_lse.abs() + _PRODUCT_ROUNDING_ULPS * eps * terms
    difference = own_lse - saved_lse
    share = difference.masked_fill(difference >= -rounding, 0).exp()
    return share.masked_fill(own_lse == -torch.inf, 0)


def dropout_factors(batch: Batch, tile: _Tile) -> torch.Tensor:
    problem, heads = batch.problem, batch.problem.q.shape[3]
    own_heads = slice(tile.groups.start * heads, tile.groups.stop * heads)
    keep = keep_mask(batch, tile.entries, own_heads, tile.strip)
    factors = keep.to(tile.k.dtype).mul_(dropout.keep_scale(problem.p))
    return factors.unflatten(1, (size(tile.groups), heads))
