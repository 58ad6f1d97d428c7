"""The operators. cuDNN builds a plan for each new shape, and aligns causality to the top left."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fmha._core.mask import MaskPart
from fmha._core.problem import Problem
from fmha._core.target import Target
from fmha.backends._wrapped import (
    Operands,
    Triple,
    WrappedBwOp,
    WrappedFwOp,
    WrappedOp,
    effective_band,
)

Tensor = torch.Tensor

_FORWARD = torch.ops.aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

_OLDEST_VERSION = 91900  # The one that the tests ran on. PyTorch works around faults in older ones.
_HOPPER = (9, 0)
# Beyond these two limits, which are PyTorch's, only Hopper has been seen to be right.
_WIDEST_OFF_HOPPER = 128
_DROPOUT_LEVELS = 16


class _CudnnOp(WrappedOp):
    SUPPORTED_MASK_PARTS = frozenset({MaskPart.BAND})
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_DROPOUT = True
    DROPOUT_GENERATOR = "cudnn"

    @classmethod
    def _missing(cls) -> list[str]:
        try:
            version = torch.backends.cudnn.version()
        except RuntimeError as error:  # Another cuDNN on the library path hides torch's.
            return [f"cuDNN does not load: {str(error).splitlines()[0]}"]
        if version is None:
            return [f"torch {torch.__version__} was built without cuDNN"]
        if version < _OLDEST_VERSION:
            return [f"cuDNN's version is {version}; needs {_OLDEST_VERSION} or later"]
        return []

    @classmethod
    def _obstacles(cls, problem: Problem, target: Target) -> Iterator[str]:
        yield from super()._obstacles(problem, target)
        queries, keys = problem.q.shape[1], problem.k.shape[1]
        size = max(problem.q.shape[-1], problem.v.shape[-1])
        if size > _WIDEST_OFF_HOPPER and target.capability not in (None, _HOPPER):
            yield f"head size is {size}; needs at most {_WIDEST_OFF_HOPPER} on {target}"
        if queries == keys == 1 and cls._DIRECTION == "backward":
            yield "there is 1 query and 1 key; needs more of either"
        if problem.p * _DROPOUT_LEVELS % 1 and target.capability not in (None, _HOPPER):
            yield f"p is {problem.p:g}; needs a multiple of 1/{_DROPOUT_LEVELS} on {target}"
        if queries == 1 and problem.p:
            yield "there is 1 query; needs at least 2 with dropout"
        if (band := effective_band(problem)) is not None:
            if band.left is not None or band.right != 0:
                yield "the band is a window; needs a plain causal one"
            elif band.bottom_right and queries != keys:
                yield (
                    f"the band is aligned to the bottom right, with {queries} queries and {keys} "
                    "keys; needs as many of each"
                )


class FwOp(_CudnnOp, WrappedFwOp):
    """cuDNN's forward. It needs no compiler."""

    NAME = "cudnnF"
    OPERATOR = _FORWARD
    _MAY_SKIP_LSE = True  # Storing it cost up to 5% on an H100.

    @classmethod
    def _forward(cls, problem: Problem, operands: Operands) -> Triple:
        heads_first = (x.transpose(1, 2) for x in operands)
        causal = effective_band(problem) is not None
        out, lse, _, _, _, _, seed, offset, _ = _FORWARD(
            *heads_first, None, problem.wants_lse, problem.p, causal, scale=problem.scale
        )
        if not problem.wants_lse:  # Then no backward follows, to need the state.
            return out.transpose(1, 2), lse, seed
        # The spare entry keeps the offset on a 16-byte boundary.
        state = torch.stack([seed, seed, offset]).flatten() if problem.p else seed
        return out.transpose(1, 2), lse.squeeze(3), state


class BwOp(_CudnnOp, WrappedBwOp):
    """cuDNN's backward. A gradient for the LSE costs a second pass."""

    NAME = "cudnnB"
    OPERATOR = _BACKWARD

    @classmethod
    def _backward(
        cls, problem: Problem, operands: Operands, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Triple:
        # PyTorch keys its plans on the operands' strides alone, and takes `out` and `grad_out` to
        # be laid out as its own forward would have: here, contiguous.
        heads_first = (x.transpose(1, 2) for x in (grad_out, *operands, out))
        if problem.seed is None:
            seed = offset = lse.new_empty((), dtype=torch.int64)
        else:
            seed, offset = problem.seed[0], problem.seed[2]
        lengths = problem.q.shape[1], problem.k.shape[1]
        causal = effective_band(problem) is not None
        rest = (seed, offset, None, None, None, *lengths, problem.p, causal)
        dq, dk, dv = _BACKWARD(*heads_first, lse.unsqueeze(3), *rest, scale=problem.scale)
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)
