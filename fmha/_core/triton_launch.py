"""Launches the framework's small Triton kernels: the merge, and those that prepare masks.

``kernel[grid](...)`` would compile again whenever an integer became 1 or a multiple of 16, and
takes longer on the host than these kernels do on the GPU. So a signature depends on dtypes and
alignments alone, and compiled kernels are called directly. Triton is imported on first use.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from fmha._core import triton_support
from fmha._core.target import Target, actual_target
from fmha.native import building

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_POINTER_TYPES = {torch.bool: "*u8", torch.int32: "*i32", torch.int64: "*i64", torch.uint8: "*u8"}
_ALIGNMENT = 16

_compiled: dict[tuple[Any, ...], Any] = {}


class Launch(NamedTuple):
    """The kernel takes the tensors, sizes, strides and constants, in this order."""

    kernel: Any
    programs: int
    tensors: tuple[torch.Tensor, ...]
    sizes: tuple[int, ...]  # int32
    strides: tuple[int, ...]  # int64
    constants: tuple[Any, ...]
    warps: int


@functools.cache
def has_kernels(device: torch.device) -> bool:
    target = actual_target(device)
    return target.is_gpu and not triton_support.unavailable_reasons(target)


def are_addressable(tensors: Iterable[torch.Tensor]) -> bool:
    """Kernels read raw addresses, so whatever traces or wraps tensors needs plain PyTorch."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
        or any(map(_lacks_plain_memory, tensors))
    )


def _lacks_plain_memory(x: torch.Tensor) -> bool:
    return (
        type(x) not in _PLAIN_TYPES
        or x.is_meta
        or x.is_neg()
        or x._is_zerotensor()
        or torch._is_functional_tensor(x)
        or not torch._C._has_storage(x)
    )


def compile_launch(launch: Launch, target: Target) -> Any:
    """Triton's compiled kernel for the launch. Needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    types = [_POINTER_TYPES[x.dtype] for x in launch.tensors]
    types += ["i32"] * len(launch.sizes) + ["i64"] * len(launch.strides)
    constants = {(index,): value for index, value in enumerate(launch.constants, len(types))}
    types += ["constexpr"] * len(constants)
    alignments = {
        (index,): [["tt.divisibility", _ALIGNMENT]]
        for index, x in enumerate(launch.tensors)
        if x.data_ptr() % _ALIGNMENT == 0
    }
    if target.capability is not None:
        gpu = GPUTarget("cuda", target.capability[0] * 10 + target.capability[1], 32)
    else:
        gpu = GPUTarget("hip", target.arch, 64 if target.arch.startswith("gfx9") else 32)
    signature = dict(zip(launch.kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(launch.kernel, signature, constants, alignments)
    return triton.compile(source, target=gpu, options={"num_warps": launch.warps})


def run(launch: Launch) -> None:
    """Launches on the current stream of the tensors' device, or raises `BuildError` first."""
    kernel, programs, tensors, sizes, strides, constants, warps = launch
    if type(kernel).__name__ == "InterpretedFunction":
        tensors = tuple(x.view(torch.uint8) if x.dtype == torch.bool else x for x in tensors)
        kernel[(programs,)](*tensors, *sizes, *strides, *constants)
        return
    device = tensors[0].get_device()
    if device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run(launch)
    addresses = [x.data_ptr() for x in tensors]
    aligned = [at % _ALIGNMENT == 0 for at in addresses]
    key = (id(kernel), device, constants, warps, *aligned, *[x.dtype for x in tensors])
    compiled = _compiled.get(key)
    if compiled is None:
        with building(f"the Triton kernel {kernel.__name__}"):
            compiled = compile_launch(launch, actual_target(tensors[0].device))
            compiled[1, 1, 1]  # Builds Triton's launcher and loads the code, without launching.
        _compiled[key] = compiled
    stream = torch._C._cuda_getCurrentRawStream(device)
    compiled[programs, 1, 1](*addresses, *sizes, *strides, *constants, stream=stream)
