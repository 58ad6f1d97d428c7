"""Every forward op on float8 inputs, and those with FP8 products on wider ones too.

Widening is the same for all the ops that need it, so one of them gets the whole matrix.
"""

import caches
import cases
import float8
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, LAYOUTS, MASKS, M, N, qkv, randn, sized
from float8 import CODES, StandIn

import fmha
from fmha import attn_bias as ab


def _each(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.NAME)


_WITH_FP8 = cases.FLOAT8_OPS or [StandIn]
fp8_ops, both_ways = _each(_WITH_FP8), _each([*_WITH_FP8, fmha.portable.FwOp])
GROUPED = (2, 3)
HEAD_SIZES = [(64, 64), (128, 128), (256, 256), (192, 128)]
FORMS = ["absent", "number", "tensor", "head", "batch", 64, 128, 256, 48, "row"]
EVERY_MASK = MASKS | {"bool": lambda: cases.Masked(cases.patchwork(2, 1, 1, M, N), 2, M, N)}
MODIFIERS = {
    "softcap": lambda: {"softcap": 2.0},
    "sinks": lambda: {"sinks": 3 + randn(*GROUPED, dtype=torch.float32)},
    "negative scale": lambda: {"scale": -0.1},
    "zero scale": lambda: {"scale": 0.0},
}


def _inputs(mask, **options):
    q, k, v, bias = EVERY_MASK[mask]().inputs(**options)
    if mask == "KeyRangeMask" and q.ndim == 5:  # Its ranges are for each head of rank 4.
        q, k, v = q[:, :, :, 0], k[:, :, :, 0], v[:, :, :, 0]
    return q, k, v, bias


@_each(cases.FORWARD_OPS)
@pytest.mark.parametrize("layout", ["batched", "paged"])
def test_every_op_takes_float8_inputs(op, layout):
    masked = cases.Masked(CAUSAL, 2, *sized((200, 200), (20, 20)))
    inputs = (masked if layout == "batched" else caches.paged()).inputs(heads=(2, 2))
    float8.check(op, *inputs, sized(64, 8) if layout == "batched" else "head")


@both_ways
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bias", [None, CAUSAL], ids=["full", "causal"])
def test_every_form_of_scale(op, form, bias):
    """The last block of each size is ragged."""
    float8.check(op, *qkv(2, sized(391, 70), sized(530, 270), GROUPED), bias, form)


@both_ways
@pytest.mark.parametrize(
    "forms", [("row", "head", 128), (64, "row", "tensor"), ("absent", 128, "row")], ids=str
)
def test_each_tensor_has_a_form_of_its_own(op, forms):
    float8.check(op, *qkv(2, M, sized(530, 140), GROUPED), CAUSAL, forms)


@both_ways
@pytest.mark.parametrize("form", ["head", "batch", 64, 128, "row"])
def test_scales_may_be_zero_or_negative(op, form):
    float8.check(op, *qkv(2, M, sized(530, 140), (5,)), CAUSAL, form, is_signed=True)


@both_ways
@pytest.mark.parametrize("mask", EVERY_MASK)
@pytest.mark.parametrize("form", ["head", "row"])
def test_every_mask(op, mask, form):
    """Key rows that no sequence owns hold NaN, as do their own scales."""
    with torch.no_grad():
        float8.check(op, *_inputs(mask, heads=GROUPED), form)


@both_ways
@pytest.mark.parametrize("layout", ["packed", "padded", "gappy"])
@pytest.mark.parametrize("block", [64, 128])
def test_blocks_count_the_rows_of_the_tensor_and_not_of_a_sequence(op, layout, block):
    float8.check(op, *LAYOUTS[layout]().inputs(heads=GROUPED), block)


