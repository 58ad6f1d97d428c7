"""The operators: what they can run, and what that costs."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

import torch

from fmha._core import triton_support
from fmha._core.binding import BoundBackward, BoundForward
from fmha._core.geometry import Geometry
from fmha._core.mask import MaskPart
from fmha._core.ops import AttentionBwOpBase, AttentionFwOpBase, AttentionOpBase
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients, Resources
from fmha._core.target import Target, target_of
from fmha.backends.triton import _backward, _forward, _operands
from fmha.backends.triton._arguments import MAX_LENGTH


@functools.cache
def _launcher() -> ModuleType:
    return importlib.import_module("fmha.backends.triton._launcher")


def _copies(**tensors: torch.Tensor) -> tuple[str, ...]:
    reasons = {name: _operands.copy_reason(tensor) for name, tensor in tensors.items()}
    return tuple(f"{name}: {reason}" for name, reason in reasons.items() if reason is not None)


class _TritonOp(AttentionOpBase):
    SUPPORTED_DEVICES = frozenset({"cuda", "cpu"})
    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})
    SUPPORTED_MASK_PARTS = frozenset(MaskPart)
    SUPPORTED_MAX_K = 256
    SUPPORTS_DROPOUT = True
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_BMGHK = True
    SUPPORTS_PARTIAL = True
    SUPPORTS_OUTPUT_DTYPE = True
    SUPPORTS_SOFTCAP = True
    SUPPORTS_ALIBI = True
    IS_DETERMINISTIC = True
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (8, 0)

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        return triton_support.unavailable_reasons(target)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = triton_support.dtype_reasons(problem.q.dtype, target)
        length = max(problem.q.shape[1], problem.k.shape[1])
        if length >= MAX_LENGTH:
            reasons.append(f"length is {length}; it must be below {MAX_LENGTH}")
        return reasons


class FwOp(_TritonOp, AttentionFwOpBase):
    """Tiled forward with an online softmax."""

    NAME = "tritonF"
    FUSES_SINKS = True

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        return Resources(_copies(query=problem.q, key=problem.k, value=problem.v))

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        settings, tensors = _forward.gather(problem, target_of(problem.q.device))
        _launcher().run(_forward.plan, settings, tensors)
        return _operands.trimmed(tensors["out"], problem.v), tensors["lse"]

    @classmethod
    def _bind(
        cls, problem: Problem, geometry: Geometry, needs_gradient: bool
    ) -> BoundForward | None:
        from fmha.backends.triton import _bound

        return _bound.forward(problem, geometry, target_of(problem.q.device))


class BwOp(_TritonOp, AttentionBwOpBase):
    """Tiled backward that recomputes the probabilities; pairs with any forward."""

    NAME = "tritonB"
    SUPPORTS_ATTN_BIAS_GRAD = True

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        layout, bias = problem.mask.layout, problem.mask.bias
        floats = 4 * problem.q.shape[:-1].numel()
        if layout is not None and layout.may_share_keys:
            floats += problem.k.numel() + problem.v.numel()
        if bias is not None and bias.requires_grad:
            mode = _backward.bias_mode(bias.shape, problem.q.shape, layout.kind if layout else None)
            floats += 0 if mode in (None, "store") else bias.numel()
        return Resources(_copies(query=problem.q, key=problem.k, value=problem.v), 4 * floats)

    @classmethod
    def run(cls, problem: Problem, saved: BackwardInputs) -> ProblemGradients:
        settings, tensors = _backward.gather(problem, saved, target_of(problem.q.device))
        _launcher().run(_backward.plan, settings, tensors)
        return _backward.finish_gradients(problem, saved, tensors)

    @classmethod
    def _bind(
        cls, problem: Problem, saved: BackwardInputs, geometry: Geometry
    ) -> BoundBackward | None:
        from fmha.backends.triton import _bound

        return _bound.backward(problem, saved, geometry, target_of(problem.q.device))
