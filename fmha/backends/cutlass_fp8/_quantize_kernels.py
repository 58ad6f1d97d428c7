"""The Triton kernel that quantizes. `_quantize` defines its arguments and says what it makes.

A program takes one head's rows of one block of q, k or v, and holds a *chunk* of them at a time.
A chunk is a tuple of *pieces*, which divide its columns and are rotated separately. Each loop
asks for its next chunk before it works on the present one, and keeps it in registers: Triton's own
pipeline would take shared memory from the other programs, and would drain between two sweeps.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fmha._append.stores import columns_of, float8_codes
from fmha.backends._triton_keys import is_impossible

_INFINITY = constexpr(float("inf"))
_LARGEST_CODE = constexpr(448.0)
# Codes lie closest, for their size, just below a power of two. With a row's largest entries there,
# its error is 2% less than below 448.
_LARGEST_QUERY_CODE = constexpr(256.0)
# Every normal float32 still gets a normal code, and the factor that makes codes stays finite.
_LEAST_SCALE = constexpr(2.0**-120)
# The size of the rotation's entries. No sum of 128 products can overflow, even less the mean's.
_ENTRY = constexpr(2.0**-8)
_DOT_COLUMNS = constexpr(16)  # The fewest that `tl.dot` takes.
_SIGNIFICANT = constexpr(3.75)  # Three sigmas of a normal distribution, in absolute deviations.


@triton.jit
def _span(starts: tensor, number: tensor, sequences: tensor, rows: tensor) -> tl.tuple:
    """A packed sequence's rows, and whether they are possible. If not, they are ``0:0``.

    The rows after the last sequence count as one more.
    """
    begin = tl.load(starts + number, (number >= 0) & (number <= sequences), -1)
    end = tl.load(starts + number + 1, (number >= 0) & (number < sequences), rows)
    is_whole = ~is_impossible(begin, end, rows, None)
    return tl.where(is_whole, begin, 0), tl.where(is_whole, end, 0), is_whole


@triton.jit
def _owner(
    starts: tensor, sequences: tensor, rows: tensor, block: tensor, CONFIG: constexpr
) -> tensor:
    """The packed sequence to which this index of a block belongs, or -1.

    Every sequence is asked, since a broken start could lead a bisection past the right one.
    """
    found = tl.full((constexpr(CONFIG.sequences),), -1, tl.int32)
    for first in tl.range(0, sequences + 1, CONFIG.sequences, num_stages=1):
        numbers = first + tl.arange(0, CONFIG.sequences)
        begin, end, is_whole = _span(starts, numbers, sequences, rows)
        own = block - numbers
        is_own = is_whole & (begin // CONFIG.block <= own) & (own <= end // CONFIG.block)
        found = tl.where(is_own, numbers, found)
    return tl.max(found)


@triton.jit
def _in_band(call: tensor, queries: tensor, keys: tensor) -> tl.tuple:
    """The start and the end of the keys that the band shows to any query of a sequence."""
    begin = tl.maximum(tl.maximum(keys - queries, 0) - call.left, 0)
    return begin, queries + tl.minimum(call.right, keys - queries)


@triton.jit
def _locate(call: tensor, block: tensor, is_query: tensor, CONFIG: constexpr) -> tl.tuple:
    """The rows of a block that are to be quantized, and its sequence's keys in the band.

    Each is a start and an end, which may lie before the start.
    """
    if call.q_start is None:
        k_begin, k_end = _in_band(call, call.queries, call.keys)
        first = block * CONFIG.block
        begin = tl.where(is_query, first, tl.maximum(first, k_begin))
        end = tl.where(is_query, call.queries, k_end)
    else:
        if is_query:
            number = _owner(call.q_start, call.sequences, call.queries, block, CONFIG)
        else:
            number = _owner(call.k_start, call.sequences, call.keys, block, CONFIG)
        q_begin, q_end, _ = _span(call.q_start, number, call.sequences, call.queries)
        k_start, k_end, _ = _span(call.k_start, number, call.sequences, call.keys)
        has_keys = (q_begin < q_end) & (number < call.sequences)
        k_begin, k_end = _in_band(call, q_end - q_begin, tl.where(has_keys, k_end - k_start, 0))
        k_begin, k_end = k_start + k_begin, k_start + k_end
        origin = tl.where(is_query, q_begin, k_begin)
        index = block - number - origin // CONFIG.block
        first = origin + index * CONFIG.block
        begin = first
        end = tl.where(index < 0, first, tl.where(is_query, q_end, k_end))
    return (begin, first + tl.minimum(end - first, CONFIG.block)), (k_begin, k_end)


@triton.jit
def _at(x: tensor, site: tl.tuple, rows: tensor) -> tensor:
    """Pointers to rows of a `site`: a batch entry, a group and a head."""
    start = x.ptr + site[0] * x.batch_stride + site[1] * x.group_stride + site[2] * x.head_stride
    return start + rows.to(tl.int64) * x.row_stride


@triton.jit
def _is_shown(shown: tensor, site: tl.tuple, rows: tensor, exists: tensor) -> tensor:
    if shown.ptr is not None:
        exists &= tl.load(_at(shown, site, rows), exists, 0) != 0
    return exists


@triton.jit
def _load(x: tensor, site: tl.tuple, rows: tensor, is_read: tensor, FORM: constexpr) -> tl.tuple:
    """A chunk, with zeros in the other rows and in the padding."""
    starts = _at(x, site, rows)[:, None]
    chunk: tl.tuple = ()
    for piece in tl.static_range(constexpr(FORM.pieces)):
        columns = piece * FORM.width + tl.arange(0, FORM.width)[None, :]
        mask = is_read[:, None] & (columns < FORM.size)
        chunk += (tl.load(starts + columns_of(x, columns.to(tl.int64)), mask, 0),)
    return chunk


@triton.jit
def _rounded(x: tensor, CONFIG: constexpr) -> tensor:
    """To the nearest code or the even one, with saturation."""
    if CONFIG.interpreted is None:
        codes = x.to(tl.float8e4nv)
    else:
        codes = float8_codes(x, CONFIG.interpreted).to(tl.uint8).to(tl.float8e4nv, bitcast=True)
    return codes


@triton.jit
def _store_codes(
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
    pointers = tl.multiple_of(_at(target, site, rows)[:, None] + columns, (1, run))
    mask = exists[:, None] & (columns < FORM.stored)
    tl.store(pointers, octets, mask, eviction_policy=CONFIG.eviction)


@triton.jit
def _scale_for(largest: tensor, FORM: constexpr, CODE: constexpr = _LARGEST_CODE) -> tl.tuple:
    """The scale that takes this magnitude to `CODE`, and the factor that makes codes."""
    gain: constexpr = FORM.width**-0.5 / _ENTRY if FORM.is_rotated else 1.0
    scale = tl.maximum(largest * (gain / CODE), _LEAST_SCALE)
    return scale, 1.0 / scale * gain


@triton.jit
def _dot(a: tensor, b: tensor, CONFIG: constexpr) -> tensor:
    if CONFIG.interpreted is not None:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)


@triton.jit
def _as_sign(x: tensor) -> tensor:
    """The lowest bit, as the sign of a 16-bit float."""
    return (x << 15).to(tl.int16)


@triton.jit
def _rotation(dtype: constexpr, WIDTH: constexpr) -> tensor:
    """Hadamard's matrix times `_ENTRY`, with a pseudo-random sign for each row.

    Entry ``i, j`` of that matrix is negative if ``i & j`` has an odd number of bits.
    """
    rows, columns = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    mixed = (rows + 1) * 0x2545F491
    random = (mixed ^ mixed >> 15) * 0x2C1B3C6D >> 20
    parities = 0x6996  # Bit n is the parity of n.
    # A thread's entries share these terms, so it computes few of them.
    low, high = parities >> (rows & columns & 7), parities >> (rows >> 3 & columns >> 3)
    entry = tl.full((1, 1), _ENTRY, tl.float32).to(dtype).to(tl.int16, bitcast=True)
    bits = entry ^ _as_sign(low) ^ _as_sign(high) ^ _as_sign(random)
    return bits.to(dtype, bitcast=True)


@triton.jit
def _significant_mean(sample: tensor, is_key: tensor) -> tensor:
    """``[1, columns]``: the mean of what is finite, or 0 where chance could explain it.

    One outlier alone never seems significant: it adds twice as much to the mean absolute
    deviation as to the mean.
    """
    headroom: constexpr = 4.0 * sample.shape[0]  # No sum overflows.
    x = sample.to(tl.float32) * (1 / headroom)
    counts = is_key[:, None] & (tl.abs(x) < _INFINITY)
    x = tl.where(counts, x, 0.0)
    count = tl.maximum(tl.sum(counts.to(tl.float32), 0, keep_dims=True), 1.0)
    mean = tl.sum(x, 0, keep_dims=True) / count
    # The zeros that stand for missing entries are no deviation.
    deviations = tl.sum(tl.abs(x - mean), 0, keep_dims=True) + (count - x.shape[0]) * tl.abs(mean)
    noise = deviations / count * tl.rsqrt(count)
    mean = tl.where(tl.abs(mean) > noise * _SIGNIFICANT, mean, 0.0)
    # In the keys' own dtype, so that the tensor cores' products with it are exact.
    return (mean * headroom).to(sample.dtype)


@triton.jit
def _key_mean(
    k: tensor, shown: tensor, site: tl.tuple, keys: tl.tuple, FORM: constexpr, SAMPLES: constexpr
) -> tl.tuple:
    """The mean, as a chunk of one row.

    The sample has a key from each of `SAMPLES` equal stretches. Its place in the stretch moves by
    the golden ratio, or a period of the keys, as of a rotary embedding, could pass for a mean.
    """
    count, index = keys[1] - keys[0], tl.arange(0, SAMPLES)
    in_256ths = index * 256 + (index * 158 + 128) % 256
    spread = (in_256ths.to(tl.int64) * count // (SAMPLES * 256)).to(tl.int32)
    rows = keys[0] + tl.where(count > SAMPLES, spread, index)
    is_key = _is_shown(shown, site, rows, index < count)
    sample = _load(k, site, rows, is_key, FORM)
    mean: tl.tuple = ()
    for piece in tl.static_range(constexpr(FORM.pieces)):
        mean += (_significant_mean(sample[piece], is_key),)
    return mean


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
        codes = _rounded(x, CONFIG)
        _store_codes(q.codes, site, rows, exists, codes, piece, FORM, CONFIG)
        wanted += tl.sum(x * x, 1)
        found += tl.sum(x * codes.to(tl.float32), 1)
    tl.store(_at(q.scales, site, rows), scale * tl.where(found > 0, wanted / found, 1.0), exists)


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
    following = _load(q.x, site, rows, rows < span[1], FORM)
    for first in tl.range(span[0], span[1], FORM.rows, num_stages=1):
        rows = first + tl.arange(0, FORM.rows)
        exists = rows < span[1]
        given = following
        following = _load(q.x, site, rows + FORM.rows, rows + FORM.rows < span[1], FORM)
        chunk: tl.tuple = ()
        offsets = tl.zeros((rows.shape[0], _DOT_COLUMNS), tl.float32)
        for piece in tl.static_range(constexpr(FORM.pieces)):
            if FORM.is_rotated:
                column = tl.trans(mean[piece])
                columns = tl.broadcast_to(column, column.shape[0], _DOT_COLUMNS)
                offsets += _dot(given[piece], columns, CONFIG)
                chunk += (_dot(given[piece], rotation, CONFIG),)
            else:
                chunk += (given[piece].to(tl.float32),)
        _store_queries(q, site, rows, exists, chunk, FORM, CONFIG)
        if FORM.is_rotated:
            tl.store(_at(q.offsets, site, rows), tl.max(offsets, 1), exists)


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
    return rows, _is_shown(shown, site, rows, rows < span[1])


@triton.jit
def _load_step(
    x: tensor, shown: tensor, site: tl.tuple, span: tl.tuple, step: tensor, FORM: constexpr
) -> tl.tuple:
    rows, counts = _rows_of_step(shown, site, span, step, FORM)
    return _load(x, site, rows, counts, FORM)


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
        centre += (_sharing_registers(_dot(copies, rotation, CONFIG)),)
    largest = tl.zeros((), tl.float32)
    for step in tl.range(-last, last + 1, num_stages=1):
        given = following
        following = _load_step(k.x, shown, site, span, step + 1, FORM)
        rows, counts = _rows_of_step(shown, site, span, step, FORM)
        chunk: tl.tuple = ()
        for piece in tl.static_range(constexpr(FORM.pieces)):
            chunk += (_dot(given[piece], rotation, CONFIG) - centre[piece],)
        by_row, poison = _row_largest(chunk, FORM)
        if step <= 0:
            largest = tl.maximum(largest, tl.max(tl.where(counts, by_row, 0.0), 0))
        if step >= 0:
            factors = tl.where(counts, _scale_for(largest, FORM)[1] + poison, 0.0)
            for piece in tl.static_range(constexpr(FORM.pieces)):
                codes = _rounded(chunk[piece] * factors[:, None], CONFIG)
                _store_codes(k.codes, site, rows, rows < span[1], codes, piece, FORM, CONFIG)
    return _scale_for(largest, FORM)[0]


@triton.jit
def _load_pairs(
    v: tensor, shown: tensor, site: tl.tuple, span: tl.tuple, step: tensor, FORM: constexpr
) -> tl.tuple:
    """As `_load_step`, with two values in each int32: Triton would give each a register."""
    rows, counts = _rows_of_step(shown, site, span, step, FORM)
    starts = _at(v, site, rows)[:, None]
    chunk: tl.tuple = ()
    for piece in tl.static_range(constexpr(FORM.pieces)):
        pairs = piece * FORM.width // 2 + tl.arange(0, FORM.width // 2)[None, :]
        mask = counts[:, None] & (pairs < FORM.size // 2)
        if FORM.is_aligned:
            words = tl.multiple_of(starts.to(tl.pointer_type(tl.int32)) + pairs, (1, 16))
            chunk += (tl.load(words, mask, 0),)
        else:
            halves, even = starts.to(tl.pointer_type(tl.uint16)), 2 * pairs.to(tl.int64)
            low = tl.load(halves + columns_of(v, even), mask, 0).to(tl.int32)
            chunk += (low | tl.load(halves + columns_of(v, even + 1), mask, 0).to(tl.int32) << 16,)
    return chunk


@triton.jit
def _unpacked(pairs: tensor, dtype: constexpr) -> tl.tuple:
    """The low and the high halves, as float32."""
    if dtype == tl.bfloat16:
        low = (pairs << 16).to(tl.float32, bitcast=True)
        high = (pairs & -(2**16)).to(tl.float32, bitcast=True)
    else:
        low = pairs.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
        high = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return low, high


@triton.jit
def _largest_finite(pairs: tensor, dtype: constexpr) -> tensor:
    """The largest magnitude among the pairs' finite halves, or 0."""
    # Magnitudes sort as integers. With one more in the exponent, infinity and NaN turn negative.
    one: constexpr = 0x10001 << dtype.fp_mantissa_width
    raised = (pairs & 0x7FFF7FFF) + one
    largest = tl.maximum(tl.max(tl.maximum(raised, raised << 16)), one)
    return _unpacked((largest & -(2**16)) - (one & -(2**16)), dtype)[1]


