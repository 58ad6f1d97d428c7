"""Puts the rows of a call's tensors in another order, under autograd. Dynamo traces this module.

No row is taken twice, so the gradient is the same kind of move, the other way round.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from fmha._call.repeats import SumOverHeads, expansion_of
from fmha._spec.geometry import is_expanded
from fmha._spec.memory import is_intercepted
from fmha._tiles import rows

Tensor = torch.Tensor


class Order(NamedTuple):
    """Both are int32 ``[B|1, G|1, H|1, _]``, with the heads of rank 4 on ``G``; -1 is no row."""

    origins: Tensor  # Of each new row.
    places: Tensor  # Of each old row.

    @property
    def inverse(self) -> "Order":
        return Order(self.places, self.origins)


def moved(tensors: Sequence[Tensor], order: Order, heads: int = 0) -> list[Tensor]:
    """Each is ``[B, rows, ..., K]``. In rank 5, the results have so many `heads`, unless that is 0.

    Otherwise a repeated head stays one head in memory, where all its repeats have one order.
    """
    keeps = [_stays_expanded(x, order, heads) for x in tensors]
    counts = [heads or (x.shape[3] if x.ndim == 5 else 1) for x in tensors]
    is_trained = [torch.is_grad_enabled() and x.requires_grad for x in tensors]
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return _moved(tensors, order.origins, counts, [False] * len(tensors))
    if not any(is_trained):
        return _moved(tensors, order.origins, counts, keeps)
    if not (torch.compiler.is_compiling() or any(keeps)):
        return list(_Move.apply(*order, counts, keeps, *tensors))
    # A node speaks for one expansion, and Dynamo takes no tensor twice.
    return [
        _Move.apply(*order, [count], [keep], x)[0]
        if trained
        else _moved([x], order.origins, [count], [keep])[0]
        for x, count, keep, trained in zip(tensors, counts, keeps, is_trained, strict=True)
    ]


def _stays_expanded(x: Tensor, order: Order, heads: int) -> bool:
    return not heads and is_expanded(x) and order.origins.shape[x.ndim - 3] == 1


def _moved(
    tensors: Sequence[Tensor], origins: Tensor, counts: Sequence[int], keeps: Sequence[bool]
) -> list[Tensor]:
    sources = [x.narrow(-2, 0, 1) if keep else x for x, keep in zip(tensors, keeps, strict=True)]
    sources = [
        x if x.ndim == 5 else x[(..., *(None,) * (5 - x.ndim), slice(None))] for x in sources
    ]
    heads = [1 if keep else count for count, keep in zip(counts, keeps, strict=True)]
    results = []
    for x, result, keep in zip(tensors, rows.take(sources, origins, heads), keeps, strict=True):
        result = result if x.ndim == 5 else result.squeeze(tuple(range(x.ndim - 1, 4)))
        results.append(result.expand(-1, -1, *x.shape[2:]) if keep else result)
    return results


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        origins: Tensor,
        places: Tensor,
        counts: Sequence[int],
        keeps: Sequence[bool],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.order, ctx.counts = (
            (places, origins),
            [x.shape[3] if x.ndim == 5 else 1 for x in tensors],
        )
        results = _moved(tensors, origins, counts, keeps)
        if torch.compiler.is_compiling():
            # torch 2.11 loses the gradient of a result that an earlier step has returned too, as
            # `contiguous` may.
            results = [x.view_as(x) for x in results]
        else:
            # A result is no view to autograd, so that the caller may write to it.
            results = [x.detach() for x in results]
            needs = ctx.needs_input_grad[4:]
            ctx.mark_non_differentiable(*[x for x, n in zip(results, needs, strict=True) if not n])
            ctx.set_materialize_grads(False)
            if keeps[0]:  # Only attention sees the result, so it may sum what the input's would.
                ctx.fmha_expansion = expansion_of(tensors[0])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        places, origins = ctx.order
        given = [i for i, x in enumerate(grads) if x is not None]
        tensors, counts = [grads[i] for i in given], [ctx.counts[i] for i in given]
        keeps = [False] * len(given)
        if not given:
            found = []
        elif type(tensors[0]) is SumOverHeads:
            (total,) = _moved([tensors[0].claimed()], places, [1], keeps)
            found = [SumOverHeads(total, tensors[0].shape[-2])]
        elif torch.is_grad_enabled() and not is_intercepted():
            found = _Move.apply(places, origins, counts, keeps, *tensors)
        else:
            found = _moved(tensors, places, counts, keeps)
        by_number = dict(zip(given, found, strict=True))
        return None, None, None, None, *[by_number.get(i) for i in range(len(grads))]
