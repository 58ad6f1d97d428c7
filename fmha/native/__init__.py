"""Finds a toolchain, then compiles, caches and loads native kernels. Internal to the library."""
