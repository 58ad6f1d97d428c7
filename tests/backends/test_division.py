"""Every way of dividing a call among blocks gives the same result, and plans pick sane ones."""

import cases
import pytest
import torch
from cases import CAUSAL, check, packed, qkv, randn
from families import held_to, with_a_split_last_round

import fmha
from fmha import attn_bias as ab
from fmha._spec.target import parse_target
from fmha.backends import _division
from fmha.backends.cutlass._families import HOPPER
from fmha.backends.cutlass._sm80 import backward as sm80_backward
from fmha.backends.cutlass._sm90 import backward as hopper_backward
from fmha.backends.triton import _division as triton_division

BOTTOM_RIGHT = ab.LowerTriangularFromBottomRightMask()
LONG = cases.sized(1400, 530)


@pytest.fixture(params=["hopper", "mma-sync", "triton"])
def op(request):
    if request.param != "triton":
        return held_to(request.param)
    if (ops := (fmha.triton.FwOp, fmha.triton.BwOp)) not in cases.OPS:
        pytest.skip("needs Triton")
    return ops


@pytest.fixture
def divide(monkeypatch):
    """Makes plans pack and split as far as their kernels allow, up to these counts."""

    def forget():
        _division.by_queries.cache_clear()
        _division.by_keys.cache_clear()
        _division.with_last_round_filled.cache_clear()

    def force(pack, splits):
        def fuller(first, second):
            return max(first, second, key=lambda x: x.packed_heads * (x.packed_heads <= pack))

        forget()
        monkeypatch.setattr(_division, "_faster", fuller)
        monkeypatch.setattr(_division, "_worth_trying", lambda _, most, __: [min(splits, most)])

    yield force
    forget()


def inputs(op, *sizes):
    """Triton's interpreter is slow, and has no half precision."""
    is_interpreted = op[0] is fmha.triton.FwOp and not cases.ON_GPU
    return qkv(*sizes) if is_interpreted else qkv(*sizes, 64, dtype=torch.float16)


@pytest.mark.parametrize(("heads", "pack"), [(2, 2), (3, 4), (7, 4), (8, 8)])
def test_heads_that_share_a_tile(op, divide, heads, pack):
    divide(pack, 1)
    check(op, *inputs(op, 1, 37, 140, (2, heads)), BOTTOM_RIGHT)


@pytest.mark.parametrize(
    "bias", [None, CAUSAL, ab.LocalAttentionFromBottomRightMask(150, 3)], ids=repr
)
def test_keys_that_are_split(op, divide, bias):
    """Under either mask, some splits see no key."""
    divide(2, 3)
    check(op, *inputs(op, 2, 20, LONG, (1, 2)), bias, through_lse=True)


def test_queries_that_are_split(op, divide):
    divide(1, 3)
    check(op, *inputs(op, 1, LONG, 140, (1, 2)), CAUSAL)


@pytest.mark.parametrize("name", ["hopper", "mma-sync"])
@pytest.mark.parametrize(
    "build",
    [
        lambda: packed(
            ab.BlockDiagonalCausalFromBottomRightMask, [20, 0, 1, 90], [500, 9, 300, 131]
        ),
        lambda: cases.padded(ab.BlockDiagonalPaddedKeysMask, [20, 3, 1], [500, 0, 130]),
        lambda: cases.gappy(ab.BlockDiagonalGappyKeysMask, [200, 3, 1], [500, 0, 130]),
    ],
    ids=["packed", "padded", "gappy"],
)
def test_ragged_sequences_packed_and_split(name, divide, build):
    divide(4, 2)
    check(held_to(name), *build().inputs(heads=(2, 3), head=64, dtype=torch.float16))


@pytest.mark.parametrize("name", ["hopper", "mma-sync"])
def test_each_packed_head_keeps_its_own_terms(name, divide):
    divide(4, 2)
    q, k, v = qkv(1, 40, 530, (1, 3), 64, dtype=torch.float16)
    bias = ab.MaskedBias(cases.patchwork(40, 530), randn(1, 1, 3, 1, 530, dtype=q.dtype))
    options = {"alibi_slopes": torch.rand(1, 3) / 50, "sinks": torch.randn(1, 3)}
    options = {name: x.to(q.device) for name, x in options.items()}
    cases.check_with_dropout(held_to(name), q, k, v, bias, 0.2, **options)


