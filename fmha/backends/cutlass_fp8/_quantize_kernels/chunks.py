"""Loading rows, and storing their codes.

A program holds a *chunk* of its rows at a time. A chunk is a tuple of *pieces*, which divide its
columns and are rotated separately.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fmha._append.stores import columns_of, float8_codes


@triton.jit
def at(x: tensor, site: tl.tuple, rows: tensor) -> tensor:
    """Pointers to rows of a `site`: a batch entry, a group and a head."""
    start = x.ptr + site[0] * x.batch_stride + site[1] * x.group_stride + site[2] * x.head_stride
    return start + rows.to(tl.int64) * x.row_stride


@triton.jit
def is_shown(shown: tensor, site: tl.tuple, rows: tensor, exists: tensor) -> tensor:
    if shown.ptr is not None:
        exists &= tl.load(at(shown, site, rows), exists, 0) != 0
    return exists


@triton.jit
def load(x: tensor, site: tl.tuple, rows: tensor, is_read: tensor, FORM: constexpr) -> tl.tuple:
    """A chunk, with zeros in the other rows and in the padding."""
    starts = at(x, site, rows)[:, None]
    chunk: tl.tuple = ()
    for piece in tl.static_range(constexpr(FORM.pieces)):
        columns = piece * FORM.width + tl.arange(0, FORM.width)[None, :]
        mask = is_read[:, None] & (columns < FORM.size)
        chunk += (tl.load(starts + columns_of(x, columns.to(tl.int64)), mask, 0),)
    return chunk


@triton.jit
def load_pairs(
    v: tensor, site: tl.tuple, rows: tensor, is_read: tensor, FORM: constexpr
) -> tl.tuple:
    """As `load`, with two values in each int32: Triton would give each a register."""
    starts = at(v, site, rows)[:, None]
    chunk: tl.tuple = ()
    for piece in tl.static_range(constexpr(FORM.pieces)):
        pairs = piece * FORM.width // 2 + tl.arange(0, FORM.width // 2)[None, :]
        mask = is_read[:, None] & (pairs < FORM.size // 2)
        if FORM.is_aligned:
            words = tl.multiple_of(starts.to(tl.pointer_type(tl.int32)) + pairs, (1, 16))
            chunk += (tl.load(words, mask, 0),)
        else:
            halves, even = starts.to(tl.pointer_type(tl.uint16)), 2 * pairs.to(tl.int64)
            low = tl.load(halves + columns_of(v, even), mask, 0).to(tl.int32)
            chunk += (low | tl.load(halves + columns_of(v, even + 1), mask, 0).to(tl.int32) << 16,)
    return chunk


@triton.jit
def unpacked(pairs: tensor, dtype: constexpr) -> tl.tuple:
    """The low and the high halves, as float32."""
    if dtype == tl.bfloat16:
        low = (pairs << 16).to(tl.float32, bitcast=True)
        high = (pairs & -(2**16)).to(tl.float32, bitcast=True)
    else:
        low = pairs.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        high = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def rounded(x: tensor, CONFIG: constexpr) -> tensor:
    """To the nearest code or the even one, with saturation."""
    if CONFIG.interpreted is None:
        codes = x.to(tl.float8e4nv)
    else:
        codes = float8_codes(x, CONFIG.interpreted).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return codes


@triton.jit
def store_codes(
    target: tensor,
    site: tl.tuple,
    rows: tensor,
    exists: tensor,
    codes: tensor,
    piece: constexpr,
    FORM: constexpr,
    CONFIG: constexpr,
) -> None:
    octets = codes.to(tl.uint8, bitcast=True)
    if FORM.is_rotated:
        # Columns may take any order that q and k share. In this one, what a thread holds of a
        # product is 16 adjacent codes.
        by_thread = tl.reshape(octets, (codes.shape[0], codes.shape[1] // 64, 8, 4, 2))
        octets = tl.reshape(tl.permute(by_thread, (0, 1, 3, 2, 4)), codes.shape)
    run: constexpr = 16 if FORM.is_rotated else 8  # Else what a thread has from one load.
    columns = piece * FORM.width + tl.arange(0, FORM.width)[None, :]
    pointers = tl.multiple_of(at(target, site, rows)[:, None] + columns, (1, run))
    mask = exists[:, None] & (columns < FORM.stored)
    tl.store(pointers, octets, mask, eviction_policy=CONFIG.eviction)
