"""`MaskedBias`, `TileMask` and `KeyRangeMask`: what they mean, how they print, what they refuse."""

import copy
import pickle

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, qkv, randn

import fmha
from fmha.attn_bias import BlockDiagonalCausalMask, KeyRangeMask, MaskedBias, TileMask
from fmha.attn_bias._lowering import lower

PORTABLE = (fmha.portable.FwOp, fmha.portable.BwOp)


def pattern(mask, *shape):
    rows = (mask.materialize(shape) == 0).reshape(-1, shape[-1]).tolist()
    return " ".join("".join(".#"[x] for x in row) for row in rows)


def coin(*shape):
    return (torch.rand(shape) < 0.6).to(DEVICE)


@pytest.mark.parametrize(
    "shape", [(7,), (1, 1), (1, 130), (130, 1), (65, 257), (2, 3, 70, 33), (2, 1, 2, 1, 40), (0, 5)]
)
def test_a_tile_mask_holds_exactly_its_mask(shape):
    dense = coin(*shape)
    tiles = TileMask.from_dense(dense)
    assert torch.equal(tiles.to_dense(), torch.atleast_2d(dense))
    assert tiles.density == pytest.approx(dense.sum().item() / max(dense.numel(), 1))


def test_a_tile_mask_of_large_tiles():
    dense = cases.patchwork(2, 650, 900)
    assert torch.equal(TileMask.from_dense(dense).to_dense(), dense)


def test_a_tile_mask_is_a_copy_and_stores_no_repeat():
    row = torch.tensor([0, -1, 2**40, 0, 1], device=DEVICE)
    tiles = TileMask.from_dense(row.expand(1000, 1000, 1000, 5))
    row.zero_()
    assert tiles.shape == (1000, 1000, 1000, 5) and len(pickle.dumps(tiles)) < 5000
    assert tiles.to_dense()[3, 4, 5].tolist() == [False, True, True, False, True]


def test_a_small_tile_mask_is_drawn_entry_by_entry():
    assert str(TileMask.from_dense(torch.ones(2, 3, 4).tril() != 0)).splitlines() == [
        "TileMask([2, 3, 4], 50.0% visible, 100.0% of tiles in use), drawn at [0]",
        "██······",
        "████····",
        "██████··",
    ]


