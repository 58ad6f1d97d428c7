"""Which op takes a call that asks for FP8, on any target, and what reports say of it."""

import json

import pytest
import torch

import fmha
from fmha import attn_bias as ab

CODES, FP8 = torch.float8_e4m3fn, fmha.cutlass_fp8.FwOp


def meta(queries=4096, keys=4096, size=128, dtype=CODES, grad=False):
    shapes = (1, queries, 2, 4, size), (1, keys, 2, 1, size), (1, keys, 2, 1, size)
    return [torch.empty(x, dtype=dtype, device="meta", requires_grad=grad) for x in shapes]


def pages(queries):
    table = torch.arange(256, dtype=torch.int32).view(1, 256)
    paged = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    return paged.from_seqlens([queries], [4000], table, 16, device="cpu")


@pytest.mark.parametrize("bias", [None, fmha.LowerTriangularMask(), pages(4096)])
def test_hopper_takes_float8_as_it_is(bias):
    decision = fmha.explain(*meta(), bias, target="sm90")
    assert decision.forward is FP8 and not decision.passed_over
    assert decision.without_fp8 is None and "widened" not in str(decision)


@pytest.mark.parametrize(
    ("inputs", "options", "why"),
    [
        ({}, {"target": "sm80"}, "needs sm90"),
        ({}, {"target": "gfx942"}, "Hopper"),
        ({}, {"target": "cpu"}, "Hopper"),
        ({}, {"p": 0.1}, "dropout"),
        ({}, {"alibi_slopes": torch.empty(8, device="meta")}, "alibi_slopes"),
        ({}, {"attn_bias": torch.empty(4096, 4096, device="meta")}, "bias"),
        ({}, {"op": "triton"}, "tritonF is forced"),
        ({"dtype": torch.float8_e5m2}, {}, "float8_e5m2"),
        ({"size": 512}, {}, "head size is 512"),
    ],
)
def test_otherwise_they_are_widened_for_the_usual_op(inputs, options, why):
    options = {"target": "sm90"} | options
    decision = fmha.explain(*meta(**inputs), **options)
    usual = fmha.explain(*meta(**inputs | {"dtype": torch.bfloat16}), **options)
    assert decision.forward is usual.forward and decision._kernels == usual._kernels
    assert decision.without_fp8.startswith("query, key and value are widened to bfloat16, since")
    assert why in decision.without_fp8 and decision.without_fp8[1:] in str(decision)
    assert "key: it is widened to bfloat16" in decision.copies
    assert json.loads(json.dumps(decision.to_dict()))["without_fp8"] == decision.without_fp8


@pytest.mark.parametrize("bias", [None, pages(1)])
def test_a_decoder_reads_the_keys_in_place(bias):
    decision = fmha.explain(*meta(queries=1), bias, target="sm90")
    assert decision.forward is fmha.decoder.FwOp and not decision.passed_over
    assert decision.without_fp8.startswith("the query is widened to bfloat16, since decoderF")
    assert decision.copies == ["query: it is widened to bfloat16"]


def test_a_step_that_no_decoder_takes_does_not_fall_back():
    with fmha.disable("decoder", "triton_splitk"):
        assert fmha.explain(*meta(queries=1), target="sm90").forward is FP8


@pytest.mark.parametrize("block", [1, 64, 128])
def test_it_takes_blocks_of_any_size(block):
    scales = {"k_scale": torch.empty(1, 4096 // block, 2, 1, device="meta"), "scale_block": block}
    assert fmha.explain(*meta(), **scales, target="sm90").forward is FP8


def test_a_cache_with_a_scale_for_each_token_is_read_in_place():
    scale = torch.empty(1, 4096, 2, 1, device="meta")
    assert fmha.explain(*meta(), pages(4096), k_scale=scale, target="sm90").forward is FP8


def test_disabling_it_widens():
    with fmha.disable("cutlass_fp8"):
        assert "disabled by fmha.disable" in fmha.explain(*meta(), target="sm90").without_fp8


def test_precision_permits_it_with_an_ordinary_backward():
    inputs = meta(dtype=torch.bfloat16, grad=True)
    decision = fmha.explain(*inputs, precision="fp8", target="sm90")
    assert (decision.forward, decision.backward) == (FP8, fmha.cutlass.BwOp)
    assert "output: the backward computes it again in bfloat16" in decision.copies


@pytest.mark.parametrize(
    ("queries", "options"),
    [(4096, {"target": "sm80"}), (4096, {"p": 0.1}), (4096, {"attn_bias": pages(4096)}), (1, {})],
)
def test_where_precision_changes_nothing_the_report_says_so(queries, options):
    inputs, options = meta(queries, dtype=torch.bfloat16), {"target": "sm90"} | options
    decision = fmha.explain(*inputs, precision="fp8", **options)
    assert decision.forward is fmha.explain(*inputs, **options).forward
    assert decision.without_fp8.startswith("the products are in bfloat16 and not in FP8, since")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_an_ordinary_call_gives_it_one_line(dtype):
    decision = fmha.explain(*meta(dtype=dtype), p=0.1, target="sm90")
    assert FP8 not in dict(decision.passed_over) and decision.without_fp8 is None
    lines = str(decision).splitlines()
    (place,) = (i for i, line in enumerate(lines) if FP8.NAME in line)
    assert "precision" in lines[place] and lines[place + 1].split()[0].endswith("F")


def test_flash3_has_fp8_products_where_they_can_run():
    op = fmha.flash3.FwOp
    assert fmha.explain(*meta(), op=op, target="sm90").forward is FP8
    assert fmha.explain(*meta(), op=op, target="sm80").forward is op
    assert fmha.explain(*meta(queries=1), op=op, target="sm80").forward is op
    assert fmha.explain(*meta(dtype=torch.bfloat16), op=op, target="sm90").forward is op


def test_a_record_for_another_target():
    q = torch.randn(1, 40, 2, 64).to(CODES)
    with fmha.record() as here, fmha.record(target="sm90") as there:
        fmha.memory_efficient_attention(q, q, q, q_scale=torch.ones(1, 3, 2), scale_block=16)
    assert "scaled by block of 16" in str(here) and "are widened to bfloat16" in str(here)
    assert there.entries[0].decision.forward is FP8 and there.to_dict()["kernels"]["sm90"]
