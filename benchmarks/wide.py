"""Training with a wide head or in float32, which the flash kernels of others refuse."""

from __future__ import annotations

import torch

from benchmarks import contenders, timing
from benchmarks.contest import run_contest
from benchmarks.suite import Bar, Options, Result, Suite
from benchmarks.workload import Shape, Workload

_YARDSTICK = "mem-eff"
_PEERS = list(contenders.PEERS)

ROWS = {
    "vae-d512": Shape(1, 16384, 1, 512, dtype=torch.float16),
    "d512-8k-causal": Shape(1, 8192, 16, 512, causal=True),
    "d320-4k": Shape(2, 4096, 4, 320),
    "d1024-4k": Shape(2, 4096, 1, 1024),
    "fp32-d64-2k": Shape(4, 2048, 16, 64, dtype=torch.float32),
    "fp32-d128-2k-causal": Shape(4, 2048, 8, 128, causal=True, dtype=torch.float32),
    "fp32-d512-4k": Shape(1, 4096, 1, 512, dtype=torch.float32),
}
_BARS = {
    "vae-d512": Bar(2.0, _PEERS, training_speedup=6.0),
    "fp32-d64-2k": Bar(1.5, _PEERS),
}


def _measure(row: str, options: Options) -> Result:
    names = list(dict.fromkeys([*options.contenders, *[_YARDSTICK] * options.yardsticks]))
    shape = ROWS[row]
    figures = run_contest(Workload(shape), names, options, timing.device_ms)
    for name in figures.keys() & {"cutlass", "fmha"}:
        figures[name].bar = _BARS.get(row)
    return Result(row, str(shape), "ms", figures, shape.flops())


SUITE = Suite("wide", list(ROWS), _measure)
