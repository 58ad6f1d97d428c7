"""Ulysses: ranks trade their rows of every head for every row of some heads, and back.

Ranks form a grid. Its first axis divides the groups of heads. Where groups are too few for that,
its second divides the query heads of a group, and those ranks each get that group's one key head.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from fmha._call import traced
from fmha._call.attend import attend as attend_locally
from fmha._call.describe import describe
from fmha._spec.dropout import draw_seed
from fmha._spec.mask import RANGE_TENSORS, Ranges
from fmha.attn_bias import KeyRangeMask, MaskedBias
from fmha.distributed._call import LocalCall, RankCall, Tensor
from fmha.distributed._link import Link
from fmha.distributed._repeats import Vote, as_sent, gradient_for
from fmha.distributed._sharding import contiguous, shard_sizes

divide = contiguous  # Every rank runs the whole mask, so the order of rows balances nothing.


def check(call: RankCall, ranks: int) -> None:
    if (heads := math.prod(call.q.shape[2:-1])) % ranks:
        raise ValueError(
            f"strategy='ulysses' divides the query's heads among the ranks, but there are {heads} "
            f"heads and {ranks} ranks. Use a number of ranks that divides {heads}, or "
            "strategy='ring'."
        )


def _grid(q: Tensor, ranks: int) -> tuple[int, int]:
    across_groups = math.gcd(q.shape[2], ranks)
    return across_groups, ranks // across_groups


def _by_rank(x: Tensor, grid: tuple[int, int]) -> Tensor:
    """A view ``[*grid, rows, B, G, H, K]`` of each rank's heads of ``[B, rows, G, (H,) K]``."""
    x = x if x.ndim == 5 else x.unsqueeze(3)
    groups, heads = x.shape[2:4]
    x = x.unflatten(3, (1, 1) if heads == 1 else (grid[1], heads // grid[1]))
    x = x.unflatten(2, (grid[0], groups // grid[0])).permute(2, 4, 1, 0, 3, 5, 6)
    return x.expand(*grid, *x.shape[2:])


def _for_attention(x: Tensor, rank: int) -> Tensor:
    """``[length, B, G, H, K]`` in the caller's order of axes."""
    return x.transpose(0, 1) if rank == 5 else x.transpose(0, 1).squeeze(3)


def local_calls(link: Link, call: RankCall) -> Iterator[LocalCall]:
    grid, (queries, keys) = _grid(call.q, link.size), call.lengths
    q, k, v = (
        _for_attention(x.new_empty(length, *_by_rank(x, grid).shape[3:]), x.ndim)
        for x, length in ((call.q, queries), (as_sent(call.k), keys), (as_sent(call.v), keys))
    )
    yield traced.checked(*describe(q, k, v, *_arguments(link, call), lowers=True))


def _arguments(link: Link, call: RankCall) -> tuple[Any, float, float | None, Any, Any, Any]:
    """Those of the local call, after its query, key and value: each is for this rank's heads."""
    grid, heads, request = _grid(call.q, link.size), call.q.shape[2:-1], call.request

    def dealt(x: Tensor) -> Tensor:
        """``[rows, B, G, H, K]`` from ``[B, rows, *heads, K]``."""
        return _by_rank(x, grid)[divmod(link.rank, grid[1])]

    keywords, bias = dict(request.numbers), call.attn_bias
    for name, x in call.scores.items():
        keywords[name] = dealt(x.reshape(1, -1, *heads, 1)).reshape(*x.shape[:-1], -1)
    if call.ranges:
        bounds = [call.ranges[name] for name in RANGE_TENSORS]
        if bounds[0].shape[1:3] != (1, 1):
            bounds = [dealt(x.movedim(3, 1)).movedim(0, 3) for x in bounds]
        ranges = KeyRangeMask._of(Ranges(*(x if len(heads) == 2 else x[:, :, 0] for x in bounds)))
        bias = MaskedBias(ranges, base=bias)
    return bias, request.p, request.scale, call.op, request.output_dtype, keywords


def attend(link: Link, call: RankCall) -> Tensor:
    grid = _grid(call.q, link.size)
    query_rows, key_rows = (shard_sizes(length, link.size) for length in call.lengths)

    by_query, by_key = _Trade(link, grid, query_rows), _Trade(link, grid, key_rows)
    q = by_query.heads_for_rows(call.q)
    if call.vote.is_needed:
        k, v = _RepeatedKeys.apply(call.k, call.v, by_key, q.shape[3], call.vote)
    else:
        k, v = by_key.heads_for_rows(call.k), by_key.heads_for_rows(call.v)

    if call.request.p:  # Ranks that were seeded alike must still drop other scores.
        request, tensors = describe(q, k, v, *_arguments(link, call), lowers=True)
        out = traced.attend(request, tensors | {"seed": draw_seed(q.device) ^ link.rank})[0]
    else:
        out = attend_locally(q, k, v, *_arguments(link, call))[0]
    if call.vote.is_needed:  # The local backward goes by the result.
        vote = call.vote
        out.register_hook(lambda _: vote.take(link))
    return by_query.rows_for_heads(out)


class _Trade(NamedTuple):
    link: Link
    grid: tuple[int, int]
    rows: Sequence[int]  # Of each rank.

    def heads_for_rows(self, x: Tensor) -> Tensor:
        """Every row of this rank's heads, from its rows of every head."""
        dealt, own = _by_rank(x, self.grid).flatten(0, 2), [x.shape[1]] * self.link.size
        return _for_attention(_AllToAll.apply(dealt, self.link, own, self.rows), x.ndim)

    def rows_for_heads(self, x: Tensor) -> Tensor:
        """The inverse, in rank 5."""
        own = self.rows[self.link.rank]
        x = (x if x.ndim == 5 else x.unsqueeze(3)).transpose(0, 1)
        x = _AllToAll.apply(x, self.link, self.rows, [own] * self.link.size)
        x = x.unflatten(0, (*self.grid, own)).permute(3, 2, 0, 4, 1, 5, 6).contiguous()
        return x.flatten(4, 5).flatten(2, 3)


class _RepeatedKeys(torch.autograd.Function):
    """Trades one head of each group, and repeats it again for each local query head."""

    @staticmethod
    def forward(ctx: Any, k: Tensor, v: Tensor, trade: _Trade, heads: int, vote: Vote) -> Any:
        ctx.trade, ctx.heads = trade, (k.shape[3], v.shape[3])
        ctx.fmha_expansion = vote  # The local attention asks this whether sums suffice.
        return tuple(trade.heads_for_rows(as_sent(x)).expand(-1, -1, -1, heads, -1) for x in (k, v))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        sums_suffice, results = ctx.fmha_expansion.close(), []
        for grad, heads in zip(grads, ctx.heads, strict=True):
            if sums_suffice:  # Over this rank's heads, and then over the ranks that share a group.
                total = ctx.trade.rows_for_heads(grad.sum(3, keepdim=True)).sum(3, keepdim=True)
            else:
                total = ctx.trade.rows_for_heads(grad)
            results.append(gradient_for(heads, total))
        return *results, None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, link: Link, rows_to: Sequence[int], rows_from: Sequence[int]
    ) -> Tensor:
        ctx.reverse = link, rows_from, rows_to
        return link.all_to_all(x, rows_to, rows_from)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None
