"""In `portable` and `reference`, each row's weights add up to 1 at any size of score or bias."""

import pytest
import torch

import fmha
from fmha.backends.portable import _fused

DTYPES = [torch.float32, torch.float16, torch.bfloat16]


@pytest.fixture(params=["fused", "tiled", "portable, then reference", "reference, then portable"])
def op(request, monkeypatch):
    if request.param == "tiled":
        monkeypatch.setattr(_fused, "takes", lambda batch: False)
    forward = fmha.reference if request.param.startswith("reference") else fmha.portable
    backward = fmha.reference if request.param.endswith("reference") else fmha.portable
    return forward.FwOp, backward.BwOp


def assert_weights_add_up(op, q, k, bias):
    """Values of 1 give the sum by row. So does the derivative of dv's sum by the row's gradient."""
    q, k, v = (x.detach().requires_grad_() for x in (q, k, torch.ones_like(k)))
    out = fmha.memory_efficient_attention(q, k, v, bias, op=op)
    grad = torch.ones_like(out, requires_grad=True)
    dq, dk, dv = torch.autograd.grad(out, (q, k, v), grad, create_graph=True)
    # Scaled, since a second derivative is two terms of the size of k, each stored in k's dtype.
    by_row, *second = torch.autograd.grad(dv.float().sum() / 1024, (grad, q, k))
    # A float32 score of up to 256 is taken at its word, and its rounding is that of a weight.
    tolerance = max(2 * torch.finfo(q.dtype).eps, 256 * torch.finfo(torch.float32).eps)
    for sums in out, 1024 * by_row, dv.double().sum(1) / q.shape[1]:
        assert (sums - 1).abs().max() <= tolerance
    assert all(x.isfinite().all() for x in (dq, dk, *second))


def inputs(spread, dtype, device, queries=80, keys=80):
    return [(torch.randn(1, n, 2, 64, device=device) * spread).to(dtype) for n in (queries, keys)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_at_any_spread_of_scores(op, dtype, device):
    for spread in [1e-3, 1, 30, 3000, 1e4, *([] if dtype == torch.float16 else [3e4, 1e9, 1e15])]:
        for bias in None, fmha.LowerTriangularMask():
            assert_weights_add_up(op, *inputs(spread, dtype, device), bias)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_under_any_finite_fill(op, dtype, device):
    for bias_dtype in {dtype, torch.float32}:
        least = torch.finfo(bias_dtype).min
        for fill in [
            fill for fill in (-1e4, -1e7, -3e7, -1e9, least, -least) if abs(fill) <= -least
        ]:
            bias = torch.full((80, 80), fill, dtype=bias_dtype, device=device)
            bias[:40, ::3] = 0  # The other rows have nothing but the fill.
            assert_weights_add_up(op, *inputs(4, dtype, device), bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_where_huge_terms_cancel_in_a_small_score(op, dtype, device):
    q, k = inputs(3000, dtype, device, keys=1)
    q[..., 32:], k[..., 32:] = q[..., :32], -k[..., :32]
    assert_weights_add_up(op, q, k, None)


@pytest.mark.parametrize("fill", [0, -1e7, -1e9])
def test_chunks_share_the_weight_through_a_merge(op, fill, device):
    q, k = inputs(1, torch.float32, device)
    v, bias = torch.ones_like(k, requires_grad=True), torch.full((1,), float(fill), device=device)
    chunks = zip(k.split(30, 1), v.split(30, 1), strict=True)
    parts = [fmha.memory_efficient_attention_partial(q, *x, bias, op=op) for x in chunks]
    out, _ = fmha.merge_attentions(*zip(*parts, strict=True))
    (dv,) = torch.autograd.grad(out.sum(), v)
    torch.testing.assert_close((out, dv.mean(1)), (torch.ones_like(out), v[:, 0].detach()))
