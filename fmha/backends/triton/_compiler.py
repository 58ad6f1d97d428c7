"""Compiles kernels. Importing this module imports Triton.

``kernel[grid](...)`` would compile again whenever an integer became 1 or a multiple of 16. So
signatures are written here, from types alone.
"""

from __future__ import annotations

from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fmha._core.target import Target
from fmha.backends.triton._arguments import ALIGNMENT, Call, Rows, Scores, Slopes, Statistics, Table
from fmha.backends.triton._kernels import backward, forward, survey
from fmha.backends.triton._operands import Operand
from fmha.backends.triton._plan import Launch, Streamed, Survey

KERNELS = {
    "check_pages": survey.check_pages,
    "survey": survey.survey_sequences,
    "forward": forward.attention_forward,
    "backward_queries": backward.attention_backward_queries,
    "backward_keys": backward.attention_backward_keys,
}
_TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}

_compiled: dict[tuple[Any, ...], Any] = {}


class Signature:
    """The argument types, constants and alignment promises of a launch."""

    def __init__(self, launch: Launch | Survey) -> None:
        self.constants: dict[tuple[int, ...], Any] = {}
        self.alignments: dict[tuple[int, ...], Any] = {}
        types = [self._type(value, (index,)) for index, value in enumerate(launch.values)]
        for constant in launch.constants:
            self.constants[(len(types),)] = constant
            types.append("constexpr")
        self.types = dict(zip(KERNELS[launch.kernel].arg_names, types, strict=True))

    def _type(self, value: Any, path: tuple[int, ...], integer: str = "i32") -> Any:
        if value is None:
            self.constants[path] = None
            return "constexpr"
        if isinstance(value, Operand):
            return "*" + _TYPE_NAMES[value.dtype]
        if isinstance(value, Streamed):
            return f"tensordesc<{_TYPE_NAMES[value.rows.ptr.dtype]}{[1, 1, 1, *value.tile]}>"
        if not isinstance(value, tuple):
            return "fp32" if isinstance(value, float) else integer
        if isinstance(value, Rows) or (isinstance(value, Scores) and value.key_stride is None):
            # The stride of an axis of size 1 may be anything, but is only ever multiplied by 0.
            for field, multiple in enumerate((16, *[ALIGNMENT] * 4)):
                if value[field] is not None:
                    self.alignments[(*path, field)] = [["tt.divisibility", multiple]]
        if isinstance(value, Statistics):
            for field, part in enumerate(value):
                if isinstance(part, Operand):
                    self.alignments[(*path, field)] = [["tt.divisibility", 16]]
        integer = "i64" if isinstance(value, Rows | Scores | Table | Slopes) else "i32"
        fields = [self._type(field, (*path, index), integer) for index, field in enumerate(value)]
        return type(value)(*fields)


def _gpu_target(target: Target) -> GPUTarget:
    if target.capability is not None:
        return GPUTarget("cuda", target.capability[0] * 10 + target.capability[1], 32)
    return GPUTarget("hip", target.arch, 64 if target.arch.startswith("gfx9") else 32)


def _options(launch: Launch | Survey) -> dict[str, int]:
    if isinstance(launch, Survey):
        return {"num_stages": 1}
    tiling = launch.tiling
    options = {"num_warps": tiling.warps, "num_stages": tiling.stages}
    has_fallback = launch.constants[-1] is not None
    cap = tiling.registers or (tiling.registers_with_fallback if has_fallback else None)
    return options if cap is None else {**options, "maxnreg": cap}


def compile_launch(launch: Launch | Survey, target: Target) -> Any:
    """Triton's compiled kernel for the launch. Needs no GPU."""
    kernel, signature = KERNELS[launch.kernel], Signature(launch)
    source = ASTSource(kernel, signature.types, signature.constants, signature.alignments)
    return triton.compile(source, target=_gpu_target(target), options=_options(launch))


def _compile_to_fit(launch: Launch | Survey, target: Target) -> Any:
    """Gives up pipeline stages if this GPU or this Triton leaves less room than the table had."""
    if isinstance(launch, Survey):
        return compile_launch(launch, target)
    for stages in range(launch.tiling.stages, 0, -1):
        kernel = compile_launch(
            launch._replace(tiling=launch.tiling._replace(stages=stages)), target
        )
        if kernel.metadata.shared <= target.shared_memory:
            break
    return kernel


def _argument_kind(value: Any) -> Any:
    if type(value) is Rows:
        return value.ptr.dtype
    if type(value) is Scores:
        return value.ptr.dtype, value.query_stride is None, value.key_stride is None
    return value is None


def variant_of(launch: Launch | Survey) -> tuple[Any, ...]:
    """Launches with equal variants have equal signatures. Much quicker than building one."""
    if isinstance(launch, Survey):
        return launch.kernel, launch.constants, *Signature(launch).types.values()
    call: Call = launch.call
    return (
        launch.kernel,
        launch.tiling,
        launch.constants,
        call.layout and call.layout.pages is None,
        *map(_argument_kind, (call.q, call.softcap, call.bias, *launch.arguments)),
    )


def kernel_for(launch: Launch | Survey, target: Target, device: int) -> Any:
    key = (device, variant_of(launch))
    if key not in _compiled:
        _compiled[key] = _compile_to_fit(launch, target)
    return _compiled[key]
