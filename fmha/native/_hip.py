"""What building and loading take on AMD GPUs: hipcc, its flags, hipify and torch's HIP runtime."""

import ctypes
import functools
import os
import re
import sys
import tempfile
from pathlib import Path

import torch

from fmha.native import _composable_kernel
from fmha.native._toolchain import Compiler, Toolchain, included_headers, source_root

_OLDEST_HIP = (6, 2)

_FLAGS = (
    "-std=c++20",
    "-O3",
    "-DNDEBUG",
    "-Rpass-analysis=kernel-resource-usage",  # Puts registers and spills in the log.
    "-fPIC",
    "-fvisibility=hidden",
    "-shared",
    "-static-libstdc++",  # The compiler's may be newer than the one that torch has loaded.
    "-Wl,--exclude-libs=ALL,--strip-debug",  # Keeps that copy private and small.
    "-no-hip-rt",  # See `share_runtime`.
)
# As composable_kernel builds its own attention kernels.
_CK_FLAGS = (
    "-fgpu-flush-denormals-to-zero",
    "-fno-offload-uniform-block",
    *("-mllvm", "--lsr-drop-solution=1"),
    *("-mllvm", "-enable-post-misched=0"),
)


def flags(arch: str, uses_ck: bool) -> tuple[str, ...]:
    return (*_FLAGS, f"--offload-arch={arch}", *_CK_FLAGS * uses_ck)


@functools.cache
def find_toolchain(uses_ck: bool) -> Toolchain:
    """The first usable hipcc, with composable_kernel's headers if asked. Never raises."""
    fix = "install ROCm's HIP SDK, or set FMHA_HIPCC to its hipcc"
    banner, too_new = (
        r"HIP version: *(\d+)\.(\d+)\.(\d+)",
        "newer than torch's runtime, which is HIP {}",
    )
    homes = filter(None, map(os.environ.get, ("ROCM_PATH", "ROCM_HOME", "HIP_PATH")))
    places = [*(f"{x}/bin/hipcc" for x in (*homes, sys.prefix)), "hipcc", "/opt/rocm/bin/hipcc"]
    compiler = Compiler("hipcc", "HIP", banner, _OLDEST_HIP, too_new, fix)
    reasons, hipcc, version = compiler.find(places, runtime_major())
    if uses_ck and (reason := _composable_kernel.missing_reason()):
        reasons.append(reason)
    if reasons:
        return Toolchain(tuple(reasons))
    return Toolchain((), hipcc, version, _composable_kernel.include_folder())


def stage(source: str, toolchain: Toolchain, scratch: Path) -> list[str]:
    """Lays out a unit in `scratch`, its CUDA translated, and returns hipcc's path arguments."""
    root = source_root().resolve()
    for header in included_headers(source, root):
        relative = header.relative_to(root)
        text = header.read_text()
        copy = scratch / "csrc" / relative
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(hipify(text) if relative.parts[0] == "cuda" else text)
    (scratch / "unit.hip").write_text(source)
    # hipcc hands its arguments to a shell. A link with a plain name keeps an odd one out of it.
    (scratch / "ck_include").symlink_to(toolchain.headers)
    return ["-Icsrc", "-isystem", "ck_include", "unit.hip", "-o", "unit.so"]


@functools.cache
def hipify(cuda: str) -> str:
    """One file's text as HIP. The names of the files that it includes stay as they are."""
    from torch.utils.hipify import hipify_python

    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "translated.hpp")
        Path(path).write_text(cuda)
        # `hipify_python.hipify` does this for each file, and then writes to the terminal.
        hipify_python.preprocess_file_and_save_result(
            output_directory=folder,
            filepath=path,
            all_files=[path],
            header_include_dirs=[],
            stats={"unsupported_calls": [], "kernel_launches": []},
            hip_clang_launch=True,
            is_pytorch_extension=True,
            clean_ctx=hipify_python.GeneratedFileCleaner(keep_intermediates=True),
            show_progress=False,
        )
        return Path(hipify_python.HIPIFY_FINAL_RESULT.pop(path).hipified_path).read_text()


def share_runtime() -> None:
    """Lets the libraries that are loaded next find the HIP runtime that torch has loaded.

    They are linked to none. torch's wheels bring their own, and its streams mean nothing to a
    second copy, which is what linking to the compiler's would load.
    """
    mapped = re.search(r"/.*/libamdhip64[^/\n]*$", Path("/proc/self/maps").read_text(), re.M)
    if mapped is None:
        raise RuntimeError("no HIP runtime is loaded; needs a ROCm build of torch")
    ctypes.CDLL(mapped[0], os.RTLD_GLOBAL | os.RTLD_NOLOAD)


def runtime_major() -> int:
    """0 in a build of torch without HIP, which may still compile for another."""
    return int((torch.version.hip or "0").partition(".")[0])
