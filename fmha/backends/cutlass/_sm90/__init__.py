"""The family on TMA and wgmma, in csrc/cuda/sm90: Hopper, half precision, heads up to 256."""
