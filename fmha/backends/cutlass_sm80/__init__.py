"""The mma.sync kernels of ``cutlass`` alone, so that they can be forced on Hopper too."""

from fmha.backends import cutlass

__all__ = ["BwOp", "FwOp"]


class FwOp(cutlass.FwOp):
    """On mma.sync and cp.async. Results repeat bit for bit."""

    NAME = "cutlass_sm80F"
    _USES_HOPPER_KERNELS = False


class BwOp(cutlass.BwOp):
    """On mma.sync and cp.async. It adds in a fixed order when torch asks for determinism."""

    NAME = "cutlass_sm80B"
    _USES_HOPPER_KERNELS = False
