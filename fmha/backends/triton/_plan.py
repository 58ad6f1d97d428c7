"""What the plans of the forward and the backward share. Planning needs no Triton and no GPU."""

import math
from typing import Any

import torch

from fmha._ops.draft import Draft
from fmha._spec import dropout
from fmha._spec.addressing import Operand
from fmha._spec.extents import Extents
from fmha._spec.mask import RANGE_TENSORS, Layout, MaskPart
from fmha._spec.pages import page_stride
from fmha.backends import _triton_programs
from fmha.backends._division import Division
from fmha.backends.triton._arguments import (
    MAX_LENGTH,
    UNBOUNDED,
    Bits,
    Config,
    Dropout,
    KernelProblem,
    KeyRanges,
    Schedule,
    Sequences,
    Slopes,
    StatedLayout,
    Table,
)
from fmha.backends.triton._division import width
from fmha.backends.triton._operands import has_whole_vectors
from fmha.backends.triton._tuning import Tiling
from fmha.native._triton import AlignedStride, ByScore, Descriptor, Launch, Rows, Stride

_KERNELS = "fmha.backends.triton._kernels."
_SMALLEST_FOLDED_SCALE = 1e-30  # Safely above what float32 flushes to 0.
_SECTION_BYTES = 16 * 2**20  # Of streamed rows; well inside the L2 cache of a data-centre GPU.
_SURVEY_WIDTH = 256  # Sequences, or entries of a page table, at a time.
_INTERPRETED_SURVEY_WIDTH = 4  # The interpreter scans in Python; and tests take several turns.


def attention(
    kernel: str,
    tiling: Tiling,
    call: KernelProblem,
    schedule: Schedule,
    arguments: tuple[Any, ...],
    constants: tuple[Any, ...],
) -> Launch:
    """One run of an attention kernel, whose constants may end with a fallback's `Config`."""
    has_fallback = len(constants) > 1 and constants[-1] is not None
    registers = tiling.registers or (tiling.registers_with_fallback if has_fallback else None)
    programs, arguments = schedule.tiles * schedule.strands, (call, schedule, *arguments)
    options = tiling.warps, tiling.stages, registers
    return Launch(_KERNELS + kernel, programs, arguments, constants, *options)


def as_rows(operand: Operand) -> Rows:
    """For ``[B, M, G, H, K]``, or ``[B, N, G, K]`` where the head is always 0."""
    # The stride of an axis of size 1 may be anything, but is only ever multiplied by 0.
    return Rows(operand, *map(AlignedStride, operand.strides[:4]))


def as_cache(operand: Operand, layout: Layout | None) -> Rows:
    """Keys or values. Rows count on through the pages, as in the masks and the gradients.

    So in place of the stride of the batch, which has one entry, pages have the gap between them.
    """
    rows = as_rows(operand)
    if layout is None or layout.pages is None:
        return rows
    row = operand.steps[1]
    gap = page_stride(operand.shape, operand.steps, layout.page_size) - layout.page_size * row
    return rows._replace(batch_stride=AlignedStride(gap), row_stride=AlignedStride(row))


def as_scores(operand: Operand, is_wide: bool) -> ByScore:
    """With `is_wide`, rows are whole, aligned vectors, and no layout shifts a tile off them."""
    batch, group, head, query, key = map(AlignedStride if is_wide else Stride, operand.steps)
    return ByScore(operand, batch, group, head, query or None, None if is_wide else key)


def streamed(
    rows: Rows, shape: tuple[int, ...], tile: tuple[int, int], first: int = 0
) -> Descriptor:
    """A descriptor of `rows`, as ``[B, G, H, rows, size]`` from row `first`."""
    strides = rows.batch_stride, rows.group_stride, rows.head_stride, rows.row_stride
    return Descriptor(rows.ptr, shape, strides, (1, 1, 1, *tile), first * rows.row_stride)


def _as_tables(struct: type[Bits | KeyRanges], draft: Draft, *names: str) -> Any:
    if names[0] not in draft.operands:
        return None
    found = filter(None, map(draft.operands.get, names))
    return struct(*(Table(x, *map(Stride, (*x.steps[:4], x.shape[4]))) for x in found))


def survey(draft: Draft, call: KernelProblem, result: Operand, lse: Operand | None) -> list[Launch]:
    """Fills the spans of `call.layout`, and the rows of the results that no intact sequence owns.

    `result` is the output; or, without an `lse`, the gradient of the query.
    """
    if (layout := draft.problem.mask.layout) is None:
        return []
    spans, pages, width, page_size = call.layout
    positions = call.k_rows if pages is None else min(width * page_size, MAX_LENGTH)
    slot = min(layout.max_k, positions) if layout.kind is MaskPart.PADDED else positions
    sizes = width, page_size, call.sequences, call.q_rows, call.k_rows, positions, slot
    stated = StatedLayout._make((*map(draft.operands.get, StatedLayout._fields[:4]), *sizes))
    constants = (_SURVEY_WIDTH if draft.target.is_gpu else _INTERPRETED_SURVEY_WIDTH,)
    bad_pages = pages and draft.allocate("bad_pages", (call.sequences,), torch.int32)
    values = stated, bad_pages, spans, result, lse, result.shape[-1]
    check = Launch(_KERNELS + "survey:check_pages", call.sequences, values[:2], constants, stages=1)
    name, programs = _KERNELS + "survey:survey_sequences", call.groups * call.heads
    return [*[check] * bool(pages), Launch(name, programs, values, constants, stages=1)]


