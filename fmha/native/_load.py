"""Loads kernels from the cache, compiling them when needed."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from fmha.native import BuildError, _cache, _folder, _hip, building
from fmha.native._compile import Unit
from fmha.native._toolchain import Toolchain, find_toolchain

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel


def unavailable_reasons(prefix: str, toolchain: Toolchain | None = None) -> list[str]:
    """Why no unit whose name starts with `prefix` can run here. The default toolchain is CUDA's."""
    if sys.platform != "linux":
        return [f"native kernels need Linux, and this is {sys.platform}"]
    reasons = []
    try:
        import fmha.native._launcher  # noqa: F401
    except ImportError as error:
        reasons.append(f"the kernel launcher does not load ({error}): reinstall fmha with g++")
    if distrust := _folder.distrust():
        reasons.append(distrust)
    toolchain = toolchain or find_toolchain()
    if toolchain.reasons and not _cache.has_any(prefix, toolchain):
        reasons += toolchain.reasons
    return reasons


def unit_reasons(unit: Unit) -> list[str]:
    """Why this one unit cannot run, where others were built ahead of time."""
    missing_tools = unit.toolchain.reasons
    if not missing_tools or _cache.find(unit):
        return []
    return [f"{unit.name} was not built ahead of time, and {reason}" for reason in missing_tools]


@functools.cache
def load(unit: Unit, symbol: str) -> Kernel:
    """Raises `BuildError`, whatever went wrong."""
    with building(unit.name):
        from fmha.native._launcher import Kernel

        if unit.is_hip:
            _hip.share_runtime()
        for library in _candidates(unit):
            try:
                return Kernel(str(library), symbol)
            except RuntimeError as error:  # Such as one built against a newer C library.
                failure = f"cannot load {library} ({error}): delete it to rebuild it"
        raise BuildError(failure)


def _candidates(unit: Unit) -> Iterator[Path]:
    """At least one library: those of the cache, then a new one if that could fare better."""
    found = list(_cache.entries(unit))
    yield from found
    if not found or not (unit.toolchain.reasons or _cache.is_own(found[0], unit)):
        yield _cache.build_own(unit)


@functools.cache
def build_in_background(unit: Unit) -> None:
    """Starts on a unit that will be wanted soon; `load` then waits on the cache's lock."""

    def build() -> None:
        with contextlib.suppress(BuildError):  # `load` meets the same failure and reports it.
            _cache.build(unit)

    if not unit.toolchain.reasons:
        with contextlib.suppress(RuntimeError):  # Python may start no thread as it shuts down.
            threading.Thread(target=build, name=f"fmha-build-{unit.name}").start()
