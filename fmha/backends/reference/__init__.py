"""The attention formula in float64, with whole score matrices. It runs only when forced."""

from fmha.backends.reference._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
