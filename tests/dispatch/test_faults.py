"""Things that break around a call end in a fallback or a clear error.

Faults of the compiler and its cache are in test_native.py.
"""

import contextlib
import dataclasses
import os
import resource
import subprocess
import sys
from pathlib import Path

import cases
import pytest
import torch
from cases import CAUSAL, HEAD, check, every_op, qkv, randn
from paths import ROOT

import fmha
from fmha._call import plans
from fmha._spec.target import parse_target
from fmha.native import _triton_support


@pytest.fixture
def broken_triton(monkeypatch, tmp_path, request):
    """Puts a package of that name, with the given source, ahead of the real one."""
    (tmp_path / "triton.py").write_text(request.param)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "triton", None)  # So that the real entry is put back.
    del sys.modules["triton"]
    monkeypatch.setattr(plans, "_plans", {})
    _triton_support._installation_faults.cache_clear()
    yield
    _triton_support._installation_faults.cache_clear()


@pytest.mark.parametrize(
    ("broken_triton", "reason"),
    [
        ("raise ModuleNotFoundError('No module named triton')", "cannot be imported"),
        ("raise OSError('libtriton.so: undefined symbol')", "undefined symbol"),
        ("__version__ = '2.1.0'", "Triton is 2.1.0; needs 3.6"),
    ],
    ids=["absent", "for another torch", "old"],
    indirect=["broken_triton"],
)
def test_without_a_working_triton_another_op_runs(broken_triton, reason):
    q = torch.empty(1, 99, 2, 36, dtype=torch.float16, device="meta")  # Triton's alone, on a GPU.
    card = dataclasses.replace(parse_target("sm90"), hypothetical=False)
    decision = fmha.explain(q, q, q, target=card)
    assert decision.forward is fmha.portable.FwOp
    assert reason in dict(decision.candidates)[fmha.triton.FwOp][0]
    with pytest.raises(ValueError, match=reason):
        fmha.memory_efficient_attention(*qkv(1, 9, 9), op="triton")


def test_a_misspelt_variable_and_a_launcher_that_does_not_load():
    program = """
import dataclasses, sys, torch
sys.modules["fmha.native._launcher"] = None
import fmha
from fmha._spec.target import parse_target

q = torch.ones(1, 4, 2, 8)
try:
    fmha.memory_efficient_attention(q, q, q)
except ValueError as error:
    print(error)
card = dataclasses.replace(parse_target("sm90"), hypothetical=False)
print(fmha.cutlass.FwOp.unavailable_reasons(card))
"""
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"FMHA_OP": "cutlas"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Did you mean 'cutlass'? (Named by FMHA_OP.)" in result.stdout
    assert "the kernel launcher does not load" in result.stdout


@contextlib.contextmanager
def bounded_memory():
    """A system that overcommits would grant any request, and kill the process that used it."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if not cases.ON_GPU:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**32, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@every_op
def test_after_running_out_of_memory_it_carries_on(op):
    inputs = qkv(1, 40, 40)
    q = randn(1, 1, 1, HEAD).expand(2**14, 2**19, -1, -1)  # Its output would take a terabyte.
    k = randn(1, 64, 1, HEAD).expand(len(q), -1, -1, -1)
    cases.require(op, q, k, k)
    with bounded_memory(), pytest.raises(RuntimeError, match=r"out of memory|can't allocate"):
        fmha.memory_efficient_attention(q, k, k, op=op)
    check(op, *inputs, CAUSAL)
