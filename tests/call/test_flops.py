"""`FlopCounterMode` counts attention as it counts PyTorch's."""

import pytest
import torch
from cases import CAUSAL, DEVICE, qkv
from torch.utils import flop_counter

import fmha


def counted(q, k, v, bias):
    with flop_counter.FlopCounterMode(display=False) as counter:
        out = fmha.memory_efficient_attention(q.requires_grad_(), k, v, bias)
        forward = counter.get_total_flops()
        out.sum().backward()
    return forward, counter.get_total_flops() - forward


def by_torch(batch, queries, keys, heads, size, value_size):
    q, k, v, out = (
        (batch, heads, *sizes)
        for sizes in [(queries, size), (keys, size), (keys, value_size), (queries, value_size)]
    )
    counts = (
        flop_counter.sdpa_flop_count(q, k, v),
        flop_counter.sdpa_backward_flop_count(out, q, k, v),
    )
    return torch.tensor(counts)


@pytest.mark.parametrize("bias", [None, CAUSAL])
@pytest.mark.parametrize("heads", [(), (6,), (2, 3)])
def test_a_batch(heads, bias):
    inputs = qkv(2, 9, 20, heads, head=64, value_head=32)
    assert list(counted(*inputs, bias)) == by_torch(2, 9, 20, 6 if heads else 1, 64, 32).tolist()


def test_each_packed_sequence_counts_by_itself():
    mask = fmha.BlockDiagonalMask.from_seqlens([3, 7], [20, 5], device=DEVICE)
    expected = by_torch(1, 3, 20, 2, 64, 64) + by_torch(1, 7, 5, 2, 64, 64)
    assert list(counted(*qkv(1, 10, 25, head=64), mask)) == expected.tolist()


def test_a_backward_whose_forward_was_not_counted():
    q, k, v = qkv(2, 9, 20, head=64)
    out = fmha.memory_efficient_attention(q.requires_grad_(), k, v)
    with flop_counter.FlopCounterMode(display=False) as counter:
        out.sum().backward()
    assert counter.get_total_flops() == by_torch(2, 9, 20, 2, 64, 64)[1]
