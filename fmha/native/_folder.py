"""Where the kernel cache is, and whether code from it can be trusted."""

import os
import stat
import tempfile
from pathlib import Path


def cache_root() -> Path:
    if chosen := os.environ.get("FMHA_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # A container's user may have no home, and then the tilde stays.
    return (
        base / "fmha" if base.is_absolute() else Path(tempfile.gettempdir(), f"fmha-{os.getuid()}")
    )


def create_cache() -> Path:
    """The cache's folder, made private if it is new. Raises `OSError`."""
    root = cache_root()
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if reason := distrust():
        raise PermissionError(reason)
    return root


def distrust() -> str | None:
    """Why someone else could have put code in the cache, with the fix."""
    root = cache_root()
    try:
        status = root.stat()
    except OSError:
        return None  # Nothing can be loaded from it either.
    if status.st_uid not in (0, os.geteuid()):
        fault = f"belongs to another user (uid {status.st_uid})"
    elif status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_personal(status.st_gid, status.st_uid)
    ):
        fault = f"is writable by other users (mode {stat.S_IMODE(status.st_mode):o})"
    else:
        return None
    return f"the kernel cache {root} {fault}: set FMHA_CACHE_DIR to a folder that is yours alone"


def _is_personal(group: int, user: int) -> bool:
    """Many systems give each user a group of the same name, and let it write to new folders."""
    import grp  # Not on Windows, where this module is still imported.
    import pwd

    try:
        return grp.getgrgid(group).gr_name == pwd.getpwuid(user).pw_name
    except KeyError:
        return False
