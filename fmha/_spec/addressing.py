"""How a kernel finds a tensor's elements: from an address and strides, which must be aligned."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmha._spec.memory import are_plain

VECTOR_BYTES = 16  # The widest load, and the most alignment that any kernel asks for.
VECTOR = 8  # That many elements of a 16-bit dtype.


class Operand(NamedTuple):
    """A tensor without its memory. In a plan, it stands for the call's tensor of that name."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_aligned: bool = True  # Its address is a multiple of `VECTOR_BYTES`.

    @staticmethod
    def of(name: str, x: torch.Tensor) -> "Operand":
        return Operand(name, x.shape, x.stride(), x.dtype, not address(x) % VECTOR_BYTES)

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, with 0 for an axis of one element, to which torch may give any."""
        return tuple(
            [n if size > 1 else 0 for size, n in zip(self.shape, self.strides, strict=True)]
        )


def steps(x: torch.Tensor) -> tuple[int, ...]:
    """As `Operand.steps`."""
    return Operand("", x.shape, x.stride(), x.dtype).steps


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def address(x: torch.Tensor) -> int:
    """For a tensor without memory, as `explain` may be given, its offset into an aligned block."""
    has_memory = not x.is_meta and are_plain((x,))
    return x.data_ptr() if has_memory else int(x.storage_offset()) * x.itemsize


def is_readable(x: torch.Tensor, vector: int = VECTOR) -> bool:
    """Whether rows are contiguous, and all start where `vector` elements can be loaded at once."""
    *outer, last = steps(x)
    return (
        (last == 1 or x.shape[-1] == 1)
        and not math.gcd(*outer) % vector
        and not address(x) % min(vector * x.itemsize, VECTOR_BYTES)
    )


def contiguous_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """A view in which expanded axes have size 1."""
    for axis, stride in enumerate(tensor.stride()):
        if stride == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor
