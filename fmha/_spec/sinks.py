"""Attention sinks: for each head, one more score in the softmax, whose value is zero.

A sink only rescales a row, by a factor that follows from its LSE. So any op can serve a call with
sinks; ops that set ``FUSES_SINKS`` save that pass. To a backward op, sinks are keys that were
merged in from elsewhere, and their own gradient follows from the results.
"""

import torch

Tensor = torch.Tensor


def must_follow(bias: Tensor | None) -> bool:
    """Whether sinks have to be added after the call, by autograd, for this bias to train.

    Without sinks, a bias that is constant along the keys only shifts the LSE. Backward ops rely on
    that, but it does move weight between the keys and a sink.
    """
    return bias is not None and (bias.ndim == 0 or bias.shape[-1] == 1)


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output in `dtype` and the LSE, from those of the same call without sinks."""
    # A copy, since autograd cannot save a tensor that was made in inference mode.
    scores = sinks.to(lse.dtype, copy=True).reshape(*lse.shape[1:-1], 1)
    empty = lse == -torch.inf
    finite = lse.masked_fill(empty, 0)  # Keeps NaN out of the gradients.
    kept = torch.sigmoid(finite - scores).movedim(-1, 1).reshape(*out.shape[:-1], 1)
    total = torch.where(empty, scores, torch.logaddexp(finite, scores))
    return (out * kept).to(dtype).contiguous(), total


def sinks_gradient(
    sinks: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None
) -> Tensor:
    """From results that count the sinks: `out` ``[B, M, ..., Kv]`` and `lse` ``[B, ..., M]``."""
    is_counted = lse != -torch.inf
    weights = (sinks.to(lse.dtype).reshape(*lse.shape[1:-1], 1) - lse).exp()
    products = torch.addcmul(lse.new_zeros(1), grad_out, out)  # Widens without a copy of either.
    dweights = -products.sum(-1).movedim(1, -1).reshape(lse.shape)
    if grad_lse is not None:
        dweights = dweights + grad_lse
    total = torch.where(is_counted, weights * dweights, 0).sum((0, -1))
    return total.reshape(sinks.shape).to(sinks.dtype)
