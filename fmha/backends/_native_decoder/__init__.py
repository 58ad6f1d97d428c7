"""The host side of ``csrc/cuda/decoder``, shared by the backends that run it on NVIDIA and AMD."""

from fmha.backends._native_decoder._op import HipDecoderOp, NativeDecoderOp

__all__ = ["HipDecoderOp", "NativeDecoderOp"]
