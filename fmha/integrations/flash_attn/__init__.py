"""Makes ``import flash_attn`` and ``import flash_attn_interface`` resolve to fmha."""

from pathlib import Path

from fmha.integrations._alias import Alias

__all__ = ["install"]

_ALIAS = Alias(
    "FlashAttention",
    Path(__file__).resolve().with_name("site-packages"),
    ("flash_attn", "flash_attn_interface"),
    "--replace-flash-attn",
    ("diffusers", "transformers"),
)


def install(*, replace: bool = False) -> None:
    """Puts the alias on the import path of this process and of those that it starts.

    Call it before importing a library that looks for FlashAttention, as most look only once.

    Args:
        replace: Whether to hide a real FlashAttention that is installed.

    Raises:
        RuntimeError: A real one is imported already, or is installed and `replace` is False.
    """
    _ALIAS.install(replace)
