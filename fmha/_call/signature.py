"""When two calls may share a plan. A signature is a key to look up and a guard to pass."""

import functools
import math
import operator
from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch

from fmha._spec.addressing import VECTOR, VECTOR_BYTES
from fmha._spec.extents import FEW_QUERIES, rough_length
from fmha._spec.memory import are_addressable
from fmha._spec.problem import Tensors
from fmha._spec.request import HEADS_FIRST

Tensor = torch.Tensor
Guard = Callable[..., bool]  # Of a call's tensors.
_FLOAT32 = torch.float32
# In bytes. A view of no memory has its offset as its address, and real ones are mostly higher.
_LARGEST_OFFSET = 2**40
# The settings that a plan may depend on. torch's public functions for them take longer.
_is_deterministic = torch._C._get_deterministic_algorithms
matmul_precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
_address, _offset, _shape = Tensor.data_ptr, Tensor.storage_offset, operator.attrgetter("shape")
_misalignment, _is_nested = VECTOR_BYTES.__rmod__, operator.attrgetter("is_nested")
_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards


def key_of(options: Hashable, tensors: Tensors) -> Any:
    """What a guard does not check, and then the shapes, which spread signatures over keys.

    None if a tensor has no memory. It raises for a nested one, on which a guard would abort.
    Whatever else makes one not plain fails the guard.
    """
    q, values = tensors["q"], tensors.values()
    addresses = [*map(_address, values)]
    is_low = (lowest := min(addresses)) < _LARGEST_OFFSET
    if is_low and lowest <= 16 * max(map(_offset, values)) and not are_addressable(values):
        return None
    precision = q.dtype is _FLOAT32 and q.is_cuda and matmul_precision()
    rest = options, _is_deterministic(), precision, *tensors, *map(_misalignment, addresses)
    return rest, *map(_shape, values)


def is_usual(tensors: Collection[Tensor]) -> bool:
    """Whether a key would have nothing to say of addresses or determinism, and would not raise."""
    try:
        addresses = [*map(_address, tensors)]
    except RuntimeError:
        return False
    if any(map(_is_nested, tensors)):
        return False
    is_aligned = math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
    return is_aligned and min(addresses) >= _LARGEST_OFFSET and not _is_deterministic()


def guard_of(tensors: Collection[Tensor], sizes: Any = None, strides: Any = None) -> Guard:
    """As torch.compile checks its inputs: class, dispatch keys, dtype, device, shape, strides and
    requires_grad. In `sizes` and `strides`, a list for each tensor, None allows any number.
    """
    if len(set(map(id, tensors))) == len(tensors):
        return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    # That refuses a tensor which it is given twice.
    each = [
        _TensorGuards(
            x,
            dynamic_dims_sizes=sizes and [sizes[i]],
            dynamic_dims_strides=strides and [strides[i]],
        )
        for i, x in enumerate(tensors)
    ]
    return lambda *given: all(map(_TensorGuards.check, each, given))


def rough_key_of(key: tuple[Any, ...], tensors: Tensors, axes: int) -> tuple[Any, ...] | None:
    """What steps of decoding have in common while a cache grows by less than an eighth.

    That leaves out the length and the strides of the batch and the groups. The plan reads those in
    each call. They must stay aligned, and zero where they were.
    """
    (axis, other), k, v = _length_and_groups(axes), tensors["k"], tensors["v"]
    if k.ndim < 4 or tensors["q"].shape[axis] > FEW_QUERIES:
        return None
    keys, k_strides, v_strides = k.shape[axis], k.stride(), v.stride()
    a, b, c, d = k_strides[0], k_strides[other], v_strides[0], v_strides[other]
    if keys < 2 or keys != v.shape[axis] or (a | b | c | d) % VECTOR:
        return None
    return key[:2], rough_length(keys), not a, not b, not c, not d


def guard_for_any_length(tensors: Tensors, axes: int) -> Guard:
    """It leaves to the rough key what that speaks of."""
    axis, other = _length_and_groups(axes)
    sizes: dict[str, Any] = {name: list(x.shape) for name, x in tensors.items()}
    strides: dict[str, Any] = {name: list(x.stride()) for name, x in tensors.items()}
    for name in "kv":
        sizes[name][axis] = strides[name][0] = strides[name][other] = None
    return guard_of(tensors.values(), [*sizes.values()], [*strides.values()])


def _length_and_groups(axes: int) -> tuple[int, int]:
    return (2, 1) if axes >= HEADS_FIRST else (1, 2)
