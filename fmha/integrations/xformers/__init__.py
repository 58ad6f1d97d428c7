"""Makes ``import xformers.ops`` resolve to fmha, for programs written for xFormers."""

from pathlib import Path

from fmha.integrations._alias import Alias

__all__ = ["install"]

_SITE = Path(__file__).resolve().with_name("site-packages")
_ALIAS = Alias("xFormers", _SITE, ("xformers",), "--replace-xformers", ("diffusers",))


def install(*, replace: bool = False) -> None:
    """Puts the alias on the import path of this process and of those that it starts.

    Call it before importing a library that looks for xFormers, as most look only once.

    Args:
        replace: Whether to hide a real xFormers that is installed.

    Raises:
        RuntimeError: A real xFormers is imported already, or is installed and `replace` is False.
    """
    _ALIAS.install(replace)
