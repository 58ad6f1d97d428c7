"""The native decoder as an op on CPU tensors: its hipified source and plan, on a simulated GPU."""

import ctypes
import dataclasses
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import fmha
from fmha._core.target import parse_target
from fmha.backends._native_decoder import _plan, _variants
from fmha.native import _hip
from fmha.native._toolchain import Toolchain

_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-fno-extern-tls-init"]
_FLAGS += ["-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE"]


@functools.cache
def _library(source):
    with tempfile.TemporaryDirectory() as folder:
        arguments = _hip.stage(source, Toolchain(()), Path(folder))
        command = ["g++", *_FLAGS, f"-I{Path(__file__).parent}", "-x", "c++", *arguments]
        subprocess.run(command, cwd=folder, check=True)
        return ctypes.CDLL(str(Path(folder, arguments[-1])))


class Wave64(fmha.ck_splitk.FwOp):
    NAME = "wave64F"
    SUPPORTED_DEVICES = frozenset({"cpu"})
    WAVE_SIZE = 64
    # Few processors, so that short sequences are cut.
    GPU = dataclasses.replace(parse_target("gfx942"), multiprocessors=5)

    @classmethod
    def unavailable_reasons(cls, target):
        return [] if shutil.which("g++") else ["needs g++"]

    @classmethod
    def problem_reasons(cls, problem, target):
        return super().problem_reasons(problem, cls.GPU)

    @classmethod
    def resources(cls, problem, target):
        return super().resources(problem, cls.GPU)

    @classmethod
    def run(cls, problem, needs_gradient):
        problem = _plan.readable(problem)
        plan = _plan.plan(problem, cls.GPU, _plan.variant_of(problem, cls.GPU), cls.SPLIT_K)
        written = _plan.allocate(problem, plan.workspace_words)
        for tensor in written:
            if tensor is not None:
                tensor.fill_(float("nan"))
        addresses = _plan.addresses(problem, *written)
        library = _library(_variants.unit(plan.variant, cls.GPU).source)
        ctypes.c_uint.in_dll(library, "warpSize").value = cls.WAVE_SIZE
        entry = library[_variants.SYMBOL]
        entry.restype = ctypes.c_char_p
        error = entry(plan.sizes.pack(), (ctypes.c_void_p * len(addresses))(*addresses), None)
        assert error is None, error
        return written[:2]


class Wave32(Wave64):
    NAME = "wave32F"
    WAVE_SIZE = 32
    GPU = dataclasses.replace(parse_target("gfx1100"), multiprocessors=14)


SIMULATED_OPS = [Wave64, Wave32]
