"""Import from here in place of `torch.nn.attention.flex_attention`.

``flex_attention`` is fmha's. Every other name is PyTorch's own, and is imported on first use.
"""

import importlib
from typing import Any

from fmha._api.flex import flex_attention as flex_attention


def __getattr__(name: str) -> Any:
    if name.startswith("__") and name != "__all__":  # Tools probe every module for these.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = getattr(importlib.import_module("torch.nn.attention.flex_attention"), name)
    globals()[name] = found
    return found
