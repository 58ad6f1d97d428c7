"""Pins how many of the suite's cases each op claims, on any machine.

The tests of every op skip a case that the op refuses, so a new refusal would shrink them unseen.
"""

import dataclasses
import itertools

import cases
import pytest
import torch

import fmha
from fmha._spec.target import assume_target, parse_target

_OPTIONS = {
    "plain": {},
    "dropout": {"p": 0.25},
    "scale": {"scale": -0.5},
    "softcap": {"softcap": 5.0},
    "partial": {"is_partial": True},
}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_HEAD_SIZES = [(n, n) for n in (1, 8, 20, 40, 72, 128, 160, 256, 320)] + [(192, 128), (64, 24)]
_LENGTHS = [(1, 1), (1, 700), (700, 1), (63, 65), (128, 128), (191, 192)]

# By op, the cases claimed among the masks, the options, the sizes and the lengths below.
CLAIMED = {
    "cutlassF": (25, 29, 81, 12),
    "cutlass_sm80F": (25, 29, 81, 12),
    "cutlass_fp8F": (0, 0, 0, 0),
    "ckF": (16, 15, 48, 12),
    "cudnnF": (2, 3, 36, 7),
    "tritonF": (25, 30, 90, 12),
    "flashF": (14, 12, 36, 12),
    "efficientF": (3, 4, 81, 12),
    "decoderF": (20, 24, 36, 12),
    "triton_splitKF": (22, 24, 66, 12),
    "ck_splitKF": (20, 24, 36, 12),
    "ck_decoderF": (20, 24, 36, 12),
    "portableF": (25, 30, 132, 12),
    "referenceF": (25, 30, 132, 12),
    "cutlassB": (21, 25, 81, 12),
    "cutlass_sm80B": (21, 25, 81, 12),
    "ckB": (14, 12, 48, 12),
    "cudnnB": (2, 3, 36, 5),
    "tritonB": (25, 30, 90, 12),
    "flashB": (8, 6, 36, 12),
    "efficientB": (3, 4, 81, 12),
    "portableB": (25, 30, 132, 12),
    "referenceB": (25, 30, 132, 12),
}


# The same for the ops with FP8 products, which claim none of those: on float8 inputs, and with a
# precision.
CLAIMED_IN_FP8 = {"cutlass_fp8F": ((23, 24, 48, 12), (13, 12, 24, 12))}


def _inputs(queries=128, keys=128, bias=None, dtype=torch.float16, heads=(2,), sizes=(64, 64)):
    return (*cases.qkv(1, queries, keys, heads, *sizes, dtype), bias)


def _catalogue():
    masks = [build().inputs(dtype=torch.float16, head=64) for build in cases.MASKS.values()]
    layouts = [build().inputs(dtype=torch.float16, head=64) for build in cases.LAYOUTS.values()]
    options = itertools.product([_inputs(), *layouts], _OPTIONS.values())
    sizes = itertools.product(_DTYPES, [(), (2,), (2, 3)], _HEAD_SIZES)
    lengths = itertools.product(_LENGTHS, [None, cases.CAUSAL])
    return (
        [fmha.Inputs(*inputs) for inputs in masks],
        [fmha.Inputs(*inputs, **chosen) for inputs, chosen in options],
        [fmha.Inputs(*_inputs(dtype=d, heads=h, sizes=s)) for d, h, s in sizes],
        [fmha.Inputs(*_inputs(*pair, bias)) for pair, bias in lengths],
    )


@pytest.mark.skipif(cases.ON_GPU, reason="the counts are for the sizes that a CPU runs")
def test_each_op_claims_as_many_cases_as_ever():
    catalogue, found = _catalogue(), {}
    for op in (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS):
        with assume_target(parse_target("gfx942" if op.NAME.startswith("ck") else "sm90")):
            found[op.NAME] = tuple(sum(map(op.supports, group)) for group in catalogue)
    assert found == CLAIMED


def _in_float8(inputs):
    names = "query", "key", "value"
    return dataclasses.replace(
        inputs, **{x: getattr(inputs, x).to(torch.float8_e4m3fn) for x in names}
    )


@pytest.mark.skipif(cases.ON_GPU, reason="the counts are for the sizes that a CPU runs")
def test_each_fp8_op_claims_as_many_cases_as_ever():
    catalogue, found = _catalogue(), {}
    ways = _in_float8, lambda inputs: dataclasses.replace(inputs, precision="fp8")
    for op in (op for op in fmha.ALL_FW_OPS if op.SUPPORTS_FLOAT8_QUERY):
        with assume_target(parse_target("sm90")):
            counts = (
                (sum(op.supports(way(x)) for x in group) for group in catalogue) for way in ways
            )
            found[op.NAME] = tuple(map(tuple, counts))
    assert found == CLAIMED_IN_FP8
