"""Float8 inputs and `precision` on their way from the public functions to an op. All on a CPU."""

import gc
import io
from unittest import mock

import float8
import framework
import numpy as np
import oracle
import pytest
import torch
from float8 import CODES, Call, StandIn
from framework import attention
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fmha
from fmha import attn_bias as ab
from fmha._call import plans
from fmha._ops.xformers.scaled import ScaledTensor, pack_fp8_tensorwise_per_head
from fmha.dispatch import _failures, _warnings
from fmha.native import BuildError

CAUSAL = fmha.LowerTriangularMask()
PORTABLE = fmha.portable.FwOp


def qkv(batch=2, queries=21, keys=37, heads=(2, 3), grad=False):
    key_heads = (heads[0], 1) if len(heads) == 2 else heads
    shapes = (batch, queries, *heads), (batch, keys, *key_heads), (batch, keys, *key_heads)
    return [torch.randn(*shape, 16, requires_grad=grad) for shape in shapes]


def padded():
    mask = ab.BlockDiagonalPaddedKeysMask.from_seqlens([20, 1], 32, [25, 9], device="cpu")
    return *qkv(1, 21, 64), mask


def paged():
    table = torch.tensor([[3, 1], [0, 2]], dtype=torch.int32)
    mask = ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens([20, 1], [25, 9], table, 16)
    return *qkv(1, 21, 64), mask


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


