"""The native decoder on AMD GPUs, without splits. It needs hipcc, and not composable_kernel."""

from fmha.backends._native_decoder import HipDecoderOp

__all__ = ["FwOp"]


class FwOp(HipDecoderOp):
    """One kernel and no workspace, for batches that fill the GPU by themselves."""

    NAME = "ck_decoderF"
    SPLIT_K = 1