@both_ways
@pytest.mark.parametrize("paging", caches.PAGINGS)
@pytest.mark.parametrize("form", ["head", "page", "row"])
def test_a_cache_with_a_page_axis(op, paging, form):
    q, k, v, mask = LAYOUTS["paged"]().inputs(heads=GROUPED)
    own = caches.PAGE if form == "page" else form
    (q, k, v), scales, real = float8.Call.of(q, k, v, ("row", own, own))
    for name in ("k_scale", "v_scale") if form != "head" else ():
        by_page = scales[name].transpose(0, 1)
        scales[name] = by_page if form == "page" else caches.in_pages(scales[name], paging)
    pages = (caches.in_pages(x, paging) for x in (k, v))
    results = caches.attend(op, q, *pages, mask, **scales | {"scale_block": None})
    float8.assert_accurate(op, results, real, mask)


@both_ways
@pytest.mark.parametrize("sizes", [*HEAD_SIZES, (80, 80)], ids=str)
@pytest.mark.parametrize("layout", ["batched", "packed", "paged"])
def test_head_sizes(op, sizes, layout):
    inputs = LAYOUTS[layout]().inputs(head=sizes[0], value_head=sizes[1])
    float8.check(op, *inputs, 128 if layout == "batched" else "head")


@both_ways
@pytest.mark.parametrize("modifier", MODIFIERS)
@pytest.mark.parametrize("layout", ["batched", "paged"])
def test_modifiers(op, modifier, layout):
    inputs = LAYOUTS[layout]().inputs(heads=GROUPED)
    float8.check(op, *inputs, "row" if layout == "paged" else 64, **MODIFIERS[modifier]())


@both_ways
@pytest.mark.parametrize("heads", ["none", "plain", "expanded", "expanded in a group", "distinct"])
def test_every_arrangement_of_heads(op, heads):
    q, k, v = qkv(2, M, N, {"none": (), "plain": (3,), "expanded": (3,)}.get(heads, GROUPED))
    if heads == "expanded":
        k, v = k[:, :, :1], v[:, :, :1]
    elif heads == "distinct":
        k, v = (randn(2, N, *GROUPED, cases.HEAD) for _ in "kv")
    (q, k, v), scales, real = float8.Call.of(q, k, v, 64)
    k, v = (x.expand(2, N, *q.shape[2:]) for x in (k, v))
    float8.assert_accurate(op, caches.attend(op, q, k, v, CAUSAL, **scales), real, CAUSAL)


@both_ways
@pytest.mark.parametrize("view", cases.VIEWS)
def test_any_strides(op, view):
    call = float8.Call.of(*qkv(2, M, N), "tensor")
    wide = [cases.VIEWS[view](x.float()) for x in call.codes]
    codes = [_as_codes(x) for x in wide]
    real = [x.double() * call.scales[f"{n}_scale"] for n, x in zip("qkv", wide, strict=True)]
    float8.assert_accurate(op, caches.attend(op, *codes, CAUSAL, **call.scales), real, CAUSAL)


def _as_codes(x):
    """With the same strides and offset."""
    stored = x.new_empty(0).set_(x.untyped_storage()).to(CODES)
    return stored.as_strided(x.shape, x.stride(), x.storage_offset())


@both_ways
@pytest.mark.parametrize("lengths", [(1, 1), (1, 700), (300, 1), (63, 65), (129, 257)], ids=str)
def test_lengths(op, lengths):
    bias = ab.LowerTriangularFromBottomRightMask()
    float8.check(op, *qkv(2, *lengths, GROUPED), bias, 64)


@both_ways
@pytest.mark.parametrize(
    "options",
    [{"partial": True}, *({"output_dtype": x} for x in (torch.float16, torch.float32))],
    ids=["partial", "float16", "float32"],
)
def test_output_dtypes(op, options):
    float8.check(op, *qkv(2, M, N, GROUPED), CAUSAL, **options)


@pytest.mark.parametrize("dtype", ["e4m3fnuz", "e5m2"])
@pytest.mark.parametrize("layout", ["batched", "paged"])
def test_the_other_formats_are_widened(dtype, layout):
    *inputs, bias = LAYOUTS[layout]().inputs()
    call = float8.Call.of(*inputs, "head", caches.FORMATS[dtype])
    decision = fmha.explain(*call.codes, bias, **call.scales)
    assert "widened" in decision.without_fp8
    out = fmha.memory_efficient_attention(*call.codes, bias, **call.scales)
    float8.assert_accurate(decision.forward, {"out": out}, call.real, bias)


