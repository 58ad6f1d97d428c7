"""The native split-K decoder on AMD GPUs. It needs hipcc, and not composable_kernel."""

from fmha.backends._native_decoder import HipDecoderOp

__all__ = [
    "FwOp",
    "FwOp_S1",
    "FwOp_S2",
    "FwOp_S4",
    "FwOp_S8",
    "FwOp_S16",
    "FwOp_S32",
    "FwOp_S64",
    "FwOp_S128",
]


class FwOp(HipDecoderOp):
    """Divides the keys of a batch evenly over the GPU, for a few queries a sequence."""

    NAME = "ck_splitKF"


FwOp_S1 = FwOp.get_operator(1)
FwOp_S2 = FwOp.get_operator(2)
FwOp_S4 = FwOp.get_operator(4)
FwOp_S8 = FwOp.get_operator(8)
FwOp_S16 = FwOp.get_operator(16)
FwOp_S32 = FwOp.get_operator(32)
FwOp_S64 = FwOp.get_operator(64)
FwOp_S128 = FwOp.get_operator(128)
