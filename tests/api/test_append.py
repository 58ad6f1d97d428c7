"""`append_to_cache`, against caches that the test fills one token at a time."""

import contextlib
import itertools

import flash
import numpy as np
import oracle
import pytest
import torch
from cases import DEVICE, DTYPE, HEAD, ON_GPU, randn

import fmha
from fmha import attn_bias as ab
from fmha._append import launch
from fmha.native import _triton_support

COUNTS, LENGTHS, SPARE = [5, 0, 1, 3, 1], [21, 9, 0, 3, 48], 2  # One sequence is idle.
TOKENS, ROOM, PAGE, PAGES = sum(COUNTS) + SPARE, 48, 16, 17
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2]
KINDS = ["padded", "gappy", "paged", "paged gappy", "page axis"]


@pytest.fixture(params=["kernel", "pytorch"])
def route(request, monkeypatch):
    """Without a GPU, Triton's interpreter runs the kernel."""
    monkeypatch.setattr(_triton_support, "has_kernels", lambda _: request.param == "kernel")
    return request.param


def integers(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


class Step:
    """A mask, and for each token that it gives a place, its row and its position."""

    def __init__(self, kind="paged", counts=COUNTS, lengths=LENGTHS):
        self.starts, self.lengths = integers([0, *itertools.accumulate(counts)]), integers(lengths)
        self.table = torch.randperm(PAGES)[:15].view(5, 3).to(DEVICE, torch.int32)
        self.shape = (PAGES, PAGE) if kind == "page axis" else (1, PAGES * PAGE)
        self.begins, self.is_paged = [s * ROOM for s in range(5)], "page" in kind
        tensors = self.starts, self.lengths, self.table, PAGE
        if kind == "padded":
            made = ab.BlockDiagonalCausalWithOffsetPaddedKeysMask, self.starts, ROOM, self.lengths
        elif kind == "gappy":
            self.begins = [100, 7, 0, 30, 200]
            begins = integers([*self.begins, PAGES * PAGE])
            made = ab.BlockDiagonalCausalWithOffsetGappyKeysMask, self.starts, begins, self.lengths
        elif kind == "paged gappy":
            skipped = integers([14, 2, 0, 0, 20])
            tensors = self.starts, skipped, self.lengths - skipped, self.table, PAGE
            made = ab.PagedBlockDiagonalCausalWithOffsetGappyKeysMask, *tensors
        else:
            made = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask, *tensors
        self.mask = made[0].from_cu_seqlens(*made[1:], max_seqlen_q=8)
        self.find_places()

    def find_places(self, without=()):
        starts, table, places = self.starts.tolist(), self.table.tolist(), []
        for s, length in enumerate(self.lengths.tolist()):
            for token in range(starts[s], starts[s + 1]) if length and s not in without else ():
                at = length - starts[s + 1] + token
                row = table[s][at // PAGE] * PAGE + at % PAGE
                places.append((token, row if self.is_paged else self.begins[s] + at, at))
        self.tokens, self.rows, self.positions = torch.tensor(places, device=DEVICE).T

    def caches(self, *shape, dtype=DTYPE):
        """Two slices of one tensor, which holds noise."""
        rows = self.shape[1]
        noise = torch.rand(self.shape[0], 2, rows, *shape).mul(50).to(dtype).to(DEVICE)
        return noise.unbind(1)

    def written(self, cache):
        return cache.flatten(0, 1).double()[self.rows]

    def filled(self, cache, new):
        """A copy of the cache with the tokens in their places."""
        result = cache.double().clone(memory_format=torch.contiguous_format)
        result.flatten(0, 1)[self.rows] = new[0].double()[self.tokens]
        return result


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def angles(half, dtype=torch.float32):
    drawn = 6 * torch.rand(ROOM, half, device=DEVICE)
    return {"rotary_cos": drawn.cos().to(dtype), "rotary_sin": drawn.sin().to(dtype)}


def rotated(x, tokens, positions, rotary_cos, rotary_sin, rotary_interleaved=False, rotary_start=0):
    """As a product of complex numbers."""
    result, half = x.double().clone(), rotary_cos.shape[1]
    turning = result[0].flatten(1, -2)[..., rotary_start : rotary_start + 2 * half]
    pairs = turning.unflatten(-1, (half, 2) if rotary_interleaved else (2, half))
    pairs = pairs if rotary_interleaved else pairs.mT
    turn = torch.complex(rotary_cos.double(), rotary_sin.double())[positions][:, None]
    pairs[tokens] = torch.view_as_real(torch.view_as_complex(pairs[tokens].contiguous()) * turn)
    return result.to(x.dtype)


def assert_rounded_alike(actual, expected):
    eps = torch.finfo(expected.dtype).eps
    torch.testing.assert_close(actual.to(expected.dtype), expected, rtol=2 * eps, atol=2e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_go_to_their_places_and_nothing_else_changes(kind, route):
    """With more heads than one program takes, odd sizes, and strided columns."""
    step, k, v = Step(kind), randn(1, TOKENS, 19, 24), randn(1, TOKENS, 19, 80)[..., ::2]
    caches = step.caches(19, 24)[0], step.caches(40, 19)[1].mT
    expected = [step.filled(*pair) for pair in zip(caches, (k, v), strict=True)]
    with flash.without_waiting() if route == "kernel" else contextlib.nullcontext():
        assert fmha.append_to_cache(k, v, *caches, step.mask) is None
    assert_equal(caches[0], expected[0]), assert_equal(caches[1], expected[1])


@pytest.mark.parametrize("heads", ["one", "expanded", "distinct"])
def test_grouped_heads(heads, route):
    step, count = Step("page axis"), 3 if heads == "distinct" else 1
    new, caches = randn(2, 1, TOKENS, count, 2, 8).transpose(3, 4), step.caches(2, count, 8)
    expected = [step.filled(*pair) for pair in zip(caches, new, strict=True)]
    given = [x.expand(-1, -1, -1, 3, -1) if heads == "expanded" else x for x in (*new, *caches)]
    fmha.append_to_cache(*given, step.mask)
    assert_equal(torch.stack(caches), torch.stack(expected))


@pytest.mark.parametrize(
    ("kind", "half", "options"),
    [
        ("padded", 12, {}),
        ("gappy", 5, {"rotary_interleaved": True}),
        ("paged gappy", 3, {"rotary_start": 7}),
        ("page axis", 4, {"rotary_start": 15, "rotary_interleaved": True}),
    ],
)
def test_rotary_embedding(kind, half, options, route):
    step, rotary = Step(kind), angles(half) | options
    q, k, v = randn(1, TOKENS, 2, 5, 24).split([3, 1, 1], 3)
    caches, turn = step.caches(2, 1, 24), (step.tokens, step.positions)
    expected = step.filled(caches[0], rotated(k, *turn, **rotary)), step.filled(caches[1], v)
    result = fmha.append_to_cache(k, v, *caches, step.mask, query=q, **rotary)
    assert_rounded_alike(result, rotated(q, *turn, **rotary))
    assert_rounded_alike(caches[0], expected[0].to(DTYPE))
    assert_equal(caches[1], expected[1])


def test_a_latent_cache_with_positions_of_its_own(route):
    step, rotary = Step("page axis"), angles(32, DTYPE) | {"rotary_start": 512}
    q, k, cache = (
        randn(1, TOKENS, 1, 3, 576),
        randn(1, TOKENS, 1, 1, 576),
        step.caches(1, 1, 576)[1],
    )
    positions = torch.randint(ROOM, (2 * TOKENS,), device=DEVICE)[::2]
    turn = step.tokens, positions[step.tokens]
    expected = step.filled(cache, rotated(k, *turn, **rotary))
    result = fmha.append_to_cache(
        k, None, cache, None, step.mask, query=q, positions=positions, **rotary
    )
    assert_rounded_alike(result, rotated(q, *turn, **rotary))
    assert_rounded_alike(cache, expected.to(DTYPE))


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_codes_are_the_nearest_and_saturate(dtype, route):
    """Every code, every tie between two and its neighbours, and what lies beyond the range."""
    codes = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    finite, largest = codes[codes.isfinite()].sort().values, torch.finfo(dtype).max
    ties = (finite[1:] + finite[:-1]) / 2
    beyond = torch.tensor([1.01 * largest, -1e30, torch.inf, -torch.inf, torch.nan, -1e-30])
    values = torch.cat([finite, ties, ties * (1 + 2**-22), ties * (1 - 2**-22), beyond])
    step = Step("padded", [1, 0, 0, 0, 0], [1, 0, 0, 0, 0])
    cache = step.caches(1, len(values), dtype=dtype)[0]
    k = 4 * values.to(DEVICE)[None, None, None]
    fmha.append_to_cache(k, None, cache, None, step.mask, k_scale=4)
    assert_equal(cache[0, 0, 0].cpu(), values.clamp(-largest, largest).to(dtype))


@pytest.mark.parametrize(
    "scale",
    [
        lambda: None,
        lambda: np.float32(0.3),
        lambda: torch.tensor(0.3, dtype=torch.float64),
        lambda: torch.rand(6, device=DEVICE)[::2] + 0.1,
        lambda: torch.rand(3, 1, device=DEVICE).add(0.1).half(),
        lambda: torch.rand(PAGES, 1, 3, 1, device=DEVICE) + 0.1,
        lambda: torch.rand(3, 1, device=DEVICE).add(0.1).expand(PAGES, PAGE, 3, 1),
    ],
    ids=["none", "number", "on the host", "heads", "head axes", "pages", "expanded"],
)
def test_a_given_scale_is_read(scale, route):
    step, scale, k = Step("page axis"), scale(), randn(1, TOKENS, 3, 1, 8)
    cache = step.caches(3, 1, 8, dtype=FLOAT8[0])[0]
    full = torch.as_tensor(1.0 if scale is None else scale).to(DEVICE, torch.float32, copy=True)
    full = (full[:, None] if full.ndim == 1 else full).expand(cache.shape[:-1]).flatten(0, 1)
    expected = k.float().clone()
    expected[0, step.tokens] /= full[step.rows][..., None]
    expected = step.filled(cache, expected.to(cache.dtype))
    fmha.append_to_cache(k, None, cache, None, step.mask, k_scale=scale)
    assert_equal(cache, expected)


@pytest.mark.parametrize("kind", ["paged", "page axis"])
@pytest.mark.parametrize(("heads", "dtype"), [(35, torch.float32), (1, torch.float16)])
def test_a_scale_for_each_row_is_found(kind, heads, dtype, route):
    step = Step(kind)
    k = (
        randn(1, TOKENS, 35, 20)
        * 10 ** torch.linspace(-1, 3, TOKENS).to(DEVICE, DTYPE)[:, None, None]
    )
    k[0, 0], k[0, 1, 34, 3] = 0, torch.nan
    cache, scale = step.caches(35, 20, dtype=FLOAT8[0])[0], step.caches(heads, dtype=dtype)[1]
    before = scale.clone()
    fmha.append_to_cache(k, None, cache, None, step.mask, k_scale=scale)
    new, found = k[0, step.tokens].double(), step.written(scale)
    largest = new.abs().unflatten(1, (heads, -1)).amax((2, 3))
    torch.testing.assert_close(found[1:], largest[1:] / 448, rtol=1e-3, atol=0, equal_nan=True)
    real, is_finite = step.written(cache) * found[..., None], found.isfinite().expand(-1, 35)
    assert real[~is_finite].isnan().all() and not real[0].any()
    assert ((real - new).abs() <= new.abs() / 16 + found[..., None] / 2**10)[is_finite].all()
    changed = (scale != before).flatten(0, 1).any(1).nonzero()[:, 0]
    assert_equal(changed, step.rows.sort().values)


@pytest.mark.parametrize("groups", [0, 1, 4], ids=["fp8", "int4", "int4 in groups"])
def test_the_packed_formats(groups, route):
    step, new = Step("page axis"), randn(2, 1, TOKENS, 3, 96) * 3 + 1
    new[:, 0, 0], new[:, 0, 1, 0, 5] = 0, torch.nan
    caches = step.caches(3, 12 + groups if groups else 24, dtype=torch.int32)
    words = None if groups else step.caches(3, dtype=torch.int32)
    before = [x.clone() for x in (*caches, *(words or ()))]
    fmha.append_to_cache(*new, *caches, step.mask, fp8_scale_shift=words)
    for side, x in enumerate(new[:, 0, step.tokens]):
        stored = [step.written(each[side]).int() for each in (caches, words) if each]
        if groups:
            real = fmha.dequantize_int4(*stored, groups=groups)
            expected = fmha.dequantize_int4(fmha.quantize_int4(x, groups), groups=groups)
        else:
            real, expected = (fmha.dequantize_fp8(*y) for y in (stored, fmha.quantize_fp8(x)))
        # A GPU may round a scale the other way, since it fuses other operations than torch does.
        is_same = ((real == expected) | (real.isnan() & expected.isnan())).all(-1)
        assert is_same.float().mean() >= (0.9 if ON_GPU else 1)
        assert_equal(real.isnan(), expected.isnan())
        assert (real - x).nan_to_num().norm() <= 1.02 * (expected - x).nan_to_num().norm()
    for now, then in zip((*caches, *(words or ())), before, strict=True):
        changed = (now != then).flatten(0, 1).flatten(1).any(1).nonzero()[:, 0]
        assert_equal(changed, step.rows.sort().values)


@pytest.mark.parametrize("dtype", [DTYPE, FLOAT8[0]], ids=str)
def test_chunks_of_a_text_attend_as_the_whole_does(dtype):
    """Through a mask from lists, under a tree mask that hides nothing, with NaN in unused rows."""
    q, (k, v), rotary = randn(1, 40, 2, 2, HEAD), randn(2, 1, 40, 2, 1, HEAD), angles(HEAD // 2)
    caches = torch.full((2, 4, PAGE, 2, 1, HEAD), torch.nan).to(dtype).to(DEVICE)
    scales = torch.full(caches.shape[:-1], torch.nan, device=DEVICE)
    options = {} if dtype == DTYPE else {"k_scale": scales[0], "v_scale": scales[1]}
    table, results = integers([[2, 0, 3]]), []
    for begin, end in itertools.pairwise([0, 23, 39, 40]):
        paged = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = paged.from_seqlens([end - begin], [end], table, PAGE)
        tree = ab.MaskedBias(torch.ones(1, 4 * PAGE, dtype=torch.bool, device=DEVICE), base=mask)
        query, *new = (x[:, begin:end] for x in (q, k, v))
        query = fmha.append_to_cache(*new, *caches, tree, query=query, **rotary, **options)
        results.append(fmha.memory_efficient_attention(query, *caches, mask, **options))
    turn = (torch.arange(40, device=DEVICE),) * 2
    real = caches.double() * (scales[..., None] if options else 1)
    stored = real[:, table[0]].flatten(1, 2)[:, None, :40]
    exact = torch.stack([rotated(k, *turn, **rotary), v]).double()
    assert (stored - exact).norm() < exact.norm() * max(torch.finfo(dtype).eps / 2, 1e-6)
    out, query = torch.cat(results, 1), rotated(q, *turn, **rotary)
    oracle.assert_accurate({"out": out}, query, *stored.to(DTYPE), ab.LowerTriangularMask())


def test_more_sequences_than_a_program_looks_at(route):
    count = launch.SEQUENCES + 9
    counts = torch.zeros(count, dtype=torch.int32, device=DEVICE)
    counts[[3, launch.SEQUENCES - 1, launch.SEQUENCES, -1]] = 1
    starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    mask = ab.BlockDiagonalPaddedKeysMask.from_cu_seqlens(starts, 1, counts, max_seqlen_q=1)
    k, cache = randn(1, 4, 1, 4), randn(1, count, 1, 4)
    expected = cache.index_copy(1, counts.nonzero()[:, 0], k)
    fmha.append_to_cache(k, None, cache, None, mask)
    assert_equal(cache, expected)


def test_a_step_without_tokens(route):
    step, k = Step(), randn(1, 0, 2, 8)
    step.starts.zero_()
    cache = step.caches(2, 8)[0]
    before = cache.clone()
    assert (
        fmha.append_to_cache(k, None, cache, None, step.mask, query=k, **angles(4)).shape == k.shape
    )
    assert_equal(cache, before)


FAULTS = {
    "a page past the cache": ("paged", "table", (0, 1), PAGES),
    "a negative page": ("page axis", "table", (0, 1), -1),
    "a length past the table": ("paged", "lengths", 0, 2**31 - 1),
    "a length past the slot": ("padded", "lengths", 0, ROOM + 5),
    "a length past the cache": ("gappy", "lengths", 0, 400),
    "a negative length": ("gappy", "lengths", 0, -(2**31)),
    "a negative start": ("paged", "starts", 0, -1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_token_without_a_place_is_not_written(fault, route, monkeypatch):
    kind, name, index, value = FAULTS[fault]
    step, k = Step(kind), randn(1, TOKENS, 2, 8)
    cache = step.caches(2, 8)[0]
    step.find_places(without=[0])
    before, expected = cache.clone(), step.filled(cache, k)
    getattr(step, name)[index] = value
    if not ON_GPU:
        with pytest.raises(ValueError, match=r"sequence 0|block_tables\[0, 1\]"):
            fmha.append_to_cache(k, None, cache, None, step.mask)
        assert_equal(cache, before)
        if route == "pytorch":
            return
        monkeypatch.setattr("fmha.attn_bias._varlen.check_sequences", lambda *_: None)
    fmha.append_to_cache(k, None, cache, None, step.mask)
    assert_equal(cache, expected)


def test_a_position_that_the_tables_lack(route):
    step, k, rotary = Step(), randn(1, TOKENS, 2, 8), {n: x[:47] for n, x in angles(4).items()}
    cache = step.caches(2, 8)[0]
    before = cache.clone()
    if route == "pytorch" and not ON_GPU:
        with pytest.raises(ValueError, match="47 positions, but a token is at 47"):
            fmha.append_to_cache(k, None, cache, None, step.mask, **rotary)
        assert_equal(cache, before)
    else:
        fmha.append_to_cache(k, None, cache, None, step.mask, **rotary)
        assert_equal(step.written(cache).isnan().flatten(1).all(1), step.positions == 47)


def test_refusals_come_before_the_cache_is_written():
    step, (q, k, v) = Step("page axis"), randn(3, 1, TOKENS, 2, 16)
    caches, rotary = step.caches(2, 16), angles(4)
    float8 = dict(
        zip(["key_cache", "value_cache"], step.caches(2, 16, dtype=FLOAT8[0]), strict=True)
    )
    int32 = dict(zip(float8, step.caches(2, 4, dtype=torch.int32), strict=True))
    before, words = torch.stack(caches), step.caches(2, dtype=torch.int32)
    refusals = {
        "value_cache must be a torch.Tensor, not NoneType": {"value_cache": None},
        "rotary_sin must be a torch.Tensor": {"rotary_cos": rotary["rotary_cos"]},
        "does not say where keys lie": {"attn_bias": ab.BlockDiagonalMask.from_seqlens([TOKENS])},
        r"it must be \[1, tokens": {"key": k.transpose(0, 1)},
        "page_size, 16, in axis 1": {"key_cache": caches[0][:, :8]},
        "axes 0 and 1 must agree": {"value": v[:, 1:]},
        "value_cache is .* axes 0 and 1": {"value_cache": caches[1][1:]},
        "their heads must agree": {"value": v[:, :, :1]},
        r"head size \(last axis\) must be 8": {"value": v[..., :8]},
        "must have its tokens' dtype": {"key": k.double()},
        "sets its quantization": {"key": k.to(FLOAT8[0])} | float8,
        "expanded along axis 0": {"key_cache": caches[0][:1].expand(PAGES, -1, -1, -1)},
        "value is on meta": {"value": v.to("meta")},
        "k_scale is for a float8 cache": {"k_scale": 2.0},
        "v_scale is 0": {"v_scale": 0} | float8,
        "k_scale must be a number": {"k_scale": "2"} | float8,
        "3 entries for axis 2": {"k_scale": torch.ones(3, device=DEVICE)} | float8,
        "k_scale is torch.int32": {"k_scale": words[0]} | float8,
        "is for an int32 cache": {"fp8_scale_shift": words},
        "must be a pair": {"fp8_scale_shift": words[0]} | int32,
        r"fp8_scale_shift\[1\] is": {"fp8_scale_shift": (words[0], words[1][1:])} | int32,
        "For FP8, pass fp8_scale_shift": int32
        | {"key": randn(1, TOKENS, 2, 24)}
        | {"key_cache": step.caches(2, 6, dtype=torch.int32)[0]},
        "rotates 8 columns from rotary_start=9": {"rotary_start": 9} | rotary,
        "rotary_start is -8": {"rotary_start": -8} | rotary,
        "head sizes": {"query": q[..., :8]} | rotary,
        "query is .* axes 0 and 1": {"query": q[:, 1:]} | rotary,
        "one for each token": {"positions": step.lengths} | rotary,
    }
    if not ON_GPU:
        short = Step("page axis", lengths=[4, 9, 0, 3, 48]).mask
        refusals["must count the new tokens too"] = {"attn_bias": short}
    call = dict(
        zip(["key", "value", *float8, "attn_bias"], [k, v, *caches, step.mask], strict=True)
    )
    for message, change in refusals.items():
        with pytest.raises((ValueError, TypeError), match=message):
            fmha.append_to_cache(**call | change)
    assert_equal(torch.stack(caches), before)


def test_tensors_that_require_gradients_or_are_negated_lazily():
    step, k = Step(), randn(1, TOKENS, 2, 8).requires_grad_()
    cache = torch.nn.Parameter(step.caches(2, 8)[0].clone())
    expected, product = step.filled(cache.detach(), k.detach()), cache.square().sum()
    fmha.append_to_cache(k, None, cache, None, step.mask)
    assert_equal(cache, expected)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    with torch.inference_mode():
        cache = -cache
        fmha.append_to_cache(torch._neg_view(k), None, cache, None, step.mask)
    assert_equal(cache, -expected)


@pytest.mark.parametrize("dtype", [DTYPE, FLOAT8[0]], ids=str)
def test_a_compiled_step(dtype):
    step, rotary = Step("page axis"), angles(HEAD // 4)
    q, (k, v) = randn(1, TOKENS, 2, 2, HEAD), randn(2, 1, TOKENS, 2, 1, HEAD)
    caches = torch.stack(step.caches(2, 1, HEAD), 1).div(50).to(dtype)
    rows = torch.ones(PAGES, PAGE, 2, 1, device=DEVICE)

    def layer(caches, rows, starts, lengths, table):
        paged = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
        mask = paged.from_cu_seqlens(starts, lengths, table, PAGE, max_seqlen_q=8)
        scales = {} if dtype == DTYPE else {"k_scale": rows, "v_scale": 0.25}
        keys, values = caches[:, 0], caches[:, 1]
        query = fmha.append_to_cache(k, v, keys, values, mask, query=q, **rotary, **scales)
        return fmha.memory_efficient_attention(query, keys, values, mask, **scales)

    results, backend = [], "inductor" if ON_GPU else "aot_eager"
    for run in layer, torch.compile(layer, fullgraph=True, backend=backend):
        written = caches.clone(), rows.clone()
        results.append([run(*written, step.starts, step.lengths, step.table), *written])
    for eager, compiled in zip(*results, strict=True):
        assert_equal(compiled, eager)
    assert not torch.equal(results[1][1].float(), caches.float())


@pytest.mark.gpu
def test_a_captured_step_is_one_launch_that_follows_the_mask():
    step, (q, k, v), rotary = Step("page axis"), randn(3, 1, TOKENS, 2, HEAD), angles(8)
    caches = step.caches(2, HEAD)

    def append():
        return fmha.append_to_cache(k, v, *caches, step.mask, query=q, **rotary)

    append()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        append()
        torch.cuda.synchronize()
    assert [x.name for x in profile.events() if x.device_type.name == "CUDA"] == ["append"]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = append()
    step.starts.copy_(integers([0, 1, 9, 9, 10, 12]))
    step.lengths.copy_(integers([22, 17, 0, 4, 2]))
    step.find_places()
    expected = step.filled(caches[1], v)
    graph.replay()
    assert_equal(caches[1], expected)
    assert_rounded_alike(result, rotated(q, step.tokens, step.positions, **rotary))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 2**18 + 2, 64, 128), (2**17 + 1, 2, 64, 128)], ids=str)
def test_a_cache_of_more_than_two_to_the_31_elements(shape, one_at_a_time):
    cache = torch.zeros(shape, dtype=torch.uint8, device=DEVICE).view(FLOAT8[0])
    mask = ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens([1], [2], integers([[2**17]]), 2)
    k = randn(1, 1, 64, 128)
    fmha.append_to_cache(k, None, cache, None, mask)
    assert_equal(cache[-1, -1], k[0, 0].to(cache.dtype))
    assert not cache.view(torch.uint8).flatten(0, 1)[:-1].any()