class Intercepting(TorchDispatchMode):
    """Sends a call through the operator."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.fixture
def stand_in():
    fmha.register(StandIn)
    yield StandIn
    fmha.unregister(StandIn)


@pytest.fixture(params=["widened", "in FP8"])
def op(request):
    """The one that dispatch will choose."""
    return PORTABLE if request.param == "widened" else request.getfixturevalue("stand_in")


def problem_of(base, *arguments, **options):
    """What the `run` of an op like `base` is given."""
    seen = []

    class Spy(base):
        @classmethod
        def run(cls, problem, needs_gradient):
            seen.append(problem)
            return super().run(problem, needs_gradient)

    attention(*arguments, **options, op=Spy)
    return seen[0]


REFUSED = {
    "q_scale is for a float8 query": (False, {"q_scale": 2.0}),
    "scale_block is for a float8 key": (False, {"scale_block": 8}),
    "precision is 'int8'; it must be 'fp8'": (False, {"precision": "int8"}),
    "precision is torch.float8_e4m3fn": (False, {"precision": CODES}),
    "scale_block is 0": (True, {"scale_block": 0}),
    "scale_block is 8.0": (True, {"scale_block": 8.0}),
    "scale_block is True": (True, {"scale_block": True}),
    "q_scale must be finite": (True, {"q_scale": float("inf")}),
    r"q_scale is \[5\], which has 5 entries for axis 2 of a query": (
        True,
        {"q_scale": torch.ones(5)},
    ),
    "3 entries for axis 1 .* pass scale_block": (True, {"q_scale": torch.ones(2, 3, 2, 3)}),
    "v_scale .* With scale_block=8, axis 1 may have 5": (
        True,
        {"v_scale": torch.ones(2, 4, 2, 1), "scale_block": 8},
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_arguments_are_named(message):
    is_coded, options = REFUSED[message]
    inputs = [x.to(CODES) if is_coded else x for x in qkv()]
    for function in attention, fmha.explain, fmha.compare, fmha.memory_efficient_attention_partial:
        with pytest.raises(ValueError, match=message):
            function(*inputs, **options)
    with pytest.raises(ValueError, match=message), Intercepting():
        attention(*inputs, **options)
    with pytest.raises(ValueError, match=message):
        fmha.Inputs(*inputs, **options).validate_inputs()


def test_pages_have_no_blocks():
    *inputs, mask = paged()
    with pytest.raises(ValueError, match=r"scale_block is 16, but the mask is paged.*\[pages, 1"):
        attention(*(x.to(CODES) for x in inputs), mask, scale_block=16)


@pytest.mark.parametrize("trained", ["query", "scale", "sinks"])
def test_float8_inputs_have_no_gradient(op, trained):
    codes, scales, real = Call.of(*qkv())
    sinks = torch.zeros(2, 3)
    {"query": codes[0], "scale": scales["q_scale"], "sinks": sinks}[trained].requires_grad_()
    message = "float8_e4m3fn, which has no backward"
    with pytest.raises(NotImplementedError, match=message):
        attention(*codes, **scales, sinks=sinks)
    with pytest.raises(NotImplementedError, match=message), Intercepting():
        attention(*codes, **scales, sinks=sinks)
    assert fmha.explain(*codes, **scales, sinks=sinks).backward is None
    out = fmha.memory_efficient_attention_forward(*codes, **scales)
    float8.assert_accurate(op, {"out": out}, real)


def test_what_an_fp8_op_is_given():
    codes, scales, _ = Call.of(*qkv(), (8, "head", "absent"))
    problem = problem_of(StandIn, *codes, **scales | {"scale_block": np.int64(8)})
    assert [x.data_ptr() for x in problem[:3]] == [x.data_ptr() for x in codes]
    assert (problem.scale_block, problem.out_dtype, problem.precision) == (8, torch.bfloat16, None)
    assert problem.q_scale.shape == (2, 3, 2, 3)
    assert (problem.k_scale.shape, problem.k_scale.stride()) == ((2, 37, 2), (0, 0, 1))
    problem = problem_of(StandIn, *codes, scale_block=8, output_dtype=torch.float64)
    assert (problem.scale_block, problem.out_dtype) == (1, torch.float32)
    assert problem.q_scale.shape == codes[0].shape[:-1] and (problem.q_scale == 1).all()


@pytest.mark.parametrize("kind", ["padded", "paged", "decoding"])
def test_a_cache_is_not_widened(kind):
    *inputs, mask = {"padded": padded, "paged": paged}.get(kind, lambda: [*qkv(2, 1, 300), None])()
    codes, scales, _ = Call.of(*inputs, "row" if kind == "paged" else 8)
    problem = problem_of(fmha.reference.FwOp, *codes, mask, **scales)
    assert (problem.q.dtype, problem.q_scale, problem.scale_block) == (torch.bfloat16, None, 1)
    assert (problem.k.data_ptr(), problem.v.data_ptr()) == tuple(x.data_ptr() for x in codes[1:])
    assert problem.k_scale.shape == problem.k.shape[:3]


def test_repeats_are_widened_once():
    q, k, _ = (x.to(CODES) for x in qkv())
    k = k[:1].expand(2, -1, -1, 3, -1)
    problem = problem_of(fmha.reference.FwOp, q, k, k, k_scale=torch.rand(2))
    assert problem.k.dtype == torch.bfloat16 and problem.k_scale is None
    assert problem.k.untyped_storage().nbytes() == 37 * 2 * 16 * 2


def test_blocks_of_a_cache_under_a_wide_query(op):
    q, k, v, mask = padded()
    keys, values = float8.coded(k, 8), float8.coded(v, 8)
    scales = {"k_scale": keys.scale, "v_scale": values.scale, "scale_block": 8}
    out = attention(q, keys.codes, values.codes, mask, **scales)
    oracle.assert_accurate({"out": out}, q, keys.real, values.real, mask)


def test_a_huge_block_takes_no_memory():
    codes, scales, real = Call.of(*qkv(), "batch")
    out = attention(*codes, **scales | {"scale_block": 2**40})
    float8.assert_accurate(PORTABLE, {"out": out}, real)


@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_inputs(op, sizes):
    codes, scales, _ = Call.of(*qkv(*sizes), 2)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*codes, **scales)
    assert (out.shape, out.dtype) == (codes[0].shape, torch.bfloat16)
    assert not out.any() and (lse == -torch.inf).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, CODES], ids=str)
def test_a_bias_is_never_read_as_float8(dtype):
    codes, scales, real = Call.of(*qkv())
    bias = torch.randn(21, 37).to(dtype)
    out = attention(*codes, bias, **scales)
    float8.assert_accurate(PORTABLE, {"out": out}, real, bias.float())


def test_dropout_is_that_of_the_widened_call():
    codes = [x.to(CODES) for x in qkv()]
    found = []
    for inputs in codes, [x.bfloat16() for x in codes]:
        torch.manual_seed(3)
        found.append(attention(*inputs, p=0.5))
    assert torch.equal(*found)


def test_chunks_with_alibi():
    (q, k, v), scales, real = Call.of(*qkv(keys=40), 8)
    slopes, parts = torch.rand(2, 3), []
    for start, end in (0, 16), (16, 40):
        own = {name: scales[name][:, start // 8 : end // 8] for name in ("k_scale", "v_scale")}
        chunk = q, k[:, start:end], v[:, start:end]
        options = scales | own | {"alibi_slopes": slopes, "keys_after": 40 - end}
        parts.append(fmha.memory_efficient_attention_partial(*chunk, **options))
    out, lse = fmha.merge_attentions(*zip(*parts, strict=True))
    float8.assert_accurate(PORTABLE, {"out": out, "lse": lse}, real, alibi_slopes=slopes)


def test_autocast_leaves_the_codes_alone(op):
    codes, scales, _ = Call.of(*qkv())
    with torch.autocast("cpu", torch.float16):
        out = attention(*codes, **scales)
    assert out.dtype == torch.bfloat16 and torch.equal(out, attention(*codes, **scales))


def test_calls_share_a_plan_but_not_across_block_sizes(op):
    plans._plans.clear()
    for block in 8, 8, 7:  # Both give the query three blocks.
        codes, scales, real = Call.of(*qkv(), (block, "number", "number"))
        float8.assert_accurate(op, {"out": attention(*codes, **scales)}, real)
    assert sum(map(len, plans._plans.values())) == 2


@pytest.mark.parametrize("heads", [(), (2,)])
def test_inputs_carry_everything(op, heads):
    codes, scales, real = Call.of(*qkv(heads=heads), 8)
    inputs = fmha.Inputs(*codes, **scales)
    outputs = [fmha._memory_efficient_attention_forward(inputs, None)]
    assert op.supports(inputs) == op.SUPPORTS_FLOAT8_QUERY
    if op is StandIn:
        inputs.normalize_bmhk()
        outputs.append(op.apply(inputs, False)[0].view_as(outputs[0]))
    else:
        with pytest.raises(ValueError, match="does not support a float8 query"):
            op.apply(inputs, False)
    for out in outputs:
        float8.assert_accurate(op, {"out": out}, real)


@pytest.mark.parametrize("lengths", [(21, 37), (1, 300)])
def test_an_op_in_the_style_of_xformers_gets_wide_inputs(lengths):
    class Particular(framework.ApplyFwOp):
        @classmethod
        def not_supported_reasons(cls, d):
            return [] if d.key.dtype == torch.bfloat16 and d.q_scale is None else ["float8"]

    codes, scales, real = Call.of(*qkv(2, *lengths), 8)
    for op in framework.ApplyFwOp, Particular:
        outputs = [attention(*codes, **scales, op=op)]
        outputs.append(fmha._memory_efficient_attention_forward(fmha.Inputs(*codes, **scales), op))
        for out in outputs:
            float8.assert_accurate(op, {"out": out}, real)


def test_after_a_failed_build_the_call_is_widened(monkeypatch):
    class Unbuildable(StandIn):
        @classmethod
        def _plan(cls, draft, needs_gradient):
            raise BuildError("no disk")

    monkeypatch.setattr(_failures, "_reasons", {})
    monkeypatch.setattr(_warnings, "_warned", set())
    codes, scales, real = Call.of(*qkv(), 8)
    fmha.register(Unbuildable)
    try:
        with pytest.warns(RuntimeWarning, match="could not build"):
            out = attention(*codes, **scales)
        assert "failed to build: no disk" in fmha.explain(*codes, **scales).without_fp8
    finally:
        fmha.unregister(Unbuildable)
    float8.assert_accurate(PORTABLE, {"out": out}, real)


def test_a_compiled_call(op):
    function = compiled(attention)
    for form in "number", 8, 5:
        codes, scales, real = Call.of(*qkv(), form)
        float8.assert_accurate(op, {"out": function(*codes, CAUSAL, **scales)}, real, CAUSAL)


@pytest.mark.parametrize("wants_lse", [False, True])
def test_a_compiled_call_says_whether_it_needs_the_lse(wants_lse, monkeypatch):
    monkeypatch.setattr(StandIn, "_MAY_SKIP_LSE", True)
    monkeypatch.setattr(StandIn, "run", run := mock.Mock(wraps=StandIn.run))
    function = fmha.memory_efficient_attention_forward_requires_grad if wants_lse else attention
    compiled(function)(*Call.of(*qkv(), "absent").codes, op=StandIn)
    assert run.call_args.args[0].wants_lse == wants_lse


def test_an_exported_program_keeps_its_options(stand_in):
    class Model(torch.nn.Module):
        def forward(self, codes, scales, wide):
            return attention(*codes, **scales, scale_block=8), attention(*wide, precision="fp8")

    codes, scales, real = Call.of(*(wide := qkv()), 8)
    del scales["scale_block"]
    arguments, stored = (codes, scales, wide), io.BytesIO()
    torch.export.save(program := torch.export.export(Model(), arguments), stored)
    stored.seek(0)
    with fmha.record() as record:
        found = torch.export.load(stored).module()(*arguments)
    assert [entry.decision.forward for entry in record] == [StandIn] * 2
    torch.testing.assert_close(found, Model()(*arguments), atol=0, rtol=0)
    coded, plain = program.run_decompositions(fmha.decompositions()).module()(*arguments)
    assert coded.dtype == torch.bfloat16
    float8.assert_accurate(StandIn, {"out": coded}, real)
    oracle.assert_accurate({"out": plain}, *wide)


@pytest.mark.parametrize("form", ["tensor", "head", 8])
def test_vmap(op, form):
    calls = [Call.of(*qkv(), form) for _ in range(2)]
    codes = [torch.stack(x) for x in zip(*(call.codes for call in calls), strict=True)]
    block = calls[0].scales["scale_block"]
    scales = {f"{n}_scale": torch.stack([x.scales[f"{n}_scale"] for x in calls]) for n in "qkv"}
    outputs = torch.vmap(lambda x, s: attention(*x, **s, scale_block=block))(codes, scales)
    for out, call in zip(outputs, calls, strict=True):
        float8.assert_accurate(op, {"out": out}, call.real)


def _carrying(x, dtype=torch.float16):
    codes, scale, real = float8.coded(x, "batch")
    return pack_fp8_tensorwise_per_head(codes, scale[:, 0], dtype), real


def _shifted(x):
    carrying = ScaledTensor(x.to(CODES), torch.tensor(0.5), torch.add, torch.float16)
    return carrying, x.to(CODES).double() + 0.5


def _plain(x):
    return x.half(), x.half().double()


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_scaled_tensors_are_unpacked(op, heads):
    given, real = zip(*map(_carrying, qkv(heads=heads)), strict=True)
    assert fmha.explain(*given).call.dtype == "float8_e4m3fn"
    by_inputs = fmha._memory_efficient_attention_forward(fmha.Inputs(*given, CAUSAL), None)
    for out in attention(*given, CAUSAL), by_inputs:
        assert out.dtype == torch.float16
        float8.assert_accurate(op, {"out": out}, real, CAUSAL)
    assert fmha.memory_efficient_attention_partial(*given)[0].dtype == torch.float32
    with pytest.raises(ValueError, match="k_scale is given for a ScaledTensor"):
        attention(*given, k_scale=2.0)


def test_scaled_tensors_in_a_compiled_call():
    given = [_carrying(x)[0] for x in qkv()]
    assert torch.equal(compiled(attention)(*given), attention(*given))


@pytest.mark.parametrize(
    "makers",
    [
        (_shifted, _shifted, _shifted),
        (_shifted, _carrying, _carrying),
        (_carrying, _shifted, _carrying),
        (_carrying, _plain, _plain),
        (_plain, _carrying, _carrying),
    ],
)
def test_any_mix_of_scaled_tensors(makers):
    given, (q, k, v) = zip(*(make(x) for make, x in zip(makers, qkv(), strict=True)), strict=True)
    out = attention(*given)
    assert out.dtype == torch.float16
    oracle.assert_accurate({"out": out}, q.half(), k, v)


def test_sdpa_applies_the_function_of_a_scaled_tensor():
    given, real = zip(*map(_shifted, qkv(1, 4, 4, (4,))), strict=True)
    expected = fmha.scaled_dot_product_attention(*(x.half() for x in real))
    assert torch.equal(fmha.scaled_dot_product_attention(*given), expected)


def test_precision_is_only_a_permission():
    q, k, v = qkv(grad=True)
    with fmha.record() as record:
        framework.check(lambda *x: attention(*x, precision="fp8"), q, k, v)
    assert record.calls == 1  # The backward had nothing to repeat.
    assert "the products are in float32 and not in FP8, since cutlass_fp8F" in str(record)


def test_precision_is_never_a_default(stand_in):
    assert fmha.explain(*qkv()).forward is PORTABLE


WAYS = {
    "eager": lambda function: function,
    "compiled": compiled,
    "checkpointed": lambda function: lambda *x: checkpoint(function, *x, use_reentrant=False),
    "mapped": lambda function: lambda *x: torch.vmap(function)(*(y[None] for y in x))[0],
}


def _gradients(function, leaves, order=1):
    torch.manual_seed(1)
    out = function(*leaves)
    found = torch.autograd.grad(out, leaves, torch.randn_like(out), create_graph=order > 1)
    if order > 1:
        found = torch.autograd.grad(sum(x.square().sum() for x in found), leaves)
    return out.detach(), found


@pytest.mark.parametrize("way", WAYS)
def test_the_gradients_are_those_of_a_plain_call(stand_in, way):
    def attend(q, k, v, sinks, precision="fp8"):
        k, v = (x.expand(-1, -1, -1, 3, -1) for x in (k, v))
        return attention(8 * q, k, v, CAUSAL, sinks=sinks, precision=precision)

    leaves = [*qkv(grad=True), torch.full((2, 3), 9.0, requires_grad=True)]
    out, found = _gradients(WAYS[way](attend), leaves)
    plain, expected = _gradients(lambda *x: attend(*x, precision=None), leaves)
    assert (out - plain).abs().max() > 0.05
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", ["dropout", "second order", "class", "name", "force"])
def test_the_forward_is_repeated_however_it_was_called(stand_in, how):
    leaves, order = qkv(grad=True), 1 + (how == "second order")
    p, op = 0.5 * (how == "dropout"), {"class": StandIn, "name": StandIn.NAME}.get(how)
    with fmha.force((StandIn, fmha.portable.BwOp) if how == "force" else None):
        out, found = _gradients(
            lambda *x: attention(*x, p=p, op=op, precision="fp8"), leaves, order
        )
    plain, expected = _gradients(lambda *x: attention(*x, p=p), leaves, order)
    assert not torch.equal(out, plain)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_manual_backward_refuses_the_lse_of_fp8():
    inputs = qkv()
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs)
    with pytest.raises(ValueError, match="LSE of FP8 products fits no backward"):
        fmha.memory_efficient_attention_backward(out, out, lse, *inputs, precision="fp8")


def test_compare_gives_an_fp8_op_its_own_tolerance(stand_in):
    codes, scales, _ = Call.of(*(wide := qkv(1, 9, 20, (1,))), 8)
    for inputs, options in (codes, scales), (wide, {"precision": "fp8", "needs_gradient": True}):
        comparison = fmha.compare(*inputs, **options, repeats=1)
        rows = {row.backend: row for row in comparison.measurements}
        assert 0 < rows[StandIn.NAME].l2_error < rows[StandIn.NAME].l2_tolerance
        assert rows["portable"].l2_tolerance is None and rows["portable"].errors["out"] < 0.02
        assert "stand_inF has FP8 products" in str(comparison)


@pytest.mark.parametrize("dtype", [torch.float32, CODES], ids=str)
def test_a_first_call_frees_its_inputs_without_a_garbage_collection(dtype):
    inputs = [x.to(dtype) for x in qkv(queries=23)]
    storages = [StorageWeakRef(x.untyped_storage()) for x in inputs]
    plans._plans.clear()
    gc.disable()
    try:
        attention(*inputs, CAUSAL)
        del inputs
        assert all(x.expired() for x in storages)
    finally:
        gc.enable()