@triton.jit
def _quantize_values(
    v: tensor, shown: tensor, site: tl.tuple, span: tl.tuple, FORM: constexpr, CONFIG: constexpr
) -> tensor:
    """Writes a block's codes, and returns its scale."""
    dtype: constexpr = v.x.ptr.dtype.element_ty
    last = _last_chunk(span, FORM, CONFIG)
    following = _load_pairs(v.x, shown, site, span, -last, FORM)
    largest = tl.zeros((), tl.float32)
    for step in tl.range(-last, last + 1, num_stages=1):
        given = following
        following = _load_pairs(v.x, shown, site, span, step + 1, FORM)
        if step <= 0:
            for piece in tl.static_range(constexpr(FORM.pieces)):
                largest = tl.maximum(largest, _largest_finite(given[piece], dtype))
        if step >= 0:
            rows = span[0] + step * FORM.rows + tl.arange(0, FORM.rows)
            for piece in tl.static_range(constexpr(FORM.pieces)):
                low, high = _unpacked(given[piece], dtype)
                x = tl.interleave(low, high) * _scale_for(largest, FORM)[1]
                codes = _rounded(x + x * 0.0, CONFIG)  # An infinity becomes NaN, not 448.
                _store_codes(v.codes, site, rows, rows < span[1], codes, piece, FORM, CONFIG)
    return _scale_for(largest, FORM)[0]


