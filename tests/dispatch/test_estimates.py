"""The order of the ops follows their estimated times, and `explain` shows those."""

import itertools
import math

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

import fmha
from fmha import attn_bias as ab
from fmha._spec.cost import Walk
from fmha._spec.extents import Extents


def decide(batch, queries, keys, heads=(8, 1), bias=None, target="sm90", head=64, **options):
    q, k = (
        torch.empty(batch, n, heads[0], h, head, dtype=torch.bfloat16, device="meta")
        for n, h in ((queries, heads[1]), (keys, 1))
    )
    return fmha.explain(q.requires_grad_(), k, k, bias, target=target, **options)


def test_explain_shows_each_able_ops_time_and_its_limit():
    decision = decide(4, 4096, 4096)
    for op in decision.forward, decision.backward, fmha.triton.FwOp:
        estimate = decision.estimates[op]
        assert estimate.limit == "arithmetic"
        assert any(op.NAME in x and str(estimate) in x for x in str(decision).splitlines())
    assert decide(8192, 16, 16).estimates[fmha.cutlass.FwOp].limit == "memory"
    assert decide(1, 16, 16).estimates[fmha.cutlass.FwOp].limit == "launches"


@pytest.mark.parametrize(
    ("call", "forward", "backward"),
    [
        ((4, 4096, 4096), "cutlassF", "cutlassB"),
        ((2, 4, 14000, (8, 4)), "decoderF", "cutlassB"),
        ((8, 16, 16000, (1, 32)), "cutlassF", "cutlassB"),  # Enough rows for Hopper's tiles.
        ((1, 197, 197, (12, 1)), "cutlassF", "cutlassB"),  # Too short to gain from another.
    ],
)
def test_the_order_follows_the_call(call, forward, backward):
    decision = decide(*call)
    assert (forward, backward) == (decision.forward.NAME, decision.backward.NAME)


@pytest.mark.parametrize("target", ["sm80", "sm86", "sm90", "sm100"])
def test_a_cache_that_may_grow_gets_an_op_whose_plan_follows_it(target):
    for sizes in itertools.product([1, 50], [1, 14], [30, 250, 550, 9000], [(8, 1), (1, 16)]):
        assert decide(*sizes, target=target).forward._TAKES_ANY_KEY_LENGTH, sizes


_lengths = st.integers(0, 17).flatmap(lambda bits: st.integers(2**bits // 2, 2**bits))
_bands = st.sampled_from([None, ab.LowerTriangularMask(), ab.LowerTriangularFromBottomRightMask()])
_bands |= st.builds(ab.LocalAttentionFromBottomRightMask, _lengths, _lengths)


@hypothesis.settings(max_examples=150, derandomize=True, database=None, deadline=None)
@hypothesis.given(
    sizes=st.tuples(st.integers(0, 300), _lengths, _lengths),
    heads=st.tuples(st.integers(1, 9), st.integers(1, 40)),
    bias=_bands,
    head=st.sampled_from([1, 8, 40, 128, 256, 520, 5000]),
    target=st.sampled_from(["sm70", "sm75", "sm80", "sm86", "sm90", "sm100", "sm120"]),
)
def test_any_call_gets_finite_estimates(sizes, **options):
    decision = decide(*sizes, **options)
    assert decision.forward and decision.backward and "raised" not in str(decision)
    assert all(0 < estimate.microseconds < math.inf for estimate in decision.estimates.values())


@pytest.mark.parametrize("owns_keys", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(4096, 4096), (1000, 9000), (9000, 1000)])
@pytest.mark.parametrize(
    "bias",
    [
        ab.LowerTriangularMask(),
        ab.LowerTriangularFromBottomRightMask(),
        ab.LocalAttentionFromBottomRightMask(700, 50),
    ],
    ids=repr,
)
def test_a_walk_counts_about_the_tiles_that_a_band_touches(bias, queries, keys, owns_keys):
    q, k = (torch.empty(1, n, 1, 8, device="meta") for n in (queries, keys))
    call = Extents.of(fmha.Inputs(q, k, k, bias).to_problem())
    visible = (bias.materialize((queries, keys)) == 0).float()
    live = torch.nn.functional.max_pool2d(visible[None], (64, 128), ceil_mode=True)[0]
    steps, walk = live.sum(0 if owns_keys else 1), Walk.of(call, 64, 128, owns_keys)
    assert walk.tiles == len(steps)
    assert walk.mean == pytest.approx(steps.mean().item(), rel=0.1, abs=0.5)
    assert walk.longest == pytest.approx(steps.max().item(), abs=1)


@pytest.mark.parametrize(("queries", "keys"), [(400, 400), (100, 900), (900, 100), (16, 16)])
@pytest.mark.parametrize(
    "bias",
    [
        ab.LowerTriangularMask(),
        ab.LowerTriangularFromBottomRightMask(),
        ab.LocalAttentionFromBottomRightMask(70, 50),
    ],
    ids=repr,
)
def test_the_share_of_queries_that_see_a_key(bias, queries, keys):
    q, k = (torch.empty(2, n, 1, 8, device="meta") for n in (queries, keys))
    sees = (bias.materialize((queries, keys)) == 0).any(-1)
    share = Extents.of(fmha.Inputs(q, k, k, bias).to_problem()).seeing_share
    assert share == pytest.approx(sees.float().mean().item())


def test_a_backward_is_not_charged_for_queries_that_it_skips():
    causal = ab.LowerTriangularFromBottomRightMask()
    assert decide(5, 3655, 212, (8, 4), causal, head=128).backward is fmha.cutlass.BwOp


def decoding(op, batch, keys, heads, head=128):
    q, k = (
        torch.empty(batch, n, heads[0], h, head, dtype=torch.bfloat16, device="meta")
        for n, h in ((1, heads[1]), (keys, 1))
    )
    return fmha.explain(q, k, k, op=(op, None), target="sm90")


@pytest.mark.parametrize(
    ("call", "is_cut"),
    [
        ((120, 250, (1, 16)), False),
        ((16, 256, (2, 8)), False),  # Most multiprocessors idle, but not for long.
        ((128, 1024, (2, 8), 64), False),
        ((16, 4096, (2, 8)), True),
        ((2, 25000, (1, 16)), True),
    ],
    ids=str,
)
def test_the_decoder_cuts_keys_only_where_that_repays_the_merge(call, is_cut):
    assert (decoding(fmha.decoder.FwOp, *call).workspace_bytes > 0) == is_cut
