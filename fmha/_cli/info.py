"""Show this machine, and which backends can run on it."""

import argparse
import importlib.metadata
import json
import math
import os
import platform
from typing import Any

import torch

from fmha._ops.base import AttentionOpBase
from fmha._ops.capability import hardware_reasons
from fmha._spec.formats import dtype_name
from fmha._spec.mask import MaskPart
from fmha._spec.target import (
    GFX_OVERRIDE,
    Target,
    default_device,
    overridden_architecture,
    parse_target,
    target_of,
)
from fmha._version import __version__
from fmha.dispatch import _overrides, _registry
from fmha.dispatch._text import byte_size, table

_AMD_STATUS = (
    "The AMD backends are compiled and host-tested, not yet run on AMD hardware.",
    "If you have a card, check them on it with: python -m fmha selftest",
)
_FEATURES = {
    "SUPPORTS_DROPOUT": "dropout",
    "SUPPORTS_CUSTOM_SCALE": "a custom scale",
    "SUPPORTS_DIFFERENT_VALUE_EMBED": "a different value head size",
    "SUPPORTS_BMGHK": "grouped heads",
    "SUPPORTS_PARTIAL": "partial attention",
    "SUPPORTS_SOFTCAP": "softcap",
    "SUPPORTS_ALIBI": "ALiBi",
    "IS_DETERMINISTIC": "determinism",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="answer for another machine: sm80, gfx942, cpu, ...")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    target = parse_target(arguments.target) if arguments.target else target_of(default_device())
    facts = gather(target)
    print(json.dumps(facts, indent=2) if arguments.json else _format(facts))
    return 0


def gather(target: Target) -> dict[str, Any]:
    tried, others = _registry.ordered(target)
    problems = [f"{name} failed to load: {why}" for name, why in _registry.plugin_errors.items()]
    try:
        disabled = _overrides.parse(_overrides.state.text).disabled
    except ValueError as error:
        disabled = {}
        problems.append(str(error))
    return {
        "version": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "triton": _installed("triton") or _installed("triton-rocm"),
        "devices": _devices(),
        "target": target.arch,
        "target_is_assumed": target.hypothetical,
        "backends": [
            {
                "name": backend.name,
                "automatic": backend in tried,
                "ops": [_op_facts(op, target, disabled.get(op)) for op in backend.ops],
            }
            for backend in tried + others
        ],
        "not_in_this_release": ["cutlass_blackwell"],
        "environment": {
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith(("FMHA_", GFX_OVERRIDE))
        },
        "problems": problems + _override_problems(target),
        "amd_status": " ".join(_AMD_STATUS),
    }


def _override_problems(target: Target) -> list[str]:
    settings = [name for name in os.environ if name.startswith(GFX_OVERRIDE)]
    if settings != [GFX_OVERRIDE]:  # Those with a suffix name one card each, and take precedence.
        return []
    setting, wanted = f"{GFX_OVERRIDE} is {os.environ[GFX_OVERRIDE]!r}", overridden_architecture()
    if wanted is None:
        return [f"{setting}; needs major.minor.stepping, such as 10.3.0 for gfx1030"]
    if target.vendor == "amd" and not target.hypothetical and target.arch != wanted:
        return [
            f"{setting} ({wanted}), but ROCm reports {target}, which kernels are built for: "
            "set it before the process starts"
        ]
    return []


def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _devices() -> list[dict[str, Any]]:
    devices = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card, device = torch.cuda.get_device_properties(index), torch.device("cuda", index)
        detail = f"{card.name}, {target_of(device)}, {byte_size(card.total_memory)}"
        devices.append({"device": str(device), "description": detail})
    detail = f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return [*devices, {"device": "cpu", "description": detail}]


def _op_facts(op: type[AttentionOpBase], target: Target, disabled_by: str | None) -> dict[str, Any]:
    reasons = hardware_reasons(op, target)
    if not reasons and not op._style.has_run and not op.is_available():
        reasons = ["its kernel is not installed"]
    lacks = [words for attribute, words in _FEATURES.items() if not getattr(op, attribute)]
    if op._style.has_run:
        lacks += [part.value for part in MaskPart if part not in op.SUPPORTED_MASK_PARTS]
    if op._DIRECTION == "backward" and not op.SUPPORTS_ATTN_BIAS_GRAD:
        lacks.append("a bias gradient")
    return {
        "name": op.NAME,
        "direction": op._DIRECTION,
        "available": not reasons,
        "reasons": reasons,
        "disabled_by": disabled_by,
        "dtypes": [dtype_name(x) for x in sorted(op.SUPPORTED_DTYPES, key=_by_width)],
        "max_head_size": None if math.isinf(op.SUPPORTED_MAX_K) else op.SUPPORTED_MAX_K,
        "lacks": lacks,
    }


def _by_width(dtype: torch.dtype) -> tuple[int, str]:
    return dtype.itemsize, str(dtype)


def machine_lines(facts: dict[str, Any]) -> list[str]:
    builds = [f"{name} {facts[name.lower()]}" for name in ("CUDA", "ROCm") if facts[name.lower()]]
    machine = [
        ("python", facts["python"]),
        ("torch", ", ".join([facts["torch"], *builds])),
        ("triton", facts["triton"] or "not installed"),
        *((device["device"], device["description"]) for device in facts["devices"]),
    ]
    where = facts["target"] + " (assumed)" * facts["target_is_assumed"]
    lines = [f"fmha {facts['version']}", *table(machine), ""]
    lines += [f"Backends on {where}, in the order tried"]
    lines += table([_backend_row(backend) for backend in facts["backends"]])
    if facts["environment"]:
        lines += ["", "Environment", *table(list(facts["environment"].items()))]
    if facts["problems"]:
        lines += ["", "Problems", *table([(problem,) for problem in facts["problems"]])]
    return lines


def _format(facts: dict[str, Any]) -> str:
    absent = f"Not in this release: {', '.join(facts['not_in_this_release'])}."
    hint = "To ask about one call: python -m fmha explain --help"
    return "\n".join([*machine_lines(facts), "", *_AMD_STATUS, "", absent, hint])


def _backend_row(backend: dict[str, Any]) -> tuple[str, str, str]:
    ops = backend["ops"]
    usable = [op for op in ops if op["available"]]
    reasons = list(dict.fromkeys(reason for op in ops for reason in op["reasons"]))
    if not usable:
        return backend["name"], "unavailable", "\n".join(reasons)
    if all(op["disabled_by"] for op in usable):
        return backend["name"], "disabled", f"by {usable[0]['disabled_by']}"
    first = usable[0]
    size = f"heads up to {first['max_head_size']}" if first["max_head_size"] else "any head size"
    notes = [f"{', '.join(first['dtypes'])}; {size}"]
    if len(usable) == 1:
        notes += [f"{first['direction']} only", *reasons]
    if first["lacks"]:
        notes.append(f"lacks {', '.join(first['lacks'])}")
    if extra := [lack for lack in usable[-1]["lacks"] if lack not in first["lacks"]]:
        notes.append(f"its backward lacks {', '.join(extra)}")
    return backend["name"], "ready" if backend["automatic"] else "if forced", "\n".join(notes)
