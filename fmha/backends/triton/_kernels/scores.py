"""From q . k to probabilities, the same in every kernel.

With `transposed`, tiles are ``[keys, queries]``.
"""

import math

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence, evaluate
from fmha.backends.triton._arguments import KernelProblem
from fmha.backends.triton._kernels.memory import (
    Span,
    along_keys,
    along_queries,
    key_pointers,
    score_pointers,
)
from fmha.native._triton import ByScore

LOG2_E = tl.constexpr(math.log2(math.e))
# From this magnitude on, a float32 LSE or maximum is coarse: its rounding would show in a weight
# of 16 bits, and at last overflow it. Tiles with such a row take a slower, exact way.
COARSE = tl.constexpr(512.0)
_SERIES_LIMIT = tl.constexpr(0.3)  # Up to here, five terms of tanh's series are exact in float32.


@triton.jit
def row_products(left: tl.tensor, right: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Of queries and keys, in either order."""
    if config.float64_products:
        products = tl.dot(left.to(tl.float64), tl.trans(right).to(tl.float64)).to(tl.float32)
    else:
        products = tl.dot(left, tl.trans(right), input_precision=config.precision)
    return products


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the closed form cancels, and a large cap would magnify what it loses."""
    square = x * x
    series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    closed = 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1)
    return tl.where(tl.abs(x) < _SERIES_LIMIT, x * series, closed)


@triton.jit
def _load_bias(
    bias: ByScore,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    transposed: tl.constexpr,
) -> tl.tensor:
    if bias.query_stride is None:
        pointers, valid = key_pointers(bias, seq, head, keys)
        tile = along_keys(tl.load(pointers, mask=valid, other=0), transposed)
    else:
        pointers, valid = score_pointers(bias, seq, head, queries, keys, transposed)
        tile = tl.load(pointers, mask=valid, other=0)
    return tile.to(tl.float32)


@triton.jit
def _alibi(
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    q0: tl.tensor,
    k0: tl.tensor,
    config: tl.constexpr,
    transposed: tl.constexpr,
) -> tl.tensor:
    slopes = call.alibi.ptr + seq.number.to(tl.int64) * call.alibi.sequence_stride
    slope = tl.load(slopes + seq.group * call.heads + head)
    query = (q0 - k0 + seq.k_len - seq.q_len + tl.arange(0, config.block_q)).to(tl.float32)
    key = tl.arange(0, config.block_k).to(tl.float32)
    return slope * tl.abs(along_queries(query, transposed) - along_keys(key, transposed))


@triton.jit
def evaluate_tile(
    products: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    config: tl.constexpr,
    transposed: tl.constexpr,
) -> tl.tuple:
    query = along_queries(queries.position + tl.arange(0, config.block_q), transposed)
    key = along_keys(keys.position + tl.arange(0, config.block_k), transposed)
    head += seq.group * call.heads
    return evaluate(config, call.captures, products, seq, head, query, key)


@triton.jit
def modified_scores(
    products: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    config: tl.constexpr,
    transposed: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, still unscaled unless `config.natural`; and the slope that `chained` takes."""
    scores, slope = products, tl.full((), 1.0, tl.float32)
    if config.function is not None:
        found = evaluate_tile(products, call, seq, head, queries, keys, config, transposed)
        scores, slope = found[0], found[1]
    elif config.natural:
        scores *= call.scale
    if call.softcap is not None:
        squashed = _tanh(scores * (1 / call.softcap))
        scores, slope = call.softcap * squashed, 1 - squashed * squashed
    if config.has_bias:
        bias = _load_bias(call.bias, seq, head, queries, keys, transposed)
        scores += bias
        if config.function is not None:  # It need not be defined where the bias hides a score.
            scores = tl.where(bias == -math.inf, bias, scores)
    if config.has_alibi:
        scores -= _alibi(call, seq, head, queries.position, keys.position, config, transposed)
    return scores, slope


@triton.jit
def chained(x: tl.tensor, slope: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """`x` times the slope of the cap or the score function, which may be NaN where `x` is 0."""
    product = x * slope
    if config.function is not None and config.function.has_slope:
        product = tl.where(x == 0, 0.0, product)
    return product


@triton.jit
def exponential(
    scores: tl.tensor, shift: tl.tensor, call: KernelProblem, config: tl.constexpr
) -> tl.tensor:
    """exp(score - shift). `shift` is in natural units if `config.natural`, else in base 2."""
    if config.natural:
        # Subtract first: a bias of finfo.min times log2(e) would overflow.
        exponent = (scores - shift) * LOG2_E
    else:
        exponent = scores * (call.scale * LOG2_E) - shift
    return tl.exp2(exponent)
