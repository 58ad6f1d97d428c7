"""Whether Triton can run here, for the backends that are written in it."""

import functools
import importlib
import os
import re
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from fmha._spec.target import Target, actual_target
from fmha.native import BuildError

_OLDEST_TRITON = (3, 6)
_THOR, _OLDEST_PTXAS_FOR_THOR = (11, 0), (13, 0)
_T = TypeVar("_T")

_given_up: set[tuple[str, torch.device]] = set()


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def unavailable_reasons(target: Target) -> list[str]:
    if target.vendor == "cpu" and not interpreting():
        return ["needs a GPU (TRITON_INTERPRET=1 runs it on the CPU, slowly)"]
    if target.hypothetical or target.device_type not in ("cuda", "cpu"):
        return []
    faults = _installation_faults(target.is_gpu)
    return list(faults or (_thor_faults() if target.capability == _THOR else ()))


@functools.cache
def has_kernels(device: torch.device) -> bool:
    target = actual_target(device)
    return target.is_gpu and not unavailable_reasons(target)


def attempt(job: str, device: torch.device, launch: Callable[[], _T]) -> _T | None:
    """Runs kernels for a job that PyTorch can do too. None means that it has to."""
    if has_kernels(device) and (job, device) not in _given_up:
        try:
            return launch()
        except BuildError as error:
            _given_up.add((job, device))
            message = f"fmha {job} with PyTorch on {device}, which is slower: {error}"
            warnings.warn(message, stacklevel=3)
    return None


def dtype_reasons(dtype: torch.dtype, target: Target) -> list[str]:
    if dtype == torch.bfloat16 and not target.hypothetical and interpreting():
        return ["dtype is bfloat16, which Triton's interpreter computes wrongly"]
    return []


@functools.cache
def _installation_faults(compiles: bool) -> tuple[str, ...]:
    fix = "GPU builds of torch bring the right one"
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:
        return (f"Triton cannot be imported ({type(error).__name__}: {error}); {fix}",)
    if _release(version) < _OLDEST_TRITON:
        return (f"Triton is {version}; needs {'.'.join(map(str, _OLDEST_TRITON))} or newer; {fix}",)
    return tuple(_launcher_faults()) if compiles else ()


def _launcher_faults() -> Iterator[str]:
    """Triton compiles a Python extension to launch its kernels."""
    chosen = os.environ.get("CC")
    if not any(map(shutil.which, ("gcc", "clang") if chosen is None else (chosen,))):
        found = "" if chosen is None else f", and CC is {chosen!r}, which is no program"
        yield f"Triton needs a C compiler for its launcher{found}; install gcc or set CC"
    # Debian's own scheme points into /usr/local, which Triton does not look in.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    include = sysconfig.get_paths(scheme)["include"]
    others = os.pathsep.join(os.environ.get(name, "") for name in ("CPATH", "C_INCLUDE_PATH"))
    folders = [include, *filter(None, others.split(os.pathsep))]
    if not any(os.path.exists(os.path.join(folder, "Python.h")) for folder in folders):
        yield (
            f"Triton needs Python.h for its launcher, and {include} has none; install Python's "
            "development files (such as python3-dev)"
        )


@functools.cache
def _thor_faults() -> tuple[str, ...]:
    """Triton 3.6 brings an assembler that predates sm110, unless the user has replaced it."""
    try:
        version = importlib.import_module("triton.backends.nvidia.compiler").get_ptxas(110).version
    except Exception as error:
        return (f"Triton finds no ptxas for sm110 ({type(error).__name__}: {error})",)
    if _release(version) >= _OLDEST_PTXAS_FOR_THOR:
        return ()
    return (f"Triton's ptxas is CUDA {version}; sm110 needs 13.0 or newer, as in Triton 3.7",)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
