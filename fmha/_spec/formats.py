"""Number formats: those of keys and values, and the dtypes of results.

Keys and values are plain, float8, or quantized into int32 words, as docs/decoding.md describes.
A coefficient word holds a float16 scale, then a float16 shift: ``real = code * scale + shift``.
"""

import enum

import torch

from fmha._spec.float8 import FLOAT8_DTYPES, working_dtype
from fmha._spec.problem import Problem

INT4_GROUPS = (1, 2, 4, 8)
ScaleShift = tuple[torch.Tensor, torch.Tensor]  # The coefficient words of FP8 keys and values.
SCALE_SHIFT_TENSORS = ("k_scale_shift", "v_scale_shift")


class Format(enum.Enum):
    PLAIN = enum.auto()
    FLOAT8 = enum.auto()  # A tensor of a float8 dtype, with scales; see float8.py.
    FP8 = enum.auto()  # In int32 words, as is the next.
    INT4 = enum.auto()

    @property
    def per_word(self) -> int:
        """The elements in 32 bits; for `PLAIN`, of a 16-bit dtype."""
        return {Format.PLAIN: 2, Format.INT4: 8}.get(self, 4)


def is_quantized(x: torch.Tensor) -> bool:
    return x.dtype == torch.int32


def output_size(query: torch.Tensor, value: torch.Tensor) -> int:
    """The head size of the output. A quantized value has the query's."""
    return (query if is_quantized(value) else value).shape[-1]


def output_dtype_of(
    query: torch.dtype, requested: torch.dtype | None, is_partial: bool
) -> torch.dtype:
    return requested or (lse_dtype(query) if is_partial else working_dtype(query))


def kernel_output_dtype(query: torch.dtype, wanted: torch.dtype) -> torch.dtype:
    """Kernels write the query's dtype or float32; any other is a cast of the wider.

    For a float8 query they write either 16-bit dtype.
    """
    if query in FLOAT8_DTYPES:
        return wanted if wanted in (torch.bfloat16, torch.float16) else torch.float32
    return query if query == wanted else lse_dtype(query)


def lse_dtype(query: torch.dtype) -> torch.dtype:
    """Also the dtype in which scores are computed and sums are kept."""
    return torch.float64 if query == torch.float64 else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def format_of(problem: Problem) -> Format:
    if not is_quantized(problem.k):
        return Format.PLAIN if problem.k_scale is None else Format.FLOAT8
    return Format.INT4 if problem.k_scale_shift is None else Format.FP8


def fp8_dtype() -> torch.dtype:
    return torch.float8_e4m3fnuz if torch.version.hip else torch.float8_e4m3fn


def _unpacked(words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The bits of `words` as one axis of `dtype`."""
    return words.resolve_neg().contiguous().view(-1).view(dtype)


def _apply(codes: torch.Tensor, words: torch.Tensor) -> torch.Tensor:
    """Floating-point `codes` ``[..., n]``, with one of `words` for each ``n``."""
    scale, shift = _unpacked(words, torch.float16).view(*words.shape, 2).split(1, -1)
    return torch.addcmul(shift, codes, scale)


def fp8_values(codes: torch.Tensor, words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """``[..., K]`` in float32 or float64, from ``[..., K/4]`` and ``[...]``."""
    elements = _unpacked(codes, fp8_dtype()).view(*words.shape, 4 * codes.shape[-1])
    return _apply(elements.to(dtype), words)


def int4_values(rows: torch.Tensor, groups: int, dtype: torch.dtype) -> torch.Tensor:
    """``[..., K]`` in float32 or float64, from ``[..., groups + K/8]``."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=rows.device)
    codes = (rows[..., groups:, None] >> shifts & 15).to(dtype)
    return _apply(codes.flatten(-2).unflatten(-1, (groups, -1)), rows[..., :groups]).flatten(-2)


def real_values(rows: torch.Tensor, words: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
    """Some rows of a cache of any format, in `dtype`. Int4 rows have one group."""
    if not is_quantized(rows):
        return rows.to(dtype)
    return int4_values(rows, 1, dtype) if words is None else fp8_values(rows, words, dtype)


def check_scale_shift(
    words: object, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> None:
    """The coefficient words of an FP8 cache, given tensors that passed `check_tensors`."""
    if not isinstance(words, (tuple, list)) or len(words) != 2:
        raise TypeError(
            f"fp8_scale_shift must be a pair of tensors, the key's and the value's, not "
            f"{type(words).__name__}."
        )
    if not is_quantized(key) or 4 * key.shape[-1] != query.shape[-1]:
        raise ValueError(
            f"With fp8_scale_shift, key and value must be int32 with a quarter of the query's head "
            f"size, {query.shape[-1]}, but are {key.dtype} with {key.shape[-1]}. Use quantize_fp8."
        )
    for name, codes, x in (("key", key, words[0]), ("value", value, words[1])):
        if not isinstance(x, torch.Tensor):
            raise ValueError(f"The {name}'s fp8_scale_shift is {x!r:.50}; both must be tensors.")
        if x.dtype != torch.int32 or x.shape != codes.shape[:-1] or x.device != codes.device:
            raise ValueError(
                f"The {name}'s fp8_scale_shift is {x.dtype} {list(x.shape)} on {x.device}; it must "
                f"be torch.int32 {list(codes.shape[:-1])} on {codes.device}, as from quantize_fp8."
            )


def cache_reasons(problem: Problem, groups: int = 1) -> list[str]:
    """Why an op that reads int4 rows in `groups` groups cannot read this cache.

    The width of a row does not tell: at head size 64, eight groups are as wide as FP8.
    """
    if format_of(problem) is not Format.INT4:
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
