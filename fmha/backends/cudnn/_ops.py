"""The operators. cuDNN builds a plan for each new shape, and aligns causality to the top left."""

from collections.abc import Iterator

import torch

from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.backends._seen_keys import effective_band
from fmha.backends._wrapped import Operands, Triple, WrappedBwOp, WrappedFwOp, WrappedOp
from fmha.backends.cudnn import _limits

Tensor = torch.Tensor

_FORWARD = torch.ops.aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default


class _CudnnOp(WrappedOp):
    SUPPORTED_MASK_PARTS = frozenset({MaskPart.BAND})
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_DROPOUT = True
    DROPOUT_GENERATOR = "cudnn"
    IS_DETERMINISTIC = False  # PyTorch vouches for neither pass.
    _SPEED, _HAS_NEWEST_INSTRUCTIONS = 0.85, True

    @classmethod
    def _missing(cls) -> list[str]:
        return _limits.installation_reasons()

    @classmethod
    def _obstacles(cls, problem: Problem, target: Target) -> Iterator[str]:
        yield from super()._obstacles(problem, target)
        yield from _limits.reasons(problem, target, cls._DIRECTION)
        queries, keys = problem.q.shape[1], problem.k.shape[1]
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