@pytest.mark.parametrize("side", [1024, 4096])
def test_a_large_tile_mask_is_drawn_in_shades(side):
    tiles = TileMask.from_dense(torch.ones(side, side, dtype=torch.bool, device=DEVICE).tril())
    head, *lines = str(tiles).splitlines()
    assert tiles.tile_density == (side // 64 + 1) / (2 * side // 64) and "50.0% visible" in head
    assert lines == ["██" * i + "▒▒" + "··" * (15 - i) for i in range(16)]


@pytest.mark.parametrize(
    ("mask", "shape", "expected"),
    [
        (lambda: KeyRangeMask([0, 1, 2], [2, 1, 4]), (3, 4), "##.. .... ..##"),
        (lambda: KeyRangeMask([[0, 3], [1, 0]], [[1, 4], [3, 2]]), (2, 4), "#..# ###."),
        (lambda: KeyRangeMask.staircase([2, 0, 1]), (3, 3), "##. ##. ###"),
        (lambda: KeyRangeMask.staircase([1, 0, 2], [2, 1, 1]), (3, 4), "##.. #### ####"),
        (lambda: KeyRangeMask.prefix_lm(4, 2), (4, 4), "##.. ##.. ###. ####"),
        (lambda: KeyRangeMask.prefix_lm(2, [0, 2]), (2, 1, 1, 2, 2), "#. ## ## ##"),
        (lambda: KeyRangeMask.shared_prefix(2, [2, 1]), (5, 5), "#.... ##... ###.. ####. ##..#"),
        (lambda: KeyRangeMask.causal_documents([2, 0, 2]), (4, 4), "#... ##.. ..#. ..##"),
        (lambda: MaskedBias(torch.tensor([1, 0, -3]), base=CAUSAL), (3, 3), "#.. #.. #.#"),
    ],
)
def test_patterns(mask, shape, expected):
    assert pattern(mask(), *shape) == expected


def test_key_ranges_take_memory_linear_in_length():
    assert len(pickle.dumps(KeyRangeMask.shared_prefix(10**4, [10**4] * 9))) < 17 * 10**5


def test_causal_documents_equal_the_block_diagonal_mask():
    masks = (
        KeyRangeMask.causal_documents([5, 1, 9]),
        BlockDiagonalCausalMask.from_seqlens([5, 1, 9]),
    )
    assert torch.equal(*(mask.materialize((15, 15)) for mask in masks))


@pytest.mark.parametrize("heads", [(), (2,), (2, 2)], ids=str)
def test_ranges_for_each_batch_entry_fit_every_rank(heads):
    q, k, v = qkv(2, 9, 9, heads)
    out = fmha.memory_efficient_attention(q, k, v, KeyRangeMask.prefix_lm(9, [0, 9]), op=PORTABLE)
    for entry, bias in enumerate([CAUSAL, None]):
        oracle.assert_accurate({"out": out[[entry]]}, *(x[[entry]] for x in (q, k, v)), bias)


PARTS = {
    "dense": lambda: coin(2, 1, 1, 11),
    "tiles": lambda: TileMask.from_dense(coin(1, 2, 9, 11)),
    "one-column": lambda: TileMask.from_dense(coin(9, 1)),
    "ranges": lambda: KeyRangeMask(torch.randint(4, (9, 2)), torch.randint(4, 12, (9, 2))),
    "many-ranges": lambda: KeyRangeMask(torch.randint(4, (9, 3)), torch.randint(4, 12, (9, 3))),
}


@pytest.mark.parametrize("inner", PARTS)
@pytest.mark.parametrize("outer", ["dense", "tiles", "ranges"])
def test_any_mask_over_any_other(outer, inner):
    base = MaskedBias(PARTS[inner](), randn(9, 11), base=CAUSAL)
    bias = MaskedBias(PARTS[outer](), randn(2, 1, 1, 11).requires_grad_(), base=base)
    q, k, v = qkv(2, 9, 11)
    cases.check(PORTABLE, q, k, v, bias)
    added = bias.materialize((2, 2, 9, 11), torch.float32, DEVICE).detach()
    out = fmha.memory_efficient_attention(q, k, v, bias, op=PORTABLE)
    oracle.assert_accurate({"out": out}, q, k, v, added)


def test_both_of_two_biases_are_trained():
    q, k, v = qkv(1, 3, 4, dtype=torch.float64)
    biases = [randn(*shape, dtype=q.dtype).requires_grad_() for shape in [(3, 4), (1, 2, 1, 4)]]

    def attend(a, b):
        return fmha.memory_efficient_attention(q, k, v, MaskedBias(bias=a, base=b), op=PORTABLE)

    assert torch.autograd.gradcheck(attend, biases)


def test_a_masked_bias_over_pages_is_materialized_by_key_rows():
    masked = cases.LAYOUTS["paged"]()
    bias = MaskedBias(coin(masked.keys), randn(masked.keys), base=masked.bias)
    scores = randn(masked.queries, masked.keys, dtype=torch.float32)
    added = bias.materialize(scores.shape, device=DEVICE)
    assert torch.equal(added, oracle.additive(bias, bias.bias, scores))


def test_lowering_keeps_the_parts_apart_and_copies_none():
    q, k, _ = qkv(2, 9, 11)
    ranges, dense, bias = PARTS["ranges"]().to(DEVICE), coin(2, 1, 1, 11), randn(1, 2, 9, 11)
    spec = lower(MaskedBias(dense.expand(2, 2, 9, 11), bias, base=ranges), q, k)
    assert spec.dense.shape == (2, 1, 1, 1, 11) and spec.bias.shape == (1, 2, 1, 9, 11)
    for lowered, given in (spec.dense, dense), (spec.bias, bias), (spec.ranges.end, ranges.end):
        assert lowered.data_ptr() == given.data_ptr()


def test_copies_and_moves():
    bias = MaskedBias(PARTS["tiles"](), randn(11), base=PARTS["ranges"]())
    expected = bias.materialize((1, 2, 9, 11))
    for other in pickle.loads(pickle.dumps(bias)), copy.deepcopy(bias), bias.to("cpu"):
        assert torch.equal(other.materialize((1, 2, 9, 11)), expected)
    moved = bias.to("meta")
    assert moved.mask.device.type == "meta" and moved.bias.is_meta and moved.base.end.is_meta
    assert repr(moved).startswith("MaskedBias(mask=TileMask([1, 2, 9, 11]), bias=float")


def test_unchecked_ranges_are_clipped():
    mask = KeyRangeMask(torch.tensor([-5, 3, 1]), torch.tensor([2, 1, 2**40]), check=False)
    assert pattern(mask, 3, 4) == "##.. .... .###"


def test_ranges_that_were_shortened_in_place_fit_fewer_keys():
    mask = KeyRangeMask.causal_documents([4])
    mask.end.clamp_(max=2)
    assert pattern(mask, 4, 2) == "#. ## ## ##"


def ones(*shape, **options):
    return torch.ones(shape, **{"device": DEVICE, **options})


def flags(*shape, **options):
    return ones(*shape, **options).bool()


def counts(*shape):
    return ones(*shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: ones(3, 2, 5, 7), ValueError, r"axis B \(batch\) has size 3"),
        (
            lambda: MaskedBias(flags(2, 3, 5, 7)),
            ValueError,
            r"mask is .* axis H \(heads\) has size 3",
        ),
        (lambda: MaskedBias(bias=ones(4, 7)), ValueError, r"bias is .* axis Mq \(queries\)"),
        (lambda: TileMask.from_dense(flags(5, 8)), ValueError, r"TileMask .* axis Mk \(keys\)"),
        (lambda: TileMask.from_dense(flags(1, 1, 1, 5, 7)), ValueError, "1 more axes"),
        (
            lambda: TileMask.from_dense(flags(2, 5, 7)),
            ValueError,
            "could be the batch or the heads",
        ),
        (lambda: TileMask.from_dense(flags(5, 7, device="meta")), ValueError, "move it with .to"),
        (lambda: TileMask.from_dense(flags()), ValueError, r"must be \[..., queries, keys\]"),
        (lambda: TileMask.from_dense([[True]]), TypeError, "must be a torch.Tensor"),
        (lambda: TileMask(ones(5, 7), (5, 7)), TypeError, "from_dense"),
        (lambda: MaskedBias(CAUSAL), TypeError, "Pass any other mask as base="),
        (lambda: MaskedBias(bias=CAUSAL), TypeError, "as base="),
        (lambda: MaskedBias(bias=coin(7)), ValueError, "Pass a mask as mask="),
        (lambda: MaskedBias(base="causal"), TypeError, "base must be"),
        (lambda: MaskedBias(flags(7, device="meta")), ValueError, "mask is on meta"),
        (lambda: KeyRangeMask(0, counts(5) * 8), ValueError, r"ends at 8, but axis Mk \(keys\)"),
        (lambda: KeyRangeMask(-counts(5), 1), ValueError, r"start holds -1, .* axis Mk"),
        (lambda: KeyRangeMask([0, 3], [1, 2]), ValueError, r"start is 3 and end is 2 at \[1, 0\]"),
        (lambda: KeyRangeMask(0, [2**31] * 5), ValueError, "end holds 2147483648"),
        (lambda: KeyRangeMask(0, counts(4)), ValueError, r"axis Mq \(queries\) has size 4"),
        (lambda: KeyRangeMask(0, counts(1)), ValueError, r"axis Mq \(queries\) has size 1"),
        (lambda: KeyRangeMask(0, counts(3, 5, 1)), ValueError, r"axis B \(batch\) has size 3"),
        (lambda: KeyRangeMask(0, counts(1, 3, 5, 1)), ValueError, r"axis H \(heads\) has size 3"),
        (lambda: KeyRangeMask(0, counts(1, 2, 2, 5, 1)), ValueError, "with 2 head axes"),
        (lambda: KeyRangeMask(0, counts(2, 5)), ValueError, r"R \(ranges\), has size 1 to 4"),
        (lambda: KeyRangeMask(counts(4), counts(5)), ValueError, "give them one shape"),
        (lambda: KeyRangeMask(0, ones(5)), ValueError, "end is torch.float32; it must hold integ"),
        (lambda: KeyRangeMask("a", 1), ValueError, "start is 'a'"),
        (lambda: KeyRangeMask.staircase([1, 2], [3]), ValueError, "q_steps has 2 entries"),
        (lambda: KeyRangeMask.prefix_lm(5, [1, 6]), ValueError, "prefix_length is 6"),
        (lambda: KeyRangeMask.shared_prefix(-1, [2]), ValueError, "prefix_length holds -1"),
    ],
)
def test_refusals(build, error, message):
    for function in fmha.memory_efficient_attention, fmha.explain:
        with pytest.raises(error, match=message):
            function(*qkv(2, 5, 7), build())


