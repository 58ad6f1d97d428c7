"""Partial attention, and merging its results."""

import oracle
import pytest
import torch
from framework import attention, check, tensors

import fmha
from fmha import merge_training

partial = fmha.memory_efficient_attention_partial
Z = torch.zeros


def partials(q, k, v, count):
    chunks = zip(k.tensor_split(count, 1), v.tensor_split(count, 1), strict=True)
    return tuple(zip(*(partial(q, *chunk) for chunk in chunks), strict=True))


@pytest.mark.parametrize(("heads", "kv_heads"), [((2,), (2,)), ((2, 3), (2, 1))])
@pytest.mark.parametrize("stacked", ["neither", "outs", "both"])
def test_merged_chunks_equal_one_call(heads, kv_heads, stacked):
    q, k, v = tensors(keys=50, heads=heads, kv_heads=kv_heads)
    outs, lses = partials(q, k, v, 3)
    assert outs[0].dtype == lses[0].dtype == torch.float32
    outs = outs if stacked == "neither" else torch.stack(outs)
    out, lse = fmha.merge_attentions(outs, torch.stack(lses) if stacked == "both" else lses)
    grads = torch.randn_like(out), torch.randn_like(lse)
    dq, dk, dv = torch.autograd.grad((out, lse), (q, k, v), grads)
    results = {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}
    oracle.assert_accurate(results, q, k, v, None, *grads)
    assert out.is_contiguous()


def test_gradient_of_the_lse_alone():
    q, k, v = tensors()
    out, lse = partial(q, k, v)
    dq, dk = torch.autograd.grad(lse.square().sum(), (q, k))
    oracle.assert_accurate({"dq": dq, "dk": dk}, q, k, v, None, torch.zeros_like(out), 2 * lse)


def test_empty_chunks_change_nothing():
    q, k, v = tensors()

    def empties():
        return partial(q, k[:, :0], v[:, :0]), partial(q, k, v, q.new_full((1, 1), -torch.inf))

    def merged(q, k, v, _):
        return fmha.merge_attentions(*zip(partial(q, k, v), *empties(), strict=True))[0]

    check(merged, q, k, v)
    out, lse = fmha.merge_attentions(*zip(*empties(), strict=True))
    assert not out.any() and lse.isneginf().all()
    assert not any(x.any() for x in torch.autograd.grad(out.sum() + lse.exp().sum(), (q, k, v)))


def test_error_does_not_grow_with_the_chunks():
    q, k, v = tensors(batch=1, rows=128, keys=4096, dtype=torch.bfloat16, grad=False)
    exact, _ = oracle.attention(q.double(), k.double(), v.double())
    single = (attention(q, k, v) - exact).abs().mean()
    for count in (2, 8, 32):
        out, lse = fmha.merge_attentions(*partials(q, k, v, count), False, torch.bfloat16)
        assert lse is None and out.dtype == torch.bfloat16
        assert (out - exact).abs().mean() < 1.1 * single


def test_gradcheck():
    outs = torch.randn(3, 1, 2, 2, 3, dtype=torch.float64, requires_grad=True)
    lses = (torch.randn(3, 1, 2, 2, dtype=torch.float64) + 1000).requires_grad_()
    assert torch.autograd.gradcheck(fmha.merge_attentions, (outs, lses))


