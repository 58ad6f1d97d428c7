"""The one mask description that every bias lowers to and every backend reads."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

CELL = 64  # Queries and keys on a side of the squares that `Tiles` classifies.
SOME_VISIBLE = 1
SOME_HIDDEN = 2
HIDDEN_SLOT, VISIBLE_SLOT = 0, 1  # The first two cells of every pool.
MAX_RANGES = 4

# A call's tensors travel by name. These are a mask's, in the order of the fields that hold them.
LAYOUT_TENSORS = ("q_start", "k_start", "k_len", "pages")
RANGE_TENSORS = ("range_start", "range_end")
TILE_TENSORS = ("cells", "by_query", "by_key", "slots")
SCORE_TENSORS = ("dense", "bias", *TILE_TENSORS, *RANGE_TENSORS)


class MaskPart(enum.Enum):
    """A feature of a mask. An op declares the parts it handles; any mix of them must work."""

    PACKED = "packed sequences"
    PADDED = "padded keys"
    GAPPY = "gappy keys"
    PAGED = "paged keys"
    BAND = "a causal or window band"
    DENSE = "a dense boolean mask"
    BIAS = "an additive bias tensor"
    TILES = "a tile mask"
    RANGES = "key ranges"


class Band(NamedTuple):
    """Query ``i`` sees key ``j`` when ``d - left <= j <= d + right``; ``None`` is unbounded.

    Positions count within a sequence. The diagonal ``d`` is ``i``, or, aligned to the bottom
    right, ``i + keys - queries``. Neither reach is negative.
    """

    left: int | None
    right: int | None
    bottom_right: bool

    def diagonals(self, queries: int, keys: int) -> tuple[int, int]:
        """Bounds on ``j - i`` where a key is visible."""
        shift = keys - queries if self.bottom_right else 0
        low = -queries if self.left is None else shift - self.left
        return low, keys if self.right is None else shift + self.right


class Layout(NamedTuple):
    """Where the ``S`` sequences of a batch of one lie.

    Sequence ``s`` owns query rows ``q_start[s]:q_start[s + 1]``. Rows after the last sequence see
    no key. The keys of sequence ``s`` are positions ``begin:end``:

    ======== ================== ============================ ==============================
    kind     begin              end                          position ``t`` is key row
    ======== ================== ============================ ==============================
    PACKED   ``k_start[s]``     ``k_start[s + 1]``           ``t``
    PADDED   ``k_start[s]``     ``begin + k_len[s]``         ``t``
    GAPPY    ``k_start[s]``     ``begin + k_len[s]``         ``t``
    PAGED    ``k_start[s]``,    ``k_len[s]``                 ``pages[s, t // page_size]``
             0 without it                                    ``* page_size + t % page_size``
    ======== ================== ============================ ==============================

    Gappy and paged sequences may share key rows, whose gradients then add up. Key rows outside
    every sequence may hold anything, NaN included, and get a zero gradient.

    The tensors are contiguous int32 on the inputs' device, and are the bias's own: they may be
    updated in place between replays of a CUDA graph. So kernels read lengths from them, and
    ``max_q`` and ``max_k`` are only upper bounds on a sequence's queries and keys.
    """

    kind: MaskPart
    q_start: torch.Tensor
    k_start: torch.Tensor | None
    k_len: torch.Tensor | None
    max_q: int
    max_k: int
    pages: torch.Tensor | None = None
    page_size: int = 0
    # So many first keys are likely to be the same pages in all sequences. It changes no result.
    shared_prefix: int = 0
    # The caller stated the bounds, and the host has not compared the lengths with them or the rows.
    is_stated: bool = False

    @property
    def num_sequences(self) -> int:
        return self.q_start.shape[0] - 1

    @property
    def may_share_keys(self) -> bool:
        return self.kind in (MaskPart.GAPPY, MaskPart.PAGED)

    @property
    def form(self) -> LayoutForm:
        shares_starts = self.k_start is self.q_start
        sizes = self.max_q, self.max_k, self.page_size
        return LayoutForm(self.kind.name, *sizes, shares_starts, self.shared_prefix, self.is_stated)


class LayoutForm(NamedTuple):
    """A `Layout` without its tensors."""

    kind: str
    max_q: int
    max_k: int
    page_size: int
    shares_starts: bool  # Each sequence's queries and keys have the same rows.
    shared_prefix: int = 0
    is_stated: bool = False


class Tiles(NamedTuple):
    """A boolean mask as bits, with a class for each square of `CELL` queries and keys.

    The leading axes, ``...``, are ``[B|1, G|1, H|1]`` with any strides; the last two are
    contiguous. ``M'`` is ``M``, or 1 for a mask that is the same for every query.

    A cell has `SOME_VISIBLE`, `SOME_HIDDEN` or both; entries past the end count for neither. A
    kernel ORs the cells under its own tile, skips the tile without the first bit, and does not mask
    it without the second.

    Bit ``b`` of word ``w`` in a row of ``by_query`` says that key ``32 * w + b`` is visible, and is
    0 past the end. ``by_key`` is its transpose; if ``M'`` is 1, each key has one word, 0 or -1.
    """

    cells: torch.Tensor  # uint8 [..., ceil(M' / 64), ceil(N / 64)]
    by_query: torch.Tensor  # int32 [..., M', 4 * ceil(N / 128)]
    by_key: torch.Tensor  # int32 [..., N, 4 * ceil(M / 128)], or [..., N, 1]


class PooledTiles(NamedTuple):
    """`Tiles` whose bits lie in a pool of ``P`` cells, where equal cells share a slot.

    Row ``64 * slot + r`` of ``by_query`` has the 64 bits of query ``r`` in the cell of that slot,
    and ``by_key`` those of its key ``r``. Every cell has a slot, if only `HIDDEN_SLOT` or
    `VISIBLE_SLOT`. Bits past the end are arbitrary. The mask has all ``M`` rows, and the pool is
    the same along the leading axes.

    Only fmha's own backends run on this form; a step makes `Tiles` of it for any other op.
    """

    cells: torch.Tensor  # uint8 [..., ceil(M / 64), ceil(N / 64)]
    by_query: torch.Tensor  # int32 [1, 1, 1, 64 * P, 2]
    by_key: torch.Tensor  # int32 [1, 1, 1, 64 * P, 2]
    slots: torch.Tensor  # int32, shaped as `cells`


AnyTiles = Tiles | PooledTiles


def tiles_of(*parts: torch.Tensor) -> AnyTiles:
    return Tiles(*parts) if len(parts) == 3 else PooledTiles(*parts)


class Ranges(NamedTuple):
    """A query sees key ``j`` when ``start <= j < end`` for one of its ``R`` ranges.

    Both are int32 ``[B|1, G|1, H|1, M, R]``, of one shape, with the last two axes contiguous. One
    mask has at most `MAX_RANGES`, and an intersection of masks more. They may be updated in place,
    so a kernel must be safe whatever they hold.
    """

    start: torch.Tensor
    end: torch.Tensor


class MaskSpec(NamedTuple):
    """Independent parts; a key is visible when every part that is present allows it.

    ``dense`` (bool, True is visible) and ``bias`` (added after the scale; float32 or the query's
    dtype) have shape ``[B|1, G|1, H|1, M|1, N|1]`` and any strides. They, ``tiles`` and ``ranges``
    are indexed by rows of the query and key tensors, whatever the layout. ``dense`` and ``tiles``
    never come together. Without a ``layout`` each batch entry is one sequence.
    """

    layout: Layout | None = None
    band: Band | None = None
    dense: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    tiles: AnyTiles | None = None
    ranges: Ranges | None = None

    @property
    def parts(self) -> frozenset[MaskPart]:
        present = (
            None if self.layout is None else self.layout.kind,
            None if self.band is None else MaskPart.BAND,
            None if self.dense is None else MaskPart.DENSE,
            None if self.bias is None else MaskPart.BIAS,
            None if self.tiles is None else MaskPart.TILES,
            None if self.ranges is None else MaskPart.RANGES,
        )
        return frozenset(part for part in present if part is not None)

    @property
    def needs_gradient(self) -> bool:
        return self.bias is not None and self.bias.requires_grad

    @property
    def is_positional(self) -> bool:
        """Whether the layout and the band say everything, so that no part has a head axis."""
        return (
            self.bias is None and self.dense is None and self.tiles is None and self.ranges is None
        )

    def map_tensors(self, change: Callable[[torch.Tensor], torch.Tensor]) -> MaskSpec:
        """Applies `change` to every tensor that starts with ``[B|1, G|1, H|1]``."""
        layout, band, dense, bias, tiles, ranges = self
        return MaskSpec(
            layout,
            band,
            None if dense is None else change(dense),
            None if bias is None else change(bias),
            None if tiles is None else tiles_of(*map(change, tiles)),
            None if ranges is None else Ranges(*map(change, ranges)),
        )

    def tensors(self) -> dict[str, torch.Tensor]:
        """Every tensor of the mask, by name."""
        layout, _, dense, bias, tiles, ranges = self
        lengths = (None,) * 4 if layout is None else (*layout[1:4], layout.pages)
        bits = (*(tiles or ()), None, None, None, None)[:4]
        held = (*lengths, dense, bias, *bits, *(ranges or (None,) * 2))
        named = zip(LAYOUT_TENSORS + SCORE_TENSORS, held, strict=True)
        return {name: x for name, x in named if x is not None}

    @staticmethod
    def of(
        band: Band | None, form: LayoutForm | None, tensors: Mapping[str, torch.Tensor]
    ) -> MaskSpec:
        """The inverse of `tensors`."""
        layout = tiles = ranges = None
        if form is not None:
            q_start, k_len, pages = tensors["q_start"], tensors.get("k_len"), tensors.get("pages")
            k_start = q_start if form.shares_starts else tensors.get("k_start")
            kind, bounds = MaskPart[form.kind], (form.max_q, form.max_k)
            rest = *bounds, pages, form.page_size, form.shared_prefix, form.is_stated
            layout = Layout(kind, q_start, k_start, k_len, *rest)
        if "cells" in tensors:
            tiles = tiles_of(*[tensors[name] for name in TILE_TENSORS if name in tensors])
        if "range_start" in tensors:
            ranges = Ranges(tensors["range_start"], tensors["range_end"])
        return MaskSpec(layout, band, tensors.get("dense"), tensors.get("bias"), tiles, ranges)
