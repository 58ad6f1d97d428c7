"""Plans the one launch that turns 16-bit q, k and v into float8_e4m3fn codes and their scales.

With a scale for each row of q, and for each block of `BLOCK` keys and values::

    q . k = q_scales * k_scales * (q_codes . k_codes) + score_offsets
    v     = v_scales * v_codes

The keys lose a mean, for which `score_offsets` makes up. Then q and k are turned by the same
orthogonal matrix, which spreads an outlier over many columns. Any vector would be exact as the
mean, so it is estimated from a sample of the sequence's keys. The codes of q and k are padded to a
multiple of 64 columns.

Without a layout, block ``j`` starts at row ``j * BLOCK``. If `first` is the row of packed sequence
``s``'s first key in the band, its block ``j`` starts at ``first + j * BLOCK``, and has the scale at
``first // BLOCK + s + j``. Every scale of a block is written. The codes of keys outside the band
are not, and neither is anything for the rows of a sequence whose queries are broken.
"""

import math
from typing import Any, NamedTuple

import torch

from fmha._append.launch import Encoding
from fmha._ops.draft import Draft
from fmha._ops.steps import launch_triton
from fmha._spec.addressing import VECTOR, Operand, is_readable
from fmha._spec.float8 import FLOAT8_DTYPES
from fmha._spec.mask import Band
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.native import _triton_support
from fmha.native._triton import AlignedStride, Launch, Stride

BLOCK = 256

_KERNELS = "fmha.backends.cutlass_fp8._quantize_kernels.programs"
_CODE = torch.float8_e4m3fn
_NARROW_PIECE, _WIDE_PIECE = 64, 128  # The matrix of a wider one would crowd shared memory.
_SAMPLES = 32  # Keys from which a mean is estimated.
_SEQUENCES = 512  # That a program looks at at once.
_EVICTION = "evict_first"  # Codes are not to push out of the L2 cache what is read a second time.
_E4M3 = Encoding(0, 0, mantissa_bits=3, exponent_bias=7, largest=torch.finfo(_CODE).max)


class Tuning(NamedTuple):
    """The rows that a program holds at a time are a power of two, from 64 to `BLOCK`."""

    query_rows: int
    key_rows: int
    value_rows: int
    warps: int
    registers: int | None


# By the larger head size, padded. With 168 registers, three programs share a multiprocessor.
TUNINGS = {
    64: Tuning(128, 128, 128, warps=4, registers=168),
    128: Tuning(64, 64, 64, warps=4, registers=168),
    192: Tuning(64, 64, 64, warps=4, registers=None),
    256: Tuning(64, 64, 64, warps=4, registers=None),
}


class Strided(NamedTuple):
    ptr: Any
    batch_stride: int
    row_stride: int
    group_stride: int
    head_stride: int
    column_stride: int | None = None  # None if columns are adjacent, so that accesses are wide.


class Quantized(NamedTuple):
    """One of q, k and v, and what is made of it."""

    x: Strided
    codes: Strided
    scales: Strided
    offsets: Strided | None


class Call(NamedTuple):
    q_start: Any  # None if each batch entry is a sequence.
    k_start: Any
    sequences: int
    queries: int
    keys: int
    groups: int
    heads: int
    # Some query sees each key from ``keys - queries - left`` up to ``queries + right``.
    left: int
    right: int
    query_blocks: int
    key_blocks: int
    key_programs: int  # Those of keys and values, which come before those of queries.


class Form(NamedTuple):
    """How a program holds one of q, k and v. A constant of the kernel, as is `Config`."""

    size: int
    stored: int  # Columns of the codes.
    rows: int  # Of a chunk.
    pieces: int
    width: int  # Of a piece.
    is_rotated: bool
    is_aligned: bool  # Rows are contiguous, and start where the widest load can.


class Config(NamedTuple):
    block: int
    samples: int
    sequences: int
    eviction: str
    # Triton's interpreter neither multiplies bfloat16 nor rounds to float8 as a GPU does.
    interpreted: Encoding | None


def reasons(problem: Problem, target: Target) -> list[str]:
    return _triton_support.unavailable_reasons(target)


def workspace_bytes(problem: Problem) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in _buffers(problem).values())


def plan(draft: Draft) -> None:
    """Adds the buffers of codes, scales and offsets, and the step that fills them.

    Over keys and values that are float8 already, there are only "q_codes" and "q_scales".
    """
    allocate(draft)
    launch_triton(draft, [launch_for(draft)])


def allocate(draft: Draft) -> None:
    for name, (shape, dtype) in _buffers(draft.problem).items():
        draft.allocate(name, shape, dtype)


