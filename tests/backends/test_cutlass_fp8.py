"""What the registry's tests cannot know about the FP8 kernel: long rows, levels and its code.

Without Hopper, its own source runs on simulated warps, whose FP8 sums keep as few bits.
"""

import re
from unittest import mock

import caches
import cases
import float8
import pytest
import torch
import warps_on_cpu
from cases import CAUSAL, DEVICE, LAYOUTS, qkv, sized
from float8 import CODES
from test_cutlass import built, disassembled

import fmha
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass_fp8 import _forward
from fmha.backends.cutlass_fp8._variants import Variant
from fmha.native import _cache

ON_HOPPER = fmha.cutlass_fp8.FwOp in cases.FLOAT8_OPS
OP = fmha.cutlass_fp8.FwOp if ON_HOPPER else warps_on_cpu.simulated_fp8()
SIZES = sized([64, 128, 256], [64])
LONG = sized(2**17, 2**13)
on_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU and nvcc")
runs = pytest.mark.skipif(cases.ON_GPU and not ON_HOPPER, reason="needs Hopper, or no GPU")


@pytest.fixture
def unsplit(monkeypatch):
    """Splits would shorten the rows."""
    monkeypatch.setattr(_forward, "MOST_SPLITS", 1)


def codes(*shape, mean=0.0):
    return (mean + torch.randn(1, shape[0], 1, shape[1])).to(DEVICE).to(CODES)


def relative_errors(q, k, v, **scales):
    """The larger L2 error of the kernels with and without an LSE, and the LSE's largest error."""

    def real(x, name):
        scale = torch.as_tensor(scales.get(name, 1.0), dtype=torch.float64, device=DEVICE)
        if scale.ndim:
            scale = scale.repeat_interleave(scales.get("scale_block", 1), 1)[0, : x.shape[1]]
        return x[0, :, 0].double() * scale

    scores = real(q, "q_scale") @ real(k, "k_scale").T * q.shape[-1] ** -0.5
    exact = scores.softmax(-1) @ real(v, "v_scale")
    out, lse = fmha.memory_efficient_attention_partial(q, k, v, op=OP, **scales)
    alone = fmha.memory_efficient_attention(q, k, v, op=OP, output_dtype=out.dtype, **scales)
    errors = torch.stack([(x[0, :, 0] - exact).norm() / exact.norm() for x in (out, alone)])
    return errors.max().item(), (lse.flatten() - scores.logsumexp(-1)).abs().max().item()


def with_scores(profile, size, rows=16):
    """Queries and keys whose scores are about `profile`, which lies on a column of its own."""
    q, k = codes(rows, size).float(), codes(len(profile), size).float()
    unit = max(profile.abs().max().item() / 256, 1 / 64)
    q[..., 0], k[0, :, 0, 0] = 256, profile / unit
    q[..., 1:] /= 16
    return q.to(CODES), k.to(CODES), {"q_scale": unit * size**0.5 / 256}


@runs
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("mean", [0.0, 1.0, -8.0])
def test_a_long_row_does_not_drift(size, mean, unsplit):
    """Summed in the tensor cores alone, values of one sign lose an eighth at 8k keys."""
    q, k, v = codes(16, size), codes(LONG, size), codes(LONG, size, mean=mean)
    error, lse_error = relative_errors(q, k, v)
    assert error < (0.004 if mean else 0.03) and lse_error < 2e-3


@runs
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("peak", [0, -1], ids=["first", "last"])
def test_many_small_weights_count_beside_one_large(size, peak, unsplit):
    """Each is below what e4m3 holds beside the peak's. Only they have values.

    Those in the peak's own tile are lost.
    """
    profile = torch.zeros(2 * LONG)
    profile[peak] = 12.5
    q, k, scales = with_scores(profile, size)
    v = codes(2 * LONG, size, mean=2.0).float()
    v[:, peak] = 0
    error, lse_error = relative_errors(q, k, v.to(CODES), **scales)
    assert error < 0.01 + 256 / len(profile) and lse_error < 0.01


KEYS = 2500
PROFILES = {
    "rising": lambda x: 300 * x,
    "falling": lambda x: -300 * x,
    "negative": lambda x: -200 + 0 * x,
    "steps": lambda x: 40 * (x * 9).floor().remainder(3),
    "late sink": lambda x: 90.0 * (x == 0),
    "huge": lambda x: 2.0**24 * (x * 7).floor().remainder(4),
    "hugely negative": lambda x: -(2.0**24) * (1 + (x * 7).floor().remainder(4)),
}