def _direction(draft: Draft) -> str:
    """Of the score function's program. Tangents need its slope, as a backward does."""
    return "backward" if "grad_out" in draft.operands or draft.problem.directions else "forward"


def as_call(draft: Draft) -> KernelProblem:
    """Adds the buffer of a layout's spans to the draft."""
    problem, find, extents = draft.problem, draft.operands.get, Extents.of(draft.problem)
    layout, p = problem.mask.layout, problem.p
    k, v = (as_cache(draft.operands[name], layout) for name in "kv")
    sequences = bias = None
    if layout is not None:
        spans, pages = draft.allocate("spans", (4, extents.sequences), torch.int32), find("pages")
        sequences = Sequences(
            spans, pages, 0 if pages is None else pages.shape[1], layout.page_size
        )
    if problem.mask.bias is not None:
        is_wide = layout is None and has_whole_vectors(problem.mask.bias)
        bias = as_scores(draft.operands["bias"], is_wide)
    slopes = find("alibi_slopes")
    return KernelProblem(
        q=as_rows(draft.operands["q"]),
        k=k,
        v=v,
        sequences=extents.sequences,
        groups=extents.groups,
        heads=extents.heads,
        q_rows=extents.queries,
        k_rows=extents.keys,
        qk_size=extents.key_dim,
        v_size=extents.value_dim,
        scale=float(problem.scale),
        left=UNBOUNDED if extents.window_left < 0 else extents.window_left,
        right=UNBOUNDED if extents.window_right < 0 else extents.window_right,
        bottom_right=int(extents.bottom_right),
        softcap=None if problem.score_mod else problem.softcap,
        layout=sequences,
        bits=_as_tables(Bits, draft, *Bits._fields),
        ranges=_as_tables(KeyRanges, draft, *RANGE_TENSORS, "range_bounds", "range_reach"),
        bias=bias,
        alibi=slopes and Slopes(slopes, Stride(slopes.steps[0])),
        dropout=Dropout(find("seed"), dropout.threshold(p), dropout.keep_scale(p)) if p else None,
        captures=_triton_programs.values_of(draft, _direction(draft)),
    )


def _precision(call: KernelProblem, draft: Draft) -> str:
    if call.q.ptr.dtype != torch.float32 or draft.target.vendor != "nvidia":
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def config_of(call: KernelProblem, tiling: Tiling, draft: Draft) -> Config:
    qk_width, v_width = width(call.qk_size), width(call.v_size)
    float32 = call.q.ptr.dtype == torch.float32
    modified = any(x is not None for x in (call.bias, call.softcap, call.alibi, call.captures))
    paged = call.layout is not None and call.layout.pages is not None
    precision = _precision(call, draft)
    return Config(
        block_q=tiling.queries,
        block_k=tiling.keys,
        qk_width=qk_width,
        v_width=v_width,
        padded_width=qk_width != call.qk_size or v_width != call.v_size,
        precision=precision,
        repeatable=draft.target.vendor != "amd" and precision != "tf32x3",
        float64_products=not draft.target.is_gpu,
        natural=float32 or modified or call.scale < _SMALLEST_FOLDED_SCALE,
        has_layout=call.layout is not None,
        has_bits=call.bits is not None,
        has_bias=call.bias is not None,
        has_alibi=call.alibi is not None,
        has_dropout=call.dropout is not None,
        ranges=0 if call.ranges is None else int(call.ranges.start.columns),
        skips_tiles=not (paged or (call.bits is None and call.ranges is None)),
        anchored=all(x is None for x in (call.bits, call.ranges, call.bias, call.dropout)),
        function=_triton_programs.generate(draft.problem, draft.target, _direction(draft)),
    )


def section_strands(call: KernelProblem, streamed_rows: int) -> int:
    """How many strands' worth of `streamed_rows` the L2 cache holds."""
    row_bytes = (call.qk_size + call.v_size) * call.q.ptr.dtype.itemsize
    return max(_SECTION_BYTES // (streamed_rows * row_bytes), 1)


def sequences_first(call: KernelProblem) -> int:
    """Sequences that share a bias too large for the L2 cache run together, to fetch it once."""
    if call.bias is None or call.bias.batch_stride:
        return 0
    return int(math.prod(call.bias.ptr.shape[1:]) * call.bias.ptr.dtype.itemsize > _SECTION_BYTES)


def query_schedule(call: KernelProblem, tiling: Tiling, division: Division) -> Schedule:
    rows, splits = tiling.queries // division.packed_heads, division.splits
    packs = math.ceil(call.heads / division.packed_heads) * splits
    heads = call.groups * packs
    if call.layout is None:
        count, strands = math.ceil(call.q_rows / rows), call.sequences * heads
    else:
        count, strands = call.q_rows // rows + call.sequences, heads
    section = min(section_strands(call, call.k_rows) * packs, strands)
    order = sequences_first(call)
    return Schedule(count, strands, section, heads, 0, 0, order, splits, division.packed_heads)


def allocate_shares(draft: Draft, name: str, shape: tuple[int, ...], splits: int) -> Operand:
    """A float32 result with a batch entry for each split."""
    return draft.allocate(name, (shape[0] * splits, *shape[1:]), torch.float32)


def streamed_keys(call: KernelProblem, tiling: Tiling, config: Config) -> tuple[Any, Any]:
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
        streamed(call.k, (*outer, call.qk_size), (tiling.keys, config.qk_width), first),
        streamed(call.v, (*outer, call.v_size), (tiling.keys, config.v_width), first),
    )
