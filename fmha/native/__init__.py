"""Finds a toolchain, then compiles, caches and loads native kernels.

Only `BuildError` is for users. Importing this package imports nothing else of fmha.
"""

import contextlib
from collections.abc import Iterator


class BuildError(RuntimeError):
    """A kernel could not be compiled, stored or loaded. It was not launched, so another may be."""


@contextlib.contextmanager
def building(kernel: str) -> Iterator[None]:
    """Turns any error of the block into a `BuildError`. The block must launch nothing."""
    try:
        yield
    except BuildError:
        raise
    except Exception as error:
        raise BuildError(f"cannot build {kernel} ({type(error).__name__}: {error})") from error
