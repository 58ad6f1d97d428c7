"""One step of the ring beside a transfer, with and without multiprocessors to spare.

A copy kernel of a few large blocks stands in for NCCL's. It starts on another stream once attention
has, as a transfer does whose other rank is late.
"""

import functools
from typing import Any

import torch

from benchmarks import timing
from benchmarks.ring import random_inputs
from benchmarks.suite import FORWARD, TRAINING, Figures, Options, Result, Suite
from benchmarks.timing import Step
from benchmarks.workload import Shape
from fmha._call.attend import attend
from fmha.dispatch._overrides import Settings
from fmha.distributed._context import SPARE_MULTIPROCESSORS

# A causal step on shards of 16384 tokens has half of their scores.
_SHAPE = Shape(1, 16384, 32, 128, keys=8192, kv_heads=8)
# The shard's keys and values, and as much as takes the copy about as long as a slow link would.
_MEBIBYTES = {"overlap-64m": 64, "overlap-512m": 512}
_COPY_BLOCKS = 8


def _measure(row: str, options: Options) -> Result:
    from benchmarks.copy_kernel import copy

    q, k, v, grad = random_inputs(_SHAPE, "cuda")
    q, k, v = leaves = [x.requires_grad_() for x in (q, k[:, : _SHAPE.keys], v[:, : _SHAPE.keys])]
    source, target = torch.zeros(2, _MEBIBYTES[row] << 18, dtype=torch.int32, device="cuda")
    link, compute = torch.cuda.Stream(), torch.cuda.current_stream()

    def beside(kernel: Step, transfers: bool) -> Any:
        link.wait_stream(compute)
        result = kernel()
        if transfers:
            with torch.cuda.stream(link):
                torch.cuda._sleep(200_000)
                copy(source, target, _COPY_BLOCKS)
        compute.wait_stream(link)
        return result

    def step(spare: int, transfers: bool, trains: bool) -> None:
        settings = Settings(spare_multiprocessors=spare)
        out, _ = beside(lambda: attend(q, k, v, None, 0.0, None, settings, None, None), transfers)
        if trains:
            beside(lambda: torch.autograd.grad(out, leaves, grad), transfers)

    steps: dict[tuple[str, str], Step] = {("copy alone", FORWARD): lambda: beside(tuple, True)}
    for spare in sorted({0, SPARE_MULTIPROCESSORS, 4, _COPY_BLOCKS}):
        for transfers in False, True:
            name = f"{spare} spare{', with the copy' * transfers}"
            for each in options.passes:
                steps[name, each] = functools.partial(step, spare, transfers, each == TRAINING)
    for warm_up in steps.values():
        warm_up()
    figures = {name: Figures() for name, _ in steps}
    for (name, each), time in timing.device_ms(steps, options.repeats).items():
        figures[name].times[each] = time
    return Result(row, f"{_SHAPE}, beside a copy of {_MEBIBYTES[row]} MiB", "ms", figures)


SUITE = Suite("overlap", list(_MEBIBYTES), _measure)
