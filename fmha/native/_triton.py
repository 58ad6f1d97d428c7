"""Compiles and launches all of fmha's Triton kernels. Triton is imported on first use.

``kernel[grid](...)`` would look at every argument in each call, and compile again whenever an
integer became 1 or a multiple of 16. Here a `Launch` states its arguments' types once, and `bind`
turns it into a function that only puts in a call's tensors.
"""

import functools
import pkgutil
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fmha._spec.addressing import VECTOR, VECTOR_BYTES, Operand
from fmha._spec.problem import Tensors
from fmha._spec.target import Target, actual_target, on_device
from fmha.native import building

_Binder = Callable[[Tensors], Any]
_Path = tuple[int, ...]
POINTER_TYPES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.bool: "u8",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}

_compiled: dict[tuple[Any, ...], Any] = {}
_thread = threading.local()


class Stride(int):
    """An argument of 64 bits. A plain `int` has 32."""


class AlignedStride(Stride):
    """A `Stride` that the compiler may take for a multiple of `VECTOR`."""


class Specialized(int):
    """An argument that gets a kernel of its own if it is 1, a multiple of 16, or over 32 bits."""


class Rows(NamedTuple):
    """Head vectors, each contiguous."""

    ptr: Any
    batch_stride: int
    row_stride: int
    group_stride: int
    head_stride: int


class ByScore(NamedTuple):
    """One value for each query and key; a broadcast axis has stride 0.

    `query_stride` is `None` when all queries share one row. `key_stride` is `None` when keys are
    adjacent and all else is aligned, so that loads are wide.
    """

    ptr: Any
    batch_stride: int
    group_stride: int
    head_stride: int
    query_stride: int | None
    key_stride: int | None


class Descriptor(NamedTuple):
    """A TMA descriptor of a tensor, which starts `offset` elements into it."""

    operand: Operand
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
    offset: int = 0


class Launch(NamedTuple):
    """One run of a kernel, which takes the arguments and then the constants."""

    kernel: str  # "module:function"
    programs: int
    arguments: tuple[Any, ...]  # Operands, descriptors, numbers, None, and tuples of these.
    constants: tuple[Any, ...] = ()
    warps: int = 4
    stages: int | None = None  # Fewer are taken if the GPU's shared memory demands it.
    registers: int | None = None  # The most for each thread.

    @property
    def name(self) -> str:
        return self.kernel.partition(":")[2]


class _Signature:
    """What Triton compiles for: the types, the constants, and what divides each argument."""

    def __init__(self, launch: Launch) -> None:
        self.constants: dict[_Path, Any] = {}
        self.divisors: dict[_Path, int] = {}
        self.types = [self._type(value, (index,)) for index, value in enumerate(launch.arguments)]
        for constant in launch.constants:
            self.constants[(len(self.types),)] = constant
            self.types.append("constexpr")

    def _type(self, value: Any, path: _Path) -> Any:
        kind = type(value)
        if value is None or (kind is Specialized and value == 1):
            self.constants[path] = value and 1
            return "constexpr"
        if kind is Operand:
            if value.is_aligned:
                self.divisors[path] = VECTOR_BYTES
            return "*" + POINTER_TYPES[value.dtype]
        if kind is Descriptor:
            return f"tensordesc<{POINTER_TYPES[value.operand.dtype]}{list(value.block)}>"
        if isinstance(value, tuple):
            fields = [self._type(field, (*path, index)) for index, field in enumerate(value)]
            return getattr(value, "_make", tuple)(fields)
        if kind is AlignedStride or (kind is Specialized and value % 16 == 0):
            self.divisors[path] = VECTOR if kind is AlignedStride else 16
        if isinstance(value, Stride) or (kind is Specialized and value >= 2**31):
            return "i64"
        return "fp32" if kind is float else "i32"


def compile_launch(launch: Launch, target: Target) -> Any:
    """Triton's compiled kernel for the launch. Needs no GPU."""
    import triton
    from triton.backends.compiler import GPUTarget

    if target.capability is not None:
        gpu = GPUTarget("cuda", target.capability[0] * 10 + target.capability[1], 32)
    else:
        gpu = GPUTarget("hip", target.arch, 64 if target.arch.startswith("gfx9") else 32)
    kernel, signature = pkgutil.resolve_name(launch.kernel), _Signature(launch)
    types = dict(zip(kernel.arg_names, signature.types, strict=True))
    hints = {path: [["tt.divisibility", n]] for path, n in signature.divisors.items()}
    options = {"num_warps": launch.warps, "num_stages": launch.stages, "maxnreg": launch.registers}
    source = triton.compiler.ASTSource(kernel, types, signature.constants, hints)
    return triton.compile(source, gpu, {name: x for name, x in options.items() if x is not None})


