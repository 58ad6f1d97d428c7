"""What the host hands to the kernels. Strides count elements."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from fmha.native._triton import Rows


@dataclass(frozen=True)
class Config:
    """What is fixed when a kernel is compiled."""

    key_size: int
    key_block: int  # Of the key's first columns. Blocks are powers of two.
    tail_block: int  # Of its other columns, or 0.
    value_size: int
    value_block: int
    shares_tiles: bool  # The value is the key's first block, in the same memory.
    block_rows: int
    block_keys: int
    page_size: int
    int4_groups: int  # 0 unless the cache is int4.
    float8: str  # The dtype of 8-bit codes, without "float8_"; or "".
    converts_fp8: bool  # The GPU has instructions for e4m3fn and e5m2.
    function: Any = None  # A score function, as `Generated`.


@dataclass(frozen=True)
class MergeConfig:
    """The part of a `Config` that the merge depends on."""

    value_size: int
    value_block: int


class Operands(NamedTuple):
    q: Rows
    k: Rows  # In a paged cache and its coefficients, the batch axis counts pages.
    v: Rows
    k_scale_shift: Any  # `Rows` if the cache is FP8, else None.
    v_scale_shift: Any
    k_scale: Any  # `Rows` if the cache has a float8 dtype, else None.
    v_scale: Any
    dense: Any  # `ByScore` or None.
    bias: Any
    slopes: Any  # `Rows` or None; its batch axis counts sequences.
    captures: Any  # What a score function reads. It then applies the scale and the softcap.
    # Triton 3.6 loses a stride of 1 in an inner tuple, unless a constant of the outer one follows.
    end: None = None


class Lengths(NamedTuple):
    """The tensors of a `Layout`; all None when batched."""

    q_start: Any
    k_start: Any
    k_len: Any
    pages: Any


class Results(NamedTuple):
    out: Any
    lse: Any
    sinks: Any
    max_scores: Any
    # Of the sequences that were cut:
    columns: Any  # [slots, G, rows, Kv], not yet divided by the sum.
    weights: Any  # [slots, G, rows, 2]: the largest score, and the sum of exp(score - largest).
    pieces: Any  # [S, 2]: the worker that has the first tile, and the number of pieces.


class Sizes(NamedTuple):
    """Passed one by one, since only then does Triton not compile anew for special values."""

    sequences: Any
    queries: Any  # Axis 1 of the query, and the rows of the key.
    keys: Any
    groups: Any
    heads: Any  # Of a group. A row is one query and one of these; heads vary fastest.
    max_queries: Any  # A longer sequence is broken.
    max_keys: Any
    window_left: Any  # Reach from the diagonal; negative is unbounded.
    window_right: Any
    bottom_right: Any
    table_width: Any
    splits: Any  # Pieces of every sequence, or 0 to divide the batch evenly among `workers`.
    workers: Any  # Programs for each group and block of rows.
