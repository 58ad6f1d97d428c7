"""Flash-style attention kernels in Triton, for NVIDIA and AMD GPUs.

Triton itself is imported when a kernel first runs.
"""

from fmha.backends.triton._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
