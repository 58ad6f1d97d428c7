"""The wgmma forward for heads above 256, and for latent attention: csrc/cuda/sm90/wide."""
