"""Compiles our Triton kernels for GPUs that are not here: ``cross_compile.py ARCH [SOURCE...]``.

A script, because a process that has defined kernels for Triton's interpreter cannot compile them.
To cover more kernels, add a module to `SOURCES`. Its ``kernels_for(target)`` yields a label and
Triton's compiled kernel for each variant that could be the first not to fit.
"""

import importlib
import sys

from fmha._spec.target import parse_target

SOURCES = ["compile_attention", "small_kernels", "compile_splitk"]
AMD = ["gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100", "gfx1201"]


def check(target, source):
    module, _, function = source.partition(":")
    kernels = list(getattr(importlib.import_module(module), function or "kernels_for")(target))
    assert kernels, f"{source} has no kernel for {target}"
    for label, kernel in kernels:
        needed = kernel.metadata.shared
        print(f"{target} {label}: {needed} bytes of shared memory")
        assert kernel.kernel[:4] == b"\x7fELF", f"{label} has no binary"
        assert needed <= target.shared_memory, f"{label} needs {needed} > {target.shared_memory}"


if __name__ == "__main__":
    for source in sys.argv[2:] or SOURCES:
        check(parse_target(sys.argv[1]), source)
