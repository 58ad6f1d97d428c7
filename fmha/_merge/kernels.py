"""The merge and its backward, one launch each. Importing this module imports Triton.

A program owns `items` pairs of a row and a head, all in one batch entry and group of heads, and
walks the parts once with a running maximum. Each value of an item is a column, ``[items, 1]``.

TableRow 0 of the table is the result (backward: its gradient), and records 1 to `count` are the
parts. In the backward, the parts' gradients follow in the same order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fmha._merge.table import SPAN_WORDS, VECTOR_BYTES, TableRow

_RECORD_WORDS = tl.constexpr(len(TableRow._fields))
_SPAN_WORDS = tl.constexpr(SPAN_WORDS)
_VECTOR_BYTES = tl.constexpr(VECTOR_BYTES)
_NO_KEYS = tl.constexpr(float("-inf"))


class Items(NamedTuple):
    batch: tl.tensor
    group: tl.tensor
    row: tl.tensor
    head: tl.tensor
    sequence: tl.tensor
    exists: tl.tensor


class Place(NamedTuple):
    """Where the items lie in one record's tensors."""

    record: tl.tensor
    vectors: tl.tensor  # The offset in the output.
    lse: tl.tensor  # The offset in the LSE.
    covered: tl.tensor


@triton.constexpr_function
def _field(name: str) -> int:
    return list(TableRow._fields).index(name)


