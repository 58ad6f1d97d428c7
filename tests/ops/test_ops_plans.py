"""What a plan does in place of views, on every op: PyTorch's order of axes, and a growing cache."""

import cases
import oracle
import pytest
import torch
from cases import DEVICE, randn
from simulated import every_op_or_its_simulation

import fmha
from fmha._call import plans

sdpa = fmha.scaled_dot_product_attention
HALF = {"dtype": torch.float16}


def in_rank_five(q, k, v):
    return q.transpose(1, 2).unflatten(2, (k.shape[1], -1)), *(
        x.transpose(1, 2).unsqueeze(3) for x in (k, v)
    )


@every_op_or_its_simulation
@pytest.mark.parametrize("is_contiguous", [False, True])
@pytest.mark.parametrize("kind", ["none", "causal", "padding", "bias"])
def test_heads_first(op, is_contiguous, kind):
    rows, keys = cases.sized((150, 200), (19, 24))
    q, k, v = (
        randn(2, n, heads, 64, **HALF).transpose(1, 2)
        for n, heads in ((rows, 6), (keys, 2), (keys, 2))
    )
    q, k, v = ((x.contiguous() if is_contiguous else x).requires_grad_() for x in (q, k, v))
    mask, bias = None, cases.CAUSAL if kind == "causal" else None
    if kind == "padding":  # The second entry sees no key.
        mask = torch.arange(keys, device=DEVICE) < torch.tensor([keys - 7, 0], device=DEVICE).view(
            2, 1, 1, 1
        )
        bias = mask.unsqueeze(1)
    elif kind == "bias":
        mask = randn(6, rows, keys, **HALF).requires_grad_()
        bias = mask.detach().view(1, 2, 3, rows, keys).requires_grad_()
    inputs = in_rank_five(q.detach(), k.detach(), v.detach())
    cases.require(op, *inputs, bias)

    grad = randn(*q.shape, **HALF)
    with fmha.force(op):
        out = sdpa(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)
        gradients = torch.autograd.grad(out, (q, k, v, *[mask] * (kind == "bias")), grad)
    assert out.is_contiguous() == is_contiguous
    results = dict(zip(("dq", "dk", "dv"), in_rank_five(*gradients[:3]), strict=True))
    results["out"], grad = (in_rank_five(x, k, v)[0] for x in (out, grad))
    results |= {"dbias": gradients[3].view_as(bias)} if kind == "bias" else {}
    oracle.assert_accurate(results, *inputs, bias, grad)


@every_op_or_its_simulation
@pytest.mark.parametrize("form", ["concatenated", "sliced", "length-first", "window"])
def test_a_growing_cache(op, form, monkeypatch):
    """Each length gives the bits that it gives first, whichever length its plan was made for."""
    monkeypatch.setattr(plans, "_plans", {})
    q, cache = randn(2, 4, 2, 64, **HALF), randn(2, 2, 2, 330, 64, **HALF)
    bias = fmha.attn_bias.LocalAttentionFromBottomRightMask(200, 0) if form == "window" else None
    cases.require(op[:1], *in_rank_five(q, *cache), bias)

    def step(keys):
        k, v = cache[:, :, :, :keys] if form == "sliced" else cache[:, :, :, :keys].contiguous()
        inputs = in_rank_five(q, k, v)
        with fmha.force(op[0]):
            if form in ("concatenated", "sliced"):
                return in_rank_five(sdpa(q, k, v, enable_gqa=True), k, v)[0], inputs
            inputs = [x.contiguous() for x in inputs]
            return fmha.memory_efficient_attention(*inputs, bias), inputs

    lengths = 289, 290, 319, 320
    results = [step(keys) for keys in lengths]
    if vars(op[0]).get("_TAKES_ANY_KEY_LENGTH"):
        assert len({id(plan.decision) for kept in plans._plans.values() for _, plan in kept}) == 2
    for out, inputs in results:
        oracle.assert_accurate({"out": out}, *inputs, bias)
    plans._plans.clear()
    assert torch.equal(step(lengths[2])[0], results[2][0])
