"""FP8 tensors that carry their scales."""

from collections.abc import Callable
from typing import Any

import torch

_Dequantize = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class ScaledTensor(torch.Tensor):
    """Stands for ``dequant_func(data, scale)``. Operations on it see only the plain data."""

    scale: torch.Tensor
    dequant_func: _Dequantize
    original_dtype: torch.dtype

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(
        cls,
        data: torch.Tensor,
        scale: torch.Tensor,
        dequant_func: _Dequantize,
        original_dtype: torch.dtype,
        require_grad: bool = False,
    ) -> "ScaledTensor":
        tensor = torch.Tensor._make_subclass(cls, data, require_grad)
        tensor.scale, tensor.dequant_func = scale, dequant_func
        tensor.original_dtype = original_dtype
        return tensor

    def dequantize(self) -> torch.Tensor:
        data, scale = self.unpack()
        return self.dequant_func(data.float(), scale).to(self.original_dtype)

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The data and the scale."""
        return self.data, self.scale


def pack_fp8_tensorwise_per_head(
    x: torch.Tensor, scale: torch.Tensor | float, original_dtype: torch.dtype
) -> ScaledTensor:
    """FP8 ``[B, M, H, K]`` that stands for ``x * scale[b, h]``."""
    scale = torch.as_tensor(scale, device=x.device)
    return ScaledTensor(x, scale, _scale_each_head, original_dtype)


def _scale_each_head(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x * scale.expand(x.shape[0], *x.shape[2:-1])[:, None, ..., None]
