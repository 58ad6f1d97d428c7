"""Addresses of tiles. All offsets are 64-bit, and nothing outside a sequence is ever read."""

from typing import NamedTuple

import triton
import triton.language as tl

from fmha._spec.addressing import VECTOR
from fmha.backends._triton_keys import KeySource, Sequence, key_slots, seen_keys
from fmha.backends.triton._arguments import KernelProblem, Table
from fmha.native._triton import ByScore, Rows

_ALIGNMENT = tl.constexpr(VECTOR)


class Span(NamedTuple):
    """The tensor rows ``first + offsets`` of a tile, split so that loops only advance a scalar."""

    position: tl.tensor  # Of the tile, within its sequence.
    first: tl.tensor
    offsets: tl.tensor
    valid: tl.tensor
    streamed: tl.tensor  # Of the first row, within a descriptor's.
    length: tl.tensor  # The offsets lie below this.
    pages: tl.tensor  # Of each row of paged keys. Otherwise a scalar, which is not used.


@triton.jit
def query_span(seq: Sequence, q0: tl.tensor, config: tl.constexpr) -> Span:
    offsets = tl.arange(0, config.block_q)
    first, length = (seq.q_begin + q0).to(tl.int64), tl.full((), config.block_q, tl.int32)
    return Span(q0, first, offsets, offsets < seq.q_len - q0, q0, length, q0)


@triton.jit
def packed_span(
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    q0: tl.tensor,
    rows: tl.tensor,
    config: tl.constexpr,
) -> tuple[Span, tl.tensor]:
    """A tile with `rows` queries of each head from `head` on, and the head of each of its rows."""
    offsets, heads = tl.arange(0, config.block_q), tl.full((config.block_q,), 0, tl.int32) + head
    if config.packs_heads:
        heads += offsets // rows
        offsets &= rows - 1
    valid = (offsets < seq.q_len - q0) & (heads < call.heads)
    return Span(q0, (seq.q_begin + q0).to(tl.int64), offsets, valid, q0, rows, q0), heads


@triton.jit
def keys_between(
    call: KernelProblem,
    seq: Sequence,
    k0: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    config: tl.constexpr,
) -> Span:
    """The tile at `k0`, valid from `begin`, which may be `None`, to `end`."""
    offsets = tl.arange(0, config.block_k)
    valid = offsets < end - k0
    if begin is not None:
        valid &= offsets >= begin - k0
    first, pages = seq.k_begin + k0, k0
    if config.has_layout and call.layout.pages is not None:
        layout = call.layout
        source = KeySource(layout.pages, layout.pages_per_sequence, layout.page_size, call.k_rows)
        pages, rows = key_slots(source, seq, first + offsets, valid, checked=True)  # By the survey.
        first, offsets = tl.full((), 0, tl.int32), pages * layout.page_size + rows
    streamed, length = k0 - seen_keys(seq, 0, seq.q_len)[0], tl.full((), config.block_k, tl.int32)
    return Span(k0, first.to(tl.int64), offsets, valid, streamed, length, pages)


@triton.jit
def key_span(call: KernelProblem, seq: Sequence, k0: tl.tensor, config: tl.constexpr) -> Span:
    """A tile of a walk over keys. Keys that no query sees may hold NaN, so are not valid."""
    begin, end = seen_keys(seq, 0, seq.q_len)
    if config.anchored:
        keys = keys_between(call, seq, k0, None, end, config)
    else:
        keys = keys_between(call, seq, k0, begin, end, config)
    return keys