@both_ways
@pytest.mark.parametrize("where", ["q", "k", "v", "q_scale", "k_scale", "v_scale"])
def test_nan_is_not_hidden(op, where):
    codes, scales, _ = float8.Call.of(*qkv(2, M, N), "row")
    given = dict(zip("qkv", codes, strict=True)) | scales
    given[where][0, 5, 1] = torch.tensor(torch.nan, device=DEVICE).to(given[where].dtype)
    out = caches.attend(op, *codes, **scales)["out"]
    assert out[0, 5, 1].isnan().all() and out[1].isfinite().all() and out[0, :, 0].isfinite().all()


def _check_lowered(op, q, k, v, bias=None, **options):
    results = caches.attend(op, q, k, v, bias, precision="fp8", **options)
    assert results["out"].dtype == q.dtype
    alone = fmha.memory_efficient_attention(q, k, v, bias, precision="fp8", **options, op=op)
    for each in results, {"out": alone}:
        float8.assert_accurate(op, each, (q, k, v), bias, dtype=q.dtype, **options)


def _check_gradients(op, q, k, v, bias=None, grad_lse=None, **options):
    """They are held to the standard of the inputs' dtype."""
    grad_out = randn(*q.shape[:-1], v.shape[-1], dtype=q.dtype)
    results = cases.run((op, None), q, k, v, bias, grad_out, grad_lse, precision="fp8", **options)
    gradients = {name: x for name, x in results.items() if name.startswith("d")}
    inputs = q, k, v, bias, grad_out
    inherited = oracle.rounding_of_saved_results(*inputs, **options)
    oracle.assert_accurate(gradients, *inputs, grad_lse, inherited=inherited, **options)


@fp8_ops
@pytest.mark.parametrize("mask", EVERY_MASK)
def test_precision_with_every_mask(op, mask):
    with torch.no_grad():
        _check_lowered(op, *_inputs(mask, heads=GROUPED))


@fp8_ops
@pytest.mark.parametrize("sizes", HEAD_SIZES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_precision_with_each_head_size(op, sizes, dtype):
    _check_lowered(op, *qkv(2, M, N, (2,), *sizes, dtype), CAUSAL)


@fp8_ops
@pytest.mark.parametrize("modifier", MODIFIERS)
def test_precision_with_modifiers_and_keys_far_from_zero(op, modifier):
    """Taking out the keys' mean shifts a row's scores, which a cap, a sink and the LSE all see."""
    q, k, v = qkv(2, M, N, GROUPED)
    _check_lowered(op, q, k + 0.5, v, CAUSAL, **MODIFIERS[modifier]())


@fp8_ops
@pytest.mark.parametrize("layout", ["batched", "padded", "paged"])
def test_precision_over_a_float8_cache(op, layout):
    q, k, v, bias = LAYOUTS[layout]().inputs(heads=GROUPED)
    keys, values = caches.coded(k, "head"), caches.coded(v, "head")
    options = {"k_scale": keys.scale, "v_scale": values.scale, "precision": "fp8"}
    results = caches.attend(op, q, keys.codes, values.codes, bias, **options)
    float8.assert_accurate(op, results, (q, keys.real, values.real), bias, dtype=q.dtype)


@fp8_ops
@pytest.mark.parametrize("mask", ["none", "BlockDiagonalCausalMask", "TileMask", "bool"])
def test_the_gradients_are_not_lowered(op, mask):
    _check_gradients(op, *_inputs(mask, heads=GROUPED))


@fp8_ops
def test_the_gradients_of_large_scores_sinks_and_the_lse(op):
    """With the LSE of FP8 products, the backward's weights would be off by whole factors."""
    q, k, v = qkv(2, M, N, GROUPED)
    sinks = (8 + randn(*GROUPED, dtype=torch.float32)).requires_grad_()
    _check_gradients(op, 4 * q, k, v, CAUSAL, sinks=sinks)
    _check_gradients(op, 4 * q, k, v, CAUSAL, randn(2, *GROUPED, M))
