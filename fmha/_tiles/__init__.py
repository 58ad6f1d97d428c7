"""Turns masks into the forms from which kernels learn which tiles to skip.

Nothing here reads a tensor on the host, so a mask may change between replays of a CUDA graph.
Triton does the work on a GPU, and PyTorch elsewhere. Leading axes that are only expanded come back
with size 1.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import torch

from fmha._core import triton_launch
from fmha._core.mask import Ranges, Tiles
from fmha._tiles import pytorch
from fmha._tiles.format import RangeSummary
from fmha._tiles.pytorch import unpack

__all__ = ["RangeSummary", "classify", "summarize", "unpack"]


def classify(dense: torch.Tensor, queries: int, keys: int) -> Tiles:
    """The tiles of a bool mask ``[..., queries|1, keys|1]`` with up to three leading axes."""
    if 0 in dense.stride() or dense.shape[-1] != keys or not queries:
        *leading, rows, _ = _stored_sizes(dense)
        shape = (*leading, min(rows, queries), keys)
        if dense.shape != shape:
            dense = dense[tuple(slice(size) for size in shape[:-1])].expand(shape)
    return _implementation(dense).classify(dense)


def summarize(ranges: Ranges, keys: int) -> RangeSummary:
    """Ranges are cut to ``0:keys`` first, so the summary is in bounds whatever they hold."""
    start, end = ranges
    if start.shape != end.shape:
        start, end = torch.broadcast_tensors(start, end)
    leading = tuple(map(max, _stored_sizes(start)[:-2], _stored_sizes(end)[:-2]))
    if start.shape[:-2] != leading:
        stored = tuple(slice(size) for size in leading)
        start, end = start[stored], end[stored]
    return (_implementation(start, end) if keys else pytorch).summarize(start, end, keys)


def _stored_sizes(x: torch.Tensor) -> list[int]:
    return [size if step else min(size, 1) for size, step in zip(x.shape, x.stride(), strict=True)]


def _implementation(*tensors: torch.Tensor) -> ModuleType:
    first = tensors[0]
    if (
        triton_launch.are_addressable(tensors)
        and triton_launch.has_kernels(first.device)
        and first.numel()
    ):
        return _launcher()
    return pytorch


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("fmha._tiles.launch")
