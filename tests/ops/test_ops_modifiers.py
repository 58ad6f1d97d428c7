"""``softcap=``, ``alibi_slopes=`` and ``sinks=`` on every registered op, against float64."""

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, LAYOUTS, MASKS, M, N, check, every_op, qkv, randn, sized

import fmha


def slopes_of(*shape):
    """Steep enough to matter, and gentle enough that far tiles still count."""
    return (torch.rand(shape) * sized(0.03, 0.2)).to(DEVICE)


def sinks_of(*shape, dtype=torch.float32):
    return (randn(*shape, dtype=dtype) + 3).requires_grad_()


@every_op
@pytest.mark.parametrize(
    ("name", "flag"), [("softcap", "SUPPORTS_SOFTCAP"), ("alibi_slopes", "SUPPORTS_ALIBI")]
)
def test_right_or_refused(op, name, flag):
    q, k, v = qkv(2, 3, 40)
    cases.require(op[:1], q, k, v)
    modifier = {name: 0.7 if name == "softcap" else slopes_of(2)}
    if getattr(op[0], flag):
        cases.require(op[:1], q, k, v, **modifier)
        out = fmha.memory_efficient_attention(q, k, v, **modifier, op=op)
        oracle.assert_accurate({"out": out}, q, k, v, **modifier)
    else:
        with pytest.raises(ValueError, match=f"does not support {name}"):
            fmha.memory_efficient_attention(q, k, v, **modifier, op=op)


@every_op
@pytest.mark.parametrize("name", ["LowerTriangularMaskWithTensorBias", "BlockDiagonalCausalMask"])
def test_softcap(op, name):
    inputs = MASKS[name]().inputs(heads=sized((2, 2), (1, 2)))
    check(op, *inputs, softcap=1.5, through_lse=True)


@every_op
@pytest.mark.parametrize(("softcap", "scale"), [(50.0, None), (1e4, None), (0.5, -4.0)])
def test_loose_and_saturated_caps(op, softcap, scale):
    check(op, *qkv(1, M, N, (1,)), softcap=softcap, scale=scale)


@every_op
@pytest.mark.parametrize(("queries", "keys"), [(M, N), (N, M)])
def test_alibi_on_both_sides_of_the_diagonal(op, queries, keys):
    check(op, *qkv(1, queries, keys), alibi_slopes=slopes_of(2) * torch.tensor([1, -1]).to(DEVICE))


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_alibi_for_each_sequence(op, layout):
    heads = sized((2, 2), (1, 2))
    q, k, v, bias = LAYOUTS[layout]().inputs(heads=heads)
    count = q.shape[0] if layout == "batched" else len(cases.Q_LENGTHS)
    check(op, q, k, v, bias, alibi_slopes=slopes_of(count, *heads))


@every_op
def test_alibi_with_a_trainable_bias_and_dropout(op):
    bias, slopes = randn(1, 2, 1, N).requires_grad_(), slopes_of(2)
    cases.check_with_dropout(op, *qkv(1, M, N), bias, 0.3, alibi_slopes=slopes, sinks=sinks_of(2))


@every_op
@pytest.mark.parametrize("through_lse", [False, True])
def test_trainable_sinks_with_empty_rows(op, through_lse):
    inputs = LAYOUTS["padded"]().inputs(heads=(1, 2))
    check(op, *inputs, sinks=sinks_of(1, 2), through_lse=through_lse)


@every_op
@pytest.mark.parametrize("through_lse", [False, True])
@pytest.mark.parametrize("keys", [1, 9])
def test_sinks_with_a_bias_that_is_constant_along_the_keys(op, keys, through_lse):
    bias = randn(1, 2, 20, 1).requires_grad_()
    check(op, *qkv(2, 20, keys), bias, sinks=sinks_of(2), through_lse=through_lse)


@every_op
def test_sinks_with_such_a_bias_in_a_traced_call(op):
    q, k, v = qkv(2, 20, 9)
    bias, sinks, grad_out = randn(20, 1).requires_grad_(), sinks_of(2), torch.randn_like(q)
    cases.require(op, q, k, v, bias)
    out, pull = torch.func.vjp(
        lambda bias: fmha.memory_efficient_attention(q, k, v, bias, sinks=sinks, op=op), bias
    )
    results = {"out": out, "dbias": pull(grad_out)[0]}
    assert out.dtype == q.dtype
    oracle.assert_accurate(results, q, k, v, bias, grad_out, sinks=sinks)


@every_op
def test_only_the_sinks_are_trained(op):
    q, k, v = qkv(2, M, N)
    sinks, grad_out = sinks_of(2, dtype=q.dtype), randn(*q.shape)
    cases.require(op, q, k, v, CAUSAL)
    fmha.memory_efficient_attention(q, k, v, CAUSAL, sinks=sinks, op=op).backward(grad_out)
    oracle.assert_accurate({"dsinks": sinks.grad}, q, k, v, CAUSAL, grad_out, sinks=sinks)


@every_op
def test_extreme_sinks(op):
    """Minus infinity is no sink, even for a row without keys; a huge one takes all the weight."""
    q, k, v = qkv(1, 50, 40, (3,))
    bias, grad_out = fmha.attn_bias.LowerTriangularFromBottomRightMask(), randn(*q.shape)
    sinks = torch.tensor([-torch.inf, -200.0, 200.0], device=DEVICE, requires_grad=True)
    results = cases.run(op, q, k, v, bias, grad_out, sinks=sinks)
    assert results.pop("dsinks").abs().max() < 1e-30
    oracle.assert_accurate(
        {name: x[:, :, :2] for name, x in results.items()},
        *(x[:, :, :2] for x in (q, k, v)),
        bias,
        grad_out[:, :, :2],
    )
    assert all(x[:, :, 2].float().abs().max() < 1e-30 for x in results.values())


@every_op
@pytest.mark.parametrize("heads", [(), (3,), (2, 2)], ids=str)
def test_sinks_in_inference(op, heads):
    q, k, v = qkv(2, 3, 40, heads)
    cases.require(op[:1], q, k, v)
    sinks = randn(q[0, 0, ..., 0].numel()) + 3
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, sinks=sinks, op=op)
    assert out.dtype == q.dtype and out.is_contiguous()
    oracle.assert_accurate({"out": out, "lse": lse}, q, k, v, sinks=sinks)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("head", [128, 256])
def test_softcap_and_sinks_with_wide_heads(op, head):
    q, k, v = qkv(1, M, N, (1, 2), head, dtype=torch.bfloat16)
    check(op, q * 4, k, v, CAUSAL, softcap=8.0, sinks=sinks_of(2))
