"""xFormers' names for FlashAttention-3, which fmha does not contain.

They run fmha's own kernels for the same job, and keep those ops' ``NAME``, limits and reasons:
`FwOp` and `BwOp` are the ``cutlass`` backend's, and `FwOp_KVSplit` is ``triton_splitk``'s.
"""

from fmha._version import __version__
from fmha.backends import cutlass, triton_splitk

__all__ = ["BwOp", "FwOp", "FwOp_KVSplit"]


class FwOp(cutlass.FwOp):
    VERSION = __version__


class BwOp(cutlass.BwOp):
    VERSION = __version__


class FwOp_KVSplit(triton_splitk.FwOp):
    VERSION = __version__
