"""Moves tensors between the caller's rank and the one form that backends run."""

import enum
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from fmha._spec.addressing import unexpanded
from fmha._spec.float8 import SCALE_TENSORS, broadcastable, varies_within_group
from fmha._spec.formats import SCALE_SHIFT_TENSORS, output_size
from fmha._spec.mask import SCORE_TENSORS, Layout
from fmha._spec.scores import MODIFIERS


class Heads(enum.Enum):
    """How the caller's head axes become ``G`` key heads with ``H`` query heads each."""

    NONE = enum.auto()  # Rank 3.
    PLAIN = enum.auto()  # Rank 4: a group for each head.
    SHARED = enum.auto()  # Rank 4, key and value expanded from one head: one group.
    GROUPED = enum.auto()  # Rank 5, key and value with one head in a group, or expanded from one.
    DISTINCT = enum.auto()  # Rank 5 otherwise: G * H groups of one.


_NONE, _PLAIN, _SHARED, _GROUPED, _DISTINCT = Heads


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether the last head axis of a key or value repeats one head."""
    return tensor.ndim > 3 and tensor.stride(-2) == 0 and tensor.shape[-2] > 1


def cache_rows(query: torch.Tensor, key: torch.Tensor) -> int:
    """The keys of one batch entry, or of all pages: what a mask's columns count."""
    return key.shape[0] * key.shape[1] if query.shape[0] == 1 else key.shape[1]


def joined_pages(x: torch.Tensor) -> torch.Tensor:
    """``[1, rows, ...]`` from ``[pages, page_size, ...]``, which is a copy unless they lie so."""
    return x.flatten(0, 1).unsqueeze(0)


