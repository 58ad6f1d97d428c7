"""cuDNN's fused attention, as PyTorch calls it."""

from fmha.backends.cudnn._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
