"""Float8 caches and a page axis, in the calls that fmha rewrites: ALiBi's chunks, and ATen's."""

import caches
import oracle
import pytest
import torch
from cases import DEVICE

import fmha
from fmha import attn_bias as ab

FORMS = ["number", "head", "row"]


def paged_inputs():
    """Not causal, so that a chunk of it is copied."""
    return caches.paged(cls=ab.PagedBlockDiagonalPaddedKeysMask).inputs(heads=(2, 2))


def float8_in_pages(k, v, form):
    """The codes, the keywords, and the values that they stand for."""
    keys, values = caches.coded(k, form), caches.coded(v, form)
    scales = [caches.in_pages(x.scale) if form == "row" else x.scale for x in (keys, values)]
    codes = [caches.in_pages(x.codes) for x in (keys, values)]
    return codes, dict(zip(["k_scale", "v_scale"], scales, strict=True)), (keys.real, values.real)


@pytest.mark.parametrize("form", FORMS)
def test_a_chunk_of_a_float8_cache_in_pages(form):
    q, k, v, mask = paged_inputs()
    codes, scales, real = float8_in_pages(k, v, form)
    options = {"alibi_slopes": torch.rand(2, 2, device=DEVICE), "keys_after": 5, "op": "reference"}
    found = fmha.memory_efficient_attention_partial(q, *codes, mask, **options, **scales)
    expected = fmha.memory_efficient_attention_partial(q.double(), *real, mask, **options)
    torch.testing.assert_close(found, tuple(x.float() for x in expected))


def test_the_gradients_of_a_chunk_in_pages():
    q, k, v, mask = paged_inputs()
    options = {"alibi_slopes": torch.rand(2, 2, device=DEVICE), "keys_after": 5}
    out, lse = fmha.memory_efficient_attention_partial(q, k, v, mask, **options)
    results = torch.randn_like(q), out.to(q.dtype), lse
    options["op"] = fmha.reference.BwOp
    expected = fmha.memory_efficient_attention_backward(*results, q, k, v, mask, **options)
    pages = caches.in_pages(k), caches.in_pages(v)
    found = fmha.memory_efficient_attention_backward(*results, q, *pages, mask, **options)
    assert found[1].shape == pages[0].shape
    for x, y in zip(found, expected, strict=True):
        torch.testing.assert_close(x.reshape(y.shape), y)


@pytest.mark.parametrize("form", ["number", "row"])
def test_a_decomposed_program_scales_a_float8_cache_in_pages(form):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v, mask, scales):
            return fmha.memory_efficient_attention(q, k, v, mask, **scales)

    q, k, v, mask = paged_inputs()
    codes, scales, real = float8_in_pages(k, v, form)
    program = torch.export.export(Attention(), inputs := (q, *codes, mask, scales))
    out = program.run_decompositions(fmha.decompositions()).module()(*inputs)
    oracle.assert_accurate({"out": out}, q, *real, mask)
