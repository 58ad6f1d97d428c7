"""FP8 tensors that carry their scales."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from fmha._spec.float8 import is_float8, refuse_gradient

_Dequantize = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class ScaledTensor(torch.Tensor):
    """Stands for ``dequant_func(data, scale)``. Operations on it see only the plain data."""

    scale: torch.Tensor
    dequant_func: _Dequantize
    original_dtype: torch.dtype
    _codes: torch.Tensor  # Its own memory as a plain tensor, which a compiled graph can take.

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
        tensor.original_dtype, tensor._codes = original_dtype, data.detach()
        return tensor

    def dequantize(self) -> torch.Tensor:
        data, scale = self.unpack()
        return self.dequant_func(data.float(), scale).to(self.original_dtype)

    def unpack(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The data and the scale."""
        return self._codes, self.scale


def pack_fp8_tensorwise_per_head(
    x: torch.Tensor, scale: torch.Tensor | float, original_dtype: torch.dtype
) -> ScaledTensor:
    """FP8 ``[B, M, H, K]`` that stands for ``x * scale[b, h]``."""
    scale = torch.as_tensor(scale, device=x.device)
    return ScaledTensor(x, scale, _scale_each_head, original_dtype)


def _scale_each_head(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x * _by_head(x, scale)[..., None]


def _by_head(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return scale.expand(x.shape[0], *x.shape[2:-1])[:, None]


def is_any_scaled(query: object, key: object, value: object) -> bool:
    return any(isinstance(x, ScaledTensor) for x in (query, key, value))


def dequantized(x: torch.Tensor) -> torch.Tensor:
    """Any tensor as the values that it stands for."""
    if not isinstance(x, ScaledTensor):
        return x
    _check_untrained(x)
    return x.dequantize()


def unpacked(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    output_dtype: torch.dtype | None,
    keywords: Mapping[str, Any] | None,
    is_partial: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.dtype | None, dict[str, Any]]:
    """The same arguments without a `ScaledTensor`.

    Codes stay codes where a call can state their scales. Any other is dequantized.
    """
    has_codes = _has_codes(key) and _has_codes(value) and key.dtype == value.dtype
    keeps = {"q": has_codes and _has_codes(query) and query.dtype == key.dtype}
    keeps |= {"k": has_codes, "v": has_codes}
    tensors, keywords = {"q": query, "k": key, "v": value}, dict(keywords or {})
    for name, x in list(tensors.items()):
        if not isinstance(x, ScaledTensor):
            continue
        if keywords.get(f"{name}_scale") is not None:
            raise ValueError(
                f"{name}_scale is given for a ScaledTensor, which has its own. Leave it out."
            )
        if keeps[name]:
            _check_untrained(x)
            tensors[name], scale = x.unpack()
            keywords[f"{name}_scale"] = _by_head(tensors[name], scale.float())
        else:
            tensors[name] = dequantized(x)
    if isinstance(query, ScaledTensor) and keeps["q"] and not is_partial:
        output_dtype = output_dtype or query.original_dtype
    return tensors["q"], tensors["k"], tensors["v"], output_dtype, keywords


def _has_codes(x: torch.Tensor) -> bool:
    return is_float8(x) and (not isinstance(x, ScaledTensor) or x.dequant_func is _scale_each_head)


def _check_untrained(x: ScaledTensor) -> None:
    if x.requires_grad and torch.is_grad_enabled():
        refuse_gradient(x.dtype)