@runs
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("profile", PROFILES)
def test_levels_follow_the_scores(size, profile, unsplit):
    scores = PROFILES[profile](torch.arange(KEYS) / KEYS)
    q, k, scales = with_scores(scores, size)
    q = q.float().index_fill(3, torch.arange(1, size, device=DEVICE), 0).to(CODES)  # Exact sums.
    error, lse_error = relative_errors(q, k, codes(KEYS, size, mean=1.0), **scales)
    assert error < 0.025 and lse_error < 1e-3 + 1e-6 * scores.abs().max()


@runs
@pytest.mark.parametrize("spread", [3.0, 10.0])
def test_peaked_rows_are_no_less_accurate(spread, unsplit):
    q, k, v = codes(64, 64), codes(KEYS, 64), codes(KEYS, 64)
    assert relative_errors(q, k, v, q_scale=spread)[0] < 0.02


@runs
def test_logarithmic_codes_are_unbiased():
    """Each column of the output is the weight of every 64th key, over many small differences."""
    q, k, v = codes(256, 64), codes(1024, 64), torch.eye(64, device=DEVICE).repeat(16, 1)
    out = fmha.memory_efficient_attention(
        q, k, v[None, :, None].to(CODES), op=OP, output_dtype=torch.float32
    )
    exact = (q[0, :, 0].double() @ k[0, :, 0].double().T / 8).softmax(-1) @ v.double()
    assert (out[0, :, 0].sum(0) / exact.sum(0) - 1).abs().max() < 0.005


@runs
@pytest.mark.parametrize("where", [0, 1, 2], ids=list("qkv"))
@pytest.mark.parametrize("row", [3, 20, 40, 60])
def test_logarithmic_codes_hide_no_nan(where, row):
    inputs = [codes(70, 64) for _ in "qkv"]
    inputs[where].view(torch.uint8)[0, row, 0, 9] = 0x7F
    assert fmha.memory_efficient_attention(*inputs, op=OP)[0, row, 0, 9].isnan()


