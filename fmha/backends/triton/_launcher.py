"""Runs plans. Importing this module imports Triton.

Planning and binding arguments take longer on the host than a small attention does on the GPU. So a
plan is kept with its kernels and its arguments laid out, and a call only puts in its tensors.
"""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from fmha.backends.triton import _compiler
from fmha.backends.triton._arguments import ALIGNMENT
from fmha.backends.triton._operands import Operand, Operands, Settings, Tensors, describe
from fmha.backends.triton._plan import Launch, Plan, Streamed, Survey
from fmha.native import building

Planner = Callable[[Settings, Operands], Plan]
Binder = Callable[[Tensors], Any]
Steps = list[tuple[Any, Any]]

_INTERPRETED = not isinstance(_compiler.KERNELS["forward"], triton.JITFunction)
_KEPT_PLANS = 256
_thread = threading.local()


def _descriptor_binder(streamed: Streamed) -> Binder:
    rows, shape, tile, first = streamed
    strides = (rows.batch_stride, rows.group_stride, rows.head_stride, rows.row_stride)
    # An axis of size 1 can have any stride, which the hardware would still check.
    legal = [stride if shape[axis] > 1 else ALIGNMENT for axis, stride in enumerate(strides)]
    fields = {"shape": list(shape), "strides": [*legal, 1], "block_shape": [1, 1, 1, *tile]}
    name = rows.ptr.name

    def bind(tensors: Tensors) -> TensorDescriptor:
        # The constructor's checks are slow, and `readable` has made sure of what they ask.
        descriptor = object.__new__(TensorDescriptor)
        base = tensors[name].narrow(1, first, 1) if first else tensors[name]
        descriptor.__dict__.update(fields, base=base)
        return descriptor

    return bind


def _binder(value: Any) -> Binder | None:
    """A function that gives `value` with tensors for its operands; `None` if it has none."""
    if isinstance(value, Operand):
        return operator.itemgetter(value.name)
    if isinstance(value, Streamed):
        return _descriptor_binder(value)
    if not isinstance(value, tuple):
        return None
    holes = [(index, bind) for index, field in enumerate(value) if (bind := _binder(field))]
    if not holes:
        return None
    if not _INTERPRETED and len(holes) == 1 and isinstance(value[0], Operand):
        name, rest = value[0].name, value[1:]
        return lambda tensors: (tensors[name],) + rest  # noqa: RUF005 (twice as fast)

    def bind_struct(tensors: Tensors) -> Any:
        fields = list(value)
        for index, bind in holes:
            fields[index] = bind(tensors)
        # Only the interpreter reads fields by name.
        return tuple.__new__(type(value), fields) if _INTERPRETED else tuple(fields)

    return bind_struct


def _step(launch: Launch | Survey, settings: Settings, device: int) -> tuple[Any, Any]:
    """The function that launches, and the binder of its arguments."""
    with building(f"the Triton kernel {launch.kernel}"):
        if _INTERPRETED:
            kernel = _compiler.KERNELS[launch.kernel]
        else:
            kernel = _compiler.kernel_for(launch, settings.target, device)
        start = kernel[launch.programs, 1, 1]  # Builds Triton's launcher and loads the code.
    return start, _binder((*launch.values, *launch.constants))


@functools.lru_cache(maxsize=_KEPT_PLANS)
def _prepare(
    planner: Planner, settings: Settings, descriptions: tuple[Any, ...], device: int
) -> tuple[Plan, Steps]:
    plan = planner(settings, {fields[0]: Operand(*fields) for fields in descriptions})
    return plan, [_step(launch, settings, device) for launch in plan.launches]


def prepare(planner: Planner, settings: Settings, tensors: Tensors) -> tuple[Plan, Steps]:
    device = tensors["q"].get_device()
    _ensure_context(device)
    return _prepare(planner, settings, describe(tensors), device)


def _ensure_context(device: int) -> None:
    """Encoding a descriptor needs a context, which a new (autograd) thread does not have yet."""
    if device >= 0 and not hasattr(_thread, "has_context"):
        torch.cuda.set_device(device)
        _thread.has_context = True


def launch(steps: Steps, tensors: Tensors, device: int) -> None:
    _ensure_context(device)
    options = {} if _INTERPRETED else {"stream": torch._C._cuda_getCurrentRawStream(device)}
    for start, bind in steps:
        start(*bind(tensors), **options)


def run(planner: Planner, settings: Settings, tensors: Tensors) -> None:
    """Adds the plan's buffers to `tensors`, and launches on the current stream of their device.

    That device must be the current one.
    """
    q = tensors["q"]
    plan, steps = prepare(planner, settings, tensors)
    # Sizes are unpacked because torch parses them faster that way.
    for name, shape, _, dtype in plan.empty:
        tensors[name] = q.new_empty(*shape, dtype=dtype)
    for name, shape, _, dtype in plan.zeroed:
        tensors[name] = q.new_zeros(*shape, dtype=dtype)
    launch(steps, tensors, q.get_device())
