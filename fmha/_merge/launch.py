"""Chooses tiles and launches the merge kernels. Importing this module imports Triton."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fmha._merge import table
from fmha._merge.parts import Part
from fmha._spec.addressing import Operand
from fmha.native._triton import Launch, run

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


class Tuning(NamedTuple):
    elements: int  # In a program's tile.
    warps: int
    unroll: int  # Parts whose loads are in flight together.


# Measured on an H100 with bfloat16 heads of 128. Small tiles keep more loads in flight, but pay
# more often for locating a part.
UNALIKE = Tuning(elements=2048, warps=4, unroll=1)
FORWARD_FEW = Tuning(elements=2048, warps=4, unroll=2)
FORWARD_MANY = Tuning(elements=1024, warps=4, unroll=4)
BACKWARD = Tuning(elements=1024, warps=4, unroll=1)
_TILE_ROWS = 8  # Adjacent rows, whose LSEs share a memory sector. Heads fill the rest of a tile.


class Config(NamedTuple):
    """Everything that is fixed at compile time. The number of parts and their strides are not."""

    part_dtype: Any
    mixed: bool  # Some parts are float32 instead.
    result_dtype: Any
    size: int
    columns: int  # The size, rounded up to a power of two.
    items: int
    vector: int
    packed: bool
    alike: bool  # All parts have the same rows and strides, and so have all gradients.
    unroll: int


def forward(result: Part, parts: Sequence[Part], write_lse: bool = True) -> Part:
    """Fills and returns `result`, which may be one of the `parts`."""
    run(*plan("merge_forward", [result, *parts], len(parts), write_lse))
    return result


def backward(grad: Part, parts: Sequence[Part], gradients: Sequence[Part], has_lse: bool) -> None:
    """Fills `gradients`, but for the padding of their LSEs."""
    run(*plan("merge_backward", [grad, *parts, *gradients], len(parts), has_lse))


def _bits(size: int) -> int:
    return (size - 1).bit_length()


def _are_alike(parts: Sequence[Part]) -> bool:
    return len({(x.out.stride(), x.lse.stride(), x.is_padded, x.spans) for x in parts}) <= 1


def _tuning(kernel: str, count: int) -> Tuning:
    if kernel == "merge_backward":
        return BACKWARD
    return FORWARD_MANY if count >= FORWARD_MANY.unroll else FORWARD_FEW


def _configure(records: Sequence[Part], alike: bool, tuning: Tuning) -> Config:
    result, *parts = records
    dtypes = {part.out.dtype for part in parts}
    size = result.out.shape[4]
    columns = 1 << _bits(size)
    return Config(
        part_dtype=_DTYPES[min(dtypes, key=lambda dtype: dtype.itemsize)],
        mixed=len(dtypes) > 1,
        result_dtype=_DTYPES[result.out.dtype],
        size=size,
        columns=columns,
        # Every item has addresses of its own, so narrow heads get no more items than threads.
        items=min(max(tuning.elements // columns, 1), 32 * tuning.warps),
        vector=table.vector_width(records),
        packed=len(result.spans) > 1,
        alike=alike,
        unroll=tuning.unroll,
    )


def plan(
    kernel: str, records: list[Part], count: int, has_lse: bool
) -> tuple[Launch, dict[str, Any]]:
    result = records[0]
    batch, rows, groups, heads, _ = result.out.shape
    alike = _are_alike(records[1 : count + 1]) and _are_alike(records[count + 1 :])
    tuning = _tuning(kernel, count) if alike else UNALIKE
    config = _configure(records, alike, tuning)
    spare_bits = max(_bits(config.items) - _bits(min(rows, _TILE_ROWS)), 0)
    head_bits = min(spare_bits, _bits(heads))
    if rows >= config.items:  # Rows can fill the tile, so none of it is spent on absent heads.
        head_bits = min(head_bits, _bits(heads & -heads))
    tiles = -(-rows // (config.items >> head_bits)) * -(-heads // (1 << head_bits))
    sizes = (count, rows, groups, heads, head_bits, len(result.spans), int(has_lse))
    words = table.build(records, config.vector)
    arguments = Operand.of("table", words), *sizes
    name, programs = f"fmha._merge.kernels:{kernel}", batch * groups * tiles
    return Launch(name, programs, arguments, (config,), tuning.warps), {"table": words}
