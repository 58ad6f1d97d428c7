"""Times fmha against its peers on one GPU. For a CPU, see ``python -m benchmarks.cpu``."""

from __future__ import annotations

import argparse
import fnmatch
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from benchmarks import (
    adapters,
    blocks,
    contenders,
    cpu_calls,
    decoding,
    density,
    fp8,
    functions,
    host,
    markdown,
    masks,
    merge,
    models,
    overlap,
    plain,
    plot,
    report,
    ring,
    serving,
    values,
    wide,
)
from benchmarks.suite import FORWARD, TRAINING, Options, Result, Suite

SUITES = (
    plain.SUITE,
    values.SUITE,
    masks.SUITE,
    functions.SUITE,
    wide.SUITE,
    density.SUITE,
    decoding.SUITE,
    serving.SUITE,
    fp8.SUITE,
    merge.SUITE,
    ring.SUITE,
    overlap.SUITE,
    host.SUITE,
    adapters.SUITE,
    blocks.SUITE,
    models.SUITE,
    cpu_calls.SUITE,
)
_DEFAULT_PEERS = ("cuDNN", "FA2", "FA3", "FA4")
_DEFAULT_BACKENDS = ("ck" if torch.version.hip else "cutlass", "triton")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", default=["*"], metavar="ROW", help="rows, suites or patterns: 'd128*'")
    add(
        "--contenders",
        nargs="+",
        metavar="NAME",
        help=f"default: {' '.join(_select_contenders(None))}, and Flex where a bar names it",
    )
    add("--repeats", type=int, default=11, help="timings behind each median (default: 11)")
    add("--forward-only", action="store_true")
    add("--deterministic", action="store_true", help="also time our ops and FA3 in that mode")
    add("--json", type=Path, default=Path("benchmarks.json"), help="default: %(default)s")
    add("--plot", type=Path, help="draw TFLOP/s into this .png or .svg file")
    add("--load", type=Path, metavar="JSON", help="show an earlier run instead; needs no GPU")
    add("--markdown", action="store_true", help="end with a table of the times, in Markdown")
    add("--list", action="store_true", help="list the rows and contenders")
    return parser


def select_rows(patterns: Sequence[str]) -> list[tuple[Suite, str]]:
    rows = [(suite, row) for suite in SUITES for row in suite.rows]
    selected = []
    for pattern in patterns:
        found = [(s, row) for s, row in rows if s.name == pattern or fnmatch.fnmatch(row, pattern)]
        if not found:
            sys.exit(f"--rows: nothing matches {pattern!r}; see --list.")
        selected += [entry for entry in found if entry not in selected]
    return selected


def _select_contenders(names: Sequence[str] | None) -> list[str]:
    if names is None:
        return [*_DEFAULT_BACKENDS, *_DEFAULT_PEERS]
    known = [*contenders.ours(), *contenders.PEERS]
    any_case = {name.lower(): name for name in known}
    for name in names:
        if name.lower() not in any_case:
            sys.exit(f"--contenders: {name!r} is not one of {', '.join(known)}.")
    # Only their case tells our op `cudnn` from the peer `cuDNN`.
    return list(dict.fromkeys(name if name in known else any_case[name.lower()] for name in names))


def _measure(arguments: argparse.Namespace) -> tuple[dict[str, Any], list[Result]]:
    rows, names = select_rows(arguments.rows), _select_contenders(arguments.contenders)
    if arguments.repeats < 1:
        sys.exit(f"--repeats is {arguments.repeats}; it must be at least 1.")
    device = torch.device("cuda" if any(suite.needs_gpu for suite, _ in rows) else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        sys.exit(
            "These benchmarks need a GPU. For a CPU, pass --rows cpu-calls, or run: "
            "python -m benchmarks.cpu"
        )
    passes = [FORWARD] if arguments.forward_only else [FORWARD, TRAINING]
    yardsticks = arguments.contenders is None
    options = Options(names, passes, arguments.repeats, arguments.deterministic, yardsticks)
    return measure_rows(rows, options, arguments.json, device)


def measure_rows(
    rows: Sequence[tuple[Suite, str]], options: Options, path: Path | None, device: torch.device
) -> tuple[dict[str, Any], list[Result]]:
    setting = {**report.machine(device), "repeats": options.repeats}
    _print_heading(setting)
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
    results = []
    with tqdm(rows, unit="row", leave=False, disable=None) as progress:
        for suite, row in progress:
            progress.set_description(row)
            results.append(suite.measure(row, options))
            with progress.external_write_mode():
                print(*report.row_lines(results[-1]), sep="\n", flush=True)
            if path is not None:
                report.save(path, setting, results)  # An interrupted run keeps its rows.
    return setting, results


def check_plot(path: Path | None) -> None:
    """Before the run, so that its time is not lost."""
    if path is None:
        return
    if importlib.util.find_spec("matplotlib") is None:
        sys.exit("--plot needs matplotlib: pip install matplotlib")
    if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        sys.exit(f"--plot is {path}; it must be a .png, .svg or .pdf file in a folder that exists.")


def _print_heading(setting: dict[str, Any]) -> None:
    print(", ".join(f"{name} {value}" for name, value in setting.items() if value))
    print(f"Figures are {FORWARD} / {TRAINING}; memory is the peak beyond the inputs.")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.list:
        for suite in SUITES:
            print(f"suite {suite.name}:", *suite.rows)
        print("contenders:", *contenders.ours(), *contenders.PEERS)
        return 0
    check_plot(arguments.plot)
    if arguments.load is None:
        setting, results = _measure(arguments)
    else:
        setting, results = report.load(arguments.load)
        wanted = {row for _, row in select_rows(arguments.rows)}
        results = [result for result in results if result.row in wanted]
        _print_heading(setting)
        for result in results:
            print(*report.row_lines(result), sep="\n")
    names = _select_contenders(arguments.contenders)
    if arguments.markdown:
        print(*markdown.table_lines(results, names), sep="\n")
    return conclude(setting, results, names, arguments.plot)


def conclude(
    setting: dict[str, Any], results: Sequence[Result], names: Sequence[str], picture: Path | None
) -> int:
    """Prints the summary, draws the plot, and returns the exit status."""
    for line in report.summary_lines(results):
        print(line)
    if picture:
        title = f"Attention on {setting['gpu']} (higher is better; no bar: not supported)"
        plot.draw(results, names, title, picture)
    return int(any(figures.wrong for result in results for figures in result.figures.values()))


if __name__ == "__main__":
    sys.exit(main())
