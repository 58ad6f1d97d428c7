"""The mma.sync kernels of ``cutlass`` alone, so that they can be forced on Hopper too."""

from fmha.backends import cutlass
from fmha.backends.cutlass._families import MMA_SYNC, SHORT_KEYS

__all__ = ["BwOp", "FwOp"]


class FwOp(cutlass.FwOp):
    """On mma.sync and cp.async. Results repeat bit for bit."""

    NAME = "cutlass_sm80F"
    _TAKES_ANY_KEY_LENGTH = True
    _FAMILIES = (SHORT_KEYS, MMA_SYNC)


class BwOp(cutlass.BwOp):
    """On mma.sync and cp.async. It adds in a fixed order when torch asks for determinism."""

    NAME = "cutlass_sm80B"
    _FAMILIES = (SHORT_KEYS, MMA_SYNC)
