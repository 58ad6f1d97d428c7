"""The way of a call on a cache with a page axis, or in float8: its forms, errors and tools."""

import caches
import framework
import numpy as np
import oracle
import pytest
import torch
from caches import PAGE, coded, in_pages
from cases import DEVICE, DTYPE, qkv
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

import fmha
from fmha import attn_bias as ab
from fmha._call import plans
from fmha._ops.xformers.scaled import pack_fp8_tensorwise_per_head
from fmha._spec import constants

attention = fmha.memory_efficient_attention
FLOAT8 = torch.float8_e4m3fn


def problem_of(*arguments, **options):
    """What an op's `run` is given."""
    seen = []

    class Spy(fmha.reference.FwOp):
        @classmethod
        def run(cls, problem, needs_gradient):
            seen.append(problem)
            return super().run(problem, needs_gradient)

    attention(*arguments, **options, op=Spy)
    return seen[0]


def paged_float8(form="row", heads=(2, 2)):
    """The arguments and scales of a call, and the same arguments with plain rows."""
    q, k, v, mask = caches.paged().inputs(heads=heads)
    keys, values = coded(k, form), coded(v, form)
    scales = [in_pages(x.scale) if form == "row" else x.scale for x in (keys, values)]
    given = q, in_pages(keys.codes), in_pages(values.codes), mask
    return given, {"k_scale": scales[0], "v_scale": scales[1]}, (q, keys.real, values.real, mask)


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
@pytest.mark.parametrize("paging", caches.PAGINGS)
def test_pages_are_joined_only_where_a_view_will_do(heads, paging):
    q, k, v, mask = caches.paged().inputs(heads=heads)
    keys, values = in_pages(k, "end-to-end"), in_pages(v, paging)
    problem = problem_of(q, keys, values, mask)
    is_joined = values.stride(0) == PAGE * values.stride(1)
    assert problem.k.shape[:2] == problem.v.shape[:2] == (k if is_joined else keys).shape[:2]
    assert (problem.k.data_ptr(), problem.v.data_ptr()) == (keys.data_ptr(), values.data_ptr())
    oracle.assert_accurate({"out": attention(q, keys, values, mask)}, q, k, v, mask)


def test_scales_count_in_whether_pages_are_joined():
    q, k, _, mask = caches.paged().inputs()
    keys = in_pages(k.to(FLOAT8), "end-to-end")
    by_row = torch.rand(keys.shape[:3], device=DEVICE)
    for scale, entries in (by_row, 1), (2.0, 1), (by_row[:, :1], len(keys)):
        problem = problem_of(q, keys, keys, mask, v_scale=scale)
        assert len(problem.k) == entries
        assert problem.k_scale.shape == problem.v_scale.shape == problem.k.shape[:3]
        assert problem.k_scale.stride()[1:] == (0, 0) and (problem.k_scale == 1).all()
        assert isinstance(scale, float) or problem.v_scale.data_ptr() == scale.data_ptr()


@pytest.mark.parametrize(
    ("heads", "key_heads", "shape"),
    [
        ((), (), (1,)),
        ((), (), (2, 9)),
        ((3,), (3,), (3,)),
        ((3,), (3,), (2, 1, 3)),
        ((3,), (1,), (3,)),
        ((2, 3), (2, 1), (1, 1)),
        ((2, 3), (2, 1), (2,)),
        ((2, 3), (2, 1), (2, 1)),
        ((2, 3), (2, 1), (2, 3)),
        ((2, 3), (2, 1), (1, 9, 1, 1)),
        ((2, 3), (2, 3), (2,)),
        ((2, 3), (2, 3), (6,)),
    ],
)
@pytest.mark.parametrize("is_traced", [False, True])
def test_every_shape_of_scale(heads, key_heads, shape, is_traced):
    """Key heads are expanded to the query's, and a repeat may still have a scale of its own."""
    q, stored = qkv(2, 4, 9, heads)[0], torch.randn(2, 9, *key_heads, qkv(1, 1, 1)[0].shape[-1])
    k = stored.to(DEVICE, FLOAT8).expand(2, 9, *heads, -1)
    scale = torch.rand(shape, device=DEVICE)
    aligned = scale.view({(2,): (2, 1), (6,): (2, 3)}.get(shape, shape))[..., None]
    with Allocations() if is_traced else torch.no_grad():
        out = attention(q, k, k, k_scale=scale, v_scale=2 * scale)
    oracle.assert_accurate({"out": out}, q, k.double() * aligned, k.double() * 2 * aligned)


