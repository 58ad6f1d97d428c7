"""On any call, every registered op gives a reason or matches float64. There is no third outcome.

The calls are the same in every run. FMHA_TEST_DRAWS=5000 draws that many fresh ones for each op.
"""

import collections
import contextlib
import dataclasses
import os
import platform

import cases
import drawn
import hypothesis
import oracle
import pytest
import torch
from families import FAMILIES, held_to
from hypothesis import strategies as st
from poison import poisoned_memory
from simulated import every_op_or_its_simulation
from torch.utils._python_dispatch import TorchDispatchMode

import fmha
from fmha import attn_bias as ab

LONG_RUN = int(os.environ.get("FMHA_TEST_DRAWS", "0"))


def examples(quick):
    return hypothesis.settings(
        max_examples=LONG_RUN or quick,
        derandomize=not LONG_RUN,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )


@contextlib.contextmanager
def deterministic_algorithms(enabled):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **kwargs or {})


def tracing(call):
    """Under any mode, a call takes the way that it takes under torch.compile."""
    return PassThrough() if call.is_traced else contextlib.nullcontext()


def attend(call, op, *inputs, **options):
    """By name, the output and the LSE if the call has one."""
    torch.manual_seed(call.seed)
    with tracing(call):
        if not call.is_partial:
            return {"out": fmha.memory_efficient_attention(*inputs, call.p, op=op, **options)}
        out, lse = fmha.memory_efficient_attention_partial(*inputs, op=op, keys_after=0, **options)
    return {"out": out, "lse": lse}


def reasons_against(call, op, *inputs, **options):
    decision = fmha.explain(*inputs, call.p, op=op, is_partial=call.is_partial, **options)
    return [reason for _, reasons in decision.candidates for reason in reasons]


def plain(x):
    return (x.detach() + 0).as_subclass(torch.Tensor)


def assert_weights_add_up(dv, q, k, v, bias, grad_out, **options):
    """Large scores leave single weights uncertain, and the oracle lenient, but not their sum."""
    exact = oracle.evaluate(torch.float64, q, k, v, bias, grad_out, **options)["dv"]
    sizes = oracle.evaluate(torch.float64, q, k, v, bias, grad_out.abs(), **options)["dv"]
    rounding = max(2 * torch.finfo(q.dtype).eps, 2**-14)
    assert ((dv - exact).sum(1).abs() <= rounding * (sizes.sum(1) + 1)).all()


def judge(call, op):
    """Returns the outcome."""
    q, k, v, bias, positions, options = call.build()
    grad_out = call.viewed("grad_out", torch.randn(*q.shape[:-1], v.shape[-1]).to(q))
    grad_lse = torch.randn(len(q), *(call.heads or [1]), q.shape[1]).to(q)
    if call.key_heads == "sliced":  # Each head is then owed its own gradient.
        k, v = (
            x.detach().expand(-1, -1, *call.heads, -1).requires_grad_(x.requires_grad)
            for x in (k, v)
        )
    inputs = {"dq": q, "dk": k, "dv": v, "dbias": oracle.bias_tensor(bias)}
    inputs["dsinks"] = options.get("sinks")
    leaves = {name: x for name, x in inputs.items() if x is not None and x.requires_grad}
    given = [q, k, v, bias]
    if call.key_heads == "expanded":
        given[1:3] = (x.expand(-1, -1, *call.heads, -1) for x in (k, v))
    elif call.key_heads == "sliced":
        given[1:3] = (x[:, : x.shape[1]] for x in (k, v))
    given = [*map(call.disguised, "qkv", given), call.as_passed(bias)]
    passed = {name: call.disguised("others", x) for name, x in options.items()}

    with deterministic_algorithms(call.deterministic), poisoned_memory():
        if reasons := reasons_against(call, op, *given, **passed):
            assert not any("raised" in reason or "invalid" in reason for reason in reasons)
            with pytest.raises(ValueError, match="does not support inputs") as refusal:
                attend(call, op, *given, **passed)
            assert reasons[0] in str(refusal.value)
            return "refused"
        results = attend(call, op, *given, **passed)
        assert results["out"].is_contiguous() and results["out"].requires_grad == bool(leaves)
        if leaves:
            outputs = [*results.values()]
            grads = [x.to(y.dtype) for x, y in zip((grad_out, grad_lse), outputs, strict=False)]
            grads = [call.disguised("grad_out", x) for x in grads]
            gradients = torch.autograd.grad(outputs, [*leaves.values()], grads)
            results |= zip(leaves, gradients, strict=True)
    results = {name: plain(x) for name, x in results.items()}
    if "dv" in results and not (call.p or call.sinks):
        assert_weights_add_up(results["dv"], q, k, v, bias, grad_out, **options)
    if call.p and q.numel() and k.numel():
        options["factors"] = cases.reference_factors(q, k, positions, call.p, call.seed)
    grad_lse = grad_lse if call.is_partial else None
    inherited = oracle.rounding_of_saved_results(q, k, v, bias, grad_out, **options)
    oracle.assert_accurate(
        results, q, k, v, bias, grad_out, grad_lse, inherited=inherited, **options
    )
    return "matched"


