"""Options that several commands take."""

import argparse
import math
from collections.abc import Collection, Sequence

import torch

from fmha._ops.capability import hardware_reasons
from fmha._spec.float8 import FLOAT8_DTYPES
from fmha._spec.formats import dtype_name
from fmha._spec.target import default_device, target_of
from fmha.dispatch import _registry

_SHORT_NAMES = {"fp16": "float16", "bf16": "bfloat16", "fp32": "float32", "fp64": "float64"}
DTYPES = {
    name: getattr(torch, full) for short, full in _SHORT_NAMES.items() for name in (full, short)
}
FLOAT8 = {dtype_name(dtype): dtype for dtype in FLOAT8_DTYPES}
_MOST_ELEMENTS = 2**60  # At 8 bytes each, torch can no longer count them.


def size(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    if int(text) >= _MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{text} is too large; needs less than 2**60")
    return int(text)


def check_size(name: str, shape: Sequence[int]) -> None:
    if math.prod(max(size, 1) for size in shape) >= _MOST_ELEMENTS:
        raise ValueError(
            f"{name} would be {list(shape)}, more than a tensor can hold; give a smaller --shape."
        )


def sizes(text: str) -> list[int]:
    return [size(part) for part in text.strip("[]() ").replace("x", ",").split(",")]


def add_tensors(
    parser: argparse.ArgumentParser, shape_help: str, dtypes: Collection[str] = DTYPES
) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("tensors")
    add = group.add_argument
    add("--shape", type=sizes, help=shape_help)
    add("--keys", type=size, metavar="N", help="the number of keys (default: M)")
    add("--kv-heads", type=size, metavar="G", help="share this many key/value heads among the H")
    add("--value-size", type=size, metavar="KV", help="the value's head size (default: K)")
    add("--dtype", choices=dtypes, metavar="DTYPE", help="such as bfloat16, a GPU's default")
    return group


def add_mask(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("mask")
    add = group.add_argument
    add("--causal", action="store_true", help="a query sees no later key")
    add("--window", type=size, metavar="W", help="causal, and a query sees only the last W keys")
    add("--documents", type=sizes, metavar="L,L,...", help="packed sequences of these lengths")
    return group


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, ... (default: a GPU if there is one)")


def device(arguments: argparse.Namespace) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *["cuda"] * bool(gpus), *gpus]
    if arguments.device is not None and arguments.device not in known:
        raise ValueError(f"--device is {arguments.device!r}; this machine has {', '.join(known)}.")
    return torch.empty(0, device=arguments.device or default_device()).device


def backends(names: Sequence[str] | None, device: torch.device) -> list[_registry.Backend]:
    """The backends named, or else all whose forward can run on `device`."""
    reasons = {
        backend: hardware_reasons(backend.forward, target_of(device))
        for backend in _registry.backends()
        if backend.forward is not None
    }
    if names is None:
        return [backend for backend, against in reasons.items() if not against]
    by_name = {backend.name: backend for backend in reasons}
    for name in names:
        if name not in by_name:
            raise ValueError(f"--backend is {name!r}; there are {', '.join(by_name)}.")
        if against := reasons[by_name[name]]:
            raise ValueError(f"{name} cannot run on {device}: {'; '.join(against)}.")
    return [by_name[name] for name in dict.fromkeys(names)]
