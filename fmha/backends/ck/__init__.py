"""AMD's composable_kernel, for its data-centre GPUs. Each instance compiles on first use."""

from fmha.backends.ck._ops import BwOp, FwOp

__all__ = ["BwOp", "FwOp"]
