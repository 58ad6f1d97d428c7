"""Makes the backward's weights add up to 1, though the LSE that it is given is rounded.

Beside a bias of -1e9, or scores of that size, a float32 has no bits left for the logarithm of the
row's sum. A tile with such a row finds its largest scores and its sums again, and keeps them apart.
"""

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence
from fmha.backends.triton._arguments import KernelProblem
from fmha.backends.triton._kernels.masks import INFINITY, apply_masks
from fmha.backends.triton._kernels.memory import Span, key_span, load_rows
from fmha.backends.triton._kernels.schedule import whole_walk
from fmha.backends.triton._kernels.scores import COARSE, LOG2_E, modified_scores, row_products
from fmha.backends.triton._kernels.walk import next_tile, plan_walk, visible_keys

# Relative. A forward rounds its scale, the scaled maximum, the sum and the change of base.
_LSE_ROUNDING = tl.constexpr(2.0**-21)


@triton.jit
def is_whole(shortfall: tl.tensor, lse: tl.tensor) -> tl.tensor:
    """Whether rounding explains that `lse` exceeds that of this call's keys by `shortfall`.

    A larger gap means that it counts other keys too, as after a merge or with sinks, and must stay.
    """
    return shortfall <= tl.maximum(tl.abs(lse), 1.0) * _LSE_ROUNDING


@triton.jit
def has_coarse_row(lse: tl.tensor) -> tl.tensor:
    return tl.max(((tl.abs(lse) >= COARSE) & (lse != -INFINITY)).to(tl.int32)) != 0


@triton.jit
def weights(scores: tl.tensor, peak: tl.tensor, rest: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Of natural scores, given the two parts of the LSE; see `Statistics`."""
    below = scores - peak
    if not config.repeatable:
        # A score within rounding of a coarse peak is that peak. Not so beside a large bias, whose
        # last bits are all that the scores have left: there, only keep the weight finite.
        is_coarse = (tl.abs(peak) >= COARSE) & (not config.has_bias and config.function is None)
        below = tl.where(
            below > tl.where(is_coarse, tl.abs(peak) * -_LSE_ROUNDING, 1.0), 0.0, below
        )
    return tl.exp2(below * LOG2_E - rest)


@triton.jit
def split_lse(
    q: tl.tensor,
    lse: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    k_tiles: tl.tensor,
    config: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest score, and the rest of its LSE in base 2. The scores must be natural."""
    q0 = queries.position
    peak = tl.full((config.block_q,), -INFINITY, tl.float32)
    total = tl.full((config.block_q,), 0.0, tl.float32)
    extent = visible_keys(call, seq, head, queries, whole_walk(), config)
    for stretch in range(extent.stretches):
        walk = plan_walk(call, seq, head, q0, extent, stretch, config)
        pending = walk.live
        for step in tl.range(walk.count, num_stages=1):
            k0, mixed, pending = next_tile(walk, step, pending, -config.block_k, config)
            keys = key_span(call, seq, k0, config)
            k = load_rows(call.k, k_tiles, seq, 0, keys, call.qk_size, config.qk_width, config)
            products = row_products(q, k, config)
            scores, _ = modified_scores(products, call, seq, head, queries, keys, config)
            scores = apply_masks(scores, call, seq, head, queries, keys, mixed, config)
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            base = tl.where(new_peak == -INFINITY, 0.0, new_peak)
            total *= weights(peak, base, 0.0, config)
            total += tl.sum(weights(scores, base[:, None], 0.0, config), 1)
            peak = new_peak

    is_empty = (total == 0.0) | (lse == -INFINITY)
    own_rest = tl.log(tl.where(is_empty, 1.0, total))
    rest = lse - tl.where(is_empty, 0.0, peak)
    rest = tl.where(is_empty | is_whole(rest - own_rest, lse), own_rest, rest)
    return tl.where(is_empty, INFINITY, peak), rest * LOG2_E
