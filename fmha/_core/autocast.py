"""Under autocast, attention runs in the lower precision, as a matrix product does."""

from __future__ import annotations

from typing import Any

import torch

from fmha._core.geometry import is_expanded


def cast_inputs(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    device_type = query.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return query, key, value
    dtype = torch.get_autocast_dtype(device_type)
    return _cast(query, dtype), _cast(key, dtype, is_key=True), _cast(value, dtype, is_key=True)


def _cast(tensor: torch.Tensor, dtype: torch.dtype, is_key: bool = False) -> torch.Tensor:
    if tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    # A plain cast would store an expanded head once for each repeat.
    if is_key and is_expanded(tensor) and not (tensor.requires_grad and tensor.is_leaf):
        if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
            return tensor.narrow(-2, 0, 1).to(dtype).expand(tensor.shape)
        return _CastExpanded.apply(tensor, dtype)
    return tensor.to(dtype)


class _CastExpanded(torch.autograd.Function):
    """Casts the one head; so does its backward, whose gradient comes as equal shares."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.dtype = tensor.dtype
        return tensor.narrow(-2, 0, 1).to(dtype).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        one = grad.narrow(-2, 0, 1) if is_expanded(grad) else grad
        return one.to(ctx.dtype).expand(grad.shape), None
