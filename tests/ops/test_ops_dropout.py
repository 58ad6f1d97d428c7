"""Dropout in every registered op: one shared mask, right gradients, sound statistics."""

import cases
import pytest
import torch
from cases import (
    DEVICE,
    HEAD,
    LAYOUTS,
    REFERENCE,
    M,
    N,
    check_with_dropout,
    every_op,
    qkv,
    randn,
    reference_factors,
    sized,
)

import fmha
from fmha._spec import dropout


def test_the_reference_draws_from_the_documented_generator():
    q, k, _ = qkv(2, 21, 37, (2, 3))
    factors = reference_factors(q, k, None, 0.3, seed=3)
    torch.manual_seed(3)
    keep = dropout.keep_mask(dropout.draw_seed(DEVICE), 0.3, *map(range, (2, 6, 21, 37)))
    assert torch.equal(factors.flatten(1, 2) != 0, keep)


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_same_mask_as_the_reference_forward_and_backward(op, layout):
    q, k, v, bias = LAYOUTS[layout]().inputs(heads=sized((2, 2), (1, 2)))
    check_with_dropout(op, q, k, v, bias, 0.3, mask=bias)


@every_op
def test_with_a_window(op):
    q, k, v, bias = cases.MASKS["LocalAttentionFromBottomRightMask"]().inputs()
    check_with_dropout(op, q, k, v, bias, 0.1, mask=bias)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("head", [128, 256])
def test_with_wide_heads(op, head):
    inputs = qkv(1, M, N, head=head, dtype=torch.bfloat16)
    check_with_dropout(op, *inputs, cases.CAUSAL, 0.2, mask=cases.CAUSAL)


@every_op
def test_with_a_trainable_bias(op):
    check_with_dropout(op, *qkv(2, M, N), randn(1, 2, M, N).requires_grad_(), 0.5)


@pytest.mark.parametrize("backward", cases.BACKWARD_OPS, ids=lambda op: op.NAME)
def test_any_backward_redraws_the_mask_of_another_forward(backward):
    if backward.DROPOUT_GENERATOR != REFERENCE[0].DROPOUT_GENERATOR:
        pytest.skip("draws from a generator of its own")
    check_with_dropout((fmha.portable.FwOp, backward), *qkv(1, M, N), None, 0.3)


@every_op
def test_everything_dropped(op):
    for name, result in cases.run(op, *qkv(1, 40, 40), p=1.0).items():
        assert not result.any(), name


@every_op
@pytest.mark.parametrize("p", [0.01, 0.3])
def test_statistics(op, p):
    q, k = (torch.zeros(2, n, 2, HEAD).to(DEVICE, cases.DTYPE) for n in (sized(4096, 256), HEAD))
    v = torch.eye(HEAD).to(q)[None, :, None].repeat(2, 1, 2, 1)
    cases.require(op, q, k, v, p=p)

    def draw():
        return fmha.memory_efficient_attention(q, k, v, p=p, op=op)

    def assert_rate(events, rate):
        deviation = (rate * (1 - rate) / events.numel()) ** 0.5
        assert abs(events.double().mean().item() - rate) < 5 * deviation

    torch.manual_seed(5)
    first, second = draw(), draw()
    torch.manual_seed(5)
    assert torch.equal(draw(), first)

    if levels := getattr(op[0], "_DROPOUT_LEVELS", None):  # It rounds the rate, and scales to it.
        p = round(p * levels) / levels
    dropped = first == 0
    kept = first[~dropped]
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / HEAD / (1 - p)))
    assert_rate(dropped, p)
    assert_rate(dropped & (second == 0), p * p)
    for axis in range(4):  # Neighbouring batch entries, queries, heads and keys are independent.
        assert_rate(dropped.unflatten(axis, (-1, 2)).all(axis + 1), p * p)
