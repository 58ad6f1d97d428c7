"""Attention of a rank's queries, one block of keys at a time. A `Feed` brings the keys.

Every block goes through the dispatcher. The backward gives each the merged output and LSE, so the
blocks' gradients simply add.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from fmha._call import operators, plans, second_order
from fmha._merge.running import RunningMerge
from fmha._spec.formats import lse_dtype
from fmha._spec.request import Request
from fmha._spec.sinks import sinks_gradient
from fmha.distributed._blocks import Block
from fmha.distributed._call import LocalCall, RankCall, Tensor, local_call, unfilled, with_rows
from fmha.distributed._link import Link
from fmha.distributed._repeats import as_sent, gradient_for

# Each takes a block, and the keys and values of that block alone.
Attend = Callable[[Block, Tensor, Tensor], None]
Differentiate = Callable[[Block, Tensor, Tensor], tuple[Tensor, ...]]  # Returns dk and dv.


class Feed(Protocol):
    def forward(self, k: Tensor, v: Tensor, attend: Attend) -> None:
        """Calls `attend` on each block of this rank's queries."""

    def backward(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> list[Tensor]:
        """Likewise. Returns the sums, over all ranks, for this rank's keys and values."""


def check(call: RankCall, ranks: int) -> None:
    for name in call.scores.keys() - {"sinks"}:
        raise ValueError(
            f"{name} needs each token's position, which the blocks of the 'ring' and "
            "'allgather' strategies do not keep. Use strategy='ulysses'."
        )


def attend(link: Link, feed: Feed, call: RankCall) -> Tensor:
    tensors = (call.q, call.k, call.v, call.scores.get("sinks"))
    return _Blockwise.apply(*tensors, link, feed, call.vote, call.request)


def local_calls(blocks: Iterable[Block], call: RankCall) -> Iterator[LocalCall]:
    k, v = as_sent(call.k), as_sent(call.v)
    for block in blocks:
        rows, keys = (each.stop - each.start for each in (block.rows, block.keys))
        shapes = with_rows(call.q, rows), with_rows(k, keys), with_rows(v, keys)
        yield unfilled(call, shapes, block.mask(call.q.device), _partial(call.request))


def accumulator(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros(shape, dtype=lse_dtype(like.dtype))


def _partial(request: Request) -> Request:
    """As in a traced graph, only the output and the LSE will reach the backward."""
    return request._replace(output_dtype=None, is_partial=True, is_traced=True)


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, *setting: Any) -> Tensor:
        ctx.link, ctx.feed, ctx.vote, ctx.request = _, feed, _, request = setting
        merged = RunningMerge(q, (*q.shape[:-1], v.shape[-1]))
        partial = _partial(request)

        def attend(block: Block, keys: Tensor, values: Tensor) -> None:
            merged.make_room(block.rows)
            call = local_call(partial, q[:, block.rows], keys, values, block.mask(q.device))
            results = plans.run(*operators.runnable(*call))[1]
            merged.add(block.rows, results["out"], results["lse"])

        feed.forward(as_sent(k), as_sent(v), attend)
        out, lse = merged.finish(request.output_dtype or q.dtype, sinks)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        q, k, v, *rest = ctx.saved_tensors
        if ctx.vote.is_needed:
            ctx.vote.take(ctx.link, q.device)
        keys = k, v
        if q.ndim == 5:  # A saved tensor may come back with its repeats written out.
            keys = k[..., :1, :], v[..., :1, :]
        by_head = ctx.vote.is_needed and not ctx.vote.close()
        with torch.no_grad():
            dq, dk, dv, dsinks = _gradients(ctx, by_head, grad_out, q, *keys, *rest)
        dk, dv = gradient_for(k.shape[-2], dk), gradient_for(v.shape[-2], dv)
        gradients: Sequence[Tensor | None] = dq, dk, dv, dsinks
        if torch.is_grad_enabled():
            gradients = second_order.guard(gradients, (q, k, v, rest[0], grad_out))
        return *gradients, None, None, None, None


def _gradients(
    ctx: Any, by_head: bool, *tensors: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """With `by_head`, each query head of a group gives the key and value a gradient of its own."""
    grad_out, q, k, v, sinks, out, lse = tensors
    if by_head:
        k, v = (x.repeat_interleave(q.shape[3], 3) for x in (k, v))
    dq = accumulator(q, q.shape)
    backward = ctx.request._replace(needs_gradient=True, is_backward=True, per_head=True)

    def differentiate(block: Block, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        rows = block.rows
        request, tensors = local_call(backward, q[:, rows], keys, values, block.mask(q.device))
        tensors.update(out=out[:, rows], lse=lse[..., rows], grad_out=grad_out[:, rows])
        results = plans.run(*operators.runnable(request, tensors))[1]
        dq[:, rows].add_(results["dq"])
        return results["dk"].contiguous(), results["dv"].contiguous()

    dk, dv = ctx.feed.backward(k, v, differentiate)
    dsinks = None
    if sinks is not None and ctx.needs_input_grad[3]:
        dsinks = sinks_gradient(sinks, out, lse, grad_out, None)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks
