"""A call is planned once for its signature, and a warm one does little more than launch."""

import gc
import sys
import types
import weakref

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE

import fmha
from fmha import attn_bias as ab
from fmha._call import operators, planning, plans, signature
from fmha._call.describe import describe
from fmha._call.schema import from_arguments, to_arguments
from fmha._spec.target import assume_target, parse_target
from fmha.native import _load, _streams

attention, sdpa = fmha.memory_efficient_attention, fmha.scaled_dot_product_attention
MOST_PYTHON_CALLS = 20


@pytest.fixture
def launches(monkeypatch):
    """Plans are made for an H100. Nothing is launched; this lists the kernels that were loaded."""
    loaded = []

    def load(unit, symbol):
        loaded.append(unit.name)
        return types.SimpleNamespace(launch=slice)  # Like the launcher, it is no Python call.

    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(_load, "load", load)
    monkeypatch.setattr(_load, "build_in_background", lambda _: None)
    if not cases.ON_GPU:
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", bool, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_isCurrentStreamCapturing", bool, raising=False)
        monkeypatch.setattr(_streams, "_counters", {(None, False): torch.zeros(2)})
    with assume_target(parse_target("sm90")):
        yield loaded


@pytest.fixture
def planned(monkeypatch):
    """The requests for which a plan is made."""
    requests, new_plan = [], planning.new_plan
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(plans, "new_plan", lambda *x: requests.append(x[0]) or new_plan(*x))
    return requests


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16, device=DEVICE)


def python_calls(function):
    names = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names[1:]


def warm_calls():
    q, heads_first, bias = half(1, 64, 4, 64), half(1, 4, 64, 64), half(1, 4, 64, 64)
    sinks, padding = torch.zeros(4, device=DEVICE), half(1, 1, 1, 64).bool()
    step, cache = half(1, 32, 1, 128), half(1, 8, 1100, 128)
    growing = iter([cache[:, :, :keys] for keys in range(1024, 1030)])
    arguments = to_arguments(*describe(q, q, q, CAUSAL, 0.0, None, None, None, None))
    slots = ab.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        [1] * 4, 16, [3] * 4, device=DEVICE
    )
    few, long, cache_rows = q[:, :4], half(1, 300, 4, 64), half(1, 9000, 4, 64)
    return {
        "plain": ("short", lambda: attention(q, q, q)),
        "causal": ("short", lambda: attention(q, q, q, CAUSAL)),
        "sdpa": ("short", lambda: sdpa(heads_first, heads_first, heads_first, is_causal=True)),
        "padding": ("short", lambda: sdpa(heads_first, heads_first, heads_first, padding)),
        "operator": (
            "short",
            lambda: operators._forward(*operators.runnable(*from_arguments(arguments))),
        ),
        "bias": ("short", lambda: attention(q, q, q, bias)),
        "sinks": ("short", lambda: attention(q, q, q, sinks=sinks)),
        "wgmma": ("sm90", lambda: attention(long, long, long, CAUSAL)),
        "split": ("sm90", lambda: attention(q, cache_rows, cache_rows, op="cutlass")),
        "mma.sync": ("sm80", lambda: attention(long, long, long, op="cutlass_sm80")),
        "decoding": ("decoder", lambda: sdpa(step, cache, cache, enable_gqa=True)),
        "growing": ("decoder", lambda: sdpa(step, *[next(growing)] * 2, enable_gqa=True)),
        "slots": ("decoder", lambda: attention(few, q, q, slots)),
    }


@pytest.mark.parametrize("name", warm_calls())
def test_a_warm_call_makes_few_python_calls(launches, name):
    if name == "slots" and not cases.ON_GPU:
        pytest.skip("lengths on a CPU are read and checked in every call")
    kernel, call = warm_calls()[name]
    call(), call()
    assert len(names := python_calls(call)) <= MOST_PYTHON_CALLS, names
    assert len(launches) == 1 and kernel in launches[0]


@pytest.mark.parametrize(("keys", "is_classified"), [(128, False), (8192, True)])
def test_a_row_mask_is_classified_only_where_skipping_can_pay(
    launches, monkeypatch, keys, is_classified
):
    q, seen, classify = half(1, keys, 2, 64), [], fmha._tiles.classify
    monkeypatch.setattr(fmha._tiles, "classify", lambda *x: seen.append(1) or classify(*x))
    attention(q.requires_grad_(), q, q, half(1, 1, 1, keys).bool()).sum().backward()
    assert bool(seen) == is_classified


@cases.every_op
@pytest.mark.parametrize("mask", ["batched", "packed", "padded", "paged", "tensor", "bool"])
def test_an_op_plans_once_and_keeps_no_tensor(op, mask, planned):
    def call():
        if mask in ("tensor", "bool"):
            q, k, v = cases.qkv(1, 5, 20, dtype=torch.float16)
            bias = cases.randn(5, 20, dtype=q.dtype)
            return q, k, v, bias > -1 if mask == "bool" else bias
        return cases.LAYOUTS[mask]().inputs(dtype=torch.float16)

    inputs = call()
    cases.run(op, *inputs)
    count, references = len(planned), [weakref.ref(x.untyped_storage()) for x in inputs[:3]]
    inputs = call()
    gc.collect()
    assert count == 2 and not any(x() for x in references)
    cases.run(op, *inputs)
    assert len(planned) == count


