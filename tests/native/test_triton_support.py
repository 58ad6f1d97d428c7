"""What Triton needs of a machine is a reason beforehand, and a failed build is a BuildError."""

import dataclasses
import sysconfig
import types

import pytest

import fmha
from fmha._spec.target import parse_target
from fmha.native import _triton, _triton_support

pytest.importorskip("triton")


def reasons(arch):
    _triton_support._installation_faults.cache_clear()
    _triton_support._thor_faults.cache_clear()
    target = dataclasses.replace(parse_target(arch), hypothetical=False)
    try:
        return "; ".join(fmha.triton.FwOp.unavailable_reasons(target))
    finally:
        _triton_support._installation_faults.cache_clear()
        _triton_support._thor_faults.cache_clear()


def test_it_needs_pythons_header(monkeypatch, tmp_path):
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.delenv("CPATH", raising=False)
    monkeypatch.delenv("C_INCLUDE_PATH", raising=False)
    assert f"needs Python.h for its launcher, and {tmp_path} has none" in reasons("sm90")
    (tmp_path / "Python.h").touch()
    assert not reasons("sm90")


def test_it_needs_the_c_compiler_that_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "CC is 'no-such-compiler'" in reasons("sm90")


@pytest.mark.parametrize(("version", "is_usable"), [("12.9", False), ("13.1", True)])
def test_thor_needs_an_assembler_that_knows_it(monkeypatch, version, is_usable):
    ptxas = types.SimpleNamespace(version=version)
    monkeypatch.setattr("triton.backends.nvidia.compiler.get_ptxas", lambda arch: ptxas)
    assert (not reasons("sm110")) == is_usable
    assert not reasons("sm100")


def test_thor_has_the_shared_memory_of_a_data_centre_card():
    assert parse_target("sm110").shared_memory == parse_target("sm100").shared_memory


@pytest.mark.parametrize("stage", ["compiling", "loading"])
def test_a_small_kernel_that_cannot_be_built_is_a_build_error(monkeypatch, stage):
    class Compiled:
        metadata = types.SimpleNamespace(shared=0)

        def __init__(self, launch, target):
            if stage == "compiling":
                raise OSError("while compiling")

        def __getitem__(self, grid):
            raise SystemError("while loading")

    monkeypatch.setattr(_triton, "compile_launch", Compiled)
    monkeypatch.setattr(_triton, "_compiled", {})
    launch = _triton.Launch("math:floor", 1, (1,))
    with pytest.raises(fmha.native.BuildError, match=f"while {stage}"):
        _triton.bind(launch, parse_target("sm90"), 0)
