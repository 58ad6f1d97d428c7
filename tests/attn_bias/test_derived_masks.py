"""Masks made from other masks, and the spellings of their arguments."""

import itertools

import cases
import numpy as np
import pytest
import torch
from cases import DEVICE, qkv

import fmha
from fmha import attn_bias as ab
from fmha.attn_bias import KeyRangeMask, MaskedBias, TileMask
from fmha.attn_bias._lowering import lower

PORTABLE = (fmha.portable.FwOp, fmha.portable.BwOp)
Packed = ab.BlockDiagonalMask
Padded = ab.BlockDiagonalPaddedKeysMask
CausalPadded = ab.BlockDiagonalCausalWithOffsetPaddedKeysMask
Paged = ab.PagedBlockDiagonalPaddedKeysMask
PagedGappy = ab.PagedBlockDiagonalGappyKeysMask
TABLE = torch.tensor([[0, 1]], dtype=torch.int32)
# For one sequence of 4 queries and 8 keys: how far a key lies behind each diagonal.
BEHIND = torch.arange(4)[:, None] - torch.arange(8)
BEHIND_OFFSET = BEHIND + 4


def visible(mask):
    return mask.materialize((4, 8)) == 0


PACKED_STEPS = [
    ("make_causal",),
    ("make_causal_from_bottomright",),
    *itertools.product(["make_local_attention", "make_local_attention_from_bottomright"], [2, 3]),
]


@pytest.mark.parametrize("steps", [*itertools.product(PACKED_STEPS, repeat=2)], ids=str)
def test_a_packed_mask_keeps_its_window_and_its_offset(steps):
    mask = Packed.from_seqlens([4], [8])
    for method, *window in steps:
        mask = getattr(mask, method)(*window)
    behind = BEHIND_OFFSET if any("bottomright" in step[0] for step in steps) else BEHIND
    window = min((step[1] for step in steps if step[1:]), default=8)
    assert torch.equal(visible(mask), (behind >= 0) & (behind < window))


@pytest.mark.parametrize(("left", "right"), [(1, 0), (1, 3), (5, 1)])
@pytest.mark.parametrize(
    "build",
    [
        lambda: Padded.from_seqlens([4], 8, [8]),
        lambda: CausalPadded.from_seqlens([4], 8, [8]),
        lambda: ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(
            [4], 8, [8], 3
        ),
        lambda: ab.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local([4], 8, [8], 2, 2),
    ],
)
def test_a_window_on_a_padded_mask_shows_nothing_new(build, left, right):
    window = (left >= BEHIND_OFFSET) & (-right <= BEHIND_OFFSET)
    assert torch.equal(
        visible(build().make_local_attention(left, right)), visible(build()) & window
    )


def test_a_second_window_never_widens_the_first():
    mask = ab.LowerTriangularFromBottomRightMask().make_local_attention(2)
    assert torch.equal(visible(mask.make_local_attention(5)), visible(mask))


@pytest.mark.parametrize(
    "dtypes", [*itertools.product([torch.bool, torch.float32], repeat=2)], ids=str
)
def test_a_second_tensor_joins_the_first(dtypes):
    a, b = (torch.randn(4, 8) > 0 if x == torch.bool else torch.randn(4, 8) for x in dtypes)
    first, second = (cases.CAUSAL.add_bias(x) for x in (a, b))
    expected = first.materialize((4, 8)) + second.materialize((4, 8))
    assert torch.equal(first.add_bias(b).materialize((4, 8)), expected)


def test_paging_keeps_causality():
    padded = CausalPadded.from_seqlens([4], 8, [7])
    gappy = ab.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens([4], [1, 8], [6])
    assert torch.equal(visible(padded.make_paged(TABLE, 4, Paged)), visible(padded))
    assert torch.equal(visible(gappy.make_paged(TABLE, 4, 8, PagedGappy)), visible(gappy))


def test_a_compiled_function_may_page_a_mask():
    torch._dynamo.reset()
    inputs, mask, table = qkv(1, 4, 8), CausalPadded.from_seqlens([4], 8, [7]), TABLE.to(DEVICE)

    def step(mask):
        paged = mask.make_paged(table, 4, Paged)
        return fmha.memory_efficient_attention(*inputs, paged, op=PORTABLE)

    assert torch.equal(torch.compile(step, backend="eager", fullgraph=True)(mask), step(mask))


