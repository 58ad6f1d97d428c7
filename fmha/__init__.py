"""Memory-efficient attention: one call, many backends."""

import sys as _sys

from fmha import attn_bias, common, cutlass_blackwell, dispatch, distributed, flash3, integrations
from fmha._api.append import append_to_cache
from fmha._api.attention import (
    memory_efficient_attention,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from fmha._api.backward import (
    _memory_efficient_attention_backward,
    _memory_efficient_attention_forward,
    _memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_backward,
)
from fmha._api.compare import compare
from fmha._api.decompose import decompositions
from fmha._api.explain import explain
from fmha._api.flex import flex_attention
from fmha._api.max_scores import attention_with_max_scores
from fmha._api.pictures import plot_attention_weights
from fmha._api.quantize import dequantize_fp8, dequantize_int4, quantize_fp8, quantize_int4
from fmha._api.sdpa import scaled_dot_product_attention
from fmha._api.weights import attention_weights
from fmha._merge import merge_attentions
from fmha._ops.base import AttentionBwOpBase, AttentionFwOpBase, AttentionOp, AttentionOpBase
from fmha._ops.xformers.inputs import Context, Gradients, Inputs
from fmha._ops.xformers.unbind import get_stack_strides, stack_or_none, unbind
from fmha._version import __version__
from fmha.attn_bias import VARLEN_BIASES, AttentionBias, BlockDiagonalMask, LowerTriangularMask
from fmha.backends import (
    ck,
    ck_decoder,
    ck_splitk,
    cudnn,
    cutlass,
    cutlass_fp8,
    cutlass_sm80,
    decoder,
    efficient,
    flash,
    portable,
    reference,
    triton,
    triton_splitk,
)
from fmha.dispatch import (
    ALL_BW_OPS,
    ALL_FW_OPS,
    Decision,
    _get_use_fa3,
    _set_use_fa3,
    disable,
    force,
    record,
    register,
    unregister,
)
from fmha.dispatch._order import BUILT_IN as _BUILT_IN

# So that `import fmha.cutlass` and `from fmha.triton import FwOp` work.
_sys.modules.update({f"fmha.{name}": globals()[name] for name in _BUILT_IN})

AttentionMask = AttentionBias

MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)
MemoryEfficientAttentionCutlassBlackwellOp = (cutlass_blackwell.FwOp, cutlass_blackwell.BwOp)
MemoryEfficientAttentionCkOp = (ck.FwOp, ck.BwOp)
MemoryEfficientAttentionSplitKCkOp = (ck_splitk.FwOp, ck.BwOp)

__all__ = [
    "ALL_BW_OPS",
    "ALL_FW_OPS",
    "VARLEN_BIASES",
    "AttentionBias",
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionMask",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Context",
    "Decision",
    "Gradients",
    "Inputs",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassBlackwellOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "__version__",
    "_get_use_fa3",
    "_memory_efficient_attention_backward",
    "_memory_efficient_attention_forward",
    "_memory_efficient_attention_forward_requires_grad",
    "_set_use_fa3",
    "append_to_cache",
    "attention_weights",
    "attention_with_max_scores",
    "attn_bias",
    "ck",
    "ck_decoder",
    "ck_splitk",
    "common",
    "compare",
    "cudnn",
    "cutlass",
    "cutlass_blackwell",
    "cutlass_fp8",
    "cutlass_sm80",
    "decoder",
    "decompositions",
    "dequantize_fp8",
    "dequantize_int4",
    "disable",
    "dispatch",
    "distributed",
    "efficient",
    "explain",
    "flash",
    "flash3",
    "flex_attention",
    "force",
    "get_stack_strides",
    "integrations",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "plot_attention_weights",
    "portable",
    "quantize_fp8",
    "quantize_int4",
    "record",
    "reference",
    "register",
    "scaled_dot_product_attention",
    "stack_or_none",
    "triton",
    "triton_splitk",
    "unbind",
    "unregister",
]
