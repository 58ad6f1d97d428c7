"""What the plans of the forward and the backward share. Planning needs no Triton and no GPU."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from fmha._core import dropout
from fmha._core.mask import Band, MaskPart
from fmha.backends.triton._arguments import (
    MAX_LENGTH,
    UNBOUNDED,
    Bits,
    Call,
    Config,
    Dropout,
    KeyRanges,
    Rows,
    Schedule,
    Scores,
    Sequences,
    Slopes,
    StatedLayout,
    Table,
)
from fmha.backends.triton._operands import Operand, Operands, Settings
from fmha.backends.triton._tuning import Kind, Tiling, Tuning, tuning_for

_NO_BAND = Band(None, None, False)
_MIN_WIDTH = 32  # Narrower heads are padded to this; a variant of their own would gain little.
_SMALLEST_FOLDED_SCALE = 1e-30  # Safely above what float32 flushes to 0.
_SECTION_BYTES = 16 * 2**20  # Of streamed rows; well inside the L2 cache of a data-centre GPU.
_SURVEY_WIDTH = 256  # Sequences, or entries of a page table, at a time.
_INTERPRETED_SURVEY_WIDTH = 4  # The interpreter scans in Python; and tests take several turns.


class Streamed(NamedTuple):
    """A request for a TMA descriptor of `rows`, as ``[B, G, H, rows, size]`` from row `first`."""

    rows: Rows
    shape: tuple[int, int, int, int, int]
    tile: tuple[int, int]
    first: int = 0


class Launch(NamedTuple):
    """One run of an attention kernel."""

    kernel: str
    tiling: Tiling
    call: Call
    schedule: Schedule
    streamed: tuple[Streamed, Streamed] | tuple[None, None]
    arguments: tuple[Any, ...]
    constants: tuple[Any, ...]

    @property
    def programs(self) -> int:
        return self.schedule.tiles * self.schedule.lanes

    @property
    def values(self) -> tuple[Any, ...]:
        return (self.call, self.schedule, *self.streamed, *self.arguments)


class Survey(NamedTuple):
    """One run of a kernel that examines a layout."""

    kernel: str
    programs: int
    values: tuple[Any, ...]
    constants: tuple[Any, ...]


class Plan(NamedTuple):
    """Buffers to allocate, then launches to run in order."""

    empty: list[Operand]
    zeroed: list[Operand]
    launches: list[Launch | Survey]

    def then(self, later: Plan) -> Plan:
        return Plan(
            self.empty + later.empty, self.zeroed + later.zeroed, self.launches + later.launches
        )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def buffer(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Operand:
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Operand(name, shape, strides, dtype)


def as_rows(operand: Operand) -> Rows:
    """For ``[B, M, G, H, K]``, or ``[B, N, G, K]`` where the head is always 0."""
    return Rows(operand, *operand.strides[:4])


def _broadcast_strides(operand: Operand) -> list[int]:
    axes = zip(operand.shape, operand.strides, strict=True)
    return [stride if size > 1 else 0 for size, stride in axes]


def as_scores(operand: Operand, aligned: bool, settings: Settings) -> Scores:
    batch, group, head, query, key = _broadcast_strides(operand)
    wide = aligned and settings.layout is None
    return Scores(operand, batch, group, head, query or None, None if wide else key)


def _as_table(operand: Operand) -> Table:
    batch, group, head, row, _ = _broadcast_strides(operand)
    return Table(operand, batch, group, head, row, operand.shape[4])


def _as_tables(struct: type[Bits | KeyRanges], operands: Operands) -> Any:
    if struct._fields[0] not in operands:
        return None
    return struct(*(_as_table(operands[name]) for name in struct._fields))


def _as_sequences(settings: Settings, operands: Operands) -> Sequences:
    spans = buffer("spans", (4, operands["q_start"].shape[0] - 1), torch.int32)
    pages = operands.get("pages")
    return Sequences(spans, pages, 0 if pages is None else pages.shape[1], settings.page_size)


def survey(
    settings: Settings, operands: Operands, call: Call, result: Operand, lse: Operand | None
) -> Plan:
    """Fills the spans of `call.layout`, and the rows of the results that no intact sequence owns.

    `result` is the output; or, without an `lse`, the gradient of the query.
    """
    if call.layout is None:
        return Plan([], [], [])
    spans, pages, width, page_size = call.layout
    positions = call.k_rows if pages is None else min(width * page_size, MAX_LENGTH)
    slot = min(settings.max_keys, positions) if settings.layout is MaskPart.PADDED else positions
    stated = StatedLayout._make(
        (
            *map(operands.get, StatedLayout._fields[:4]),
            *(width, page_size, call.sequences, call.q_rows, call.k_rows, positions, slot),
        )
    )
    constants = (_SURVEY_WIDTH if settings.target.is_gpu else _INTERPRETED_SURVEY_WIDTH,)
    plan, bad_pages = Plan([spans], [], []), None
    if pages is not None:
        bad_pages = buffer("bad_pages", (call.sequences,), torch.int32)
        check = Survey("check_pages", call.sequences, (stated, bad_pages), constants)
        plan = plan.then(Plan([bad_pages], [], [check]))
    values = (stated, bad_pages, spans, result, lse, result.shape[-1])
    resolve = Survey("survey", call.groups * call.heads, values, constants)
    return plan.then(Plan([], [], [resolve]))


def _reach(reach: int | None) -> int:
    return UNBOUNDED if reach is None else min(reach, UNBOUNDED)


def as_call(settings: Settings, operands: Operands) -> Call:
    q, k, v = operands["q"], operands["k"], operands["v"]
    bias, slopes = operands.get("bias"), operands.get("slopes")
    band, p = settings.band or _NO_BAND, settings.p
    batch, q_rows, groups, heads, qk_size = q.shape
    return Call(
        q=as_rows(q),
        k=as_rows(k),
        v=as_rows(v),
        sequences=batch if settings.layout is None else operands["q_start"].shape[0] - 1,
        groups=groups,
        heads=heads,
        q_rows=q_rows,
        k_rows=k.shape[1],
        qk_size=qk_size,
        v_size=v.shape[3],
        scale=float(settings.scale),
        left=_reach(band.left),
        right=_reach(band.right),
        bottom_right=int(band.bottom_right),
        softcap=None if settings.softcap is None else float(settings.softcap),
        layout=None if settings.layout is None else _as_sequences(settings, operands),
        bits=_as_tables(Bits, operands),
        ranges=_as_tables(KeyRanges, operands),
        bias=None if bias is None else as_scores(bias, settings.aligned_bias, settings),
        alibi=None if slopes is None else Slopes(slopes, _broadcast_strides(slopes)[0]),
        dropout=Dropout(operands["seed"], dropout.threshold(p), dropout.keep_scale(p))
        if p
        else None,
    )


def _width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _MIN_WIDTH)


def _kind(call: Call) -> Kind:
    if call.q.ptr.dtype == torch.float32:
        return Kind.FLOAT32
    if call.bias is not None and call.bias.query_stride is not None:
        return Kind.STAGED
    extras = call.softcap, call.layout, call.bits, call.ranges, call.bias, call.alibi, call.dropout
    return Kind.PLAIN if all(extra is None for extra in extras) else Kind.GENERAL


def tuning_of(call: Call, settings: Settings) -> Tuning:
    return tuning_for(settings.target, _kind(call), _width(call.qk_size) + _width(call.v_size))


def _precision(call: Call, settings: Settings) -> str:
    if call.q.ptr.dtype != torch.float32 or settings.target.vendor != "nvidia":
        return "ieee"
    return "tf32" if settings.allows_tf32 else "tf32x3"


def config_of(call: Call, tiling: Tiling, settings: Settings) -> Config:
    qk_width, v_width = _width(call.qk_size), _width(call.v_size)
    float32 = call.q.ptr.dtype == torch.float32
    modified = not (call.bias is None and call.softcap is None and call.alibi is None)
    paged = call.layout is not None and call.layout.pages is not None
    precision = _precision(call, settings)
    return Config(
        block_q=tiling.queries,
        block_k=tiling.keys,
        qk_width=qk_width,
        v_width=v_width,
        padded_width=qk_width != call.qk_size or v_width != call.v_size,
        precision=precision,
        repeatable=settings.target.vendor != "amd" and precision != "tf32x3",
        float64_products=not settings.target.is_gpu,
        natural=float32 or modified or call.scale < _SMALLEST_FOLDED_SCALE,
        has_layout=call.layout is not None,
        has_bits=call.bits is not None,
        has_bias=call.bias is not None,
        has_alibi=call.alibi is not None,
        has_dropout=call.dropout is not None,
        ranges=0 if call.ranges is None else call.ranges.start.columns,
        skips_tiles=not (paged or (call.bits is None and call.ranges is None)),
        anchored=all(x is None for x in (call.bits, call.ranges, call.bias, call.dropout)),
    )


def section_lanes(call: Call, streamed_rows: int) -> int:
    """How many lanes' worth of `streamed_rows` the L2 cache holds."""
    row_bytes = (call.qk_size + call.v_size) * call.q.ptr.dtype.itemsize
    return max(_SECTION_BYTES // (streamed_rows * row_bytes), 1)


def sequences_first(call: Call) -> int:
    """Sequences that share a bias too large for the L2 cache run together, to fetch it once."""
    if call.bias is None or call.bias.batch_stride:
        return 0
    return int(math.prod(call.bias.ptr.shape[1:]) * call.bias.ptr.dtype.itemsize > _SECTION_BYTES)


def query_schedule(call: Call, tiling: Tiling) -> Schedule:
    heads = call.groups * call.heads
    if call.layout is None:
        count, lanes = ceil_div(call.q_rows, tiling.queries), call.sequences * heads
    else:
        count, lanes = call.q_rows // tiling.queries + call.sequences, heads
    section = min(section_lanes(call, call.k_rows) * call.heads, lanes)
    return Schedule(count, lanes, section, heads, 0, 0, sequences_first(call))


def streamed_keys(call: Call, tiling: Tiling, config: Config) -> tuple[Any, Any]:
    """Descriptors pad with zeros only at their ends, so layouts cannot use them.

    They end where the band does, since the keys that it hides from every query may hold NaN.
    """
    if not tiling.tma or call.layout is not None:
        return None, None
    diagonal = call.bottom_right * (call.k_rows - call.q_rows)
    first = max(diagonal - call.left, 0)
    end = min(call.q_rows + diagonal + call.right, call.k_rows)
    outer = (call.sequences, call.groups, 1, end - first)
    return (
        Streamed(call.k, (*outer, call.qk_size), (tiling.keys, config.qk_width), first),
        Streamed(call.v, (*outer, call.v_size), (tiling.keys, config.v_width), first),
    )
