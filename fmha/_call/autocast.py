"""Under autocast, attention runs in the lower precision, as a matrix product does."""

from typing import Any

import torch
from torch.autograd import forward_ad

from fmha._call.repeats import SumOverHeads, expansion_of
from fmha._spec.float8 import is_float8
from fmha._spec.geometry import is_expanded
from fmha._spec.validation import check_types


def cast_inputs(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    device_type = query.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return query, key, value
    dtype = torch.get_autocast_dtype(device_type)
    if query.dtype is key.dtype is value.dtype is dtype:  # As a linear layer leaves them.
        return query, key, value
    check_types(query, key, value)
    return _cast(query, dtype), _cast(key, dtype, is_key=True), _cast(value, dtype, is_key=True)


def _cast(tensor: torch.Tensor, dtype: torch.dtype, is_key: bool = False) -> torch.Tensor:
    if tensor.dtype in (dtype, torch.float64) or not tensor.is_floating_point():
        return tensor
    if is_float8(tensor):  # These are codes, which mean nothing without their scale.
        return tensor
    # A plain cast stores an expanded head once for each repeat.
    if not (is_key and is_expanded(tensor)) or torch._C._are_functorch_transforms_active():
        return tensor.to(dtype)
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return _cast_one_head(tensor, dtype)
    if forward_ad._current_level >= 0:
        return tensor.to(dtype)
    if torch.compiler.is_compiling():
        return torch.ops.fmha.cast_expanded(tensor, dtype)
    return _CastExpanded.apply(tensor, dtype)


def _cast_one_head(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor.narrow(-2, 0, 1).to(dtype).expand(tensor.shape)


class _CastExpanded(torch.autograd.Function):
    """Only attention sees the result, so its gradient is observed exactly where the input's is."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        ctx.dtype, ctx.fmha_expansion = tensor.dtype, expansion_of(tensor)
        return _cast_one_head(tensor, dtype)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        if isinstance(grad, SumOverHeads):
            return SumOverHeads(grad.claimed().to(ctx.dtype), grad.shape[-2]), None
        return grad.to(ctx.dtype), None


# Dynamo keeps this operator whole, so that the function inside it meets autograd's own graph.
torch.library.define("fmha::cast_expanded", "(Tensor x, ScalarType dtype) -> Tensor")
torch.library.impl("fmha::cast_expanded", "CompositeImplicitAutograd", _CastExpanded.apply)
