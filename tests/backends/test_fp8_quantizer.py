"""The quantizer of ``precision="fp8"``, against float64."""

import itertools
import os
import subprocess
import sys

import paths
import pytest
import torch
from fp8_quantizer import packed, problem_of, quantize

from fmha import _tiles
from fmha._spec.mask import Band
from fmha.backends.cutlass_fp8 import _quantize
from fmha.backends.cutlass_fp8._quantize import BLOCK, workspace_bytes

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("ignore:All-NaN:RuntimeWarning")

NAN, INF = float("nan"), float("inf")
# Rounding to e4m3 errs by 2.7% on average. A score has two such factors.
VALUE_ERROR, SCORE_ERROR = 0.03, 0.043


def inputs(device, queries, keys, size=64, value_size=None, shape=(1, 1, 1), dtype=torch.bfloat16):
    batch, groups, heads = shape
    q = torch.randn(batch, queries, groups, heads, size)
    k, v = (torch.randn(batch, keys, groups, n) for n in (size, value_size or size))
    return [x.to(device, dtype) for x in (q, k, v)]


def bits(x):
    return x.view(torch.uint8 if x.itemsize == 1 else torch.int32)


def assert_same(one, other):
    for name in one:
        assert torch.equal(bits(one[name]), bits(other[name])), name


def assert_normal(scales):
    assert ((scales >= torch.finfo(torch.float32).smallest_normal) & (scales < INF)).all()


def part(made, queries=slice(None), keys=slice(None), sequence=None):
    """Some rows of what was made, with scales for each key. `sequence` counts packed ones."""
    rows = torch.arange(made["k_codes"].shape[1])[keys]
    blocks = rows // BLOCK
    if sequence is not None:
        blocks = keys.start // BLOCK + sequence + (rows - keys.start) // BLOCK
    own = {name: x[:, queries] for name, x in made.items() if name[0] in "qs"}
    own |= {name: made[name][:, keys] for name in ("k_codes", "v_codes")}
    return own | {name: made[name][:, blocks] for name in ("k_scales", "v_scales")}


def restored(own, name):
    return own[f"{name}_codes"].double() * own[f"{name}_scales"].double()[..., None]


def products(q, k):
    return torch.einsum("bmghk,bngk->bmghn", q.double(), k.double())


def errors(own, q, k, v):
    """Of the scores, relative to what they vary by along the keys; and of the values."""
    scores = products(restored(own, "q"), restored(own, "k")) + own["score_offsets"][..., None]
    exact = products(q, k)
    spread = (exact - exact.mean(-1, keepdim=True)).norm()
    return (scores - exact).norm() / spread, (restored(own, "v") - v).norm() / v.double().norm()


def assert_close(own, q, k, v, slack=1.0):
    scores, values = errors(own, q, k, v)
    assert scores < SCORE_ERROR * slack
    assert values < VALUE_ERROR * slack
    for name in "qkv":
        assert_normal(own[f"{name}_scales"])


@pytest.mark.parametrize(
    ("size", "value_size", "dtype"),
    [
        (16, 48, torch.float16),
        (80, 80, torch.bfloat16),
        (128, 128, torch.float16),
        (192, 128, torch.bfloat16),
        (240, 256, torch.bfloat16),
    ],
)
def test_codes_and_scales_restore_scores_and_values(device, size, value_size, dtype):
    q, k, v = inputs(device, 70, BLOCK + 70, size, value_size, dtype=dtype)
    k += 30 * torch.randn_like(k[:, :1])
    made = quantize(q, k, v)
    assert_close(part(made), q, k, v)
    assert made["k_scales"].shape == made["v_scales"].shape == (1, 2, 1)
    assert sum(x.nbytes for x in made.values()) == workspace_bytes(problem_of(q, k, v))
    for name in "kv":
        for block in made[f"{name}_codes"].float().split(BLOCK, 1):
            assert block.abs().max() == 448


def test_each_batch_entry_and_head_has_its_own_numbers(device):
    q, k, v = inputs(device, 40, 50, shape=(2, 2, 3))
    k += 20 * torch.randn_like(k[:, :1])
    v *= torch.tensor([[1, 2**20], [2**-20, 2**40]], device=device)[:, None, :, None]
    own = part(quantize(q, k, v))
    for batch, group in itertools.product(range(2), repeat=2):
        site = slice(batch, batch + 1), slice(None), slice(group, group + 1)
        assert_close({name: x[site] for name, x in own.items()}, q[site], k[site], v[site])


def test_values_are_rounded_to_the_nearest_even_code(device):
    q, k, v = inputs(device, 1, BLOCK, dtype=torch.float16)
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    chosen = torch.cat([codes, ties, -ties, ties * 1.002, ties * 0.998])
    v.view(-1)[: len(chosen)] = chosen
    made = quantize(q, k, v)
    assert made["v_scales"].item() == 1
    assert torch.equal(bits(made["v_codes"]), bits(v.to(torch.float8_e4m3fn)))


def test_a_query_has_no_error_in_its_own_direction(device):
    q, k, v = inputs(device, 64, 1)
    made = quantize(q, k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn))
    along = (restored(made, "q") * q).sum(-1)
    torch.testing.assert_close(along, q.double().square().sum(-1), atol=0, rtol=1e-4)