def variant_of(launch: Launch) -> tuple[Any, ...]:
    """Launches with equal variants run the same compiled kernel."""
    signature = _Signature(launch)
    hints = *signature.constants.items(), *signature.divisors.items()
    return launch.kernel, launch.warps, launch.stages, launch.registers, *signature.types, *hints


def _kernel_for(launch: Launch, target: Target, device: int) -> Any:
    key = device, variant_of(launch)
    if key not in _compiled:
        kernel = compile_launch(launch, target)
        while kernel.metadata.shared > target.shared_memory and (launch.stages or 1) > 1:
            launch = launch._replace(stages=(launch.stages or 1) - 1)
            kernel = compile_launch(launch, target)
        _compiled[key] = kernel
    return _compiled[key]


def bind(launch: Launch, target: Target, device: int) -> Callable[[Tensors], None]:
    """A function that launches on the current stream of `device`, which must be current.

    Raises `BuildError`. The function reads only the addresses of the tensors that it is given.
    """
    with building(f"the Triton kernel {launch.name}"):
        kernel = pkgutil.resolve_name(launch.kernel)
        is_interpreted = type(kernel).__name__ == "InterpretedFunction"
        if not is_interpreted:
            kernel = _kernel_for(launch, target, device)
        start = kernel[launch.programs, 1, 1]  # Builds Triton's launcher and loads the code.
    arguments, constants = _binder(launch.arguments, is_interpreted), launch.constants

    def interpret(tensors: Tensors) -> None:
        start(*arguments(tensors), *constants)

    def run(tensors: Tensors) -> None:
        # Encoding a descriptor needs a context, which a new (autograd) thread does not have yet.
        if not hasattr(_thread, "has_context"):
            torch.cuda.set_device(device)
            _thread.has_context = True
        start(*arguments(tensors), *constants, stream=torch._C._cuda_getCurrentRawStream(device))

    return interpret if is_interpreted else run


_bind_once = functools.lru_cache(maxsize=1024)(bind)


def run(launch: Launch, tensors: Tensors) -> None:
    """`bind` and launch, for kernels that run outside a plan."""
    device = next(iter(tensors.values())).device
    with on_device(device):
        _bind_once(launch, actual_target(device), device.index)(tensors)


def _binder(value: Any, is_interpreted: bool) -> Any:
    """A function from a call's tensors to `value` with them in it; or `value`, if it has none."""
    if type(value) is Operand:
        name, dtype = value.name, torch.uint8 if value.dtype is torch.bool else value.dtype
        if is_interpreted:
            return lambda tensors: tensors[name].view(dtype)
        return lambda tensors: tensors[name].data_ptr()
    if type(value) is Descriptor:
        return _descriptor_binder(value)
    if not isinstance(value, tuple):
        return int(value) if isinstance(value, int) else value
    fields = [_binder(field, is_interpreted) for field in value]
    holes = [(index, field) for index, field in enumerate(fields) if callable(field)]
    # Only the interpreter reads fields by name.
    make: Any = getattr(value, "_make", tuple) if is_interpreted else tuple

    def bind_struct(tensors: Tensors) -> Any:
        filled = fields.copy()
        for index, field in holes:
            filled[index] = field(tensors)
        return make(filled)

    return bind_struct if holes else make(fields)


def _descriptor_binder(wanted: Descriptor) -> _Binder:
    from triton.tools.tensor_descriptor import TensorDescriptor

    operand, shape, strides, block, offset = wanted
    # An axis of size 1 can have any stride, which the hardware would still check.
    legal = [int(step) if size > 1 else VECTOR for size, step in zip(shape, strides, strict=False)]
    fields = {"shape": list(shape), "strides": [*legal, 1], "block_shape": list(block)}

    def bind_descriptor(tensors: Tensors) -> Any:
        base = tensors[operand.name]
        if offset:
            base = base.as_strided((1,), (1,), base.storage_offset() + offset)
        # The constructor's checks are slow, and the plan has made sure of what they ask.
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__.update(fields, base=base)
        return descriptor

    return bind_descriptor
