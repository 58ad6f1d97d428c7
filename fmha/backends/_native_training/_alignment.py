"""TMA reads tensors whose address and outer strides are multiples of 16 bytes; we copy others."""

from __future__ import annotations

import functools

import torch

ALIGNMENT_BYTES = 16
_ALIGNMENT_ELEMENTS = 8


@functools.lru_cache(maxsize=1024)
def outer_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    # An axis of one element may have any stride in torch, but not in a tensor map.
    outer = tuple(0 if size == 1 else step for size, step in zip(shape, strides[:-1], strict=False))
    if strides[-1] != 1 or any(step % _ALIGNMENT_ELEMENTS for step in outer):
        return None
    return outer


def readable(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """The tensor or a copy of it, with the strides of all its axes but the last."""
    strides = outer_strides(tensor.shape, tensor.stride())
    if strides is None or tensor.data_ptr() % ALIGNMENT_BYTES:
        return readable(tensor.clone(memory_format=torch.contiguous_format))
    return tensor, strides


def copies(**tensors: torch.Tensor) -> tuple[str, ...]:
    """Which tensors `readable` would copy. They may be on the meta device."""
    return tuple(
        f"{name} (not in aligned runs of {ALIGNMENT_BYTES} bytes)"
        for name, tensor in tensors.items()
        if outer_strides(tensor.shape, tensor.stride()) is None
        or tensor.storage_offset() % _ALIGNMENT_ELEMENTS
    )
