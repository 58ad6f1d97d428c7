"""The native split-K decoder on NVIDIA GPUs, compiled from ``csrc/cuda/decoder`` on first use."""

from fmha._spec.target import Target
from fmha.backends._native_decoder import NativeDecoderOp, _variants
from fmha.native._nvidia import OLDEST_NVCC, compiler_reasons

__all__ = ["FwOp"]


class FwOp(NativeDecoderOp):
    """Streams the cache once, at the speed of memory, for a few queries a sequence."""

    NAME = "decoderF"
    _TAKES_ANY_KEY_LENGTH = True
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (8, 0)
    _GPUS = "an NVIDIA GPU, sm80 or newer"

    @classmethod
    def _runs_on(cls, target: Target) -> bool:
        return (target.capability or (0, 0)) >= cls.CUDA_MINIMUM_COMPUTE_CAPABILITY

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        reasons = super().unavailable_reasons(target)
        if target.hypothetical or target.capability not in OLDEST_NVCC:
            return reasons
        return reasons + compiler_reasons(target, _variants.prefix(target))