def test_materialize_refuses_a_shape_that_does_not_fit():
    for mask in TileMask.from_dense(flags(5, 7)), MaskedBias(flags(5, 7)), KeyRangeMask(0, [1] * 5):
        with pytest.raises(ValueError, match=r"is \[5, [17]\]"):
            mask.materialize((4, 7))


def test_explain_names_every_part():
    q = torch.empty(1, 256, 4, 64, dtype=torch.bfloat16, device="meta")
    base = MaskedBias(KeyRangeMask.shared_prefix(56, [200]), base=CAUSAL)
    tiles = TileMask.from_dense(q.new_empty(1, 4, 256, 256, dtype=torch.bool))
    bias = MaskedBias(tiles, q.new_empty(1, 4, 1, 256, requires_grad=True), base=base)
    modifiers = {"softcap": 30, "alibi_slopes": q.new_empty(4), "sinks": q.new_empty(4)}
    decision = fmha.explain(q, q, q, bias, **modifiers, target="sm90")
    assert decision.backward is not None and decision.forward is not fmha.portable.FwOp
    assert decision.call.line().endswith(
        "causal, tiles [1, 4, 256, 256], 2 key ranges a query, trainable bias [1, 4, 1, 256], "
        "softcap 30, ALiBi, sinks"
    )
