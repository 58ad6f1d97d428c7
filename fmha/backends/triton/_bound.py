"""The launches of a call that needs no copy and no second pass, prepared once.

Kernels take only an address from each tensor, so the caller's tensors can stand for the problem's.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from fmha._core.binding import BoundBackward, BoundForward, allocator
from fmha._core.geometry import Geometry
from fmha._core.mask import Layout, MaskPart
from fmha._core.problem import BackwardInputs, Problem
from fmha._core.target import Target
from fmha.backends.triton import _backward, _forward, _launcher
from fmha.backends.triton._operands import Settings, Tensors, allows_tf32, copy_reason

Tensor = torch.Tensor
_Runner = Callable[[Tensors, Layout | None, Tensor | None], bool]
_ALIGNMENT_BYTES = 16


def _can_bind(problem: Problem, *others: Tensor) -> bool:
    layout = problem.mask.layout
    is_plain = layout is None or layout.kind is MaskPart.PACKED
    return is_plain and not any(map(copy_reason, (*problem[:3], *others)))


def _runner(
    planner: _launcher.Planner,
    settings: Settings,
    first: Tensors,
    shapes: dict[str, tuple[int, ...]],
) -> _Runner:
    """As `_launcher.run` on tensors like the `first`, but with buffers of these `shapes`."""
    home, dtype, device = first["q"].device, first["q"].dtype, first["q"].get_device()
    plan, steps = _launcher.prepare(planner, settings, first)
    buffers = [
        (name, allocator(shapes.get(name, shape), kind, home))
        for name, shape, _, kind in (*plan.empty, *plan.zeroed)
    ]
    zeroed = [buffer.name for buffer in plan.zeroed]

    def run(tensors: Tensors, layout: Layout | None, seed: Tensor | None) -> bool:
        if dtype is torch.float32 and allows_tf32(dtype) != settings.allows_tf32:
            return False
        if layout is not None and layout.k_start is not None:
            tensors["q_start"], tensors["k_start"] = layout.q_start, layout.k_start
        if seed is not None:
            tensors["seed"] = seed
        for name, allocate in buffers:
            tensors[name] = allocate()
        for name in zeroed:
            tensors[name].zero_()
        _launcher.launch(steps, tensors, device)
        return True

    return run


def forward(problem: Problem, geometry: Geometry, target: Target) -> BoundForward | None:
    if not _can_bind(problem):
        return None
    shapes = {"out": geometry.out_shape, "lse": geometry.lse_shape}
    launch = _runner(_forward.plan, *_forward.gather(problem, target), shapes)

    def run(
        q: Tensor, k: Tensor, v: Tensor, layout: Layout | None, seed: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        if (q.data_ptr() | k.data_ptr() | v.data_ptr()) % _ALIGNMENT_BYTES:
            return None
        tensors = {"q": q, "k": k, "v": v}
        return (tensors["out"], tensors["lse"]) if launch(tensors, layout, seed) else None

    return run


def backward(
    problem: Problem, saved: BackwardInputs, geometry: Geometry, target: Target
) -> BoundBackward | None:
    if saved.grad_out.dtype != problem.q.dtype or not _can_bind(problem, saved.out, saved.grad_out):
        return None
    shapes = {"dq": geometry.q_shape, "dk": geometry.k_shape, "dv": geometry.v_shape}
    launch = _runner(_backward.plan, *_backward.gather(problem, saved, target), shapes)

    def run(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        layout: Layout | None,
        seed: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        addresses = (
            q.data_ptr() | k.data_ptr() | v.data_ptr() | out.data_ptr() | grad_out.data_ptr()
        )
        if addresses % _ALIGNMENT_BYTES:
            return None
        tensors = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "grad_out": grad_out}
        if not launch(tensors, layout, seed):
            return None
        return tensors["dq"], tensors["dk"], tensors["dv"]

    return run