@triton.jit
def _own_items(
    table: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    head_bits: tl.tensor,
    sequences: tl.tensor,
    config: tl.constexpr,
) -> Items:
    """The low `head_bits` of an item's number pick its head, and the others its row."""
    tile_rows = config.items >> head_bits
    head_tiles = tl.cdiv(heads, 1 << head_bits)
    row_tiles = tl.cdiv(rows, tile_rows)
    program = tl.program_id(0)
    item = tl.arange(0, config.items)[:, None]
    head = (program % head_tiles << head_bits) + (item & ((1 << head_bits) - 1))
    program //= head_tiles
    group = program % groups
    program //= groups
    row = program % row_tiles * tile_rows + (item >> head_bits)

    sequence = 0
    if config.packed:  # Bisects for the last sequence that begins at or before the row.
        begins = table + tl.load(table + _field("spans"))
        sequence = tl.zeros_like(row)
        remaining = sequences
        while remaining > 1:
            middle = sequence + remaining // 2
            sequence = tl.where(tl.load(begins + middle * _SPAN_WORDS) <= row, middle, sequence)
            remaining -= remaining // 2
    return Items(program // row_tiles, group, row, head, sequence, (row < rows) & (head < heads))


@triton.jit
def _locate(table: tl.tensor, index: tl.tensor, items: Items, config: tl.constexpr) -> Place:
    record = table + index * _RECORD_WORDS
    span = table + tl.load(record + _field("spans")) + items.sequence * _SPAN_WORDS
    position = items.row - tl.load(span).to(tl.int32)
    covered = items.exists & (position >= 0) & (items.row < tl.load(span + 1).to(tl.int32))
    row = position + tl.load(span + 2).to(tl.int32)
    vectors = (
        items.batch * tl.load(record + _field("batch_stride"))
        + items.group * tl.load(record + _field("group_stride"))
        + items.head * tl.load(record + _field("head_stride"))
        + row * tl.load(record + _field("row_stride"))
    )
    outer = items.batch
    if config.packed:
        is_padded = tl.load(record + _field("is_padded")) != 0
        outer = tl.where(is_padded, items.sequence, 0)
        row = tl.where(is_padded, position, row)
    lse = (
        outer * tl.load(record + _field("lse_outer_stride"))
        + items.group * tl.load(record + _field("lse_group_stride"))
        + items.head * tl.load(record + _field("lse_head_stride"))
        + row * tl.load(record + _field("lse_row_stride"))
    )
    return Place(record, vectors, lse, covered)


@triton.jit
def _locate_like(
    first: Place, table: tl.tensor, index: tl.tensor, items: Items, config: tl.constexpr
) -> Place:
    """Working out a place takes more instructions than merging what lies there."""
    if config.alike:
        return Place(table + index * _RECORD_WORDS, first.vectors, first.lse, first.covered)
    else:
        return _locate(table, index, items, config)


@triton.jit
def _lses(place: Place) -> tl.tensor:
    return tl.load(place.record + _field("lse")).to(tl.pointer_type(tl.float32)) + place.lse


@triton.jit
def _elements(
    place: Place, dtype: tl.constexpr, config: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers ``[items, columns]`` into a record's output, and which of them are valid."""
    start = tl.load(place.record + _field("out")).to(tl.pointer_type(dtype))
    column = tl.arange(0, config.columns)[None, :]
    if config.vector > 1:
        pointers = tl.multiple_of(start, _VECTOR_BYTES) + place.vectors * config.vector + column
    else:
        pointers = start + place.vectors + column * tl.load(place.record + _field("column_stride"))
    return pointers, place.covered & (column < config.size)


@triton.jit
def _load(place: Place, dtype: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    pointers, valid = _elements(place, dtype, config)
    return tl.load(pointers, valid, other=0.0).to(tl.float32)


@triton.jit
def _store(place: Place, values: tl.tensor, dtype: tl.constexpr, config: tl.constexpr) -> None:
    pointers, valid = _elements(place, dtype, config)
    tl.store(pointers, values.to(dtype), valid)


@triton.jit
def _is_wide(place: Place, config: tl.constexpr) -> tl.tensor:
    """Whether this is a float32 part among narrower ones."""
    if config.mixed:
        return tl.load(place.record + _field("is_float32")) != 0
    else:
        return False


@triton.jit
def _load_part(place: Place, config: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Its output and LSE. Where a part saw no key its output may be anything, NaN included."""
    lse = tl.load(_lses(place), place.covered, other=_NO_KEYS)
    if _is_wide(place, config):
        out = _load(place, tl.float32, config)
    else:
        out = _load(place, config.part_dtype, config)
    return tl.where(lse == _NO_KEYS, 0.0, out), lse


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """Keeps rows that have seen no key yet clear of inf - inf."""
    return tl.where(peak == _NO_KEYS, 0.0, peak)


@triton.jit
def _raise_peak(peak: tl.tensor, lse: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The new maximum, the factor that moves earlier sums to it, and this part's share."""
    new_peak = tl.maximum(peak, lse)
    return new_peak, tl.exp(peak - _finite(new_peak)), tl.exp(lse - _finite(new_peak))


@triton.jit
def merge_forward(
    table: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    head_bits: tl.tensor,
    sequences: tl.tensor,
    has_lse: tl.tensor,
    config: tl.constexpr,
) -> None:
    items = _own_items(table, rows, groups, heads, head_bits, sequences, config)
    first = _locate(table, 1, items, config)
    peak = tl.full((config.items, 1), _NO_KEYS, tl.float32)
    total = tl.zeros_like(peak)
    merged = tl.full((config.items, config.columns), 0, tl.float32)
    for index in tl.range(1, count + 1, loop_unroll_factor=config.unroll):
        out, lse = _load_part(_locate_like(first, table, index, items, config), config)
        peak, decay, share = _raise_peak(peak, lse)
        total = total * decay + share
        merged = merged * decay + out * share

    total = tl.where(total == 0, 1.0, total)
    result = _locate(table, 0, items, config)
    tl.debug_barrier()  # The result may overwrite a part whose LSE other warps still read.
    _store(result, merged * (1 / total), config.result_dtype, config)
    tl.store(_lses(result), peak + tl.log(total), result.covered & (has_lse != 0))


@triton.jit
def merge_backward(
    table: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    heads: tl.tensor,
    head_bits: tl.tensor,
    sequences: tl.tensor,
    has_lse: tl.tensor,
    config: tl.constexpr,
) -> None:
    """With weights ``w``, ``dO_i = w_i dO`` and ``dLSE_i = w_i (dLSE + dO . (O_i - O))``.

    ``dO . O`` is summed here from the parts, since the merged output has been rounded.
    """
    items = _own_items(table, rows, groups, heads, head_bits, sequences, config)
    result = _locate(table, 0, items, config)
    first_gradient = _locate(table, count + 1, items, config)
    grad_out = _load(result, config.result_dtype, config)
    grad_lse = tl.load(_lses(result), result.covered & (has_lse != 0), other=0.0)
    first = _locate(table, 1, items, config)
    peak = tl.full((config.items, 1), _NO_KEYS, tl.float32)
    total = tl.zeros_like(peak)
    mean_dot = tl.zeros_like(peak)
    for index in tl.range(1, count + 1, loop_unroll_factor=config.unroll):
        out, lse = _load_part(_locate_like(first, table, index, items, config), config)
        dot = tl.sum(grad_out * out, 1, keep_dims=True)
        peak, decay, share = _raise_peak(peak, lse)
        total = total * decay + share
        mean_dot = mean_dot * decay + dot * share
        gradient = _locate_like(first_gradient, table, count + index, items, config)
        tl.store(_lses(gradient), dot, gradient.covered)  # Parked until the weights are known.

    inverse = 1 / tl.where(total == 0, 1.0, total)
    mean_dot *= inverse
    tl.debug_barrier()  # One thread parked each dot, and all that share its item read it.
    for index in range(1, count + 1):
        part = _locate_like(first, table, index, items, config)
        gradient = _locate_like(first_gradient, table, count + index, items, config)
        lse = tl.load(_lses(part), part.covered, other=_NO_KEYS)
        dot = tl.load(_lses(gradient), gradient.covered, other=0.0)
        weight = tl.exp(lse - _finite(peak)) * inverse
        if _is_wide(gradient, config):
            _store(gradient, grad_out * weight, tl.float32, config)
        else:
            _store(gradient, grad_out * weight, config.part_dtype, config)
        grad_part_lse = tl.where(lse == _NO_KEYS, 0.0, weight * (dot - mean_dot + grad_lse))
        tl.store(_lses(gradient), grad_part_lse, gradient.covered)
