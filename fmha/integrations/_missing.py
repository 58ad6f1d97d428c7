"""Explains an import of a part of a library that its alias lacks."""

import sys
from typing import Any, NamedTuple


class Finder(NamedTuple):
    """Last on ``sys.meta_path``, so it is asked only for what no one else has.

    ``from package import name`` also asks it, once the package turns out to have no such name.
    """

    package: str
    title: str

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # `importlib.util.find_spec` is how programs probe for a feature, and must answer None.
        if name.startswith(f"{self.package}.") and sys._getframe(2).f_code.co_name != "find_spec":
            raise ModuleNotFoundError(
                f"{name} is not available: `{self.package}` is fmha's alias here, which has that "
                f"library's attention and little else. For the rest, install {self.title} and run "
                "without the alias."
            )
