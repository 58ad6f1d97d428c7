"""Attention over a sequence that is divided among the ranks of a `torch.distributed` group."""

from fmha.distributed._context import ContextParallel

__all__ = ["ContextParallel"]
