"""Puts a folder of stand-in packages on the import path.

Each stand-in has the metadata of a distribution. Being real files, they serve `find_spec` and
`importlib.metadata` like any others.
"""

import importlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from typing import NamedTuple


class Alias(NamedTuple):
    title: str  # Of the library that it stands in for.
    site: Path
    modules: tuple[str, ...]
    option: str  # That of `python -m fmha run` which hides the real library.
    lookers: tuple[str, ...]  # Modules that look for the library only as they are imported.

    def install(self, replace: bool) -> None:
        for name in self.modules:
            real = self.real_location(name)
            if real is not None and sys.modules.get(name) is not None:
                raise RuntimeError(
                    f"{self.title} is already imported, from {real}. Call install(replace=True) "
                    "before that."
                )
            if real is not None and not replace:
                raise RuntimeError(
                    f"{self.title} is installed, in {real}. To hide it from this program, call "
                    f"install(replace=True), or pass {self.option} to python -m fmha run."
                )
        for name in self.lookers:
            if str(self.site) not in sys.path and name in sys.modules:
                warnings.warn(
                    f"{name.partition('.')[0]} is already imported, and has decided that "
                    f"{self.title} is missing. Call fmha.integrations.{self.modules[0]}.install() "
                    "before importing it.",
                    RuntimeWarning,
                    stacklevel=3,
                )
        put_first_on_path(self.site)

    def real_location(self, name: str) -> Path | None:
        """The folder that importing `name` would use, unless it is ours or holds no module."""
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None or Path(spec.origin).is_relative_to(self.site):
            return None
        return Path(spec.origin).parent


def put_first_on_path(folder: Path) -> None:
    """Of this process, and of those that it starts."""
    site = str(folder)
    sys.path[:] = [site, *(entry for entry in sys.path if entry != site)]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    entries = [site, *(entry for entry in inherited if entry and entry != site)]
    os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    importlib.invalidate_caches()
