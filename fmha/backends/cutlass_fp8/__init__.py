"""The forward on Hopper's FP8 instructions, compiled from ``csrc/cuda/sm90/fp8`` on first use."""

from fmha.backends.cutlass_fp8._ops import FwOp

__all__ = ["FwOp"]
