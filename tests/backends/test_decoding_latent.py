"""The Triton decoder where key and value differ in size, and where the value lies in the key."""

import caches
import cases
import oracle
import pytest
import torch
from cases import sized
from decoding import PAGED, attend, batched, check, inputs

import fmha
from fmha.backends.triton_splitk import _plan

OP = fmha.triton_splitk.FwOp
KEY, VALUE = 576, 512
DTYPE = sized(torch.bfloat16, torch.float16)
pytestmark = pytest.mark.skipif(OP not in cases.FORWARD_OPS, reason="needs Triton")


def paged(queries):
    return cases.paged(PAGED, [queries, 1, 1], sized([3000, 0, 77], [70, 0, 5]))


@pytest.mark.parametrize(
    ("key", "value"), [(192, 128), (24, 80), (200, 24), *sized([(100, 72), (576, 40)], [])]
)
def test_values_of_another_size(key, value):
    q, k, v, bias = inputs(paged(2), (1, 2), DTYPE, head=key, value_head=value)
    check(OP.get_operator(2), q, k, v, bias)


@pytest.mark.parametrize(
    ("cache", "queries", "heads"),
    [("paged", 2, 16), ("batched", 1, 20), *sized([("paged", 4, 128), ("batched", 1, 16)], [])],
)
def test_latent_heads(cache, queries, heads):
    masked = paged(queries) if cache == "paged" else batched(None, 1, queries, sized(3000, 70))
    q, k, _, bias = inputs(masked, (1, heads), DTYPE, head=KEY)
    check(OP, q, k, k[..., :VALUE], bias, scale=192**-0.5)


@pytest.mark.parametrize("dtype", sized(caches.FORMATS.values(), [torch.float8_e4m3fn]), ids=str)
def test_a_float8_latent_cache(dtype):
    q, k, _, bias = inputs(paged(1), (1, 16), DTYPE, head=KEY)
    codes, scale, real = caches.coded(k, "row", dtype)
    codes, scale = caches.in_pages(codes), caches.in_pages(scale, "padded")
    out, lse = attend(OP, q, codes, codes[..., :VALUE], bias, k_scale=scale, v_scale=scale / 2)
    oracle.assert_accurate({"out": out, "lse": lse}, q, real, real[..., :VALUE] / 2, bias)


@pytest.mark.parametrize(("key", "value"), [(80, 64), (128, 96), *sized([(KEY, VALUE)], [])])
def test_one_plan_serves_a_value_inside_the_key_and_one_apart(key, value, monkeypatch):
    bound, bind = [], _plan.bind
    monkeypatch.setattr(_plan, "bind", lambda x, *rest: bound.append(x) or bind(x, *rest))
    q, k, other, _ = inputs(batched(batch=1, keys=sized(3001, 41)), (1, 3), DTYPE, head=key)
    for source in k, other, k, other:
        check(OP, q, k, source[..., :value])
    ways = [x.constants[0].shares_tiles for x in bound if x.name == "attend_to_pieces"]
    assert ways == [True, False]


def test_a_value_at_the_address_of_the_key_with_other_strides():
    q, k, _, _ = inputs(batched(batch=1, keys=40), (1, 2), DTYPE, head=80)
    check(OP, q, k, k.flatten()[: 40 * 64].view(1, 40, 1, 1, 64))
