"""Triton functions that write a tile ``[heads, columns]`` of one token in a cache's format.

They repeat the arithmetic of `quantize`. Entries of the tile beyond the head size are 0.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fmha._append import quantize

_LARGEST_NIBBLE = constexpr(float(quantize.LARGEST_NIBBLE))
_SMALLEST_FLOAT16, _ROUND_UP = constexpr(quantize.SMALLEST_FLOAT16), constexpr(quantize.ROUND_UP)
_INFINITY, _NAN_BITS = constexpr(float("inf")), constexpr(0x7FC00000)


@triton.jit
def heads_of(x: tensor, outer: tensor, row: tensor, heads: tensor, in_group: tensor) -> tensor:
    """Pointers ``[heads, 1]`` to the first column of each head."""
    start = x.ptr + outer * x.outer_stride + row * x.row_stride
    return start + heads // in_group * x.group_stride + heads % in_group * x.head_stride


@triton.jit
def columns_of(x: tensor, columns: tensor) -> tensor:
    return columns if x.column_stride is None else columns * x.column_stride


@triton.jit
def nan_where(condition: tensor, x: tensor) -> tensor:
    """Made from bits: Triton takes a NaN constant for a changed one."""
    return tl.where(condition, _NAN_BITS, x.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def _divided(x: tensor, y: tensor) -> tensor:
    """Correctly rounded, which ``/`` is not."""
    return tl.div_rn(x, tl.zeros(x.shape, tl.float32) + y)


@triton.jit
def _row_max(x: tensor) -> tensor:
    """``[heads, 1]``; NaN for a row that has one."""
    has_nan = tl.max((x != x).to(tl.int32), 1, keep_dims=True) != 0
    return nan_where(has_nan, tl.max(x, 1, keep_dims=True))


@triton.jit
def _float16_scale(exact: tensor) -> tensor:
    return (tl.where(exact < 0, 0.0, exact) * _ROUND_UP + _SMALLEST_FLOAT16).to(tl.float16)


@triton.jit
def _bits(half: tensor) -> tensor:
    return half.to(tl.int16, bitcast=True).to(tl.int32) & 0xFFFF


@triton.jit
def float8_codes(x: tensor, FORMAT: constexpr) -> tensor:
    """As int32, rounded to even and saturated. No GPU has an instruction for all three formats."""
    dropped: constexpr = 23 - FORMAT.mantissa_bits
    magnitude = tl.minimum(tl.abs(x), FORMAT.largest)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = (bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)) >> dropped
    normal -= 127 - FORMAT.exponent_bias << FORMAT.mantissa_bits
    # The last bit of this number counts the format's smallest steps, so the sum rounds to them.
    exponent: constexpr = dropped + 1 - FORMAT.exponent_bias
    subnormal = (magnitude + (1 << exponent)).to(tl.int32, bitcast=True) - (127 + exponent << 23)
    codes = tl.where(bits < (128 - FORMAT.exponent_bias << 23), subnormal, normal)
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    if FORMAT.has_negative_zero:
        codes = tl.where(x != x, 0x7F, codes | sign)
    else:
        codes = tl.where(x != x, 0x80, tl.where(codes == 0, 0, codes | sign))
    return codes


@triton.jit
def _store_words(
    start: tensor, rows: tensor, codes: tensor, is_written: tensor, BITS: constexpr, SIZE: constexpr
) -> None:
    """Packs codes of `BITS` bits, the first into the lowest."""
    in_word: constexpr = 32 // BITS
    count: constexpr = codes.shape[1] // in_word
    shifted = codes << tl.arange(0, codes.shape[1])[None, :] % in_word * BITS
    words = tl.sum(tl.reshape(shifted, (codes.shape[0], count, in_word)), 2)
    columns = tl.arange(0, count)[None, :]
    tl.store(start + columns_of(rows, columns), words, is_written & (columns < SIZE // in_word))


@triton.jit
def _store_int4(
    start: tensor, rows: tensor, x: tensor, is_written: tensor, FORMAT: constexpr
) -> None:
    columns = tl.arange(0, FORMAT.columns)[None, :]
    steps = tl.zeros(x.shape, tl.float32)
    groups: constexpr = FORMAT.int4_groups
    for group in tl.static_range(groups):
        is_own = columns // (FORMAT.size // groups) == group
        shift = tl.min(tl.where(is_own, x, _INFINITY), 1, keep_dims=True).to(tl.float16)
        span = _row_max(tl.where(is_own, x, -_INFINITY)) - shift.to(tl.float32)
        scale = _float16_scale(_divided(span, _LARGEST_NIBBLE))
        tl.store(start + columns_of(rows, group), _bits(scale) | _bits(shift) << 16, is_written)
        steps = tl.where(is_own, _divided(x - shift.to(tl.float32), scale.to(tl.float32)), steps)
    # The last bit of 2**23 counts ones, so the sum rounds to even.
    rounded = tl.minimum(tl.maximum(steps, 0.0), _LARGEST_NIBBLE) + 8388608.0
    nibbles = rounded.to(tl.int32, bitcast=True) & 15
    start += columns_of(rows, groups)
    _store_words(start, rows, nibbles, is_written, 4, FORMAT.size)


@triton.jit
def _found_scale(x: tensor, pointers: tensor, is_written: tensor, FORMAT: constexpr) -> tensor:
    """Writes the scale that takes the largest magnitude to the largest code."""
    largest = _row_max(tl.abs(x))
    if FORMAT.heads_share_scale:
        largest = tl.broadcast_to(_row_max(tl.trans(largest)), largest.shape)
    scale = _divided(largest, FORMAT.largest)
    scale = tl.where(scale < FORMAT.least_scale, FORMAT.least_scale, scale)
    scale = scale.to(pointers.dtype.element_ty)
    tl.store(pointers, scale, is_written)
    return scale.to(tl.float32)


@triton.jit
def store(target: tensor, place: tensor, x: tensor, is_written: tensor, FORMAT: constexpr) -> None:
    """`place` has the arguments of `heads_of`, and `is_written` is ``[heads, 1]``."""
    rows, columns = target.rows, tl.arange(0, FORMAT.columns)[None, :]
    start = heads_of(rows, place[0], place[1], place[2], place[3])
    if target.coefficients is not None:
        coefficients = heads_of(target.coefficients, place[0], place[1], place[2], place[3])
    if FORMAT.int4_groups > 0:
        _store_int4(start, rows, x.to(tl.float32), is_written, FORMAT)
    elif FORMAT.is_packed_fp8:
        wide = x.to(tl.float32)
        half = _float16_scale(_divided(_row_max(tl.abs(wide)), FORMAT.largest))
        tl.store(coefficients, _bits(half), is_written)
        codes = float8_codes(_divided(wide, half.to(tl.float32)), FORMAT)
        _store_words(start, rows, codes, is_written, 8, FORMAT.size)
    else:
        if FORMAT.mantissa_bits > 0:
            scale = target.scale
            if FORMAT.finds_scale:
                scale = _found_scale(x.to(tl.float32), coefficients, is_written, FORMAT)
            elif target.coefficients is not None:
                scale = tl.load(coefficients, is_written, 1).to(tl.float32)
            x = float8_codes(_divided(x.to(tl.float32), scale), FORMAT).to(tl.uint8)
        tl.store(start + columns_of(rows, columns), x, is_written & (columns < FORMAT.size))
