"""What the author of an op needs: xFormers' ``fmha.common``, and the types of `run`."""

import torch

from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, AttentionOp, AttentionOpBase
from fmha._ops.xformers.inputs import Context, Gradients, Inputs
from fmha._ops.xformers.protocol import BaseOperator
from fmha._ops.xformers.scaled import ScaledTensor, pack_fp8_tensorwise_per_head
from fmha._spec.mask import Band, Layout, MaskPart, MaskSpec, Ranges, Tiles
from fmha._spec.problem import BackwardInputs, Problem, ProblemGradients, Resources
from fmha._spec.target import Target
from fmha.attn_bias import LowerTriangularMask

__all__ = [
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BackwardInputs",
    "Band",
    "BaseOperator",
    "Context",
    "Gradients",
    "Inputs",
    "Layout",
    "MaskPart",
    "MaskSpec",
    "Problem",
    "ProblemGradients",
    "Ranges",
    "Resources",
    "ScaledTensor",
    "Target",
    "Tiles",
    "bmk2bmhk",
    "check_lastdim_alignment_stride1",
    "pack_fp8_tensorwise_per_head",
]


def bmk2bmhk(tensor: torch.Tensor, num_heads: int) -> torch.Tensor:
    """``[B * H, M, K]`` as ``[B, M, H, K]``. A rank-4 tensor is returned as it is."""
    return tensor if tensor.ndim == 4 else tensor.unflatten(0, (-1, num_heads)).transpose(1, 2)


def check_lastdim_alignment_stride1(
    reasons: list[str], name: str, x: torch.Tensor, alignment: int
) -> None:
    """Adds to `reasons` unless the rows of `x` are contiguous multiples of `alignment` elements."""
    if x.shape[-1] % alignment:
        reasons.append(f"{name}.shape[-1] is {x.shape[-1]}; needs a multiple of {alignment}")
    elif x.stride(-2) % alignment:
        reasons.append(f"{name}.stride(-2) is {x.stride(-2)}; needs a multiple of {alignment}")
    if x.stride(-1) > 1:
        reasons.append(f"{name}.stride(-1) is {x.stride(-1)}; needs 1")


def _is_bias_type_supported_in_BMK(attn_bias_type: type) -> bool:
    """Whether xFormers takes this bias with rank-3 inputs. fmha takes them all."""
    return attn_bias_type in (type(None), torch.Tensor, LowerTriangularMask)
