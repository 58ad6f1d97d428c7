"""Short forward calls on the CPU, where the work around the arithmetic counts. Needs no GPU."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

import fmha
from benchmarks import timing
from benchmarks.suite import FORWARD, Bar, Options, Result, Suite
from benchmarks.timing import Step
from benchmarks.versus import FUNCTIONS, OURS, PEER, Tensors, against_sdpa
from benchmarks.workload import Shape, Workload

# Batch, tokens, calls in one sample, and the most time allowed as a multiple of SDPA's.
_ROWS = {
    "cpu-16": (1, 16, 200, 2.0),
    "cpu-padding": (4, 128, 10, 1.3),
    "cpu-bias": (1, 256, 10, 1.3),
}
_SAMPLES_PER_REPEAT = 4


def _mask(row: str, shape: Shape) -> tuple[torch.Tensor | None, str]:
    if row == "cpu-padding":
        lengths = torch.linspace(shape.keys, shape.keys // 2, shape.batch).view(-1, 1, 1, 1)
        return torch.arange(shape.keys) < lengths, ", boolean padding mask"
    if row == "cpu-bias":
        return torch.randn(1, shape.heads, shape.queries, shape.keys), ", additive bias"
    return None, ""


def measure(row: str, options: Options) -> Result:
    batch, tokens, calls, most = _ROWS[row]
    shape = Shape(batch, tokens, 4, 64, dtype=torch.float32)
    workload, (mask, note) = Workload(shape, "cpu"), _mask(row, shape)
    qkv = workload.q, workload.k, workload.v
    heads_first = [x.transpose(1, 2) for x in qkv]
    attend = {
        OURS: functools.partial(fmha.memory_efficient_attention, *qkv, mask),
        PEER: functools.partial(FUNCTIONS[PEER], *heads_first, mask),
    }

    def prepare(name: str) -> tuple[Tensors, Mapping[str, Step]]:
        def sample() -> None:
            for _ in range(calls):
                attend[name]()

        out = attend[name]()
        return [out if name == OURS else out.transpose(1, 2)], {FORWARD: sample}

    def clock(steps: Mapping[tuple[str, str], Step], repeats: int) -> dict[tuple[str, str], float]:
        times = timing.wall_ms(steps, repeats * _SAMPLES_PER_REPEAT)
        return {key: time * 1e3 / calls for key, time in times.items()}

    bar = Bar(1 / most, [PEER], [FORWARD])
    figures = against_sdpa(prepare, workload.tolerance, bar, clock, options.repeats)
    return Result(row, f"{shape}{note}; CPU, threads: {torch.get_num_threads()}", "us", figures)


SUITE = Suite("cpu-calls", list(_ROWS), measure, needs_gpu=False)
