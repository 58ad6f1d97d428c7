"""The kernels, and their loops over a block of q, k or v.

Each loop asks for its next chunk before it works on the present one, and keeps it in registers:
Triton's own pipeline would take shared memory from the other programs, and would drain between two
sweeps.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fmha.backends.cutlass_fp8._quantize_kernels.blocks import locate, task
from fmha.backends.cutlass_fp8._quantize_kernels.chunks import (
    at,
    is_shown,
    load,
    load_pairs,
    rounded,
    store_codes,
    unpacked,
)
from fmha.backends.cutlass_fp8._quantize_kernels.outliers import (
    ENTRY,
    dot,
    key_mean,
    rotation_matrix,
)

_LARGEST_CODE = constexpr(448.0)
# Codes lie closest, for their size, just below a power of two. With a row's largest entries there,
# its error is 2% less than below 448.
_LARGEST_QUERY_CODE = constexpr(256.0)
# Every normal float32 still gets a normal code, and the factor that makes codes stays finite.
_LEAST_SCALE = constexpr(2.0**-120)
_DOT_COLUMNS = constexpr(16)  # The fewest that `tl.dot` takes.


@triton.jit
def _scale_for(largest: tensor, FORM: constexpr, CODE: constexpr = _LARGEST_CODE) -> tl.tuple:
    """The scale that takes this magnitude to `CODE`, and the factor that makes codes."""
    gain: constexpr = FORM.width**-0.5 / ENTRY if FORM.is_rotated else 1.0
    scale = tl.maximum(largest * (gain / CODE), _LEAST_SCALE)
    return scale, 1.0 / scale * gain


@triton.jit
def _row_largest(chunk: tl.tuple, FORM: constexpr) -> tl.tuple:
    """Each row's largest magnitude and 0; or, for a row that is not finite, 0 and NaN."""
    largest = tl.zeros((chunk[0].shape[0],), tl.float32)
    poison = largest
    for piece in tl.static_range(constexpr(FORM.pieces)):
        own = tl.max(tl.abs(chunk[piece]), 1)
        largest = tl.maximum(largest, own)
        # A maximum skips NaN, but a rotation leaves nothing finite beside one.
        poison += own * 0.0 if FORM.is_rotated else tl.sum(chunk[piece] * 0.0, 1)
    return tl.where(poison == 0, largest, 0.0), poison


@triton.jit
def _store_queries(
    q: tensor,
    site: tl.tuple,
    rows: tensor,
    exists: tensor,
    chunk: tl.tuple,
    FORM: constexpr,
    CONFIG: constexpr,
) -> None:
    """Writes a chunk's codes and scales.

    A query's largest scores are with keys that point its way. So its scale is corrected after the
    rounding, until no error lies in that direction.
    """
    largest, poison = _row_largest(chunk, FORM)
    scale, factor = _scale_for(largest, FORM, _LARGEST_QUERY_CODE)
    wanted, found = tl.zeros_like(scale), tl.zeros_like(scale)
    for piece in tl.static_range(constexpr(FORM.pieces)):
        x = chunk[piece] * (factor + poison)[:, None]
        codes = rounded(x, CONFIG)
        store_codes(q.codes, site, rows, exists, codes, piece, FORM, CONFIG)
        wanted += tl.sum(x * x, 1)
        found += tl.sum(x * codes.to(tl.float32), 1)
    tl.store(at(q.scales, site, rows), scale * tl.where(found > 0, wanted / found, 1.0), exists)


