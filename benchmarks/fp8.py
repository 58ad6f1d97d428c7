"""FP8 attention: on inputs that are already FP8, on request from bfloat16, and beside bfloat16."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

import fmha
from benchmarks import batches, plain, quantized, replays, serving, timing
from benchmarks.batches import Batch
from benchmarks.caches import Attend
from benchmarks.contest import run_contest
from benchmarks.quantized import FLOAT8, ON_REQUEST, OURS, PEER, WIDE, Float8Workload
from benchmarks.suite import FORWARD, Bar, Options, Result, Suite
from benchmarks.workload import Shape

# Rounding to FP8 errs by 2.7% in the L2 norm. A kernel rounds the weights, and a request q, k and v
# too, which makes 5.4%. The check allows about twice as much.
_KERNEL_TOLERANCE, _REQUEST_TOLERANCE = 0.06, 0.1
_QUERY_SCALE = 1 / 32  # A power of two, so that bfloat16 holds the FP8 queries exactly.


class Row(NamedTuple):
    shape: Shape
    over_peer: float = 0  # The speed-ups wanted: of FP8 inputs over FA3's,
    over_wide: float = 0  # and of a request over bfloat16.
    most_ms: float | None = None
    block: int | None = None  # Tokens that share a scale. Otherwise a whole tensor does.
    spread: float = 1  # A factor for q.
    tile_share: float = 0
    trains: bool = False

    def __str__(self) -> str:
        parts = [str(self.shape).removesuffix(", bfloat16")]
        parts += ["a scale for each token"] * (self.block == 1)
        parts += [f"a scale for each {self.block} tokens"] * (self.block not in (None, 1))
        parts += [f"q times {self.spread:g}"] * (self.spread != 1)
        parts += [f"a TileMask that keeps {self.tile_share:.0%}"] * bool(self.tile_share)
        return ", ".join(parts)


_LONG, _LONG_CAUSAL = plain.ROWS["d128-16k"], plain.ROWS["d128-16k-causal"]
ROWS = {
    "fp8-d128-16k": Row(_LONG, 1.05, 1.2, most_ms=2.09),
    "fp8-d128-16k-causal": Row(_LONG_CAUSAL, 1.05, 1.2, most_ms=1.04),
    "fp8-d256-16k": Row(Shape(1, 16384, 8, 256), 1.0, most_ms=1.72),
    "fp8-d64-16k": Row(Shape(1, 16384, 32, 64)),
    "fp8-d192-128-16k-causal": Row(Shape(1, 16384, 16, 192, causal=True, value_size=128)),
    "fp8-d256-16k-causal": Row(Shape(1, 16384, 8, 256, causal=True)),
    **{
        f"fp8-{name}": Row(plain.ROWS[name])
        for name in (
            *("d128-4k-causal", "d128-1k-causal"),
            *("gqa-8k-causal", "gqa-packed-32k", "gqa-window1k-16k"),
        )
    },
    "fp8-block-scales": Row(_LONG, block=128),
    "fp8-token-scales": Row(_LONG, block=1),
    "fp8-peaked-10": Row(_LONG_CAUSAL, spread=10),
    "fp8-tile-mask": Row(_LONG, tile_share=0.25),
    "fp8-training": Row(_LONG_CAUSAL, trains=True),
}
PAGED_ROWS = {f"fp8-paged-prefill-{n}": serving.ROWS[f"paged-prefill-{n}"][0] for n in (16, 128)}


def _dense(name: str, options: Options, device: str) -> Result:
    row = ROWS[name]
    wide = Float8Workload(row.shape, device, row.tile_share)
    wide.q *= row.spread
    # The scores' error grows with the scores, and no kernel can help that.
    entrants = {ON_REQUEST: wide.allowing(_REQUEST_TOLERANCE * row.spread**0.5), WIDE: wide}
    if not row.trains:
        narrow = wide.quantized(row.block).allowing(_KERNEL_TOLERANCE)
        names = [OURS, *[PEER] * (PEER in options.contenders)]
        entrants = dict.fromkeys(names, narrow) | entrants
        options = dataclasses.replace(options, passes=[FORWARD])
    others = {who: (who, workload) for who, workload in entrants.items()}
    figures = run_contest(wide, [], options, timing.device_ms, quantized.prepare, others)
    figures[ON_REQUEST].bar = Bar(row.over_wide, [WIDE], options.passes)
    if OURS in figures:
        figures[OURS].bar = Bar(row.over_peer, [PEER], [FORWARD], most_ms=row.most_ms)
    notes = [
        _note(who, quantized.prepare(who, entrants[who]).forward)
        for who in (OURS, ON_REQUEST)
        if who in figures and figures[who].times
    ]
    flops = {} if row.tile_share else row.shape.flops()
    return Result(name, str(row) + "".join(notes), "ms", figures, flops)


def _paged_call(who: str, batch: Batch) -> Attend:
    own = copy.copy(batch)
    if who == OURS:
        own.q = (batch.q / _QUERY_SCALE).to(FLOAT8)
        own.scales = batch.scales | {"q_scale": _QUERY_SCALE}
    elif who == ON_REQUEST:
        own.scales = batch.scales | {"precision": "fp8"}
    return batches.through_fmha(None, own)


def _paged(name: str, options: Options, device: str) -> Result:
    """A request has bfloat16 queries and the FP8 cache. No wheel of FA3 has both pages and FP8."""
    shape = dataclasses.replace(PAGED_ROWS[name], is_float8=True)
    narrow = Batch(shape, device)
    narrow.q = (narrow.q / _QUERY_SCALE).to(FLOAT8).to(torch.bfloat16) * _QUERY_SCALE
    inputs = {OURS: narrow, ON_REQUEST: narrow, WIDE: Batch(PAGED_ROWS[name], device)}
    entrants = {who: (functools.partial(_paged_call, who), [x]) for who, x in inputs.items()}
    figures = replays.measure(entrants, options.repeats, _KERNEL_TOLERANCE)
    notes = []
    for who in OURS, ON_REQUEST:
        figures[who].bar = Bar(0, [WIDE], [FORWARD])
        if figures[who].times:
            notes.append(_note(who, _paged_call(who, narrow)))
    return Result(name, str(shape) + "".join(notes), "us", figures, {FORWARD: shape.flops})


def _note(who: str, forward: Callable[[], object]) -> str:
    """Every op may take these calls, so a time could pass for FP8's that is not."""
    with fmha.record() as record:
        forward()
    names = quantized.forwards_of(record)
    return "" if all("fp8" in name for name in names) else f"; {who} ran {' and '.join(names)}"


def measure(row: str, options: Options, device: str = "cuda") -> Result:
    return (_dense if row in ROWS else _paged)(row, options, device)


SUITE = Suite("fp8", [*ROWS, *PAGED_ROWS], measure)
