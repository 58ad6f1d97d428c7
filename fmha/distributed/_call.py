"""One rank's validated attention call, and what a strategy does with it."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch

from fmha._call.lowering import examine
from fmha._spec.geometry import is_expanded
from fmha._spec.mask import MaskSpec
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha.dispatch._selection import Selection
from fmha.distributed._link import Link
from fmha.distributed._pattern import Pattern
from fmha.distributed._repeats import Vote, is_trained, one_head
from fmha.distributed._sharding import Shard

Tensor = torch.Tensor
LocalCall = tuple[Request, Tensors]  # Attention on what one rank holds at some moment.


class RankCall(NamedTuple):
    """Rank 4 with equal heads, or rank 5 with one key head in a group.

    That head is still expanded only where the repeats are owed a gradient.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scores: Tensors  # The modifiers that are tensors: [heads], or [sequences or 1, heads].
    attn_bias: Any  # Without its key ranges.
    pattern: Pattern
    op: Any  # As the caller gave it.
    request: Request  # Without the mask.
    vote: Vote
    ranges: Tensors  # Of the whole sequence, for these axes of heads; or empty.
    spare_multiprocessors: int = 0  # While an exchange is in flight.
    lengths: tuple[int, int] = (0, 0)  # All ranks' queries and keys, once they have agreed.


class Strategy(Protocol):
    """A module with these functions."""

    def divide(self, documents: tuple[int, ...], ranks: int, /) -> tuple[Shard, ...]: ...

    def local_calls(self, link: Link, call: RankCall, /) -> Iterable[LocalCall]:
        """The calls that `attend` would dispatch, on uninitialised tensors."""

    def attend(self, link: Link, call: RankCall, /) -> Tensor: ...


def local_call(request: Request, q: Tensor, k: Tensor, v: Tensor, mask: MaskSpec) -> LocalCall:
    layout = mask.layout and mask.layout.form
    request = request._replace(band=mask.band, layout=layout, is_lowered=True)
    return request, {"q": q, "k": k, "v": v, **mask.tensors()}


def check_ops(calls: Iterable[LocalCall]) -> None:
    """Raises what the dispatcher would."""
    for request, tensors in calls:
        Selection(examine(request, tensors, None)[1], request).insist()


def with_rows(x: Tensor, rows: int) -> tuple[int, ...]:
    return (x.shape[0], rows, *x.shape[2:])


def canonical(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Differentiable views in the form of a `RankCall`."""
    if query.ndim == 3:
        return query.unsqueeze(2), key.unsqueeze(2), value.unsqueeze(2)
    if query.shape[-2] > 1 and all(x.shape[-2] == 1 or is_expanded(x) for x in (key, value)):
        q, (k, v) = query, (x if is_trained(x) else one_head(x) for x in (key, value))
        return (q, k, v) if q.ndim == 5 else (q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2))
    q, k, v = (x.expand(-1, -1, *query.shape[2:-1], -1).flatten(2, -2) for x in (query, key, value))
    return q, k, v
