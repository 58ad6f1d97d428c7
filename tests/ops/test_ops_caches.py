"""Every op on caches with a page axis, and on float8 caches. One that refuses a case skips it."""

import caches
import cases
import oracle
import pytest
import torch
from caches import FORMATS, PAGE, attend, check_float8, coded, in_pages
from cases import DEVICE
from decoding import use_fp8_of_amd
from gpu_on_cpu import SIMULATED_OPS
from simulated import every_op_or_its_simulation

import fmha
from fmha import attn_bias as ab

HALF = {"dtype": torch.float16, "heads": (2, 2)}


def declaring(*attributes):
    (_, ops), options = every_op_or_its_simulation.args, every_op_or_its_simulation.kwargs
    able = [op for op in ops if all(getattr(op[0], name) for name in attributes)]
    return pytest.mark.parametrize("op", able, **options)


with_page_axis = declaring("SUPPORTS_PAGE_AXIS")
with_float8 = declaring("SUPPORTS_FLOAT8_KV")


@with_page_axis
@pytest.mark.parametrize(
    ("paging", "page_size"),
    [("sliced", 16), ("heads-first", 48), ("padded", 5), ("rows-first", 16)],
)
def test_pages_of_any_stride_are_read_in_place(op, paging, page_size):
    q, k, v, mask = caches.paged(page_size).inputs(**HALF)
    pages = [in_pages(x, paging, page_size) for x in (k, v)]
    oracle.assert_accurate(attend(op[0], q, *pages, mask), q, k, v, mask)
    assert not fmha.explain(q, *pages, mask, op=op[0]).copies


@with_page_axis
def test_key_and_value_may_lie_differently_under_expanded_heads(op):
    q, k, v, mask = caches.paged(cls=ab.PagedBlockDiagonalGappyKeysMask).inputs(**HALF)
    pages = in_pages(k, "end-to-end"), in_pages(v, "padded")
    results = attend(op[0], q, *(x.expand(-1, -1, -1, 2, -1) for x in pages), mask, partial=True)
    oracle.assert_accurate(results, q, k, v, mask)


@with_page_axis
@pytest.mark.parametrize("kind", ["tensors", "ranges"])
def test_masks_count_the_rows_of_all_pages(op, kind):
    q, k, v, base = caches.paged().inputs(**HALF)
    queries, keys = q.shape[1], k.shape[1]
    if kind == "ranges":
        mask = ab.MaskedBias(cases.scattered_ranges(queries, 2, keys=keys), base=base)
    else:
        visible = torch.rand(queries, keys, device=DEVICE) < 0.7
        mask = ab.MaskedBias(visible, cases.randn(queries, keys, dtype=q.dtype), base=base)
    oracle.assert_accurate(attend(op[0], q, in_pages(k), in_pages(v), mask), q, k, v, mask)


@declaring("SUPPORTS_PAGE_AXIS", "SUPPORTS_QUANTIZED_KV")
@pytest.mark.parametrize("format", ["fp8", "fp8, only its words apart", "int4"])
def test_packed_formats_take_a_page_axis(op, format, monkeypatch):
    if op[0] in SIMULATED_OPS:
        use_fp8_of_amd(monkeypatch)
    q, k, v, mask = caches.paged().inputs(**HALF)
    k, v, words = k.nan_to_num(0, 0), v.nan_to_num(0, 0), None
    if format == "int4":
        codes = [fmha.quantize_int4(x) for x in (k, v)]
        real = [fmha.dequantize_int4(x, torch.float64) for x in codes]
    else:
        codes, words = zip(*map(fmha.quantize_fp8, (k, v)), strict=True)
        real = [fmha.dequantize_fp8(*x, torch.float64) for x in zip(codes, words, strict=True)]
        words = tuple(in_pages(x, "padded") for x in words)
    pages = [in_pages(x, "end-to-end" if "words" in format else "sliced") for x in codes]
    oracle.assert_accurate(attend(op[0], q, *pages, mask, fp8_scale_shift=words), q, *real, mask)


@cases.every_op
def test_gradients_reach_the_pages(op):
    q, k, v, mask = caches.paged().inputs(heads=(2, 2))
    grad_out = cases.randn(*q.shape)
    results = cases.run(op, q, in_pages(k), in_pages(v, "heads-first"), mask, grad_out)
    assert results["dk"].shape == results["dv"].shape == in_pages(k).shape
    results.update({name: results[name].flatten(0, 1)[None] for name in ("dk", "dv")})
    oracle.assert_accurate(results, q, k, v, mask, grad_out)


