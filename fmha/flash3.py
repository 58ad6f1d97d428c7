"""xFormers' names for FlashAttention-3, which fmha does not contain.

They run fmha's own kernels for the same job, and keep those ops' ``NAME``, limits and reasons:
`FwOp` and `BwOp` are the ``cutlass`` backend's, and `FwOp_KVSplit` is ``triton_splitk``'s.
Forced on float8 inputs, `FwOp` runs ``cutlass_fp8`` where that can take them.
"""

from fmha._version import __version__
from fmha.backends import cutlass, cutlass_fp8, triton_splitk

__all__ = ["BwOp", "FwOp", "FwOp_KVSplit"]


class FwOp(cutlass.FwOp):
    VERSION = __version__
    _FLOAT8_TWIN = cutlass_fp8.FwOp


class BwOp(cutlass.BwOp):
    VERSION = __version__


class FwOp_KVSplit(triton_splitk.FwOp):
    VERSION = __version__
