"""The helpers for quantized caches, their bits, and calls that use them on any device."""

import struct

import oracle
import pytest
import torch
from cases import DEVICE, qkv, randn

import fmha

GROUPS = [1, 2, 4, 8]


def word(scale, shift):
    return struct.unpack("<i", struct.pack("<ee", scale, shift))[0]


def test_int4_bits():
    rows = torch.tensor([word(0.5, -1), word(2, 3), 0x76543210, 0xFEDCBA98 - 2**32]).int()
    expected = [*(code * 0.5 - 1 for code in range(8)), *(code * 2 + 3 for code in range(8, 16))]
    assert fmha.dequantize_int4(rows, groups=2).tolist() == expected


@pytest.mark.skipif(torch.version.hip is not None, reason="AMD's FP8 has another exponent bias")
def test_fp8_bits():
    codes, coefficients = torch.tensor([0x01_7E_B8_40]).int(), torch.tensor(word(0.5, 1)).int()
    expected = [value * 0.5 + 1 for value in (2, -1, 448, 2**-9)]
    assert fmha.dequantize_fp8(codes, coefficients).tolist() == expected


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize("size", [1e-2, 1, 1e3])
def test_int4_errs_by_half_a_step(groups, size):
    x = (randn(3, 50, 128, dtype=torch.float32) + 1) * size
    rows = fmha.quantize_int4(x, groups)
    assert rows.dtype == torch.int32 and rows.shape == (3, 50, 16 + groups)
    error = (fmha.dequantize_int4(rows, groups=groups) - x).abs().unflatten(-1, (groups, -1))
    lowest, highest = x.unflatten(-1, (groups, -1)).aminmax(dim=-1)
    assert (error.amax(-1) <= 0.51 * (highest - lowest) / 15).all()


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_fp8_keeps_four_bits(size):
    x = randn(3, 50, 128, dtype=torch.float32) * size
    codes, scale_shift = fmha.quantize_fp8(x)
    assert codes.shape == (3, 50, 32) and scale_shift.shape == (3, 50)
    error = (fmha.dequantize_fp8(codes, scale_shift) - x).abs()
    assert (error <= x.abs() / 16 + size * 1e-4).all()


@pytest.mark.parametrize(
    "round_trip",
    [
        lambda x: fmha.dequantize_int4(fmha.quantize_int4(x)),
        lambda x: fmha.dequantize_fp8(*fmha.quantize_fp8(x)),
    ],
    ids=["int4", "fp8"],
)
def test_special_rows(round_trip):
    x = torch.tensor([0, 3, torch.nan, 1e9], device=DEVICE).repeat(16, 1).T
    result = round_trip(x)
    assert not result[0].any()
    torch.testing.assert_close(result[1], x[1], rtol=2e-3, atol=0)
    assert not result[2:].isfinite().any()  # What float16 cannot scale is not quietly clipped.
    assert round_trip(x[:0]).shape == (0, 16)


WORDS = torch.zeros(2, 9, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fmha.quantize_int4(torch.zeros(2, 40), 2), r"\[2, 40\].* multiple of 16"),
        (lambda: fmha.quantize_int4(torch.zeros(2, 96), 3), "groups is 3"),
        (lambda: fmha.quantize_fp8(WORDS[:, :8]), "must be floating point"),
        (lambda: fmha.dequantize_int4(WORDS, groups=2), "cannot be groups=2"),
        (lambda: fmha.dequantize_int4(WORDS, 2), "dtype must be a floating-point dtype, not 2"),
        (lambda: fmha.dequantize_int4(WORDS.float()), "int32 result of quantize_int4"),
        (lambda: fmha.dequantize_fp8(WORDS, WORDS), r"scale_shift is \[2, 9\].* must be \[2\]"),
    ],
)
def test_helpers_refuse_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def fp8_call(heads=(2, 2)):
    q, k, v = qkv(2, 2, 30, heads, head=64)
    (k, k_words), (v, v_words) = fmha.quantize_fp8(k), fmha.quantize_fp8(v)
    exact = fmha.dequantize_fp8(k, k_words), fmha.dequantize_fp8(v, v_words)
    return (q, k, v), (k_words, v_words), exact


@pytest.mark.parametrize("op", [None, "portable", "reference"])
@pytest.mark.parametrize("heads", [(), (2,), (2, 2)], ids=str)
def test_quantized_calls_run_anywhere(op, heads):
    (q, k, v), words, exact = fp8_call(heads)
    out = fmha.memory_efficient_attention(q, k, v, fp8_scale_shift=words, op=op)
    oracle.assert_accurate({"out": out}, q, *exact)
    inputs = fmha.triton_splitk.InputsFp8(
        q, k, v, k_fp8_scale_shift=words[0], v_fp8_scale_shift=words[1]
    )
    assert torch.equal(fmha._memory_efficient_attention_forward(inputs, op), out)
    assert inputs.nbytes == fmha.Inputs(q, k, v).nbytes + 2 * words[0].nbytes

    k, v = map(fmha.quantize_int4, exact)
    out = fmha.memory_efficient_attention(q, k, v, op=op)
    oracle.assert_accurate({"out": out}, q, fmha.dequantize_int4(k), fmha.dequantize_int4(v))


def test_negated_views_dequantize_as_their_values():
    x = randn(3, 32)
    for stored, read in (
        (fmha.quantize_fp8(x), fmha.dequantize_fp8),
        ([fmha.quantize_int4(x)], fmha.dequantize_int4),
    ):
        assert torch.equal(read(*(torch._neg_view(-words) for words in stored)), read(*stored))


def test_fp8_under_compile():
    (q, k, v), words, exact = fp8_call()
    attend = torch.compile(fmha.memory_efficient_attention, fullgraph=True, backend="aot_eager")
    oracle.assert_accurate({"out": attend(q, k, v, fp8_scale_shift=words)}, q, *exact)


def test_fp8_without_coefficients_is_not_taken_for_int4():
    with pytest.raises(NotImplementedError, match="if they are FP8, their coefficients"):
        fmha.memory_efficient_attention(*fp8_call()[0])


def test_a_quantized_cache_has_no_backward():
    (q, k, v), words, _ = fp8_call()
    with pytest.raises(NotImplementedError, match="key and value are quantized"):
        fmha.memory_efficient_attention(q.requires_grad_(), k, v, fp8_scale_shift=words)


def test_bad_coefficients():
    (q, k, v), (words, _), (plain, _) = fp8_call()
    for tensors, given, message in [
        ((q, k, v), (words, None), "value's fp8_scale_shift is None"),
        ((q, k, v), (words[:, 1:], words), r"key's fp8_scale_shift is torch.int32 \[2, 29, 2, 1\]"),
        ((q, k, v), (words, words.float()), "must be torch.int32"),
        ((q, plain.to(q), plain.to(q)), (words, words), "Use quantize_fp8"),
    ]:
        with pytest.raises(ValueError, match=message):
            fmha.memory_efficient_attention(*tensors, fp8_scale_shift=given)
    with pytest.raises(TypeError, match="must be a pair"):
        fmha.memory_efficient_attention(q, k, v, fp8_scale_shift=words)
