"""The operators. The kernels need a key head for each query head, and pad the LSE."""

from collections.abc import Iterator

import torch

from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha._spec.target import Target
from fmha.backends._seen_keys import effective_band
from fmha.backends._wrapped import (
    MAX_ELEMENTS,
    Operands,
    Triple,
    WrappedBwOp,
    WrappedFwOp,
    WrappedOp,
)

Tensor = torch.Tensor

_FORWARD = torch.ops.aten._efficient_attention_forward.default
_BACKWARD = torch.ops.aten._efficient_attention_backward.default

_NO_MASK, _FROM_TOP_LEFT, _FROM_BOTTOM_RIGHT = range(3)
_LSE_MULTIPLE = 32


def _mask_type(problem: Problem) -> int:
    if (band := effective_band(problem)) is None:
        return _NO_MASK
    return _FROM_BOTTOM_RIGHT if band.bottom_right else _FROM_TOP_LEFT


def _repeated(problem: Problem, operands: Operands) -> Triple:
    heads, (q, k, v) = problem.q.shape[3], operands
    if heads == 1:
        return q, k, v
    return q, k.repeat_interleave(heads, 2), v.repeat_interleave(heads, 2)


class _EfficientOp(WrappedOp):
    SUPPORTED_DTYPES = frozenset({torch.float16, torch.bfloat16, torch.float32})
    SUPPORTED_MAX_K = 65536
    SUPPORTED_MASK_PARTS = frozenset({MaskPart.BAND})
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (5, 0)
    _SPEED, _TILE = 0.4, (64, 64)

    @classmethod
    def _obstacles(cls, problem: Problem, target: Target) -> Iterator[str]:
        yield from super()._obstacles(problem, target)
        if problem.q.dtype == torch.bfloat16 and (target.capability or (8, 0)) < (8, 0):
            yield f"dtype is bfloat16; needs float16 or float32 on {target}"
        queries, keys = problem.q.shape[1], problem.k.shape[1]
        if (band := effective_band(problem)) is not None:
            if band.left is not None or band.right != 0:
                yield "the band is a window; needs a plain causal one"
            elif band.bottom_right and queries > keys:  # An empty row's LSE would be 0.
                yield f"{queries - keys} queries come before the first key; needs none to"
        for name, x in zip(("query", "key", "value"), problem[:3], strict=True):
            span = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            if span >= MAX_ELEMENTS > x.numel():  # The backward's offsets to heads would wrap.
                yield f"{name} is a view over {span} elements; needs fewer than {MAX_ELEMENTS}"

    @classmethod
    def _most_elements(cls, problem: Problem) -> int:
        repeated = max(problem.k.numel(), problem.v.numel()) * problem.q.shape[3]
        return max(super()._most_elements(problem), repeated)

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        copies, workspace_bytes = super().resources(problem, target)
        repeats = ("key and value (repeated for each query head)",) * (problem.q.shape[3] > 1)
        return Resources(copies + repeats, workspace_bytes)


class FwOp(_EfficientOp, WrappedFwOp):
    """PyTorch's memory-efficient forward. It needs no compiler."""

    NAME = "efficientF"
    OPERATOR = _FORWARD

    @classmethod
    def _forward(cls, problem: Problem, operands: Operands) -> Triple:
        no_bias_or_lengths = (None,) * 5
        out, lse, seed, *_ = _FORWARD(
            *_repeated(problem, operands),
            *no_bias_or_lengths,
            0.0,
            _mask_type(problem),
            True,
            scale=problem.scale,
        )
        return out, lse[..., : out.shape[1]], seed


class BwOp(_EfficientOp, WrappedBwOp):
    """PyTorch's memory-efficient backward. A gradient for the LSE costs a second pass."""

    NAME = "efficientB"
    OPERATOR = _BACKWARD

    @classmethod
    def _backward(
        cls, problem: Problem, operands: Operands, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Triple:
        queries, keys, heads = out.shape[1], problem.k.shape[1], problem.q.shape[3]
        if queries % _LSE_MULTIPLE:
            lse = torch.nn.functional.pad(lse, (0, -queries % _LSE_MULTIPLE), value=torch.inf)
        no_seed = torch.empty((), dtype=torch.int64, device="cpu")
        tensors = (grad_out, *_repeated(problem, operands), None, out, None, None)
        rest = (queries, keys, lse, 0.0, no_seed, no_seed, _mask_type(problem), False)
        dq, dk, dv, _ = _BACKWARD(*tensors, *rest, scale=problem.scale)
        if heads > 1:
            dk, dv = (x.unflatten(2, (-1, heads)).sum(3) for x in (dk, dv))
        return dq, dk, dv
