"""Our CUDA kernels, for NVIDIA GPUs from sm80. Each variant compiles on first use."""

from fmha.backends.cutlass._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
