"""Keys and values that repeat one head, which alone is sent.

Their gradient travels as the sum over the repeats where nothing can see more than that sum, as
`fmha._call.repeats` proves it. Both forms have to be sent and received alike, so the ranks vote.
"""

from typing import Any

import torch

from fmha._call.repeats import Expansion, SumOverHeads, expansion_of
from fmha._spec.geometry import is_expanded
from fmha.distributed._link import Link

Tensor = torch.Tensor


def one_head(x: Tensor) -> Tensor:
    return x.narrow(-2, 0, 1) if is_expanded(x) else x


def as_sent(x: Tensor) -> Tensor:
    """The key or value of a `RankCall`, without its repeats."""
    return one_head(x) if x.ndim == 5 else x


def is_trained(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


def gradient_for(heads: int, gradient: Tensor) -> Tensor:
    """For a tensor of so many heads, from each head's gradient or from the sum of them."""
    if gradient.shape[-2] == heads:
        return gradient
    return gradient.sum(-2, keepdim=True) if heads == 1 else SumOverHeads(gradient, heads)


def _observers(x: Tensor) -> list[Expansion | None]:
    """One for each tensor on the gradient's way to an ``expand``; None if it leads elsewhere."""
    upstream = getattr(x.grad_fn, "fmha_observers", None)
    return [expansion_of(x)] if upstream is None else [Expansion(x), *upstream]


class Vote:
    """Whether, in the backward that is running, sums suffice for the key and the value."""

    def __init__(self, *tensors: Tensor) -> None:
        repeated = [x for x in tensors if is_expanded(x) and is_trained(x)]
        self._observers = [each for x in repeated for each in _observers(x)]
        self._sums_suffice = False

    @property
    def is_needed(self) -> bool:
        return bool(self._observers)

    def take(self, link: Link) -> None:
        """Collective."""
        # A second derivative is owed to each repeat, and outside the engine nothing can be asked.
        is_final = not torch.is_grad_enabled() and torch._C._current_autograd_node() is not None
        own = is_final and all(x is not None and x.is_only_summed() for x in self._observers)
        self._sums_suffice = all(vote for (vote,) in link.gather_words([own]))

    def is_only_summed(self) -> bool:
        return self._sums_suffice

    def close(self) -> bool:
        """The result, which does not hold for a later backward."""
        result, self._sums_suffice = self._sums_suffice, False
        return result


def select_rows(x: Tensor, axis: int, index: Tensor) -> Tensor:
    """``x.index_select(axis, index)``, in which a repeated head stays repeated."""
    if axis == x.ndim - 2 or not x.is_floating_point() or not is_expanded(x):
        return x.index_select(axis, index)
    is_watched = is_trained(x) and not torch.compiler.is_compiling()
    return _SelectRepeated.apply(x, axis, index, _observers(x) if is_watched else [None])


class _SelectRepeated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, axis: int, index: Tensor, observers: list[Expansion | None]
    ) -> Tensor:
        ctx.shape, ctx.axis, ctx.index, ctx.fmha_observers = x.shape, axis, index, observers
        rows = one_head(x).index_select(axis, index)
        return rows.expand(*rows.shape[:-2], x.shape[-2], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = grad.claimed() if isinstance(grad, SumOverHeads) else grad
        whole = grad.new_zeros(*ctx.shape[:-2], grad.shape[-2], ctx.shape[-1])
        whole = whole.index_copy(ctx.axis, ctx.index, grad)
        return gradient_for(ctx.shape[-2], whole), None, None, None
