"""`torch.vmap` and `torch.func.grad` for the operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from fmha._autograd import double_backward, operators, second_order
from fmha._autograd.arguments import TENSOR_COUNT, Arguments
from fmha._core.validation import refuse_forward_mode

Tensor = torch.Tensor
_Operator = Callable[..., Sequence[Tensor]]


class Attention(torch.autograd.Function):
    """The autograd formula that `torch.library` generates does not compose with transforms."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, Tensor]:
        return operators.attention(*arguments)

    setup_context = staticmethod(operators.setup_context)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> Any:
        return operators.differentiate(_AttentionBackward.apply, ctx, grad_out, grad_lse)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_forward_mode()


class _AttentionBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return operators.attention_backward(*arguments)

    setup_context = staticmethod(double_backward.setup_context)

    @staticmethod
    def backward(ctx: Any, *direction: Tensor | None) -> Any:
        return double_backward.differentiate(_AttentionDoubleBackward.apply, ctx, *direction)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse_forward_mode()


class _AttentionDoubleBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return double_backward.attention_double_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Saves nothing, since the backward only raises."""

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        second_order.refuse_third()


def _batched(
    operator: _Operator, leading: int, info: Any, in_dims: Sequence[Any], *arguments: Any
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    """The vmap rule of an operator that has `leading` tensors ahead of its `Arguments`."""
    count = leading + TENSOR_COUNT
    tensors: list[Any] = [
        None
        if x is None
        else x.expand(info.batch_size, *x.shape)
        if dim is None
        else x.movedim(dim, 0)
        for x, dim in zip(arguments[:count], in_dims, strict=False)
    ]
    constants = arguments[count:]
    if _can_fold(Arguments(*tensors[leading:], *constants)):
        results = _fold(operator, tensors, constants, tensors[leading].shape[:2])
    else:
        calls = [
            operator(*(None if x is None else x[index] for x in tensors), *constants)
            for index in range(info.batch_size)
        ]
        results = tuple(torch.stack(parts) for parts in zip(*calls, strict=True))
    return results, (0,) * len(results)


def _can_fold(call: Arguments) -> bool:
    """Whether the mapped axis can join the batch axis without repeating a mask in memory.

    Dropout is left out, so that each sample's mask depends on its own seed alone.
    """
    samples, batch = call.query.shape[:2]
    masks = [x for x in (call.bias, call.dense, call.by_query, call.range_end) if x is not None]
    if samples == 0:
        return True
    if call.layout or call.seed is not None:
        return False
    if call.sinks is not None and call.sinks.stride(0):  # They have no batch axis.
        return False
    if call.needs_bias_grad and masks[0].shape[1] != batch:
        return False
    return all(batch == 1 or (x.stride(0) == 0) == (x.shape[1] == 1) for x in masks)


def _fold(
    operator: _Operator, tensors: list[Any], constants: Sequence[Any], sizes: torch.Size
) -> tuple[Tensor, ...]:
    *batched, sinks = tensors
    folded = [None if x is None else x.expand(*sizes, *x.shape[2:]).flatten(0, 1) for x in batched]
    folded.append(None if sinks is None else sinks[:1].sum(0))  # All alike, or there is no sample.
    # The one result of rank 1 is the empty stand-in for a bias gradient.
    return tuple(
        x.expand(sizes[0], 0) if x.ndim == 1 else x.unflatten(0, sizes)
        for x in operator(*folded, *constants)
    )


for _operator, _leading in (
    (operators.attention, 0),
    (operators.attention_backward, operators.RESULT_COUNT),
    (double_backward.attention_double_backward, double_backward.LEADING_COUNT),
):
    _operator.register_vmap(functools.partial(_batched, _operator, _leading))