def launch_for(draft: Draft) -> Launch:
    """The draft has the buffers."""
    problem, operands = draft.problem, draft.operands
    tuning = TUNINGS[_padded(max(problem.q.shape[-1], problem.v.shape[-1]))]
    is_interpreted = _triton_support.interpreting() and not draft.target.hypothetical
    config = Config(BLOCK, _SAMPLES, _SEQUENCES, _EVICTION, _E4M3 if is_interpreted else None)
    call, query = _call(draft), _form(problem.q, tuning.query_rows, _has_wide_keys(problem))
    arguments: tuple[Any, ...] = call, _quantized(operands, "q")
    constants: tuple[Any, ...] = query, config
    kernel = "quantize_queries"
    if _has_wide_keys(problem):
        kernel = "quantize"
        arguments += _quantized(operands, "k"), _quantized(operands, "v"), _shown_keys(operands)
        key = _form(problem.k, tuning.key_rows, True)
        constants = query, key, _form(problem.v, tuning.value_rows, False), config
    programs = call.key_programs + len(problem.q) * call.query_blocks * call.groups * call.heads
    options = tuning.warps, None, tuning.registers
    return Launch(f"{_KERNELS}:{kernel}", programs, arguments, constants, *options)


def _has_wide_keys(problem: Problem) -> bool:
    return problem.k.dtype not in FLOAT8_DTYPES


def _padded(size: int) -> int:
    return -(-size // _NARROW_PIECE) * _NARROW_PIECE


def _count_blocks(problem: Problem, rows: int) -> int:
    layout = problem.mask.layout
    if layout is None or not _has_wide_keys(problem):
        return -(-rows // BLOCK)
    return rows // BLOCK + layout.num_sequences + 1


def _buffers(problem: Problem) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    *rows, size = problem.q.shape
    by_row = tuple(rows), torch.float32
    if not _has_wide_keys(problem):
        return {"q_codes": ((*rows, size), _CODE), "q_scales": by_row}
    batch, keys, groups, _ = problem.k.shape
    by_block = (batch, _count_blocks(problem, keys), groups), torch.float32
    return {
        "q_codes": ((*rows, _padded(size)), _CODE),
        "k_codes": ((batch, keys, groups, _padded(size)), _CODE),
        "v_codes": (tuple(problem.v.shape), _CODE),
        "q_scales": by_row,
        "score_offsets": by_row,
        "k_scales": by_block,
        "v_scales": by_block,
    }


def _form(x: torch.Tensor, rows: int, is_rotated: bool) -> Form:
    size, padded = x.shape[-1], _padded(x.shape[-1])
    width = _NARROW_PIECE if padded % _WIDE_PIECE else _WIDE_PIECE
    stored = padded if is_rotated else size
    return Form(size, stored, rows, padded // width, width, is_rotated, is_readable(x))


def _call(draft: Draft) -> Call:
    problem = draft.problem
    batch, queries, groups, heads, _ = problem.q.shape
    keys = problem.k.shape[1] if _has_wide_keys(problem) else 0
    layout = problem.mask.layout
    starts: tuple[Any, Any, int] = None, None, 0
    if layout is not None and _has_wide_keys(problem):
        q_start = draft.operands["q_start"]
        starts = q_start, draft.operands.get("k_start", q_start), layout.num_sequences
    # On the side of its own corner, a band hides no key from all queries.
    band = problem.mask.band or Band(None, None, False)
    reaches = (band.left, None) if band.bottom_right else (None, band.right)
    left, right = (keys if reach is None else min(reach, keys) for reach in reaches)
    blocks = _count_blocks(problem, queries), _count_blocks(problem, keys)
    key_programs = 2 * batch * blocks[1] * groups
    return Call(*starts, queries, keys, groups, heads, left, right, *blocks, key_programs)


def _vectors(x: Operand) -> Strided:
    """Of q, k, v or their codes."""
    *outer, last = x.steps
    stride = Stride if math.gcd(*outer) % VECTOR else AlignedStride
    if x.dtype == _CODE:
        x, stride = x._replace(dtype=torch.uint8), Stride
    return Strided._make([x, *map(stride, (*outer, 0)[:4]), None if last == 1 else Stride(last)])


def _numbers(x: Operand) -> Strided:
    return Strided._make([x, *map(Stride, (*x.steps, 0)[:4]), None])


def _quantized(operands: dict[str, Operand], name: str) -> Quantized:
    offsets = operands.get("score_offsets") if name == "q" else None
    vectors = _vectors(operands[name]), _vectors(operands[f"{name}_codes"])
    return Quantized(*vectors, _numbers(operands[f"{name}_scales"]), offsets and _numbers(offsets))


def _shown_keys(operands: dict[str, Operand]) -> Strided:
    """A mask that has one row for all of a group's queries, before or after it is classified."""
    if (mask := operands.get("dense")) is not None:
        batch, group, head, query, key = mask.steps
    elif (mask := operands.get("by_key")) is not None:
        batch, group, head, key, query = mask.steps
    if mask is None or head or query:
        return Strided(None, 0, 0, 0, 0)
    return Strided._make(
        [mask._replace(is_aligned=False), *map(Stride, (batch, key, group, 0)), None]
    )
