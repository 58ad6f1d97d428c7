"""Attention of a rank's queries, one block of keys at a time. A `Feed` brings the keys.

Every block goes through the dispatcher. The backward gives each the merged output and LSE, so the
blocks' gradients simply add.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fmha._call import operators, plans, second_order
from fmha._merge.running import RunningMerge
from fmha._spec.dropout import draw_seed
from fmha._spec.formats import lse_dtype
from fmha._spec.memory import savable
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.sinks import sinks_gradient
from fmha.dispatch._overrides import Settings, with_rule
from fmha.distributed._blocks import Block
from fmha.distributed._call import LocalCall, RankCall, Tensor, local_call, with_rows
from fmha.distributed._link import Link
from fmha.distributed._repeats import Vote, as_sent, gradient_for
from fmha.distributed._terms import terms_of

# Each takes a block, and the keys and values of that block alone.
Attend = Callable[[Block, Tensor, Tensor], None]
Differentiate = Callable[[Block, Tensor, Tensor], tuple[Tensor, ...]]  # Returns dk and dv.


class Feed(Protocol):
    def forward(self, k: Tensor, v: Tensor, attend: Attend) -> None:
        """Calls `attend` on each block of this rank's queries."""

    def backward(self, k: Tensor, v: Tensor, differentiate: Differentiate) -> list[Tensor]:
        """Likewise. Returns the sums, over all ranks, for this rank's keys and values."""


def attend(link: Link, feed: Feed, call: RankCall) -> Tensor:
    whole = _of_the_whole(call)
    if call.request.p:
        whole["seed"] = draw_seed(call.q.device) ^ link.rank << 32
    setting = _Setting(link, feed, call.vote, _Blocks.of(call), tuple(whole))
    return _Blockwise.apply(
        call.q, call.k, call.v, call.scores.get("sinks"), setting, *whole.values()
    )


def local_calls(blocks: Iterable[Block], call: RankCall) -> Iterator[LocalCall]:
    k, v, whole = as_sent(call.k), as_sent(call.v), _of_the_whole(call)
    for block in blocks:
        rows, keys = (each.stop - each.start for each in (block.rows, block.keys))
        shapes = with_rows(call.q, rows), with_rows(k, keys), with_rows(v, keys)
        yield _Blocks.of(call).local(block, 0, *map(call.q.new_empty, shapes), whole=whole)[0]


def _of_the_whole(call: RankCall) -> Tensors:
    return call.ranges | {name: x.detach() for name, x in call.scores.items() if name != "sinks"}


class _Blocks(NamedTuple):
    """What the calls on all blocks have in common."""

    request: Request
    offset: int
    spare_multiprocessors: int

    @staticmethod
    def of(call: RankCall) -> "_Blocks":
        return _Blocks(call.request, call.pattern.alibi_offset or 0, call.spare_multiprocessors)

    def local(
        self, block: Block, number: int, *qkv: Tensor, whole: Tensors
    ) -> tuple[LocalCall, Tensor | None]:
        """The call, and the penalty of its `Terms`. A block's `number` tells its dropout apart."""
        # As in a traced graph, only the output and the LSE will reach the backward.
        request = self.request._replace(output_dtype=None, is_partial=True, is_traced=True)
        if block.overlaps and self.spare_multiprocessors:
            settings = Settings(spare_multiprocessors=self.spare_multiprocessors)
            request = request._replace(overrides=with_rule(request.overrides, settings))
        q, k, v = qkv
        request, tensors = local_call(request, q, k, v, block.mask(q.device))
        more, penalty = terms_of(block, whole, q, self.offset)
        if "seed" in whole:
            more["seed"] = whole["seed"] ^ number
        return (request, tensors | more), penalty


class _Setting(NamedTuple):
    link: Link
    feed: Feed
    vote: Vote
    blocks: _Blocks
    names: tuple[str, ...]  # Of the tensors that are the whole sequence's.


def accumulator(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros(shape, dtype=lse_dtype(like.dtype))


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, *others: Any) -> Tensor:
        ctx.link, feed, ctx.vote, blocks, names = ctx.setting = others[0]
        whole, numbers = dict(zip(names, others[1:], strict=True)), itertools.count()
        merged = RunningMerge(q, (*q.shape[:-1], v.shape[-1]))

        def attend(block: Block, keys: Tensor, values: Tensor) -> None:
            merged.make_room(block.rows)
            inputs = q[:, block.rows], keys, values
            call, penalty = blocks.local(block, next(numbers), *inputs, whole=whole)
            results = plans.run(*operators.runnable(*call))[1]
            lse = results["lse"] if penalty is None else results["lse"] - penalty
            merged.add(block.rows, results["out"], lse)

        feed.forward(as_sent(k), as_sent(v), attend)
        out, lse = merged.finish(blocks.request.output_dtype or q.dtype, sinks)
        ctx.save_for_backward(q, k, v, sinks, out, lse, *map(savable, whole.values()))
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        q, k, v, *rest = ctx.saved_tensors
        if ctx.vote.is_needed:
            ctx.vote.take(ctx.link)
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
        return *gradients, None, *[None] * len(ctx.setting.names)


def _gradients(
    ctx: Any, by_head: bool, *tensors: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """With `by_head`, each query head of a group gives the key and value a gradient of its own."""
    grad_out, q, k, v, sinks, out, lse, *others = tensors
    _, feed, _, blocks, names = ctx.setting
    whole, numbers = dict(zip(names, others, strict=True)), itertools.count()
    if by_head:
        k, v = (x.repeat_interleave(q.shape[3], 3) for x in (k, v))
    dq = accumulator(q, q.shape)

    def differentiate(block: Block, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        rows = block.rows
        call, penalty = blocks.local(block, next(numbers), q[:, rows], keys, values, whole=whole)
        request = call[0]._replace(needs_gradient=True, is_backward=True, per_head=True)
        own = lse[..., rows] if penalty is None else lse[..., rows] + penalty
        tensors = call[1] | {"out": out[:, rows], "lse": own, "grad_out": grad_out[:, rows]}
        results = plans.run(*operators.runnable(request, tensors))[1]
        dq[:, rows].add_(results["dq"])
        return results["dk"].contiguous(), results["dv"].contiguous()

    dk, dv = feed.backward(k, v, differentiate)
    dsinks = None
    if sinks is not None and ctx.needs_input_grad[3]:
        dsinks = sinks_gradient(sinks, out, lse, grad_out, None)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), dsinks
