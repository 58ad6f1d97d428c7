"""Time the ops beside PyTorch's scaled_dot_product_attention, on your shape or the standard rows.

Each result is checked against float64 before it is timed. On a GPU the times are the device's own,
from a cold cache. The exit status is 1 if a result is wrong.

examples:
  python -m fmha bench --shape 2,8192,32,128 --kv-heads 8 --causal
  python -m fmha bench --rows 'd128*' --json speed.json --plot speed.png
"""

import argparse
import importlib.util
import sys
from pathlib import Path

from fmha._cli import _options
from fmha._spec.target import on_device
from fmha.dispatch._order import FALLBACK

_PACKAGE = Path(__file__).parents[1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_tensors(parser, "B,M,H,K: time this call, and not the standard rows")
    add = _options.add_mask(parser).add_argument
    add("--dropout", type=float, default=0.0, metavar="P", help="the dropout probability")

    add = parser.add_argument
    add("--rows", nargs="+", metavar="ROW", help="rows, suites or patterns (default: plain)")
    add("--list", action="store_true", help="list the standard rows")
    add("--backend", nargs="+", metavar="NAME", help="default: all the fast ones that can run")
    _options.add_device(parser)
    add("--forward-only", action="store_true")
    add("--repeats", type=_options.size, default=11, help="timings for each median (default: 11)")
    add("--json", type=Path, metavar="PATH", help="save the results")
    add("--plot", type=Path, metavar="PATH", help="draw TFLOP/s into this .png or .svg file")


def run(arguments: argparse.Namespace) -> int:
    _import_benchmarks()
    from benchmarks import command

    if arguments.list:
        return command.list_rows()
    device = _options.device(arguments)
    slow = () if arguments.backend else ("reference", *[FALLBACK] * (device.type == "cuda"))
    names = [x.name for x in _options.backends(arguments.backend, device) if x.name not in slow]
    with on_device(device):
        return command.run(arguments, _options.DTYPES.get(arguments.dtype), names, device)


def _import_benchmarks() -> None:
    """The checkout's ``benchmarks`` or a wheel's copy, never a user's folder of that name."""
    shipped = _PACKAGE / "_benchmarks"
    source = (shipped if shipped.is_dir() else _PACKAGE.parent / "benchmarks") / "__init__.py"
    if getattr(sys.modules.get("benchmarks"), "__file__", None) != str(source):
        spec = importlib.util.spec_from_file_location("benchmarks", source)
        assert spec is not None and spec.loader is not None
        sys.modules["benchmarks"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["benchmarks"])
