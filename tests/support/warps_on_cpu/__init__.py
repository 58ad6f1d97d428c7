"""The CUDA kernels as ops on CPU tensors: their own source and plans, on simulated warps.

The source is translated only in that each `asm` statement becomes a call into ptx.h or hopper.h.
"""

import ctypes
import dataclasses
import functools
import hashlib
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from poison import planning_for_host

from fmha._spec.target import parse_target
from fmha.backends import cutlass, cutlass_fp8
from fmha.backends.cutlass._machine import Machine
from fmha.native import _cache
from fmha.native._toolchain import source_root

_FOLDER = Path(__file__).parent
_FLAGS = ["-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-fvisibility=hidden"]
_FLAGS += ["-fno-strict-aliasing", "-fno-gnu-unique", "-U_FORTIFY_SOURCE", "-ffp-contract=off"]
_ASM = re.compile(r'\basm(?: volatile)?\(\s*((?:"[^"]*"\s*)+)(.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"[=+]?[a-z]"\(((?:[^()]|\((?:[^()]|\([^()]*\))*\))*)\)')
# Few, so that short sequences are split.
MULTIPROCESSORS = 12


def _as_call(statement):
    instructions = [part.strip(' {}"\n') for part in statement[1].split(";")]
    words = [instruction for instruction in instructions if instruction][-1].split()
    opcode = words[words[0].startswith("@")]
    name = re.sub(r"\W+", "_", opcode)
    return f"warps_on_cpu::ptx::{name}({', '.join(_OPERAND.findall(statement[2]))});"


def translate(source, included=None):
    """One file for g++, with the headers of csrc pasted in."""
    included = set() if included is None else included

    def paste(include):
        if include[1] in included:
            return ""
        included.add(include[1])
        return translate((source_root() / include[1]).read_text(), included)

    source = re.sub(r"#include <(cuda|cute/|cutlass/).*>|#pragma once", "", source)
    source = re.sub(r"extern __shared__ .* (\w+)\[\];", r"char* \1 = warps_on_cpu::shared;", source)
    return re.sub(r'#include "(.+)"', paste, _ASM.sub(_as_call, source))


def _for_host(source):
    text = translate(source)
    return f'#include "{"hopper" if "namespace fmha::sm90" in text else "cuda"}.h"\n{text}'


def _compile(text, *options):
    command = ["g++", *_FLAGS, f"-I{_FOLDER}", *options, "-x", "c++", "-"]
    subprocess.run(command, input=text.encode(), check=True)


def check_syntax(source):
    _compile(_for_host(source), "-fsyntax-only")


@functools.cache
def build(source):
    text = _for_host(source)
    headers = [path.read_text() for path in sorted(_FOLDER.glob("*.h"))]
    digest = hashlib.sha256(repr((text, headers, _FLAGS)).encode()).hexdigest()[:16]
    library = _cache.cache_root() / "simulated" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            _compile(text, "-o", built)
            built.replace(library)
    return library


def _simulated_kernel(unit, symbol):
    entry = ctypes.CDLL(str(build(unit.source)))[symbol]
    entry.restype = ctypes.c_char_p

    def launch(params, buffers, stream):
        error = entry(params, buffers, None)
        assert error is None, error

    return SimpleNamespace(launch=launch)


def small_machine(target):
    small = Machine.of(dataclasses.replace(target, multiprocessors=MULTIPROCESSORS))
    return small._replace(has_clusters=False)  # Blocks run one after another.


@functools.cache
def simulated(arch, *families):
    """The forward and backward ops with the configuration of a target such as "sm86".

    They choose among `families`, or by default as `cutlass` does.
    """
    gpu = parse_target(arch)

    class Simulated:
        SUPPORTED_DEVICES = frozenset({"cpu"})
        _FAMILIES = families or cutlass.FwOp._FAMILIES

        @classmethod
        def unavailable_reasons(cls, target):
            return [] if shutil.which("g++") else ["needs g++"]

        @classmethod
        def problem_reasons(cls, problem, target):
            return super().problem_reasons(problem, gpu)

        @classmethod
        def _machine(cls, target):
            return small_machine(gpu)._replace(forced_splits=super()._machine(gpu).forced_splits)

        @classmethod
        def _plan(cls, draft, *arguments):
            with planning_for_host(draft, _simulated_kernel):
                super()._plan(draft, *arguments)

    return tuple(
        type(op)(
            op.__name__,
            (Simulated, op),
            {"NAME": f"simulated_{arch}{op.NAME[-1]}", "_TAKES_ANY_KEY_LENGTH": True},
        )
        for op in (cutlass.FwOp, cutlass.BwOp)
    )


@functools.cache
def simulated_fp8():
    """The FP8 forward. Its quantizer runs in Triton's interpreter."""
    gpu = parse_target("sm90")

    class FwOp(cutlass_fp8.FwOp):
        NAME = "simulated_fp8F"
        SUPPORTED_DEVICES = frozenset({"cpu"})

        @classmethod
        def unavailable_reasons(cls, target):
            return [] if shutil.which("g++") else ["needs g++"]

        @classmethod
        def problem_reasons(cls, problem, target):
            return super().problem_reasons(problem, gpu)

        @classmethod
        def _machine(cls, target):
            return small_machine(gpu)

        @classmethod
        def _plan(cls, draft, needs_gradient):
            with planning_for_host(draft, _simulated_kernel):
                super()._plan(draft, needs_gradient)

    return FwOp
