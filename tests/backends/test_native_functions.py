"""Score functions in each family of native kernels: on this GPU, or without one on simulated ones.

Each distinct function is a compile, so most tests share one that has a part of every kind.
"""

import json
import re

import cases
import functions
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, check, qkv, randn
from families import held_to
from functions import Function
from gpu_on_cpu import Wave64

import fmha
from fmha import attn_bias as ab
from fmha._cli import main
from fmha._spec.cost import Card
from fmha._spec.target import parse_target
from fmha.backends import _native_functions
from fmha.native import _cache
from fmha.native._toolchain import find_toolchain

HEADS, LONGEST = (1, 2), 700
BF16, F32 = torch.bfloat16, torch.float32
# A family, a head size and a dtype for each main loop, and lengths that cross its tiles.
LOOPS = {
    "hopper": ("hopper", 64, BF16, 210, 300),
    "hopper-192": ("hopper", 192, torch.float16, 70, 130),
    "mma-sync": ("mma-sync", 32, F32, 140, 100),
    "mma-sync-sliced": ("mma-sync", 520, BF16, 40, 70),
    "short-keys": ("short-keys", 32, BF16, 37, 49),
}


def every_part():
    """Its tensors are read and trained by head, query, key, diagonal, bucket and pair."""

    def formula(s, b, h, i, j, gain, gate, term, table, buckets, pairs):
        added = term[j] + table[h, j - i + LONGEST] + buckets[((i - j).abs() // 8).clamp(max=5)]
        return (s * gain[b, h]).tanh() * gate[i] + added + pairs[i % 3, j % 5]

    shapes = (4, 2), (LONGEST,), (LONGEST,), (2, 2 * LONGEST), (6,), (3, 5)
    return Function(formula, tuple(randn(*x, dtype=F32).requires_grad_() for x in shapes))


def relative(dtype=F32):
    table = randn(2, 2 * LONGEST, dtype=dtype).requires_grad_()
    return Function(lambda s, b, h, i, j, table: s + table[h, j - i + LONGEST], (table,))


def decoder():
    op = fmha.decoder.FwOp if cases.ON_GPU else Wave64
    if cases.ON_GPU and op not in cases.FORWARD_OPS:
        pytest.skip("needs an NVIDIA GPU and nvcc")
    return op


def check_largest_scores(op, q, k, v, bias, **options):
    with torch.no_grad():
        out, found = fmha.attention_with_max_scores(q, k, v, bias, op=op, by_query=True, **options)
        q64, k64 = (x.double().nan_to_num(0.0) for x in (q, k))
        scores, added = oracle.scores_and_terms(q64, k64, bias, **options)
    oracle.assert_accurate({"out": out}, q, k, v, bias, **options)
    # A 16-bit call takes the hardware's tanh.
    torch.testing.assert_close(found.double(), (scores + added).amax(-1), atol=4e-3, rtol=1e-5)


@pytest.mark.parametrize("loop", LOOPS)
def test_every_part_in_every_loop(loop):
    family, head, dtype, *lengths = LOOPS[loop]
    inputs = qkv(2, *lengths, HEADS, head, dtype=dtype)
    check(held_to(family), *inputs, CAUSAL, score_mod=every_part(), scale=-(head**-0.5))


@pytest.mark.parametrize("layout", ["batched", "packed", "window"])
def test_a_table_that_is_read_under_the_product(layout):
    """The lanes share its diagonals. Under the window, Hopper drops each sequence's first keys."""
    lengths = [200, 3, 70], [330, 150, 70]
    masked = {
        "batched": lambda: cases.Masked(None, 1, 300, 400),
        "packed": lambda: cases.packed(ab.BlockDiagonalMask, *lengths),
        "window": lambda: cases.padded(
            ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask, [200, 3], [220, 150], 9
        ),
    }[layout]()
    function = relative(BF16 if layout == "packed" else F32)
    check(held_to("hopper"), *masked.inputs(heads=HEADS, head=64, dtype=BF16), score_mod=function)


@pytest.mark.parametrize("head", [64, 256])
def test_a_long_function_runs_in_a_loop(head):
    def formula(s, b, h, i, j, table, term):
        return (s + table[h, j - i + LONGEST]).sin() + term[j]

    tensors = *relative().tensors, randn(LONGEST, dtype=F32).requires_grad_()
    inputs = qkv(1, 100, 150, HEADS, head, dtype=BF16)
    check(held_to("hopper"), *inputs, CAUSAL, score_mod=Function(formula, tensors))


def test_gradients_are_spread_over_copies(monkeypatch):
    monkeypatch.setattr(_native_functions, "_CONTENDED_SCORES", 0)
    check(held_to("hopper"), *qkv(1, 130, 270, HEADS, 64, dtype=BF16), score_mod=relative())


@pytest.mark.parametrize("family", ["hopper", "short-keys"])
def test_with_other_terms_and_a_recount(family):
    """The bias is so large that the backward must find the forward's scores bit for bit."""
    bias = randn(70, 90, dtype=F32) + 1e5 * (torch.arange(70, device=DEVICE) % 2)[:, None]
    options = {"alibi_slopes": torch.rand(2, device=DEVICE) / 20, "softcap": 3.0}
    inputs = qkv(1, 70, 90, HEADS, 64, dtype=BF16)
    check(held_to(family), *inputs, bias.requires_grad_(), score_mod=relative(), **options)


@pytest.mark.parametrize("family", ["hopper", "mma-sync", "hopper-wide", "decoder"])
@pytest.mark.parametrize("layout", ["window", "paged"])
def test_positions_and_largest_scores_over_a_cache(family, layout):
    lengths = [1, 3, 0, 2], [150, 33, 5, 140]
    masked = (
        cases.padded(ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask, *lengths, 21)
        if layout == "window"
        else cases.paged(ab.PagedBlockDiagonalGappyKeysMask, *lengths)
    )
    op = decoder() if family == "decoder" else held_to(family)[0]
    inputs = masked.inputs(heads=HEADS, head=512 if family == "hopper-wide" else 64, dtype=BF16)
    check_largest_scores(op, *inputs, score_mod=every_part())


@pytest.mark.parametrize("family", ["hopper", "mma-sync", "short-keys", "decoder"])
def test_the_largest_score_is_found_where_a_kernel_would_coast(family):
    op = decoder() if family == "decoder" else held_to(family)[0]
    q, k, v = qkv(1, 16, 100 if family == "short-keys" else 3000, HEADS, 64, dtype=BF16)
    check_largest_scores(op, q / 2, k, v, None)


def test_the_decoder_takes_the_lowest_float_as_a_score():
    q, k, v = qkv(1, 2, 300, HEADS, 64, dtype=BF16)
    lowest = torch.finfo(F32).min
    out = fmha.memory_efficient_attention(
        q, k, v, score_mod=lambda s, b, h, i, j: torch.where(i == 0, lowest, s), op=decoder()
    )
    q[:, 0] = 0
    oracle.assert_accurate({"out": out}, q, k, v)


def test_too_many_numbers_are_a_reason():
    def score_mod(score, *indices):
        for term in range(1, 200):
            score = score + term / 7
        return score

    inputs = fmha.Inputs(*qkv(1, 8, 8), score_mod=score_mod)
    reasons = fmha.cutlass.FwOp.not_supported_reasons(inputs)
    assert any("numbers and tensors take" in reason for reason in reasons)


def units_of(score_mod, length=LONGEST, head=64):
    """Those that a training step needs on an H100."""
    q = torch.empty(4, length, 2, head, dtype=BF16)
    problem = fmha.Inputs(q, q, q, score_mod=score_mod).to_problem()
    ops, target = (fmha.cutlass.FwOp, fmha.cutlass.BwOp), parse_target("sm90")
    return [unit for op in ops for unit in op._units_for(problem, target) if "sm90" in unit.name]


def test_a_function_is_estimated_by_how_often_its_parts_vary():
    def microseconds(score_mod):
        q = torch.empty(1, 4096, 8, 64, dtype=BF16)
        problem = fmha.Inputs(q, q, q, score_mod=score_mod).to_problem()
        card = Card.of(parse_target("sm90"))
        return _native_functions.function_estimate(problem, "forward", card).microseconds

    by_query = microseconds(lambda s, b, h, i, j: s + i.sin())
    by_diagonal = microseconds(lambda s, b, h, i, j: s + (i - j).sin())
    assert by_query < by_diagonal < microseconds(lambda s, b, h, i, j: s + (i + j).sin())


def test_new_numbers_and_lengths_need_no_new_kernel():
    def slanted(slope):
        return lambda s, b, h, i, j: s + slope * (j - i)

    assert units_of(slanted(0.5), 300) == units_of(slanted(0.3), 5000)
    assert units_of(slanted(0.5)) != units_of(lambda s, b, h, i, j: s + 0.5 * j)


@pytest.mark.parametrize("name", ["softcap", "relative"])
def test_known_functions_compile_without_spills(name):
    if find_toolchain().reasons:
        pytest.skip("needs nvcc")
    for unit in units_of(functions.known(4, 2, LONGEST, LONGEST, "cpu")[name]()):
        log = _cache.log_of(_cache.build(unit, announce=False)).read_text()
        main_kernel = re.search(r"properties for \w*attention_(for|back)ward.*\n(.*)", log)
        assert " 0 bytes spill stores" in main_kernel[2]
        assert "Potential Performance Loss" not in log


def test_a_record_says_what_cannot_be_built(tmp_path, capsys):
    q = torch.zeros(1, 300, 2, 64, dtype=BF16)
    with fmha.record(target="h100") as record:
        fmha.memory_efficient_attention(q, q, q)
        fmha.memory_efficient_attention(q, q, q, score_mod=lambda s, b, h, i, j: s * s)
    (path := tmp_path / "record.json").write_text(json.dumps(record.to_dict()))
    assert main(["build", "--list", "--from-record", str(path)]) == 0
    listed, said = capsys.readouterr()
    assert "cutlass-sm90-forward" in listed
    assert "function" not in listed
    assert "cannot build cutlass-sm90-forward-bfloat16-k64-v64-function" in said