def judge_drawn_calls(op, **limits):
    is_plain_pytorch = op[0] in (fmha.portable.FwOp, fmha.reference.FwOp)
    if not (LONG_RUN or is_plain_pytorch):  # Each of these costs a compile.
        limits = {"head_sizes": [(64, 64)], "dtypes": [torch.float16]} | limits
    outcomes = collections.Counter()

    @examples(quick=200 if is_plain_pytorch else cases.sized(100, 25))
    @hypothesis.given(drawn.calls(op[0], **limits))
    def run(call):
        outcomes[judge(call, op)] += 1

    run()
    assert outcomes["matched"] >= outcomes.total() / 10, outcomes


@every_op_or_its_simulation
def test_a_reason_or_the_right_answer(op):
    judge_drawn_calls(op)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_of_cuda_kernels_where_another_would_be_faster(family):
    if family == "hopper-wide":  # It has only a forward.
        limits = {"head_sizes": [(320, 264)], "longest": cases.sized(400, 100)}
        return judge_drawn_calls((held_to(family)[0], fmha.portable.BwOp), **limits)
    limits = {"longest": 120} if family == "short-keys" else {}
    judge_drawn_calls(held_to(family), **limits)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
@pytest.mark.parametrize("count", [1, 1000, 10**6])
def test_unwritten_memory_is_nan(count):
    with poisoned_memory():
        assert torch.empty(count, dtype=cases.DTYPE, device=cases.DEVICE).isnan().all()


def _longer(name, axis):
    """Adds two entries, since a size of 1 may broadcast and a key may have one head."""

    def spoil(arguments):
        x = arguments[name]
        shape = list(x.shape)
        shape[axis] = arguments["query"].shape[axis] + shape[axis] + 2
        return {name: x.new_zeros(shape)}

    return spoil


def _bias_that_is_longer(axis, dtype):
    def spoil(arguments):
        q, k = arguments["query"], arguments["key"]
        shape = [len(q), *q.shape[2:-1], q.shape[1], k.shape[1]]
        shape[axis] += 2
        tensor = q.new_zeros(shape, dtype=dtype)
        parts = {"mask": tensor} if dtype == torch.bool else {"bias": tensor}
        return {"attn_bias": ab.MaskedBias(**parts, base=arguments["attn_bias"])}

    return spoil


def _for_more_heads(name):
    """More than there are sequences too: a query with no axis of heads takes a slope for each."""

    def spoil(arguments):
        q = arguments["query"]
        return {name: q.new_zeros(q.shape[2:-1].numel() + len(q) + drawn.MOST_SEQUENCES)}

    return spoil


def _documents(extra_queries, extra_keys):
    def spoil(arguments):
        queries, keys = arguments["query"].shape[1], arguments["key"].shape[1]
        lengths = [queries, extra_queries], [keys, extra_keys]
        return {"attn_bias": ab.BlockDiagonalMask.from_seqlens(*lengths, device=cases.DEVICE)}

    return spoil


SPOILERS = {
    **{f"{name} batch": _longer(name, 0) for name in ("query", "key", "value")},
    **{f"{name} length": _longer(name, 1) for name in ("key", "value")},
    **{f"{name} head size": _longer(name, -1) for name in ("query", "key")},
    **{f"{name} heads": _longer(name, -2) for name in ("key", "value")},
    **{f"bias axis {n}": _bias_that_is_longer(n, torch.float32) for n in (0, -3, -2, -1)},
    **{f"mask axis {n}": _bias_that_is_longer(n, torch.bool) for n in (0, -3, -2, -1)},
    **{name: _for_more_heads(name) for name in ("sinks", "alibi_slopes")},
    "documents, queries": _documents(1, 0),
    "documents, keys": _documents(0, 1),
    "rank": lambda x: {"key": x["key"][None]},
    "dtype": lambda x: {"value": x["value"].to(torch.float8_e4m3fn)},
    "device": lambda x: {"key": x["key"].to("meta")},
    "integer bias": lambda x: {"attn_bias": x["query"].new_zeros(1, 1, dtype=torch.int64)},
    "bias device": lambda x: {"attn_bias": torch.zeros(1, 1, device="meta")},
    "p": lambda x: {"p": 1.01},
    "scale": lambda x: {"scale": float("nan")},
    "softcap": lambda x: {"softcap": 0.0},
    "output_dtype": lambda x: {"output_dtype": torch.int64},
}


class Tripwire(fmha.portable.FwOp):
    @classmethod
    def run(cls, problem, needs_gradient):
        raise AssertionError("an op ran")


@examples(quick=300)
@hypothesis.given(drawn.calls(Tripwire), st.sampled_from(sorted(SPOILERS)))
def test_invalid_input_is_a_value_error_before_any_op_runs(call, spoiler):
    q, k, v, bias, _, options = dataclasses.replace(call, key_heads="own").build()
    arguments = {"query": q, "key": k, "value": v, "attn_bias": bias, "p": call.p, **options}
    arguments |= SPOILERS[spoiler](arguments)
    with tracing(call), pytest.raises(ValueError):
        fmha.memory_efficient_attention(**arguments, op=Tripwire)
