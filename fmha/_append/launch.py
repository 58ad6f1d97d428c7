"""Plans and launches the kernel that appends."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fmha._append.quantize import least_scale
from fmha._append.step import Cache, Options, Step, describe
from fmha._append.validation import Form
from fmha._spec.addressing import VECTOR, Operand
from fmha._spec.float8 import FLOAT8_DTYPES
from fmha._spec.formats import fp8_dtype
from fmha._spec.problem import Tensors
from fmha._spec.target import actual_target, on_device
from fmha.native._triton import AlignedStride, Launch, Stride, bind

_ELEMENTS = 1024  # Of one program, unless one head is wider or the heads share a scale.
SEQUENCES = 256  # That a program looks at at once.


class Heads(NamedTuple):
    ptr: Any
    outer_stride: int
    row_stride: int
    group_stride: int
    head_stride: int
    column_stride: int | None  # None if columns are adjacent, so that accesses are wide.


class Table(NamedTuple):
    ptr: Any
    row_stride: int
    column_stride: int


class Tokens(NamedTuple):
    """The queries or the new keys, and how programs divide them."""

    starts: Table | None  # None if each batch entry is a sequence.
    rows: int  # Of one batch entry.
    blocks: int  # Programs for each token.
    programs: int


class Source(NamedTuple):
    x: Heads
    heads: int
    heads_in_group: int


class Target(NamedTuple):
    rows: Heads
    coefficients: Heads | None
    scale: float


class Places(NamedTuple):
    """Where the new tokens go. It has `lengths`, without them, or `k_len`, with them."""

    lengths: Table | None
    k_len: Table | None
    k_start: Table | None
    table: Table | None
    sequences: int
    pages: int
    page_size: int
    room: int
    slot: int


class Rotary(NamedTuple):
    cos: Table
    sin: Table
    rows: int
    positions: Table | None
    first_positions: Table | None


class Rotation(NamedTuple):
    """A constant of the kernel, as is `Encoding`."""

    start: int
    half: int  # Of the columns that turn.
    is_interleaved: bool
    queries_advance: bool


class Encoding(NamedTuple):
    size: int
    columns: int  # The next power of two.
    int4_groups: int = 0
    is_packed_fp8: bool = False
    finds_scale: bool = False
    heads_share_scale: bool = False
    least_scale: float = 0.0
    # Of an 8-bit float.
    mantissa_bits: int = 0
    exponent_bias: int = 0
    largest: float = 0.0
    has_negative_zero: bool = True


def allocate_results(tensors: Tensors) -> Tensors:
    results = {}
    if (lengths := tensors.get("lengths")) is not None:
        results["new_lengths"] = lengths.new_empty(lengths.shape, dtype=torch.int32)
    if (query := tensors.get("q")) is not None:
        results["rotated"] = query.new_empty(query.shape)
    return results


def append(tensors: Tensors, forms: tuple[Form, ...], options: Options) -> Tensors | None:
    """None for a dtype that the kernel does not take."""
    with on_device(device := tensors["k"].device):
        if (run := _bound(forms, options, device)) is None:
            return None
        results = allocate_results(tensors)
        run(tensors | results)
    return results


@functools.lru_cache(maxsize=1024)
def _bound(
    forms: tuple[Form, ...], options: Options, device: torch.device
) -> Callable[[Tensors], None] | None:
    step = describe(forms, options)
    if any(x.dtype == torch.float64 for name, x in step.given.items() if name in ("q", "k", "v")):
        return None
    return bind(plan(step), actual_target(device), device.index)


def plan(step: Step) -> Launch:
    keys, values, query, given, options = step
    caches = [keys, values] if values else [keys]
    tile_heads = max(_ELEMENTS // _power_of_two(max(x.new.shape[4] for x in caches)), 1)
    for cache in caches:
        if cache.heads_share_scale:
            tile_heads = max(tile_heads, _power_of_two(_count_heads(cache.new)))
    new = _tokens([cache.new for cache in caches], given.get("new_start"), tile_heads)
    queries = query and _tokens([query], given.get("q_start"), tile_heads)
    lengths = [_table(given.get(name)) for name in ("lengths", "k_len", "k_start")]
    sizes = *keys.rows.shape[:2], step.room, step.slot
    places = Places._make([*lengths, _table(step.table), step.sequences, *map(Stride, sizes)])

    rotary = rotation = new_lengths = None
    if cos := given.get("cos"):
        tables = [_table(given.get(name)) for name in ("cos", "sin")]
        positions = [_table(given.get(name), True) for name in ("positions", "first_positions")]
        rotary = Rotary._make([*tables, Stride(cos.shape[0]), *positions])
        rule = options.is_interleaved, options.queries_advance
        rotation = Rotation(options.rotary_start, cos.shape[1], *rule)
    programs = new.programs + (queries.programs if queries else 0)
    if "lengths" in given:
        new_lengths = Operand("new_lengths", (step.sequences,), (1,), torch.int32)
        programs += -(-step.sequences // SEQUENCES)
    arguments = (
        *(new, _source(keys.new), _target(keys)),
        *((_source(values.new), _target(values)) if values else (None, None)),
        *(queries, query and _source(query), step.rotated and _heads(step.rotated)),
        *(places, rotary, new_lengths),
    )
    constants = tile_heads, SEQUENCES, _encoding(keys), values and _encoding(values), rotation
    return Launch("fmha._append.kernels:append", programs, arguments, (*constants, bool(query)))


def _power_of_two(least: int) -> int:
    return 1 << (max(least, 1) - 1).bit_length()


def _count_heads(x: Operand) -> int:
    return x.shape[2] * x.shape[3]


def _tokens(sources: list[Operand], starts: Operand | None, tile_heads: int) -> Tokens:
    batch, rows = sources[0].shape[:2]
    blocks = -(-max(map(_count_heads, sources)) // tile_heads)
    return Tokens(_table(starts), rows, blocks, batch * rows * blocks)


def _heads(x: Operand) -> Heads:
    outer, last = x.steps[:4], x.strides[4]
    stride = Stride if math.gcd(*outer) % VECTOR else AlignedStride
    pointer = x._replace(dtype=torch.uint8) if x.dtype in FLOAT8_DTYPES else x
    return Heads._make([pointer, *map(stride, outer), None if last == 1 else Stride(last)])


def _source(x: Operand) -> Source:
    return Source(_heads(x), _count_heads(x), max(x.shape[3], 1))


def _target(cache: Cache) -> Target:
    coefficients = cache.coefficients and _heads(cache.coefficients)
    return Target(_heads(cache.rows), coefficients, cache.scale)


def _table(x: Operand | None, is_row: bool = False) -> Table | None:
    """With `is_row`, an axis of one may come before the only one that counts."""
    if x is None:
        return None
    strides = x.strides[-1:] if is_row else x.strides
    return Table._make([x._replace(is_aligned=False), *map(Stride, (*strides, 0)[:2])])


def _encoding(cache: Cache) -> Encoding:
    size = cache.new.shape[4]
    plain = Encoding(size, _power_of_two(size), cache.int4_groups)
    if not (cache.is_float8 or cache.is_packed_fp8):
        return plain
    dtype = fp8_dtype() if cache.is_packed_fp8 else cache.rows.dtype
    finds_scale = cache.is_float8 and cache.writes_coefficients
    stored = cache.coefficients.dtype if cache.coefficients and finds_scale else torch.float32
    return plain._replace(
        is_packed_fp8=cache.is_packed_fp8,
        finds_scale=finds_scale,
        heads_share_scale=finds_scale and cache.heads_share_scale,
        least_scale=least_scale(stored),
        mantissa_bits=2 if dtype == torch.float8_e5m2 else 3,
        exponent_bias=1 - round(math.log2(torch.finfo(dtype).smallest_normal)),
        largest=torch.finfo(dtype).max,
        has_negative_zero=dtype != torch.float8_e4m3fnuz,
    )
