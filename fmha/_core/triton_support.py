"""Whether Triton can run here, for the backends that are written in it."""

from __future__ import annotations

import functools
import importlib
import os
import re
import shutil

import torch

from fmha._core.target import Target

_OLDEST_TRITON = (3, 6)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def unavailable_reasons(target: Target) -> list[str]:
    if target.vendor == "cpu" and not interpreting():
        return ["needs a GPU (TRITON_INTERPRET=1 runs it on the CPU, slowly)"]
    if target.hypothetical or target.device_type not in ("cuda", "cpu"):
        return []
    return list(_installation_faults(target.is_gpu))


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
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
        return (f"Triton is {version}; needs {'.'.join(map(str, _OLDEST_TRITON))} or newer; {fix}",)
    if compiles and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return ("Triton needs a C compiler for its launcher; install gcc or set CC",)
    return ()
