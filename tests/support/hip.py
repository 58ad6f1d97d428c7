"""Reads what hipcc built."""

import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest

from fmha.native import _cache, _hip

_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


def require_hipcc(uses_ck=False):
    """The toolchain. Without it the test is skipped, or fails if FMHA_REQUIRE_HIP is 1."""
    toolchain = _hip.find_toolchain(uses_ck)
    if toolchain.reasons:
        stop = pytest.fail if os.environ.get("FMHA_REQUIRE_HIP") == "1" else pytest.skip
        stop(f"{toolchain.reasons[0]} (without ROCm, run scripts/hip_toolchain.sh)")
    return toolchain


class Usage(NamedTuple):
    spilled_registers: int
    scratch_bytes: int
    shared_bytes: int


def usage(library):
    """For each kernel of a library in the cache, by its mangled name."""
    _, *kernels = _cache.log_of(library).read_text().split("Function Name: ")
    labels = ("VGPRs Spill", "ScratchSize", "LDS Size")
    return {
        text.split()[0]: Usage(*(int(re.search(rf"{x}[^:]*: (\d+)", text)[1]) for x in labels))
        for text in kernels
    }


def code_objects(library):
    """The ELF images in a library's fat binary, by architecture."""
    bundle = library.read_bytes()
    bundle = bundle[bundle.index(_BUNDLE) :]
    (count,) = struct.unpack_from("<Q", bundle, len(_BUNDLE))
    position, images = len(_BUNDLE) + 8, {}
    for _ in range(count):
        start, size, length = struct.unpack_from("<3Q", bundle, position)
        position += 24 + length
        if size:
            arch = bundle[position - length : position].decode().rpartition("--")[2]
            images[arch] = bundle[start : start + size]
    return images


def disassemble(library):
    folder = require_hipcc().compiler.resolve().parent
    places = os.pathsep.join([str(folder), str(folder.parent / "llvm/bin"), os.environ["PATH"]])
    (image,) = code_objects(library).values()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "code_object")
        path.write_bytes(image)
        objdump = shutil.which("llvm-objdump", path=places) or "llvm-objdump"
        return subprocess.check_output([objdump, "--disassemble", path], text=True)
