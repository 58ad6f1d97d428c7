"""Bad arguments get a clear error, and `Inputs` and `Context` behave as in xFormers."""

import pytest
import torch
from framework import attention, tensors

import fmha

Z = torch.zeros
GOOD = (2, 5, 4, 8)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(5, 8)] * 3, r"must all be \[B, M, K\]"),
        ([(1, 1, 1, 1, 1, 8)] * 3, "must all be"),
        ([GOOD, (2, 5, 8), GOOD], "must all be"),
        ([GOOD, (1, 5, 4, 8), (1, 5, 4, 8)], "batch sizes"),
        ([GOOD, GOOD, (2, 6, 4, 8)], "same length"),
        ([GOOD, (2, 5, 4, 16), GOOD], "same head size"),
        ([(2, 5, 4, 0)] * 3, "at least 1"),
        ([GOOD, GOOD, (2, 5, 2, 8)], "same number of heads"),
        ([GOOD, (2, 5, 3, 8), (2, 5, 3, 8)], "multiple"),
        ([GOOD, (2, 5, 1, 8), (2, 5, 1, 8)], r"unflatten\(2, \(1, 4\)\)"),
        ([GOOD, (2, 5, 9, 8), (2, 5, 9, 8)], r"transpose\(1, 2\)"),
        ([(2, 5, 2, 4, 8), (2, 5, 1, 4, 8), (2, 5, 1, 4, 8)], "head groups"),
        ([(2, 5, 2, 4, 8), (2, 5, 2, 2, 8), (2, 5, 2, 2, 8)], "1 head in a group"),
    ],
)
@pytest.mark.parametrize("bias", [None, Z(1, 1)], ids=["plain", "bias"])
def test_bad_shapes(shapes, message, bias):
    q, k, v = map(Z, shapes)
    for call in (attention, fmha.explain, lambda *x: fmha.Inputs(*x).validate_inputs()):
        with pytest.raises(ValueError, match=message) as error:
            call(q, k, v, bias)
        assert str(list(k.shape)) in str(error.value)


def test_the_printed_reshape_for_grouped_heads_works():
    names = {"query": torch.randn(2, 5, 6, 8), "key": torch.randn(2, 7, 2, 8)}
    q, k, v = *names.values(), torch.randn(2, 7, 2, 8)
    with pytest.raises(ValueError, match="rank 5") as error:
        attention(q, k, v)
    code = [line.strip() for line in str(error.value).splitlines() if line.startswith("    ")]
    names |= {"value": v, "memory_efficient_attention": attention}
    exec("\n".join(code).replace(", ...", ""), names)
    expected = attention(q, k.repeat_interleave(3, 2), v.repeat_interleave(3, 2))
    torch.testing.assert_close(names["out"], expected)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"key": Z(GOOD).half()}, ValueError, "one dtype.*autocast"),
        ({"key": Z(GOOD, device="meta")}, ValueError, "one device"),
        (dict.fromkeys(["query", "key", "value"], Z(GOOD).long()), ValueError, "floating-point"),
        ({"value": None}, TypeError, "value must be a torch.Tensor"),
        ({"query": Z(GOOD).to_sparse()}, ValueError, "sparse"),
        ({"key": torch.nested.as_nested_tensor(Z(GOOD))}, ValueError, "nested"),
        ({"attn_bias": Z(5, 5).to_sparse()}, ValueError, "attn_bias is a nested or sparse"),
        ({"p": -0.1}, ValueError, "from 0 to 1"),
        ({"p": 1.5}, ValueError, "from 0 to 1"),
        ({"p": float("nan")}, ValueError, "from 0 to 1"),
        ({"p": None}, TypeError, "must be a float"),
        ({"p": [0.1]}, TypeError, "must be a float"),
        ({"scale": float("inf")}, ValueError, "finite"),
        ({"scale": torch.tensor(0.5)}, TypeError, "learned scale"),
        ({"output_dtype": torch.int32}, ValueError, "output_dtype"),
        ({"op": 3}, TypeError, "op class"),
        ({"op": (fmha.portable.BwOp, fmha.portable.FwOp)}, TypeError, "forward, backward"),
        ({"op": "tritan"}, ValueError, "Did you mean 'triton'"),
        ({"attn_bias": fmha.BlockDiagonalMask.from_seqlens([5])}, ValueError, "batch of 1"),
    ],
)
def test_bad_arguments_fail_even_after_a_good_call(changes, kind, message):
    arguments = dict.fromkeys(["query", "key", "value"], Z(GOOD))
    attention(**arguments)
    with pytest.raises(kind, match=message):
        attention(**arguments | changes)


