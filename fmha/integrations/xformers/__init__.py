"""Makes ``import xformers.ops`` resolve to fmha, for programs written for xFormers.

``site-packages`` beside this file holds a package called ``xformers``, with the metadata of a
distribution. Being real files, they serve `find_spec` and `importlib.metadata` like any others.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path

__all__ = ["install"]

_SITE = Path(__file__).resolve().with_name("site-packages")


def install(*, replace: bool = False) -> None:
    """Puts the alias on the import path of this process and of those that it starts.

    Call it before importing a library that looks for xFormers, as most look only once.

    Args:
        replace: Whether to hide a real xFormers that is installed.

    Raises:
        RuntimeError: A real xFormers is imported already, or is installed and `replace` is False.
    """
    real = _real_location()
    if real is not None and sys.modules.get("xformers") is not None:
        raise RuntimeError(
            f"xFormers is already imported, from {real}. Call install(replace=True) before that."
        )
    if real is not None and not replace:
        raise RuntimeError(
            f"xFormers is installed, in {real}. To hide it from this program, call "
            "install(replace=True), or pass --replace-xformers to python -m fmha run."
        )
    site = str(_SITE)
    if site not in sys.path and "diffusers" in sys.modules:
        warnings.warn(
            "diffusers is already imported, and has decided that xFormers is missing. Call "
            "fmha.integrations.xformers.install() before importing it.",
            RuntimeWarning,
            stacklevel=2,
        )
    sys.path[:] = [site, *(entry for entry in sys.path if entry != site)]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    entries = [site, *(entry for entry in inherited if entry and entry != site)]
    os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    importlib.invalidate_caches()


def _real_location() -> Path | None:
    """The folder that ``import xformers`` would use, unless it is ours or holds no package."""
    spec = importlib.util.find_spec("xformers")
    if spec is None or spec.origin is None or Path(spec.origin).is_relative_to(_SITE):
        return None
    return Path(spec.origin).parent
