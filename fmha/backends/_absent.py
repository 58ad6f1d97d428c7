"""Stand-ins for the backends that xFormers has and this release does not.

Programs import them by name and ask `supports` before use, so they must exist and say no. To add
one for real, create its folder and move its name from here to the registry.
"""

from __future__ import annotations

import importlib.machinery
import types
from typing import Any

from fmha._core.inputs import Inputs
from fmha._core.ops import AttentionBwOpBase, AttentionFwOpBase, AttentionOpBase
from fmha._core.target import Target

_OP_NAMES = {
    "cutlass_blackwell": ("FwOp", "BwOp"),
}


class _AbsentOp(AttentionOpBase):
    _BACKEND: str

    @classmethod
    def unavailable_reasons(cls, target: Target) -> list[str]:
        return [
            f"the {cls._BACKEND} backend is not in this release of fmha, which has no kernel "
            "written for Blackwell; leave op unset, and the best of the others runs"
        ]

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        return cls.unavailable_reasons(Target("", "", ""))


def _module(backend: str) -> Any:
    module = types.ModuleType(f"fmha.{backend}", "This backend is not in this release of fmha.")
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    for name in _OP_NAMES[backend]:
        base = AttentionBwOpBase if name == "BwOp" else AttentionFwOpBase
        attributes = {
            "NAME": f"{backend}{name[0]}{name[4:]}",
            "VERSION": "0.0.0",
            "_BACKEND": backend,
            "__module__": module.__name__,
        }
        setattr(module, name, type(name, (_AbsentOp, base), attributes))
    return module


MODULES = {backend: _module(backend) for backend in _OP_NAMES}
