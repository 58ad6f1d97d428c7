"""The merge gives the same results where its kernels cannot read a tensor, or cannot be built."""

import warnings

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import fmha
from fmha._merge import fused
from fmha._merge.running import RunningMerge
from fmha.native import BuildError, _triton_support


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(_triton_support, "has_kernels", lambda device: True)
    monkeypatch.setattr(_triton_support, "_given_up", set())


def tensors(device):
    """Two outputs, two LSEs, and the gradients of the results."""
    out, lse = (1, 5, 2, 64), (1, 2, 5)
    return [torch.randn(shape, device=device) for shape in (out, out, lse, lse, out, lse)]


def results(*tensors):
    leaves = [x.detach().requires_grad_() for x in tensors[:4]]
    merged = fmha.merge_attentions(leaves[:2], leaves[2:])
    found = *merged, *torch.autograd.grad(merged, leaves, tensors[4:])
    return [x.a if isinstance(x, TwoTensor) else x for x in found]


def in_float64(tensors):
    return [x.float() for x in results(*(x.double() for x in tensors))]


DISGUISES = {
    "wrapper": lambda x: TwoTensor(x, x.clone()),
    "negative view": lambda x: torch._neg_view(-x),
    "zero tensor": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


@pytest.mark.parametrize("disguise", DISGUISES)
@pytest.mark.parametrize("index", [1, 3, 4, 5], ids=["out", "lse", "grad_out", "grad_lse"])
def test_tensors_that_are_not_plain_memory(disguise, index, device):
    plain = tensors(device)
    if disguise == "zero tensor":
        plain[index].zero_()
    given = [DISGUISES[disguise](x) if i == index else x for i, x in enumerate(plain)]
    torch.testing.assert_close(results(*given), in_float64(plain))


def test_negative_views_throughout(device):
    plain = tensors(device)
    torch.testing.assert_close(results(*map(DISGUISES["negative view"], plain)), in_float64(plain))


def test_saved_tensors_that_come_back_disguised(device):
    plain = tensors(device)
    leaves = [x.clone().requires_grad_() for x in plain[:4]]
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch._neg_view):
        merged = fmha.merge_attentions(leaves[:2], leaves[2:])
    found = [*merged, *torch.autograd.grad(merged, leaves, plain[4:])]
    torch.testing.assert_close(found, in_float64(plain))


def refuse(*_, **__):
    raise BuildError("no compiler")


@pytest.mark.parametrize("failing", ["forward", "backward"])
def test_a_kernel_that_cannot_be_built_warns_once(failing, device, monkeypatch):
    monkeypatch.setattr(fused.launcher(), failing, refuse)
    plain = tensors(device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(results(*plain), in_float64(plain))
    assert sum("no compiler" in str(each.message) for each in caught) == 1


def test_a_running_merge_goes_on_without_its_kernel(device, monkeypatch):
    monkeypatch.setattr(fused.launcher(), "forward", refuse)
    plain = tensors(device)
    running = RunningMerge(plain[0], plain[0].shape)
    for out, lse in zip(plain[:2], plain[2:4], strict=True):
        running.add(slice(0, 5), out, lse)
    with pytest.warns(UserWarning, match="no compiler"):
        torch.testing.assert_close(running.finish(torch.float32), in_float64(plain)[:2])
