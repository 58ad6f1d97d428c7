"""Reads tiles of a cache, paged or quantized, as ``[keys, block]``.

A *place* is the batch entry or the pages, the group, and the rows.
"""

import triton
import triton.language as tl

from fmha.native._triton import Rows


@triton.jit
def row_pointers(tensor: Rows, batch: tl.tensor, group: tl.tensor, rows: tl.tensor) -> tl.tensor:
    head = (
        tensor.ptr
        + batch.to(tl.int64) * tensor.batch_stride
        + group.to(tl.int64) * tensor.group_stride
    )
    return head + rows.to(tl.int64) * tensor.row_stride


@triton.jit
def load_rows(
    pointers: tl.tensor, valid: tl.tensor, size: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """Zeros where not `valid`, since unused slots may hold NaN."""
    columns = tl.arange(0, block)[None, :]
    mask = valid[:, None]
    if size < block:
        mask = mask & (columns < size)
    return tl.load(pointers[:, None] + columns, mask=mask, other=0)


@triton.jit
def _scaled(codes: tl.tensor, words: tl.tensor) -> tl.tensor:
    scale = words.to(tl.int16).to(tl.float16, bitcast=True)
    shift = (words >> 16).to(tl.int16).to(tl.float16, bitcast=True)
    return codes.to(tl.float32) * scale.to(tl.float32) + shift.to(tl.float32)


@triton.jit
def _float8_codes(octets: tl.tensor, keeps_nan: tl.constexpr, config: tl.constexpr) -> tl.tensor:
    """As float16, exactly."""
    if config.converts_fp8 and config.float8 == "e4m3fn":
        codes = octets.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif config.converts_fp8 and config.float8 == "e5m2":
        codes = octets.to(tl.float8e5, bitcast=True).to(tl.float16)
    elif config.float8 == "e5m2":
        codes = (octets.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        is_fn: tl.constexpr = config.float8 == "e4m3fn"
        # The sign is extended to the top bit, and cleared from the next.
        bits = (octets.to(tl.int8, bitcast=True).to(tl.int16) << 7).to(tl.uint16) & 0xBF80
        if keeps_nan and is_fn:  # NaN is the largest magnitude, which alone carries into that bit.
            bits |= (bits + 0x80) & 0x4000
        elif keeps_nan:  # NaN has the place of -0.
            bits = tl.where(bits == 0x8000, 0x7E00, bits).to(tl.uint16)
        # Moved into float16's fields, a code is too small by the difference of the biases.
        codes = bits.to(tl.float16, bitcast=True) * (256.0 if is_fn else 128.0)
    return codes


@triton.jit
def _nibbles(words: tl.tensor, coefficients: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """The values of nibbles `index` and `index + 4` of each word, side by side."""
    # The last mantissa bit of 2**23 counts ones, which spares a slow conversion.
    low = (words >> 4 * index & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    high = (words >> 4 * index + 16 & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 8388608.0
    return tl.interleave(_scaled(low, coefficients), _scaled(high, coefficients))


@triton.jit
def _int4_values(pointers: tl.tensor, valid: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Interleaving keeps a word's elements in the thread that loaded it."""
    groups: tl.constexpr = config.int4_groups
    count: tl.constexpr = config.key_size // 8
    block: tl.constexpr = config.key_block // 8
    words = load_rows(pointers + groups, valid, count, block)
    # Gathered in one load, the coefficients would lay the whole tile out with keys adjacent.
    coefficients = tl.load(pointers, mask=valid, other=0)[:, None]
    for group in tl.static_range(1, groups):
        reached = tl.arange(0, block)[None, :] >= group * count // groups
        own = tl.load(pointers + group, mask=valid, other=0)
        coefficients = tl.where(reached, own[:, None], coefficients)
    even = tl.interleave(_nibbles(words, coefficients, 0), _nibbles(words, coefficients, 2))
    odd = tl.interleave(_nibbles(words, coefficients, 1), _nibbles(words, coefficients, 3))
    return tl.interleave(even, odd)


@triton.jit
def load_coefficients(tensor: Rows, place: tl.tuple, valid: tl.tensor) -> tl.tensor:
    return tl.load(row_pointers(tensor, place[0], place[1], place[2]), valid, other=0)


@triton.jit
def load_tile(
    cache: Rows,
    scale_shift: Rows,
    place: tl.tuple,
    valid: tl.tensor,
    first: tl.constexpr,
    end: tl.constexpr,
    block: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Columns from `first`, of rows that have `end`. A cache of a float8 dtype gives its codes."""
    pointers = row_pointers(cache, place[0], place[1], place[2])
    if config.int4_groups > 0:
        tile = _int4_values(pointers, valid, config)
    else:
        tile = load_rows(pointers + first, valid, end - first, block)
        if config.float8 != "":
            tile = _float8_codes(tile, scale_shift is None, config)
        if scale_shift is not None:
            tile = _scaled(tile, load_coefficients(scale_shift, place, valid)[:, None])
    return tile
