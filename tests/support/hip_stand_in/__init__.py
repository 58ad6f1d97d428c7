"""Runs the ck ops on CPU tensors, with a stand-in for the HIP runtime.

Python, the launcher, the host code, the row pass and each block's choice of arguments are the real
ones. Only CK's two kernels are replaced, by emulator.py. As a plugin it puts ckF and ckB under the
tests of every op: `pytest -p hip_stand_in -k ckF tests/ops`.
"""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import itertools
import subprocess
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import filelock
import torch
from poison import poisoning_allocator

from fmha._call import plans
from fmha._ops.draft import Draft
from fmha._spec.target import assume_target, parse_target
from fmha.backends import _native_launch
from fmha.backends.ck import _variants
from fmha.native import _cache, _hip, _load
from fmha.native._compile import Unit
from fmha.native._structs import structs
from hip_stand_in import emulator

HERE = Path(__file__).parent
STREAM = 0x5EA
ProblemStruct = structs()["fmha_problem"]
Dim3 = ctypes.c_uint * 3
Observer = ctypes.CFUNCTYPE(
    *(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(Dim3), ctypes.POINTER(Dim3)),
    *(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_int),
)
INSTANCES = {
    f"{direction}_{element}_{index}": (_variants.Variant(dtype, row), direction)
    for direction in ("forward", "backward")
    for dtype, element in _variants.ELEMENTS.items()
    for index, row in enumerate(_variants.ROWS)
}


class HostUnit(Unit):
    @property
    def flags(self):
        return (*super().flags, "-O1", "--cuda-host-only", "-fuse-cuid=none")


@functools.cache
def runtime():
    """Loaded privately and under the real one's name, as torch's is."""
    source = HERE / "runtime.cpp"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"libamdhip64-stand-in-{digest}.so")
    with filelock.FileLock(f"{library}.lock"):
        if not library.exists():
            subprocess.run(["g++", "-shared", "-fPIC", source, "-o", library], check=True)
    return ctypes.CDLL(str(library))


def host_unit(bias):
    """The host side of every instance with or without a bias, which CK's macros keep apart."""
    lines = [f"#define FMHA_CK_BIAS {int(bias)}", (HERE / "inspect.hpp").read_text()]
    for name, (variant, direction) in INSTANCES.items():
        if variant.row.bias == bias:
            lines += [
                variant.definition(direction, name),
                f"INSPECT({name}, {direction.title()})",
                f"FMHA_EXPORT(run_{name}, fmha_problem, fmha_buffers,",
                f"            fmha::ck::{direction}<{name}>)",
            ]
    return HostUnit("stand-in" + "-bias" * bias, "gfx942", "\n".join(lines), uses_ck=True)


@functools.cache
def inspector(bias):
    runtime()
    _hip.share_runtime()
    return ctypes.CDLL(str(_cache.build(host_unit(bias), announce=False)))


class Launch(NamedTuple):
    stage: str
    grid: tuple[int, int, int]
    threads: int
    problem: ProblemStruct
    blocks: dict  # By index, the arguments of each block that did not leave early.


class Gpu:
    """`launches` is its record. Units that are not in `compiled` come from the host's build."""

    def __init__(self, arch, compiled):
        self.arch, self.compiled = arch, compiled
        self.launches, self.tensors = [], []
        self.instance = self.failure = None
        self.real_load = _load.load

    def address(self, tensor):
        self.tensors.append(tensor)
        return tensor.data_ptr()

    def load(self, unit, symbol):
        (name,) = (name for name, x in INSTANCES.items() if _variants.unit(*x, self.arch) == unit)
        if unit not in self.compiled:
            unit, symbol = host_unit(INSTANCES[name][0].row.bias), f"run_{name}"
        kernel = self.real_load(unit, symbol)

        def launch(*arguments):
            self.instance = name
            try:
                kernel.launch(*arguments)
            except RuntimeError as error:
                raise error from self.failure
            finally:
                self.tensors = []

        return types.SimpleNamespace(launch=launch)

    def observe(self, kernel, grid, block, call, shared_bytes, stream, device):
        try:
            assert (shared_bytes, stream, device, *block[0][1:]) == (0, STREAM, 0, 1, 1)
            assert min(grid[0]) > 0 and max(grid[0][1:]) < 65536
            (stage,) = (x for x in ("Forward", "RowPass", "Backward") if x in kernel.decode())
            problem = ProblemStruct.from_buffer_copy(ProblemStruct.from_address(call))
            self.launches.append(Launch(stage, tuple(grid[0]), block[0][0], problem, {}))
            self.execute(self.launches[-1], ctypes.c_void_p(call))
        except BaseException as error:  # It cannot cross the C frames.
            self.failure = error
            return 1
        return 0

    def execute(self, launch, call):
        variant, _ = INSTANCES[self.instance]
        library = inspector(variant.row.bias)
        describe = library[f"describe_{self.instance}"]
        describe.restype = ctypes.c_char_p
        for z, y, x in itertools.product(*map(range, reversed(launch.grid))):
            if launch.stage == "RowPass":
                library[f"rows_{self.instance}"](call, Dim3(x, y, z), launch.threads)
            elif words := describe(call, Dim3(x, y, z), Dim3(*launch.grid)):
                arguments = launch.blocks[x, y, z] = emulator.parse(words)
                block = functools.partial(
                    emulator.Block, arguments, self.tensors, library, variant.dtype, z
                )
                if launch.stage == "Forward":
                    block(head=x).forward(tile=launch.grid[1] - 1 - y)
                else:
                    block(head=y).backward(tile=x)


@contextlib.contextmanager
def gpu(arch="gfx942", compiled=()):
    card = Gpu(arch, compiled)
    observer = Observer(card.observe)
    runtime().observe(observer)
    with (
        assume_target(dataclasses.replace(parse_target(arch), hypothetical=False)),
        mock.patch.object(_load, "load", card.load),
        mock.patch.object(_native_launch, "_address", card.address),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM, create=True),
        mock.patch.object(Draft, "allocator", staticmethod(poisoning_allocator)),
        mock.patch.dict(plans._plans, clear=True),
    ):
        yield card


def pytest_configure(config):
    session = contextlib.ExitStack()
    session.enter_context(gpu())
    config.add_cleanup(session.close)
