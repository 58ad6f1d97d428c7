"""What the released commit 1f0b69b saved still loads, and gives the right values.

data/1f0b69b/make.py made the files. More masks are in test_mask_updates.py.
"""

import json
import operator

import oracle
import paths
import pytest
import torch

import fmha

DATA = paths.DATA / "1f0b69b"
KEYS = json.loads((DATA / "op-keys.json").read_text())
PROGRAMS = ["causal", "packed", "modifiers", "tiles", "op", "op-name", "force", "disable"]


def load(name):
    return torch.load(DATA / f"{name}.pt")


def load_program(name):
    return torch.export.load(DATA / f"{name}.pt2").module()


def qkv(queries=12, keys=12, size=8, **options):
    return [
        torch.randn(1, n, 2, size, requires_grad=True, **options) for n in (queries, keys, keys)
    ]


def assert_right(out, q, k, v, bias=None, **modifiers):
    """The output, and the gradient of everything that requires one."""
    leaves = {"dq": q, "dk": k, "dv": v, "dbias": bias, "dsinks": modifiers.get("sinks")}
    leaves = {name: x for name, x in leaves.items() if getattr(x, "requires_grad", False)}
    grad_out = torch.randn_like(out)
    gradients = torch.autograd.grad(out, [*leaves.values()], grad_out)
    results = {"out": out, **dict(zip(leaves, gradients, strict=True))}
    oracle.assert_accurate(results, q, k, v, bias, grad_out, **modifiers)


def test_masks(device):
    for name, (mask, dense) in load("masks").items():
        print(name)
        assert type(mask) is getattr(fmha.attn_bias, name)
        inputs = qkv(*dense.shape[-2:], device=device)
        out = fmha.memory_efficient_attention(*inputs, mask.to(device))
        assert_right(out, *inputs, dense.to(device))


@pytest.mark.skipif(bool(torch.version.hip), reason="ROCm has another FP8 format")
def test_an_fp8_cache():
    saved, q = load("caches"), torch.randn(1, 1, 2, 32)
    stored, real = saved["fp8"]
    for x, parts, expected in zip(saved["original"], stored, real, strict=True):
        torch.testing.assert_close(fmha.dequantize_fp8(*parts), expected)
        assert all(map(torch.equal, fmha.quantize_fp8(x), parts))
    codes, words = zip(*stored, strict=True)
    out = fmha.memory_efficient_attention(q, *codes, fp8_scale_shift=words)
    oracle.assert_accurate({"out": out}, q, *real)


@pytest.mark.parametrize("groups", [1, 4])
def test_an_int4_cache(groups):
    saved, q = load("caches"), torch.randn(1, 1, 2, 32)
    stored, real = saved[f"int4-{groups}"]
    for x, rows, expected in zip(saved["original"], stored, real, strict=True):
        torch.testing.assert_close(fmha.dequantize_int4(rows, groups=groups), expected)
        assert torch.equal(fmha.quantize_int4(x, groups), rows)
    if groups == 1:  # For more, test_decoding.py holds the kernel to `dequantize_int4`.
        oracle.assert_accurate({"out": fmha.memory_efficient_attention(q, *stored)}, q, *real)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_runs_and_can_be_differentiated(name):
    extras, bias, modifiers = load("programs")[name]
    inputs = qkv()
    with fmha.record() as record:
        out = load_program(name)(*inputs, extras)
    assert_right(out, *inputs, bias, **modifiers)
    if name in ("op", "op-name", "force"):
        assert [x.decision.forward for x in record] == [fmha.reference.FwOp]


def test_a_program_keeps_what_it_disabled():
    with pytest.raises(NotImplementedError, match=r"portableF.*\s+disabled by fmha\.disable"):
        load_program("disable-all")(*qkv(), {})


def test_a_program_keeps_its_dynamic_length():
    inputs = qkv(37, 37)
    assert_right(load_program("causal")(*inputs, {}), *inputs, fmha.LowerTriangularMask())


def call_operator(q, k, v, **strings):
    """With the release's arguments. A saved program gives them by name."""
    tensors = "bias dense q_start k_start k_len pages seed k_scale_shift v_scale_shift cells"
    tensors += " by_query by_key range_start range_end slopes sinks"
    arguments = dict.fromkeys([*tensors.split(), "scale", "softcap", "output_dtype"])
    arguments |= {"extents": [], "band": [], "layout": "", "p": 0.0, "is_partial": False}
    arguments |= {"needs_gradient": q.requires_grad, "needs_bias_grad": False}
    arguments |= {"forward_op": "", "backward_op": "", "overrides": "", **strings}
    return torch.ops.fmha.attention(query=q, key=k, value=v, **arguments)[0]


@pytest.mark.parametrize("through", ["argument", "force"])
@pytest.mark.parametrize("name", KEYS)
def test_a_stored_key_still_means_its_op(name, through):
    """It runs that op, or is refused for that op's own reasons."""
    op, key = operator.attrgetter(name)(fmha), KEYS[name]
    half = "backward" if "BwOp" in name else "forward"
    inputs = [x.requires_grad_(half == "backward") for x in qkv(size=32)]
    strings = {"overrides": f"fmha.force,{key}"} if through == "force" else {f"{half}_op": key}
    if reasons := op.not_supported_reasons(fmha.Inputs(*inputs)):
        with pytest.raises(ValueError) as refusal:
            call_operator(*inputs, **strings)
        assert op.NAME in str(refusal.value) and reasons[0] in str(refusal.value)
    else:
        with fmha.record() as record:
            out = call_operator(*inputs, **strings)
        assert [getattr(x.decision, half) for x in record] == [op]
        oracle.assert_accurate({"out": out}, *inputs)
