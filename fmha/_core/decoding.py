"""What the split-K backends and the dispatcher agree on about decoding."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from fmha._core import quantization
from fmha._core.mask import MaskPart
from fmha._core.ops import AttentionFwOpBase
from fmha._core.problem import Problem
from fmha._core.target import Target

MAX_LENGTH = 2**30  # Positions are 32-bit, and run a few tiles past the end.
MAX_SPLITS = 1024

MOST_QUERIES = 16
_FEWEST_KEYS = 256  # A shorter sequence has nothing to split.
_CACHES = (MaskPart.PADDED, MaskPart.GAPPY, MaskPart.PAGED)
_SMALLEST_TILE = 16

_OpT = TypeVar("_OpT", bound="SplitKOp")


class Extents(NamedTuple):
    """The sequences of a problem, and bounds on each."""

    sequences: int
    queries: int
    keys: int
    window_left: int  # Reach from the diagonal; negative is unbounded.
    window_right: int
    bottom_right: bool

    @classmethod
    def of(cls, problem: Problem) -> Extents:
        layout, band = problem.mask.layout, problem.mask.band
        sequences, queries, keys = *problem.q.shape[:2], problem.k.shape[1]
        if layout is not None:
            sequences, queries, keys = layout.num_sequences, layout.max_q, layout.max_k
        reaches = (None, None) if band is None else (band.left, band.right)
        left, right = (-1 if reach is None else min(reach, MAX_LENGTH) for reach in reaches)
        return cls(sequences, queries, keys, left, right, band is not None and band.bottom_right)

    @property
    def visible_keys(self) -> int:
        """The most that one sequence's queries see together."""
        if min(self.window_left, self.window_right) < 0:
            return self.keys
        return min(self.keys, self.window_left + self.window_right + self.queries)


def longest_sequence(problem: Problem) -> int:
    """The most keys of a sequence that is not broken, which may well exceed `Extents.keys`.

    That bound only shapes the grid. This one is the slot, the cache or a row of the page table, as
    far as the tiles of that many keys in every sequence can be counted in 32 bits.
    """
    layout, room = problem.mask.layout, problem.k.shape[1]
    if layout is None:
        return room
    if layout.kind is MaskPart.PADDED:
        return layout.max_k
    if layout.pages is not None:
        room = layout.pages.shape[1] * layout.page_size
    return min(room, MAX_LENGTH - 1, MAX_LENGTH // layout.num_sequences * _SMALLEST_TILE)


def is_decoding(problem: Problem) -> bool:
    """A few queries a sequence, over a cache or many keys."""
    extents, layout = Extents.of(problem), problem.mask.layout
    is_cache = layout is not None and layout.kind in _CACHES
    return extents.queries <= MOST_QUERIES and (is_cache or extents.keys >= _FEWEST_KEYS)


class SplitKOp(AttentionFwOpBase):
    """A forward that cuts the keys into pieces, attends to each, and merges the results."""

    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16})
    SUPPORTED_MASK_PARTS = frozenset({MaskPart.PACKED, *_CACHES, MaskPart.BAND})
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_BMGHK = True
    SUPPORTS_PARTIAL = True
    SUPPORTS_QUANTIZED_KV = True
    SUPPORTS_SOFTCAP = True
    SUPPORTS_ALIBI = True
    FUSES_SINKS = True

    # Pieces of every sequence. With None, the cuts follow the lengths and the size of the GPU.
    SPLIT_K: ClassVar[int | None] = None
    NUM_GROUPS: ClassVar[int] = 1  # Of an int4 row.

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = _split_count_faults("SPLIT_K", cls.SPLIT_K)
        if cls.NUM_GROUPS in quantization.INT4_GROUPS:
            reasons += quantization.cache_reasons(problem, cls.NUM_GROUPS)
        else:
            reasons.append(f"NUM_GROUPS is {cls.NUM_GROUPS}; needs 1, 2, 4 or 8")
        extents, (groups, heads) = Extents.of(problem), problem.q.shape[2:4]
        length = max(problem.q.shape[1], problem.k.shape[1], extents.keys)
        if length >= MAX_LENGTH:
            reasons.append(f"length is {length}; needs less than {MAX_LENGTH}")
        # Schedulers count tiles of keys, and blocks, in 32 bits.
        rows = groups * heads * extents.queries * (cls.SPLIT_K or 1)
        tiles = extents.sequences * max(extents.keys // _SMALLEST_TILE + 2, rows)
        if tiles >= MAX_LENGTH:
            reasons.append(f"the call has up to {tiles} tiles; needs fewer than {MAX_LENGTH}")
        return reasons

    @classmethod
    def _with_splits(cls: type[_OpT], splitk: int | None, **attributes: Any) -> type[_OpT]:
        if faults := _split_count_faults("splitk", splitk):
            raise ValueError(f"{faults[0]}.")
        base: Any = cls
        return _subclass(base, splitk, tuple(attributes.items()))


def _split_count_faults(name: str, count: object) -> list[str]:
    if count is None or (isinstance(count, int) and 1 <= count <= MAX_SPLITS):
        return []
    return [f"{name} is {count!r}; needs an integer from 1 to {MAX_SPLITS}, or None"]


@functools.cache
def _subclass(base: Any, splits: int | None, attributes: tuple[tuple[str, Any], ...]) -> Any:
    name = base.NAME if splits is None else f"{base.NAME.rstrip('F0123456789')}{splits}"
    members = {"__module__": base.__module__, "NAME": name, "SPLIT_K": splits, **dict(attributes)}
    return type(base)(f"FwOp_S{splits}", (base,), members)
