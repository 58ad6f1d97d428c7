"""The gradients of a score function's captured tensors. Tiles are ``[queries, keys]``."""

import triton
import triton.language as tl

from fmha.backends._triton_keys import Sequence, evaluate
from fmha.backends.triton._arguments import KernelProblem
from fmha.backends.triton._kernels.memory import Span
from fmha.backends.triton._kernels.scores import evaluate_tile


@triton.jit
def _add(pointers: tl.tensor, terms: tl.tensor) -> None:
    tl.atomic_add(pointers, terms, mask=terms != 0, sem="relaxed")


@triton.jit
def _add_by_axes(pointers: tl.tensor, terms: tl.tensor) -> None:
    """Sums along each axis that the `pointers` lack."""
    if len(pointers.shape) == 0:
        _add(pointers, tl.sum(tl.sum(terms, 1)))
    elif pointers.shape[0] == 1:
        _add(pointers, tl.sum(terms, 0, keep_dims=True))
    elif pointers.shape[1] == 1:
        _add(pointers, tl.sum(terms, 1, keep_dims=True))
    else:
        _add(pointers, terms)


@triton.jit
def add_shares(
    dcaptured: tl.tensor,
    products: tl.tensor,
    ds: tl.tensor,
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    queries: Span,
    keys: Span,
    config: tl.constexpr,
) -> None:
    """`ds` is the gradient of the function's result."""
    found = evaluate_tile(products, call, seq, head, queries, keys, config, False)
    width: tl.constexpr = config.block_k
    for share in tl.static_range(len(config.function.shares)):
        terms = tl.where((ds != 0) & queries.valid[:, None], ds * found[3 + 2 * share], 0.0)
        if config.function.shares[share]:
            # With each row turned left by its number, a column holds diagonals `width` apart.
            turned = tl.arange(0, config.block_q)[:, None] + tl.arange(0, width)[None, :]
            terms = tl.gather(terms, turned % width, 1)
            for lap in tl.static_range((config.block_q + width - 1) // width + 1):
                diagonal = keys.position - queries.position - lap * width + tl.arange(0, width)
                # Where each diagonal begins. One that misses the sequence has a sum of 0.
                place = evaluate(
                    config, call.captures, tl.full((width,), 0, tl.float32), seq,
                    seq.group * call.heads + head, -diagonal, diagonal,
                )[2 + 2 * share]  # fmt: skip
                _add(dcaptured + place, tl.sum(tl.where(turned // width == lap, terms, 0.0), 0))
        else:
            _add_by_axes(dcaptured + found[2 + 2 * share], terms)
