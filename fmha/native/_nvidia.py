"""The NVIDIA GPUs that the kernels compile for, and the nvcc that each needs."""

from fmha._spec.target import Target
from fmha.native import _cache
from fmha.native._toolchain import find_toolchain

# By compute capability, the first release of CUDA that knows it.
OLDEST_NVCC = {
    **dict.fromkeys([(8, 0), (8, 6), (8, 7), (8, 9), (9, 0)], (11, 8)),
    **dict.fromkeys([(10, 0), (12, 0)], (12, 8)),
    **dict.fromkeys([(10, 3), (12, 1)], (12, 9)),
    (11, 0): (13, 0),
}


def compiler_reasons(target: Target, prefix: str) -> list[str]:
    """Why nvcc is too old for the units that start with `prefix`, unless some were prebuilt."""
    toolchain, needed = find_toolchain(), OLDEST_NVCC[target.capability or (8, 0)]
    version = toolchain.version
    if not version or tuple(map(int, version.split("."))) >= needed:
        return []
    if _cache.has_any(prefix, toolchain):
        return []
    return [f"nvcc is {version}; {target} needs {needed[0]}.{needed[1]} or newer"]
