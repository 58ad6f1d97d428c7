"""AMD's composable_kernel, for its data-centre GPUs. Each instance compiles on first use."""

from fmha.backends.ck._ops import BwOp, FwOp
from fmha.backends.ck._variants import has_dedicated_instance

__all__ = ["BwOp", "FwOp", "has_dedicated_instance"]
