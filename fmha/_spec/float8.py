"""Tensors of a float8 dtype, which names their format: ``real = code * scale``.

Dynamo traces the checks.
"""

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import torch

from fmha._spec.constants import constant
from fmha._spec.memory import is_intercepted
from fmha._spec.scalars import python_number

Tensor = torch.Tensor
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
WIDE_DTYPE = torch.bfloat16  # It holds every code exactly, and has the range of any scale.
SCALE_TENSORS = ("k_scale", "v_scale")
ALL_SCALES = ("q_scale", *SCALE_TENSORS)
OPTIONS = ("scale_block", "precision")  # The keywords that are no tensors.
Scale = float | Tensor
Precision = Literal["fp8"]
_LARGEST = torch.finfo(torch.float32).max


def is_float8(x: Tensor) -> bool:
    return x.dtype in FLOAT8_DTYPES


def working_dtype(query: torch.dtype) -> torch.dtype:
    """What stands for the query's dtype in an output or a bias."""
    return WIDE_DTYPE if query in FLOAT8_DTYPES else query


def moved(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """``move(x)``, on the bytes of float8 codes, for which torch lacks many kernels."""
    return move(x.view(torch.uint8)).view(x.dtype) if is_float8(x) else move(x)


def check_is_scaled(name: str, query: Tensor, key: Tensor) -> None:
    if name == "q_scale" and not is_float8(query):
        raise ValueError(
            f"q_scale is for a float8 query, but query is {query.dtype}. Leave it out; to have "
            "wider inputs quantized, pass precision='fp8'."
        )
    if name != "q_scale" and not is_float8(key):
        raise ValueError(
            f"{name} is for a float8 key and value, but key is {key.dtype}. Leave it out."
        )


def checked_option(name: str, given: Any) -> Any:
    """One of `OPTIONS` that is not None, as a `Request` holds it."""
    if name == "precision":
        if not isinstance(given, str) or given != "fp8":
            raise ValueError(f"precision is {given!r}; it must be 'fp8', or None for the inputs'.")
        return given
    is_integer = isinstance(number := python_number(given), (int, torch.SymInt))
    if not is_integer or isinstance(number, bool) or number < 1:
        raise ValueError(
            f"scale_block is {given!r}; it must be the number of tokens that share a scale, an "
            "integer of at least 1, or None."
        )
    return operator.index(number)  # A graph takes it as a constant.


def check_block(block: int | None, query: Tensor, key: Tensor, page_size: int) -> None:
    if block is None:
        return
    check_is_scaled("scale_block", query, key)
    if page_size:
        raise ValueError(
            f"scale_block is {block}, but the mask is paged. Leave it out: with key and value as "
            "[pages, page_size, ...], a scale of [pages, 1, ...] has an entry for each page."
        )


def refuse_gradient(dtype: torch.dtype) -> NoReturn:
    raise NotImplementedError(
        f"A gradient is needed, but query, key and value are {dtype}, which has no backward. Call "
        "under torch.no_grad(), or train on 16-bit inputs with precision='fp8'."
    )


def check_scale(name: str, scale: object, cache: Tensor, block: int | None = None) -> None:
    """`cache` is the tensor that it scales, which may be the query too."""
    owner = "query" if name == "q_scale" else "key" if name == "k_scale" else "value"
    if not isinstance(scale, Tensor):
        check_number(name, python_number(scale))
        return
    is_at_hand = scale.device == cache.device or _is_host_number(scale)
    if not (scale.is_floating_point() and is_at_hand and scale.layout == torch.strided):
        raise ValueError(
            f"{name} is {scale.dtype} on {scale.device}; it must be a number, or a dense "
            f"floating-point tensor on the {owner}'s device, {cache.device}."
        )
    rows, shape = cache.shape[:-1], broadcast_shape(scale.shape, cache.shape)
    forms = f"a number, {list(rows[2:] or (1,))} for its heads, or what broadcasts to {list(rows)}"
    if len(shape) != len(rows):
        raise ValueError(
            f"{name} is {list(scale.shape)}, but a {owner} of {list(cache.shape)} needs {forms} "
            "and has that rank."
        )
    for axis, size in enumerate(shape):
        is_blocks = axis == 1 and block is not None and size == (rows[1] + block - 1) // block
        if size != 1 and size != rows[axis] and not is_blocks:
            raise ValueError(
                f"{name} is {list(scale.shape)}, which has {size} entries for axis {axis} of a "
                f"{owner} of {list(cache.shape)}. It must be {forms}."
                f"{_block_hint(rows[1], block) if axis == 1 else ''}"
            )


def _block_hint(rows: int, block: int | None) -> str:
    if block is None:
        return " For one entry to a block of tokens, pass scale_block."
    return f" With scale_block={block}, axis 1 may have {(rows + block - 1) // block} entries."


def check_is_number(name: str, number: object) -> None:
    if not isinstance(number, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, a tensor or None, not {type(number).__name__}.")


def check_number(name: str, number: Any) -> None:
    check_is_number(name, number)
    if not -_LARGEST <= number <= _LARGEST:
        raise ValueError(f"{name} must be finite in float32, not {number}.")


def broadcast_shape(scale: Sequence[int], cache: Sequence[int]) -> tuple[int, ...]:
    """A scale's shape in the rank of the cache's rows, or as it is if it fits no form."""
    heads = tuple(cache[2:-1])
    if len(scale) < len(cache) - 1 and math.prod(scale) == 1:
        return (1,) * (len(cache) - 1)
    if len(scale) == len(heads):
        return (1, 1, *scale)
    if len(scale) == 1 and len(heads) == 2:
        return (1, 1, *heads) if scale[0] == heads[0] * heads[1] else (1, 1, scale[0], 1)
    return tuple(scale)


def broadcastable(scale: Tensor, cache: Sequence[int]) -> Tensor:
    """A view of a checked scale that broadcasts to the rows of a cache of this shape."""
    return scale.reshape(broadcast_shape(scale.shape, cache))


def by_row(scale: Tensor, rows: int, block: int | None) -> Tensor:
    """A `broadcastable` scale, with an entry for each row if it had one for each block."""
    if block is None or scale.ndim == 0 or scale.shape[1] == 1 or scale.shape[1] == rows:
        return scale
    return scale.index_select(1, torch.arange(rows, device=scale.device) // block)


def varies_within_group(scale: Tensor, cache: Sequence[int]) -> bool:
    """Whether the repeats of an expanded head could have different scales."""
    scale = broadcastable(scale, cache)
    return len(cache) > 3 and scale.shape[-1] > 1 and scale.stride(-1) != 0


def on_device(name: str, scale: Any, device: torch.device) -> Tensor:
    """Any scale as a tensor where kernels can read it. Only a number's value is checked."""
    if isinstance(scale, Tensor):
        # A compiled graph passes its numbers in float64.
        if not _is_host_number(scale) or (device.type == "cpu" and scale.dtype != torch.float64):
            return scale
        if is_intercepted() or (scale.requires_grad and torch.is_grad_enabled()):
            return scale.to(device)
        scale = scale.item()
    elif type(scale) is not float:
        check_number(name, scale := python_number(scale))
    if not -_LARGEST <= scale <= _LARGEST:
        check_number(name, scale)
    return constant(name, float(scale), device)


def _is_host_number(scale: Tensor) -> bool:
    return scale.is_cpu and scale.numel() == 1 and scale.is_floating_point()
