"""Several Python threads at once, and the threads on which autograd runs a backward."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, every_op, qkv
from framework import attention, tensors
from torch.utils.checkpoint import checkpoint

import fmha

REFERENCE = fmha.reference.FwOp, fmha.reference.BwOp
# Past this depth of backward calls within backward calls, autograd goes on in another thread.
DEEPEST_BACKWARD = 60
WAIT_SECONDS = 60


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(WAIT_SECONDS)


def ops_in(report):
    return [(entry.decision.forward, entry.decision.backward, entry.count) for entry in report]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda function: function, compiled], ids=["eager", "compiled"]
)


@eager_and_compiled
def test_force_and_record_stay_in_their_thread(wrap):
    function, inputs = wrap(attention), tensors()
    usual = fmha.explain(*inputs)

    def call():
        with fmha.record() as own:
            function(*inputs)
        return ops_in(own)

    with fmha.record() as report, fmha.force("reference"):
        function(*inputs)
        assert in_another_thread(call) == [(usual.forward, usual.backward, 1)]
        function(*inputs)
    assert ops_in(report) == [(*REFERENCE, 2)]


def test_disable_stays_in_its_thread():
    inputs = tensors()
    usual = fmha.explain(*inputs).forward
    with fmha.disable(usual):
        assert in_another_thread(lambda: fmha.explain(*inputs).forward) is usual
        assert fmha.explain(*inputs).forward is not usual


def test_threads_each_force_their_own_op_at_once():
    names, inputs = ["reference", "portable"] * 3, tensors(rows=4)
    together = threading.Barrier(len(names), timeout=WAIT_SECONDS)

    def work(name):
        with fmha.force(name), fmha.record() as report:
            together.wait()
            for _ in range(50):
                with fmha.record() as inner:  # Other threads' blocks come and go meanwhile.
                    attention(*inputs)
                assert inner.calls == 1
            together.wait()
        return ops_in(report)

    with ThreadPoolExecutor(len(names)) as pool:
        for name, found in zip(names, pool.map(work, names), strict=True):
            assert found == [(getattr(fmha, name).FwOp, getattr(fmha, name).BwOp, 50)]


def backward_on_autograds_thread(loss, depth=DEEPEST_BACKWARD + 2):
    """As for tensors on a GPU, whose backward never runs on the calling thread."""
    if depth == 0:
        return loss.backward()
    leaf = torch.ones((), requires_grad=True)
    leaf.register_hook(lambda _: backward_on_autograds_thread(loss, depth - 1))
    return leaf.backward()


@eager_and_compiled
@pytest.mark.parametrize("reentrant", [False, True])
def test_force_and_record_reach_a_forward_that_the_backward_repeats(wrap, reentrant):
    function, threads = wrap(attention), []

    def block(*inputs):
        threads.append(threading.get_ident())
        return function(*inputs).square()

    with fmha.force("reference"), fmha.record() as report:
        backward_on_autograds_thread(checkpoint(block, *tensors(), use_reentrant=reentrant).sum())
    assert len(set(threads)) == 2
    assert report.calls == 2 and {x.decision.forward for x in report} == {fmha.reference.FwOp}


@eager_and_compiled
def test_the_forced_backward_runs_after_the_block_and_on_any_thread(wrap):
    ran = []

    class Noted(fmha.portable.BwOp):
        @classmethod
        def run(cls, problem, saved):
            ran.append(threading.get_ident())
            return super().run(problem, saved)

    with fmha.force(Noted):
        loss = wrap(attention)(*tensors()).sum()
    in_another_thread(loss.backward)
    assert len(ran) == 1 and ran != [threading.get_ident()]


@every_op
def test_threads_that_train_at_once_get_their_own_results(op):
    if not cases.ON_GPU and op[0].NAME.startswith("triton"):
        pytest.skip("Triton's interpreter keeps the running program in a global")
    calls = [(*qkv(2, rows, rows), CAUSAL, cases.randn(2, rows, 2, cases.HEAD)) for rows in (70, 9)]
    cases.require(op, *calls[0][:4])
    calls *= 3
    together = threading.Barrier(len(calls), timeout=WAIT_SECONDS)

    def work(call):
        stream = torch.cuda.Stream() if cases.ON_GPU else None
        together.wait()
        with torch.cuda.stream(stream):
            results = [cases.run(op, *call) for _ in range(5)]
        if stream is not None:
            stream.synchronize()
        return results

    if cases.ON_GPU:
        torch.cuda.synchronize()
    with ThreadPoolExecutor(len(calls)) as pool:
        for call, repeats in zip(calls, pool.map(work, calls), strict=True):
            for results in repeats:
                oracle.assert_accurate(results, *call)
