"""Splitting a fused projection into query, key and value, and stacking views back, copy-free."""

from collections.abc import Sequence
from typing import Any

import torch

from fmha._spec.memory import are_plain


def get_stack_strides(tensors: Sequence[torch.Tensor], dim: int) -> tuple[int, ...] | None:
    """The strides of ``torch.stack(tensors, dim)`` as a view of their storage, if there is one."""
    if len(tensors) < 2 or not -tensors[0].ndim - 1 <= dim <= tensors[0].ndim:
        return None
    if not are_plain(tensors):
        return None
    first = tensors[0]
    step = int(tensors[1].storage_offset() - first.storage_offset())
    for index, tensor in enumerate(tensors):
        if (
            tensor.untyped_storage() is not first.untyped_storage()
            or (tensor.dtype, tensor.shape) != (first.dtype, first.shape)
            or tensor.stride() != first.stride()
            or tensor.storage_offset() != first.storage_offset() + index * step
        ):
            return None
    dim %= first.ndim + 1
    return None if step < 0 else (*first.stride()[:dim], step, *first.stride()[dim:])


def stack_or_none(tensors: Sequence[torch.Tensor], dim: int) -> torch.Tensor | None:
    """``torch.stack(tensors, dim)`` as a differentiable view, or None if that needs a copy."""
    strides = get_stack_strides(tensors, dim)
    return None if strides is None else _StackView.apply(dim % len(strides), strides, *tensors)


def unbind(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
    """`torch.unbind`, whose backward copies nothing if the gradients already share a storage."""
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return x.unbind(dim)
    return _Unbind.apply(x, dim)


class _StackView(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, strides: tuple[int, ...], *tensors: torch.Tensor) -> Any:
        ctx.dim = dim
        shape = tensors[0].shape
        return tensors[0].as_strided((*shape[:dim], len(tensors), *shape[dim:]), strides)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return None, None, *grad.unbind(ctx.dim)


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int) -> tuple[torch.Tensor, ...]:
        ctx.dim = dim
        return x.unbind(dim)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor, None]:
        stacked = stack_or_none(grads, ctx.dim)
        return torch.stack(grads, ctx.dim) if stacked is None else stacked, None
