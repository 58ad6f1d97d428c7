"""Converts keys and values to and from the quantized caches. docs/decoding.md has the formats.

Rows are independent, so new tokens are quantized alone and written into the cache. Nothing here
waits for the device, and all of it can be captured in a CUDA graph.
"""

import operator

import torch

from fmha._append.quantize import fp8_words, int4_words
from fmha._spec.formats import INT4_GROUPS, fp8_values, int4_values, lse_dtype

Tensor = torch.Tensor


def quantize_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Keys or values ``[..., K]`` as int32 codes ``[..., K/4]`` and coefficients ``[...]``.

    Pass the codes as the key or value, and the coefficients in ``fp8_scale_shift``. Magnitudes must
    fit float16.
    """
    return fp8_words(_rows(x, multiple=4))


def dequantize_fp8(
    codes: Tensor, scale_shift: Tensor, dtype: torch.dtype = torch.float32
) -> Tensor:
    """The ``[..., K]`` numbers that the results of `quantize_fp8` stand for."""
    _check_words("codes", codes, "quantize_fp8")
    _check_words("scale_shift", scale_shift, "quantize_fp8", least_rank=0)
    if scale_shift.shape != codes.shape[:-1] or scale_shift.device != codes.device:
        raise ValueError(
            f"scale_shift is {list(scale_shift.shape)} on {scale_shift.device}; it must be "
            f"{list(codes.shape[:-1])} on {codes.device}, one word for each row of codes."
        )
    return fp8_values(codes, scale_shift, _wide(dtype)).to(dtype)


def quantize_int4(x: Tensor, groups: int = 1) -> Tensor:
    """Keys or values ``[..., K]`` as int32 ``[..., groups + K/8]``, to pass in their place.

    Each of a row's `groups` has its own scale and shift. More than one needs a subclass of
    `triton_splitk.FwOp` with that ``NUM_GROUPS``. Magnitudes must fit float16.
    """
    groups = _checked_groups(groups)
    return int4_words(_rows(x, multiple=8 * groups), groups)


def dequantize_int4(rows: Tensor, dtype: torch.dtype = torch.float32, groups: int = 1) -> Tensor:
    """The ``[..., K]`` numbers that the result of `quantize_int4` stands for."""
    groups = _checked_groups(groups)
    _check_words("rows", rows, "quantize_int4")
    if rows.shape[-1] <= groups or rows.shape[-1] % groups:
        raise ValueError(
            f"rows has {rows.shape[-1]} words in its last axis, which cannot be groups={groups} "
            "coefficients and their codes. Pass the groups that quantize_int4 was given."
        )
    return int4_values(rows, groups, _wide(dtype)).to(dtype)


def _rows(x: Tensor, multiple: int) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}.")
    if not x.is_floating_point() or x.ndim == 0 or x.shape[-1] == 0 or x.shape[-1] % multiple:
        raise ValueError(
            f"x is {x.dtype} {list(x.shape)}; it must be floating point, with a head size (last "
            f"axis) that is a multiple of {multiple}."
        )
    return x.detach().float()


def _checked_groups(groups: int) -> int:
    """Any integer, such as NumPy's, as Python's."""
    try:
        count = operator.index(groups)
    except TypeError:
        count = 0
    if count not in INT4_GROUPS:
        raise ValueError(f"groups is {groups!r}; it must be one of {INT4_GROUPS}.")
    return count


def _check_words(name: str, words: Tensor, maker: str, least_rank: int = 1) -> None:
    if not isinstance(words, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(words).__name__}.")
    if words.dtype != torch.int32 or words.ndim < least_rank:
        raise ValueError(
            f"{name} is {words.dtype} {list(words.shape)}; pass the int32 result of {maker}."
        )


def _wide(dtype: torch.dtype) -> torch.dtype:
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating-point dtype, not {dtype!r}.")
    return lse_dtype(dtype)