def test_nested_tensors_are_refused():
    nested = torch.nested.nested_tensor([Z(3, 2, 8), Z(5, 2, 8)], layout=torch.jagged)
    with pytest.raises(ValueError, match="from_tensor_list"):
        attention(nested, nested, nested)


def test_functions_that_take_no_dropout():
    q = Z(GOOD)
    for function in (
        fmha.memory_efficient_attention_partial,
        fmha.memory_efficient_attention_forward_requires_grad,
        lambda *x, p: fmha.memory_efficient_attention_backward(q, q, Z(2, 4, 5), *x, p=p),
    ):
        with pytest.raises(NotImplementedError, match="dropout"):
            function(q, q, q, p=0.1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grad": Z(2, 5, 8)}, "grad has shape"),
        ({"output": Z(2, 6, 4, 8)}, "output has shape"),
        ({"lse": Z(2, 4, 4)}, "lse has shape"),
        ({"lse": Z(2, 3, 5)}, "lse has shape"),
        ({"lse": Z(1, 4, 5)}, "lse has shape"),
        ({"op": fmha.portable.FwOp}, "give a backward op"),
    ],
)
def test_bad_arguments_of_the_backward(changes, message):
    arguments = dict.fromkeys(["grad", "output", "query", "key", "value"], Z(GOOD))
    with pytest.raises(ValueError, match=message):
        fmha.memory_efficient_attention_backward(**arguments | {"lse": Z(2, 4, 5)} | changes)


@pytest.mark.parametrize("heads", [(), (2,), (2, 3), (0,), (2, 0)])
@pytest.mark.parametrize(("batch", "rows", "keys"), [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_problems_give_zeros(batch, rows, keys, heads):
    q, k, v = tensors(batch=batch, rows=rows, keys=keys, heads=heads)
    bias = q.new_zeros(rows, keys, requires_grad=True)
    out, lse = fmha.memory_efficient_attention_partial(q, k, v, bias)
    assert out.shape == q.shape and not out.any()
    assert lse.shape == (batch, *(heads or (1,)), rows) and lse.isneginf().all()
    leaves = q, k, v, bias
    for grad, leaf in zip(torch.autograd.grad(out.sum(), leaves), leaves, strict=True):
        assert grad.shape == leaf.shape and not grad.any()


def test_inputs():
    q, v = Z(2, 5, 16), Z(2, 5, 4)
    inputs = fmha.Inputs(q, q, v, Z(2, 5, 5))
    assert (inputs.scale_float, inputs.nbytes) == (0.25, 4 * (160 + 160 + 40))
    assert inputs.get_qkv_in_bmghk()[2].shape == (2, 5, 1, 1, 4)
    assert inputs.normalize_bmhk() == (2, 5, 4)
    assert (inputs.query.shape, inputs.attn_bias.shape) == ((2, 5, 1, 16), (2, 1, 5, 5))
    assert fmha.Inputs(q, q, q, scale=0.0).scale_float == 0
    assert fmha.Inputs(q.half(), q, q, is_partial=True).get_output_dtype() == torch.float32
    assert fmha.Inputs(q.double(), q, q, is_partial=True).get_output_dtype() == torch.float64


def test_padded_lse():
    context = fmha.Context(Z(1, 2, 6), Z(1, 5, 2, 8))
    assert context.get_padded_lse(3) is context.lse
    assert context.get_padded_lse(4)[0, 0].tolist() == [0] * 6 + [torch.inf] * 2
    assert context.get_padded_lse(4, force_pad_inf=True)[0, 0].tolist() == [0] * 5 + [torch.inf] * 3
