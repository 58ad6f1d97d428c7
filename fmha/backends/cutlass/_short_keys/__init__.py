"""The family for sequences of few keys, in csrc/cuda/short_keys: any NVIDIA GPU from sm80."""
