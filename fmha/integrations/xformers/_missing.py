"""Explains an import of a part of xFormers that the alias lacks."""

import sys
from typing import Any


class Finder:
    """Last on ``sys.meta_path``, so it is asked only for what no one else has.

    ``from package import name`` also asks it, once the package turns out to have no such name.
    """

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        # `importlib.util.find_spec` is how programs probe for a feature, and must answer None.
        if name.startswith("xformers.") and sys._getframe(2).f_code.co_name != "find_spec":
            raise ModuleNotFoundError(
                f"{name} is not available: `xformers` is fmha's alias here, which has xFormers' "
                "attention and little else. For the rest, install xFormers and run without the "
                "alias."
            )
