"""The quantized formats of a cache, from float32 rows ``[..., K]``, in plain PyTorch."""

import torch

from fmha._spec.formats import fp8_dtype

Tensor = torch.Tensor

LARGEST_NIBBLE = 15
SMALLEST_FLOAT16 = 2.0**-24
ROUND_UP = 1 + 2.0**-10  # Outweighs the rounding of a scale to float16.


def float8_codes(rows: Tensor, scale: Tensor | float, dtype: torch.dtype) -> Tensor:
    """Values past the range saturate."""
    largest = torch.finfo(dtype).max
    return (rows / scale).clamp_(-largest, largest).to(dtype)


def least_scale(dtype: torch.dtype) -> float:
    """That of a row of zeros, which is divided by it in float32."""
    return max(torch.finfo(dtype).smallest_normal, torch.finfo(torch.float32).smallest_normal)


def fp8_words(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Codes ``[..., K/4]`` and coefficients ``[...]``."""
    scale = _float16_scale(rows.abs().amax(-1, keepdim=True) / torch.finfo(fp8_dtype()).max)
    codes = float8_codes(rows, scale, fp8_dtype())
    return _as_words(codes), _coefficients(scale, torch.zeros_like(scale))


def int4_words(rows: Tensor, groups: int) -> Tensor:
    """``[..., groups + K/8]``."""
    rows = rows.unflatten(-1, (groups, -1))
    shift = rows.amin(-1, keepdim=True).half()
    scale = _float16_scale((rows.amax(-1, keepdim=True) - shift) / LARGEST_NIBBLE)
    nibbles = ((rows - shift) / scale).round_().clamp_(0, LARGEST_NIBBLE).to(torch.uint8)
    even, odd = nibbles.flatten(-2).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.cat([_coefficients(scale, shift), _as_words(even | odd << 4)], -1)


def _float16_scale(exact: Tensor) -> Tensor:
    """No smaller than `exact`, so that no code is clipped, and never zero."""
    return (exact.clamp(min=0) * ROUND_UP + SMALLEST_FLOAT16).half()


def _as_words(x: Tensor) -> Tensor:
    words = x.contiguous().view(-1).view(torch.int32)
    return words.view(*x.shape[:-1], x.shape[-1] * x.itemsize // 4)


def _coefficients(scale: Tensor, shift: Tensor) -> Tensor:
    return _as_words(torch.cat([scale, shift], -1)).squeeze(-1)
