"""Launches bound to a route do what `run` does. A recorder stands in for the Hopper kernels."""

import contextlib
import types

import cases
import pytest
import torch

import fmha
from fmha._autograd import bound
from fmha._core import execution
from fmha._core.target import parse_target
from fmha.backends.cutlass import _backward, _bound, _forward, _ops
from fmha.dispatch import _queries, _routes
from fmha.native import _load

CUTLASS = (fmha.cutlass.FwOp, fmha.cutlass.BwOp)
CAUSAL = fmha.LowerTriangularMask()


@pytest.fixture
def launches(monkeypatch):
    """The kernel, parameters and addresses of each launch, and the module that made it."""
    recorded, counters, hopper = [], torch.zeros(2), parse_target("sm90")

    def load(unit, symbol):
        return types.SimpleNamespace(launch=lambda *x: recorded[-1].extend((unit, symbol, *x)))

    for module in _forward, _backward, _bound:
        monkeypatch.setattr(module, "current_stream", lambda _, x=module: recorded.append([x]) or 7)
        monkeypatch.setattr(module, "work_counters", lambda *_: counters)
    for module in _forward, _backward:
        monkeypatch.setattr(module, "_plan", module._plan.__wrapped__)
    for module in _ops, _queries, _routes:
        monkeypatch.setattr(module, "target_of", lambda _: hopper)
    card = types.SimpleNamespace(multi_processor_count=hopper.multiprocessors)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(_load, "load", load)
    monkeypatch.setattr(_load, "build_in_background", lambda _: None)
    _routes._routes.clear()
    yield recorded
    _routes._routes.clear()


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def step(launches, q, k, v, bias=None, grad=None, op=CUTLASS, **options):
    """Who launched, and what: with names for addresses, and the layouts of the results."""
    launches.clear()
    out = fmha.memory_efficient_attention(q, k, v, bias, **options, op=op)
    grad = torch.zeros_like(out) if grad is None else grad
    lse, seed = out.grad_fn.saved_tensors[4:6]
    results = [out, *torch.autograd.grad(out, (q, k, v), grad)]
    known = [q, k, v, grad, lse, q if seed is None else seed, *results]
    names = {0: None} | {x.data_ptr(): index for index, x in enumerate(known)}
    calls = [
        (*head, [names.get(address, "other") for address in addresses], stream)
        for _, *head, addresses, stream in launches
    ]
    return [x[0] for x in launches], (
        calls,
        [(x.shape, x.dtype, x.is_contiguous()) for x in results],
    )


