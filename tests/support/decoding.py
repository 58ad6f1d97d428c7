"""The split-K ops, and `check`, which judges one's output and LSE against float64."""

import cases
import oracle
import pytest
import torch
from cases import ON_GPU, sized
from gpu_on_cpu import SIMULATED_OPS

import fmha
from fmha import attn_bias as ab
from fmha.backends._split_k import SplitKOp

SPLIT_K_OPS = [op for op in cases.FORWARD_OPS if issubclass(op, SplitKOp)]
SPLIT_K_OPS += [] if ON_GPU else SIMULATED_OPS
every_split_k_op = pytest.mark.parametrize("op", SPLIT_K_OPS, ids=lambda op: op.NAME)

PADDED = ab.BlockDiagonalCausalWithOffsetPaddedKeysMask
PAGED = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
HEADS = sized((2, 3), (2, 2))
# One long sequence among short ones; some lack keys or queries, or have more queries than keys.
Q_LENGTHS = sized([1, 3, 1, 0, 16, 2, 1], [1, 1, 0, 2, 2])
K_LENGTHS = sized([300, 65, 0, 40, 9, 9000, 64], [65, 0, 40, 400, 1])
LONG = sized(5001, 270)


def inputs(masked, heads=HEADS, dtype=torch.float16, **options):
    return masked.inputs(heads=heads, dtype=dtype, **options)


def batched(bias=None, batch=2, queries=1, keys=LONG):
    return cases.Masked(bias, batch, queries, keys)


def use_fp8_of_amd(monkeypatch):
    for module in fmha._append.quantize, fmha._spec.formats:
        monkeypatch.setattr(module, "fp8_dtype", lambda: torch.float8_e4m3fnuz)


def quantized(x, format, groups=1):
    """The tensor to pass, its coefficient words or None, and the numbers that they stand for."""
    if format == "int4":
        rows = fmha.quantize_int4(x, groups)
        return rows, None, fmha.dequantize_int4(rows, torch.float64, groups)
    codes, words = fmha.quantize_fp8(x)
    return codes, words, fmha.dequantize_fp8(codes, words, torch.float64)


def attend(op, q, k, v, bias=None, *, partial=False, **options):
    """The output and LSE. Skips the test if `op` is passed over for the dtype or the mask."""
    decision = fmha.explain(q, k, v, bias, op=op, **options)
    for reason in decision.candidates[0].reasons:
        if "interpreter" in reason or reason.startswith("does not support a"):
            pytest.skip(f"{op.NAME}: {reason}")
    function = fmha.memory_efficient_attention_forward_requires_grad
    if partial:
        function = fmha.memory_efficient_attention_partial
    return function(q, k, v, bias, op=op, **options)


def check(op, q, k, v, bias=None, *, format=None, partial=False, **options):
    given, words = (k, v), None
    if format is not None:
        groups = getattr(op, "NUM_GROUPS", 1)
        given, words, (k, v) = zip(*(quantized(x, format, groups) for x in (k, v)), strict=True)
        words = words if format == "fp8" else None
    out, lse = attend(op, q, *given, bias, partial=partial, fp8_scale_shift=words, **options)
    assert out.dtype == (torch.float32 if partial else q.dtype) and out.is_contiguous()
    assert lse.dtype == torch.float32
    oracle.assert_accurate({"out": out, "lse": lse}, q, k, v, bias, **options)
    return out, lse
