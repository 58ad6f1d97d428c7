"""Other people's ops: in xFormers' style, as subclasses of ours, and registered."""

import dataclasses
import runpy

import oracle
import pytest
import torch
from framework import DEVICE, ApplyFwOp, attention, check, meta, tensors
from paths import ROOT

import fmha
from fmha import attn_bias
from fmha.dispatch import _registry

EXAMPLE = ROOT / "examples" / "custom_backend.py"


class ApplyBwOp(fmha.AttentionBwOpBase):
    NAME = "applyB"
    SUPPORTED_ATTN_BIAS_TYPES = ApplyFwOp.SUPPORTED_ATTN_BIAS_TYPES
    SUPPORTS_BMGHK = SUPPORTS_ATTN_BIAS_GRAD = True

    @classmethod
    def apply(cls, ctx, inp, grad):
        assert ctx.out.shape == grad.shape
        with torch.enable_grad():
            arguments = inp.query, inp.key, inp.value, inp.attn_bias, grad
            results = oracle.evaluate(torch.float64, *arguments)
        return fmha.Gradients(*(x.to(grad.dtype) for x in list(results.values())[2:]))


class WrappingFwOp(fmha.portable.FwOp):
    @classmethod
    def apply(cls, inp, needs_gradient):
        return super().apply(inp, needs_gradient)


class WrappingBwOp(fmha.portable.BwOp):
    @classmethod
    def apply(cls, ctx, inp, grad):
        return super().apply(ctx, inp, grad)


@pytest.fixture(autouse=True)
def _restore_registry():
    before = {backend.name for backend in _registry.backends()}
    yield
    for name in {backend.name for backend in _registry.backends()} - before:
        fmha.unregister(name)


@pytest.mark.parametrize(
    "op",
    [
        (ApplyFwOp, ApplyBwOp),
        (ApplyFwOp, fmha.portable.BwOp),
        (fmha.portable.FwOp, ApplyBwOp),
        (WrappingFwOp, WrappingBwOp),
    ],
    ids=lambda op: "+".join(half.__name__ for half in op),
)
@pytest.mark.parametrize(("heads", "kv_heads"), [((), ()), ((2,), (2,)), ((2, 3), (2, 1))])
@pytest.mark.parametrize("bias", ["none", "causal", "full", "broadcast"])
@pytest.mark.parametrize("transformed", [False, True])
def test_apply_pairs_with_anything(op, heads, kv_heads, bias, transformed):
    q, k, v = tensors(heads=heads, kv_heads=kv_heads)
    bias = {
        "none": None,
        "causal": fmha.LowerTriangularMask(),
        "full": torch.randn(2, *heads, 24, 24).to(q).requires_grad_(),
        "broadcast": torch.randn(24, 24).to(q).requires_grad_(),
    }[bias]

    def call(q, k, v, bias):
        if transformed:
            return torch.vmap(lambda q: attention(q, k, v, bias, op=op))(q[None])[0]
        return attention(q, k, v, bias, op=op)

    check(call, q, k, v, bias)


def test_an_apply_op_is_held_to_its_listed_bias_types():
    class Renamed(fmha.LowerTriangularMask):
        pass

    q, k, v = tensors()

    def reasons(bias):
        return ApplyFwOp.not_supported_reasons(fmha.Inputs(q, k, v, bias))

    scores = q.new_zeros(24, 24)
    assert not reasons(Renamed()) and not reasons(torch.nn.Parameter(scores))
    assert "WithTensorBias" in reasons(fmha.LowerTriangularMask().add_bias(scores))[0]
    assert "boolean" in reasons(scores.bool())[0]
    assert "invalid" in reasons(scores[:5])[0]


def test_bias_types_derive_from_mask_parts():
    class Banded(fmha.portable.FwOp):
        SUPPORTED_MASK_PARTS = frozenset({fmha.common.MaskPart.BAND})

    assert len(fmha.portable.FwOp.SUPPORTED_ATTN_BIAS_TYPES) == 26
    assert set(Banded.SUPPORTED_ATTN_BIAS_TYPES) == {
        type(None),
        attn_bias.LowerTriangularMask,
        attn_bias.LowerTriangularFromBottomRightMask,
        attn_bias.LowerTriangularFromBottomRightLocalAttentionMask,
        attn_bias.LocalAttentionFromBottomRightMask,
    }


def test_a_subclass_may_narrow_or_change_our_op():
    class Narrow(fmha.portable.FwOp):
        SUPPORTED_ATTN_BIAS_TYPES = (type(None),)

    class Doubling(fmha.portable.FwOp):
        @classmethod
        def apply(cls, inp, needs_gradient):
            return super().apply(dataclasses.replace(inp, value=2 * inp.value), needs_gradient)

    q, k, v = tensors(grad=False)
    with pytest.raises(ValueError, match="attn_bias is LowerTriangularMask; needs None"):
        attention(q, k, v, fmha.LowerTriangularMask(), op=Narrow)
    assert torch.equal(attention(q, k, v, op=Doubling), attention(q, k, 2 * v, op=Narrow))


