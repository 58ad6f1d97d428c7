"""``softcap=``, ``alibi_slopes=`` and ``sinks=`` through every entry point."""

import cases
import oracle
import pytest
import torch
from cases import DEVICE, qkv, randn

import fmha
from fmha import merge_training


def partial_on(op):
    attend = fmha.memory_efficient_attention_partial
    return lambda *inputs, **rest: attend(*inputs, **rest, op=op, keys_after=0)


def test_sinks_alone_can_be_trained():
    q, k, v = qkv(1, 5, 3, dtype=torch.float64)
    sinks = randn(2, dtype=torch.float64).requires_grad_()
    bias = fmha.attn_bias.LowerTriangularFromBottomRightMask()  # Two rows see no key.
    attend = partial_on("reference")
    assert torch.autograd.gradcheck(lambda x: attend(q, k, v, bias, sinks=x, softcap=2.0), [sinks])


def test_a_sink_of_minus_infinity_changes_nothing():
    q, k, v = qkv(1, 5, 3)
    bias = fmha.attn_bias.LowerTriangularFromBottomRightMask()
    attend = partial_on("portable")
    sinks = torch.full((2,), -torch.inf, device=DEVICE)
    for ours, plain in zip(attend(q, k, v, bias, sinks=sinks), attend(q, k, v, bias), strict=True):
        assert torch.equal(ours, plain)


def test_the_order_in_which_they_apply():
    q, k, v = qkv(1, 3, 5, (1,), dtype=torch.float64)
    bias, one = randn(3, 5, dtype=q.dtype), torch.ones(1, device=DEVICE)
    out, lse = partial_on("portable")(
        q, k, v, bias, scale=0.3, softcap=0.9, alibi_slopes=one / 2, sinks=one * 2
    )
    distances = q.new_tensor([[2, 1, 0, 1, 2], [3, 2, 1, 0, 1], [4, 3, 2, 1, 0]])
    scores = 0.9 * torch.tanh(0.3 * q[0, :, 0] @ k[0, :, 0].T / 0.9) + bias - distances / 2
    scores = torch.cat([scores, scores.new_full((3, 1), 2)], 1)
    torch.testing.assert_close(out[0, :, 0], scores.softmax(1)[:, :5] @ v[0, :, 0])
    torch.testing.assert_close(lse[0, 0], scores.logsumexp(1))


@pytest.mark.parametrize(
    ("heads", "shape"),
    [((), ()), ((), (2,)), ((3,), (2, 3)), ((2, 2), (4,)), ((2, 2), (2, 2)), ((2, 2), (2, 4))],
    ids=str,
)
def test_shapes_of_slopes(heads, shape):
    slopes = torch.rand(shape, device=DEVICE)
    cases.check((fmha.portable.FwOp, fmha.portable.BwOp), *qkv(2, 5, 7, heads), alibi_slopes=slopes)


def test_the_wrappers_of_partial_attention_take_them():
    q, k, v = qkv(1, 5, 7)
    modifiers = {"softcap": 1.5, "alibi_slopes": randn(2), "sinks": randn(2)}
    attend = merge_training.memory_efficient_attention_partial_autograd
    part = attend(q, k, v, op="portable", keys_after=0, **modifiers)
    out = merge_training.merge_attentions_autograd(part)
    oracle.assert_accurate({"out": out}, q, k, v, **modifiers)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_manual_backward(is_compiled):
    q, k, v = qkv(2, 9, 9)
    bias = fmha.attn_bias.KeyRangeMask.prefix_lm(9, 3)
    grad, modifiers, sinks = (
        torch.randn_like(q),
        {"softcap": 1.5, "alibi_slopes": randn(2)},
        randn(2),
    )
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(
        q, k, v, bias, **modifiers, sinks=sinks, op="portable"
    )
    backward = fmha.memory_efficient_attention_backward
    if is_compiled:
        backward = torch.compile(backward, fullgraph=True, backend="aot_eager")
    dq, dk, dv = backward(grad, out, lse, q, k, v, bias, **modifiers, op="portable")
    results = {"dq": dq, "dk": dk, "dv": dv}
    oracle.assert_accurate(results, q, k, v, bias, grad, **modifiers, sinks=sinks)


@pytest.mark.parametrize(
    ("modifiers", "error", "message"),
    [
        ({"softcap": 0.0}, ValueError, "not 0.0. For no cap, pass None"),
        ({"softcap": -1}, ValueError, "softcap must be from"),
        ({"softcap": float("nan")}, ValueError, "softcap must be from"),
        ({"softcap": "30"}, TypeError, "softcap must be a float or None, not str"),
        ({"sinks": [0.0, 0.0]}, TypeError, "sinks must be a torch.Tensor"),
        ({"sinks": randn(3)}, ValueError, r"sinks has shape \[3\].* needs \[2\]"),
        ({"sinks": torch.zeros(2, dtype=torch.int32)}, ValueError, "must be floating point"),
        ({"sinks": torch.zeros(2, device="meta")}, ValueError, "on the query's device"),
        ({"alibi_slopes": [0.1, 0.2]}, TypeError, "alibi_slopes must be a torch.Tensor"),
        ({"alibi_slopes": randn(3)}, ValueError, r"has shape \[3\].* needs \[2\]"),
        ({"alibi_slopes": randn(3, 2)}, ValueError, r"axis 0 \(sequences\) must have size 1"),
        ({"alibi_slopes": randn(2).int()}, ValueError, "must be floating point"),
        (
            {"alibi_slopes": randn(2).requires_grad_()},
            ValueError,
            "slopes requires grad, but gets no gradient",
        ),
    ],
)
def test_bad_modifiers(modifiers, error, message):
    for function in fmha.memory_efficient_attention, fmha.explain:
        with pytest.raises(error, match=message):
            function(*qkv(1, 4, 4), **modifiers)
