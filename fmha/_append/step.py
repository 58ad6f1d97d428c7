"""One append as the kernel and its PyTorch twin see it: validated, and with one order of axes.

Its tensors travel by name:

- "k", and unless the cache is latent "v": the new tokens ``[batch, rows, heads..., size]``. With
  "new_start" ``[S + 1]`` they are packed into a batch of one; otherwise each entry is a sequence.
- "k_cache", "v_cache": ``[pages or entries, rows, heads..., width]``, with "k_scale" and "v_scale"
  or "k_scale_shift" and "v_scale_shift" if their format has such.
- "k_len", with "k_start" and "pages" as in a `Layout`: the lengths with the new tokens, which are
  each sequence's last. Or else "lengths": those without them, of sequences that each fill their
  "pages", their one of "entries", or their own entry.
- "cos", "sin": ``[positions, rotated columns / 2]``. With them "q" is rotated too, which "q_start"
  may pack. "positions" has those of all tokens, or "first_positions" of each sequence's first.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fmha._append import validation
from fmha._append.validation import Form
from fmha._spec.addressing import Operand, contiguous_strides
from fmha._spec.float8 import FLOAT8_DTYPES, broadcast_shape


class Options(NamedTuple):
    is_interleaved: bool = False  # A rotation pairs neighbouring columns, and not the two halves.
    queries_advance: bool = True  # Each query has a position of its own, and not the first.
    rotary_start: int = 0
    page_size: int = 0  # Of "pages". With 0 it is the size of the cache's axis 1.
    slot: int = -1  # The most keys of one sequence, if the cache's size does not say.
    k_scale: float = 1.0  # Of a float8 cache that has no tensor of scales.
    v_scale: float = 1.0


class Cache(NamedTuple):
    """The keys or the values. Axes are ``[outer, rows, G, H, width]``, with expanded heads once."""

    new: Operand
    rows: Operand
    coefficients: Operand | None  # Scales, or FP8's words. Their width is 1; they may broadcast.
    scale: float
    writes_coefficients: bool

    @property
    def is_float8(self) -> bool:
        return self.rows.dtype in FLOAT8_DTYPES

    @property
    def is_packed_fp8(self) -> bool:
        return self.rows.dtype == torch.int32 and self.coefficients is not None

    @property
    def int4_groups(self) -> int:
        """0 in other formats."""
        is_int4 = self.rows.dtype == torch.int32 and self.coefficients is None
        return self.rows.shape[4] - self.new.shape[4] // 8 if is_int4 else 0

    @property
    def heads_share_scale(self) -> bool:
        """Whether a row's scale is to be found over all its heads."""
        own = self.coefficients
        return self.writes_coefficients and own is not None and own.shape[2:4] == (1, 1)


class Step(NamedTuple):
    keys: Cache
    values: Cache | None
    query: Operand | None
    given: dict[str, Operand]  # All tensors in their own shapes.
    options: Options

    @property
    def sequences(self) -> int:
        return (self.given.get("k_len") or self.given["lengths"]).shape[0]

    @property
    def table(self) -> Operand | None:
        """``[S, pages]``. An entry is a sequence's only page."""
        if entries := self.given.get("entries"):
            return entries._replace(shape=(*entries.shape, 1), strides=(*entries.strides, 0))
        return self.given.get("pages")

    @property
    def room(self) -> int:
        """The first position that the cache, or a sequence's pages, cannot hold."""
        return self.keys.rows.shape[1] * (self.table.shape[1] if self.table else 1)

    @property
    def slot(self) -> int:
        return self.room if self.options.slot < 0 else self.options.slot

    @property
    def rotated(self) -> Operand | None:
        q = self.query
        return q and Operand("rotated", q.shape, contiguous_strides(q.shape), q.dtype)


def has_own_rows(shape: Sequence[int], strides: Sequence[int], cache: Sequence[int]) -> bool:
    """Whether scales of this form have one for each row of the cache, and so are written."""
    if len(shape) != len(cache) - 1 or len(shape) < 2 or shape[0] * shape[1] <= 1:
        return False
    return all(shape[i] == cache[i] and (shape[i] == 1 or strides[i] != 0) for i in range(2))


@functools.lru_cache(maxsize=1024)
def describe(forms: tuple[Form, ...], options: Options) -> Step:
    """Raises `ValueError` for tensors that do not fit together."""
    validation.check_devices({form[0]: form[-1] for form in forms})
    given = {form[0]: Operand(form[0], tuple(form[1]), *form[2:-1]) for form in forms}
    keys = _cache("k", given, options.k_scale, options.page_size)
    values = _cache("v", given, options.v_scale, options.page_size) if "v" in given else None
    validation.check_step(given, options.rotary_start)
    return Step(keys, values, _in_rank_five(given["q"]) if "q" in given else None, given, options)


def _cache(name: str, given: dict[str, Operand], scale: float, page_size: int) -> Cache:
    new, rows = given[name], given[f"{name}_cache"]
    held = given.get(f"{name}_scale") or given.get(f"{name}_scale_shift")
    validation.check_format(new, rows, held)
    coefficients, is_written = None, False
    if held is not None:
        is_written = rows.dtype == torch.int32 or has_own_rows(held.shape, held.strides, rows.shape)
        coefficients = _in_pages(_as_coefficients(held, rows), rows, page_size)
    stored = _without_repeats(_in_rank_five(rows), (2, 3))
    own = _in_rank_five(new)
    # The new tokens may repeat one head for several that the cache keeps apart.
    own = _without_repeats(own, [axis for axis in (2, 3) if stored.shape[axis] == 1])
    validation.check_heads(new, rows, own, stored, coefficients, is_written)
    return Cache(own, _in_pages(stored, rows, page_size), coefficients, scale, is_written)


def _in_rank_five(x: Operand) -> Operand:
    if len(x.shape) == 5:
        return x
    return x._replace(
        shape=(*x.shape[:3], 1, x.shape[3]), strides=(*x.strides[:3], 0, x.strides[3])
    )


def _as_coefficients(x: Operand, cache: Operand) -> Operand:
    shape, strides = broadcast_shape(x.shape, cache.shape), x.strides
    validation.check_coefficients(x, shape, cache)
    if len(x.shape) == 1:  # It runs over the heads, which may be two axes.
        strides = tuple(x.strides[0] * n for n in contiguous_strides(shape))
    strides = (0,) * (len(shape) - len(strides)) + strides
    own = _in_rank_five(x._replace(shape=(*shape, 1), strides=(*strides, 0)))
    return _without_repeats(own, (0, 1, 2, 3))


def _without_repeats(x: Operand, axes: Sequence[int]) -> Operand:
    shape = [min(n, 1) if i in axes and not x.strides[i] else n for i, n in enumerate(x.shape)]
    return x._replace(shape=tuple(shape))


def _in_pages(x: Operand, cache: Operand, page_size: int) -> Operand:
    """`x` is `cache` or its coefficients. The pages of ``[1, rows, ...]`` get an axis."""
    if not page_size or cache.shape[0] != 1 or x.shape[1] != cache.shape[1]:
        return x
    shape = x.shape[1] // page_size, page_size, *x.shape[2:]
    return x._replace(shape=shape, strides=(page_size * x.strides[1], *x.strides[1:]))
