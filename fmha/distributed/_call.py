"""One rank's validated attention call, and what a strategy does with it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch

from fmha._autograd import operators
from fmha._autograd.arguments import Arguments, flatten
from fmha._core.geometry import is_expanded
from fmha._core.inputs import Bias
from fmha._core.mask import MaskSpec
from fmha.dispatch._routes import Options
from fmha.distributed._link import Link
from fmha.distributed._pattern import Pattern
from fmha.distributed._repeats import Vote, is_trained, one_head
from fmha.distributed._sharding import Shard

Tensor = torch.Tensor


class Call(NamedTuple):
    """Rank 4 with equal heads, or rank 5 with one key head in a group.

    That head is still expanded only where the repeats are owed a gradient.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    slopes: Tensor | None  # ALiBi's, float32 [sequences or 1, heads].
    attn_bias: Bias
    pattern: Pattern
    options: Options
    needs_gradient: bool
    vote: Vote
    lengths: tuple[int, int] = (0, 0)  # All ranks' queries and keys, once they have agreed.


class Strategy(Protocol):
    """A module with these functions."""

    def divide(self, documents: tuple[int, ...], ranks: int, /) -> tuple[Shard, ...]: ...

    def check(self, call: Call, ranks: int, /) -> None:
        """Raises `ValueError` for what only this strategy cannot take."""

    def local_calls(self, link: Link, call: Call, /) -> Iterable[Arguments]:
        """The calls that `attend` would dispatch, on uninitialised tensors."""

    def attend(self, link: Link, call: Call, /) -> Tensor: ...


def unfilled(
    call: Call, shapes: Iterable[Sequence[int]], mask: MaskSpec, options: Options
) -> Arguments:
    q, k, v = (call.q.new_empty(shape) for shape in shapes)
    slopes = None if call.slopes is None else call.slopes[:, : q.shape[2:-1].numel()]
    return flatten((q, k, v), mask, None, options, call.needs_gradient, slopes=slopes)


def check_ops(calls: Iterable[Arguments]) -> None:
    """Raises what the dispatcher would."""
    for arguments in calls:
        operators.dispatch(arguments)


def with_rows(x: Tensor, rows: int) -> tuple[int, ...]:
    return (x.shape[0], rows, *x.shape[2:])


def canonical(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiable views in the form of a `Call`."""
    if query.ndim == 3:
        return query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2)
    if query.shape[-2] > 1 and all(x.shape[-2] == 1 or is_expanded(x) for x in (key, value)):
        q, (k, v) = query, (x if is_trained(x) else one_head(x) for x in (key, value))
        return (q, k, v) if q.ndim == 5 else (q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2))
    q, k, v = (x.expand(-1, -1, *query.shape[2:-1], -1).flatten(2, -2) for x in (query, key, value))
    return q, k, v
