"""The kernel cache on disk, which many machines may share.

An entry is ``<unit>-<hash of sources and flags>/<builder>-<unique word>-<hash of the file>.so``. It
appears by a rename, so it is whole or absent, and its name lets a reader notice later damage.

Nothing here depends on a lock, which on a network file system may cover one node only. Each build
has names of its own, and no entry is ever replaced or deleted, since another node may have it
mapped.
"""

import contextlib
import functools
import hashlib
import os
import platform
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fmha.native import BuildError, _composable_kernel, _hip, _toolchain, building
from fmha.native._compile import Unit, compile_unit
from fmha.native._folder import cache_root, create_cache, distrust
from fmha.native._toolchain import CUTLASS_VERSION, Toolchain, included_headers, source_root

# Far longer than a build may take, plus any difference between the clocks of two nodes.
_ABANDONED_SECONDS = 24 * 3600
_ENTRY = re.compile(r"(\w+)-([\w.]*)-(\d+(?:\.\d+)*)-\w+-\w+\.so")


class Builder(NamedTuple):
    """What made an entry. The GPU's architecture is among the flags."""

    processor: str
    libc: str
    compiler: str  # Its version, which is also that of the GPU runtime that the entry calls.

    @staticmethod
    def here(toolchain: Toolchain) -> "Builder":
        return Builder(platform.machine(), "".join(platform.libc_ver()), toolchain.version)

    @staticmethod
    def of(library: Path) -> "Builder | None":
        match = _ENTRY.fullmatch(library.name)
        return Builder(*match.groups()) if match else None

    def __str__(self) -> str:
        return "-".join(self)

    @property
    def version(self) -> tuple[int, ...]:
        return tuple(map(int, self.compiler.split(".")))


def entries(unit: Unit) -> Iterator[Path]:
    """The unit's sound libraries that suit this machine, best first. Writes nothing.

    Whether the system's C and C++ libraries are new enough for one shows only in loading it.
    """
    if distrust():
        return
    for library in _suitable(_folder(unit).name, unit.toolchain, unit.is_hip):
        # An object file is linked by this machine's compiler, which takes only its own.
        if "-shared" in unit.flags or is_own(library, unit):
            with contextlib.suppress(OSError):
                if library.stem.endswith(_digest(library.read_bytes())):
                    yield library


def find(unit: Unit) -> Path | None:
    return next(entries(unit), None)


def has_any(prefix: str, toolchain: Toolchain) -> bool:
    """Whether some unit whose name starts with `prefix` was built for a machine like this."""
    return bool(_suitable(f"{prefix}*", toolchain, is_hip="gfx" in prefix))


def is_own(library: Path, unit: Unit) -> bool:
    """Whether compiling here would only make the same library again."""
    return Builder.of(library) == Builder.here(unit.toolchain)


def build(unit: Unit, *, announce: bool = True) -> Path:
    """The unit's library, compiled unless it is cached."""
    with building(unit.name):
        return find(unit) or build_own(unit, announce=announce)


def build_own(unit: Unit, *, announce: bool = True) -> Path:
    """As `build`, but passes over what other machines and compilers made."""
    if reason := distrust():
        raise BuildError(reason)
    if reasons := unit.toolchain.reasons:
        raise BuildError(
            f"{cache_root()} has no {unit.name} that this machine can run, and {'; '.join(reasons)}"
        )
    folder, builder = _folder(unit), Builder.here(unit.toolchain)
    try:
        create_cache()
        folder.mkdir(mode=0o755, exist_ok=True)
        with _one_at_a_time(folder / f"{builder}.lock"):
            found = next((x for x in entries(unit) if is_own(x, unit)), None)
            return found or _compile_into(folder, unit, announce)
    except OSError as error:
        raise BuildError(
            f"cannot build {unit.name} in {cache_root()} ({error}): "
            "set FMHA_CACHE_DIR to a writable folder with free space"
        ) from error


def log_of(library: Path) -> Path:
    """The compiler's output for a library that `find` or `build` returned."""
    return library.with_name(f"{library.stem.rpartition('-')[0]}.log")


def _suitable(folders: str, toolchain: Toolchain, is_hip: bool) -> list[Path]:
    """A GPU runtime needs a driver of its major version or a later one.

    A machine without a driver builds for others, whose driver its compiler's version stands for.
    """
    here = Builder.here(toolchain)
    newest = _hip.runtime_major() if is_hip else _toolchain.driver_cuda_major()
    newest = newest or (here.version[0] if here.compiler else sys.maxsize)
    try:
        libraries = sorted(cache_root().glob(f"{folders}/*.so"))
    except OSError:
        return []
    ranks = {
        library: (builder == here, builder.version)
        for library in libraries
        if (builder := Builder.of(library))
        and builder.processor == here.processor
        and builder.version[0] <= newest
    }
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


@contextlib.contextmanager
def _one_at_a_time(lock: Path) -> Iterator[None]:
    """Spares processes that start together the same work, where the file system has locks.

    The system drops this lock when its holder dies, so a killed build blocks nobody.
    """
    import fcntl  # Not on Windows, where this module is still imported.

    with lock.open("a") as file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Closing would not do: a fork shares the file.
                fcntl.flock(file, fcntl.LOCK_UN)


def _compile_into(folder: Path, unit: Unit, announce: bool) -> Path:
    if announce and sys.stderr is not None:
        sys.stderr.write(f"fmha: compiling {unit.name}, once, into {cache_root()}\n")
    _remove_abandoned(folder)
    name = f"{Builder.here(unit.toolchain)}-{uuid.uuid4().hex[:12]}"
    scratch = folder / f"scratch-{name}"
    scratch.mkdir(mode=0o700)
    try:
        built = compile_unit(unit, unit.toolchain, scratch, folder / f"{name}.log")
        built.chmod(0o755)  # Whatever the umask, only its owner may change it.
        return built.rename(folder / f"{name}-{_digest(built.read_bytes())}.so")
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_abandoned(folder: Path) -> None:
    """Only age tells a killed build's scratch folder from one in use on another node."""
    for scratch in folder.glob("scratch-*"):
        with contextlib.suppress(OSError):
            if time.time() - os.stat(scratch).st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(scratch)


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
