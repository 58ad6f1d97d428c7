"""The smaller names of xFormers' interface."""

import importlib

import pytest
import torch
from framework import attention, tensors

import fmha
from fmha.dispatch._order import BUILT_IN


@pytest.mark.parametrize("name", [*BUILT_IN, "flash3", "cutlass_blackwell"])
def test_backends_import_as_submodules(name):
    module = importlib.import_module(f"fmha.{name}")
    assert module is getattr(fmha, name) and issubclass(module.FwOp, fmha.AttentionFwOpBase)


@pytest.mark.parametrize("name", ["cutlass_blackwell"])
def test_absent_backends_say_so(name):
    op, inputs = getattr(fmha, name).FwOp, tensors()
    assert not op.is_available() and not op.supports(fmha.Inputs(*inputs))
    with pytest.raises(ValueError, match=f"{name} backend is not in this release"):
        attention(*inputs, op=(op, None))


def test_op_tuples():
    pairs = [value for name, value in vars(fmha).items() if name.startswith("MemoryEfficient")]
    assert len(pairs) == 6
    for forward, backward in pairs:
        assert issubclass(forward, fmha.AttentionFwOpBase) and forward.SUPPORTED_DTYPES
        assert issubclass(backward, fmha.AttentionBwOpBase)


def test_every_op_lists_its_devices():
    for op in fmha.ALL_FW_OPS + fmha.ALL_BW_OPS:
        assert "cuda" in set(op.SUPPORTED_DEVICES)
    assert "hpu" in fmha.portable.FwOp.SUPPORTED_DEVICES


def test_dispatch_queries():
    inputs = fmha.Inputs(*tensors())
    decision = fmha.explain(inputs.query, inputs.key, inputs.value)
    assert fmha.dispatch._dispatch_fw(inputs, True) is decision.forward
    assert fmha.dispatch._dispatch_bw(inputs, None) is decision.backward
    assert fmha.dispatch._dispatch_fw_priority_list(inputs, True)[-1] is fmha.portable.FwOp


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_unbind_and_stack_are_views(dim):
    x = torch.randn(3, 4, 5, requires_grad=True)
    parts = fmha.unbind(x, dim)
    assert fmha.get_stack_strides(parts, dim) == x.stride()
    stacked, grad = fmha.stack_or_none(parts, dim), torch.randn_like(x)
    assert torch.equal(stacked, x) and stacked.data_ptr() == x.data_ptr()
    (found,) = torch.autograd.grad(stacked, x, grad, retain_graph=True)
    assert torch.equal(found, grad) and found.data_ptr() == grad.data_ptr()
    (found,) = torch.autograd.grad(parts[1].sum(), x)
    assert found.select(dim, 1).all() and found.sum() == parts[1].numel()


def test_stacks_that_need_a_copy():
    x = torch.randn(4, 6)
    for parts in ([x[0]], [x[0], x[1].clone()], [x[0], x[1], x[3]], [x[1], x[0]], [x[0], x[1, :3]]):
        assert fmha.stack_or_none(parts, 0) is None


def test_common_helpers():
    x = torch.randn(6, 5, 12)
    assert torch.equal(fmha.common.bmk2bmhk(x, 3)[1, :, 2], x[5])
    reasons = []
    fmha.common.check_lastdim_alignment_stride1(reasons, "query", x, 4)
    assert not reasons
    fmha.common.check_lastdim_alignment_stride1(reasons, "query", x[..., ::2], 4)
    assert len(reasons) == 2


def test_scaled_tensor():
    x, scale = torch.randn(2, 5, 3, 8).to(torch.float8_e4m3fn), torch.rand(2, 3)
    scaled = fmha.common.pack_fp8_tensorwise_per_head(x, scale, torch.float32)
    torch.testing.assert_close(scaled.dequantize(), x.float() * scale[:, None, :, None])
    assert type(scaled.unpack()[0]) is torch.Tensor
