"""PyTorch's own attention function, routed through fmha."""

import pytest
import torch
import torch.nn.functional as F
from framework import DEVICE, DTYPE, check, tensors
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, bias, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_earlier

import fmha
from fmha.integrations.sdpa import install

registry = torch.nn.attention
TOLERANCE = {"atol": 32 * torch.finfo(DTYPE).eps, "rtol": 32 * torch.finfo(DTYPE).eps}


def randn(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def routed(function):
    """Checks that the result is torch's own, and returns the record."""
    expected = function()
    with install(), fmha.record() as report:
        found = function()
    torch.testing.assert_close(found, expected, **TOLERANCE)
    return report


def calls_of(function):
    with fmha.record() as report:
        function()
    return report.calls


@pytest.mark.parametrize(
    "function", [imported_earlier, torch.ops.aten.scaled_dot_product_attention]
)
def test_forward_and_backward(function):
    def attend(*inputs):
        heads_first = (x.transpose(1, 2) for x in inputs[:3])
        return function(*heads_first, is_causal=True, scale=0.3).transpose(1, 2)

    with install(), fmha.record() as report:
        check(attend, *tensors(), fmha.LowerTriangularMask(), scale=0.3)
    assert report.calls == 1 and not report.left_to_torch


def test_it_is_switched_by_pytorchs_registry():
    q, tag = randn(1, 2, 8, 64), torch.compiler.config.cache_key_tag

    def is_on():
        is_named = registry.current_flash_attention_impl() == "fmha"
        assert calls_of(lambda: F.scaled_dot_product_attention(q, q, q)) == is_named
        assert (torch.compiler.config.cache_key_tag != tag) == is_named
        return is_named

    assert not is_on()
    with install():
        with install():
            assert is_on()
        assert is_on()
    assert not is_on()
    handle = install()
    assert is_on()
    handle.close()
    registry.activate_flash_attention_impl("fmha")
    assert is_on()
    registry.restore_flash_attention_impl()
    assert not is_on()


CALLS = {
    "grouped": lambda: ((randn(2, 4, 9, 64), *randn(2, 2, 2, 7, 64)), {"enable_gqa": True}),
    "broadcast": lambda: ((randn(3, 2, 2, 9, 64), *randn(2, 1, 7, 64)), {}),
    "rank 2": lambda: (randn(3, 9, 64), {}),
    "boolean mask": lambda: (randn(3, 2, 2, 9, 64), {"attn_mask": randn(2, 1, 1, 9) > -1}),
    "bias": lambda: (randn(3, 2, 2, 9, 64), {"attn_mask": randn(9, 9)}),
    "causal bias": lambda: (randn(3, 2, 2, 9, 64), {"attn_mask": bias.causal_upper_left(9, 9)}),
    "no queries": lambda: ((randn(2, 2, 0, 64), *randn(2, 2, 2, 7, 64)), {}),
}


@pytest.mark.parametrize("call", CALLS)
def test_what_fmha_takes(call):
    inputs, options = CALLS[call]()
    report = routed(lambda: F.scaled_dot_product_attention(*inputs, **options))
    assert report.calls == 1 and not report.left_to_torch


def nested(layout):
    if layout == torch.jagged:
        x = torch.nested.nested_tensor([randn(n, 2, 64) for n in (3, 8)], layout=layout).transpose(
            1, 2
        )
    else:
        x = torch.nested.nested_tensor([randn(2, n, 64) for n in (3, 8)])
    return lambda: F.scaled_dot_product_attention(x, x, x).unbind()


def second_derivative():
    q = randn(1, 2, 8, 64).requires_grad_()

    def differentiate():
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(q, q, q)
        (dq,) = torch.autograd.grad(out.sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), q)

    return differentiate


def tangent():
    q = randn(2, 8, 64)

    def differentiate():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(q, q)
            return forward_ad.unpack_dual(F.scaled_dot_product_attention(dual, q, q)).tangent

    return differentiate


def mapped():
    q = randn(3, 2, 8, 64)
    return lambda: torch.vmap(
        torch.func.grad(lambda x: F.scaled_dot_product_attention(x, x, x).sum())
    )(q)


