"""Moves tensors between the caller's rank and the one form that backends run."""

from __future__ import annotations

import enum
from typing import NamedTuple

import torch

from fmha._core.mask import MaskSpec


class Heads(enum.Enum):
    """How the caller's head axes become ``G`` key heads with ``H`` query heads each."""

    NONE = enum.auto()  # Rank 3.
    PLAIN = enum.auto()  # Rank 4: a group for each head.
    SHARED = enum.auto()  # Rank 4, key and value expanded from one head: one group.
    GROUPED = enum.auto()  # Rank 5, key and value with one head in a group, or expanded from one.
    DISTINCT = enum.auto()  # Rank 5 otherwise: G * H groups of one.


# Looking up a member of an enum is slow enough to show in the time of a call.
_NONE, _PLAIN, _SHARED, _GROUPED, _DISTINCT = Heads


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether the last head axis of a key or value repeats one head."""
    return tensor.ndim > 3 and tensor.stride(-2) == 0 and tensor.shape[-2] > 1


class Geometry(NamedTuple):
    """The shapes of one call, in the caller's rank."""

    heads: Heads
    q_shape: tuple[int, ...]
    k_shape: tuple[int, ...]
    v_shape: tuple[int, ...]
    out_shape: tuple[int, ...]
    lse_shape: tuple[int, ...]
    is_empty: bool

    @classmethod
    def of(
        cls, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, per_head: bool = False
    ) -> Geometry:
        """With `per_head`, expanded heads count as distinct, so that each gets its own gradient."""
        q, k, v = tuple(query.shape), tuple(key.shape), tuple(value.shape)
        shared = all(x.shape[-2] == 1 or (is_expanded(x) and not per_head) for x in (key, value))
        if len(q) == 3:
            heads = _NONE
        elif len(q) == 4:
            heads = _SHARED if shared and q[2] > 1 else _PLAIN
        else:
            heads = _GROUPED if shared and q[3] else _DISTINCT
        out = q if value.dtype == torch.int32 else (*q[:-1], v[-1])
        lse = (q[0], *(q[2:-1] or (1,)), q[1])
        return cls(heads, q, k, v, out, lse, is_empty=0 in out or 0 in k)

    @property
    def sums_repeats(self) -> bool:
        """Whether an expanded key or value counts as its one head, and so has one gradient."""
        is_shared = self.heads is _SHARED or self.heads is _GROUPED
        return is_shared and (self.k_shape[-2] > 1 or self.v_shape[-2] > 1)

    def of_gradients(self) -> Geometry:
        """With the shapes that `restore_key_gradient` returns in place of the key's and value's."""
        if not self.sums_repeats:
            return self
        k, v = ((*shape[:-2], 1, shape[-1]) for shape in (self.k_shape, self.v_shape))
        return self._replace(k_shape=k, v_shape=v)

    def lower_query(self, x: torch.Tensor) -> torch.Tensor:
        """``[B, M, G, H, _]``, from a query, an output or its gradient."""
        heads = self.heads
        if heads is _PLAIN:
            return x.unsqueeze(3)
        if heads is _GROUPED:
            return x
        if heads is _SHARED:
            return x.unsqueeze(2)
        return x[:, :, None, None] if heads is _NONE else x.flatten(2, 3).unsqueeze(3)

    def lower_key(self, x: torch.Tensor) -> torch.Tensor:
        """``[B, N, G, _]``, from a key or value."""
        heads = self.heads
        if heads is _PLAIN:
            return x
        if heads is _GROUPED:
            return x.select(3, 0)
        if heads is _SHARED:
            return x.narrow(2, 0, 1)
        if heads is _NONE:
            return x.unsqueeze(2)
        return x.expand(-1, -1, -1, self.q_shape[3], -1).flatten(2, 3)

    def lower_lse(self, x: torch.Tensor) -> torch.Tensor:
        """``[B, G, H, M]``, from an LSE or its gradient."""
        heads = self.heads
        if heads is _GROUPED:
            return x
        if heads is _DISTINCT:
            x = x.flatten(1, 2)
        return x.unsqueeze(1 if heads is _SHARED else 2)

    def lower_mask(self, mask: MaskSpec) -> MaskSpec:
        """Regroups the heads of the mask's tensors, which come with rank 4's heads on ``G``."""
        if self.heads is not _SHARED and self.heads is not _DISTINCT:
            return mask
        return mask if mask.is_positional else mask.map_tensors(self._regroup)

    def _regroup(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[1:3] == (1, 1):
            return x
        if self.heads is _SHARED:
            return x.transpose(1, 2)
        return x.expand(-1, *self.q_shape[2:4], -1, -1).flatten(1, 2).unsqueeze(2)

    def restore_query(self, x: torch.Tensor) -> torch.Tensor:
        """The inverse of `lower_query`."""
        heads = self.heads
        if heads is _PLAIN:
            return x.squeeze(3)
        return x if heads is _GROUPED else x.view(*self.q_shape[:-1], x.shape[4])

    def restore_lse(self, x: torch.Tensor) -> torch.Tensor:
        return x if self.heads is _GROUPED else x.view(self.lse_shape)

    def restore_key_gradient(self, grad: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The gradient of a key or value of `shape`; under `sums_repeats`, of its one head."""
        heads = self.heads
        if heads is _PLAIN or heads is _SHARED:
            return grad
        if heads is _NONE:
            return grad.squeeze(2)
        if heads is _DISTINCT:
            return grad.unflatten(2, self.q_shape[2:4]).sum_to_size(shape)
        return grad.unsqueeze(3)

    def restore_bias_gradient(self, grad: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The gradient of a bias that had `shape` before `lower_mask`."""
        if grad.shape == shape:
            return grad
        if self.heads is _SHARED:
            return grad.transpose(1, 2)
        return grad.squeeze(2).unflatten(1, self.q_shape[2:4]).sum_to_size(shape)
