"""`attention_weights` under every mask, against the definition; and its plot."""

import numpy as np
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, LAYOUTS, MASKS, qkv, randn

import fmha
from fmha import attn_bias as ab
from fmha._api import measure


def definition(q, k, bias=None, sinks=None, **options):
    scores, added = oracle.scores_and_terms(q.double(), k.double().nan_to_num(), bias, **options)
    scores = (scores + added).masked_fill(added == -torch.inf, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.double()[..., None, None])
    return (scores - total).exp().nan_to_num()


def assert_close(found, expected):
    assert found.dtype == torch.float32
    torch.testing.assert_close(found.double(), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", MASKS)
def test_every_mask(name):
    q, k, _, bias = MASKS[name]().inputs()
    rows = [*torch.randperm(q.shape[1])[:9].tolist(), 0, -1, 0]
    found = fmha.attention_weights(q, k, bias, queries=rows)
    assert_close(found, definition(q, k, bias)[..., rows, :].detach())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_modifier(layout):
    (q, k, _, bias), table = LAYOUTS[layout]().inputs(heads=(2, 3)), randn(6, 5).float()
    options = {"scale": 0.3, "softcap": 4.0, "sinks": randn(2, 3), "alibi_slopes": randn(2, 3) / 9}
    options["score_mod"] = lambda s, b, h, i, j: s * (b + 1) + table[h, (i + 2 * j) % 5]
    bias = ab.MaskedBias(randn(q.shape[1], k.shape[1]) > -1, randn(k.shape[1]), base=bias)
    found = fmha.attention_weights(q, k, bias, queries=slice(1, None, 7), **options)
    assert_close(found, definition(q, k, bias, **options)[..., 1::7, :])


@pytest.mark.parametrize("heads", [(), (4,), (2, 2)])
def test_they_give_the_output_under_a_mask_function(heads):
    q, k, v = (x.float() for x in qkv(2, 150, 170, heads))
    count = 4 if heads else 1
    mask = ab.TileMask.from_function(
        lambda b, h, i, j: (i + b) % 7 > j % (h + 3), 2, count, 150, 170
    )
    found = fmha.attention_weights(q, k, mask)
    out = (found @ (v[:, None] if not heads else v.movedim(1, -2))).movedim(-2, 1)
    expected = fmha.memory_efficient_attention(q, k, v, mask, op="reference")
    torch.testing.assert_close(out.reshape(expected.shape), expected, rtol=1e-4, atol=1e-4)


def test_float8_inputs_count_for_what_they_hold():
    q, k, _ = (x.to(torch.float8_e4m3fn) for x in qkv(2, 20, 30))
    q_scale = torch.rand(2, 20, 2, device=DEVICE)
    found = fmha.attention_weights(q, k, queries=[3, 1], q_scale=q_scale, k_scale=0.5)
    assert_close(found, definition(q.float() * q_scale[..., None], k.float() / 2)[..., [3, 1], :])


def test_the_ways_to_choose_queries():
    q, k, _ = qkv(1, 9, 12)
    every = fmha.attention_weights(q, k, CAUSAL)
    for queries in 4, -5, np.int64(4), range(4, 5), slice(4, 5), torch.tensor([4], device=DEVICE):
        assert_close(
            fmha.attention_weights(q, k, CAUSAL, queries=queries), every[:, :, 4:5].double()
        )
    assert fmha.attention_weights(q, k, queries=[]).shape == (1, 2, 0, 12)
    with pytest.raises(ValueError, match="index 9, but the query has 9 rows"):
        fmha.attention_weights(q, k, queries=[0, 9])
    for queries in 1.5, "all", [[1]], [True]:
        with pytest.raises(TypeError, match="queries is"):
            fmha.attention_weights(q, k, queries=queries)


def test_under_transforms_and_in_a_compiled_function():
    (q, k, _), options = qkv(1, 9, 12), {"score_mod": lambda s, b, h, i, j: s + j % 3}

    def weights(k):
        return fmha.attention_weights(q, k, CAUSAL, **options)

    expected = definition(q, k, CAUSAL, **options)
    assert_close(torch.func.jvp(weights, (k,), (k,))[0], expected)
    assert_close(torch.func.grad(lambda k: (k.sum(), weights(k)), has_aux=True)(k)[1], expected)
    assert_close(torch.vmap(weights)(torch.stack([-k, k]))[1], expected)
    assert_close(torch.compile(weights, backend="eager")(k), expected)


def test_memory_follows_the_chosen_rows():
    length = 4096
    q, k, _ = qkv(1, length, length, (1,), 8)
    blocks = torch.rand(length // 128, length // 128, device=DEVICE) < 0.5
    bias = ab.MaskedBias(ab.TileMask.from_blocks(blocks, 128, length, length), base=CAUSAL)
    fmha.attention_weights(q, k, bias, queries=[5, -1])  # The first product allocates for cuBLAS.
    peak = measure.peak_bytes(lambda: fmha.attention_weights(q, k, bias, queries=[5, -1]), DEVICE)
    assert 0 < peak < length**2 // 16


def test_the_plot_keeps_a_single_weight_in_sight(tmp_path):
    pytest.importorskip("matplotlib")
    weights = torch.zeros(2, 3, 5000, device=DEVICE)
    weights[1, 2, 1234] = 1
    figure = fmha.plot_attention_weights(weights, tmp_path / "weights.png")
    assert [float(panel.images[0].get_array().max()) for panel in figure.axes[:2]] == [0, 1]
    assert (tmp_path / "weights.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="at most 64 heads"):
        fmha.plot_attention_weights(torch.ones(65, 2, 2))