@triton.jit
def _quantize_queries(
    q: tensor,
    site: tl.tuple,
    span: tl.tuple,
    rotation: tensor,
    mean: tl.tuple,
    FORM: constexpr,
    CONFIG: constexpr,
) -> None:
    rows = span[0] + tl.arange(0, FORM.rows)
    following = load(q.x, site, rows, rows < span[1], FORM)
    for first in tl.range(span[0], span[1], FORM.rows, num_stages=1):
        rows = first + tl.arange(0, FORM.rows)
        exists = rows < span[1]
        given = following
        following = load(q.x, site, rows + FORM.rows, rows + FORM.rows < span[1], FORM)
        chunk: tl.tuple = ()
        offsets = tl.zeros((rows.shape[0], _DOT_COLUMNS), tl.float32)
        for piece in tl.static_range(constexpr(FORM.pieces)):
            if FORM.is_rotated:
                column = tl.trans(mean[piece])
                columns = tl.broadcast_to(column, column.shape[0], _DOT_COLUMNS)
                offsets += dot(given[piece], columns, CONFIG)
                chunk += (dot(given[piece], rotation, CONFIG),)
            else:
                chunk += (given[piece].to(tl.float32),)
        _store_queries(q, site, rows, exists, chunk, FORM, CONFIG)
        if FORM.is_rotated:
            tl.store(at(q.offsets, site, rows), tl.max(offsets, 1), exists)


@triton.jit
def _last_chunk(span: tl.tuple, FORM: constexpr, CONFIG: constexpr) -> tensor:
    """Its index `n`. A block's scale needs all its rows, so a sweep goes from `n` to 0 and back.

    Step ``s``, from ``-n`` to ``n``, takes chunk ``abs(s)``. Up to step 0 it finds the scale, and
    from there it writes codes. The way back reads from the L2 cache, the latest rows first.
    """
    return (span[1] - span[0] - 1) // FORM.rows if FORM.rows < CONFIG.block else 0


@triton.jit
def _rows_of_step(
    shown: tensor, site: tl.tuple, span: tl.tuple, step: tensor, FORM: constexpr
) -> tl.tuple:
    """The rows, and which of them count."""
    rows = span[0] + tl.maximum(step, -step) * FORM.rows + tl.arange(0, FORM.rows)
    return rows, is_shown(shown, site, rows, rows < span[1])


@triton.jit
def _load_step(
    x: tensor, shown: tensor, site: tl.tuple, span: tl.tuple, step: tensor, FORM: constexpr
) -> tl.tuple:
    rows, counts = _rows_of_step(shown, site, span, step, FORM)
    return load(x, site, rows, counts, FORM)


