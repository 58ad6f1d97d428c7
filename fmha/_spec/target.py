"""The machine that a capability question is about."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    """Everything an op may know of the hardware, so that any GPU can be asked about on a CPU."""

    vendor: str  # "nvidia", "amd", "cpu", or the torch device type of anything else.
    arch: str  # "sm90", "gfx942", "cpu", ...
    device_type: str
    capability: tuple[int, int] | None = None  # NVIDIA only.
    shared_memory: int = 0  # Bytes that one block may use.
    multiprocessors: int = 0
    hypothetical: bool = False  # Named by the user: its toolchains count as installed.

    def __str__(self) -> str:
        return self.arch

    @property
    def is_gpu(self) -> bool:
        return self.vendor in ("nvidia", "amd")


CPU = Target("cpu", "cpu", "cpu")

# KiB of shared memory for a block, and the multiprocessors of the architecture's best-known card.
_GPUS = {
    "sm70": (96, 80),
    "sm75": (64, 40),
    "sm80": (163, 108),
    "sm86": (99, 84),
    "sm87": (163, 16),
    "sm89": (99, 128),
    "sm90": (227, 132),
    "sm100": (227, 148),
    "sm103": (227, 148),
    "sm110": (227, 20),
    "sm120": (99, 170),
    "sm121": (99, 48),
    "gfx90a": (64, 104),
    "gfx942": (64, 304),
    "gfx950": (160, 256),
    "gfx1030": (64, 40),
    "gfx1100": (64, 48),
    "gfx1201": (64, 32),
}
# What any GPU of the vendor has, for architectures that the table lacks.
_UNLISTED_GPU = {"nvidia": (48, 32), "amd": (64, 32)}
_CARDS = {
    "v100": "sm70",
    "t4": "sm75",
    "a100": "sm80",
    "a10": "sm86",
    "l4": "sm89",
    "l40": "sm89",
    "h100": "sm90",
    "h200": "sm90",
    "b200": "sm100",
    "rtx3090": "sm86",
    "rtx4090": "sm89",
    "rtx5090": "sm120",
    "mi210": "gfx90a",
    "mi250": "gfx90a",
    "mi250x": "gfx90a",
    "mi300": "gfx942",
    "mi300x": "gfx942",
    "mi325x": "gfx942",
    "mi355x": "gfx950",
}
_OTHER_DEVICES = ("mps", "xpu")
GFX_OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"

_assumed: ContextVar[Target | None] = ContextVar("assumed_target", default=None)


def parse_target(name: str | Target) -> Target:
    """The target called "sm80", "gfx942", "h100", "cpu", ..., whether or not it is here."""
    if isinstance(name, Target):
        return name
    arch = re.sub("[_ ]", "", str(name).lower())
    arch = _CARDS.get(arch) or amd_architecture(arch) or arch
    if arch == "cpu":
        return CPU
    if arch in _OTHER_DEVICES:
        return Target(arch, arch, arch, hypothetical=True)
    capability = None
    if match := re.fullmatch(r"sm(\d{1,2})(\d)[af]?", arch):
        vendor, arch = "nvidia", f"sm{match[1]}{match[2]}"
        capability = (int(match[1]), int(match[2]))
    elif amd_architecture(arch):
        vendor = "amd"
    else:
        raise ValueError(
            f"target={name!r} is unknown. Give an architecture (such as sm80, sm90 or gfx942), "
            f"a card ({', '.join(_CARDS)}), or one of cpu, {', '.join(_OTHER_DEVICES)}."
        )
    kib, multiprocessors = _GPUS.get(arch, _UNLISTED_GPU[vendor])
    return Target(vendor, arch, "cuda", capability, kib * 1024, multiprocessors, hypothetical=True)


def amd_architecture(name: str) -> str | None:
    """Such as "gfx90a", from ROCm's "gfx90a:sramecc+:xnack-" or from the version "9.0.10"."""
    if version := re.fullmatch(r"(\d{1,2})\.(\d{1,2})\.(\d{1,2})", name):
        name = "gfx{}{:x}{:x}".format(*map(int, version.groups()))
    match = re.fullmatch(r"(gfx\d[\da-f]{2,3})(:[a-z]+[+-])*", name)
    return match[1] if match else None


def overridden_architecture() -> str | None:
    """What the environment tells ROCm to take its GPUs for, if it says anything valid."""
    version = os.environ.get(GFX_OVERRIDE, "")
    return amd_architecture(version) if version[:1].isdigit() else None


def target_of(device: torch.device) -> Target:
    """The target that runs tensors on `device`. The meta device stands for this machine's best."""
    if (assumed := _assumed.get()) is not None:
        return assumed
    return actual_target(device)


def actual_target(device: torch.device) -> Target:
    """`target_of`, whatever target is being assumed: for code that launches kernels."""
    if device.type == "meta":
        device = default_device()
    if device.type == "cuda":
        return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)
    return CPU if device.type == "cpu" else Target(device.type, device.type, device.type)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextlib.contextmanager
def assume_target(target: Target) -> Iterator[None]:
    """Makes `target_of` answer `target`, for `not_supported_reasons`, which takes none."""
    token = _assumed.set(target)
    try:
        yield
    finally:
        _assumed.reset(token)


@functools.cache
def _gpu_target(index: int) -> Target:
    card = torch.cuda.get_device_properties(index)
    shared_memory = getattr(card, "shared_memory_per_block_optin", 0)
    if torch.version.hip:
        # The runtime has applied GFX_OVERRIDE to this name, and loads code for no other.
        vendor, arch, capability = "amd", card.gcnArchName.partition(":")[0], None
    else:
        vendor, arch, capability = "nvidia", f"sm{card.major}{card.minor}", (card.major, card.minor)
    shared_memory = shared_memory or _GPUS.get(arch, _UNLISTED_GPU[vendor])[0] * 1024
    return Target(vendor, arch, "cuda", capability, shared_memory, card.multi_processor_count)
