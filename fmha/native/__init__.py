"""Finds a toolchain, then compiles, caches and loads native kernels.

Only `BuildError` is for users. Importing this package imports nothing else of fmha.
"""

from fmha.native._failure import BuildError, building

__all__ = ["BuildError", "building"]
