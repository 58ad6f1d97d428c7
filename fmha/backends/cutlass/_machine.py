"""What all families of kernels go by: the GPU, and what a call asks of a kernel."""

import functools
from typing import NamedTuple

import torch

from fmha._spec.addressing import steps
from fmha._spec.cost import Card
from fmha._spec.mask import MaskSpec, Tiles
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.backends._native_functions import Function
from fmha.backends._native_training import ScoreKind, score_kind
from fmha.backends.cutlass import _caches

# Bytes of shared memory that a block may use: sm86, sm89 and sm120; sm80; sm90 and sm100.
SMALL, MEDIUM, LARGE = SHARED_LIMITS = (99 * 1024, 163 * 1024, 227 * 1024)
# The C++ types of elements: CUDA's own, and those of CUTLASS that Hopper's instructions take.
ELEMENTS = {torch.float16: "__half", torch.bfloat16: "__nv_bfloat16", torch.float32: "float"}
WGMMA_ELEMENTS = {torch.float16: "cutlass::half_t", torch.bfloat16: "cutlass::bfloat16_t"}
# With so few keys, looking for empty tiles under a key mask costs more than skipping them saves.
_SHORT_KEY_MASK = 1024


class Machine(NamedTuple):
    """What the kernels need to know of a GPU, and of how an op holds them to it."""

    arch: str  # As nvcc spells it.
    shared_limit: int  # One of `SHARED_LIMITS`.
    wide_atomics: bool
    has_wgmma: bool
    card: Card
    has_clusters: bool = False
    forced_splits: int = 0  # Of every sequence in a cache. With 0, the device chooses.

    @property
    def multiprocessors(self) -> int:
        return self.card.multiprocessors

    def without(self, multiprocessors: int) -> "Machine":
        left = self.multiprocessors - multiprocessors
        return self._replace(card=self.card._replace(multiprocessors=left))

    @staticmethod
    @functools.cache
    def of(target: Target) -> "Machine":
        major, minor = target.capability or (8, 0)
        limit = max((x for x in SHARED_LIMITS if x <= target.shared_memory), default=SMALL)
        arch, card = f"{major}{minor}", Card.of(target)
        return Machine(arch, limit, major >= 9, major == 9, card, has_clusters=major >= 9)


def has_key_mask(problem: Problem) -> bool:
    """Whether the only sparse mask is one row for all the queries of a group."""
    _, _, dense, _, tiles, ranges = problem.mask
    rows = tiles.by_query if isinstance(tiles, Tiles) else dense
    return rows is not None and ranges is None and not any(steps(rows)[2:4])


class Needs(NamedTuple):
    """What selects a compiled kernel. Lengths and bands do not."""

    dtype: torch.dtype
    sizes: tuple[int, int]  # Of a key's head and a value's.
    dropout: bool = False
    scores: ScoreKind = ScoreKind.PLAIN
    sparse: bool = False  # There are tiles to skip, under a dense mask or key ranges.
    has_positive_scale: bool = True
    hides_leading_keys: bool = False
    cache: bool = False  # A forward follows an agenda.
    page_size: int = 0
    has_countable_places: bool = True
    has_mask_tensors: bool = False
    function: Function | None = None
    has_short_key_mask: bool = False

    @staticmethod
    def of(problem: Problem, direction: str = "forward") -> "Needs":
        q, mask = problem.q, problem.mask
        sizes = q.shape[-1], problem.v.shape[-1]
        sparse = mask.dense is not None or mask.tiles is not None or mask.ranges is not None
        flags = sparse, problem.scale > 0, hides_leading_keys(mask)
        page_size = 0 if mask.layout is None else mask.layout.page_size
        cache = _caches.has_agenda(problem), page_size, _caches.has_countable_places(problem)
        function, is_short = Function.of(problem, direction), problem.k.shape[1] <= _SHORT_KEY_MASK
        rest = *flags, *cache, not mask.is_positional, function, is_short and has_key_mask(problem)
        return Needs(q.dtype, sizes, problem.p > 0, score_kind(problem, bool(function)), *rest)


def hides_leading_keys(mask: MaskSpec) -> bool:
    """Whether a window may hide the first keys of a ragged sequence from all of its queries."""
    layout, band = mask.layout, mask.band
    if layout is None or band is None or layout.k_start is layout.q_start:
        return False
    return band.bottom_right and band.left is not None
