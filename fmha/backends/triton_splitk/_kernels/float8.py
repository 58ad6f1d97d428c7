"""Brings what meets the codes of a float8 cache into float16, to which those widen fastest.

Scales never touch a code: they go into the scores and the weights, in float32.
"""

import triton
import triton.language as tl

_EXPONENT_BITS = tl.constexpr(0x7F800000)
_SMALLEST_QUERY = tl.constexpr(2.0**-100)
_SMALLEST_UNIT = tl.constexpr(2.0**-126)
_LARGE = tl.constexpr(2.0**14)  # Half of the largest power of two in float16.


@triton.jit
def query_units(q: tl.tensor, tail: tl.tensor) -> tl.tensor:
    """For each row, the power of two in which it fits float16."""
    largest = tl.maximum(
        tl.max(tl.abs(q.to(tl.float32)), 1), tl.max(tl.abs(tail.to(tl.float32)), 1)
    )
    bits = tl.maximum(largest, _SMALLEST_QUERY).to(tl.int32, bitcast=True)
    return (bits & _EXPONENT_BITS).to(tl.float32, bitcast=True) / _LARGE


@triton.jit
def in_units(x: tl.tensor, units: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * (1 / tl.maximum(units, _SMALLEST_UNIT))[:, None]).to(tl.float16)


@triton.jit
def follow_units(products: tl.tensor, units: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Units that also fit these products of weights and scales, and the factor into them.

    Each row has its own, since the keys that it attends to may have far smaller scales than others.
    """
    grown = tl.maximum(units, tl.max(tl.abs(products), 1) * (1 / _LARGE))
    return grown, tl.where(grown == units, 1.0, units / tl.maximum(grown, _SMALLEST_UNIT))
