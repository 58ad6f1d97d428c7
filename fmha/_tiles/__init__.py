"""Turns masks into the forms from which kernels learn which tiles to skip.

These functions read no tensor on the host, so a mask may change between replays of a CUDA graph.
Triton does the work on a GPU, and PyTorch elsewhere or if its kernels cannot be built. Leading axes
that are only expanded come back with size 1. `pool` builds a mask once, and does read it.
"""

import functools
from typing import Any

import torch

from fmha._spec.mask import Ranges, Tiles
from fmha._spec.memory import are_addressable
from fmha._tiles import launch, pytorch
from fmha._tiles.format import RangeSummary
from fmha._tiles.pytorch import unpack, unpool
from fmha.native import _triton_support

__all__ = ["RangeSummary", "classify", "summarize", "unpack", "unpool"]


def classify(dense: torch.Tensor, queries: int, keys: int) -> Tiles:
    """The tiles of a bool mask ``[..., queries|1, keys|1]`` with up to three leading axes."""
    if 0 in dense.stride() or dense.shape[-1] != keys or not queries:
        *leading, rows, _ = _stored_sizes(dense)
        shape = (*leading, min(rows, queries), keys)
        if dense.shape != shape:
            dense = dense[tuple(slice(size) for size in shape[:-1])].expand(shape)
    return _run("classify", (dense,))


def summarize(ranges: Ranges, keys: int, with_reach: bool = True) -> RangeSummary:
    """Ranges are cut to ``0:keys`` first, so the summary is in bounds whatever they hold."""
    start, end = ranges
    if start.shape != end.shape:
        start, end = torch.broadcast_tensors(start, end)
    leading = tuple(map(max, _stored_sizes(start)[:-2], _stored_sizes(end)[:-2]))
    if start.shape[:-2] != leading:
        stored = tuple(slice(size) for size in leading)
        start, end = start[stored], end[stored]
    if not keys:
        return pytorch.summarize(start, end, keys, with_reach)
    return _run("summarize", (start, end), keys, with_reach)


def _stored_sizes(x: torch.Tensor) -> list[int]:
    return [size if step else min(size, 1) for size, step in zip(x.shape, x.stride(), strict=True)]


def _run(function: str, tensors: tuple[torch.Tensor, ...], *sizes: int) -> Any:
    """Calls the function of that name in the implementation that suits the tensors."""
    found = None
    if are_addressable(tensors) and tensors[0].numel():
        launching = functools.partial(getattr(launch, function), *tensors, *sizes)
        found = _triton_support.attempt("prepares masks", tensors[0].device, launching)
    return found or getattr(pytorch, function)(*tensors, *sizes)
