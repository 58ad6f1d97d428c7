"""Keeps the rule of `fmha._spec.sequences` for kernels that trust a layout blindly.

They get offsets that are in bounds whatever the layout's tensors hold, and their results are
corrected afterwards. All of it happens on the device.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from fmha._spec.mask import Layout, MaskPart
from fmha._spec.problem import Problem
from fmha._spec.sequences import broken_sequences
from fmha.backends._seen_keys import effective_band

Tensor = torch.Tensor


class Confined(NamedTuple):
    """A layout without pages, made safe.

    The kernels size their grids by ``max_q`` and ``max_k``, so a longer sequence counts as broken.
    So does one whose packed rows overlap an earlier sequence's.
    """

    q_start: Tensor  # int32 [S + 1], rising and within the query.
    packed_k_start: Tensor | None  # Likewise, if the keys are packed.
    k_begin: Tensor  # int32 [S]: the first key that some query sees.
    k_count: Tensor  # int32 [S]: how many are seen; none in a broken sequence.
    is_sound: Tensor  # bool [M]: the query belongs to a sequence that is not broken.
    is_broken: Tensor  # bool [M]. A query that is neither belongs to no sequence.

    @staticmethod
    def of(problem: Problem, layout: Layout) -> "Confined":
        rows, key_rows = problem.q.shape[1], problem.k.shape[1]
        q_start = _rising(layout.q_start, rows)
        moved, queries = q_start != layout.q_start, q_start.diff()
        broken = moved[:-1] | moved[1:] | (queries > layout.max_q)

        assert layout.k_start is not None
        if layout.kind is not MaskPart.PACKED:
            assert layout.k_len is not None
            k_start, begin, count = None, layout.k_start[: len(queries)], layout.k_len
            broken |= broken_sequences(layout, rows, key_rows)
        elif layout.k_start is layout.q_start and rows == key_rows:
            k_start, begin, count = q_start, q_start[:-1], queries
        else:
            k_start = _rising(layout.k_start, key_rows)
            begin, count, k_moved = k_start[:-1], k_start.diff(), k_start != layout.k_start
            broken |= k_moved[:-1] | k_moved[1:]
        broken |= count > layout.max_k

        band = effective_band(problem) if k_start is not q_start else None
        if band is not None and band.bottom_right and band.left is not None:
            seen = count.minimum(queries + band.left)
            begin, count = begin + (count - seen), seen
        elif band is not None and not band.bottom_right and band.right is not None:
            count = count.minimum(queries + band.right)

        # Places 0 and S + 1 are before the first sequence and after the last. A last offset that
        # had to move leaves the rows of a broken sequence there.
        place = _places(q_start, rows)
        return Confined(
            q_start,
            k_start,
            begin.masked_fill(broken, 0),
            count.masked_fill(broken, 0),
            pad(~broken, (1, 1))[place],
            torch.cat([pad(broken, (1, 0)), moved[-1:]])[place],
        )

    def correct(self, result: Tensor, axis: int, unowned: float = 0.0) -> Tensor:
        """In place: NaN for broken sequences, and `unowned` for queries outside all sequences."""
        fill = torch.where(self.is_broken, math.nan, unowned).to(result.dtype)
        shape = (-1,) + (1,) * (result.ndim - 1 - axis)
        return torch.where(self.is_sound.view(shape), result, fill.view(shape), out=result)

    def unseen_keys(self, key_rows: int) -> Tensor:
        """Bool ``[N, 1, 1]``, for packed keys."""
        assert self.packed_k_start is not None
        place = _places(self.packed_k_start, key_rows)
        offset = torch.arange(key_rows, device=place.device) - pad(self.k_begin, (1, 1))[place]
        return ((offset < 0) | (offset >= pad(self.k_count, (1, 1))[place]))[:, None, None]


def _rising(offsets: Tensor, rows: int) -> Tensor:
    """An offset that is out of bounds or runs backwards takes the value of the one before it."""
    return offsets.masked_fill((offsets < 0) | (offsets > rows), 0).cummax(0).values


def _places(offsets: Tensor, rows: int) -> Tensor:
    """For each row, one more than the number of its sequence."""
    row = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, row, right=True)
