"""The masks and the judge that the tests of context parallelism share."""

import oracle
import torch
import torch.distributed as dist
from framework import DEVICE

from fmha import attn_bias

STRATEGIES = ["ring", "allgather", "ulysses"]
LENGTH = 101  # Prime, so no number of ranks divides it.
DOCUMENTS = [37, 0, 1, 3, 40, 2, 5, 13]
CAUSAL = attn_bias.LowerTriangularMask()


def packed(lengths=DOCUMENTS):
    return attn_bias.BlockDiagonalMask.from_seqlens(lengths, device=DEVICE)


def window(size):
    return attn_bias.LowerTriangularFromBottomRightLocalAttentionMask(size)


def compare(parallel, bias, q, k, v, attend=None, **options):
    """Judges the outputs and gradients of all ranks, put together again."""
    grad = torch.randn(*q.shape[:-1], v.shape[-1], device=DEVICE, dtype=q.dtype)
    shards = [parallel.shard(x, bias).detach().requires_grad_() for x in (q, k, v)]
    out = (attend or parallel.attention)(*shards, bias, **options)
    assert out.is_contiguous() and out.dtype == options.pop("output_dtype", q.dtype)
    gradients = torch.autograd.grad(out, shards, parallel.shard(grad, bias).to(out.dtype))
    results = [parallel.unshard(x, bias) for x in (out.detach(), *gradients)]
    if dist.get_rank(parallel.group) == 0:
        named = dict(zip(["out", "dq", "dk", "dv"], results, strict=True))
        oracle.assert_accurate(named, q, k, v, bias, grad, **options)
