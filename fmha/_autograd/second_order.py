"""Makes a second derivative an error, not a silently missing term."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

_Tensors = Sequence[torch.Tensor | None]


def refuse(*_: object) -> NoReturn:
    raise NotImplementedError(
        "Second derivatives of fmha's attention are not supported: its gradients cannot be "
        "differentiated again. Write attention with matmul and softmax where you need them."
    )


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: _Tensors, *sources: torch.Tensor | None) -> Any:
        return tuple(None if x is None else x.detach() for x in gradients)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        refuse()


def guard(gradients: _Tensors, sources: _Tensors) -> _Tensors:
    """`gradients`, tied to the tensors that they depend on by a node that raises."""
    return _Barrier.apply(gradients, *sources)
