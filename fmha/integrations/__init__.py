"""Ways into programs written for something else. Nothing here acts until it is asked to."""

from fmha.integrations import transformers, xformers

__all__ = ["transformers", "xformers"]
