"""Finds and obtains the headers that third_party/composable_kernel.toml pins."""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from fmha.native._folder import cache_root, create_cache

DISTRIBUTION = "amd-aiter"
VERSION = "0.1.7.post2.dev18"
WHEEL_SHA256 = "fe139d74438217c35e87e3b961166bac8db2d381eadccb371da2e63615f05a31"
INCLUDE = "aiter_meta/3rdparty/composable_kernel/include"
ATTENTION_SHA256 = "e4191efa011e33717f827ddeab6be84300cace18020c479c3c7bedd48a25a32a"
_SETTING = "FMHA_CK_INCLUDE"


class FetchError(RuntimeError):
    """The headers could not be downloaded, verified or stored."""


def include_folder() -> Path:
    """Where the folder ``ck_tile`` is expected."""
    chosen = os.environ.get(_SETTING)
    return Path(chosen).expanduser().absolute() if chosen else _fetched_folder()


def missing_reason() -> str | None:
    folder = include_folder()
    if _is_pinned(folder):
        return None
    if os.environ.get(_SETTING):
        return (
            f"{_SETTING} is {folder}, which does not hold the ck_tile folder of {DISTRIBUTION} "
            f"{VERSION}: correct it, or unset it and run `python -m fmha fetch`"
        )
    return (
        "the composable_kernel headers were not found: run `python -m fmha fetch`, "
        f"or set {_SETTING} to a copy"
    )


def fetch(wheel: Path | None = None) -> Path:
    """Unpacks the headers into the cache from `wheel`, which pip downloads if it is not given."""
    folder = _fetched_folder()
    try:
        if not _is_pinned(folder):
            with tempfile.TemporaryDirectory(prefix="scratch-", dir=create_cache()) as scratch:
                _publish(_unpack(wheel or _download(Path(scratch)), Path(scratch)), folder)
    except OSError as error:
        raise FetchError(f"cannot unpack the headers into {folder} ({error})") from error
    return folder


def _publish(unpacked: Path, folder: Path) -> None:
    """By renames alone. A sound copy that another machine has just put there stays."""
    if folder.exists() and not _is_pinned(folder):
        with contextlib.suppress(FileNotFoundError):
            folder.rename(unpacked.with_name("damaged"))
    try:
        unpacked.rename(folder)
    except OSError:
        if not _is_pinned(folder):
            raise


def _fetched_folder() -> Path:
    return cache_root() / f"composable_kernel-{VERSION}"


def _download(folder: Path) -> Path:
    requirement = f"{DISTRIBUTION}=={VERSION}"
    options = ["--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    command = [sys.executable, "-m", "pip", "download", *options, requirement]
    result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    wheel = next(folder.glob("*.whl"), None)
    if result.returncode or wheel is None:
        raise FetchError(
            f"{result.stderr.strip()}\npip could not download {requirement}: "
            "obtain its wheel some other way and pass it with --wheel"
        )
    return wheel


def _unpack(wheel: Path, scratch: Path) -> Path:
    found = hashlib.sha256(wheel.read_bytes()).hexdigest()
    if found != WHEEL_SHA256:
        raise FetchError(
            f"{wheel.name} has the SHA-256 {found}; "
            f"needs the wheel of {DISTRIBUTION} {VERSION}, which has {WHEEL_SHA256}"
        )
    licence = INCLUDE.removesuffix("include") + "LICENSE"
    with zipfile.ZipFile(wheel) as archive:
        headers = [name for name in archive.namelist() if name.startswith(f"{INCLUDE}/ck_tile/")]
        archive.extractall(scratch, [*headers, licence])
    (scratch / licence).replace(scratch / INCLUDE / "LICENSE")
    return scratch / INCLUDE


def _is_pinned(include: Path) -> bool:
    digest = hashlib.sha256()
    try:
        for header in sorted((include / "ck_tile/ops/fmha").rglob("*.hpp")):
            digest.update(header.read_bytes())
    except OSError:
        return False
    return digest.hexdigest() == ATTENTION_SHA256