PLAIN = [(2, 70, 3, 64)] * 3
CALLS = {
    "rank-3": ([(2, 70, 64), (2, 90, 64), (2, 90, 64)], {}),
    "rank-4": (PLAIN, {"bias": CAUSAL, "scale": 0.5}),
    "grouped": ([(2, 70, 2, 3, 192), (2, 90, 2, 1, 192), (2, 90, 2, 1, 128)], {}),
    "dropout": (PLAIN, {"p": 0.1, "softcap": 9.0}),
    "packed": (
        [(1, 70, 3, 64), (1, 90, 3, 64), (1, 90, 3, 64)],
        {"bias": fmha.BlockDiagonalMask.from_seqlens([30, 40], [85, 5], device="cpu")},
    ),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("heads_first", [False, True])
def test_a_bound_launch_equals_that_of_run(launches, monkeypatch, name, heads_first):
    shapes, options = CALLS[name]
    inputs = [half(*shape) for shape in shapes]
    if heads_first:
        inputs = [x.movedim(1, -2).contiguous().movedim(-2, 1) for x in inputs]
    inputs = [x.requires_grad_() for x in inputs]
    first, second = (step(launches, *inputs, **options) for _ in range(2))
    assert first == second and first[0] == [_bound, _bound]

    _routes._routes.clear()
    monkeypatch.setattr(bound, "_may_bind", lambda *_: False)
    assert step(launches, *inputs, **options) == ([_forward, _backward], first[1])


def test_what_a_bound_launch_cannot_take_goes_to_run(launches):
    def launchers(q, **options):
        return step(launches, q, k, k.clone(), **options)[0]

    q, k = (half(2, 70, 3, 64).requires_grad_() for _ in range(2))
    misaligned = half(q.numel() + 1)[1:].view(q.shape).requires_grad_()
    assert launchers(q) == [_bound, _bound]
    assert launchers(misaligned) == [_forward, _backward]
    assert launchers(q, grad=misaligned.detach()) == [_bound, _backward]
    assert launchers(q, grad=half().expand_as(q)) == [_bound, _backward]
    assert launchers(q, sinks=torch.zeros(3)) == [_forward, _backward]
    assert launchers(q, scale=-1.0) == [_forward, _bound]
    assert launchers(q) == [_bound, _bound]
    shared = half(2, 70, 1, 64).requires_grad_().expand_as(q)
    assert step(launches, q, shared, shared)[0] == [_bound, _backward]


@pytest.mark.parametrize("groups", [(), (2,)])
def test_an_expanded_key_is_launched_as_its_one_head(launches, groups):
    def gradients(q, k, v):
        launches.clear()
        torch.autograd.grad(
            fmha.memory_efficient_attention(q, k, v, op=CUTLASS), leaves, q.detach()
        )
        return [(module, unit, symbol) for module, unit, symbol, *_ in launches]

    leaves = [half(2, 70, *groups, heads, 192).requires_grad_() for heads in (3, 1, 1)]
    wide = gradients(*(x.expand_as(leaves[0]) for x in leaves))
    assert wide == gradients(*(x.view(2, 70, -1, *x.shape[-2:]) for x in leaves))
    assert [x[0] for x in wide] == [_bound, _bound]


def test_a_hook_may_change_the_strides_of_saved_tensors(launches):
    inputs = [half(2, 3, 70, 64).transpose(1, 2).requires_grad_() for _ in range(3)]
    strided = step(launches, *inputs)[1][0][1]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        hooked = step(launches, *inputs)[1][0][1]
    contiguous = step(launches, *(x.contiguous() for x in inputs))[1][0][1]
    assert hooked[2] == contiguous[2] != strided[2]


def test_a_subclass_that_replaces_run_is_not_bypassed(launches):
    class Wrapping(fmha.cutlass.FwOp):
        @classmethod
        def run(cls, problem, needs_gradient):
            return super().run(problem, needs_gradient)

    inputs = [half(*shape).requires_grad_() for shape in PLAIN]
    assert step(launches, *inputs, op=(Wrapping, fmha.cutlass.BwOp))[0] == [_forward, _bound]


@pytest.mark.parametrize("packed", [False, True])
def test_tritons_bound_launches_equal_its_run(monkeypatch, packed):
    op = (fmha.triton.FwOp, fmha.triton.BwOp)
    inputs = cases.qkv(1, 9, 12, (1, 2))
    lengths = ([4, 5], [11, 1]) if packed else None
    bias = lengths and fmha.BlockDiagonalMask.from_seqlens(*lengths, device=cases.DEVICE)

    def results():
        _routes._routes.clear()
        torch.manual_seed(0)
        found = cases.run(op, *inputs, bias, p=0.3)
        _routes._routes.clear()
        return found

    with monkeypatch.context() as patch:
        for each in op:
            patch.setattr(each, "run", lambda *_: pytest.fail("was not bound"))
        first = results()
    monkeypatch.setattr(bound, "_may_bind", lambda *_: False)
    torch.testing.assert_close(first, results(), atol=0, rtol=0)


def test_tensors_of_another_gpu_are_launched_with_it_current(launches, monkeypatch):
    """A stand-in for a second GPU. Under autograd, torch itself switches for the backward."""
    q, lse, switched = half(2, 70, 3, 64), torch.zeros(2, 3, 70), set()

    @contextlib.contextmanager
    def on_device(device):
        assert device == q.device
        before = len(launches)
        yield
        switched.update(range(before, len(launches)))

    monkeypatch.setattr(execution, "on_device", on_device)
    fmha.memory_efficient_attention(q, q, q, op=CUTLASS)
    (route,) = _routes._routes.values()
    route.device_index = 1
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    out = fmha.memory_efficient_attention(q, q, q, op=CUTLASS)
    fmha.memory_efficient_attention_backward(out, out, lse, q, q, q, op=CUTLASS[1])
    assert [x[0] for x in launches] == [_bound, _forward, _backward] and switched == {1, 2}