def test_overridden_reasons_are_asked_on_every_call():
    class Picky(fmha.portable.FwOp):
        @classmethod
        def not_supported_reasons(cls, d):
            return super().not_supported_reasons(d) + ["has an offset"] * d.query.storage_offset()

    storage = torch.zeros(65)
    aligned, shifted = storage[:64].view(1, 1, 64), storage[1:].view(1, 1, 64)
    attention(aligned, aligned, aligned, op=Picky)
    with pytest.raises(ValueError, match="has an offset"):
        attention(shifted, aligned, aligned, op=Picky)


def test_an_apply_op_cannot_drop_the_gradient_of_the_lse():
    function = fmha.memory_efficient_attention_forward_requires_grad
    _, lse = function(*tensors(), op=(None, ApplyBwOp))
    with pytest.raises(NotImplementedError, match="depends on the LSE"):
        lse.sum().backward()


def test_dropout_pairs_only_ops_with_one_generator():
    class Pinning(ApplyFwOp):
        SUPPORTS_DROPOUT = True

        @classmethod
        def apply(cls, inp, needs_gradient):
            out, context = super().apply(inp, needs_gradient)
            return out, dataclasses.replace(context, op_bw=ApplyBwOp)

    class OwnGenerator(fmha.portable.FwOp):
        NAME = "own"
        DROPOUT_GENERATOR = "own"

    inputs = tensors()
    check(lambda *x: attention(*x, p=0.5, op=Pinning), *inputs)
    with pytest.raises(ValueError, match="cannot repeat the dropout"):
        attention(*inputs, p=0.5, op=(Pinning, fmha.portable.BwOp))
    fmha.register(OwnGenerator)
    assert fmha.explain(*inputs).forward is OwnGenerator
    assert "no backward op can follow" in fmha.explain(*inputs, p=0.5).candidates[0].reasons[0]


def test_a_subclass_keeps_its_dropout_for_the_backward():
    inputs, grads = tensors(), []
    for op in ((WrappingFwOp, WrappingBwOp), "portable"):
        torch.manual_seed(1)
        grads.append(torch.autograd.grad(attention(*inputs, p=0.5, op=op).sum(), inputs))
    torch.testing.assert_close(*grads, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("place", "target", "expected"),
    [
        ({}, "sm80", ["applyF", "cutlassF", "tritonF", "portableF"]),
        ({"after": "triton"}, "sm80", ["cutlassF", "tritonF", "applyF", "portableF"]),
        ({"before": fmha.triton.FwOp}, "sm90", ["cutlassF", "applyF", "tritonF"]),
        ({"after": "triton"}, "cpu", ["applyF", "portableF"]),
        ({"automatic": False}, "cpu", ["portableF"]),
    ],
)
def test_place_in_the_order(place, target, expected):
    assert fmha.register(ApplyFwOp, **place) is ApplyFwOp
    names = [op.NAME for op, _ in fmha.explain(*meta(), target=target).candidates]
    names = [name for name in names if name in ("applyF", "cutlassF", "tritonF", "portableF")]
    assert names[: len(expected)] == expected and ApplyFwOp in fmha.ALL_FW_OPS


def test_registration_takes_effect_at_once_and_can_be_undone():
    inputs = tensors()
    with fmha.record() as report:
        attention(*inputs)
        fmha.register((ApplyFwOp, ApplyBwOp), name="mine")
        attention(*inputs)
        with pytest.raises(ValueError, match="already registered"):
            fmha.register(ApplyFwOp)
        fmha.unregister("mine")
        attention(*inputs)
    assert [(x.decision.backward is ApplyBwOp, x.count) for x in report] == [(False, 2), (True, 1)]
    with pytest.raises(ValueError, match="built in"):
        fmha.unregister("portable")


def test_an_op_whose_check_raises_is_passed_over():
    @fmha.register
    class Faulty(ApplyFwOp):
        @classmethod
        def not_supported_reasons(cls, d):
            raise KeyError("float64")

    check(attention, *tensors())
    assert "raised KeyError" in dict(fmha.explain(*tensors()).candidates)[Faulty][0]


def test_entry_points(tmp_path, monkeypatch):
    metadata = tmp_path / "plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    entries = "[fmha.backends]\nbroken = no_such_module\nmine = framework:ApplyFwOp\n"
    (metadata / "entry_points.txt").write_text(entries)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(_registry, "_plugins_loaded", False)
    monkeypatch.setattr(_registry, "plugin_errors", {})
    with pytest.warns(RuntimeWarning, match="'broken'.*ModuleNotFoundError"):
        assert fmha.explain(*meta()).forward is ApplyFwOp
    with fmha.disable("mine"):
        assert fmha.explain(*meta()).forward is not ApplyFwOp


def test_the_example(capsys):
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "fewKeysF + " in printed and "there are 100 keys; needs at most 16" in printed
    bias = torch.randn(24, 8, device=DEVICE)
    bias[3] = -torch.inf
    inputs = tensors(keys=8, heads=(2, 3), kv_heads=(2, 1), dtype=torch.float32)
    check(lambda *x: attention(*x, op=(example["FewKeysOp"], fmha.portable.BwOp)), *inputs, bias)