@pytest.mark.parametrize("size", [64, 128, 192])
def test_the_rotation_is_orthogonal_and_spreads_a_column(device, size):
    q, k, v = inputs(device, size, 1, size)
    q[0, :, 0, 0] = torch.eye(size)
    rotation = restored(quantize(q, k, v), "q")[0, :, 0, 0]
    torch.testing.assert_close(rotation @ rotation.T, q[0, :, 0, 0].double(), atol=1e-6, rtol=0)
    assert rotation.abs().max() < 1.001 / 8


@pytest.mark.parametrize(("common", "outlier"), [(0, 0), (0, 20), (0, 1e4), (50, 0)])
def test_neither_noise_nor_an_outlying_key_is_taken_for_a_mean(device, common, outlier):
    q, k, v = inputs(device, 64, 32)  # The sample has all of so few keys.
    q[0, :, 0, 0] = torch.eye(64)
    k += common
    k[0, 5] += outlier
    mean = quantize(q, k, v)["score_offsets"]
    assert (mean - common).square().mean() < (0.08 if common else 0.04)


def test_periodic_keys_have_no_mean(device):
    q, k, v = inputs(device, 8, BLOCK)
    k[:, 4::8] = k[:, ::8] = 10
    k[:, 2::8] = k[:, 6::8] = -10
    assert not quantize(q, k, v)["score_offsets"].any()


@pytest.mark.parametrize(
    ("dtype", "factor"),
    [
        (torch.bfloat16, 2.0**125),
        (torch.bfloat16, 2.0**-112),
        (torch.float16, 2.0**13),
        (torch.float16, 2.0**-18),
    ],
)
def test_huge_and_tiny_numbers(device, dtype, factor):
    q, k, v = inputs(device, 40, 40, 128, dtype=dtype)
    k = (k / 4 + 5) * factor
    k[0, 0] *= -1  # Less the mean, it is past the dtype's range.
    small = q * (2.0**-20 if factor > 2**100 else 1)  # Offsets have to fit float32.
    assert_close(part(quantize(small, k, v * factor)), small, k, v * factor)
    k = torch.randn_like(k) / 1024
    assert_close(part(quantize(q * factor, k, v)), q * factor, k, v)


def test_zeros_have_tiny_scales(device):
    made = quantize(*(x.zero_() for x in inputs(device, 3, 3)))
    for name in "qkv":
        assert not made[f"{name}_codes"].float().any()
        assert_normal(made[f"{name}_scales"])
        assert (made[f"{name}_scales"] < 1e-30).all()


@pytest.mark.parametrize(("size", "bad"), [(64, NAN), (128, INF), (192, NAN), (192, -INF)])
def test_what_is_not_finite_gives_nan_and_spoils_nothing_else(device, size, bad):
    q, k, v = inputs(device, 20, 32, size)
    k += 30
    q[0, 0, ..., 3] = k[0, 0, :, -1] = k[0, 1, :, :2] = v[0, 0, :, 7] = bad
    made = quantize(q, k, v)
    assert made["q_codes"][0, 0].float().isnan().all()
    assert made["k_codes"][0, :2].float().isnan().all()
    assert torch.equal(made["v_codes"].float().isnan(), ~v.isfinite())
    assert_normal(made["q_scales"])
    assert_close(part(made, slice(1, None), slice(2, None)), q[:, 1:], k[:, 2:], v[:, 2:], 1.1)


@pytest.mark.parametrize("way", ["unaligned", "transposed", "expanded"])
def test_strides_change_nothing(device, way):
    given = inputs(device, 20, 20, 48, shape=(1, 2, 2))
    if way == "unaligned":
        views = [torch.cat([x[..., :1], x], -1)[..., 1:] for x in given]
    elif way == "transposed":
        views = [x.transpose(1, -1).contiguous().transpose(1, -1) for x in given]
    else:
        views = [x[:, :, :1].expand_as(x) for x in given]
    assert_same(quantize(*views), quantize(*(x.contiguous() for x in views)))


def test_rows_past_32_bit_offsets(device, one_at_a_time):
    q, k, v = inputs(device, 3, 3)
    storage = torch.empty(2**31 + 192, dtype=q.dtype, device=device)  # Few pages are touched.
    views = [
        storage.as_strided(x.shape, (0, 2**30, *x.stride()[2:]), 64 * i).copy_(x)
        for i, x in enumerate((q, k, v))
    ]
    assert_same(quantize(*views), quantize(q, k, v))


