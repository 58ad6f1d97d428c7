"""The mirror of ``csrc/include/fmha_decode_params.h``."""

from __future__ import annotations

import struct
from typing import NamedTuple

Strides = tuple[int, int, int]  # Of the batch, row and group axes, in bytes.

_LAYOUT = struct.Struct("17q18i2f")


class DecodeProblem(NamedTuple):
    q: Strides
    k: Strides
    v: Strides
    k_coefficients: Strides
    v_coefficients: Strides
    q_head_stride: int
    slope_stride: int
    device: int
    batch: int
    queries: int
    keys: int
    groups: int
    heads: int
    head_dim: int
    sequences: int
    max_queries: int
    max_keys: int
    window_left: int
    window_right: int
    bottom_right: int
    page_size: int
    table_width: int
    splits: int
    workers: int
    out_is_float32: int
    scale: float
    softcap: float

    def pack(self) -> bytes:
        return _LAYOUT.pack(*(stride for strides in self[:5] for stride in strides), *self[5:])