def test_every_entry_point_runs_a_cached_plan(planned):
    q, k, v = cases.qkv(2, 9, 9)
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)

    def calls():
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v)
        fmha.memory_efficient_attention_backward(out, out, lse, q, k, v)
        _, context = fmha._memory_efficient_attention_forward_requires_grad(
            fmha.Inputs(q, k, v), None
        )
        fmha._memory_efficient_attention_backward(context, fmha.Inputs(q, k, v), out, None)
        sdpa(q, k, v)
        compiled(q.detach().requires_grad_(), k, v).backward(out)

    calls()
    assert sum(x.is_backward for x in planned) == 3 and len(planned) == 7
    calls()  # A compiled graph's first run is under a dispatch mode, which is another signature.
    planned.clear()
    calls()
    assert not planned


def test_one_tensor_in_several_places_shares_a_plan(planned):
    q, k, v = cases.qkv(2, 9, 9)
    for inputs in (q, q, q), (q, k, k), (q, k, v):
        oracle.assert_accurate({"out": attention(*inputs)}, *inputs)
    assert len(planned) == 1


def test_an_address_is_part_of_the_signature(planned):
    storage = cases.randn(2 * 9 * 64 + 16)
    for start in 0, 8, 1, 9:  # Eight elements keep the alignment.
        q = storage[start:][: 2 * 9 * 64].view(2, 9, 1, 64)
        attention(q, q, q)
    assert len(planned) == 2


def test_a_subclass_that_replaces_run_is_not_bypassed():
    seen = []

    class Wrapping(fmha.triton.FwOp):
        @classmethod
        def run(cls, problem, needs_gradient):
            seen.append(problem.q.shape)
            return super().run(problem, needs_gradient)

    cases.check((Wrapping, fmha.triton.BwOp), *cases.qkv(1, 9, 12))
    assert seen == [(1, 9, 2, 1, cases.HEAD)] * 2


def test_tensors_of_another_gpu_are_launched_with_it_current(planned, monkeypatch):
    q, events = cases.randn(1, 9, 2, 64), []
    attention(q, q, q)
    for ((_, plan),) in plans._plans.values():
        plan.device_index, plan.steps = 1, [lambda _: events.append("launch"), *plan.steps]
    monkeypatch.setattr(torch.cuda, "_exchange_device", lambda x: events.append(x) or 0)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", events.append)
    attention(q, q, q)
    assert events == [1, "launch", 0]


@cases.every_op
@pytest.mark.parametrize("change", ["moved", "restrided"])
def test_a_saved_tensor_that_comes_back_in_another_form(op, change):
    """As when a sharded parameter is gathered again, perhaps at the address that it had."""
    q, k, v = (x.requires_grad_() for x in cases.qkv(1, 8, 8, heads=(8,), dtype=torch.float16))
    cases.require(op, q, k, v)
    grad = torch.randn_like(q)
    for _ in range(2):  # The second time, the forward's plan remembers the backward's.
        expected = torch.autograd.grad(attention(q, k, v, op=op), (q, k, v), grad)
    out = attention(q, k, v, op=op)
    values = q.detach().clone()
    q.data = values if change == "moved" else q.data.transpose(1, 2).copy_(values)
    torch.testing.assert_close(torch.autograd.grad(out, (q, k, v), grad), expected)


def test_a_backward_that_differs_from_the_last_has_its_own_plan(planned, monkeypatch):
    monkeypatch.setattr(signature, "_LARGEST_OFFSET", 1)
    q, storage = half(1, 8, 1, 64).requires_grad_(), half(2 * 8 * 64)
    usual, shifted, strided = (x.view_as(q) for x in (storage[:512], storage[1:513], storage[::2]))

    def is_new(grad):
        planned.clear()
        attention(q, q, q).backward(grad)
        return any(x.is_backward for x in planned)

    grads = usual, usual, usual, shifted, strided, usual
    assert [*map(is_new, grads)] == [True, False, False, True, True, False]
    out = attention(q, q, q)
    torch.use_deterministic_algorithms(True)
    try:
        out.backward(usual)
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(planned) == 1


def test_a_saved_tensor_that_comes_back_nested_is_refused():
    q = half(1, 8, 1, 64).requires_grad_()
    for _ in range(2):
        attention(q, q, q).backward(q.detach())
    nested = torch.nested.as_nested_tensor(q.detach())
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda _: nested):
        out = attention(q, q, q)
    with pytest.raises((ValueError, RuntimeError), match=r"(?i)nested"):
        out.backward(q.detach())


def test_a_record_shows_the_length_of_a_growing_cache(launches):
    step, cache = half(1, 32, 1, 128), half(1, 8, 1100, 128)
    for keys in 1024, 1025, 1026:
        sdpa(step, cache[:, :, :keys], cache[:, :, :keys], enable_gqa=True)
    assert len(launches) == 1 and len(plans._plans) == 3  # The first, any length, and the latest.
    with fmha.record() as report:
        sdpa(step, cache[:, :, :keys], cache[:, :, :keys], enable_gqa=True)
    assert [entry.decision.call.key[1] for entry in report] == [1026]


def test_steps_with_a_float8_query_share_a_plan_as_their_cache_grows(launches):
    step, cache = (half(1, rows, 8, 1, 128).to(torch.float8_e4m3fn) for rows in (1, 1100))
    for keys in 1024, 1025, 1026:
        out = attention(step, cache[:, :keys], cache[:, :keys], q_scale=0.5, k_scale=2.0)
    assert out.dtype == torch.bfloat16 and len(launches) == 1 and "decoder" in launches[0]