def test_a_rule_that_no_class_can_hold_is_refused():
    class Own(CausalPadded):
        def materialize(self, *args, **kwargs):
            return super().materialize(*args, **kwargs) - 1

    class OwnPaged(Paged):
        pass

    causal = CausalPadded.from_seqlens([4], 8, [7])
    with pytest.raises(ValueError, match="is causal, and paged_type, OwnPaged, is not"):
        causal.make_paged(TABLE, 4, OwnPaged)
    with pytest.raises(ValueError, match="has its own materialize"):
        Own.from_seqlens([4], 8, [7]).make_local_attention(1, 0)
    with pytest.raises(ValueError, match="has its own materialize"):
        Own.from_seqlens([4], 8, [7]).with_window(1, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("build", [TileMask.from_dense, MaskedBias])
def test_a_floating_point_mask_is_ambiguous(build, dtype):
    additive = cases.CAUSAL.materialize((4, 8), dtype)
    with pytest.raises(TypeError, match=r"mask == 0.*mask != 0"):
        build(additive)
    for mask in additive == 0, (additive == 0) * -3:
        assert torch.equal(visible(build(mask)), BEHIND >= 0)


def test_materialize_takes_the_leading_axes_of_the_tensors():
    bias = torch.randn(2, 3, 4, 8)
    expected = bias + cases.CAUSAL.materialize((4, 8))
    for shape in (4, 8), (1, 1, 4, 8), (3, 4, 8):
        assert torch.equal(cases.CAUSAL.add_bias(bias).materialize(shape), expected)
        assert torch.equal(MaskedBias(bias=bias, base=cases.CAUSAL).materialize(shape), expected)
    assert torch.equal(visible(TileMask.from_dense(bias > 0)), bias > 0)
    with pytest.raises(ValueError, match="does not broadcast"):
        cases.CAUSAL.add_bias(bias).materialize((5, 4, 8))


@pytest.mark.parametrize(
    "build",
    [
        lambda n: Paged.from_seqlens([n(4)], [n(7)], TABLE, n(4)),
        lambda n: PagedGappy.from_seqlens([n(4)], [n(1)], [n(7)], TABLE, n(4)),
        lambda n: Padded.from_seqlens([4], n(8), [7]).make_paged(TABLE, n(4), Paged),
        lambda n: Padded.from_seqlens([4], n(8), [7]).make_local_attention(n(2), n(1)),
        lambda n: ab.BlockDiagonalGappyKeysMask.from_seqlens([4], [n(1), n(8)], [6]).make_paged(
            TABLE, n(4), n(8), PagedGappy
        ),
        lambda n: Packed.from_seqlens([4], [8]).make_local_attention(n(2)),
        lambda n: ab.LocalAttentionFromBottomRightMask(n(2), n(0)),
        lambda n: KeyRangeMask.shared_prefix(n(1), [n(1), n(2)]),
        lambda n: KeyRangeMask.prefix_lm(n(4), n(2)),
    ],
)
def test_numpy_integers_mean_what_pythons_do(build):
    torch._dynamo.reset()
    inputs, mask = qkv(1, 4, 8), build(np.uint8).to(DEVICE)

    def attend(mask):
        return fmha.memory_efficient_attention(*inputs, mask, op=PORTABLE)

    expected = attend(build(int).to(DEVICE))
    assert torch.equal(attend(mask), expected)
    assert torch.equal(torch.compile(attend, backend="eager", fullgraph=True)(mask), expected)


def test_groups_may_be_a_numpy_integer():
    x = torch.randn(3, 512, device=DEVICE)
    rows = fmha.quantize_int4(x, np.int8(8))
    assert torch.equal(rows, fmha.quantize_int4(x, 8))
    expected = fmha.dequantize_int4(rows, groups=8)
    assert torch.equal(fmha.dequantize_int4(rows, groups=np.int64(8)), expected)


def drawn_ranges(rows, count):
    start = torch.randint(-3, rows, (rows, count))
    end = start + torch.randint(-2, rows // 2, (rows, count))
    return KeyRangeMask(start, end, check=False, device=DEVICE)


def stacked(masks):
    bias = None
    for mask in masks:
        bias = MaskedBias(mask, base=bias)
    return bias


@pytest.mark.parametrize("counts", [(2, 3), (4, 4), (4, 4, 4), (3, 4, 2, 4, 4)], ids=str)
def test_several_key_range_masks_stay_ranges(counts):
    bias, inputs = stacked([drawn_ranges(40, n) for n in counts]), qkv(1, 40, 40)
    spec = lower(bias, *inputs[:2])
    assert spec.dense is None and spec.tiles is None
    assert spec.ranges.start.numel() <= 40 * (16 + sum(counts))
    cases.check(PORTABLE, *inputs, bias)


def test_every_op_takes_the_ranges_of_two_masks():
    bias, (q, k, v) = stacked([drawn_ranges(40, n) for n in (2, 3)]), qkv(1, 40, 40, (1,))
    inputs = fmha.Inputs(q, k, v, bias)
    pairs = [op for op in cases.OPS if all(half.supports(inputs) for half in op)]
    assert PORTABLE in pairs
    for op in pairs:
        cases.check(op, q, k, v, bias)


def test_a_tile_mask_stays_bits_under_another_mask():
    shapes = (70, 70), (2, 1, 1, 70), (70, 1)
    whole, padding, rows = (torch.rand(shape, device=DEVICE) < 0.8 for shape in shapes)
    inputs = qkv(2, 70, 70)
    for other in TileMask.from_dense(padding), padding, rows:
        bias = stacked([TileMask.from_dense(whole), other])
        assert lower(bias, *inputs[:2]).dense is None
        cases.check(PORTABLE, *inputs, bias)
