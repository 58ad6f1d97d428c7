"""What a block needs of the whole sequence: its part of the key ranges, and ALiBi's distances.

Where all of a block's keys lie on one side of its queries, a distance is the query's from the
nearest key plus the other key's from that one. The second is a bias for each key. The first is the
same for a whole row, so it only shifts the LSE.
"""

import itertools
from typing import NamedTuple

import torch

from fmha._spec.formats import lse_dtype
from fmha._spec.mask import RANGE_TENSORS
from fmha._spec.problem import Tensors
from fmha.distributed._blocks import Block
from fmha.distributed._sharding import positions

Tensor = torch.Tensor


class Terms(NamedTuple):
    tensors: Tensors  # For the block's call.
    penalty: Tensor | None = None  # What each row's scores have yet to lose, shaped as an LSE.


def terms_of(block: Block, whole: Tensors, q: Tensor, offset: int) -> Terms:
    """`whole` may have "alibi_slopes" and the ranges. `offset` is keys less queries."""
    slopes, tensors = whole.get("alibi_slopes"), {}
    if slopes is None and "range_start" not in whole:
        return Terms({})
    rows, keys = (
        positions(shard, q.device)[own]
        for shard, own in zip(block.shards, (block.rows, block.keys), strict=True)
    )
    for name in whole.keys() & RANGE_TENSORS:  # A shard keeps the order of positions.
        bounds = whole[name].index_select(3, rows).long()
        tensors[name] = torch.searchsorted(keys, bounds, out_int32=True)
    if slopes is None:
        return Terms(tensors)
    if block.documents and len(slopes) > 1:
        slopes = slopes[_on(q.device, block.documents)]
    if block.side == 0:  # Squares on the diagonal, where a kernel's own distances are right.
        return Terms(tensors | {"alibi_slopes": slopes})

    q_start, k_start = block.starts or ((0, len(rows)), (0, len(keys)))
    nearest = [b - 1 if block.side < 0 else a for a, b in itertools.pairwise(k_start)]
    anchors = keys[_on(q.device, nearest).clamp(0, len(keys) - 1)]
    slopes = slopes.float().to(lse_dtype(q.dtype))

    def losses(own: Tensor, starts: tuple[int, ...]) -> Tensor:
        """``[B|1, heads, rows or keys]``."""
        row = torch.arange(len(own), device=q.device)
        sequence = torch.searchsorted(_on(q.device, starts[1:]), row, right=True)
        is_by_document = block.documents and len(slopes) > 1
        by_head = slopes[sequence].T[None] if is_by_document else slopes[..., None]
        return (by_head * (own - anchors[sequence]).abs()).unflatten(1, q.shape[2:-1])

    bias = -losses(keys, k_start).unsqueeze(-2)
    tensors["bias"] = bias if q.ndim == 5 else bias.unsqueeze(2)
    return Terms(tensors, losses(rows + offset, q_start))


def _on(device: torch.device, numbers: tuple[int, ...] | list[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
