"""The CUDA forwards treat a tile by what came before it. Every way must give the same result."""

import cases
import pytest
import torch
from cases import CAUSAL, check, packed, qkv
from families import FAMILIES, held_to

import fmha
from fmha import attn_bias as ab
from fmha._spec.cost import Estimate
from fmha.backends._division import Division
from fmha.backends.cutlass._sm90 import forward, tuning

KEYS = 640


@pytest.fixture(params=["hopper", "mma-sync"])
def op(request):
    return held_to(request.param)


@pytest.fixture
def undivided(monkeypatch):
    """Makes one block walk all of a tile's keys, with the tuning of this index."""

    def force(index=0):
        monkeypatch.setattr(forward, "divide", lambda *_: (Division(Estimate(0.0, "")), index))

    force()
    return force


def with_scores(profile, queries=32, dtype=torch.float16):
    """Inputs whose scores follow `profile` along the keys, with a deviation of about 3."""
    q, k, v = qkv(1, queries, len(profile), (1,), 64, dtype=dtype)
    q *= 3
    q[..., 0], k[..., 0] = 8, profile.to(k)[:, None]
    return q, k, v


@pytest.mark.parametrize("flipped", [slice(0), slice(5, 6)], ids=["alike", "one-row-flipped"])
@pytest.mark.parametrize(
    ("first", "last"), [(-20, -90), (-90, -20), (40, -40), (-40, 40), (90, 20), (400, 20)]
)
def test_peaks_of_either_sign(op, undivided, first, last, flipped):
    """Above zero, scores are compared as integers. Below, that would find the least."""
    q, k, v = with_scores(torch.linspace(first, last, KEYS))
    q[:, flipped, :, 0] *= -1
    check(op, q, k, v)


@pytest.mark.parametrize("share", [0.02, 0.5])
@pytest.mark.parametrize("rise", [0, 30])
def test_flat_rows_under_a_mask_that_leaves_few_keys(undivided, share, rise):
    """They coast by the keys that they see, while one row's weights outgrow float16."""
    q, k, v = qkv(1, 32, 3 * KEYS, (1,), 64, dtype=torch.float16)
    q *= 0.5
    q[..., 0], k[..., 0] = 0, torch.linspace(rise, 0, 3 * KEYS).to(k)[:, None]
    q[:, 5, :, 0] = 8
    kept = torch.rand(32, 3 * KEYS, device=q.device) < share
    check(held_to("hopper"), q, k, v, ab.MaskedBias(kept))


@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf])
def test_one_bad_score_spoils_only_its_row(op, undivided, bad):
    q, k, v = with_scores(torch.full((KEYS,), 20.0))
    bias = torch.zeros(1, 1, 32, KEYS, dtype=q.dtype, device=q.device)
    clean = fmha.memory_efficient_attention(q, k, v, bias, op=op)
    bias[..., 3, 200] = bad
    out = fmha.memory_efficient_attention(q, k, v, bias, op=op)
    assert out[:, 3].isnan().all()
    out[:, 3] = clean[:, 3]
    torch.testing.assert_close(out, clean, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("family", [x for x in FAMILIES if x != "hopper-wide"])
def test_a_float32_bias_absorbs_scores_as_it_does_in_pytorch(family):
    """Beside -1e9, float32 has no bits left for a score, so such a row weighs its keys alike."""
    q, k, v = qkv(1, 15, 15, (2,), 64, dtype=torch.float16)
    bias = cases.randn(1, 2, 15, 15, dtype=torch.float32)
    bias[:, :, 1] = -1e9
    out = check(held_to(family), q, k, v, bias)["out"]
    wide = (x.float().transpose(1, 2).cpu() for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*wide, bias.cpu()).transpose(1, 2)
    torch.testing.assert_close(out.float().cpu(), expected, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize("index", range(len(tuning.FORWARD[64, 64])))
def test_warps_that_see_nothing_of_a_tile(undivided, index):
    """The window leaves some out of a work's first tile and others out of its last."""
    undivided(index)
    # A length of its own, since plans are cached.
    inputs = qkv(1, 270 + index, 400, (2,), 64, dtype=torch.float16)
    check(held_to("hopper"), *inputs, ab.LocalAttentionFromBottomRightMask(40, 0))


def test_warps_that_see_nothing_drop_nothing(undivided):
    inputs = qkv(1, 140, 140, (2,), 64, dtype=torch.float16)
    cases.check_with_dropout(held_to("hopper"), *inputs, CAUSAL, 0.3)


def test_works_of_one_step_through_one_stage_of_queries():
    """There the next work's keys are loaded before its queries."""
    assert tuning.FORWARD[256, 256][0].query_stages == 1
    lengths = [3, 90, 1, 0, 17] * cases.sized(200, 5)
    inputs = packed(ab.BlockDiagonalCausalMask, lengths).inputs(
        heads=(1,), head=256, dtype=torch.float16
    )
    check(held_to("hopper"), *inputs)