def on_meta():
    q = torch.empty(1, 2, 8, 64, device="meta")
    return lambda: F.scaled_dot_product_attention(q, q, q).shape


def huge_scale():
    q = torch.zeros(2, 8, 64, device=DEVICE)
    return lambda: F.scaled_dot_product_attention(q, q, q, scale=1e36)


KEPT = {
    "nested": (lambda: nested(torch.strided), "nested"),
    "jagged": (lambda: nested(torch.jagged), "nested"),
    "math": (second_derivative, "math backend"),
    "forward mode": (tangent, "forward-mode"),
    "vmap": (mapped, "function transform"),
    "meta": (on_meta, "device is meta"),
    "past a limit": (huge_scale, "scale is 1e+36"),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("call", KEPT)
def test_what_is_left_to_torch(call):
    make, reason = KEPT[call]
    report = routed(make())
    assert report.calls == 0 and any(reason in x for x in report.to_dict()["left_to_torch"])
    assert reason in str(report).partition("Left to torch")[2]


def test_errors_are_torchs_own_unless_an_op_is_forced():
    q = randn(1, 2, 8, 64)
    with install():
        with pytest.raises(RuntimeError, match="same dtype"):
            F.scaled_dot_product_attention(q, q.double(), q)
        with fmha.force("cutlass"), pytest.raises(ValueError, match="forced by"):
            F.scaled_dot_product_attention(*[q.double()] * 3)


@pytest.mark.parametrize("mask", [None, "key_padding_mask", "attn_mask"])
@pytest.mark.parametrize("trains", [False, True])
def test_multihead_attention(trains, mask):
    """Without gradients it takes a fast path, which calls no attention function."""
    layer = nn.MultiheadAttention(128, 2, batch_first=True).to(DEVICE, DTYPE).train(trains)
    x, hidden = randn(3, 9, 128), torch.arange(9, device=DEVICE) > randn(9, 1).abs() * 4
    options = {None: {}, "key_padding_mask": {mask: hidden[:3]}, "attn_mask": {mask: hidden}}[mask]
    with torch.set_grad_enabled(trains):
        assert routed(lambda: layer(x, x, x, need_weights=False, **options)[0]).calls == 1
        assert routed(lambda: layer(x, x, x, **options)).calls == 0


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.inference_mode()
def test_transformer_encoder():
    layer = nn.TransformerEncoderLayer(128, 2, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).to(DEVICE, DTYPE).eval(), randn(2, 9, 128)
    assert routed(lambda: encoder(x)).calls == 2
    padding = torch.arange(9, device=DEVICE) >= torch.tensor([[9], [4]], device=DEVICE)
    report = routed(lambda: encoder(x, src_key_padding_mask=padding))
    assert list(report.left_to_torch) == ["the tensors are nested"]


def test_under_autocast():
    q = randn(1, 2, 8, 64).float()
    with torch.autocast(DEVICE.type, torch.float16), install(), fmha.record() as report:
        assert F.scaled_dot_product_attention(q, q, q).dtype == torch.float16
    assert [entry.decision.call.dtype for entry in report] == ["float16"]


@pytest.mark.parametrize("trains", [False, True])
def test_under_compile(trains):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend(q, k, v, bias=None):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(*heads_first).transpose(1, 2)

    with install(), fmha.record() as report, torch.inference_mode(not trains):
        check(attend, *tensors()) if trains else attend(*tensors(grad=False))
    assert report.calls == 1


def test_an_exported_program_stays_pytorchs():
    layer, x = nn.TransformerEncoderLayer(128, 2, 32, 0.0).to(DEVICE, DTYPE), randn(9, 2, 128)
    with install():
        program = torch.export.export(layer, (x,)).run_decompositions()
    assert not any("fmha" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), layer(x), **TOLERANCE)


def test_timm():
    model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", depth=2)
    model, images = model.to(DEVICE, DTYPE).eval(), randn(2, 3, 224, 224)
    assert routed(lambda: model(images)).calls == 2
