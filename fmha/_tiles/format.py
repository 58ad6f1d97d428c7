"""The units in which masks are summarized."""

from typing import NamedTuple

import torch

from fmha._spec.mask import CELL

WORD = 32  # Entries in an int32.
LINE = 128  # Rows of bits are padded to a multiple of this, so that each is 16-byte aligned.


class RangeSummary(NamedTuple):
    """What a kernel needs of `Ranges` to skip a tile or leave it unmasked. Contiguous int32.

    ``bounds`` is ``[..., ceil(M/64), R, 4]``. For each 64 queries and each range, it holds the
    least start and greatest end among those that are not empty (0 and 0 if all are), then the
    greatest start and least end among all. The first pair encloses every key that one of the
    queries sees, and the second holds the keys that all of them see.

    ``reach`` is ``[..., ceil(N/64), 2]``. For each 64 keys, it holds the first and one past the
    last group of 64 queries whose enclosing bounds touch them (0 and 0 if none does). Only a
    backward needs it.
    """

    bounds: torch.Tensor
    reach: torch.Tensor | None = None


def cells_in(size: int) -> int:
    return (size + CELL - 1) // CELL


def words_in(size: int) -> int:
    return (size + LINE - 1) // LINE * (LINE // WORD)
