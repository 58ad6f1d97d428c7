"""The kernel cache on disk.

An entry is ``<unit>-<hash of sources and flags>/<compiler version>-<hash of the file>.so``. It
appears by a rename, so it is whole or absent, and its name lets a reader notice later damage. A
machine without a compiler takes an entry from any version.
"""

from __future__ import annotations

import functools
import hashlib
import shutil
import sys
import tempfile
from pathlib import Path

import filelock

from fmha.native import BuildError, _composable_kernel, building
from fmha.native._compile import Unit, compile_unit
from fmha.native._folder import cache_root, create_cache, distrust
from fmha.native._toolchain import CUTLASS_VERSION, included_headers, source_root


def find(unit: Unit) -> Path | None:
    """The unit's library, if the cache holds a sound one. Writes nothing."""
    if distrust():
        return None
    try:
        for library in sorted(_folder(unit).glob(f"{unit.toolchain.version or '*'}-*.so")):
            if library.stem.endswith(_digest(library.read_bytes())):
                return library
    except OSError:
        pass  # Unreadable, or being replaced: either way not there to use.
    return None


def build(unit: Unit, *, announce: bool = True) -> Path:
    """The unit's library, compiled unless it is cached or another process is compiling it."""
    with building(unit.name):
        return _build(unit, announce)


def _build(unit: Unit, announce: bool) -> Path:
    if library := find(unit):
        return library
    if reason := distrust():
        raise BuildError(reason)
    if reasons := unit.toolchain.reasons:
        raise BuildError(f"{unit.name} is not in {cache_root()}, and {'; '.join(reasons)}")
    folder = _folder(unit)
    try:
        create_cache()
        folder.mkdir(mode=0o755, exist_ok=True)
        # The system drops this lock when its holder dies, so a killed build blocks nobody.
        with filelock.FileLock(folder / "lock"):
            return find(unit) or _compile_into(folder, unit, announce)
    except OSError as error:
        raise BuildError(
            f"cannot build {unit.name} in {cache_root()} ({error}): "
            "set FMHA_CACHE_DIR to a writable folder with free space"
        ) from error


def log_of(library: Path) -> Path:
    """The compiler's output for a library that `find` or `build` returned."""
    return library.with_name("build.log")


def _compile_into(folder: Path, unit: Unit, announce: bool) -> Path:
    toolchain = unit.toolchain
    if announce:
        sys.stderr.write(f"fmha: compiling {unit.name}, once, into {cache_root()}\n")
    for abandoned in folder.glob("scratch-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    for damaged in folder.glob(f"{toolchain.version}-*.so"):
        damaged.unlink()
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=folder) as scratch:
        built = compile_unit(unit, toolchain, Path(scratch), log_of(folder / "unit.so"))
        built.chmod(0o755)  # Whatever the umask, only its owner may change it.
        return built.replace(folder / f"{toolchain.version}-{_digest(built.read_bytes())}.so")


def _folder(unit: Unit) -> Path:
    return cache_root() / f"{unit.name}-{_recipe_digest(unit)}"


@functools.cache
def _recipe_digest(unit: Unit) -> str:
    headers = sorted(included_headers(unit.source, source_root()))
    texts = [unit.source, *(path.read_text() for path in headers)]
    library = _composable_kernel.VERSION if unit.is_hip else CUTLASS_VERSION
    return _digest(repr((texts, library, unit.flags)).encode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]
