"""The native split-K decoder on AMD GPUs. It needs hipcc, and not composable_kernel."""

from fmha.backends._native_decoder import HipDecoderOp


class FwOp(HipDecoderOp):
    """Divides the keys of a batch evenly over the GPU, for a few queries a sequence."""

    NAME = "ck_splitKF"
    _TAKES_ANY_KEY_LENGTH = True


FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8 = map(FwOp.get_operator, (1, 2, 4, 8))
FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = map(FwOp.get_operator, (16, 32, 64, 128))
