"""Elements that lie more than 2^31 places, and more than 2^32 bytes, from a tensor's first."""

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, qkv, randn
from simulated import every_op_or_its_simulation

import fmha
from fmha import attn_bias as ab

DTYPE, HEAD = torch.float16, 64
FAR = 2**31
MARGIN = FAR  # Ahead of the tensors: an offset that wraps then fails a test, not the process.


def need_memory(size):
    if cases.ON_GPU and torch.cuda.mem_get_info()[0] < size:
        pytest.skip(f"needs {size / 2**30:.0f} GiB of GPU memory")


def spread(tensors, axis):
    """Copies whose last entry along `axis` is `FAR` away, though each stride fits 32 bits.

    They share one storage, of which a CPU commits only the pages that are written.
    """
    entries = tensors[0].shape[axis]
    step = (FAR // (entries - 1) // 4096 + 1) * 4096
    size = MARGIN + step * (entries - 1) + sum(x.numel() for x in tensors)
    need_memory(2 * size * DTYPE.itemsize)
    storage, offset, views = torch.empty(size, dtype=DTYPE, device=DEVICE), MARGIN, []
    for x in tensors:
        one = x.narrow(axis, 0, 1).contiguous()
        strides = [*torch.empty(one.shape, device="meta").stride()]
        strides[axis] = step
        views.append(storage.as_strided(x.shape, strides, offset).copy_(x))
        offset += one.numel()
    return views


@every_op_or_its_simulation
@pytest.mark.parametrize("axis", range(4), ids=["batch", "rows", "groups", "heads"])
def test_views_that_reach_far(op, axis, one_at_a_time):
    shape = [1, 40, 1, 2, HEAD]
    shape[axis] = max(shape[axis], 3)
    tensors = [randn(*shape, dtype=DTYPE) for _ in range(4)]
    if axis != 3:
        tensors[1:3] = (x[:, :, :, :1] for x in tensors[1:3])
    q, k, v, grad_out = spread(tensors, axis)
    cases.check(op, q, k, v, CAUSAL, grad_out=grad_out)


@every_op_or_its_simulation
def test_documents_that_start_far(op, one_at_a_time):
    q, k, v, grad_out = spread([randn(1, 40, 2, HEAD, dtype=DTYPE) for _ in range(4)], 1)
    documents = ab.BlockDiagonalCausalMask.from_seqlens([25, 14, 1], device=DEVICE)
    cases.check(op, q, k, v, documents, grad_out=grad_out)


@every_op_or_its_simulation
@pytest.mark.parametrize("axis", range(4), ids=["batch", "heads", "queries", "keys"])
def test_a_bias_that_reaches_far(op, axis, one_at_a_time):
    shape = [1, 1, 24, 40]
    shape[axis] = max(shape[axis], 3)
    (bias,) = spread([randn(*shape, dtype=DTYPE)], axis)
    batch, heads, queries, keys = shape
    cases.check(op, *qkv(batch, queries, keys, (heads,), HEAD, dtype=DTYPE), bias.requires_grad_())


@pytest.mark.gpu
@cases.every_op
def test_results_with_more_elements_than_int32_counts(op, one_at_a_time):
    if op[0] is fmha.reference.FwOp:
        pytest.skip("stores the scores")
    entry = (256, 8, HEAD)
    batch = FAR // torch.Size(entry).numel() + 2
    # Four inputs, four results, and as much again for sums in float32.
    need_memory(16 * FAR * DTYPE.itemsize)
    q, k, v, grad_out = torch.randn(4, batch, *entry, dtype=DTYPE, device=DEVICE)
    results = cases.run(op, q, k, v, CAUSAL, grad_out)
    sample = [0, batch // 2, batch - 1]
    results = {name: x.detach()[sample] for name, x in results.items()}
    oracle.assert_accurate(results, q[sample], k[sample], v[sample], CAUSAL, grad_out[sample])
