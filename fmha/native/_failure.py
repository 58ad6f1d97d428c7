"""The one error of a kernel that could not be made ready. It imports nothing of fmha."""

from __future__ import annotations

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
