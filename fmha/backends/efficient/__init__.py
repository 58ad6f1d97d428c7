"""PyTorch's memory-efficient kernel, for float32, wide heads and cards before Ampere."""

from fmha.backends.efficient._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
