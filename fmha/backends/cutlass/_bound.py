"""The Hopper launches of a call that needs no copy and no second pass, prepared once."""

from __future__ import annotations

import torch

from fmha._core.binding import BoundBackward, BoundForward, allocator
from fmha._core.geometry import Geometry
from fmha._core.mask import Layout
from fmha._core.problem import BackwardInputs, Problem
from fmha.backends._native_training._alignment import ALIGNMENT_BYTES, outer_strides
from fmha.backends._native_training._extras import extras_of
from fmha.backends._native_training._params import Signature, sequence_addresses
from fmha.backends.cutlass import _backward, _forward
from fmha.backends.cutlass._variants import Variant
from fmha.native._streams import current_stream, work_counters

Tensor = torch.Tensor


def _strides(*tensors: Tensor) -> tuple[tuple[int, ...], ...] | None:
    found = tuple(steps for x in tensors if (steps := outer_strides(x.shape, x.stride())))
    return found if len(found) == len(tensors) else None


def forward(problem: Problem, geometry: Geometry, needs_gradient: bool) -> BoundForward | None:
    strides = _strides(*problem[:3])
    if strides is None or problem.scale <= 0:
        return None
    call, device = Signature.of(problem), problem.q.get_device()
    _, no_extras, fields = extras_of(problem, Variant.of(call).scores)
    kernel, params = _forward._plan(
        call, device, strides, fields, problem.out_dtype, needs_gradient
    )
    launch = kernel.launch
    new_out = allocator(geometry.out_shape, problem.out_dtype, problem.q.device)
    new_lse = allocator(geometry.lse_shape, torch.float32, problem.q.device)

    def run(
        query: Tensor, key: Tensor, value: Tensor, layout: Layout | None, seed: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        q, k, v = query.data_ptr(), key.data_ptr(), value.data_ptr()
        if (q | k | v) % ALIGNMENT_BYTES:
            return None
        out, lse, stream = new_out(), new_lse(), current_stream(device)
        counters = work_counters(device, stream)
        tensors = (q, k, v, out.data_ptr(), lse.data_ptr())
        sequences = sequence_addresses(layout, seed)
        launch(params, (*tensors, *sequences, *no_extras, counters.data_ptr()), stream)
        return out, lse

    return run


def backward(problem: Problem, saved: BackwardInputs, geometry: Geometry) -> BoundBackward | None:
    dtype, home = problem.q.dtype, problem.q.device
    strides = _strides(*problem[:3], saved.out, saved.grad_out)
    call, device = Signature.of(problem), problem.q.get_device()
    if strides is None or saved.grad_out.dtype != dtype or _backward.skips_keys(problem):
        return None
    _, no_extras, fields = extras_of(problem, Variant.of(call).scores)
    kernel, params, division = _backward._plan(
        call, device, strides, fields, saved.out.dtype, problem.deterministic
    )
    if division.accumulates:
        return None
    launch = kernel.launch
    shapes = geometry.q_shape, geometry.k_shape, geometry.v_shape
    new_dq, new_dk, new_dv = (allocator(shape, dtype, home) for shape in shapes)
    new_workspace = allocator([division.scratch_bytes], torch.uint8, home)

    def run(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        layout: Layout | None,
        seed: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        q, k, v = query.data_ptr(), key.data_ptr(), value.data_ptr()
        result, grad = out.data_ptr(), grad_out.data_ptr()
        if (q | k | v | result | grad) % ALIGNMENT_BYTES:
            return None
        dq, dk, dv, workspace = new_dq(), new_dk(), new_dv(), new_workspace()
        stream = current_stream(device)
        counters = work_counters(device, stream)
        read = (q, k, v, result, lse.data_ptr(), *sequence_addresses(layout, seed), *no_extras)
        written = (dq.data_ptr(), dk.data_ptr(), dv.data_ptr(), workspace.data_ptr())
        launch(params, (*read, counters.data_ptr(), grad, 0, *written, 0, 0), stream)
        return dq, dk, dv

    return run
