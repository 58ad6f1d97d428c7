"""Host time of one call, on inputs so small that the GPU is never the limit."""

from __future__ import annotations

from benchmarks import timing
from benchmarks.contest import run_contest
from benchmarks.suite import Bar, Options, Result, Suite
from benchmarks.workload import Shape, Workload

_SHAPE = Shape(1, 64, 4, 64)
_BARS = {"triton": Bar(2.0, ["xFormers"]), "cutlass": Bar(1.0, ["SDPA"])}
# Forcing a backend of SDPA costs host time of its own, so its default call stands for them all.
_FORCED = ("cuDNN", "FA2", "mem-eff")


def _measure(row: str, options: Options) -> Result:
    names = [name for name in options.contenders if name not in _FORCED]
    names = list(dict.fromkeys([*names, "SDPA", "xFormers"]))
    figures = run_contest(Workload(_SHAPE), names, options, timing.host_us)
    for name, entry in figures.items():
        entry.bar = _BARS.get(name)
    return Result(row, f"{_SHAPE}; host time", "us", figures)


SUITE = Suite("host", ["host-time"], _measure)
