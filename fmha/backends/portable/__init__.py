"""Attention in tiled PyTorch operations: any device and dtype, in memory linear in length."""

from fmha.backends.portable._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