@pytest.mark.parametrize(
    "spell",
    [
        int,
        np.float32,
        np.int64,
        np.array,
        torch.tensor,
        lambda x: torch.tensor([x], dtype=torch.float64),
        lambda x: torch.full((2,), x, dtype=torch.bfloat16, device=DEVICE),
        lambda x: torch.nn.Parameter(torch.tensor(x, device=DEVICE), requires_grad=False),
        lambda x: torch._neg_view(torch.tensor(-x, device=DEVICE)),
    ],
)
def test_every_spelling_of_a_scale(spell):
    given, _, (q, k, v, mask) = paged_float8("absent")
    oracle.assert_accurate({"out": attention(*given, v_scale=spell(3.0))}, q, k, v * 3, mask)


def _on_pages(change):
    def arguments(q, k, v, mask):
        return change(q, in_pages(k), in_pages(v), mask), {}

    return arguments


def _with_scale(scale):
    return lambda q, k, v, mask: ((q, k.to(FLOAT8), v.to(FLOAT8), mask), {"v_scale": scale})


def _turned(x):
    return x.transpose(1, 2)


REFUSED = {
    "Axis 1 .* page_size, 16": _on_pages(lambda q, k, v, m: (q, k[:, :8], v[:, :8], m)),
    "Axis 1 of key and value": _on_pages(lambda q, k, v, m: (q, k, v[:, 1:], m)),
    r"transpose\(1, 2\)": _on_pages(lambda q, k, v, m: (q, _turned(k), _turned(v), m)),
    r"number of pages \(axis 0\)": _on_pages(lambda q, k, v, m: (q, k, v[1:], m)),
    r"same number of pages": lambda q, k, v, m: ((q, k, in_pages(v), m), {}),
    r"batch sizes \(axis 0\)": _on_pages(lambda q, k, v, m: (q, k, v, None)),
    "Only with a paged mask": _on_pages(
        lambda q, k, v, m: (q, k, v, ab.BlockDiagonalMask.from_seqlens([q.shape[1]], [PAGE]))
    ),
    r"query's batch \(axis 0\)": _on_pages(lambda q, k, v, m: (torch.cat([q, q]), k, v, m)),
    r"axis Mk": _on_pages(
        lambda q, k, v, m: (q, k, v, ab.MaskedBias(bias=q.new_zeros(PAGE), base=m))
    ),
    "k_scale is for a float8 key": lambda *plain: (plain, {"k_scale": 1.0}),
    "so key and value must be too": lambda q, k, v, m: ((q.to(FLOAT8), k, v, m), {}),
    "one float8 format": lambda q, k, v, m: ((q, k.to(FLOAT8), v.to(torch.float8_e5m2), m), {}),
    "must have one dtype": lambda q, k, v, m: ((q, k, v.to(FLOAT8), m), {}),
    "3 entries for axis 2": _with_scale(torch.ones(3, device=DEVICE)),
    "5 entries for axis 1": _with_scale(torch.ones(1, 5, 2, device=DEVICE)),
    "has that rank": _with_scale(torch.ones(1, 1, 2, 1, device=DEVICE)),
    "v_scale is torch.int64": _with_scale(torch.tensor(1)),
    "on meta": _with_scale(torch.ones(2, device="meta")),
    "finite in float32, not nan": _with_scale(float("nan")),
    "finite in float32": _with_scale(1e39),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_named(message):
    arguments, options = REFUSED[message](*caches.paged().inputs())
    for function in attention, fmha.explain:
        with pytest.raises(ValueError, match=message):
            function(*arguments, **options)
    with pytest.raises(ValueError, match=message), Allocations():
        attention(*arguments, **options)
    with pytest.raises(ValueError, match=message):
        fmha.Inputs(*arguments, **options).validate_inputs()


def test_what_would_drop_a_scale_is_refused():
    q, k, _ = qkv(1, 4, 9)
    k = k.to(FLOAT8)
    with pytest.raises(TypeError, match="k_scale must be a number"):
        attention(q, k, k, k_scale=[1.0, 2.0])
    carrying = pack_fp8_tensorwise_per_head(k, 2.0, q.dtype)
    with pytest.raises(ValueError, match="ScaledTensor"):
        fmha.portable.FwOp.apply(fmha.Inputs(q, carrying, carrying), False)

    class Credulous(framework.ApplyFwOp):
        @classmethod
        def not_supported_reasons(cls, d):
            return []

    class Inheriting(fmha.portable.FwOp):
        @classmethod
        def apply(cls, inp, needs_gradient):
            return super().apply(fmha.Inputs(inp.query, inp.key, inp.value), needs_gradient)

    for op in framework.ApplyFwOp, Credulous, Inheriting:
        with pytest.raises(ValueError, match="float8"):
            attention(q, k, k, k_scale=2.0, op=op)


def test_an_op_with_apply_gets_the_rows_of_all_pages():
    class Paged(framework.ApplyFwOp):
        SUPPORTED_ATTN_BIAS_TYPES = (caches.PAGED,)

    class Backward(fmha.portable.BwOp):
        @classmethod
        def apply(cls, ctx, inp, grad):
            assert len(inp.key) == len(inp.value) == 1
            return super().apply(ctx, inp, grad)

    def attend(q, k, v, mask):
        return attention(q, in_pages(k), in_pages(v), mask, op=(Paged, Backward))

    q, k, v, mask = caches.paged().inputs()
    k, v = k.nan_to_num(0, 0), v.nan_to_num(0, 0)
    out = attention(q, *(in_pages(x, "end-to-end") for x in (k, v)), mask, op=Paged)
    oracle.assert_accurate({"out": out}, q, k, v, mask)
    with pytest.raises(ValueError, match="stride of their own"):
        attend(q, k, v, mask)
    framework.check(attend, *(x.requires_grad_() for x in (q, k, v)), mask)


@pytest.mark.parametrize("trained", ["query", "key", "scale"])
def test_a_float8_cache_has_no_backward(trained):
    given, scales, plain = paged_float8("head")
    {"query": given[0], "key": given[1], "scale": scales["k_scale"]}[trained].requires_grad_()
    with pytest.raises(NotImplementedError, match="key and value are float8_e4m3fn"):
        attention(*given, **scales)
    out = fmha.memory_efficient_attention_forward(*given, **scales)
    oracle.assert_accurate({"out": out}, *plain)


def test_autocast_leaves_the_codes_alone():
    (q, *rest), scales, (_, *plain) = paged_float8()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        problem = problem_of(q.float(), *rest, **scales)
        out = attention(q.float(), *rest, **scales)
    assert (problem.q.dtype, problem.k.data_ptr()) == (torch.bfloat16, rest[0].data_ptr())
    oracle.assert_accurate({"out": out}, q.bfloat16(), *plain)


@pytest.mark.parametrize("key_heads", ["one", "expanded", "distinct"])
@pytest.mark.parametrize("way", ["eager", "compiled", "manual", "twice"])
def test_gradients_of_pages(key_heads, way):
    dtype = torch.float32 if way == "twice" else DTYPE  # Two roundings are compared there.
    q, k, v, mask = caches.paged().inputs(heads=(2, 2), dtype=dtype)
    k, v = k.nan_to_num(0, 0), v.nan_to_num(0, 0)
    k = torch.cat([k, -k], 3) if key_heads == "distinct" else k
    q, k, v = (x.requires_grad_() for x in (q, k, v))

    def pages(k, v):
        both = in_pages(k, "heads-first"), in_pages(v, "rows-first")
        return [x.expand(-1, -1, -1, 2, -1) for x in both] if key_heads == "expanded" else both

    def attend(q, k, v, mask, **options):
        return attention(q, *pages(k, v), mask, **options)

    if way == "manual":
        arguments, grad = (q, *pages(k, v), mask), torch.randn_like(q)
        with torch.no_grad():
            results = fmha.memory_efficient_attention_forward_requires_grad(*arguments)
            dq, *by_page = fmha.memory_efficient_attention_backward(grad, *results, *arguments)
        dk, dv = torch.autograd.grad(arguments[1:3], (k, v), by_page)
        oracle.assert_accurate({"dq": dq, "dk": dk, "dv": dv}, q, k, v, mask, grad)
    elif way == "twice":
        found = []
        for function in attend, attention:
            out = function(q, k, v, mask, op="portable").float()
            (dk,) = torch.autograd.grad(out.square().sum(), k, create_graph=True)
            found.append(torch.autograd.grad(dk.float().square().sum(), (q, k, v)))
        torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)
    else:
        torch.compiler.reset()
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        framework.check(compiled if way == "compiled" else attend, q, k, v, mask)
        assert any("end to end" in x for x in fmha.explain(q, *pages(k, v), mask).copies)


