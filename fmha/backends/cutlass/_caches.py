"""Which calls over a cache the forwards take by an agenda, and what they make of its pages."""

import math

import torch

from fmha._spec import addressing
from fmha._spec.extents import CACHES
from fmha._spec.pages import page_stride
from fmha._spec.problem import Problem
from fmha.backends._native_training import MAX_LENGTH


def has_agenda(problem: Problem) -> bool:
    """The agenda moves a sequence's first key, which only a mask by position does not notice."""
    layout, band = problem.mask[:2]
    is_cache = layout is not None and layout.kind in CACHES
    is_movable = problem.mask.is_positional and not problem.p and (not band or band.bottom_right)
    return is_cache and is_movable


def shared_prefix(problem: Problem) -> int:
    """The keys that may be left to one pass: every query must see them all, and alike."""
    layout, band = problem.mask[:2]
    if layout is None or layout.pages is None or not has_agenda(problem):
        return 0
    is_alike = problem.alibi_slopes is None and (band is None or band.left is None)
    if (function := problem.score_mod) is not None:
        is_alike &= not any(x.op in ("batch", "query", "key") for x in function.expression.nodes)
    # That pass also visits the rows between those that share the prefix, and would raise theirs.
    is_alike &= problem.max_scores is None
    return min(layout.shared_prefix, layout.max_k) * is_alike


def paging_reasons(problem: Problem) -> list[str]:
    layout = problem.mask.layout
    if layout is None or layout.pages is None:
        return []
    if not has_agenda(problem):
        return ["paged keys need a mask by position from the bottom right, and no dropout"]
    if not 0 < (room := layout.pages.shape[1] * layout.page_size) < MAX_LENGTH:
        return [f"a row of the page table holds {room} keys; needs 1 to {MAX_LENGTH - 1}"]
    return []


def has_countable_places(problem: Problem) -> bool:
    """Whether TMA can reach each row of the cache by a 32-bit index; see sm90/cache_map.cuh."""
    layout = problem.mask.layout
    if layout is None or layout.pages is None:
        return True

    def places(x: torch.Tensor) -> int:
        page, row = page_stride(x.shape, x.stride(), layout.page_size), addressing.steps(x)[1]
        pages = x.shape[0] * x.shape[1] // layout.page_size
        span = (pages - 1) * page + layout.page_size * row
        return span // max(math.gcd(page, row), addressing.VECTOR_BYTES // x.itemsize)

    return max(places(problem.k), places(problem.v)) < 2**31 - 1