@triton.jit
def along_queries(vector: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    return vector[None, :] if transposed else vector[:, None]


@triton.jit
def along_keys(vector: tl.tensor, transposed: tl.constexpr) -> tl.tensor:
    return vector[:, None] if transposed else vector[None, :]


@triton.jit
def _head_base(tensor: tl.tensor, seq: Sequence, head: tl.tensor) -> tl.tensor:
    offset = seq.batch.to(tl.int64) * tensor.batch_stride
    offset += seq.group.to(tl.int64) * tensor.group_stride
    return tensor.ptr + (offset + tl.cast(head, tl.int64) * tensor.head_stride)


@triton.jit
def table_rows(table: Table, seq: Sequence, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Pointers to the first column."""
    return _head_base(table, seq, head) + rows.to(tl.int64) * table.row_stride


@triton.jit
def row_pointers(
    rows: Rows,
    seq: Sequence,
    head: tl.tensor,
    span: Span,
    size: tl.tensor,
    width: tl.constexpr,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers ``[rows of the span, width]``, and which of them may be used."""
    columns = tl.arange(0, width)[None, :]
    base = _head_base(rows, seq, head) + span.first * rows.row_stride
    valid = span.valid[:, None]
    if config.padded_width:
        valid &= columns < size // _ALIGNMENT * _ALIGNMENT
    return base + (span.offsets.to(tl.int64)[:, None] * rows.row_stride + columns), valid


@triton.jit
def load_rows(
    rows: Rows,
    descriptor: tl.tensor,
    seq: Sequence,
    head: tl.tensor,
    span: Span,
    size: tl.tensor,
    width: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """A tile padded with zeros; through the tensor's TMA descriptor, if it has one."""
    if descriptor is None:
        pointers, valid = row_pointers(rows, seq, head, span, size, width, config)
        if len(span.pages.shape) > 0:  # See `_plan.as_cache`.
            pointers += span.pages.to(tl.int64)[:, None] * rows.batch_stride
        tile = tl.load(pointers, mask=valid, other=0.0)
    else:
        tile = descriptor.load([seq.batch, seq.group, head, span.streamed, 0])
        tile = tile.reshape(span.offsets.shape[0], width)
    return tile


@triton.jit
def store_rows(
    rows: Rows,
    seq: Sequence,
    head: tl.tensor,
    span: Span,
    size: tl.tensor,
    tile: tl.tensor,
    config: tl.constexpr,
    add: tl.constexpr = False,
) -> None:
    pointers, valid = row_pointers(rows, seq, head, span, size, tile.shape[1], config)
    if add:
        tl.atomic_add(pointers, tile, mask=valid, sem="relaxed")
    else:
        tl.store(pointers, tile.to(rows.ptr.dtype.element_ty), mask=valid)


@triton.jit
def head_index(call: KernelProblem, seq: Sequence, head: tl.tensor) -> tl.tensor:
    """The index in a contiguous ``[B, G, H]``."""
    return (seq.batch.to(tl.int64) * call.groups + seq.group) * call.heads + head


@triton.jit
def lse_offsets(call: KernelProblem, seq: Sequence, head: tl.tensor, queries: Span) -> tl.tensor:
    """Offsets of the queries in a contiguous ``[B, G, H, M]``."""
    return head_index(call, seq, head) * call.q_rows + queries.first + queries.offsets


@triton.jit
def key_pointers(
    scores: ByScore, seq: Sequence, head: tl.tensor, keys: Span
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the keys in the first row of `scores`, and which of them may be used."""
    base = _head_base(scores, seq, head)
    if scores.key_stride is None:
        # Rounding changes no value here. It shows the compiler that whole vectors are valid.
        pointers = base + keys.position // _ALIGNMENT * _ALIGNMENT + keys.offsets
        valid = keys.offsets < (seq.k_len - keys.position) // _ALIGNMENT * _ALIGNMENT
    else:
        pointers = base + (keys.first + keys.offsets) * scores.key_stride
        valid = keys.valid
    return pointers, valid


@triton.jit
def score_pointers(
    scores: ByScore,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    transposed: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers ``[queries, keys]`` or their transpose, and which of them may be used."""
    pointers, valid = key_pointers(scores, seq, head, keys)
    rows = (queries.first + queries.offsets) * scores.query_stride
    pointers = along_keys(pointers, transposed) + along_queries(rows, transposed)
    return pointers, along_keys(valid, transposed) & along_queries(queries.valid, transposed)