@pytest.mark.parametrize("name", ["hopper", "mma-sync"])
def test_pieces_keep_their_sums_under_a_huge_peak(name, divide):
    """All scores are equal, so each piece has the share that it has of the keys."""
    divide(1, 3)
    q, k, v = qkv(1, 20, 530, (1,), 64, dtype=torch.float16)
    q, k = torch.full_like(q, 500), torch.full_like(k, 500)
    out = fmha.memory_efficient_attention(q, k, v, op=held_to(name))
    torch.testing.assert_close(out, v.float().mean(1, keepdim=True).expand_as(out).to(out))


@pytest.mark.parametrize("op", ["triton"], indirect=True)
@pytest.mark.parametrize("longest", [16, 32])
def test_the_short_tiles_of_triton(op, longest, monkeypatch):
    monkeypatch.setattr(triton_division, "_MANY_HEADS", 1)
    masked = packed(ab.BlockDiagonalCausalMask, [longest, 0, 1, 9])
    q, k, v, bias = masked.inputs(heads=(1, 3), dtype=torch.float16)
    tuning = triton_division.tuning_of(
        fmha.Inputs(q, k, v, bias).to_problem(), parse_target("sm90")
    )
    assert tuning.forward.keys == longest
    check(op, q, k, v, bias)


@pytest.mark.parametrize("head", [64, 128, 256])
def test_only_the_last_strands_are_split(head, monkeypatch):
    ways = {"splits": 2, "whole_strands": 5}
    monkeypatch.setattr(hopper_backward, "by_keys", lambda *_: _division.Division(None))
    monkeypatch.setattr(hopper_backward, "_filled_last_round", lambda *_: ways)
    monkeypatch.setattr(hopper_backward, "estimate", lambda *_: fmha._spec.cost.launches(1))
    check(held_to("hopper"), *qkv(2, 300, 140, (3, 1), head, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("batch", "queries", "heads", "head"),
    [(1, 1050, (3, 1), 64), (2, 500, (1, 5), 128), (1, 1900, (1, 1), 256)],
)
def test_only_the_last_round_of_a_forward_is_split(batch, queries, heads, head):
    inputs = qkv(batch, queries, 520, heads, head, dtype=torch.bfloat16)
    with with_a_split_last_round() as ways:
        check(held_to("hopper"), *inputs, through_lse=True)
    assert 0 < min(ways).split_queries < queries


def problem(batch, queries, keys, groups, heads, bias=None):
    q, k = (
        torch.empty(batch, n, groups, h, 128, dtype=torch.bfloat16, device="meta")
        for n, h in ((queries, heads), (keys, 1))
    )
    return fmha.Inputs(q, k, k, bias).to_problem()


def divisions(call, target):
    """Of the CUDA forward and backward, and then of Triton's."""
    target, found = parse_target(target), []
    for op in fmha.MemoryEfficientAttentionCutlassOp:
        _, family, variant = op._choice(call, target)
        module = getattr(family, op._DIRECTION)
        if module is sm80_backward:
            found.append(_division.Division(None, splits=module.divide(call, variant).query_splits))
        else:
            way = module.divide(call, variant, op._machine(target))
            found.append(way[0] if family is HOPPER and op._DIRECTION == "forward" else way)
    return (
        *found,
        triton_division.forward(call, target),
        triton_division.backward_keys(call, target),
    )


@pytest.mark.parametrize("target", ["sm80", "sm86", "sm90"])
def test_plans_fill_the_card_and_leave_a_full_one_alone(target):
    few_queries = divisions(problem(1, 128, 65536, 4, 1), target)
    assert all(way.splits >= 8 for way in few_queries[::2])
    few_rows = divisions(problem(512, 16, 1024, 2, 8), target)
    assert all(way.packed_heads >= 4 for way in few_rows[::2])
    one_key_head = divisions(problem(1, 8192, 8192, 1, 16, CAUSAL), target)
    assert all(way.splits > 1 for way in one_key_head[1::2])
    assert all(way.splits == 1 for way in divisions(problem(8, 4096, 4096, 32, 1, CAUSAL), target))


def test_a_forward_splits_a_last_round_that_would_be_nearly_empty():
    """Its pieces are those of about one work for each multiprocessor, however long the call."""
    ways = [divisions(problem(1, n, n, 24, 1), "h100")[0] for n in range(3072, 8192, 256)]
    late = [way for way in ways if way.splits > 1]
    assert late and all(0 < way.splits * way.split_queries * 24 <= 2 * 132 * 192 for way in late)
