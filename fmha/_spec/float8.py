"""Caches of a float8 dtype, which names their format: ``real = code * scale``.

Dynamo traces the checks.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fmha._spec.constants import constant
from fmha._spec.memory import is_intercepted
from fmha._spec.scalars import python_number

Tensor = torch.Tensor
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
SCALE_TENSORS = ("k_scale", "v_scale")
Scale = float | Tensor
_LARGEST = torch.finfo(torch.float32).max


def is_float8(x: Tensor) -> bool:
    return x.dtype in FLOAT8_DTYPES


def is_scaled(query: Tensor, key: Tensor) -> bool:
    """Whether the call has a float8 cache. One that is float8 throughout is another op's affair."""
    return key.dtype in FLOAT8_DTYPES and query.dtype not in FLOAT8_DTYPES


def moved(x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """``move(x)``, on the bytes of float8 codes, for which torch lacks many kernels."""
    return move(x.view(torch.uint8)).view(x.dtype) if is_float8(x) else move(x)


def check_is_scaled(name: str, query: Tensor, key: Tensor) -> None:
    if not is_scaled(query, key):
        raise ValueError(
            f"{name} is for a float8 key and value under a wider query, but key is {key.dtype} and "
            f"query {query.dtype}. Leave it out."
        )


def check_scale(name: str, scale: object, cache: Tensor) -> None:
    if not isinstance(scale, Tensor):
        check_number(name, python_number(scale))
        return
    is_at_hand = scale.device == cache.device or _is_host_number(scale)
    if not (scale.is_floating_point() and is_at_hand and scale.layout == torch.strided):
        raise ValueError(
            f"{name} is {scale.dtype} on {scale.device}; it must be a number, or a dense "
            f"floating-point tensor on the cache's device, {cache.device}."
        )
    rows, shape = cache.shape[:-1], broadcast_shape(scale.shape, cache.shape)
    forms = f"a number, {list(rows[2:] or (1,))} for its heads, or what broadcasts to {list(rows)}"
    if len(shape) != len(rows):
        raise ValueError(
            f"{name} is {list(scale.shape)}, but a cache of {list(cache.shape)} needs {forms} and "
            "has that rank."
        )
    for axis, size in enumerate(shape):
        if size != 1 and size != rows[axis]:
            raise ValueError(
                f"{name} is {list(scale.shape)}, which has {size} entries for axis {axis} of a "
                f"cache of {list(cache.shape)}. It must be {forms}."
            )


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
