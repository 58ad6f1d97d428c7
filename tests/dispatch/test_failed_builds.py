"""A kernel that cannot be built costs one warning, and the next backend runs the call."""

import contextlib
import warnings

import pytest
import torch
from framework import attention, check, tensors
from torch.utils.checkpoint import checkpoint

import fmha
from fmha.dispatch import _failures, _warnings
from fmha.native import BuildError


@pytest.fixture
def unbuildable(monkeypatch):
    """Registers a backend, ahead of all others, whose ops fail in the given directions."""

    def register(*directions, generator="fmha"):
        class Forward(fmha.portable.FwOp):
            NAME, DROPOUT_GENERATOR = "fragileF", generator

            @classmethod
            def run(cls, *arguments):
                attempt("forward")
                return super().run(*arguments)

        class Backward(fmha.portable.BwOp):
            NAME, DROPOUT_GENERATOR, _DIFFERENTIABLE = "fragileB", generator, False

            @classmethod
            def run(cls, *arguments):
                attempt("backward")
                return super().run(*arguments)

        def attempt(direction):
            if direction in directions:
                attempts.append(direction)
                raise BuildError("nvcc ran out of memory\nThe log is elsewhere.")

        fmha.register((Forward, Backward), name="fragile")
        return attempts

    attempts = []
    torch.compiler.reset()
    monkeypatch.setattr(_failures, "_reasons", {})
    monkeypatch.setattr(_warnings, "_warned", set())
    yield register
    fmha.unregister("fragile")


@contextlib.contextmanager
def one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (message,) = (str(x.message) for x in caught if "could not build" in str(x.message))
    assert "fragile" in message and "nvcc ran out of memory" in message


class Manual(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, p):
        ctx.inputs = fmha.Inputs(q, k, v, p=p)
        out, ctx.context = fmha._memory_efficient_attention_forward_requires_grad(ctx.inputs, None)
        return out.clone()

    @staticmethod
    def backward(ctx, grad):
        grads = fmha._memory_efficient_attention_backward(ctx.context, ctx.inputs, grad, None)
        return grads.dq, grads.dk, grads.dv, None


WAYS = {
    "eager": attention,
    "checkpoint": lambda *x, **p: checkpoint(attention, *x, **p, use_reentrant=False),
    "compiled": torch.compile(attention, backend="aot_eager", fullgraph=True),
    "manual": lambda q, k, v, bias=None, p=0.0: Manual.apply(q, k, v, p),
}
every_way = pytest.mark.parametrize("way", WAYS)
every_failure = pytest.mark.parametrize(
    "directions", [["forward"], ["backward"], ["forward", "backward"]], ids="-".join
)


@every_way
@every_failure
def test_the_next_backend_runs(unbuildable, way, directions):
    attempts = unbuildable(*directions)
    with one_warning():
        for rows in 24, 24, 31:
            check(WAYS[way], *tensors(rows=rows))
    assert attempts == directions
    reasons = {op.NAME: why for op, why in fmha.explain(*tensors()).candidates}
    for name, direction in ("fragileF", "forward"), ("fragileB", "backward"):
        failure = ["its kernel failed to build: nvcc ran out of memory"]
        assert reasons[name] == failure * (direction in directions)


@every_way
@every_failure
def test_the_backward_drops_what_the_forward_dropped(unbuildable, way, directions):
    unbuildable(*directions)
    q, k, v = tensors()
    with one_warning():
        out = WAYS[way](q, k, v, p=0.5)
        (dv,) = torch.autograd.grad(out, v, out.detach())
    # The output is linear in the value.
    torch.testing.assert_close(
        (dv.float() * v).sum(), out.float().square().sum(), atol=0, rtol=2e-3
    )


@every_way
def test_dropout_that_no_other_op_can_repeat_fails_once(unbuildable, way):
    unbuildable("backward", generator="its own")
    with one_warning(), pytest.raises((BuildError, NotImplementedError), match="out of memory"):
        WAYS[way](*tensors(), p=0.5).sum().backward()
    if way != "checkpoint":
        WAYS[way](*tensors(), p=0.5).sum().backward()


def test_backwards_that_are_waiting_do_not_try_again(unbuildable):
    attempts, (q, k, v) = unbuildable("backward"), tensors()
    with one_warning():
        attention(attention(q, k, v), k, v).sum().backward()
    assert attempts == ["backward"]


@every_way
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_a_forced_op_raises(unbuildable, way, direction):
    unbuildable(direction)
    in_this_thread = torch.autograd.set_multithreading_enabled(False)  # As `force` is.
    with in_this_thread, fmha.force("fragile"), pytest.raises(BuildError):
        WAYS[way](*tensors()).sum().backward()


def test_other_kinds_of_call_keep_the_op(unbuildable):
    unbuildable("forward")
    with one_warning(), fmha.record() as report:
        attention(*tensors())
    assert [x.decision.forward.NAME == "fragileF" for x in report] == [False]
    assert fmha.explain(*tensors(dtype=torch.bfloat16)).forward.NAME == "fragileF"