@pytest.mark.parametrize("form", ["row", "head", "number", "absent"])
def test_a_compiled_call(form):
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    for stance in "default", "default", "fail_on_recompile":  # Each call has other numbers.
        given, scales, plain = paged_float8(form)
        with torch.compiler.set_stance(stance):
            oracle.assert_accurate({"out": compiled(*given, **scales)}, *plain)
    if form == "number":
        with pytest.raises(ValueError, match="v_scale must be finite"):
            compiled(*given, k_scale=0.5, v_scale=1e39)


def test_vmap_over_caches_and_scales():
    q, k, _ = (x.unflatten(0, (3, 2)) for x in qkv(6, 4, 9))
    k, by_head, whole = k.to(FLOAT8), torch.rand(3, 2, device=DEVICE), torch.rand(3, device=DEVICE)
    for scales in by_head, whole:
        with torch.no_grad():
            out = torch.vmap(lambda q, k, s: attention(q, k, k, k_scale=s, v_scale=2))(q, k, scales)
        for i in range(3):
            real = k[i].double() * scales[i][..., None], k[i].double() * 2
            oracle.assert_accurate({"out": out[i]}, q[i], *real)


@pytest.mark.parametrize("heads", [(), (2,)])
def test_inputs_carry_scales(heads):
    given, scales, plain = paged_float8(heads=heads)
    inputs = fmha.Inputs(*given, k_scale=scales["k_scale"], v_scale=None)
    inputs.v_scale = scales["v_scale"]
    outputs = [fmha._memory_efficient_attention_forward(inputs, None)]
    inputs.normalize_bmhk()
    outputs.append(fmha.portable.FwOp.apply(inputs, False)[0].view_as(given[0]))
    for out in outputs:
        oracle.assert_accurate({"out": out}, *plain)


