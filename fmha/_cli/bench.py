"""Time the ops beside PyTorch's scaled_dot_product_attention, on your shape or the standard rows.

Each result is checked against float64 before it is timed. On a GPU the times are the device's own,
from a cold cache. The exit status is 1 if a result is wrong.

examples:
  python -m fmha bench --shape 2,8192,32,128 --kv-heads 8 --causal
  python -m fmha bench --rows 'd128*' --json speed.json --plot speed.png
"""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from fmha._cli import _options
from fmha._core.execution import on_device
from fmha.dispatch._order import FALLBACK
from fmha.dispatch._text import byte_size

if TYPE_CHECKING:
    from benchmarks.suite import Options, Result, Suite
    from benchmarks.workload import Shape

_PACKAGE = Path(__file__).parents[1]
_PEER = "SDPA"
_DEFAULT_ROWS = ("plain",)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_tensors(parser, "B,M,H,K: time this call, and not the standard rows")
    add = _options.add_mask(parser).add_argument
    add("--dropout", type=float, default=0.0, metavar="P", help="the dropout probability")

    add = parser.add_argument
    add(
        "--rows",
        nargs="+",
        metavar="ROW",
        help="standard rows, suites or patterns (default: plain)",
    )
    add("--list", action="store_true", help="list the standard rows")
    add("--backend", nargs="+", metavar="NAME", help="default: all the fast ones that can run")
    _options.add_device(parser)
    add("--forward-only", action="store_true")
    add(
        "--repeats", type=_options.size, default=11, help="timings behind each median (default: 11)"
    )
    add("--json", type=Path, metavar="PATH", help="save the results")
    add("--plot", type=Path, metavar="PATH", help="draw TFLOP/s into this .png or .svg file")


def run(arguments: argparse.Namespace) -> int:
    _import_benchmarks()
    from benchmarks import __main__ as driver
    from benchmarks.suite import FORWARD, TRAINING, Options

    if arguments.list:
        return driver.main(["--list"])
    device = _options.device(arguments)
    if arguments.repeats < 1:
        raise ValueError("--repeats is 0; it must be at least 1.")
    driver.check_plot(arguments.plot)
    _check_writable("--json", arguments.json)
    _check_writable("--plot", arguments.plot)
    if arguments.shape is not None and arguments.rows is None:
        rows = [(_own_suite(arguments, device), "your call")]
    elif arguments.shape is not None:
        raise ValueError("give --shape or --rows, not both.")
    elif given := [name for name in _options.SHAPE_OPTIONS if getattr(arguments, name)]:
        raise ValueError(
            f"--{given[0].replace('_', '-')} describes your own call; give --shape too."
        )
    elif device.type == "cuda":
        rows = driver.select_rows(arguments.rows or _DEFAULT_ROWS)
    else:
        raise ValueError("the standard rows need a GPU; give a shape, such as --shape 1,1024,8,64.")
    slow = () if arguments.backend else ("reference", *[FALLBACK] * (device.type == "cuda"))
    names = [x.name for x in _options.backends(arguments.backend, device) if x.name not in slow]
    passes = [FORWARD] if arguments.forward_only else [FORWARD, TRAINING]
    options = Options(["fmha", *names, _PEER], passes, arguments.repeats, deterministic=False)
    with on_device(device):
        rows = [(_against_the_peer(suite), row) for suite, row in rows]
        setting, results = driver.measure_rows(rows, options, arguments.json, device)
    return driver.conclude(setting, results, options.contenders, arguments.plot)


def _check_writable(option: str, path: Path | None) -> None:
    """Before the run, so that its time is not lost. Missing folders are made later."""
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{option} is {path}, a folder; give the path of a file.")
    nearest = next(x for x in (path, *path.absolute().parents) if x.exists())
    if not os.access(nearest, os.W_OK) or not (nearest is path or nearest.is_dir()):
        raise ValueError(f"{option} is {path}, but {nearest} cannot take it; give another path.")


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


def _import_benchmarks() -> None:
    """The checkout's ``benchmarks`` or a wheel's copy, never a user's folder of that name."""
    shipped = _PACKAGE / "_benchmarks"
    source = (shipped if shipped.is_dir() else _PACKAGE.parent / "benchmarks") / "__init__.py"
    if getattr(sys.modules.get("benchmarks"), "__file__", None) != str(source):
        spec = importlib.util.spec_from_file_location("benchmarks", source)
        assert spec is not None and spec.loader is not None
        sys.modules["benchmarks"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["benchmarks"])


def _against_the_peer(suite: Suite) -> Suite:
    """Puts a plain speed-up in place of the project's bars, which are set for one card."""
    from benchmarks.suite import Bar

    def measure(row: str, options: Options) -> Result:
        result = suite.measure(row, options)
        for name, figures in result.figures.items():
            figures.bar = None if name == _PEER else Bar(0, [_PEER])
        return result

    return dataclasses.replace(suite, measure=measure)


def _own_suite(arguments: argparse.Namespace, device: torch.device) -> Suite:
    from benchmarks import timing
    from benchmarks.contest import run_contest
    from benchmarks.suite import Result, Suite
    from benchmarks.workload import Shape, Workload

    _check_shape(arguments)
    batch, queries, heads, size = arguments.shape
    default_dtype = "bfloat16" if device.type == "cuda" else "float32"
    shape = Shape(
        batch,
        queries,
        heads,
        size,
        causal=arguments.causal or arguments.window is not None,
        keys=arguments.keys or 0,
        kv_heads=arguments.kv_heads or 0,
        value_size=arguments.value_size or 0,
        window=arguments.window,
        documents=tuple(arguments.documents or ()),
        dropout=arguments.dropout,
        dtype=_options.DTYPES[arguments.dtype or default_dtype],
    )
    _check_memory(shape, device)

    def measure(row: str, options: Options) -> Result:
        clock = timing.device_ms if device.type == "cuda" else timing.wall_ms
        figures = run_contest(Workload(shape, str(device)), options.contenders, options, clock)
        return Result(row, str(shape), "ms", figures, shape.flops())

    return Suite("own", [], measure)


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