@pytest.mark.parametrize(
    ("outs", "lses", "message"),
    [
        ([], [], "at least one"),
        (Z(2, 1, 5, 2, 8), Z(3, 1, 2, 5), "2 chunks"),
        (Z(2, 1, 5, 8), Z(2, 1, 1, 5), "unsqueeze"),
        (Z(2, 1, 5, 2, 8), Z(2, 1, 2, 6), r"lse_split\[0\] has 6 on axis 2 .*must be \[1, 2, 5\]"),
        (Z(2, 1, 5, 2, 8), [Z(1, 2, 5), Z(1, 3, 5)], r"lse_split\[1\] has 3 on axis 1 \(heads"),
        (Z(2, 1, 5, 2, 8), [Z(1, 2, 5), Z(2, 5)], r"lse_split\[1\] has rank 2"),
        ([Z(1, 5, 2, 8), Z(1, 5, 2, 4)], Z(2, 1, 2, 5), r"attn_split\[1\] has 4 on axis 3"),
        ([Z(1, 5, 2, 8), Z(1, 4, 2, 8)], Z(2, 1, 2, 5), r"attn_split\[1\] has 4 on axis 1"),
        ([Z(1, 5, 2, 8), Z(2, 5, 2, 8)], Z(2, 1, 2, 5), r"attn_split\[1\] has 2 on axis 0"),
        (Z(2, 1, 5, 2, 8), Z(2, 1, 2, 5).long(), "floating point"),
        (Z(2, 1, 5, 2, 8), Z(2, 1, 2, 5, device="meta"), "device"),
        (Z(2, 1, 5, 2, 8, requires_grad=True), Z(2, 1, 2, 5), "write_lse"),
    ],
)
def test_bad_chunks(outs, lses, message):
    with pytest.raises(ValueError, match=message):
        fmha.merge_attentions(outs, lses, write_lse=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layout": "bhsd"}, "layout is 'bhsd'"),
        ({"layout": "sbhd"}, r"lse_split\[0\] has 1 on axis 0 \(batch"),
        ({"rows": [None]}, "each of the 2 chunks"),
        ({"rows": [None, slice(2, None)]}, r"attn_split\[1\] has 5 on axis 1 \(rows"),
        ({"rows": [None, slice(0, 6)]}, r"rows\[1\] is slice\(0, 6, None\).* of 5 rows"),
        ({"rows": [None, slice(0, 5, 2)]}, "with step 1"),
        ({"rows": [None, 3]}, r"rows\[1\] is 3"),
        ({"rows": [slice(0, None)] * 2}, "number of merged rows open"),
        ({"seqlens": [2, 2]}, r"attn_split\[0\] has 5 on axis 1"),
        ({"seqlens": []}, "seqlens has 0 entries"),
        ({"seqlens": torch.tensor([2, 3])}, "tolist"),
        ({"seqlens": [2, 3], "rows": [None, [slice(2)]]}, "each of the 2 sequences"),
        ({"seqlens": [2, 3], "rows": [None, [slice(3)] * 2]}, r"rows\[1\]\[0\] .* of 2 rows"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fmha.merge_attentions(Z(2, 1, 5, 2, 8), Z(2, 1, 2, 5), **options)


def test_too_little_padding():
    with pytest.raises(
        ValueError, match=r"lse_split\[0\] .* 2 sequences first and at least 3 rows"
    ):
        fmha.merge_attentions([Z(5, 2, 8)], [Z(2, 2, 2)], layout="thd", seqlens=[2, 3])


def test_rows_may_be_numpy_integers():
    np = pytest.importorskip("numpy")
    outs, lses = [torch.randn(1, n, 2, 8) for n in (6, 3)], [torch.randn(1, 2, n) for n in (6, 3)]

    def merged(number):
        span = slice(number(3), number(6), number(1))
        by_sequence = [slice(number(1), None), slice(number(-2), None)]
        return [
            fmha.merge_attentions(outs, lses, rows=[slice(number(0), number(6)), span]),
            fmha.merge_attentions(outs, lses, rows=[None, by_sequence], seqlens=[number(2), 4]),
        ]

    for number in np.int64, np.int8:
        torch.testing.assert_close(merged(number), merged(int), rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"rows\[1\] is slice"):
        fmha.merge_attentions(outs, lses, rows=[None, slice(np.float32(3), None)])


@pytest.mark.parametrize("output_dtype", [None, torch.float32])
def test_merge_training_returns_the_dtype_of_one_call(output_dtype):
    def dtype_of(*inputs):
        attend = merge_training.memory_efficient_attention_partial_autograd
        parts = [attend(*inputs, output_dtype=output_dtype) for _ in range(2)]
        return merge_training.merge_attentions_autograd(parts[0].apply(torch.clone), parts[1]).dtype

    inputs = tensors(dtype=torch.float16)
    assert dtype_of(*inputs) == (output_dtype or torch.float16)
    with torch.autocast(inputs[0].device.type, torch.float16):
        assert dtype_of(*(x.float() for x in inputs)) == (output_dtype or torch.float16)


def test_merge_training():
    def merged(q, k, v, _):
        attend = merge_training.memory_efficient_attention_partial_autograd
        flipped = attend(q.flip(1), k[:, :10], v[:, :10]).apply(lambda x: x.flip(1))
        assert flipped.is_bmghk()
        return merge_training.merge_attentions_autograd(flipped, attend(q, k[:, 10:], v[:, 10:]))

    check(merged, *tensors(heads=(2, 3), kv_heads=(2, 1)))
    with pytest.raises(ValueError, match="No partials to merge"):
        merge_training.merge_attentions_autograd()
