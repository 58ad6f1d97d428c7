"""The native decoder as an op on CPU tensors: its hipified source and plan, on a simulated GPU."""

import ctypes
import dataclasses
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from poison import planning_for_host

import fmha
from fmha._spec.target import parse_target
from fmha.backends._native_decoder import _plan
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
    _TAKES_ANY_KEY_LENGTH = True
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
    def _plan(cls, draft, needs_gradient):
        with planning_for_host(draft, cls._kernel):
            _plan.plan(draft, cls.GPU, cls.SPLIT_K)

    @classmethod
    def _kernel(cls, unit, symbol):
        library = _library(unit.source)
        entry = library[symbol]
        entry.restype = ctypes.c_char_p

        def launch(params, buffers, stream):
            ctypes.c_uint.in_dll(library, "warpSize").value = cls.WAVE_SIZE
            error = entry(params, buffers, None)
            assert error is None, error

        return SimpleNamespace(launch=launch)


class Wave32(Wave64):
    NAME = "wave32F"
    WAVE_SIZE = 32
    GPU = dataclasses.replace(parse_target("gfx1100"), multiprocessors=14)


SIMULATED_OPS = [Wave64, Wave32]
