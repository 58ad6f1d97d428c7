"""The ring: in each step, every rank attends to the keys of the rank some distance before it.

Keys come straight from their owner, and their gradients go straight back. So only rows that a
step reads are sent, and a step that the mask empties sends nothing. Messages carry no tags, so all
ranks must start their exchanges in one order: each goes through the same steps, idle or not.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fmha.distributed import _blockwise
from fmha.distributed._blocks import Block, plan_blocks
from fmha.distributed._blockwise import Attend, Differentiate, accumulator
from fmha.distributed._call import LocalCall, RankCall, Tensor, with_rows
from fmha.distributed._link import Arrival, Link
from fmha.distributed._pattern import Pattern
from fmha.distributed._sharding import zigzag

divide = zigzag


class Step(NamedTuple):
    source: int
    blocks: Sequence[Block]  # This rank's queries against the source's keys.
    destination: int
    lent: Sequence[slice]  # This rank's keys, for each of the destination's blocks.


@functools.lru_cache(maxsize=32)
def schedule(pattern: Pattern, lengths: tuple[int, int], rank: int, ranks: int) -> list[Step]:
    """Up to the last step in which this rank computes or sends anything.

    Near ranks come first, on either side. Windows and short documents need only those, so no idle
    step separates a transfer from the compute that should hide it.
    """
    queries, keys = (divide(pattern.documents or (length,), ranks) for length in lengths)
    steps = []
    for distance in sorted(range(ranks), key=lambda distance: min(distance, ranks - distance)):
        source, destination = (rank - distance) % ranks, (rank + distance) % ranks
        blocks = plan_blocks(queries[rank], keys[source], pattern)
        theirs = plan_blocks(queries[destination], keys[rank], pattern) if distance else blocks
        steps.append(Step(source, blocks, destination, [block.keys for block in theirs]))
    while steps and not (steps[-1].blocks or steps[-1].lent):
        steps.pop()
    return steps


def local_calls(link: Link, call: RankCall) -> Iterator[LocalCall]:
    steps = schedule(call.pattern, call.lengths, link.rank, link.size)
    return _blockwise.local_calls((block for step in steps for block in step.blocks), call)


def attend(link: Link, call: RankCall) -> Tensor:
    steps = schedule(call.pattern, call.lengths, link.rank, link.size)
    return _blockwise.attend(link, _Ring(link, steps), call)


class _Ring(NamedTuple):
    """Lists of tensors alternate: a block's keys, its values, the next block's keys, and so on."""

    link: Link
    steps: Sequence[Step]

    def forward(self, k: Tensor, v: Tensor, attend: Attend) -> None:
        for index, (step, tensors) in enumerate(self._arrivals(k, v)):
            for block in self._blocks(step, index + 1):
                attend(block, tensors.pop(0), tensors.pop(0))

    def backward(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> list[Tensor]:
        totals = [accumulator(x, x.shape) for x in (k, v)]
        returning: list[tuple[Step, Arrival]] = []

        def collect() -> None:
            while returning:
                step, arrive = returning.pop()
                for rows, gradient in zip(_lent(step, totals), arrive(), strict=True):
                    rows.add_(gradient)

        for index, (step, tensors) in enumerate(self._arrivals(k, v)):
            gradients: list[Tensor] = []
            for block in self._blocks(step, index - 1, index + 1):
                gradients += differentiate(block, tensors.pop(0), tensors.pop(0))
            collect()  # Those of the step before, which travelled while this one was computed.
            shapes = [x.shape for x in _lent(step, totals)]
            arrival = self._exchange(gradients, step.source, shapes, step.destination, k)
            returning.append((step, arrival))
        collect()
        return totals

    def _blocks(self, step: Step, *travelling: int) -> list[Block]:
        """`travelling` numbers the steps whose messages are under way. The first step has none."""
        others = [self.steps[index] for index in travelling if 0 < index < len(self.steps)]
        overlaps = any(other.blocks or other.lent for other in others)
        return [block._replace(overlaps=overlaps) for block in step.blocks]

    def _arrivals(self, k: Tensor, v: Tensor) -> Iterator[tuple[Step, list[Tensor]]]:
        """Each step with its keys and values. The next step's are already on their way."""
        arrivals = (self._fetch(step, k, v) for step in self.steps)
        following = next(arrivals, list)
        for step in self.steps:
            tensors = following()
            following = next(arrivals, list)
            yield step, tensors

    def _fetch(self, step: Step, k: Tensor, v: Tensor) -> Arrival:
        counts = [block.keys.stop - block.keys.start for block in step.blocks]
        shapes = [with_rows(x, count) for count in counts for x in (k, v)]
        return self._exchange(_lent(step, (k, v)), step.destination, shapes, step.source, k)

    def _exchange(
        self,
        tensors: list[Tensor],
        destination: int,
        shapes: Sequence[Sequence[int]],
        source: int,
        like: Tensor,
    ) -> Arrival:
        if source == self.link.rank:
            return lambda: tensors
        return self.link.exchange(tensors, destination, shapes, source, like)


def _lent(step: Step, tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x[:, rows] for rows in step.lent for x in tensors]
