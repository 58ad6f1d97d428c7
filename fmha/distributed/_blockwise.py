"""Attention of a rank's queries, one block of keys at a time. A `Feed` brings the keys.

Every block goes through the dispatcher. The backward gives each the merged output and LSE, so the
blocks' gradients simply add.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from fmha._autograd import operators, second_order
from fmha._autograd.arguments import Arguments, flatten
from fmha._core.inputs import lse_dtype
from fmha._merge.running import RunningMerge
from fmha.dispatch._routes import Options
from fmha.distributed._blocks import Block
from fmha.distributed._call import Call, Tensor, unfilled, with_rows
from fmha.distributed._link import Link
from fmha.distributed._repeats import Vote, as_sent, gradient_for

# Each takes a block, and the keys and values of that block alone.
Attend = Callable[[Block, Tensor, Tensor], None]
Differentiate = Callable[[Block, Tensor, Tensor], tuple[Tensor, ...]]  # Returns dk and dv.


class Feed(Protocol):
    def forward(self, k: Tensor, v: Tensor, attend: Attend) -> None:
        """Calls `attend` on each block of this rank's queries."""

    def backward(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> list[Tensor]:
        """Likewise. Returns the sums, over all ranks, for this rank's keys and values."""


def check(call: Call, ranks: int) -> None:
    if call.slopes is not None:
        raise ValueError(
            "alibi_slopes needs each token's position, which the blocks of the 'ring' and "
            "'allgather' strategies do not keep. Use strategy='ulysses'."
        )


def attend(link: Link, feed: Feed, call: Call) -> Tensor:
    tensors = (call.q, call.k, call.v, call.sinks)
    return _Blockwise.apply(*tensors, link, feed, call.vote, call.options, call.needs_gradient)


def local_calls(blocks: Iterable[Block], call: Call) -> Iterator[Arguments]:
    k, v = as_sent(call.k), as_sent(call.v)
    for block in blocks:
        rows, keys = (each.stop - each.start for each in (block.rows, block.keys))
        shapes = with_rows(call.q, rows), with_rows(k, keys), with_rows(v, keys)
        yield unfilled(call, shapes, block.mask(call.q.device), _partial(call.options))


def accumulator(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros(shape, dtype=lse_dtype(like.dtype))


def _partial(options: Options) -> Options:
    return options._replace(output_dtype=None, is_partial=True)


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        link: Link,
        feed: Feed,
        vote: Vote,
        options: Options,
        needs_gradient: bool,
    ) -> Tensor:
        merged = RunningMerge(q, (*q.shape[:-1], v.shape[-1]))

        def attend(block: Block, keys: Tensor, values: Tensor) -> None:
            merged.make_room(block.rows)
            tensors, mask = (q[:, block.rows], keys, values), block.mask(q.device)
            arguments = flatten(tensors, mask, None, _partial(options), needs_gradient)
            merged.add(block.rows, *operators._forward(*arguments))

        feed.forward(as_sent(k), as_sent(v), attend)
        out, lse = merged.finish(options.output_dtype or q.dtype, sinks)
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        ctx.link, ctx.feed, ctx.vote, ctx.options = link, feed, vote, options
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
        return *gradients, None, None, None, None, None


def _gradients(
    ctx: Any,
    by_head: bool,
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """With `by_head`, each query head of a group gives the key and value a gradient of its own."""
    if by_head:
        k, v = (x.repeat_interleave(q.shape[3], 3) for x in (k, v))
    dq = accumulator(q, q.shape)

    def differentiate(block: Block, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        rows = block.rows
        arguments = flatten(
            (q[:, rows], keys, values), block.mask(q.device), None, ctx.options, True
        )
        results = out[:, rows], lse[..., rows], grad_out[:, rows], None
        block_dq, dk, dv, *_ = operators._backward(*results, *arguments)
        dq[:, rows].add_(block_dq)
        return dk, dv

    dk, dv = ctx.feed.backward(k, v, differentiate)
    dsinks = None
    if sinks is not None and ctx.needs_input_grad[3]:
        # A sink's probability in a row, times the derivative there of a value of zero.
        shares = (sinks.to(lse.dtype).reshape(*lse.shape[1:-1], 1) - lse).exp()
        dots = (out.to(lse.dtype) * grad_out).sum(-1).movedim(1, -1)
        dsinks = -(shares * dots).sum((0, -1)).reshape(sinks.shape).to(sinks.dtype)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks
