"""Finds the sources of native kernels, and for NVIDIA GPUs nvcc and CUTLASS."""

import ctypes
import functools
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

CUTLASS_VERSION = (4, 2, 0)
_OLDEST_NVCC = (12, 3)
_PACKAGE = Path(__file__).parent


class Toolchain(NamedTuple):
    """`reasons` says what is missing and how to get it; the rest is valid when it is empty."""

    reasons: tuple[str, ...]
    compiler: Path = Path()
    version: str = ""
    headers: Path = Path()  # CUTLASS's, or composable_kernel's.


def source_root() -> Path:
    """``csrc``, inside an installed package or at the top of a checkout."""
    installed = _PACKAGE / "_csrc"
    return installed if installed.is_dir() else _PACKAGE.parents[1] / "csrc"


def included_headers(source: str, root: Path) -> set[Path]:
    """The files under `root` that `source` reaches. Those are the ones included in quotes."""
    found: set[Path] = set()
    pending = [(source, root)]
    while pending:
        text, folder = pending.pop()
        for name in re.findall(r'^\s*#\s*include "(.+)"', text, re.MULTILINE):
            header = (folder / name if (folder / name).exists() else root / name).resolve()
            if header not in found and header.exists():
                found.add(header)
                pending.append((header.read_text(), header.parent))
    return found


class Compiler(NamedTuple):
    """How to find nvcc or hipcc, and which of its versions will do."""

    name: str
    platform: str
    banner: str  # Matches the three numbers of the version in what ``--version`` prints.
    oldest: tuple[int, int]
    too_new: str  # Why a version past the runtime's major one, which it is given, cannot run.
    fix: str

    def find(self, places: Iterable[object], runtime: int) -> tuple[list[str], Path, str]:
        """No reasons, the first usable one and its version; or else why there is none."""
        candidates: Iterable[str] = filter(None, map(shutil.which, map(str, places)))
        if chosen := os.environ.get(f"FMHA_{self.name.upper()}"):
            candidates = [chosen]
        refusals = []
        for path in map(Path, dict.fromkeys(candidates)):
            version = self._version(path)
            if not version:
                refusal = (
                    f"does not run as {self.name}" if os.path.exists(path) else "was not found"
                )
            elif version < self.oldest:
                refusal = "is {} {}.{}, older than {}.{}"
                refusal = refusal.format(self.platform, *version[:2], *self.oldest)
            elif runtime and version[0] > runtime:
                refusal = f"is {self.platform} {version[0]}, {self.too_new.format(runtime)}"
            else:
                return [], path, ".".join(map(str, version))
            refusals.append(f"{path} {refusal}")
        return [f"{'; '.join(refusals) or f'{self.name} was not found'}: {self.fix}"], Path(), ""

    def _version(self, path: Path) -> tuple[int, ...]:
        try:
            answer = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=20)
        except (OSError, UnicodeError, subprocess.TimeoutExpired):
            return ()
        match = re.search(self.banner, answer.stdout)
        return tuple(map(int, match.groups())) if match else ()


@functools.cache
def find_toolchain() -> Toolchain:
    """The first usable nvcc, with the CUTLASS headers. Never raises."""
    fix = "install the [cuda] extra of fmha, or set FMHA_NVCC to a CUDA compiler"
    too_new = "and the driver runs only up to CUDA {}"
    compiler = Compiler("nvcc", "CUDA", r"\bV(\d+)\.(\d+)\.(\d+)", _OLDEST_NVCC, too_new, fix)
    homes = [Path(home)] if (home := os.environ.get("CUDA_HOME")) else []
    homes += [folder / "cu13" for folder in _package_folders("nvidia")]
    places = [*(home / "bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    reasons, nvcc, version = compiler.find(places, driver_cuda_major())
    if not shutil.which(os.environ.get("NVCC_CCBIN", "g++")):
        reasons.append("nvcc needs a host compiler and g++ was not found: install it")
    cutlass = next((path for path in _cutlass_candidates() if _is_pinned_cutlass(path)), None)
    if cutlass is None:
        pinned = ".".join(map(str, CUTLASS_VERSION))
        reasons.append(
            f"the CUTLASS {pinned} headers were not found: run `pip install --no-deps "
            f"nvidia-cutlass=={pinned}`, or set FMHA_CUTLASS_INCLUDE to their folder"
        )
    if reasons or cutlass is None:
        return Toolchain(tuple(reasons))
    return Toolchain((), nvcc, version, cutlass)


def _package_folders(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


@functools.cache
def driver_cuda_major() -> int:
    """0 on a machine without a driver, which may still build for another."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def _cutlass_candidates() -> list[Path]:
    if chosen := os.environ.get("FMHA_CUTLASS_INCLUDE"):
        return [Path(chosen)]
    wheels = [folder / "source/include" for folder in _package_folders("cutlass_library")]
    return [_PACKAGE / "_cutlass", *wheels]


def _is_pinned_cutlass(include: Path) -> bool:
    try:
        header = (include / "cutlass/version.h").read_text()
    except OSError:
        return False
    numbers = re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header)
    return tuple(map(int, numbers)) == CUTLASS_VERSION
