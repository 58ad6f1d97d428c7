"""Between shards and the whole sequence, along axis 0."""

from collections.abc import Sequence
from typing import Any

import torch

from fmha.distributed._link import Link
from fmha.distributed._sharding import Shard, positions, slots

Tensor = torch.Tensor


def _rows(shard: Shard) -> int:
    return sum(piece.end - piece.begin for piece in shard)


def gather_rows(link: Link, shards: Sequence[Shard], x: Tensor) -> Tensor:
    """The whole sequence, in order, from each rank's `x`."""
    width = _rows(shards[0])  # No shard is longer than the first.
    if len(x) < width:
        x = torch.cat([x, x.new_zeros((width - len(x), *x.shape[1:]))])
    return link.all_gather(x).index_select(0, slots(shards, width, x.device))


def scatter_sum(link: Link, shards: Sequence[Shard], x: Tensor) -> Tensor:
    """This rank's rows of the sum of each rank's `x`, which spans the whole sequence."""
    width = _rows(shards[0])
    dealt = x.new_zeros((len(shards) * width, *x.shape[1:]))
    dealt.index_copy_(0, slots(shards, width, x.device), x)
    return link.reduce_scatter(dealt)[: _rows(shards[link.rank])]


class Unshard(torch.autograd.Function):
    """Every rank goes on with the same tensor, so each takes its own rows of the one gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, link: Link, shards: Sequence[Shard]) -> Tensor:
        ctx.shard = shards[link.rank]
        return gather_rows(link, shards, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.index_select(0, positions(ctx.shard, grad.device)), None, None