@triton.jit
def _task(call: tensor) -> tl.tuple:
    """This program's site and block, and whether it takes queries, and else whether values.

    Heads count fastest, so that programs which run together read whole rows.
    """
    program = tl.program_id(0)
    is_query = program >= call.key_programs
    program -= tl.where(is_query, call.key_programs, 0)
    heads = tl.where(is_query, call.heads, 2)  # A group's keys and values count as two heads.
    blocks = tl.where(is_query, call.query_blocks, call.key_blocks)
    head, program = program % heads, program // heads
    group, program = program % call.groups, program // call.groups
    batch = program // blocks
    site = batch.to(tl.int64), group.to(tl.int64), tl.where(is_query, head, 0).to(tl.int64)
    return site, program % blocks, is_query, ~is_query & (head == 1)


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
    site, block, is_query, is_value = _task(call)
    span, keys = _locate(call, block, is_query, CONFIG)
    scale = tl.full((), _LEAST_SCALE, tl.float32)
    if span[0] < span[1]:
        if is_value:
            scale = _quantize_values(v, shown, site, span, VALUE, CONFIG)
        else:
            # Queries and keys run the same instructions here, so they find the same bits.
            mean = _key_mean(k.x, shown, site, keys, KEY, CONFIG.samples)
            rotation = _rotation(q.x.ptr.dtype.element_ty, KEY.width)
            if is_query:
                _quantize_queries(q, site, span, rotation, mean, QUERY, CONFIG)
            else:
                scale = _quantize_keys(k, shown, site, span, rotation, mean, KEY, CONFIG)
    if is_value:
        tl.store(_at(v.scales, site, block), scale)
    elif not is_query:
        tl.store(_at(k.scales, site, block), scale)


@triton.jit
def quantize_queries(call: tensor, q: tensor, QUERY: constexpr, CONFIG: constexpr) -> None:
    site, block, is_query, _ = _task(call)
    span, _ = _locate(call, block, is_query, CONFIG)
    _quantize_queries(q, site, span, None, None, QUERY, CONFIG)
