"""`fmha.scaled_dot_product_attention`, against PyTorch's own in float64."""

import inspect

import pytest
import torch
from cases import DEVICE, DTYPE, randn
from oracle import FLOOR
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmha

ours, theirs = fmha.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
M, N, K = 37, 50, 64


def results(function, inputs, dtype, grad_out, **options):
    inputs = [x.detach().to(dtype) if x.is_floating_point() else x for x in inputs]
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    with sdpa_kernel(SDPBackend.MATH):
        out = function(*inputs, **options)
    return out, *torch.autograd.grad(out, leaves, grad_out.to(dtype))


def check(*inputs, function=ours, **options):
    with sdpa_kernel(SDPBackend.MATH):
        grad_out = torch.randn_like(theirs(*inputs, **options))
    expected = results(theirs, inputs, torch.float64, grad_out, **options)
    found = results(function, inputs, DTYPE, grad_out, **options)
    for result, exact in zip(found, expected, strict=True):
        assert result.dtype == DTYPE
        allowed = 4 * FLOOR[DTYPE] * torch.finfo(DTYPE).eps * max(exact.abs().max().item(), 1)
        torch.testing.assert_close(result.double(), exact, atol=allowed, rtol=0)
    return found[0]


def qkv(q_axes, k_axes=None, v_axes=None, value_size=K):
    k_axes = q_axes if k_axes is None else k_axes
    v_axes = k_axes if v_axes is None else v_axes
    return randn(*q_axes, M, K), randn(*k_axes, N, K), randn(*v_axes, N, value_size)


def test_signature():
    names = [
        argument.name
        for argument in torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    ]
    assert list(inspect.signature(ours).parameters) == names


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("axes", [(), (3,), (2, 3), (2, 3, 2), (2, 1, 2, 3)], ids=str)
def test_ranks(axes, is_causal):
    assert check(*qkv(axes), is_causal=is_causal).is_contiguous()


@pytest.mark.parametrize(
    "axes",
    [
        ((2, 3), (1, 3)),
        ((1, 3), (2, 3)),
        ((2, 3), (2, 1)),
        ((2, 1), (2, 3)),
        ((2, 3), (3,), ()),
        ((), (2, 3)),
        ((2, 3), (2, 1), (1, 3)),
        ((2, 1, 3), (1, 2, 1)),
    ],
    ids=str,
)
def test_broadcasting(axes):
    check(*qkv(*axes))


@pytest.mark.parametrize("kind", ["bool", "float"])
@pytest.mark.parametrize(
    ("axes", "shape"),
    [
        ((), (M, N)),
        ((3,), (3, M, N)),
        ((3, 3), (3, M, N)),  # The heads', though the batch is as large.
        ((2, 3), (M, N)),
        ((2, 3), (2, 1, 1, N)),
        ((2, 3), (1, 3, M, 1)),
        ((2, 3), (2, 3, M, N)),
        ((2, 2, 3), (2, 1, M, N)),
        ((2, 2, 3), (1, 1, 3, 1, N)),
    ],
    ids=str,
)
def test_masks(axes, shape, kind):
    mask = randn(*shape)
    assert check(*qkv(axes), mask > -0.5 if kind == "bool" else mask).is_contiguous()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("k_heads", "v_heads"), [(2, 2), (1, 1), (6, 6), (2, 3), (1, 2)])
def test_grouped_heads(k_heads, v_heads, is_causal):
    check(*qkv((2, 6), (2, k_heads), (2, v_heads)), is_causal=is_causal, enable_gqa=True)


def test_grouped_heads_with_a_bias_for_each_and_no_repeated_keys():
    with fmha.record() as report:
        check(*qkv((2, 6), (2, 2)), randn(6, M, N), enable_gqa=True)
    assert f"k [2,{N},2,1,{K}]" in str(report)


def test_scale_value_size_and_transposed_inputs():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv((2, 3), value_size=32))
    assert check(q, k, v, scale=0.3).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("kind", ["bool", "float"])
def test_a_mask_together_with_causality(kind):
    inputs, mask = qkv((2, 3)), randn(2, 1, 1, N)
    future = torch.ones(M, N, dtype=torch.bool, device=DEVICE).triu(1)
    mask = mask > 0 if kind == "bool" else mask
    both = mask & ~future if kind == "bool" else mask.float().masked_fill(future, -torch.inf)

    def causal(q, k, v, attn_mask):  # PyTorch refuses the two together.
        return ours(q, k, v, mask, is_causal=True)

    check(*inputs, attn_mask=both, function=causal)


@pytest.mark.parametrize(("name", "diagonal"), [("upper_left", 0), ("lower_right", N - M)])
def test_torchs_causal_biases(name, diagonal):
    import torch.nn.attention.bias

    inputs, bias = qkv((2, 3)), getattr(torch.nn.attention.bias, f"causal_{name}")(M, N)
    visible = torch.ones(M, N, dtype=torch.bool, device=DEVICE).tril(diagonal)
    check(*inputs, visible, function=lambda q, k, v, _: ours(q, k, v, bias))


def test_dropout():
    q, k = torch.zeros(2, 4, 2, K, K, dtype=DTYPE, device=DEVICE)
    out = ours(q, k, torch.eye(K).to(q), dropout_p=0.25)
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.015)
    assert out.float().mean().item() * K == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("sizes", [(0, 2, 4, 4), (2, 2, 0, 4), (2, 2, 4, 0)], ids=str)
def test_empty_tensors(sizes):
    batch, heads, queries, keys = sizes
    q, k = randn(batch, heads, queries, K), randn(batch, heads, keys, K)
    assert torch.equal(ours(q, k, k), torch.zeros_like(q))


def test_compiles_into_one_graph():
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    check(*qkv((2, 6), (2, 2)), randn(M, N) > 0, function=compiled, enable_gqa=True)


@pytest.mark.parametrize(
    ("axes", "options", "words"),
    [
        (((2, 6), (2, 2)), {}, "pass enable_gqa=True"),
        (((2, 6), (2, 4)), {"enable_gqa": True}, "must divide"),
        (((2, 3), (3, 3)), {}, "batch axes"),
        (((2, 3),), {"attn_mask": torch.zeros(2, M, N)}, "does not broadcast"),
        (((3,),), {"attn_mask": torch.zeros(1, 3, M, N)}, "does not broadcast"),
        (((2, 3),), {"attn_mask": torch.zeros(M, N).long()}, "bool or floating point"),
    ],
)
def test_bad_arguments(axes, options, words):
    with pytest.raises(ValueError, match=words):
        ours(*qkv(*axes), **options)
