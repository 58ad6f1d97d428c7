"""`KeyRangeMask`: a few ranges of visible keys for each query."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from typing_extensions import Self

from fmha._spec.mask import MAX_RANGES, MaskSpec, Ranges
from fmha._spec.memory import is_intercepted
from fmha.attn_bias import _broadcast
from fmha.attn_bias._base import AttentionBias, Device
from fmha.attn_bias._positions import (
    INT32_MAX,
    SIZE_OFFSET,
    as_integer,
    as_lengths,
    check_integers,
    default_device,
    is_capturing,
    kernel_ready,
    stamp,
    vary_sizes,
    with_version_counters,
)

Tensor = torch.Tensor
_SHAPES = "[M], [M, R], [B, M, R] or [B, (G,) H, M, R]"


class KeyRangeMask(AttentionBias):
    """Query ``i`` sees key ``j`` when ``start[i, r] <= j < end[i, r]`` for some range ``r``.

    Args:
        start: Integers: ``[M]`` for one range a query; otherwise ``[M, R]``, ``[B, M, R]`` or
            ``[B, (G,) H, M, R]`` with up to 4 ranges. The batch and head axes may have size 1.
        end: One past each range's last key. It broadcasts with `start`; either may be a number.
            Ranges may overlap, and are empty where the two are equal.
        check: Whether to read the ranges for their bounds, which waits for a GPU that holds them.
            Unchecked ranges, such as those built inside a CUDA graph or a compiled function, are
            clipped to the keys.
        device: By default that of the tensors given.

    The attributes `start` and `end` are int32, with the ``R`` axis, and may be updated in place.
    Checked ranges are checked again by each call if they are on a CPU. On a GPU they become
    unchecked.
    """

    _is_checked = False
    _furthest: Tensor | None = None  # Its first size tells how far the checked ranges reach.
    _end_stamp: tuple[int, int] | None = None  # When `_furthest` was read.
    _most_ranges = MAX_RANGES

    def __init__(
        self,
        start: Tensor | Sequence[Any] | int,
        end: Tensor | Sequence[Any] | int,
        *,
        check: bool = True,
        device: Device | None = None,
    ) -> None:
        given = [x for x in (start, end) if isinstance(x, Tensor)]
        home = given[0].device if given else torch.device("cpu")
        start, end = _paired(_integers("start", start, home), _integers("end", end, home))
        self._is_checked = check and _can_read(start, end)
        furthest = _checked_furthest(start, end) if self._is_checked else 0
        where = home if given and device is None else default_device(device)
        with with_version_counters():
            self.start, self.end = (_as_int32(x).to(where) for x in (start, end))
        if self._is_checked:
            self._end_stamp = _stamp(self.end)
        # torch.compile bakes in the integers that it reads, but lets sizes vary.
        self._furthest = vary_sizes(torch.empty((furthest + SIZE_OFFSET, 0), device=where))

    @classmethod
    def _of(cls, ranges: Ranges) -> KeyRangeMask:
        """Lowered ranges, of which an intersection of masks may have more than a caller gives."""
        mask = object.__new__(cls)
        mask.start, mask.end = ranges
        mask._most_ranges = max(ranges.start.shape[-1], MAX_RANGES)
        return mask

    @classmethod
    def staircase(
        cls,
        q_steps: Iterable[int],
        kv_steps: Iterable[int] | None = None,
        *,
        device: Device | None = None,
    ) -> KeyRangeMask:
        """Block-causal: the queries of a step see the keys of that step and of all before it."""
        queries = _lengths("q_steps", q_steps)
        keys = queries if kv_steps is None else _lengths("kv_steps", kv_steps)
        if len(queries) != len(keys):
            raise ValueError(
                f"q_steps has {len(queries)} entries and kv_steps {len(keys)}; give each step both"
            )
        return cls(0, keys.cumsum(0).repeat_interleave(queries), device=default_device(device))

    @classmethod
    def prefix_lm(
        cls, length: int, prefix_length: int | Iterable[int], *, device: Device | None = None
    ) -> KeyRangeMask:
        """Causal, but every query sees all of the prefix. A list gives each batch entry its own."""
        length = as_integer("length", length, 0)
        is_batched = isinstance(prefix_length, Iterable)
        prefixes = _lengths("prefix_length", prefix_length if is_batched else [prefix_length])
        if (prefixes > length).any():
            raise ValueError(
                f"prefix_length is {int(prefixes.max())}; it must be at most length, {length}"
            )
        end = torch.maximum(_positions(length) + 1, prefixes[:, None])
        return cls(0, end[..., None] if is_batched else end[0], device=default_device(device))

    @classmethod
    def shared_prefix(
        cls, prefix_length: int, seqlens: Iterable[int], *, device: Device | None = None
    ) -> KeyRangeMask:
        """A prefix, then continuations end to end. Each is causal, and sees the prefix too."""
        (prefix_length,) = as_lengths("prefix_length", [prefix_length])
        lengths = torch.cat(
            [_lengths("prefix_length", [prefix_length]), _lengths("seqlens", seqlens)]
        )
        own_start, own_end = _causal_ranges(lengths)
        start = torch.stack([torch.zeros_like(own_start), own_start], dim=1)
        end = torch.stack([own_start.clamp(max=prefix_length), own_end], dim=1)
        return cls(start, end, device=default_device(device))

    @classmethod
    def causal_documents(
        cls, seqlens: Iterable[int], *, device: Device | None = None
    ) -> KeyRangeMask:
        """Documents end to end, each causal. Unlike the block-diagonal masks it fits any batch."""
        return cls(*_causal_ranges(_lengths("seqlens", seqlens)), device=default_device(device))

    def _with_each_part(self, change: Callable[[Any], Any]) -> Self:
        with with_version_counters():
            moved = super()._with_each_part(change)
        if not torch.compiler.is_compiling() and self._end_stamp == _stamp(self.end):
            moved._end_stamp = _stamp(moved.end)
        return moved

    def __repr__(self) -> str:
        return f"KeyRangeMask({list(self.start.shape)})"

    def _spec(self, scores: _broadcast.Shape, device: torch.device) -> MaskSpec:
        start, end = (kernel_ready(x, device) for x in self._fitted(scores))
        rank = len(scores)
        return MaskSpec(ranges=Ranges(*(_broadcast.in_rank_five(x, rank) for x in (start, end))))

    def _additive(self, shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
        if len(shape) > 5:
            raise ValueError(f"shape is {tuple(shape)}; scores have at most 5 axes")
        scores = (1, *shape) if len(shape) == 2 else tuple(shape)
        visible = covered(Ranges(*(x.to(device) for x in self._fitted(scores))), shape[-1])
        zero = torch.zeros((), dtype=dtype, device=device)
        return torch.where(visible, zero, -torch.inf).expand(scores).reshape(shape)

    def _fitted(self, scores: _broadcast.Shape) -> tuple[Tensor, Tensor]:
        """`start` and `end` in the rank of the scores, checked against them."""
        start, end = self.start, self.end
        check_integers("start", start)
        check_integers("end", end)
        if start.shape != end.shape or start.ndim < 2 or not 0 < end.shape[-1] <= self._most_ranges:
            start, end = _paired(start, end)  # The attributes were assigned to.
        given, rank = list(start.shape), len(scores)
        batch, *heads = given[:-2] or [1]
        if all(size == 1 for size in heads):
            heads = [1] * (rank - 3)
        if len(heads) != rank - 3:
            raise ValueError(
                f"the KeyRangeMask is {given}, with {len(heads)} head axes, but the query has "
                f"{rank - 3}; give it the same ones, or none"
            )
        shape = (batch, *heads, *given[-2:])
        for axis, size in enumerate(shape[:-1]):
            if size != scores[axis] and (size != 1 or axis == rank - 2):
                raise ValueError(
                    f"the KeyRangeMask is {given}, whose axis {_broadcast.axis_name(axis, scores)} "
                    f"has size {size}, but the call has {scores[axis]}; it must be {_SHAPES}"
                )
        self._check_bounds(start, end, scores[-1])
        return start.view(shape), end.view(shape)

    def _check_bounds(self, start: Tensor, end: Tensor, keys: int) -> None:
        furthest = 0 if self._furthest is None else self._furthest.shape[0] - SIZE_OFFSET
        if end.is_cpu and (self._is_checked or furthest) and _can_read(start, end):
            furthest = _checked_furthest(start, end)
        elif furthest > keys and not torch.compiler.is_compiling():
            if self._end_stamp is None:  # Only the values can tell whether they were updated.
                furthest = int(end.max()) if _can_read(end) else 0
            elif self._end_stamp != _stamp(self.end):
                return
        if furthest > keys:
            raise ValueError(
                f"the KeyRangeMask has a range that ends at {furthest}, but axis Mk (keys) has "
                f"size {keys}; end is one past the last visible key, so at most {keys}"
            )


def covered(ranges: Ranges, keys: int) -> Tensor:
    """Bool ``[..., M, keys]``."""
    key = torch.arange(keys, dtype=torch.int32, device=ranges.start.device)
    return ((ranges.start[..., None] <= key) & (key < ranges.end[..., None])).any(-2)


def intersection(a: Ranges, b: Ranges) -> Ranges:
    """The keys that lie in a range of both. It reads nothing, and is linear in the queries.

    Each pair of ranges has a slot of its own, so that a slot serves one purpose from query to
    query, which is what lets kernels skip tiles.
    """
    start = torch.maximum(a.start[..., :, None], b.start[..., None, :]).flatten(4)
    end = torch.minimum(a.end[..., :, None], b.end[..., None, :]).flatten(4)
    if start.shape[4] > MAX_RANGES**2:
        return _joined(start, end, a.start.shape[4] + b.start.shape[4] - 1)
    return Ranges(start.contiguous(), end.contiguous())


def _joined(start: Tensor, end: Tensor, runs: int) -> Ranges:
    """Joins the ranges that overlap or touch, where that is known to leave at most `runs`."""
    start = start.clamp(min=0)
    is_empty = end <= start
    start, order = start.masked_fill(is_empty, INT32_MAX).sort(-1)
    end = end.masked_fill(is_empty, 0).gather(-1, order)
    opens = (start[..., 1:] > end.cummax(-1).values[..., :-1]) & (start[..., 1:] < INT32_MAX)
    run = torch.nn.functional.pad(opens.cumsum(-1), (1, 0))
    blank = start.new_zeros((*start.shape[:-1], runs))
    first = blank.scatter_reduce(-1, run, start, "amin", include_self=False)
    last = blank.scatter_reduce(-1, run, end, "amax")
    return Ranges(torch.minimum(first, last), last)


def _stamp(tensor: Tensor) -> tuple[int, int] | None:
    """Differs after the tensor is updated or replaced."""
    version = stamp(tensor)
    return None if version is None else (id(tensor), version)


def _lengths(name: str, values: Any) -> Tensor:
    return torch.tensor(as_lengths(name, values), dtype=torch.int64, device="cpu")


def _positions(length: int) -> Tensor:
    return torch.arange(length, device="cpu")


def _causal_ranges(lengths: Tensor) -> tuple[Tensor, Tensor]:
    start = (lengths.cumsum(0) - lengths).repeat_interleave(lengths)
    return start, _positions(len(start)) + 1


def _integers(name: str, values: object, device: torch.device) -> Tensor:
    if isinstance(values, int):
        return torch.full((), values, device=device)  # A copy from the host could not be captured.
    if not isinstance(values, Tensor):
        try:
            values = torch.tensor(values, device=device)
        except (TypeError, ValueError, RuntimeError):
            raise ValueError(f"{name} is {values!r:.80}; it must hold integers") from None
    _broadcast.check_strided(name, values)
    dtype = values.dtype
    if values.numel() and (dtype == torch.bool or dtype.is_floating_point or dtype.is_complex):
        raise ValueError(f"{name} is {dtype}; it must hold integers, the positions of keys")
    if values.device != device:
        raise ValueError(f"start is on {device} and end on {values.device}; move one with .to()")
    return values


def _paired(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    """Both in one shape, with the axis of ranges."""
    shapes = list(start.shape), list(end.shape)
    if any(a != b and a != 1 and b != 1 for a, b in zip(*map(reversed, shapes), strict=False)):
        raise ValueError(f"start is {shapes[0]} and end is {shapes[1]}; give them one shape")
    start, end = torch.broadcast_tensors(start, end)
    if start.ndim == 1:
        return start[:, None], end[:, None]
    if not 2 <= start.ndim <= 5 or not 1 <= start.shape[-1] <= MAX_RANGES:
        raise ValueError(
            f"start and end are {list(start.shape)}; they must be {_SHAPES}, where the last axis, "
            f"R (ranges), has size 1 to {MAX_RANGES}. For one range a query, pass start[..., None] "
            "and end[..., None]; for more, use a TileMask"
        )
    return start, end


def _can_read(*tensors: Tensor) -> bool:
    return not is_intercepted() and all(
        type(x) is Tensor and x.numel() and not x.is_meta and not is_capturing(x.device)
        for x in tensors
    )


def _checked_furthest(start: Tensor, end: Tensor) -> int:
    start, end = start.long(), end.long()
    first, shortest, furthest = torch.stack([start.min(), (end - start).min(), end.max()]).tolist()
    if first < 0 or furthest > INT32_MAX:
        found = f"start holds {first}" if first < 0 else f"end holds {furthest}"
        raise ValueError(f"{found}, which is outside axis Mk (keys); ranges run from 0 to its size")
    if shortest < 0:
        where = tuple((end < start).nonzero()[0].tolist())
        raise ValueError(
            f"start is {int(start[where])} and end is {int(end[where])} at {list(where)}, which is "
            "backwards along axis Mk (keys); for an empty range make them equal"
        )
    return furthest


def _as_int32(positions: Tensor) -> Tensor:
    if positions.dtype != torch.int32:
        positions = positions.long().clamp(0, INT32_MAX).to(torch.int32)
    return positions.contiguous()
