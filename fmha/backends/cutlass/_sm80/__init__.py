"""The family on mma.sync and cp.async, in csrc/cuda/sm80: any NVIDIA GPU from sm80, any head."""
