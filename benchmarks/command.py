"""What ``python -m fmha bench`` runs. It is all of this folder that the command line imports."""

from __future__ import annotations

import argparse
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks import __main__ as driver
from benchmarks import timing
from benchmarks.contest import run_contest
from benchmarks.suite import FORWARD, TRAINING, Bar, Options, Result, Suite
from benchmarks.workload import Shape, Workload
from fmha.dispatch._text import byte_size

_PEER = "SDPA"
# Those that mean something only together with --shape.
_SHAPE_OPTIONS = "keys kv_heads value_size dtype causal window documents dropout"


def list_rows() -> int:
    return driver.main(["--list"])


def run(
    arguments: argparse.Namespace,
    dtype: torch.dtype | None,
    backends: Sequence[str],
    device: torch.device,
) -> int:
    """Times standard rows, or the one call that the command's options describe."""
    if arguments.repeats < 1:
        raise ValueError("--repeats is 0; it must be at least 1.")
    _check_writable("--json", arguments.json)
    _check_writable("--plot", arguments.plot)
    driver.check_plot(arguments.plot)
    if arguments.shape is not None and arguments.rows is None:
        dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
        rows = [(_own_suite(_own_shape(arguments, dtype), device), "your call")]
    elif arguments.shape is not None:
        raise ValueError("give --shape or --rows, not both.")
    elif given := [name for name in _SHAPE_OPTIONS.split() if getattr(arguments, name)]:
        option = given[0].replace("_", "-")
        raise ValueError(f"--{option} describes your own call; give --shape too.")
    elif device.type == "cuda":
        rows = driver.select_rows(arguments.rows or ["plain"])
    else:
        raise ValueError("the standard rows need a GPU; give a shape, such as --shape 1,1024,8,64.")
    passes = [FORWARD] if arguments.forward_only else [FORWARD, TRAINING]
    options = Options(["fmha", *backends, _PEER], passes, arguments.repeats, deterministic=False)
    rows = [(_against_the_peer(suite), row) for suite, row in rows]
    setting, results = driver.measure_rows(rows, options, arguments.json, device)
    return driver.conclude(setting, results, options.contenders, arguments.plot)


def _against_the_peer(suite: Suite) -> Suite:
    """Puts a plain speed-up in place of the project's bars, which are set for one card."""

    def measure(row: str, options: Options) -> Result:
        result = suite.measure(row, options)
        for name, figures in result.figures.items():
            figures.bar = None if name == _PEER else Bar(0, [_PEER])
        return result

    return dataclasses.replace(suite, measure=measure)


def _own_suite(shape: Shape, device: torch.device) -> Suite:
    _check_memory(shape, device)

    def measure(row: str, options: Options) -> Result:
        clock = timing.device_ms if device.type == "cuda" else timing.wall_ms
        figures = run_contest(Workload(shape, str(device)), options.contenders, options, clock)
        return Result(row, str(shape), "ms", figures, shape.flops())

    return Suite("own", [], measure)


def _check_memory(shape: Shape, device: torch.device) -> None:
    """The system may grant more than it has, and then kill the process that uses it."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    rows = shape.queries * shape.heads + shape.keys * shape.kv_heads
    width = shape.size + shape.value_size
    if (needed := shape.batch * rows * width * shape.dtype.itemsize) > memory:
        raise ValueError(
            f"the inputs and the output take {byte_size(needed)}, but {device} has "
            f"{byte_size(memory)}; give a smaller --shape."
        )


def _check_writable(option: str, path: Path | None) -> None:
    """Before the run, so that its time is not lost. Missing folders are made later."""
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{option} is {path}, a folder; give the path of a file.")
    nearest = next(x for x in (path, *path.absolute().parents) if x.exists())
    if not os.access(nearest, os.W_OK) or not (nearest is path or nearest.is_dir()):
        raise ValueError(f"{option} is {path}, but {nearest} cannot take it; give another path.")


def _own_shape(arguments: argparse.Namespace, dtype: torch.dtype) -> Shape:
    _check_shape(arguments)
    sizes = {name: getattr(arguments, name) or 0 for name in ("keys", "kv_heads", "value_size")}
    return Shape(
        **dict(zip(("batch", "queries", "heads", "size"), arguments.shape, strict=True)) | sizes,
        causal=arguments.causal or arguments.window is not None,
        window=arguments.window,
        documents=tuple(arguments.documents or ()),
        dropout=arguments.dropout,
        dtype=dtype,
    )


def _check_shape(arguments: argparse.Namespace) -> None:
    if len(arguments.shape) != 4 or 0 in arguments.shape:
        raise ValueError(f"--shape is {arguments.shape}; give four positive sizes, B,M,H,K.")
    batch, queries, heads, _ = arguments.shape
    for name in ("keys", "kv_heads", "value_size", "window"):
        if getattr(arguments, name) == 0:
            raise ValueError(f"--{name.replace('_', '-')} is 0; it must be at least 1.")
    if heads % (arguments.kv_heads or 1):
        raise ValueError(f"--kv-heads is {arguments.kv_heads}; it must divide the {heads} heads.")
    if not 0 <= arguments.dropout < 1:
        raise ValueError(f"--dropout is {arguments.dropout}; it must be at least 0 and below 1.")
    is_masked = arguments.causal or arguments.window or arguments.documents
    if is_masked and arguments.keys not in (None, queries):
        raise ValueError(f"--keys is {arguments.keys}; with a mask it must be M, {queries}.")
    if arguments.documents and (batch, queries) != (1, sum(arguments.documents)):
        raise ValueError(
            f"--documents add up to {sum(arguments.documents)}, so --shape must start with 1 and "
            f"that; it starts with {batch} and {queries}."
        )
