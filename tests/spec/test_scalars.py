"""The scale, the cap and the dropout probability: at float32's limits, and as NumPy's numbers."""

import cases
import numpy as np
import oracle
import pytest
import torch
from framework import attention, tensors

import fmha

CAUSAL = fmha.LowerTriangularMask()


@cases.every_op
@pytest.mark.parametrize("scale", [1e-50, -1e-50, 1e-40])
def test_a_scale_too_small_for_float32_is_zero(op, scale):
    q, k, v = cases.qkv(1, 20, 20)
    cases.require(op, q, k, v, CAUSAL, scale=0.0)
    tiny, zero = (cases.run(op, q, k, v, CAUSAL, scale=x) for x in (scale, 0.0))
    torch.testing.assert_close(tiny, zero)
    oracle.assert_accurate({"out": tiny["out"]}, q, k, v, CAUSAL, scale=scale)


@cases.every_op
@pytest.mark.parametrize(
    ("scale", "softcap"),
    [(2e-38, None), (1e-30, 1e20), (0.125, 1e20), (1e15, 1e-20), (-1e35, None), (1e35, None)],
)
def test_extreme_scales_and_caps_that_float32_holds(op, scale, softcap):
    q, k, v = cases.qkv(1, 20, 20)
    cases.require(op[:1], q, k, v, CAUSAL, scale=scale, softcap=softcap)
    out = attention(q, k, v, CAUSAL, scale=scale, softcap=softcap, op=op[0])
    expected, _ = oracle.attention(
        q.double(), k.double(), v.double(), CAUSAL, scale, softcap=softcap
    )
    tolerances = {"atol": op[0].ERROR_ATOL[q.dtype], "rtol": op[0].ERROR_RTOL[q.dtype]}
    torch.testing.assert_close(out.double(), expected, **tolerances)


def test_only_float64_takes_a_scale_that_overflows_float32():
    q, k, v = tensors(grad=False)
    with pytest.raises(ValueError, match=r"scale is -1e\+39, which overflows"):
        attention(q, k, v, scale=-1e39)
    with pytest.raises(ValueError, match=r"scale / softcap is 1e\+40, which overflows"):
        attention(q, k, v, scale=1e20, softcap=1e-20)
    q, k, v = (x.double() for x in (q, k, v))
    for scale in 1e60, 1e-60:
        found = attention(q / scale, k, v, scale=scale, op="portable")
        torch.testing.assert_close(found, attention(q, k, v, scale=1.0, op="portable"))


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("number", [np.float64, np.float32, np.int64])
def test_numpy_numbers(number, fullgraph):
    def block(q, k, v, p, scale, softcap):
        out = attention(q, k, v, p=p, scale=scale, softcap=softcap)
        return out + attention(q, k, v, scale=1 / np.sqrt(q.shape[-1]))

    def results(function, *numbers):
        torch.manual_seed(1)
        out = function(*inputs, *numbers)
        return out, torch.autograd.grad(out.sum(), inputs)

    torch.compiler.reset()
    inputs, compiled = tensors(), torch.compile(block, backend="aot_eager", fullgraph=fullgraph)
    for values in (0.25, 1, 2), (0.5, 2, 3):  # A graph may not keep the first.
        numbers = [number(x) for x in values]
        expected = results(block, *map(float, numbers))
        for function in block, compiled:
            torch.testing.assert_close(results(function, *numbers), expected)


def test_a_program_with_the_earlier_arguments_of_the_operator_trains():
    q, k, v = tensors()
    rest = [], [-1, 0, 0], "", 0.0, None, None, None, False, True, False, "", "", ""
    out, _ = torch.ops.fmha.attention(q, k, v, *[None] * 16, *rest)
    (dq,) = torch.autograd.grad(out, q, out.detach())
    oracle.assert_accurate({"out": out, "dq": dq}, q, k, v, CAUSAL, out.detach())
