"""The structs that the host fills and the kernels read.

A tensor field is an `Operand` in a plan and a pointer in a kernel; numbers are read at run time.
A field that is `None` is known at compile time, and the code for it is left out.
"""

from typing import Any, NamedTuple

from fmha.native._triton import ByScore, Rows

MAX_LENGTH = 2**29  # Positions are 32-bit, and two of them plus a reach must not overflow.
UNBOUNDED = 2 * MAX_LENGTH


class Table(NamedTuple):
    """Integers with contiguous rows; a broadcast axis has stride 0."""

    ptr: Any
    batch_stride: int
    group_stride: int
    head_stride: int
    row_stride: int
    columns: int


class Bits(NamedTuple):
    """The tensors of `Tiles`, or of `PooledTiles`."""

    cells: Table
    by_query: Table
    by_key: Table
    slots: Table | Any = None


class KeyRanges(NamedTuple):
    """The tensors of `Ranges` and of their `RangeSummary`."""

    start: Table
    end: Table
    bounds: Table
    reach: Table | Any = None


class Slopes(NamedTuple):
    ptr: Any
    sequence_stride: int


class StatedLayout(NamedTuple):
    """The tensors of a `Layout`, which may hold anything, and what they must fit."""

    q_start: Any
    k_start: Any
    k_len: Any
    pages: Any
    pages_per_sequence: int
    page_size: int
    sequences: int
    q_rows: int
    k_rows: int
    key_positions: int  # The rows of the keys, or those that a row of the page table addresses.
    slot: int  # The most keys of one sequence.


class Sequences(NamedTuple):
    """A `Layout` as the survey leaves it: a broken sequence has neither queries nor keys."""

    spans: Any  # int32 [4, S]: first queries, query counts, first keys and key counts.
    pages: Any
    pages_per_sequence: int
    page_size: int


class Dropout(NamedTuple):
    seed: Any
    threshold: int
    keep_scale: float


class KernelProblem(NamedTuple):
    """A `Problem`, as every kernel receives it."""

    q: Rows
    k: Rows
    v: Rows
    sequences: int
    groups: int
    heads: int  # In each group.
    q_rows: int
    k_rows: int
    qk_size: int
    v_size: int
    scale: float
    left: int
    right: int
    bottom_right: int  # 0 or 1.
    softcap: float | Any
    layout: Sequences | Any  # These structs are `None` when absent; kernels ask `Config`.
    bits: Bits | Any
    ranges: KeyRanges | Any
    bias: ByScore | Any
    alibi: Slopes | Any
    dropout: Dropout | Any
    captures: Any  # What a score function reads. It then applies the scale and the softcap.


class Schedule(NamedTuple):
    """A grid of ``tiles * strands`` programs; a strand is one head of one sequence.

    Strands are taken `section` at a time, few enough for what they stream to stay in the L2 cache.
    Where sequences are packed, a strand is one head of them all, and a tile's number tells which.
    """

    tiles: int
    strands: int
    section: int
    heads: int  # Strands in each sequence.
    first_head: int
    first_sequence: int
    sequences_first: int  # 1 if adjacent strands differ in sequence, 0 if in head.
    splits: int = (
        1  # Programs that share the walk of a tile. Each has a strand, and results, of its own.
    )
    packed_heads: int = 1  # Of a group, that share a tile of queries. A power of two.


class Statistics(NamedTuple):
    """Float32 ``[B, G, H, tiles, tile]`` values that the dQ kernel leaves for the dK/dV kernel.

    Every sequence is padded to whole tiles of the dQ kernel, so reading needs no mask.
    """

    peak: Any  # The LSE, or where that is coarse the largest score; +inf for a row without keys.
    rest: Any  # What `peak` leaves of the LSE, in base 2.
    delta: Any  # dO . O - dLSE
    shift: Any  # Unless scores are natural: the whole LSE in base 2, or NaN where it is coarse.
    tiles: int
    tile: int


class Config(NamedTuple):
    """What a kernel is compiled for, beyond the types of its arguments."""

    block_q: int
    block_k: int
    qk_width: int  # The head sizes, rounded up to powers of two.
    v_width: int
    padded_width: bool
    precision: str
    # The backward normalises a row in one kernel and uses it in another, on other tiles and
    # transposed. That is exact only if q . k comes out with the same bits in both.
    repeatable: bool
    float64_products: bool  # Makes them so in the interpreter, whose BLAS rounds by position.
    # ByScore are scaled before the mask and kept in natural units. Otherwise the scale and log2(e)
    # are folded into the exponent, which saves a multiply but needs bare scores, scaled by > 0.
    natural: bool
    # Triton 3.6 cannot compare a struct with `None` if the struct holds a `None` itself.
    has_layout: bool
    has_bits: bool
    has_bias: bool
    has_alibi: bool
    has_dropout: bool
    ranges: int  # For each query; 0 without a mask of key ranges.
    skips_tiles: bool  # By bits or ranges. Not with pages, which scatter a tile's keys.
    # Walks over keys begin at the first that any query sees, which spares their loads a bound.
    # Bits, cells, dropout and wide loads of a bias need tiles at multiples of their size instead.
    anchored: bool
    function: Any = None  # A score function, as `Generated`.
    packs_heads: bool = (
        False  # It follows `Schedule.packed_heads`. No score may depend on its head.
    )
    stages: int | None = None  # Of the loops over tiles, if not those of the launch.

    def with_fallback(self) -> tuple["Config", "Config | None"]:
        """Beside this, what a folded kernel takes for tiles with coarse rows. Those are rare."""
        return self, None if self.natural else self._replace(natural=True, stages=1)


class KeyResults(NamedTuple):
    """What a launch of the dK/dV kernel writes; known at compile time."""

    grad_k: bool
    grad_v: bool
    packed: bool  # The tiles of all sequences are numbered together.
    shared: bool  # Sequences may share keys, so gradients are added, in float32.
    bias_mode: str | None  # "store"; or in float32, "add" or "add_per_key".
