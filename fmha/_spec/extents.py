"""The sizes of a problem and the reach of its band, as the kernels' parameters state them."""

from typing import NamedTuple

from fmha._spec.mask import MaskPart
from fmha._spec.pages import key_rows
from fmha._spec.problem import Problem

LONGEST_REACH = 2**30
FEW_QUERIES = 16  # With at most these in a sequence, a call may be a step of decoding.
MANY_KEYS = 256  # Worth splitting. A value of `rough_length`, so no plan serves both sides of it.
CACHES = (MaskPart.PADDED, MaskPart.GAPPY, MaskPart.PAGED)


class Extents(NamedTuple):
    """The fields have the names that they have in the C structs."""

    batch: int
    queries: int  # Axis 1 of the query, and the rows of the key.
    keys: int
    groups: int
    heads: int  # In each group.
    key_dim: int
    value_dim: int
    sequences: int  # The batch, or those of the layout.
    max_queries: int  # Bounds on one sequence.
    max_keys: int
    window_left: int  # Reach from the diagonal; negative is unbounded.
    window_right: int
    bottom_right: bool

    @staticmethod
    def of(problem: Problem) -> "Extents":
        batch, queries, groups, heads, key_dim = problem.q.shape
        keys, value_dim = key_rows(problem), problem.v.shape[-1]
        layout, bounds = problem.mask.layout, (batch, queries, keys)
        if layout is not None:
            bounds = layout.num_sequences, layout.max_q, layout.max_k
        *reaches, bottom_right = problem.mask.band or (None, None, False)
        left, right = (-1 if x is None else min(x, LONGEST_REACH) for x in reaches)
        sizes = batch, queries, keys, groups, heads, key_dim, value_dim
        return Extents(*sizes, *bounds, left, right, bool(bottom_right))

    @property
    def typical_keys(self) -> int:
        """What to tune for in place of `max_keys`, so that a growing cache keeps its plan."""
        return rough_length(self.max_keys) if self.queries <= FEW_QUERIES else self.max_keys

    @property
    def mean_queries(self) -> float:
        return max(self.batch * self.queries / self.sequences, 1)

    @property
    def mean_keys(self) -> float:
        return max(min(self.batch * self.keys / self.sequences, self.typical_keys), 1)

    @property
    def seeing_share(self) -> float:
        """Of the queries. A band shows no key to those that lie far beyond the keys."""
        reach = self.window_right if self.bottom_right else self.window_left
        if reach < 0 or self.queries <= FEW_QUERIES:  # Their keys are counted only roughly.
            return 1.0
        return min((self.mean_keys + reach) / self.mean_queries, 1.0)

    @property
    def visible_keys(self) -> int:
        """About the most that one sequence's queries see together."""
        if min(self.window_left, self.window_right) < 0:
            return self.typical_keys
        return min(self.typical_keys, self.window_left + self.window_right + self.max_queries)


def rough_length(keys: int) -> int:
    """Rounded down by less than an eighth, or else to a multiple of 32; but at least 1."""
    return keys & -_grain(keys) or 1


def longest_alike(keys: int) -> int:
    """The most keys that have the same rough length."""
    return keys | _grain(keys) - 1


def _grain(keys: int) -> int:
    return 1 << max(keys.bit_length() - 4, 5)


def is_decoding(problem: Problem) -> bool:
    """A few queries a sequence, over a cache or many keys."""
    extents, layout = Extents.of(problem), problem.mask.layout
    is_cache = layout is not None and layout.kind in CACHES
    is_long = extents.max_keys >= MANY_KEYS
    return extents.max_queries <= FEW_QUERIES and (is_cache or is_long)
