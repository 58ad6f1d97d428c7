"""The operators: what they can run, and what that costs."""

import torch

from fmha._ops import steps
from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, GeneralOp
from fmha._ops.draft import Draft
from fmha._spec.cost import Estimate
from fmha._spec.pages import key_rows
from fmha._spec.problem import Problem, Resources
from fmha._spec.target import Target
from fmha.backends import _triton_programs
from fmha.backends._division import piece_bytes, piece_rows
from fmha.backends.triton import _backward, _division, _forward, _operands, _tangents
from fmha.backends.triton._arguments import MAX_LENGTH
from fmha.native import _triton_support


def _copies(**tensors: torch.Tensor) -> tuple[str, ...]:
    reasons = {name: _operands.copy_reason(tensor) for name, tensor in tensors.items()}
    return tuple(f"{name}: {reason}" for name, reason in reasons.items() if reason is not None)


class _TritonOp(GeneralOp):
    SUPPORTED_DEVICES = frozenset({"cuda", "cpu"})
    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})
    SUPPORTED_MAX_K = 256
    SUPPORTS_SCORE_MOD = True
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (8, 0)

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        return _triton_support.unavailable_reasons(target)

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        reasons = _triton_support.dtype_reasons(problem.q.dtype, target)
        length = max(problem.q.shape[1], key_rows(problem))
        if length >= MAX_LENGTH:
            reasons.append(f"length is {length}; it must be below {MAX_LENGTH}")
        return reasons + _triton_programs.reasons(problem, cls._DIRECTION)

    @classmethod
    def _estimate(cls, problem: Problem, target: Target) -> Estimate | None:
        if max(problem.q.shape[-1], problem.v.shape[-1]) > cls.SUPPORTED_MAX_K:
            return None
        return _division.estimate(problem, target, cls._DIRECTION)


class FwOp(_TritonOp, AttentionFwOpBase):
    """Tiled forward with an online softmax."""

    NAME = "tritonF"
    FUSES_SINKS = True
    SUPPORTS_MAX_SCORES = True
    SUPPORTS_PAGE_AXIS = True
    _HAS_TANGENTS = True

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        copies = _copies(query=problem.q, key=problem.k, value=problem.v)
        rows = piece_rows(problem, _division.forward(problem, target).splits)
        return Resources(copies, piece_bytes(problem, rows))

    @classmethod
    def _plan(cls, draft: Draft, needs_gradient: bool) -> None:
        size = draft.problem.v.shape[-1]
        steps.launch_triton(draft, _forward.launches(draft))
        _operands.trim(draft, "out", size)

    @classmethod
    def _tangent_reasons(cls, problem: Problem) -> list[str]:
        return super()._tangent_reasons(problem) or _tangents.reasons(problem)

    @classmethod
    def _plan_tangents(cls, draft: Draft) -> None:
        size = draft.problem.v.shape[-1]
        steps.launch_triton(draft, _tangents.launches(draft))
        for name in "out", "out_rate":
            _operands.trim(draft, name, size)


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
        if (splits := _division.backward_queries(problem, target).splits) > 1:
            floats += splits * problem.q.numel()
        if (splits := _division.backward_keys(problem, target).splits) > 1:
            floats += splits * (problem.k.numel() + problem.v.numel())
        if bias is not None and bias.requires_grad:
            mode = _backward.bias_mode(bias.shape, problem.q.shape, layout.kind if layout else None)
            floats += 0 if mode in (None, "store") else bias.numel()
        return Resources(_copies(query=problem.q, key=problem.k, value=problem.v), 4 * floats)

    @classmethod
    def _plan(cls, draft: Draft) -> None:
        problem = draft.problem
        steps.launch_triton(draft, _backward.launches(draft))
        _backward.finish(draft, problem)