def test_explain_compare_and_record():
    given, scales, _ = paged_float8("head")
    with fmha.record() as record:
        attention(*given, **scales)
    assert str(list(given[1].shape)).replace(" ", "") in str(record)
    narrow = {name: x.half() for name, x in scales.items()}
    assert "k_scale: it is cast to float32" in fmha.explain(*given, **narrow).copies
    on_meta = [x.to("meta") for x in given[:3]]
    assert fmha.explain(*on_meta, given[3], k_scale=0.5, target="sm90").forward is not None
    with fmha.disable("triton", "triton_splitk"):
        rows = fmha.compare(*given, **scales, repeats=1).measurements
    errors = {row.backend: row.errors["out"] for row in rows if not row.reasons}
    assert {"portable", "reference"} <= errors.keys()
    assert 0 < max(errors.values()) < 64 * torch.finfo(DTYPE).eps


def test_numbers_share_a_plan_and_a_bounded_store(monkeypatch):
    monkeypatch.setattr(constants, "_CAPACITY", 8)
    given, _, (q, k, v, mask) = paged_float8("absent")
    for number in range(1, 20):
        out = attention(*given, v_scale=number / 7)
    oracle.assert_accurate({"out": out}, q, k, v * 19 / 7, mask)
    assert len(constants._recent) <= 8
    assert sum(map(len, plans._plans.values())) == 1


class Allocations(TorchDispatchMode):
    """Also sends a call through the operator."""

    largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("op", [fmha.portable.FwOp, fmha.reference.FwOp], ids=lambda op: op.NAME)
@pytest.mark.parametrize("dtype", [DTYPE, FLOAT8])
def test_latent_attention_stores_only_its_own_rows_once(op, dtype):
    keys, heads = 20 * PAGE, 128
    q = qkv(1, 2, 1, (1, heads), 576)[0]
    cache = torch.randn(200, PAGE + 1, 1, 1, 576).to(DEVICE, dtype)[:, :PAGE]
    table = torch.randperm(200, device=DEVICE)[:40].int().view(2, 20)
    mask = caches.PAGED.from_seqlens([1, 1], [keys, keys - 7], table, PAGE)
    expanded = cache.expand(-1, -1, -1, heads, -1)
    problem = problem_of(q, expanded, expanded[..., :512], mask)
    with Allocations() as allocations:
        out = op.run(problem, False)[0]
    assert allocations.largest <= 2 * keys * 576
    rows = cache.double().flatten(0, 2)[None]
    merged = q.view(1, 2 * heads, 1, 576)  # One key head: its query heads are so many queries.
    unmasked = ab.PagedBlockDiagonalPaddedKeysMask
    mask = unmasked.from_seqlens([heads] * 2, [keys, keys - 7], table, PAGE)
    oracle.assert_accurate({"out": out.view(1, -1, 1, 512)}, merged, rows, rows[..., :512], mask)


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_scales_add_nothing_to_a_warm_call(is_compiled):
    torch.compiler.reset()
    function = torch.compile(attention, fullgraph=True) if is_compiled else attention

    def activity(form):
        given, scales, _ = paged_float8(form)
        function(*given, **scales)
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as profiled:
            function(*given, **scales)
            torch.cuda.synchronize()
        return [x.name for x in profiled.events() if x.device_type.name == "CUDA"]

    for form in "tensor", "head", "number", "absent":
        names = activity(form)
        assert names and not [x for x in names if "Memcpy" in x or "at::native" in x], names


@pytest.mark.gpu
def test_an_absent_scale_outlives_the_pool_of_compiled_graphs():
    torch.compiler.reset()
    constants._forget()
    q, k, v = qkv(2, 1, 300)
    keys, values = coded(k, "absent"), coded(v, "absent")
    compiled = torch.compile(attention, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        out = compiled(q, keys.codes, values.codes).clone()
        oracle.assert_accurate({"out": out}, q, keys.real, values.real)
