"""Classifies a dense mask into tiles, also under torch.compile and vmap, and intersects tiles."""

from collections.abc import Sequence
from typing import Any

import torch

from fmha import _tiles
from fmha._spec.mask import CELL, SOME_HIDDEN, SOME_VISIBLE, Tiles

Tensor = torch.Tensor


def classified(dense: Tensor) -> Tiles:
    """From bool ``[B|1, G|1, H|1, M|1, N]``."""
    return Tiles(*(_classify_operator(dense) if is_traced(dense) else _classify(dense)))


def both_tiles(a: Tiles, b: Tiles) -> Tiles:
    """The entries that both show. Two partial cells make a partial one, even if nothing is left."""
    cells = (a.cells & b.cells & SOME_VISIBLE) | ((a.cells | b.cells) & SOME_HIDDEN)
    parts = cells, a.by_query & b.by_query, a.by_key & b.by_key
    return Tiles(*(x.contiguous() for x in parts))


def is_traced(tensor: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _classify(dense: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if dense.numel() == 0 or dense.is_meta:
        return _uninitialised_tiles(dense)
    cells, by_query, by_key = _tiles.classify(dense, *dense.shape[3:])
    return cells, by_query, by_key


def _uninitialised_tiles(dense: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    *leading, rows, keys = dense.shape

    def words(bits: int) -> int:
        return (bits + 127) // 128 * 4

    cells = ((rows + CELL - 1) // CELL, (keys + CELL - 1) // CELL)
    return (
        dense.new_empty((*leading, *cells), dtype=torch.uint8),
        dense.new_empty((*leading, rows, words(keys)), dtype=torch.int32),
        dense.new_empty((*leading, keys, 1 if rows == 1 else words(rows)), dtype=torch.int32),
    )


@torch.library.custom_op(
    "fmha::classify", mutates_args=(), schema="(Tensor dense) -> (Tensor, Tensor, Tensor)"
)
def _classify_operator(dense: Tensor) -> tuple[Tensor, ...]:
    # A graph has been promised these shapes and strides, even if the mask is expanded.
    shapes = [x.shape for x in _uninitialised_tiles(dense.to("meta"))]
    return tuple(x.expand(n).contiguous() for x, n in zip(_classify(dense), shapes, strict=True))


def _classify_mapped(info: Any, in_dims: Sequence[int], dense: Tensor) -> Any:
    dense = dense.movedim(in_dims[0], 0)
    parts = _classify_operator(dense.flatten(0, 1))
    return tuple(x.unflatten(0, dense.shape[:2]) for x in parts), (0, 0, 0)


_classify_operator.register_fake(_uninitialised_tiles)
_classify_operator.register_vmap(_classify_mapped)
