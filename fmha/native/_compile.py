"""Turns one unit of source into a shared library."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from fmha.native import BuildError, _hip
from fmha.native._toolchain import Toolchain, find_toolchain, source_root

_TIMEOUT_SECONDS = 1800


class Unit(NamedTuple):
    """One library: a few generated lines that instantiate templates from ``csrc``."""

    name: str
    arch: str  # As its compiler spells it: "90a", "80", "gfx942", ...
    source: str  # For an AMD GPU, whatever it includes from csrc/cuda goes through hipify.
    uses_ck: bool = False

    @property
    def is_hip(self) -> bool:
        return self.arch.startswith("gfx")

    @property
    def toolchain(self) -> Toolchain:
        return _hip.find_toolchain(self.uses_ck) if self.is_hip else find_toolchain()

    @property
    def flags(self) -> tuple[str, ...]:
        if self.is_hip:
            return _hip.flags(self.arch, self.uses_ck)
        return (
            "-std=c++17",
            "-O3",
            "-DNDEBUG",
            "--expt-relaxed-constexpr",
            f"-gencode=arch=compute_{self.arch},code=sm_{self.arch}",
            "-Xptxas=-v",  # Puts registers and spills in the log.
            "-Xcompiler=-fPIC,-fvisibility=hidden",
            "-shared",
        )


class BuildScope(NamedTuple):
    """The calls to build for.

    A native op lists their units in ``_native_units``, and those of one call in ``_units_for``.
    """

    dtypes: Sequence[torch.dtype]
    head_sizes: Sequence[tuple[int, int]] | None  # Of keys and values; None is all.
    dropout: bool
    masks: bool = False  # Also dense masks, biases and score modifiers.
    deterministic: bool = False  # Where that is a kernel of its own.


def _stage_cuda(source: str, toolchain: Toolchain, scratch: Path) -> list[str]:
    """Lays out a unit in `scratch`, and returns nvcc's path arguments."""
    (scratch / "unit.cu").write_text(source)
    # nvcc hands its paths to a shell. Links with plain names keep odd ones out of it.
    (scratch / "csrc").symlink_to(source_root().resolve())
    (scratch / "cutlass_include").symlink_to(toolchain.headers.resolve())
    # NVIDIA's wheels keep the runtime in lib, and their nvcc looks only in lib64.
    (scratch / "cuda_lib").symlink_to(toolchain.compiler.resolve().parents[1] / "lib")
    return ["-Icsrc", "-Icutlass_include", "-Lcuda_lib", "unit.cu", "-o", "unit.so"]


def compile_unit(unit: Unit, toolchain: Toolchain, scratch: Path, log: Path) -> Path:
    """Builds in the empty folder `scratch` and returns the library there.

    The compiler's output goes to the new file `log`, which an error names.
    """
    paths = (_hip.stage if unit.is_hip else _stage_cuda)(unit.source, toolchain, scratch)
    command = [str(toolchain.compiler.absolute()), *unit.flags, *paths]
    with log.open("w") as output:
        print(*command, file=output, flush=True)
        try:
            compiler = subprocess.Popen(
                command,
                cwd=scratch,
                env={**os.environ, "TMPDIR": "."},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise _failure(unit, f"could not start ({error})", log) from error
        try:
            status = compiler.wait(_TIMEOUT_SECONDS)
        except BaseException as interruption:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(compiler.pid, signal.SIGKILL)  # Its children too.
            compiler.wait()
            if isinstance(interruption, subprocess.TimeoutExpired):
                raise _failure(unit, f"ran past {_TIMEOUT_SECONDS} s", log) from None
            raise
    if status != 0:
        raise _failure(unit, f"failed with status {status}", log)
    if not (scratch / "unit.so").exists():
        raise _failure(unit, "wrote no library", log)
    return scratch / "unit.so"


def _failure(unit: Unit, outcome: str, log: Path) -> BuildError:
    return BuildError(
        f"compiling {unit.name} {outcome}; the log is {log}. "
        "To stop trying this backend, name it in FMHA_DISABLE."
    )
