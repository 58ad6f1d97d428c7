"""Turns a problem into the arguments of a launch. Reads shapes and strides, never values."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from fmha._core.decoding import Extents, longest_sequence
from fmha._core.mask import MaskPart
from fmha._core.problem import Problem
from fmha._core.quantization import CacheFormat, cache_format
from fmha._core.target import Target
from fmha.backends._native_decoder import _variants
from fmha.backends._native_decoder._params import DecodeProblem, Strides
from fmha.backends._native_decoder._variants import Variant

# A second kernel costs as much as reading this many tiles in one block.
_TILES_NOT_WORTH_CUTTING = 3
_WORD = 4
_MAX_ROW_STRIDE = 2**31 - 1
_NAMES = {"q": "query", "k": "key", "v": "value"}


class Plan(NamedTuple):
    variant: Variant
    sizes: DecodeProblem
    workspace_words: int


def _is_readable(tensor: torch.Tensor, address: int, alignment: int) -> bool:
    return address % alignment == 0 and _strides_fit(
        tensor.shape, tensor.stride(), tensor.itemsize, alignment
    )


@functools.lru_cache(maxsize=1024)
def _strides_fit(
    shape: torch.Size, strides: tuple[int, ...], itemsize: int, alignment: int
) -> bool:
    *outer, last = (step * itemsize * (size > 1) for size, step in zip(shape, strides, strict=True))
    return last == itemsize and math.gcd(*outer) % alignment == 0 and outer[1] <= _MAX_ROW_STRIDE


def _read_tensors(problem: Problem) -> Iterator[tuple[str, torch.Tensor, int]]:
    """Each field that the kernel reads in place, and the alignment of its rows in bytes."""
    cache = _WORD if cache_format(problem) is CacheFormat.INT4 else 16
    yield "q", problem.q, _WORD
    yield "k", problem.k, cache
    yield "v", problem.v, cache


def copies(problem: Problem) -> tuple[str, ...]:
    return tuple(
        f"{_NAMES[field]}: its rows are not contiguous and {alignment}-byte aligned"
        for field, x, alignment in _read_tensors(problem)
        if not _is_readable(x, int(x.storage_offset()) * x.itemsize, alignment)
    )


def readable(problem: Problem) -> Problem:
    """The problem, with a copy of each tensor that the kernel cannot read in place."""
    for field, x, alignment in _read_tensors(problem):
        if not _is_readable(x, x.data_ptr(), alignment):
            copy: Any = x.clone(memory_format=torch.contiguous_format)
            problem = problem._replace(**{field: copy})
    return problem


def _has_slopes_by_sequence(problem: Problem) -> bool:
    return problem.alibi_slopes is not None and problem.alibi_slopes.shape[0] > 1


def signature(problem: Problem) -> tuple[Any, ...]:
    """All that `plan` depends on."""
    q, k, v, mask = problem[:4]
    layout, k_words, v_words = mask.layout, problem.k_scale_shift, problem.v_scale_shift
    # fmt: off
    return (
        q.shape, q.stride(), q.dtype, q.get_device(), k.shape, k.stride(), k.dtype, v.stride(),
        layout and (layout.q_start.shape, layout.max_q, layout.max_k, layout.page_size),
        layout and (layout.kind is MaskPart.PADDED, layout.pages is None or layout.pages.shape),
        k_words is not None and k_words.stride(), v_words is not None and v_words.stride(),
        mask.band, problem.scale, problem.softcap, problem.out_dtype,
        _has_slopes_by_sequence(problem),
    )
    # fmt: on


def _byte_strides(tensor: torch.Tensor) -> list[int]:
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride * tensor.itemsize if size > 1 else 0 for size, stride in pairs]


def _strides(tensor: torch.Tensor | None) -> Strides:
    batch, row, group = (0, 0, 0) if tensor is None else _byte_strides(tensor)[:3]
    return batch, row, group


def variant_of(problem: Problem, target: Target) -> Variant:
    return _variants.choose(problem.q.dtype, cache_format(problem), problem.q.shape[-1], target)


def plan(problem: Problem, target: Target, variant: Variant, splits: int | None) -> Plan:
    q, k, v = problem.q, problem.k, problem.v
    batch, queries, groups, heads, head_size = q.shape
    layout, extents = problem.mask.layout, Extents.of(problem)
    sequences, rows = extents.sequences, extents.queries * heads
    lanes = groups * -(-rows // variant.block_rows)
    # A processor gets another block only if there are tiles to fill the stages of those it has.
    tiles = lanes * sequences * -(-extents.visible_keys // variant.tile_keys)
    resident = min(-(-tiles // (target.multiprocessors * variant.stages)), variant.resident)
    workers = target.multiprocessors * resident // lanes
    if splits is None:
        cuts = workers > 1 and extents.visible_keys > _TILES_NOT_WORTH_CUTTING * variant.tile_keys
        splits = 0 if cuts else 1
    workers = sequences * splits or workers
    slots = workers if splits else 2 * workers

    is_int4 = variant.format is CacheFormat.INT4
    sizes = DecodeProblem(
        q=_strides(q),
        k=_strides(k),
        v=_strides(v),
        k_coefficients=_strides(k if is_int4 else problem.k_scale_shift),
        v_coefficients=_strides(v if is_int4 else problem.v_scale_shift),
        q_head_stride=_byte_strides(q)[3],
        slope_stride=groups * heads * _has_slopes_by_sequence(problem),
        device=q.get_device(),
        batch=batch,
        queries=queries,
        keys=k.shape[1],
        groups=groups,
        heads=heads,
        head_dim=head_size,
        sequences=sequences,
        max_queries=extents.queries,
        max_keys=longest_sequence(problem),
        window_left=extents.window_left,
        window_right=extents.window_right,
        bottom_right=extents.bottom_right,
        page_size=0 if layout is None else layout.page_size,
        table_width=0 if layout is None or layout.pages is None else layout.pages.shape[1],
        splits=splits,
        workers=workers,
        out_is_float32=problem.out_dtype == torch.float32,
        scale=problem.scale,
        softcap=problem.softcap or 0.0,
    )
    words = 0 if splits == 1 else slots * groups * rows * (head_size + 2) + 2 * sequences
    return Plan(variant, sizes, words)


def allocate(
    problem: Problem, words: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The output, the LSE and the workspace."""
    q = problem.q
    batch, queries, groups, heads, _ = shape = q.shape
    return (
        q.new_empty(shape, dtype=problem.out_dtype),
        q.new_empty((batch, groups, heads, queries), dtype=torch.float32),
        q.new_empty(words, dtype=torch.float32) if words else None,
    )


def addresses(problem: Problem, *written: torch.Tensor | None) -> tuple[int, ...]:
    """The fields of ``fmha_decode_buffers``."""
    k, v = problem.k.data_ptr(), problem.v.data_ptr()
    if cache_format(problem) is CacheFormat.INT4:
        cache = (k + _WORD, v + _WORD, k, v)
    else:
        cache = (k, v, _address(problem.k_scale_shift), _address(problem.v_scale_shift))
    layout = problem.mask.layout
    lengths = (None,) * 4 if layout is None else (*layout[1:4], layout.pages)
    rest = (problem.sinks, problem.alibi_slopes, *lengths, *written)
    return (problem.q.data_ptr(), *cache, *map(_address, rest))


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