@triton.jit
def _sharing_registers(x: tensor) -> tensor:
    """A product whose rows are all alike. A thread holds two, 8 apart, and now needs only one."""
    pairs = tl.reshape(x, (x.shape[0] // 16, 2, 8, x.shape[1]))
    return tl.reshape(tl.broadcast_to(tl.max(pairs, 1, keep_dims=True), pairs.shape), x.shape)


@triton.jit
def _quantize_keys(
    k: tensor,
    shown: tensor,
    site: tl.tuple,
    span: tl.tuple,
    rotation: tensor,
    mean: tl.tuple,
    FORM: constexpr,
    CONFIG: constexpr,
) -> tensor:
    """Writes a block's codes, and returns its scale."""
    last = _last_chunk(span, FORM, CONFIG)
    following = _load_step(k.x, shown, site, span, -last, FORM)
    # The mean is subtracted after the rotation, so that no difference is rounded to 16 bits.
    centre: tl.tuple = ()
    for piece in tl.static_range(constexpr(FORM.pieces)):
        copies = tl.broadcast_to(mean[piece], following[piece].shape)
        centre += (_sharing_registers(dot(copies, rotation, CONFIG)),)
    largest = tl.zeros((), tl.float32)
    for step in tl.range(-last, last + 1, num_stages=1):
        given = following
        following = _load_step(k.x, shown, site, span, step + 1, FORM)
        rows, counts = _rows_of_step(shown, site, span, step, FORM)
        chunk: tl.tuple = ()
        for piece in tl.static_range(constexpr(FORM.pieces)):
            chunk += (dot(given[piece], rotation, CONFIG) - centre[piece],)
        by_row, poison = _row_largest(chunk, FORM)
        if step <= 0:
            largest = tl.maximum(largest, tl.max(tl.where(counts, by_row, 0.0), 0))
        if step >= 0:
            factors = tl.where(counts, _scale_for(largest, FORM)[1] + poison, 0.0)
            for piece in tl.static_range(constexpr(FORM.pieces)):
                codes = rounded(chunk[piece] * factors[:, None], CONFIG)
                store_codes(k.codes, site, rows, rows < span[1], codes, piece, FORM, CONFIG)
    return _scale_for(largest, FORM)[0]


@triton.jit
def _largest_finite(pairs: tensor, dtype: constexpr) -> tensor:
    """The largest magnitude among the pairs' finite halves, or 0."""
    # Magnitudes sort as integers. With one more in the exponent, infinity and NaN turn negative.
    one: constexpr = 0x10001 << dtype.fp_mantissa_width
    raised = (pairs & 0x7FFF7FFF) + one
    largest = tl.maximum(tl.max(tl.maximum(raised, raised << 16)), one)
    return unpacked((largest & -(2**16)) - (one & -(2**16)), dtype)[1]


@triton.jit
def _quantize_values(
    v: tensor, shown: tensor, site: tl.tuple, span: tl.tuple, FORM: constexpr, CONFIG: constexpr
) -> tensor:
    """Writes a block's codes, and returns its scale."""
    dtype: constexpr = v.x.ptr.dtype.element_ty
    last = _last_chunk(span, FORM, CONFIG)
    following = load_pairs(v.x, site, *_rows_of_step(shown, site, span, -last, FORM), FORM)
    largest = tl.zeros((), tl.float32)
    for step in tl.range(-last, last + 1, num_stages=1):
        given = following
        following = load_pairs(v.x, site, *_rows_of_step(shown, site, span, step + 1, FORM), FORM)
        if step <= 0:
            for piece in tl.static_range(constexpr(FORM.pieces)):
                largest = tl.maximum(largest, _largest_finite(given[piece], dtype))
        if step >= 0:
            rows = span[0] + step * FORM.rows + tl.arange(0, FORM.rows)
            for piece in tl.static_range(constexpr(FORM.pieces)):
                low, high = unpacked(given[piece], dtype)
                x = tl.interleave(low, high) * _scale_for(largest, FORM)[1]
                codes = rounded(x + x * 0.0, CONFIG)  # An infinity becomes NaN, not 448.
                store_codes(v.codes, site, rows, rows < span[1], codes, piece, FORM, CONFIG)
    return _scale_for(largest, FORM)[0]


@triton.jit
def quantize(
    call: tensor,
    q: tensor,
    k: tensor,
    v: tensor,
    shown: tensor,
    QUERY: constexpr,
    KEY: constexpr,
    VALUE: constexpr,
    CONFIG: constexpr,
) -> None:
    site, block, is_query, is_value = task(call)
    span, keys = locate(call, block, is_query, CONFIG)
    scale = tl.full((), _LEAST_SCALE, tl.float32)
    if span[0] < span[1]:
        if is_value:
            scale = _quantize_values(v, shown, site, span, VALUE, CONFIG)
        else:
            # Queries and keys run the same instructions here, so they find the same bits.
            mean = key_mean(k.x, shown, site, keys, KEY, CONFIG.samples)
            rotation = rotation_matrix(q.x.ptr.dtype.element_ty, KEY.width)
            if is_query:
                _quantize_queries(q, site, span, rotation, mean, QUERY, CONFIG)
            else:
                scale = _quantize_keys(k, shown, site, span, rotation, mean, KEY, CONFIG)
    if is_value:
        tl.store(at(v.scales, site, block), scale)
    elif not is_query:
        tl.store(at(k.scales, site, block), scale)


@triton.jit
def quantize_queries(call: tensor, q: tensor, QUERY: constexpr, CONFIG: constexpr) -> None:
    site, block, is_query, _ = task(call)
    span, _ = locate(call, block, is_query, CONFIG)
    _quantize_queries(q, site, span, None, None, QUERY, CONFIG)
