"""Plain rows with scores as spread as a trained model's, where the softmax must search."""

from __future__ import annotations

from benchmarks import plain, timing
from benchmarks.contest import run_contest
from benchmarks.suite import Options, Result, Suite
from benchmarks.workload import Workload

# The plain row, and the factor on its queries.
ROWS = {
    "peaked-3-d64": ("d64-4k-causal", 3),
    "peaked-3-d128": ("d128-4k-causal", 3),
    "peaked-10-d128": ("d128-4k-causal", 10),
}


def _measure(row: str, options: Options) -> Result:
    name, spread = ROWS[row]
    shape = plain.ROWS[name]
    workload = Workload(shape)
    workload.q *= spread
    figures = run_contest(workload, options.contenders, options, timing.device_ms)
    return Result(row, f"{shape}, q times {spread}", "ms", figures, shape.flops())


SUITE = Suite("peaked", list(ROWS), _measure)
