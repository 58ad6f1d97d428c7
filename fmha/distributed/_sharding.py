"""Which positions of the sequence each rank holds.

That depends on the documents and never on the band, so layers with different windows share one
sharding. A rank's pieces keep the order that they have in the sequence.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

# A document shorter than this share of a shard is left whole, where cutting it would only make
# tiles too small for the kernels. All such documents together cost a rank at most this share of
# the work of one shard attending to itself.
_SHORT_DOCUMENT = 1 / 4


class Stretch(NamedTuple):
    """Positions ``begin:end`` of the whole sequence, all in one document."""

    document: int
    begin: int
    end: int
    first: int  # The row of `begin` in the shard.


Shard = tuple[Stretch, ...]


def shard_sizes(length: int, ranks: int) -> list[int]:
    return [length // ranks + (rank < length % ranks) for rank in range(ranks)]


@functools.lru_cache(maxsize=32)
def contiguous(documents: tuple[int, ...], ranks: int) -> tuple[Shard, ...]:
    return _divide(documents, ranks, shortest_cut=sum(documents) + 1)


@functools.lru_cache(maxsize=32)
def zigzag(documents: tuple[int, ...], ranks: int) -> tuple[Shard, ...]:
    """Rank ``r`` gets chunks ``r`` and ``2 * ranks - 1 - r`` of each long document.

    Under a causal mask, every pair of ranks then has the same work to do.
    """
    return _divide(documents, ranks, shortest_cut=_SHORT_DOCUMENT * sum(documents) / ranks)


def _divide(documents: Sequence[int], ranks: int, shortest_cut: float) -> tuple[Shard, ...]:
    """Cuts the long documents in zigzag, and fills the ranks in turn with the others."""
    starts = [0, *itertools.accumulate(documents)]
    held: list[list[tuple[int, int, int]]] = [[] for _ in range(ranks)]
    room, dealt = shard_sizes(starts[-1], ranks), 0
    for document, length in enumerate(documents):
        if length >= shortest_cut:
            # Each document's odd tokens go to the ranks after those that took the last ones.
            shares = [
                length // ranks + ((r - dealt) % ranks < length % ranks) for r in range(ranks)
            ]
            front, back = starts[document], starts[document + 1]
            for rank, share in enumerate(shares):
                early, late = share // 2, share - share // 2
                held[rank] += [(document, front, front + early), (document, back - late, back)]
                front, back, room[rank] = front + early, back - late, room[rank] - share
            dealt += length
    rank = 0
    for document, length in enumerate(documents):
        begin, end = starts[document : document + 2]
        while length < shortest_cut and begin < end:
            taken = min(room[rank], end - begin)
            held[rank].append((document, begin, begin + taken))
            begin, room[rank] = begin + taken, room[rank] - taken
            rank += not room[rank]
    return tuple(map(_as_shard, held))


def _as_shard(spans: list[tuple[int, int, int]]) -> Shard:
    pieces: list[Stretch] = []
    rows = 0
    for document, begin, end in sorted(spans):
        if pieces and (pieces[-1].document, pieces[-1].end) == (document, begin):
            pieces[-1] = pieces[-1]._replace(end=end)
        elif begin < end:
            pieces.append(Stretch(document, begin, end, rows))
        rows += end - begin
    return tuple(pieces)


def positions(shard: Shard, device: torch.device) -> torch.Tensor:
    """For each row of the shard, its position in the sequence."""
    return _runs([(piece.begin, piece.end - piece.begin) for piece in shard], device)


def slots(shards: Sequence[Shard], width: int, device: torch.device) -> torch.Tensor:
    """For each position, its row among all the shards, each padded to `width`."""
    runs = sorted(
        (piece.begin, rank * width + piece.first, piece.end - piece.begin)
        for rank, shard in enumerate(shards)
        for piece in shard
    )
    return _runs([run[1:] for run in runs], device)


def _runs(runs: Sequence[tuple[int, int]], device: torch.device) -> torch.Tensor:
    """Runs of consecutive numbers, each a start and a count, written out on the device."""
    counts = [count for _, count in runs]
    *places, total = 0, *itertools.accumulate(counts)
    shifts = [start - place for (start, _), place in zip(runs, places, strict=True)]
    table = torch.tensor([shifts, counts], dtype=torch.int64, device="cpu")
    table = table.to(device, non_blocking=True)
    shift = table[0].repeat_interleave(table[1], output_size=total)
    return torch.arange(total, device=device) + shift
