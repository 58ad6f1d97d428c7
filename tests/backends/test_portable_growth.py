"""On a CPU, the work of `portable` follows the keys that are seen, and few calls do it."""

import random

import oracle
import pytest
import torch
from cases import check, check_with_dropout
from work import work_of

import fmha
from fmha import attn_bias as ab
from fmha._spec import dropout
from fmha._spec.problem import BackwardInputs
from fmha.backends.portable import _layout

PORTABLE = (fmha.portable.FwOp, fmha.portable.BwOp)
CPU = torch.device("cpu")


def qkv(queries, keys, dtype=torch.float32):
    return [torch.randn(1, rows, 2, 16, dtype=dtype) for rows in (queries, keys, keys)]


def cost(*inputs, backward=True, words=None, **options):
    problem = fmha.Inputs(*inputs, **options).to_problem()._replace(seed=dropout.draw_seed(CPU))
    problem = problem._replace(k_scale_shift=words, v_scale_shift=words)

    def step():
        out, lse = fmha.portable.FwOp.run(problem, backward)
        if backward:
            fmha.portable.BwOp.run(problem, BackwardInputs(out, lse, out, None, False))

    return work_of(step)


def first_and_last_keys(queries, keys, device=CPU):
    end = torch.arange(keys - queries, keys) + 1
    starts, ends = (0 * end, (end - 32).clamp(min=0)), (end.clamp(max=4), end)
    return ab.KeyRangeMask(torch.stack(starts, -1), torch.stack(ends, -1), device=device)


def random_keys(rows):
    start = torch.randint(rows - 2, (rows, 1))
    return ab.KeyRangeMask(start, start + 2, device=CPU)


def in_documents(rows):
    base = ab.BlockDiagonalCausalMask.from_seqlens([rows // 4, rows - rows // 4], device=CPU)
    return ab.MaskedBias(first_and_last_keys(rows, rows), base=base)


SPARSE_MASKS = {
    "first and last keys": lambda rows: first_and_last_keys(rows, rows),
    "random keys": random_keys,
    "ranges in documents": in_documents,
    "the same few keys": lambda rows: torch.arange(rows) % (rows // 8) == 0,
    "window": lambda rows: ab.LowerTriangularFromBottomRightLocalAttentionMask(32),
}


@pytest.mark.parametrize(
    ("name", "p"), [*((name, 0.0) for name in SPARSE_MASKS), ("first and last keys", 0.1)]
)
def test_ten_times_the_length_of_a_sparse_mask_is_about_ten_times_the_work(name, p):
    small, large = (cost(*qkv(rows, rows), SPARSE_MASKS[name](rows), p=p) for rows in (768, 7680))
    assert large.elements < 12.5 * small.elements and large.calls < 12.5 * small.calls


def cache_masks(rows):
    table = torch.arange(rows // 16, dtype=torch.int32).flip(0)[None]
    padded = ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask
    return {
        "paged": ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1], [64], table[:, :8], 16),
        "padded": ab.BlockDiagonalPaddedKeysMask.from_seqlens([1], rows, [64], device=CPU),
        "gappy": ab.BlockDiagonalGappyKeysMask.from_seqlens([1], [9, rows], [64], device=CPU),
        "padded window": padded.from_seqlens_local([1], rows, [rows], 64, device=CPU),
        "window": ab.LowerTriangularFromBottomRightLocalAttentionMask(64),
        "first and last keys": first_and_last_keys(1, rows),
    }


@pytest.mark.parametrize("form", ["bfloat16", "fp8", "int4"])
@pytest.mark.parametrize(
    "name", ["paged", "padded", "gappy", "padded window", "window", "first and last keys"]
)
def test_a_few_keys_of_a_cache_cost_the_same_whatever_its_size(name, form):
    def elements(rows):
        q, k, _ = qkv(1, rows, torch.bfloat16)
        if form != "bfloat16":
            k = torch.zeros(1, rows, 2, 4 if form == "fp8" else 3, dtype=torch.int32)
        words = k[..., 0] if form == "fp8" else None
        return cost(q, k, k, cache_masks(rows)[name], backward=False, words=words).elements

    assert elements(10240) == elements(1024)


def short_sequences(kind, count, device=CPU):
    lengths = random.Random(0).choices(range(1, 7), k=count)
    if kind == "packed":
        mask = ab.BlockDiagonalCausalMask.from_seqlens(lengths, device=device)
        return sum(lengths), sum(lengths), mask
    if kind == "padded":
        cls = ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask
        return count, 8 * count, cls.from_seqlens_local([1] * count, 8, lengths, 4, device=device)
    table = torch.randperm(2 * count).int().view(count, 2).to(device)
    mask = ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1] * count, lengths, table, 4)
    return count, 8 * count, mask


