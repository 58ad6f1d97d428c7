"""The split-K ops on float8 caches, at the ends of the ranges of codes and scales.

They multiply in float16, which holds neither every scale nor every query.
"""

import caches
import cases
import oracle
import pytest
import torch
from caches import FORMATS, coded
from cases import DEVICE, HEAD, sized
from decoding import LONG, attend, batched, every_split_k_op, inputs

from fmha import attn_bias as ab

every_dtype = pytest.mark.parametrize("dtype", FORMATS.values(), ids=FORMATS)


@every_split_k_op
@every_dtype
@pytest.mark.parametrize("side", ["key", "value"])
def test_every_code_is_widened_exactly(op, dtype, side):
    """A sequence has one key, so its LSE shows a code of the key, and its output the value."""
    codes = torch.arange(256, device=DEVICE).byte().view(dtype)
    real = codes.float()
    if side == "value":
        v = codes.view(1, 1, -1, HEAD)
        q, k = torch.zeros_like(v, dtype=torch.float16), torch.zeros_like(v)
        out, _ = attend(op, q, k, v, partial=True)
        torch.testing.assert_close(out.flatten(), real, atol=0, rtol=1e-6, equal_nan=True)
    else:
        k = codes[real.isfinite()].view(torch.uint8)
        k = torch.nn.functional.pad(k, (0, 256 - len(k))).view(dtype).view(1, 1, -1, HEAD)
        q = torch.eye(HEAD, dtype=torch.float16, device=DEVICE)[None, :, None]
        _, lse = attend(op, q.expand(-1, -1, k.shape[2], -1), k, k, scale=1.0)
        torch.testing.assert_close(lse.flatten(), k.float().flatten(), atol=0, rtol=1e-6)


@every_split_k_op
@every_dtype
def test_a_nan_in_a_key_or_a_scale_is_not_hidden(op, dtype):
    q, k, v, _ = inputs(batched(batch=1, keys=70), heads=(5,))
    keys, values = coded(k, "row", dtype), coded(v, "row", dtype)
    nan = torch.tensor(torch.nan).to(dtype).view(torch.uint8).item()
    keys.codes.view(torch.uint8)[0, 33, 0, 2] = nan
    keys.codes.view(torch.uint8)[0, 69, 1, 5] = nan | 0x80
    keys.scale[0, 7, 2] = values.scale[0, 7, 3] = torch.nan
    out, _ = attend(op, q, keys.codes, values.codes, k_scale=keys.scale, v_scale=values.scale)
    assert out[0, 0, :4].isnan().all() and out[0, 0, 4].isfinite().all()


@every_split_k_op
@pytest.mark.parametrize("splits", [None, 1])
def test_each_row_is_accurate_whatever_the_scales_of_other_keys(op, splits):
    """Each query sees a window of keys. Their scales rise by 1e20 and fall again, and the codes
    span their range."""
    queries, window = sized(200, 48), 3
    mask = ab.LowerTriangularFromBottomRightLocalAttentionMask(window)
    q, k, v, _ = inputs(batched(batch=1, queries=queries, keys=queries), heads=(1,))
    decades = 10 - 20 * torch.linspace(-1, 1, queries, device=DEVICE).abs().view(1, -1, 1)
    k_scale, v_scale = 10 ** (-4 + torch.rand_like(decades) / 4), 10**decades
    k, v = ((x.float() * 1e4).clamp(-57344, 57344).to(torch.float8_e5m2) for x in (k, v))
    scales = {"k_scale": k_scale, "v_scale": v_scale}
    out, _ = attend(op.get_operator(splits), q, k, v, mask, partial=True, **scales)
    k, v = k.double() * k_scale[..., None], v.double() * v_scale[..., None]
    expected, _ = oracle.attention(q.double(), k, v, mask)
    sizes, _ = oracle.attention(q.double(), k, v.abs(), mask)
    bound = torch.finfo(torch.float16).eps * sizes.amax(-1, keepdim=True)
    assert ((out - expected).abs() <= bound).all()


@every_split_k_op
@pytest.mark.parametrize("place", [0, -1])
def test_a_huge_value_of_no_weight_does_not_drown_the_others(op, place):
    q, k, v, _ = inputs(batched(batch=1), heads=(1,))
    q, k[:, place] = q.abs(), -16
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    v_scale = torch.full((1, LONG, 1), 1e-6, device=DEVICE)
    v_scale[:, place] = 1e4
    out, _ = attend(op, q, k, v, partial=True, v_scale=v_scale)
    real = v.double() * v_scale[..., None] * 1e6
    oracle.assert_accurate({"out": out * 1e6}, q, k.double(), real)


@every_split_k_op
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bfloat16_queries_beyond_float16(op, size):
    q, k, v, _ = inputs(batched(keys=70), dtype=torch.bfloat16)
    keys, values = coded(k, "row"), coded(v, "head")
    scales = {"k_scale": keys.scale / size, "v_scale": values.scale * size}
    out, lse = attend(op, q * size, keys.codes, values.codes, **scales)
    real = keys.real / size, values.real * size
    oracle.assert_accurate({"out": out, "lse": lse}, q * size, *real)


@every_split_k_op
def test_prefill(op):
    masked = cases.paged(caches.PAGED, *sized(([700, 1, 130], [900, 77, 130]), ([40, 1], [45, 20])))
    caches.check_float8(op, *inputs(masked, heads=(1, 2)), paging="sliced")


@pytest.mark.gpu
@every_split_k_op
@every_dtype
@pytest.mark.parametrize("head", [32, 80, 128, 256])
def test_head_sizes(op, dtype, head):
    masked = cases.paged(caches.PAGED, [2, 1], [3000, 77])
    caches.check_float8(
        op, *inputs(masked, dtype=torch.bfloat16, head=head), "row", dtype, "padded"
    )
