"""Makes a derivative that no op computes an error, not a silently missing term."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

_Tensors = Sequence[torch.Tensor | None]


def refuse(reasons: str = "") -> NoReturn:
    raise NotImplementedError(
        "Second derivatives are not supported by the backward op of this attention call. The "
        'portable and reference backends have them: force no op, or pass op="portable". In context '
        f'parallelism, they also need strategy="ulysses".{reasons}'
    )


def refuse_third(*_: object) -> NoReturn:
    raise NotImplementedError(
        "Third derivatives of fmha's attention are not supported. Write attention with matmul and "
        "softmax where you need them. In place of torch.autograd.functional.hvp, use vhp, or "
        "torch.func.jvp of torch.func.grad."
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
