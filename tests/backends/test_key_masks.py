"""A pair bias on Hopper: its gradient, and a key mask beside it, as triangle attention has."""

import pytest
import torch
from cases import CAUSAL, DEVICE, check, qkv, randn
from families import held_to

import fmha
from fmha import attn_bias as ab
from fmha._spec import cost
from fmha.backends._division import Division
from fmha.backends.cutlass import _bias_grad
from fmha.backends.cutlass._sm90 import backward

BF16 = torch.bfloat16


@pytest.mark.parametrize(
    ("head", "base", "shift"), [(32, None, 0), (32, CAUSAL, 0), (32, None, 2**20), (64, None, 0)]
)
def test_a_key_mask_beside_a_pair_bias(head, base, shift):
    """One entry sees nothing, and one nothing in its last tile. A shift has rows recounted."""
    q, k, v = qkv(4, 200, 264, (1, 2), head, dtype=BF16)
    kept = torch.rand(4, 1, 1, 1, 264, device=DEVICE) < 0.8
    kept[1], kept[2, ..., 100:] = False, False
    bias = (randn(1, 1, 2, 200, 264, dtype=BF16) + shift).requires_grad_()
    if shift:  # So that the bias decides nothing that the mask should.
        q = q * 0
    check(held_to("hopper"), q, k, v, ab.MaskedBias(kept, bias, base=base))


@pytest.mark.parametrize("head", [32, 64])
def test_dq_is_narrowed_beside_the_gradient_of_the_bias(head, monkeypatch):
    """Each of two blocks takes many tiles, of which some are short."""
    asked = []
    monkeypatch.setattr(_bias_grad, "multiprocessors_for_dq", lambda *_: asked.append(2) or 2)
    monkeypatch.setattr(backward, "by_keys", lambda *_: Division(cost.launches(1)))
    q, k, v = qkv(5, 140, 72, (1, 2), head, dtype=BF16)
    check(held_to("hopper"), q, k, v, randn(1, 1, 2, 140, 72, dtype=BF16).requires_grad_())
    assert asked


@pytest.mark.gpu
@pytest.mark.parametrize("aside", [2, 33])
def test_neither_of_the_two_is_overtaken(aside, deterministic, monkeypatch):
    """With two multiprocessors dQ ends last, and with many the bias's gradient does."""
    monkeypatch.setattr(_bias_grad, "multiprocessors_for_dq", lambda *_: aside)
    op, bias = held_to("hopper"), randn(1, 1, 4, 384, 384, dtype=BF16).requires_grad_()
    q, k, v = qkv(96, 384, 384, (1, 4), 32, dtype=BF16)
    leaves, gain = [*(x.requires_grad_() for x in (q, k, v)), bias], torch.ones_like(q)

    def step():  # Its last kernels read both results at once.
        out = fmha.memory_efficient_attention(q, k, v, bias, op=op)
        dq, _, _, dbias = torch.autograd.grad(out, leaves, gain)
        return dq.clone(), dbias.clone()

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        expected = step()
    with torch.cuda.graph(graph, stream=stream):
        replayed = step()
    for factor in (2, 1) * 10:
        gain.fill_(factor)
        graph.replay()
        for found in step(), replayed:
            torch.testing.assert_close([x / factor for x in found], [*expected], atol=0, rtol=0)


@pytest.mark.parametrize(
    "spell",
    [ab.TileMask.from_dense, lambda x: x.repeat_interleave(3, -1)[..., ::3], lambda x: x[..., :1]],
    ids=["tiles", "strided", "one-column"],
)
def test_other_spellings_of_a_key_mask(spell):
    q, k, v = qkv(3, 70, 136, (2, 2), 32, dtype=BF16)
    kept = torch.rand(3, 2, 1, 1, 136, device=DEVICE) < 0.7
    check(held_to("hopper"), q, k, v, ab.MaskedBias(spell(kept), randn(70, 136, dtype=BF16)))


@pytest.mark.parametrize(("dtype", "head"), [(torch.float16, 32), (BF16, 32), (BF16, 64)])
def test_neither_a_hidden_key_nor_its_bias_matters(dtype, head):
    q, k, v = qkv(2, 70, 136, (1, 2), head, dtype=dtype)
    kept = torch.rand(1, 1, 1, 1, 136, device=DEVICE) < 0.7
    bias = randn(1, 1, 2, 70, 136, dtype=q.dtype)
    clean, *spoiled = (
        fmha.memory_efficient_attention(
            q,
            k.where(kept.view(1, -1, 1, 1, 1), x),
            v,
            ab.MaskedBias(kept, bias.where(kept, x)),
            op=held_to("hopper"),
        )
        for x in (0, torch.nan, torch.inf)
    )
    assert all(torch.equal(out, clean) for out in spoiled)
    check(held_to("hopper"), q, k, v, ab.MaskedBias(kept, bias))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_key_mask_hides_under_any_scale(scale):
    q, k, v = qkv(2, 70, 136, (1, 2), 32, dtype=BF16)
    kept = torch.rand(2, 1, 1, 1, 136, device=DEVICE) < 0.7
    bias = ab.MaskedBias(kept, randn(70, 136, dtype=BF16))
    check(held_to("hopper"), q, k, v, bias, scale=scale)


def test_a_kept_nan_stays_in_its_own_rows():
    q, k, v = qkv(2, 70, 264, (1, 2), 32, dtype=BF16)
    kept = torch.arange(264, device=DEVICE).expand(2, 1, 1, 1, -1) % 5 != 2
    bias, op = randn(70, 264, dtype=BF16), held_to("hopper")
    clean = fmha.memory_efficient_attention(q, k, v, ab.MaskedBias(kept, bias), op=op)
    k[0, 130], k[1, 132], bias[3, 9] = torch.nan, torch.nan, torch.nan
    out = fmha.memory_efficient_attention(q, k, v, ab.MaskedBias(kept, bias), op=op)
    clean[0], clean[1, 3] = torch.nan, torch.nan
    torch.testing.assert_close(out, clean, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [((64, 1, 1, 1, 384), True), ((64, 1, 2, 1, 384), False), ((1, 1, 1, 384, 384), False)],
)
def test_only_one_row_for_a_whole_group_is_a_key_mask(mask, expected):
    q, k = (torch.empty(64, 384, 1, heads, 32, dtype=BF16, device="meta") for heads in (2, 1))
    bias = ab.MaskedBias(q.new_empty(mask, dtype=torch.bool), q.new_empty(384, 384))
    units = fmha.explain(q, k, k, bias, target="h100", op="cutlass")._kernels
    assert any(name.endswith("-key-mask") for name in units) == expected
    assert any(name.endswith("-staged_bias-sparse") for name in units)
