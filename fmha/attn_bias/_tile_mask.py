"""`TileMask`: any boolean mask, classified once."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from fmha import _tiles
from fmha._spec.mask import (
    SOME_HIDDEN,
    SOME_VISIBLE,
    AnyTiles,
    Band,
    MaskSpec,
    PooledTiles,
    Tiles,
    tiles_of,
)
from fmha._tiles import pool, rules
from fmha._tiles.enclosure import enclosure
from fmha._tiles.pool import Rule
from fmha.attn_bias import _broadcast, _functions, _picture
from fmha.attn_bias._base import AttentionBias, Device
from fmha.attn_bias._classify import classified, is_traced
from fmha.attn_bias._functions import Blocks
from fmha.attn_bias._mask_mod import MaskMod
from fmha.attn_bias._positions import with_version_counters

Tensor = torch.Tensor
_T = TypeVar("_T")
_MOST_AXES = 5
_MOST_ENTRIES_DRAWN = 2**22  # A larger mask is drawn from its cells.


class TileMask(AttentionBias):
    """Any boolean mask, as bits and a class for each tile: empty, partial or full.

    Kernels skip the empty tiles and do not mask the full ones. They do so for a plain boolean
    tensor too, but classify it on each call; a `TileMask` is built once, for any number of layers
    and steps, and takes a quarter of the memory at most. Build it with `from_function`,
    `from_blocks` or `from_dense`.
    """

    _slots: Tensor | None = None  # With these, the bits are a pool; see `PooledTiles`.
    _has_flat_heads = False  # The leading axes are the batch and all heads, in a call of any rank.
    # It was joined with a mask of four axes, which by itself would mean [G, H] in rank 5.
    _needs_rank_four = False
    # The fields of a `Band` that holds the mask, and whether that is all there is to say.
    _enclosure: tuple[Any, ...] | None = None
    _is_band = False

    def __init__(self, tiles: AnyTiles, shape: Sequence[int]) -> None:
        if not isinstance(tiles, (Tiles, PooledTiles)):
            raise TypeError(
                "Build a TileMask with TileMask.from_dense(mask), from_function or from_blocks."
            )
        # The tensors have the mask's own leading axes, of size 1 where it was expanded.
        self._cells, self._by_query, self._by_key = tiles[:3]
        if isinstance(tiles, PooledTiles):
            self._slots = tiles.slots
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
        return TileMask(Tiles(*(x[(0,) * (_MOST_AXES - mask.ndim)] for x in parts)), mask.shape)

    @classmethod
    def from_function(
        cls,
        mask_mod: MaskMod,
        batch: int | None,
        heads: int | None,
        queries: int,
        keys: int,
        device: Device | None = None,
    ) -> "TileMask":
        """From ``mask_mod(batch, head, query, key)``, which is True where a query may attend.

        As in FlexAttention, the function gets four integer tensors without axes. With grouped
        heads, `heads` counts all query heads, and head ``h`` of group ``g`` is ``g * H + h``. Pass
        None for `batch` or `heads` if the mask is the same along that axis.

        The dense mask is never formed, and later changes to captured tensors do not reach the
        result. Building waits for the device, which is by default a GPU if there is one.
        """
        arguments = mask_mod, batch, heads, queries, keys, device
        return outside_graphs(lambda: TileMask._built(*_functions.of_function(*arguments)))

    @classmethod
    def from_blocks(
        cls,
        blocks: Blocks | None,
        block_size: int | tuple[int, int],
        queries: int,
        keys: int,
        *,
        partial: Blocks | None = None,
        mask_mod: MaskMod | None = None,
        batch: int | None = None,
        heads: int | None = None,
    ) -> "TileMask":
        """From whole blocks of any size, of which the last row and column may be short.

        Args:
            blocks: Those that are visible: bool ``[rows, columns]`` or ``[B|1, H|1, rows,
                columns]``. Or a pair ``(counts, indices)``, as in a FlexAttention ``BlockMask``:
                each row of blocks has the columns ``indices[..., row, :counts[..., row]]``.
            block_size: One number, or the queries and the keys of a block.
            partial: Likewise, the blocks in which `mask_mod` decides.
            mask_mod: As for `from_function`.
            batch: The batch size, where `mask_mod` depends on it but the blocks do not.
            heads: Likewise.
        """
        arguments = blocks, partial, mask_mod, block_size, batch, heads, queries, keys
        return outside_graphs(lambda: TileMask._built(*_functions.of_blocks(*arguments)))

    @staticmethod
    def _built(rule: Rule, shape: Sequence[int], has_flat_heads: bool = True) -> "TileMask":
        """The rule's cells broadcast to those of `shape`."""
        *leading, queries, keys = shape
        if 0 in shape:
            mask = TileMask.from_dense(rule.cells.new_empty(shape, dtype=torch.bool))
        else:
            held = (1,) * (len(shape) - rule.cells.ndim) + rule.cells.shape[:-2]
            with with_version_counters(), torch.no_grad():  # The first may turn gradients on.
                tiles = pool.build(rules.in_shape(rule, held, queries, keys), queries, keys)
                mask = TileMask(tiles, shape)
                if 1 in (queries, keys):  # Such a mask broadcasts, which a pool cannot.
                    mask = mask._unpooled()
                else:
                    band, is_band = enclosure(tiles, queries, keys)
                    mask._enclosure, mask._is_band = band and tuple(band), is_band
        if has_flat_heads and leading:
            mask._has_flat_heads = True
        return mask

    @property
    def shape(self) -> torch.Size:
        return self._shape.shape[:-1]

    @property
    def device(self) -> torch.device:
        return self._cells.device

    @property
    def density(self) -> float:
        """The fraction of entries that are visible. Reading it waits for the device."""
        if isinstance(tiles := self._tiles(), PooledTiles):
            sizes = self.shape[-2:]
            return pool.count_visible(tiles, *sizes) / (tiles.cells.shape[:-2] + sizes).numel()
        octets = self._by_query.contiguous().view(torch.uint8)
        visible = sum(int(torch.count_nonzero(octets & (1 << bit))) for bit in range(8))
        return visible / max(self._by_query.shape[:-1].numel() * self.shape[-1], 1)

    @property
    def tile_density(self) -> float:
        """The fraction of 64 x 64 tiles with a visible entry: the work that is left."""
        return int(torch.count_nonzero(self._cells & SOME_VISIBLE)) / max(self._cells.numel(), 1)

    def to_dense(self) -> Tensor:
        """The boolean mask."""
        return _tiles.unpack(self._tiles(), *self.shape[-2:]).expand(self.shape)

    def __repr__(self) -> str:
        head = f"TileMask({list(self.shape)}"
        if is_traced(self._cells) or self._cells.is_meta or 0 in self.shape:
            return f"{head})"
        head += f", {self.density:.1%} visible, {self.tile_density:.1%} of tiles in use)"
        first = tiles_of(*(x[:1, :1, :1] for x in self._aligned(len(self.shape))))
        rows = first.by_query.shape[3] if self._slots is None else self.shape[-2]
        if rows * self.shape[-1] <= _MOST_ENTRIES_DRAWN:
            fractions = _tiles.unpack(first, rows, self.shape[-1])
        else:
            cells = first.cells
            fractions = (cells & SOME_VISIBLE) / torch.where(cells & SOME_HIDDEN != 0, 2, 1)
        if self._cells.shape[:-2].numel() > 1:
            head += f", drawn at {[0] * (len(self.shape) - 2)}"
        return "\n".join([head, *_picture.draw(fractions[0, 0, 0])])

    def _tiles(self) -> AnyTiles:
        parts = self._cells, self._by_query, self._by_key
        return Tiles(*parts) if self._slots is None else PooledTiles(*parts, self._slots)

    def _aligned(self, rank: int) -> AnyTiles:
        return tiles_of(*[_broadcast.in_rank_five(x, rank) for x in self._tiles()])

    def _unpooled(self) -> "TileMask":
        mask = TileMask(_tiles.unpool(self._tiles(), *self.shape[-2:]), self.shape)
        mask._has_flat_heads, mask._needs_rank_four = self._has_flat_heads, self._needs_rank_four
        return mask

    def _with_head_axis(self) -> "TileMask":
        if len(self.shape) != 3:
            return self
        tiles = tiles_of(*[x[:, None] for x in self._tiles()])
        return TileMask(tiles, (self.shape[0], 1, *self.shape[1:]))

    def _fitted(self, scores: Sequence[int]) -> tuple[AnyTiles, _broadcast.Shape]:
        """The tiles and the shape, with flat heads on the axes that the scores have for them."""
        tiles, shape = self._tiles(), tuple(self.shape)
        if not self._has_flat_heads or len(scores) == 4:
            return tiles, shape
        if len(scores) < 4:
            if shape[1] != 1:
                return tiles, shape
            return tiles_of(*[x.squeeze(1) for x in tiles]), (shape[0], *shape[2:])
        if self._needs_rank_four:
            raise ValueError(
                f"the TileMask {list(shape)} joins a mask for a batch and heads with one of four "
                "axes, which grouped heads would read as [G, H]. Keep them apart, as "
                "MaskedBias(mask, base=other), with that one as [B, G, H, queries, keys]."
            )
        groups, heads = scores[-4:-2]
        if shape[1] != 1 and shape[1] != groups * heads:
            raise ValueError(
                f"the TileMask was built for {shape[1]} heads, but the call has {groups} groups of "
                f"{heads}; build it with heads={groups * heads}"
            )
        parts = [x[:, None] if x.shape[1] == 1 else x.unflatten(1, (groups, heads)) for x in tiles]
        own = (1, 1) if shape[1] == 1 else (groups, heads)
        return tiles_of(*parts), (shape[0], *own, *shape[2:])

    def _spec(
        self, scores: _broadcast.Shape, device: torch.device, may_add_band: bool = True
    ) -> MaskSpec:
        _broadcast.check_device("the TileMask", self._cells, device)
        tiles, shape = self._fitted(scores)
        _broadcast.check_broadcasts("the TileMask", shape, scores)
        band = Band(*self._enclosure) if may_add_band and self._enclosure is not None else None
        if may_add_band and self._is_band:
            return MaskSpec(band=band)
        tiles = tiles_of(*[_broadcast.in_rank_five(x, len(scores)) for x in tiles])
        if shape[-1] != scores[-1]:  # One column, which stands for every key.
            return MaskSpec(dense=_tiles.unpack(tiles))
        return MaskSpec(band=band, tiles=tiles)

    def _additive(self, shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
        zero = torch.zeros((), dtype=dtype, device=device)
        tiles, own = self._fitted(shape)
        visible = _tiles.unpack(tiles, *own[-2:]).to(device)
        added = torch.where(visible, zero, -torch.inf).expand(own)
        return added.expand(_broadcast.widened("the TileMask", own, shape))


def outside_graphs(make: Callable[[], _T]) -> _T:
    """What reads the device cannot be compiled, so it gets one break of the graph."""
    return torch.compiler.disable(make)() if torch.compiler.is_dynamo_compiling() else make()


def _sizes_of(like: Tensor, shape: Sequence[int]) -> Tensor:
    """An empty tensor that holds `shape`: torch.compile lets sizes vary, but not plain integers."""
    return torch.empty((*shape, 0), dtype=torch.bool, device=like.device)
