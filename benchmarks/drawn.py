"""How well dispatch chooses: times the default and every backend on freshly drawn calls."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

import fmha
from benchmarks import timing
from benchmarks.timing import Step
from benchmarks.workload import Shape, Workload
from fmha.dispatch._registry import backends

_DEFAULT = "default"
_NEVER_FASTEST = ("portable", "reference")  # Timing them would take most of a run.
_MOST_DECODED_QUERIES = 1024  # Likewise for the backends without a backward, past this.
_ON_REQUEST = ("cutlass_fp8",)  # Dispatch never lowers the precision, so it is no rival.
_SLOW, _MOST_SLOW_SHARE, _SLOWEST = 1.1, 0.05, 1.3


class Call(NamedTuple):
    shape: Shape
    trains: bool

    def __str__(self) -> str:
        return f"{self.shape}" + ", training" * self.trains


def draw(generator: random.Random) -> Call:
    def between(low: int, high: int) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))))

    heads, kv_heads = generator.choice([(16, 16), (8, 8), (32, 8), (16, 2), (16, 1)])
    size, keys = generator.choice([64, 128]), between(8, 32768)
    queries = generator.choice([keys, between(1, 4096)])
    batch = max(between(2048, 65536) // max(queries, keys), 1)
    causal, trains = (generator.random() < 0.5 for _ in range(2))
    return Call(Shape(batch, queries, heads, size, causal, keys, kv_heads), trains)


def steps_for(call: Call, device: str = "cuda") -> Iterator[tuple[str, Step]]:
    """One for the default, and one for each backend that runs the call and agrees with that."""
    workload = Workload(call.shape, device)
    tensors = workload.q, workload.k, workload.v, workload.grad_out
    *inputs, grad_out = (x.unflatten(2, (call.shape.kv_heads, -1)) for x in tensors)
    q, k, v = leaves = [x.requires_grad_(call.trains) for x in inputs]
    bias = fmha.attn_bias.LowerTriangularFromBottomRightMask() if call.shape.causal else None

    def step_of(op: Any) -> Step:
        def step() -> Sequence[torch.Tensor]:
            out = fmha.memory_efficient_attention(q, k, v, bias, op=op)
            return (out, *torch.autograd.grad(out, leaves, grad_out)) if call.trains else (out,)

        return step

    default: Any = step_of(None)
    expected = default()
    yield _DEFAULT, default
    for name, forward, backward, *_ in backends():
        if backward is None and call.shape.queries > _MOST_DECODED_QUERIES:
            continue
        step: Any = step_of((forward, backward))
        with contextlib.suppress(ValueError):  # A refusal.
            if name not in (*_NEVER_FASTEST, *_ON_REQUEST) and forward is not None:
                pairs = zip(step(), expected, strict=True)
                if any(not (a - b).norm() <= 2 * workload.tolerance * b.norm() for a, b in pairs):
                    sys.exit(f"WRONG RESULT: {name} and the default differ on {call}.")
                yield name, step


def summary(ratios: Sequence[float]) -> str:
    slow = sum(ratio > _SLOW for ratio in ratios)
    met = slow <= _MOST_SLOW_SHARE * len(ratios) and max(ratios) <= _SLOWEST
    return (
        f"Of {len(ratios)} calls, {slow} took over {_SLOW}x the fastest backend's time, and the "
        f"worst {max(ratios):.2f}x; bar {_MOST_SLOW_SHARE:.0%} and {_SLOWEST}x: "
        + ("met" if met else "MISSED")
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drawn", description=__doc__)
    parser.add_argument("--calls", type=int, default=80, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: fresh")
    parser.add_argument("--repeats", type=int, default=7, help="default: %(default)s")
    parser.add_argument("--json", type=Path, help="write every time, in milliseconds, here")
    arguments = parser.parse_args(argv)
    if min(arguments.calls, arguments.repeats) < 1:
        sys.exit("--calls and --repeats must be at least 1.")
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, seed {arguments.seed}")
    generator, ratios, records = random.Random(arguments.seed), [], []
    for _ in tqdm(range(arguments.calls), unit="call", leave=False, disable=None):
        call = draw(generator)
        times = timing.device_ms(dict(steps_for(call)), arguments.repeats)
        fastest = min(times, key=times.__getitem__)
        ratios.append(times[_DEFAULT] / times[fastest])
        records.append({"call": str(call), "times": times})
        if ratios[-1] > _SLOW:
            tqdm.write(f"{call}: {times[_DEFAULT]:.4f} ms, {ratios[-1]:.2f}x that of {fastest}")
        if arguments.json:
            arguments.json.write_text(json.dumps(records))
    print(summary(ratios))


if __name__ == "__main__":
    main()
