"""The part of a call that is done every time: its tensors by name, and the settings to plan with.

A plan is a function of `Settings` and the tensors' descriptions alone, so it is made once.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from fmha import _tiles
from fmha._core.mask import Band, MaskPart
from fmha._core.problem import Problem
from fmha._core.target import Target
from fmha.backends.triton._arguments import ALIGNMENT

Tensors = dict[str, torch.Tensor]


class Operand(NamedTuple):
    """A tensor without its memory. It stands for the pointer in a plan."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


Operands = dict[str, Operand]


class Settings(NamedTuple):
    target: Target
    scale: float
    p: float
    softcap: float | None
    band: Band | None
    layout: MaskPart | None
    max_keys: int  # Of a sequence, where the tensors do not show it.
    page_size: int
    aligned_bias: bool
    allows_tf32: bool
    out_dtype: torch.dtype
    deterministic: bool
    needs_bias_grad: bool


def describe(tensors: Tensors) -> tuple[tuple[object, ...], ...]:
    """The fields of each tensor's `Operand`; plain tuples are quicker to build."""
    return tuple([(name, x.shape, x.stride(), x.dtype) for name, x in tensors.items()])


def _is_aligned(tensor: torch.Tensor) -> bool:
    """Whether the last axis is contiguous and made of whole, aligned vectors."""
    shape = tensor.shape
    if shape[-1] % ALIGNMENT or tensor.data_ptr() % 16:
        return False
    if tensor.is_contiguous():
        return True
    *outer, last = tensor.stride()
    return last == 1 and all(x % ALIGNMENT == 0 or shape[i] == 1 for i, x in enumerate(outer))


def copy_reason(tensor: torch.Tensor) -> str | None:
    """Why `readable` would copy the tensor. It may be on the meta device."""
    if tensor.shape[-1] % ALIGNMENT:
        return f"its head size {tensor.shape[-1]} is padded to a multiple of {ALIGNMENT}"
    if tensor.stride(-1) != 1:
        return f"its last stride is {tensor.stride(-1)}, not 1"
    if not _is_aligned(tensor):
        return f"its start or a stride is not a multiple of {ALIGNMENT} elements"
    return None


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy that kernels can read, its head vectors padded with zeros."""
    if _is_aligned(tensor):
        return tensor
    *outer, size = tensor.shape
    if size % ALIGNMENT == 0:
        return tensor.clone(memory_format=torch.contiguous_format)
    padded = tensor.new_zeros(*outer, size + -size % ALIGNMENT)
    padded[..., :size] = tensor
    return padded


def trimmed(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undoes, on a result, the padding that `readable` gave to `like`."""
    size = like.shape[-1]
    return tensor[..., :size].contiguous() if size % ALIGNMENT else tensor


def _sparse_tensors(problem: Problem) -> Tensors:
    mask, queries, keys = problem.mask, problem.q.shape[1], problem.k.shape[1]
    tiles = mask.tiles if mask.dense is None else _tiles.classify(mask.dense, queries, keys)
    tensors = {} if tiles is None else tiles._asdict()
    if mask.ranges is not None:
        bounds, reach = _tiles.summarize(mask.ranges, keys)
        tensors.update(mask.ranges._asdict(), bounds=bounds.flatten(-2), reach=reach)
    return tensors


def allows_tf32(dtype: torch.dtype) -> bool:
    return dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


def gather(
    problem: Problem, target: Target, needs_bias_grad: bool = False
) -> tuple[Settings, Tensors]:
    """What the forward and the backward both read."""
    mask = problem.mask
    layout, bias = mask.layout, mask.bias
    tensors = {"q": readable(problem.q), "k": readable(problem.k), "v": readable(problem.v)}
    if layout is not None:
        for name in "q_start", "k_start", "k_len", "pages":
            if (tensor := getattr(layout, name)) is not None:
                tensors[name] = tensor
    if mask.dense is not None or mask.tiles is not None or mask.ranges is not None:
        tensors |= _sparse_tensors(problem)
    if bias is not None:
        tensors["bias"] = bias
    if problem.alibi_slopes is not None:
        tensors["slopes"] = problem.alibi_slopes
    if problem.seed is not None:
        tensors["seed"] = problem.seed
    settings = Settings(
        target,
        problem.scale,
        problem.p,
        problem.softcap,
        mask.band,
        None if layout is None else layout.kind,
        0 if layout is None or layout.k_len is None else layout.max_k,
        0 if layout is None else layout.page_size,
        bias is not None and _is_aligned(bias),
        allows_tf32(problem.q.dtype),
        problem.out_dtype,
        problem.deterministic,
        needs_bias_grad,
    )
    return settings, tensors
