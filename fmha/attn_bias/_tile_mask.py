"""`TileMask`: a dense mask, classified once."""

from collections.abc import Sequence
from typing import Any

import torch

from fmha import _tiles
from fmha._spec.mask import CELL, SOME_HIDDEN, SOME_VISIBLE, MaskSpec, Tiles
from fmha.attn_bias import _broadcast, _picture
from fmha.attn_bias._base import AttentionBias, Device

Tensor = torch.Tensor
_MOST_AXES = 5
_MOST_ENTRIES_DRAWN = 2**22  # A larger mask is drawn from its cells.


class TileMask(AttentionBias):
    """Any boolean mask, as bits and a class for each tile: empty, partial or full.

    Kernels skip the empty tiles and do not mask the full ones. They do so for a plain boolean
    tensor too, but classify it on each call; a `TileMask` is built once, for any number of layers
    and steps, and takes a quarter of the memory. Build it with `from_dense`.
    """

    def __init__(self, tiles: Tiles, shape: Sequence[int]) -> None:
        if not isinstance(tiles, Tiles):
            raise TypeError("Build a TileMask with TileMask.from_dense(mask).")
        # The tensors have the mask's own leading axes, of size 1 where it was expanded.
        self._cells, self._by_query, self._by_key = tiles
        self._shape = _sizes_of(tiles.cells, shape)

    @classmethod
    def from_dense(cls, mask: Tensor) -> "TileMask":
        """From ``[..., M|1, N]``, boolean or integer: True or non-zero where a query may attend.

        It runs on the mask's device and reads nothing back, so it may be captured or compiled. The
        result is a copy: later changes to `mask` do not reach it.
        """
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a torch.Tensor, not {type(mask).__name__}.")
        _broadcast.check_strided("mask", mask)
        _broadcast.check_is_mask(mask)
        if not 1 <= mask.ndim <= _MOST_AXES:
            raise ValueError(
                f"mask is {list(mask.shape)}; it must be [..., queries, keys], with 1 to "
                f"{_MOST_AXES} axes"
            )
        mask = mask[None] if mask.ndim == 1 else mask
        dense = _broadcast.nonzero_entries(mask)
        dense = dense.expand(*dense.shape[:-1], mask.shape[-1])[(None,) * (_MOST_AXES - mask.ndim)]
        parts = classified(dense)
        return cls(Tiles(*(x[(0,) * (_MOST_AXES - mask.ndim)] for x in parts)), mask.shape)

    @property
    def shape(self) -> torch.Size:
        return self._shape.shape[:-1]

    @property
    def device(self) -> torch.device:
        return self._cells.device

    @property
    def density(self) -> float:
        """The fraction of entries that are visible. Reading it waits for the device."""
        octets = self._by_query.contiguous().view(torch.uint8)
        visible = sum(int(torch.count_nonzero(octets & (1 << bit))) for bit in range(8))
        return visible / max(self._by_query.shape[:-1].numel() * self.shape[-1], 1)

    @property
    def tile_density(self) -> float:
        """The fraction of 64 x 64 tiles with a visible entry: the work that is left."""
        return int(torch.count_nonzero(self._cells & SOME_VISIBLE)) / max(self._cells.numel(), 1)

    def to_dense(self) -> Tensor:
        """The boolean mask."""
        return (
            _tiles.unpack(self._aligned(len(self.shape)))
            .view(self._held_shape())
            .expand(self.shape)
        )

    def __repr__(self) -> str:
        head = f"TileMask({list(self.shape)}"
        if _is_traced(self._cells) or self._cells.is_meta or 0 in self.shape:
            return f"{head})"
        head += f", {self.density:.1%} visible, {self.tile_density:.1%} of tiles in use)"
        first = Tiles(*(x[:1, :1, :1] for x in self._aligned(len(self.shape))))
        if first.by_query.shape[3] * self.shape[-1] <= _MOST_ENTRIES_DRAWN:
            fractions = _tiles.unpack(first)
        else:
            cells = first.cells
            fractions = (cells & SOME_VISIBLE) / torch.where(cells & SOME_HIDDEN != 0, 2, 1)
        if self._cells.shape[:-2].numel() > 1:
            head += f", drawn at {[0] * (len(self.shape) - 2)}"
        return "\n".join([head, *_picture.draw(fractions[0, 0, 0])])

    def _held_shape(self) -> tuple[int, ...]:
        return (*self._by_query.shape[:-1], self._by_key.shape[-2])

    def _aligned(self, rank: int) -> Tiles:
        parts = self._cells, self._by_query, self._by_key
        return Tiles(*(_broadcast.in_rank_five(x, rank) for x in parts))

    def _with_head_axis(self) -> "TileMask":
        if len(self.shape) != 3:
            return self
        parts = self._cells, self._by_query, self._by_key
        return TileMask(Tiles(*(x[:, None] for x in parts)), (self.shape[0], 1, *self.shape[1:]))

    def _spec(self, scores: _broadcast.Shape, device: torch.device) -> MaskSpec:
        _broadcast.check_device("the TileMask", self._cells, device)
        _broadcast.check_broadcasts("the TileMask", self.shape, scores)
        tiles = self._aligned(len(scores))
        if self.shape[-1] != scores[-1]:  # One column, which stands for every key.
            return MaskSpec(dense=_tiles.unpack(tiles))
        return MaskSpec(tiles=tiles)

    def _additive(self, shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
        zero = torch.zeros((), dtype=dtype, device=device)
        added = torch.where(self.to_dense().to(device), zero, -torch.inf)
        return added.expand(_broadcast.widened("the TileMask", added.shape, shape))


def _sizes_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor that holds `shape`: torch.compile lets sizes vary, but not plain integers."""
    return torch.empty((*shape, 0), dtype=torch.bool, device=like.device)


def classified(dense: Tensor) -> Tiles:
    """From bool ``[B|1, G|1, H|1, M|1, N]``."""
    return Tiles(*(_classify_operator(dense) if _is_traced(dense) else _classify(dense)))


def both_tiles(a: Tiles, b: Tiles) -> Tiles:
    """The entries that both show. Two partial cells make a partial one, even if nothing is left."""
    cells = (a.cells & b.cells & SOME_VISIBLE) | ((a.cells | b.cells) & SOME_HIDDEN)
    parts = cells, a.by_query & b.by_query, a.by_key & b.by_key
    return Tiles(*(x.contiguous() for x in parts))


def _is_traced(tensor: Tensor) -> bool:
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