@pytest.mark.parametrize("kind", ["packed", "padded", "paged"])
@pytest.mark.parametrize("extra", ["none", "dropout", "alibi", "bias"])
def test_ten_times_the_short_sequences_take_no_more_calls(kind, extra):
    def work(count):
        queries, keys, mask = short_sequences(kind, count)
        slopes = torch.rand(count, 2) if extra == "alibi" else None
        mask = ab.MaskedBias(None, torch.randn(keys), base=mask) if extra == "bias" else mask
        return cost(*qkv(queries, keys), mask, p=0.1 * (extra == "dropout"), alibi_slopes=slopes)

    small, large = work(60), work(600)
    assert large.calls < 1.1 * small.calls and large.elements < 12 * small.elements


@pytest.mark.parametrize("kind", ["packed", "padded", "paged"])
@pytest.mark.parametrize("is_short", [True, False])
def test_sequences_keep_their_own_dropout_and_slopes_in_a_batch(
    kind, is_short, device, monkeypatch
):
    monkeypatch.setattr(_layout, "_avoids_host", lambda *_: False)
    monkeypatch.setattr(_layout, "_PADDING_ALLOWANCE", 0)
    monkeypatch.setattr(_layout, "_SHORT_SEQUENCE", 2**17 * is_short)
    monkeypatch.setattr(_layout, "_GATHERED_ELEMENTS", 1500)
    queries, keys, mask = short_sequences(kind, 30, device)
    inputs = [x.to(device) for x in qkv(queries, keys)]
    slopes = torch.rand(30, 2, device=device)
    check_with_dropout(PORTABLE, *inputs, mask, 0.3, mask, alibi_slopes=slopes)


def test_gathered_keys_keep_their_own_dropout(device):
    mask = first_and_last_keys(300, 333, device)
    check_with_dropout(PORTABLE, *(x.to(device) for x in qkv(300, 333)), mask, 0.3, mask)


@pytest.mark.parametrize("is_top_left", [False, True])
def test_keys_out_of_reach_still_count_for_every_other_part(is_top_left, device):
    inputs = [x.to(device) for x in qkv(20, 150)]
    band = ab.LowerTriangularFromBottomRightLocalAttentionMask(45)
    band = ab.LowerTriangularMask() if is_top_left else band
    bias = torch.randn(20, 150, device=device, requires_grad=True)
    slopes, visible = torch.rand(2, device=device) / 9, torch.rand(20, 150, device=device) < 0.7
    for part in visible, ab.TileMask.from_dense(visible), first_and_last_keys(20, 150, device):
        mask = ab.MaskedBias(part, bias, base=band)
        check(PORTABLE, *inputs, mask)
        check_with_dropout(PORTABLE, *inputs, mask, 0.3, mask, alibi_slopes=slopes)


def test_ten_times_the_parts_of_a_merge_are_about_ten_times_the_work(monkeypatch):
    monkeypatch.setattr(fmha.native._triton_support, "has_kernels", lambda device: True)

    def merge(count):
        outs = [torch.randn(1, 16, 2, 8, requires_grad=True) for _ in range(count)]
        lses = [torch.randn(1, 2, 16, requires_grad=True) for _ in range(count)]
        rows = [slice(16 * index, 16 * index + 16) for index in range(count)]
        out, _ = fmha.merge_attentions(outs, lses, rows=rows)
        assert oracle.largest(out - torch.cat(outs, 1)) == 0
        torch.autograd.grad(out, outs + lses, out)

    small, large = (work_of(lambda count=count: merge(count)) for count in (30, 300))
    assert large.elements < 10.5 * small.elements and large.calls < 10.5 * small.calls
    monkeypatch.delattr(fmha._merge.fused, "launcher")  # The kernels visit every part for each row.
    merge(300)