def with_garbage(x, is_hidden):
    x = x.clone()
    x[:, is_hidden] = torch.tensor([NAN, 1e30, -INF, 7]).repeat(x.shape[-1] // 4).to(x)
    return x


@pytest.mark.parametrize(
    ("band", "seen"),
    [(Band(240, 0, True), slice(300, 560)), (Band(3, 50, False), slice(0, 70))],
)
def test_keys_outside_the_band_count_for_nothing(device, band, seen):
    q, k, v = inputs(device, 20, 560)
    k += 10
    is_hidden = torch.ones(560, dtype=torch.bool)
    is_hidden[seen] = False
    made = quantize(q, with_garbage(k, is_hidden), with_garbage(v, is_hidden), band=band)
    assert_same(part(made, keys=seen), part(quantize(q, k, v, band=band), keys=seen))
    assert_close(part(made, keys=seen), q, k[:, seen], v[:, seen])
    assert_normal(torch.cat([made["k_scales"], made["v_scales"]]))


@pytest.mark.parametrize("is_classified", [False, True])
def test_padding_counts_for_nothing(device, is_classified):
    q, k, v = inputs(device, 20, 150)
    k += 10
    is_shown = torch.arange(150) % 50 < 35
    dense = is_shown.to(device).view(1, 1, 1, 1, -1)
    mask = {"tiles": _tiles.classify(dense, 20, 150)} if is_classified else {"dense": dense}
    made = quantize(q, with_garbage(k, ~is_shown), with_garbage(v, ~is_shown), **mask)
    assert_same(made, quantize(q, k, v, **mask))
    assert_close(part(made, keys=is_shown), q, k[:, is_shown], v[:, is_shown])
    for name in "k_codes", "v_codes":
        assert not made[name].float()[:, ~is_shown].any()


@pytest.mark.parametrize("shape", [(1, 1, 2, 1, 40), (1, 1, 1, 20, 40)])
def test_a_key_that_only_some_queries_see_is_kept(device, shape):
    q, k, v = inputs(device, 20, 40, shape=(1, 1, 2))
    dense = torch.ones(shape, dtype=torch.bool, device=device)
    dense[0, 0, 0, 0] = False
    expected = quantize(q, k, v)
    assert_same(quantize(q, k, v, dense=dense), expected)
    assert_same(quantize(q, k, v, tiles=_tiles.classify(dense, 20, 40)), expected)


def alone(q, k, v, queries, keys):
    return part(quantize(q[:, queries], k[:, keys], v[:, keys]))


@pytest.mark.parametrize("left", [None, 30])
def test_a_packed_sequence_gets_what_it_would_alone(device, left):
    q_start, k_start = [0, 20, 20, 25, 290, 300], [0, 250, 255, 255, 600, 640]
    q, k, v = inputs(device, 310, 650)
    spans, is_hidden = {}, torch.ones(650, dtype=torch.bool)
    for s in 0, 3, 4:
        queries, end = slice(*q_start[s : s + 2]), k_start[s + 1]
        reach = end if left is None else queries.stop - queries.start + left
        keys = slice(max(end - reach, k_start[s]), end)
        k[:, keys] += 10 * s
        spans[s], is_hidden[keys] = (queries, keys), False
    mask = {"layout": packed(q_start, k_start, device), "band": Band(left, 0, True)}
    made = quantize(q, with_garbage(k, is_hidden), with_garbage(v, is_hidden), **mask)
    for s, span in spans.items():
        assert_same(part(made, *span, s), alone(q, k, v, *span))
    assert made["k_scales"].shape == (1, 650 // BLOCK + 5 + 1, 1)
    for name in "qkv":
        assert_normal(made[f"{name}_scales"])
    # Queries without keys, and those after the last sequence.
    assert not made["score_offsets"][0, [*range(20, 25), *range(300, 310)]].any()


@pytest.mark.parametrize(("side", "start"), [(0, 2**31 - 1), (1, -(2**31)), (1, 41)])
def test_a_broken_start_leaves_the_other_sequences_alone(device, monkeypatch, side, start):
    monkeypatch.setattr(_quantize, "_SEQUENCES", 2)  # The search takes several turns.
    starts = [[0, 10, 20, 30, 40], [0, 10, 20, 30, 40]]
    starts[side][2] = start
    q, k, v = inputs(device, 40, 40)
    made = quantize(q, k, v, layout=packed(*starts, device))
    for s in 0, 3:
        rows = slice(10 * s, 10 * s + 10)
        assert_same(part(made, rows, rows, s), alone(q, k, v, rows, rows))
    assert_normal(torch.cat([made["k_scales"], made["v_scales"]]))


def test_over_a_float8_cache_only_the_queries_are_quantized(device):
    q, k, v = inputs(device, BLOCK + 3, 4, 80, shape=(1, 1, 2))
    q[0, 0, 0, 0, 5], q[0, 0, 0, 1, 70] = NAN, INF
    cache = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    made = quantize(q, *cache, layout=packed([0, 9, BLOCK + 3], [0, 2, 4], device))
    assert made.keys() == {"q_codes", "q_scales"}
    assert made["q_codes"][0, 0].float().isnan().all()
    assert_normal(made["q_scales"])
    assert (restored(made, "q") - q)[0, 1:].norm() < VALUE_ERROR * q[0, 1:].double().norm()


def test_the_kernels_compile_to_wide_accesses_and_hopper_instructions():
    environment = os.environ | {"PYTHONPATH": paths.PYTHONPATH, "TRITON_INTERPRET": "0"}
    command = [sys.executable, paths.SUPPORT / "compile_quantizer.py"]
    subprocess.run(command, env=environment, check=True)
