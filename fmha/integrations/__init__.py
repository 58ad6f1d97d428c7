"""Ways into programs written for something else. Nothing here acts until it is asked to."""

from fmha.integrations import diffusers, flash_attn, sdpa, transformers, xformers

__all__ = ["diffusers", "flash_attn", "sdpa", "transformers", "xformers"]