class Geometry(NamedTuple):
    """The shapes of one call, in the caller's rank."""

    heads: Heads
    q_shape: tuple[int, ...]
    k_shape: tuple[int, ...]
    v_shape: tuple[int, ...]
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]
    is_empty: bool
    keeps_pages: bool = False  # Otherwise a page axis is joined with the next, by copy if need be.

    @classmethod
    def of(
        cls, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, per_head: bool = False
    ) -> "Geometry":
        """With `per_head`, expanded heads count as distinct, so that each gets its own gradient."""
        q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
        shared = all(x.shape[-2] == 1 or (is_expanded(x) and not per_head) for x in (key, value))
        if len(q) == 3:
            heads = _NONE
        elif len(q) == 4:
            heads = _SHARED if shared and q[2] > 1 else _PLAIN
        else:
            heads = _GROUPED if shared and q[3] else _DISTINCT
        out = (*q[:-1], output_size(query, value))
        lse = (q[0], *(q[2:-1] or (1,)), q[1])
        return cls(heads, q, k, v, out, lse, is_empty=0 in out or 0 in k)

    @classmethod
    def of_call(cls, tensors: Mapping[str, torch.Tensor], per_head: bool = False) -> "Geometry":
        """Repeats of a float8 head also count as distinct where each has a scale of its own."""
        per_head = per_head or any(
            varies_within_group(tensors[name], tensors[name[0]].shape)
            for name in SCALE_TENSORS
            if name in tensors
        )
        return cls.of(tensors["q"], tensors["k"], tensors["v"], per_head)

    def in_place(self, tensors: Mapping[str, torch.Tensor]) -> "Geometry":
        """The geometry that copies no pages of these `tensors`; see `fmha._spec.pages`."""
        if not self.has_page_axis or self.is_empty or self.k_shape[1] == 1:
            return self
        by_key = [tensors[name] for name in tensors.keys() & ("k", "v", *SCALE_SHIFT_TENSORS)]
        for name in tensors.keys() & SCALE_TENSORS:
            shape = self._cache_shape(name)
            by_key.append(broadcastable(tensors[name], shape).expand(shape[:-1]))
        is_apart = any(x.stride(0) != x.shape[1] * x.stride(1) for x in by_key)
        return self._replace(keeps_pages=is_apart)

    @property
    def has_page_axis(self) -> bool:
        return self.k_shape[0] != self.q_shape[0]

    @property
    def key_rows(self) -> int:
        return self.k_shape[1] * (self.k_shape[0] if self.has_page_axis else 1)

    @property
    def sums_repeats(self) -> bool:
        """Whether an expanded key or value counts as its one head, and so has one gradient."""
        is_shared = self.heads is _SHARED or self.heads is _GROUPED
        return is_shared and (self.k_shape[-2] > 1 or self.v_shape[-2] > 1)

    def lower(self, name: str, x: torch.Tensor) -> torch.Tensor:
        """The call's tensor of this name, as a `Problem` or its `BackwardInputs` hold it."""
        if name in ("q", "out", "grad_out"):
            return self._lower_query(x)
        if name in ("k", "v"):
            return self._lower_pages(self._lower_key(x))
        if name in ("lse", "grad_lse", "max_scores"):
            return self._lower_lse(x)
        if name in SCORE_TENSORS:
            return self._regroup(x)
        if name in SCALE_SHIFT_TENSORS:
            return self._lower_pages(self._lower_key(x.unsqueeze(-1)).squeeze(3))
        if name in SCALE_TENSORS:
            cache = self._cache_shape(name)
            assert self.heads in (_PLAIN, _DISTINCT) or not varies_within_group(x, cache)
            return self._lower_pages(self._lower_scale(x, cache, self._lower_key))
        if name == "q_scale":
            return self._lower_scale(x, self.q_shape, self._lower_query)
        if name in MODIFIERS:
            return MODIFIERS[name].lower(x, *self.groups_and_heads)
        return x

    def restore(self, name: str, x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """A result of an op, in the caller's `shape`. A broadcast input's gradient is summed."""
        if self.heads is _DISTINCT and x.numel() != math.prod(shape):
            if name == "dbias":
                return x.squeeze(2).unflatten(1, self.q_shape[2:4]).sum_to_size(shape)
            return x.reshape(*shape[:2], *self.q_shape[2:4], x.shape[-1]).sum_to_size(shape)
        return x.reshape(shape)

    def result_shape(self, name: str) -> tuple[int, ...]:
        """Under `sums_repeats`, the gradient of a key or value is that of its one head."""
        if name in ("dk", "dv"):
            shape = self.k_shape if name == "dk" else self.v_shape
            return (*shape[:-2], 1, shape[-1]) if self.sums_repeats else shape
        return {"out": self.out_shape, "lse": self.lse_shape, "dq": self.q_shape}[name]

    @property
    def groups_and_heads(self) -> tuple[int, int]:
        count = math.prod(self.q_shape[2:-1])
        if self.heads is _GROUPED:
            return self.q_shape[2], self.q_shape[3]
        return (1, count) if self.heads is _SHARED else (count, 1)

    def packed_lse(self, lse: torch.Tensor, layout: Layout | None) -> torch.Tensor:
        """`lse` without the padding that other libraries' kernels give it."""
        wanted = self.lse_shape
        rows = wanted[-1]
        if lse.ndim == len(wanted) and lse.shape[1:-1] == wanted[1:-1]:
            if lse.shape[0] == wanted[0] and lse.shape[-1] >= rows:
                return lse[..., :rows]
            if layout and lse.shape[0] == layout.num_sequences and lse.shape[-1] >= layout.max_q:
                row = torch.arange(rows, device=lse.device)
                sequence = torch.searchsorted(layout.q_start, row, right=True) - 1
                return lse[sequence, ..., row - layout.q_start[sequence]].movedim(0, -1)[None]
        raise ValueError(
            f"lse has shape {list(lse.shape)}, but a query of {list(self.q_shape)} needs "
            f"{list(wanted)} (the last axis may be longer). Pass the one that the forward returned."
        )

    def _lower_query(self, x: torch.Tensor) -> torch.Tensor:
        if self.heads is _GROUPED:
            return x
        if self.heads is _SHARED:
            return x.unsqueeze(2)
        return x[:, :, None, None] if self.heads is _NONE else x.flatten(2, -2).unsqueeze(3)

    def _lower_key(self, x: torch.Tensor) -> torch.Tensor:
        if self.heads is _PLAIN:
            return x
        if self.heads is _GROUPED:
            return x.select(3, 0)
        if self.heads is _SHARED:
            return x.narrow(2, 0, 1)
        if self.heads is _NONE:
            return x.unsqueeze(2)
        return x.expand(-1, -1, -1, self.q_shape[3], -1).flatten(2, 3)

    def _lower_pages(self, x: torch.Tensor) -> torch.Tensor:
        return joined_pages(x) if self.has_page_axis and not self.keeps_pages else x

    def _cache_shape(self, scale: str) -> tuple[int, ...]:
        return self.k_shape if scale == "k_scale" else self.v_shape

    @staticmethod
    def _lower_scale(
        x: torch.Tensor, shape: tuple[int, ...], lower: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        """For a tensor of this `shape`, which `lower` lowers. Blocks stay blocks.

        The rows are expanded last, so that no cast or copy stores their repeats.
        """
        by_head = unexpanded(broadcastable(x, shape)).float().expand(-1, -1, *shape[2:-1])
        lowered = lower(by_head.unsqueeze(-1)).squeeze(-1)
        return lowered.expand(
            shape[0], shape[1] if lowered.shape[1] == 1 else -1, *lowered.shape[2:]
        )

    def _lower_lse(self, x: torch.Tensor) -> torch.Tensor:
        if self.heads is _GROUPED:
            return x
        return x.flatten(1, -2).unsqueeze(1 if self.heads is _SHARED else 2)

    def _regroup(self, x: torch.Tensor) -> torch.Tensor:
        """A mask's tensors come with the heads of a rank-4 call on ``G``."""
        if self.heads not in (_SHARED, _DISTINCT) or x.shape[1:3] == (1, 1):
            return x
        if self.heads is _SHARED:
            return x.transpose(1, 2)
        return x.expand(-1, *self.q_shape[2:4], -1, -1).flatten(1, 2).unsqueeze(2)
