"""Makes a derivative that no op computes an error, not a silently missing term."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

_Tensors = Sequence[torch.Tensor | None]


def refuse(*_: object) -> NoReturn:
    raise NotImplementedError(
        "Second derivatives are not supported by the backward op of this attention call. The "
        'portable and reference backends have them: pass op="portable", or run the forward inside '
        'fmha.force("portable"). In context parallelism, they also need strategy="ulysses".'
    )


def refuse_third(*_: object) -> NoReturn:
    raise NotImplementedError(
        "Third derivatives of fmha's attention are not supported. Write attention with matmul and "
        "softmax where you need them. In place of torch.autograd.functional.hvp, use vhp."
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
