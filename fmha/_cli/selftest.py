"""Check every op that can run on this machine against float64.

The report is fit to paste into a bug. The first run compiles kernels, which takes minutes. The
exit status is 1 if anything fails.

examples:
  python -m fmha selftest
  python -m fmha selftest --backend triton --device cuda:1
"""

import argparse
import json
from typing import Any

import torch
from tqdm import tqdm

from fmha._cli import _checks, _options, info
from fmha._spec.target import target_of
from fmha.dispatch._text import table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--backend", nargs="+", metavar="NAME", help="default: all that can run")
    _options.add_device(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    device = _options.device(arguments)
    backends = _options.backends(arguments.backend, device)
    work = [(backend, case) for backend in backends for case in _checks.CASES]
    rows = []
    with tqdm(work, unit="check", leave=False, disable=None) as progress:
        for backend, case in progress:
            progress.set_description(f"{backend.name}, {case.name}")
            outcome = _checks.check(backend, case, device)
            rows.append({"backend": backend.name, "case": case.name, **outcome._asdict()})
    machine = info.gather(target_of(device))
    if arguments.json:
        print(json.dumps({"machine": machine, "checks": rows}, indent=2))
    else:
        print(_format(machine, rows, device))
    return int(any(row["status"] == "FAILED" for row in rows))


def _cell(row: dict[str, Any]) -> str:
    if row["status"] == "passed":
        return f"{row['share']:.2f}" + "f" * (row["detail"] == "out")
    return "FAILED" if row["status"] == "FAILED" else "-"


def _format(machine: dict[str, Any], rows: list[dict[str, Any]], device: torch.device) -> str:
    cells = {(row["backend"], row["case"]): _cell(row) for row in rows}
    names = list(dict.fromkeys(row["backend"] for row in rows))
    grid = [[case.name, *(cells[name, case.name] for name in names)] for case in _checks.CASES]
    failures = [
        (f"{x['backend']}, {x['case']}", x["detail"]) for x in rows if x["status"] == "FAILED"
    ]
    passed = sum(row["status"] == "passed" for row in rows)
    return "\n".join(
        [
            *info.machine_lines(machine),
            "",
            f"Worst error on {device} against float64, as a share of what is allowed",
            *table([["", *names], *grid]),
            "  f: forward only.  -: not checked; --json says why.",
            *(["", "Failures", *table(failures)] if failures else []),
            "",
            f"{passed} passed, {len(failures)} failed.",
        ]
    )