@runs
@pytest.mark.parametrize("block", [1, 128])
@pytest.mark.parametrize("spread", [1.0, 30.0])
def test_scales_of_values_may_differ_by_any_factor(block, spread, unsplit):
    """The largest are those of keys with no weight, so the others must not be lost beside them."""
    keys = sized(9000, 4500)  # More tiles than a warp notes the scales of.
    blocks = -(-keys // block)
    is_ignored = torch.arange(blocks) % 3 == 1
    scales = torch.exp2(spread * torch.rand(blocks) + 2 * spread * is_ignored - 40)
    scales[torch.arange(blocks) % 7 == 2] *= -1
    scales[torch.arange(blocks) % 11 == 3] = 0
    q, k, by_query = with_scores(-100.0 * is_ignored.repeat_interleave(block)[:keys], 64)
    options = {"v_scale": scales.view(1, -1, 1).to(DEVICE), "scale_block": block, **by_query}
    assert relative_errors(q, k, codes(keys, 64), **options)[0] < 0.035


@runs
@pytest.mark.parametrize("size", sized([64, 128, 256], [64, 256]))
def test_each_key_gets_its_own_scales(size, unsplit):
    """Of either sign or zero, over more tiles than there are stages, and in a masked last one."""
    keys = 6 * 128 + 37
    k_scale, v_scale = torch.randn(2, 1, keys, 1, device=DEVICE)
    k_scale[:, ::5] = 0
    q, k, v = codes(20, size), codes(keys, size), codes(keys, size)
    error, lse_error = relative_errors(q, k, v, k_scale=k_scale, v_scale=v_scale)
    assert error < 0.03 and lse_error < 0.01


@runs
@pytest.mark.parametrize("form", ["head", 128, "row"])
def test_split_keys_merge(form, monkeypatch):
    monkeypatch.setattr(_forward, "piece_rows", spy := mock.Mock(wraps=_forward.piece_rows))
    sinks = cases.randn(1, 3, dtype=torch.float32) + 8
    float8.check(OP, *qkv(1, 5, 4500, (1, 3), 64), form=form, sinks=sinks)
    assert spy.call_args.args[1] > 1


@runs
@pytest.mark.parametrize("layout", ["batched", "packed", "paged"])
@pytest.mark.parametrize("form", ["head", "row"])
def test_layouts(layout, form):
    float8.check(OP, *LAYOUTS[layout]().inputs(heads=(1, 2), head=64), form)


@runs
def test_the_quantizer_and_the_kernel_agree_on_packed_blocks():
    lengths = [40, 0, 1, 30], [900, 9, 0, 500]
    q, k, v, bias = cases.packed(fmha.attn_bias.BlockDiagonalMask, *lengths).inputs(
        heads=(1, 2), head=64, dtype=torch.bfloat16
    )
    v = v * torch.linspace(0, -12, v.shape[1], device=DEVICE).exp2().view(-1, 1, 1, 1).to(v)
    k, bias = k + 0.5, bias.with_window(700, 0)
    results = caches.attend(OP, q, k, v, bias, precision="fp8")
    float8.assert_accurate(OP, results, (q, k, v), bias, dtype=q.dtype)


@runs
def test_a_shared_prefix_and_a_bad_page():
    q_lengths, k_lengths = [1, 20, 0, 3, 2], [300, 700, 9, 270, 20]
    q, k, v, bias = cases.paged(caches.PAGED, q_lengths, k_lengths, 16).inputs(
        heads=(1, 3), head=64
    )
    bias.block_tables[[1, 3], :12] = bias.block_tables[0, :12].clone()
    mask = bias.with_shared_prefix(12 * 16)
    float8.check(OP, q, k, v, mask)
    if ON_HOPPER:  # On a CPU the call checks the pages itself.
        call = float8.Call.of(q, k, v, "row")
        mask.block_tables[4, 0] = 10**6
        out = fmha.memory_efficient_attention(*call.codes, mask, **call.scales, op=OP)
        assert out[:, -2:].isnan().all() and out[:, :-2].isfinite().all()


@on_hopper
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_graph_replays_with_other_lengths(precision):
    """A broken sequence gives NaN, and rows after the last one zeros."""
    q, k, v = qkv(1, 2000, 2000, (2, 2), 128, dtype=torch.bfloat16)
    inputs = (q, k, v) if precision else [x.to(CODES) for x in (q, k, v)]
    starts = torch.tensor([0, 500, 1000, 1500, 2000], dtype=torch.int32, device=DEVICE)
    mask = fmha.attn_bias.BlockDiagonalCausalMask.from_cu_seqlens(starts, max_seqlen_q=1500)

    def attend(mask, rows=slice(None)):
        given = [x[:, rows] for x in inputs]
        return fmha.memory_efficient_attention(*given, mask, precision=precision, op=OP).float()

    attend(mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attend(mask)
    starts.copy_(torch.tensor([0, 1300, 10**6, 1700, 1900]))
    graph.replay()
    for rows in slice(0, 1300), slice(1700, 1900):
        exact = fmha.memory_efficient_attention(*(x[:, rows].float() for x in inputs), CAUSAL)
        assert (out[:, rows] - exact).norm() < OP.ERROR_L2[inputs[0].dtype] * exact.norm()
    assert out[:, 1300:1700].isnan().all() and not out[:, 1900:].any()


@on_hopper
@pytest.mark.parametrize("size", [64, 128, 256])
def test_a_hundred_calls_give_the_same_bits(size):
    inputs = [x.to(CODES) for x in qkv(3, 3000, 3000, (8,), size)]
    first = fmha.memory_efficient_attention(*inputs, CAUSAL, op=OP)
    for _ in range(100):
        assert torch.equal(first, fmha.memory_efficient_attention(*inputs, CAUSAL, op=OP))


@pytest.mark.parametrize(
    "variant",
    [
        Variant(torch.bfloat16, 128, 128),
        Variant(torch.bfloat16, 256, 256),
        Variant(torch.float16, 64, 64, ScoreKind.CAPPED, cache=True, scales_by_key=True),
    ],
    ids=lambda x: x.unit().name,
)
def test_compiles_to_asynchronous_fp8_products(variant):
    library = built(variant.unit())
    log = _cache.log_of(library).read_text()
    assert "Potential Performance Loss" not in log  # Serialised wgmma, or ignored setmaxnreg.
    if not variant.scales_by_key:
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    assert "QGMMA" in disassembled(library) and "HGMMA" not in disassembled(library)
