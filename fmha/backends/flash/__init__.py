"""FlashAttention-2, as PyTorch ships it."""

from fmha.backends.flash._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
