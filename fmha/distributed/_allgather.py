"""All-gather: a rank fetches every key at once, and lets them go again until the backward."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fmha.distributed import _blockwise
from fmha.distributed._blocks import Block, plan_blocks
from fmha.distributed._blockwise import Attend, Differentiate, accumulator
from fmha.distributed._call import LocalCall, RankCall, Tensor
from fmha.distributed._gather import gather_rows, scatter_sum
from fmha.distributed._link import Link
from fmha.distributed._pattern import Pattern
from fmha.distributed._sharding import Shard, contiguous, zigzag

divide = zigzag


@functools.lru_cache(maxsize=32)
def _blocks(pattern: Pattern, lengths: tuple[int, int], rank: int, ranks: int) -> list[Block]:
    queries, keys = (pattern.documents or (length,) for length in lengths)
    return plan_blocks(divide(queries, ranks)[rank], contiguous(keys, 1)[0], pattern)


def local_calls(link: Link, call: RankCall) -> Iterator[LocalCall]:
    return _blockwise.local_calls(_blocks(call.pattern, call.lengths, link.rank, link.size), call)


def attend(link: Link, call: RankCall) -> Tensor:
    shards = divide(call.pattern.documents or (call.lengths[1],), link.size)
    blocks = _blocks(call.pattern, call.lengths, link.rank, link.size)
    return _blockwise.attend(link, _Gathered(link, shards, blocks), call)


class _Gathered(NamedTuple):
    link: Link
    shards: Sequence[Shard]  # Of the keys.
    blocks: Sequence[Block]

    def forward(self, k: Tensor, v: Tensor, attend: Attend) -> None:
        k, v = self._whole(k), self._whole(v)
        for block in self.blocks:
            attend(block, k[:, block.keys], v[:, block.keys])

    def backward(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> list[Tensor]:
        k, v = self._whole(k), self._whole(v)
        totals = [accumulator(x, x.transpose(0, 1).shape) for x in (k, v)]
        for block in self.blocks:
            gradients = differentiate(block, k[:, block.keys], v[:, block.keys])
            for total, gradient in zip(totals, gradients, strict=True):
                total[block.keys].add_(gradient.transpose(0, 1))
        return [scatter_sum(self.link, self.shards, total).transpose(0, 1) for total in totals]

    def _whole(self, x: Tensor) -> Tensor:
        return gather_rows(self.link, self.shards, x.transpose(0, 1)).transpose(0, 1)
