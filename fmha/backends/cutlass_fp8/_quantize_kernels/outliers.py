"""What tames the outliers of q and k: the keys' mean, and a rotation."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from fmha.backends.cutlass_fp8._quantize_kernels.chunks import is_shown, load

_INFINITY = constexpr(float("inf"))
# The size of the rotation's entries. No sum of 128 products can overflow, even less the mean's.
ENTRY = constexpr(2.0**-8)
_SIGNIFICANT = constexpr(3.75)  # Three sigmas of a normal distribution, in absolute deviations.


@triton.jit
def dot(a: tensor, b: tensor, CONFIG: constexpr) -> tensor:
    if CONFIG.interpreted is not None:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b)


@triton.jit
def _as_sign(x: tensor) -> tensor:
    """The lowest bit, as the sign of a 16-bit float."""
    return (x << 15).to(tl.int16)


@triton.jit
def rotation_matrix(dtype: constexpr, WIDTH: constexpr) -> tensor:
    """Hadamard's matrix times `ENTRY`, with a pseudo-random sign for each row.

    Entry ``i, j`` of that matrix is negative if ``i & j`` has an odd number of bits.
    """
    rows, columns = tl.arange(0, WIDTH)[:, None], tl.arange(0, WIDTH)[None, :]
    mixed = (rows + 1) * 0x2545F491
    random = (mixed ^ mixed >> 15) * 0x2C1B3C6D >> 20
    parities = 0x6996  # Bit n is the parity of n.
    # A thread's entries share these terms, so it computes few of them.
    low, high = parities >> (rows & columns & 7), parities >> (rows >> 3 & columns >> 3)
    entry = tl.full((1, 1), ENTRY, tl.float32).to(dtype).to(tl.int16, bitcast=True)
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
def key_mean(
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
    is_key = is_shown(shown, site, rows, index < count)
    sample = load(k, site, rows, is_key, FORM)
    mean: tl.tuple = ()
    for piece in tl.static_range(constexpr(FORM.pieces)):
        mean += (_significant_mean(sample[piece], is_key),)
    return mean