@with_page_axis
def test_latent_attention_on_pages(op):
    q, k, _, mask = caches.paged().inputs(dtype=torch.float16, heads=(1, 16), head=576)
    pages, scale = in_pages(k, "padded"), 192**-0.5
    results = attend(op[0], q, pages, pages[..., :512], mask, scale=scale)
    oracle.assert_accurate(results, q, k, k[..., :512], mask, scale=scale)


@with_float8
@pytest.mark.parametrize(
    ("format", "form", "paging"),
    [
        ("e4m3fn", "row", "sliced"),
        ("e4m3fn", "absent", None),
        ("e4m3fn", "head", "heads-first"),
        ("e4m3fnuz", "tensor", "end-to-end"),
        ("e5m2", "number", "padded"),
    ],
)
def test_float8_pages(op, format, form, paging):
    check_float8(op[0], *caches.paged().inputs(**HALF), form, FORMATS[format], paging)


@with_float8
@pytest.mark.parametrize("layout", ["batched", "packed", "padded", "gappy"])
def test_float8_in_any_layout(op, layout):
    lengths = caches.Q_LENGTHS, caches.K_LENGTHS
    window = ab.LowerTriangularFromBottomRightLocalAttentionMask(21)
    masked = {
        "batched": lambda: cases.Masked(window, 2, 2, 70),
        "packed": lambda: cases.packed(ab.BlockDiagonalMask, *lengths),
        "padded": lambda: cases.padded(ab.BlockDiagonalCausalWithOffsetPaddedKeysMask, *lengths),
        "gappy": lambda: cases.gappy(ab.BlockDiagonalGappyKeysMask, *lengths),
    }[layout]()
    q, k, v, mask = masked.inputs(**HALF)
    if layout == "batched":
        k[:, :48] = v[:, :48] = torch.nan  # Behind the window.
    check_float8(op[0], q, k, v, mask, partial=layout == "gappy")


@with_float8
def test_float8_scores_are_scaled_before_the_modifiers(op):
    slopes, sinks = (torch.rand(2, 2, device=DEVICE) for _ in range(2))
    modifiers = {"softcap": 1.5, "alibi_slopes": slopes / 8, "sinks": sinks}
    check_float8(op[0], *caches.paged().inputs(**HALF), scale=0.3, **modifiers)


@with_float8
def test_float8_values_have_a_head_size_of_their_own(op):
    inputs = caches.paged().inputs(**HALF, head=64, value_head=32)
    check_float8(op[0], *inputs, paging="sliced")


@with_float8
def test_scales_may_be_zero_or_negative_and_differ_by_page(op):
    q, k, v, mask = caches.paged().inputs(**HALF)
    keys, values = (in_pages(coded(x, "absent").codes, "end-to-end") for x in (k, v))
    by_head = torch.tensor([-0.5, 0.0], device=DEVICE)
    by_page = torch.randn(len(values), 1, 1, 1, device=DEVICE)
    results = attend(op[0], q, keys, values, mask, k_scale=by_head, v_scale=by_page)
    real = keys.double() * by_head[:, None, None], values.double() * by_page[..., None]
    oracle.assert_accurate(results, q, *(x.flatten(0, 1)[None] for x in real), mask)


@with_float8
def test_a_warm_call_reads_its_own_scales(op):
    q, k, v, mask = caches.paged().inputs(**HALF)
    keys, values = coded(k, "absent"), coded(v, "absent")
    held = torch.empty((), device=DEVICE)
    for number in 0.5, 0.125:
        scales = {"k_scale": number, "v_scale": held.fill_(3 * number)}
        results = attend(op[0], q, keys.codes, values.codes, mask, **scales)
        oracle.assert_accurate(results, q, keys.real * number, values.real * 3 * number, mask)


@with_float8
@pytest.mark.parametrize("form", ["row", "head", "absent"])
def test_a_float8_cache_may_grow(op, form):
    q, k, v = cases.qkv(1, 1, 288, **HALF)
    keys, values = coded(k, form), coded(v, form)
    for length in 257, 270:
        codes, real = ([x[i][:, :length] for x in (keys, values)] for i in (0, 2))
        scales = [x.scale[:, :length] if form == "row" else x.scale for x in (keys, values)]
        results = attend(op[0], q, *codes, k_scale=scales[0], v_scale=scales[1])
        oracle.assert_accurate(results, q, *real)
    if form == "row":
        longer = [x.codes[:, :280] for x in (keys, values)]
        with pytest.raises(ValueError, match="axis 1"):
            fmha.memory_efficient_attention_forward_requires_grad(
                q, *longer, k_scale=scales[0], v_scale=scales[1], op=op[0]
            )


