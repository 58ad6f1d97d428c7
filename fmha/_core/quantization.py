"""The two quantized cache formats. docs/decoding.md describes their bits.

A coefficient word holds a float16 scale, then a float16 shift: ``real = code * scale + shift``.
"""

from __future__ import annotations

import enum

import torch

from fmha._core.problem import Problem

INT4_GROUPS = (1, 2, 4, 8)


class CacheFormat(enum.Enum):
    """The value is the number of elements in a 32-bit word."""

    HALF = 2
    FP8 = 4
    INT4 = 8


def cache_format(problem: Problem) -> CacheFormat:
    if problem.k.dtype != torch.int32:
        return CacheFormat.HALF
    return CacheFormat.INT4 if problem.k_scale_shift is None else CacheFormat.FP8


def fp8_dtype() -> torch.dtype:
    return torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn


def _unpacked(words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The bits of `words` as one axis of `dtype`."""
    return words.resolve_neg().contiguous().view(-1).view(dtype)


def _apply(codes: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """Floating-point `codes` ``[..., n]``, in place, with one of `words` for each ``n``."""
    scale, shift = _unpacked(words, torch.float16).view(*words.shape, 2).split(1, -1)
    return codes.mul_(scale).add_(shift)


def fp8_values(codes: torch.Tensor, words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """``[..., K]`` in float32 or float64, from ``[..., K/4]`` and ``[...]``."""
    elements = _unpacked(codes, fp8_dtype()).view(*words.shape, 4 * codes.shape[-1])
    return _apply(elements.to(dtype), words)


def int4_values(rows: torch.Tensor, groups: int, dtype: torch.dtype) -> torch.Tensor:
    """``[..., K]`` in float32 or float64, from ``[..., groups + K/8]``."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=rows.device)
    codes = (rows[..., groups:, None] >> shifts).bitwise_and_(15).to(dtype)
    return _apply(codes.flatten(-2).unflatten(-1, (groups, -1)), rows[..., :groups]).flatten(-2)


def real_values(rows: torch.Tensor, words: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Some rows of a cache of any format, in `dtype`. Int4 rows have one group."""
    if rows.dtype != torch.int32:
        return rows.to(dtype)
    return int4_values(rows, 1, dtype) if words is None else fp8_values(rows, words, dtype)


def value_size(problem: Problem) -> int:
    """The elements in a row of `real_values` of the problem's values."""
    stored, form = problem.v.shape[-1], cache_format(problem)
    if form is CacheFormat.HALF:
        return stored
    return (stored - (form is CacheFormat.INT4)) * form.value


def cache_reasons(problem: Problem, groups: int = 1) -> list[str]:
    """Why an op that reads int4 rows in `groups` groups cannot read this cache.

    The width of a row does not tell: at head size 64, eight groups are as wide as FP8.
    """
    if cache_format(problem) is not CacheFormat.INT4:
        return []
    size, words = problem.q.shape[-1], problem.k.shape[-1]
    if size % (8 * groups):
        return [
            f"head size is {size}; int4 with NUM_GROUPS={groups} needs a multiple of {8 * groups}"
        ]
    if words == size // 8 + groups:
        return []
    found = words - size // 8
    hint = ""
    if found in INT4_GROUPS:
        hint = f", or a subclass of triton_splitk.FwOp with NUM_GROUPS={found}"
    if words == size // 4:
        hint += ", or, if they are FP8, their coefficients in fp8_scale_shift"
    return [
        f"quantized rows have {words} words; needs {size // 8 + groups} "
        f"(int4, head size {size}, NUM_GROUPS={groups}){hint}"
    ]
