"""Each rank's compute in a causal ring, on one GPU, against one call on the whole sequence.

The ranks take turns in one process, and run the ring's own code. A mailbox stands in for the
network: it hands over what the other ranks sent in their last turn, and copies nothing.
"""

from __future__ import annotations

import collections
import itertools
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch

import fmha
from benchmarks.suite import FORWARD, TRAINING, Bar, Figures, Options, Result, Suite
from benchmarks.workload import Shape
from fmha.distributed import _ring
from fmha.distributed._link import Arrival, Link
from fmha.distributed._sharding import positions, zigzag
from fmha.distributed._validation import check_call

Tensor = torch.Tensor
ONE_CALL, ALL_RANKS, SLOWEST, FASTEST = "one call", "all ranks", "slowest rank", "fastest rank"
ROWS = {
    "ring-8x16k": (8, Shape(1, 131072, 32, 128, causal=True, kv_heads=8)),
}
_BARS = {
    ("ring-8x16k", ALL_RANKS): Bar(1 / 1.15, [ONE_CALL]),
    ("ring-8x16k", SLOWEST): Bar(1 / 1.05, [FASTEST]),
}
_MOST_REPEATS = {FORWARD: 9, TRAINING: 5}  # A round takes about a second.
_CAUSAL = fmha.LowerTriangularMask()


class Mailbox(Link):
    """A message is known by its two ranks and by how many went between them earlier in the turn."""

    def __init__(self, rank: int, size: int, messages: dict[Any, Tensor]) -> None:
        self.rank, self.size, self._messages = rank, size, messages
        self.start_turn()

    def start_turn(self) -> None:
        self._counts: dict[Any, Any] = collections.defaultdict(itertools.count)

    def _next(self, sender: int, receiver: int) -> tuple[int, int, int]:
        return sender, receiver, next(self._counts[sender, receiver])

    def exchange(
        self,
        tensors: Sequence[Tensor],
        destination: int,
        shapes: Sequence[Sequence[int]],
        source: int,
        like: Tensor,
    ) -> Arrival:
        for x in tensors:
            self._messages[self._next(self.rank, destination)] = x.detach().contiguous()
        found = [self._messages.get(self._next(source, self.rank)) for _ in shapes]
        arrived = [
            like.new_zeros(s) if x is None else x for x, s in zip(found, shapes, strict=True)
        ]
        return lambda: arrived


class Contender:
    def __init__(self, attend: Callable[..., Tensor], tensors: Sequence[Tensor]) -> None:
        *inputs, self._grad = tensors
        self._attend, self._leaves = attend, [x.detach().requires_grad_() for x in inputs]

    def forward(self) -> Tensor:
        return self._attend(*self._leaves)

    def backward(self, out: Tensor) -> Sequence[Tensor]:
        return out.detach(), *torch.autograd.grad(out, self._leaves, self._grad)


def random_inputs(shape: Shape, device: str) -> list[Tensor]:
    """The query, key, value and output gradient, in rank 5."""
    torch.manual_seed(0)
    group = shape.heads // shape.kv_heads
    sizes = [
        (shape.batch, shape.queries, shape.kv_heads, h, shape.size) for h in (group, 1, 1, group)
    ]
    return [torch.randn(size, device=device, dtype=shape.dtype) for size in sizes]


def _rank(link: Mailbox, length: int, tensors: Sequence[Tensor]) -> Contender:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        link.start_turn()
        call = check_call((q, k, v), _CAUSAL)
        return _ring.attend(link, call._replace(lengths=(length, length)))

    return Contender(attend, tensors)


def prepare(ranks: int, tensors: Sequence[Tensor]) -> tuple[dict[str, Contender], float]:
    """The contenders, warmed up, and how far the ranks' results are from those of the one call."""
    length, device = tensors[0].shape[1], tensors[0].device
    rows = [positions(shard, device) for shard in zigzag((length,), ranks)]
    messages: dict[Any, Tensor] = {}
    members = [
        _rank(Mailbox(rank, ranks, messages), length, [x[:, own] for x in tensors])
        for rank, own in enumerate(rows)
    ]
    single = Contender(lambda q, k, v: fmha.memory_efficient_attention(q, k, v, _CAUSAL), tensors)
    expected = single.backward(single.forward())
    # The first round posts the keys and the second their gradients, so the third is right.
    for member in members * 2:
        member.backward(member.forward())
    errors = [
        (result - whole[:, own]).norm(dtype=torch.float32) / result.norm(dtype=torch.float32)
        for member, own in zip(members, rows, strict=True)
        for result, whole in zip(member.backward(member.forward()), expected, strict=True)
    ]
    named = {f"rank {rank}": member for rank, member in enumerate(members)}
    return {ONE_CALL: single, **named}, torch.stack(errors).max().item()


def time_turns(contenders: dict[str, Contender], name: str, repeats: int) -> dict[str, float]:
    """One pass. Nothing waits between turns, so that short ones run on as hot a GPU as long ones.

    The order is shuffled, since a turn's clock depends on the turn before it.
    """
    shuffler, marks = random.Random(0), collections.defaultdict(list)
    for _ in range(repeats):
        for who in shuffler.sample(list(contenders), len(contenders)):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            out = contenders[who].forward()
            if name == TRAINING:
                contenders[who].backward(out)
            end.record()
            marks[who].append((start, end))
    torch.cuda.synchronize()
    return {who: statistics.median(a.elapsed_time(b) for a, b in marks[who]) for who in contenders}


def _measure(row: str, options: Options) -> Result:
    ranks, shape = ROWS[row]
    description = f"{shape}, on {ranks} ranks; compute only"
    contenders, error = prepare(ranks, random_inputs(shape, "cuda"))
    if not error <= (tolerance := torch.finfo(shape.dtype).eps):
        failure = f"WRONG RESULT: {error:.2g} from the one call, allowed {tolerance:.2g}"
        return Result(row, description, "ms", {ALL_RANKS: Figures(failure=failure, wrong=True)})
    by_pass = {
        each: time_turns(contenders, each, min(options.repeats, _MOST_REPEATS[each]))
        for each in options.passes
    }
    times = {who: {each: by_pass[each][who] for each in by_pass} for who in contenders}
    of_ranks = [each for name, each in times.items() if name != ONE_CALL]
    summaries: dict[str, Callable[..., float]] = {ALL_RANKS: sum, FASTEST: min, SLOWEST: max}
    for name, summarise in summaries.items():
        times[name] = {each: summarise(x[each] for x in of_ranks) for each in by_pass}
    figures = {name: Figures(each, bar=_BARS.get((row, name))) for name, each in times.items()}
    figures[ALL_RANKS].error = error
    return Result(row, description, "ms", figures)


SUITE = Suite("ring", list(ROWS), _measure)