@pytest.mark.gpu
@with_page_axis
@pytest.mark.parametrize("format", [None, "e4m3fn"])
@pytest.mark.parametrize("page", ["negative", "one past", "far"])
def test_a_bad_page_spoils_its_sequence_alone(op, format, page):
    q, k, v, mask = caches.paged().inputs(**HALF)
    pages, scales = [in_pages(k), in_pages(v)], {}
    if format is not None:
        keys, values = coded(k), coded(v)
        pages = [in_pages(keys.codes), in_pages(values.codes)]
        scales = {"k_scale": in_pages(keys.scale), "v_scale": in_pages(values.scale)}
    before = attend(op[0], q, *pages, mask, **scales)
    mask.block_tables[2, 1] = {"negative": -1, "one past": len(pages[0]), "far": 2**31 - 1}[page]
    after = attend(op[0], q, *pages, mask, **scales)
    is_spoilt = torch.zeros(q.shape[1], dtype=torch.bool, device=DEVICE)
    is_spoilt[sum(caches.Q_LENGTHS[:2]) : sum(caches.Q_LENGTHS[:3])] = True
    assert after["out"][:, is_spoilt].isnan().all() and after["lse"][..., is_spoilt].isnan().all()
    torch.testing.assert_close(
        after["out"][:, ~is_spoilt], before["out"][:, ~is_spoilt], atol=2e-3, rtol=2e-3
    )


@pytest.mark.gpu
@with_page_axis
@pytest.mark.parametrize("format", [None, "e4m3fn"])
@pytest.mark.parametrize("queries", [1, 130])
def test_pages_past_two_to_the_31_elements(op, format, queries, one_at_a_time):
    count, used, size = 2**20 + 64, 24, cases.HEAD
    dtype = torch.float16 if format is None else FORMATS[format]
    whole = torch.empty(count, 2, PAGE, 2, 1, size, dtype=dtype, device=DEVICE)
    assert whole[:, 0].numel() > 2**31
    q, k, v = cases.qkv(1, 2 * queries, used * PAGE, **HALF)
    k, v = k.to(dtype), v.to(dtype)
    half = used // 2
    for part, x in enumerate((k, v)):
        pages = in_pages(x, "end-to-end")
        whole[:half, part], whole[-half:, part] = pages[:half], pages[half:]
    table = torch.randperm(used, device=DEVICE).int().view(2, half)
    lengths = [queries] * 2, [half * PAGE, half * PAGE - 21]
    far = caches.PAGED.from_seqlens(*lengths, table + (table >= half) * (count - used), PAGE)
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    results = attend(op[0], q, whole[:, 0], whole[:, 1], far)
    assert torch.cuda.max_memory_allocated() - allocated < 2**29
    near = caches.PAGED.from_seqlens(*lengths, table, PAGE)
    oracle.assert_accurate(results, q, k.double(), v.double(), near)


@pytest.mark.gpu
@with_float8
def test_a_graph_reads_scales_in_place_and_keeps_its_numbers(op, monkeypatch):
    if op[0] is fmha.reference.FwOp:
        pytest.skip("reads its lengths on the host")
    monkeypatch.setattr(fmha._spec.constants, "_CAPACITY", 4)
    q, k, v, mask = caches.paged().inputs(**HALF)
    keys, values = coded(k, "head"), coded(v, "absent")
    arguments = q, in_pages(keys.codes), in_pages(values.codes), mask
    options = {"k_scale": keys.scale, "v_scale": 0.375}
    attend(op[0], *arguments, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fmha.memory_efficient_attention(*arguments, **options, op=op[0])
        unscaled = fmha.memory_efficient_attention(*arguments, k_scale=keys.scale, op=op[0])
    for number in range(20):
        fmha.memory_efficient_attention(*arguments, k_scale=number, v_scale=-number, op=op[0])
    keys.scale.mul_(0.5)
    graph.replay()
    oracle.assert_accurate({"out": out}, q, keys.real * 0.5, values.real * 0.375, mask)
    oracle.assert_accurate({"out": unscaled}, q, keys.real * 0.5, values.real, mask)
