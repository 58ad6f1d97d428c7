"""Score and mask functions: against compiled FlexAttention, and against the built-in forms."""

from __future__ import annotations

import dataclasses
import os
import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import torch

import fmha
from benchmarks import contenders, masked, modified, timing, variants
from benchmarks.contest import run_contest
from benchmarks.masked import MaskedWorkload
from benchmarks.modified import BUILT_IN, DROP_IN, OURS, PEER, WITH_MAX, VariantWorkload
from benchmarks.suite import FORWARD, TRAINING, Bar, Figures, Options, Result, Suite
from benchmarks.variants import Maker, Variant
from benchmarks.workload import Shape

_OVER_FLEX = Bar(1.3, [PEER])
_LONG, _RELATIVE = Shape(1, 16384, 16, 128), Shape(1, 8192, 16, 64)
_CAUSAL = {"attn_bias": fmha.LowerTriangularMask()}
_KEPT_SHARE = 0.9  # Of the keys, in triangle attention.
_MOST_FIRST_MS = 40_000


class Row(NamedTuple):
    make: Maker
    shape: Shape = _LONG
    bar: Bar = _OVER_FLEX
    trains_table: bool = False
    built_in: dict[str, Any] = {}  # noqa: RUF012  (Never changed.)

    def workload(self, device: str) -> VariantWorkload:
        return VariantWorkload(self.shape, self.make, self.trains_table, self.built_in, device)

    def __str__(self) -> str:
        return f"{self.shape}{', with the gradient of its table' * self.trains_table}"


def _bar(forward: float, training: float, most: tuple[float, float]) -> Bar:
    """The times stand for the speed-ups where the peer is not run."""
    peers = [PEER] * (forward > 0)
    return Bar(forward, peers, training_speedup=training, most_ms=most[0], most_training_ms=most[1])


ROWS = {
    "relative-table": Row(variants.relative_table, _RELATIVE, _bar(75, 22, (0.701, 2.53))),
    "relative-table-trained": Row(variants.relative_table, _RELATIVE, trains_table=True),
    "alibi": Row(variants.alibi),
    "softcap": Row(variants.softcap),
    "prefix-lm": Row(variants.prefix_lm),
    "documents": Row(variants.documents),
    "sliding-window": Row(variants.sliding_window),
    "dilated-window": Row(variants.dilated_window),
    "image-window": Row(variants.image_window),
    "video-window": Row(
        variants.video_window, Shape(1, 24576, 12, 128), _bar(4.9, 3.9, (1.1, 4.4))
    ),
    "chosen-keys": Row(
        variants.chosen_keys, Shape(1, 16384, 16, 128, kv_heads=8), _bar(0, 0, (0.358, 1.57)), True
    ),
    "softcap-function": Row(
        variants.softcap, bar=Bar(1 / 1.05, [BUILT_IN]), built_in={**_CAUSAL, "softcap": 30.0}
    ),
    "causal-function": Row(variants.causal, bar=Bar(1 / 1.1, [BUILT_IN]), built_in=_CAUSAL),
}
SHAPES = {"triangle": Shape(384, 384, 4, 32), "max-scores": _LONG, "first-call": _RELATIVE}


def _entrants(bar: Bar, options: Options) -> list[str]:
    """By default dispatch's choice and the bar's peer. Otherwise those that were asked for."""
    if options.yardsticks:
        return [OURS, *bar.peers]
    ours = [name for name in options.contenders if name in contenders.ours()]
    is_wanted = {PEER: PEER in options.contenders, BUILT_IN: bool(ours)}
    return ours + [peer for peer in bar.peers if is_wanted[peer]]


def _variant(name: str, options: Options, device: str) -> Result:
    row = ROWS[name]
    names = _entrants(row.bar, options)
    if OURS in names and PEER in row.bar.peers:
        names.insert(names.index(OURS) + 1, DROP_IN)
    figures = run_contest(row.workload(device), names, options, timing.device_ms, modified.prepare)
    for contender, bar in (OURS, row.bar), (DROP_IN, _OVER_FLEX):
        if contender in figures:
            figures[contender].bar = bar
    return Result(name, str(row), "ms", figures)


def _triangle(name: str, options: Options, device: str) -> Result:
    shape, bar = SHAPES[name], _bar(1.3, 1.35, (0.156, 0.69))
    draws = torch.rand(shape.batch, 1, 1, shape.keys, generator=torch.Generator().manual_seed(2))
    bias = 1, shape.heads, shape.queries, shape.keys
    workload = MaskedWorkload(shape, (draws < _KEPT_SHARE).to(device), bias, device)
    names = _entrants(bar, options)
    figures = run_contest(workload, names, options, timing.device_ms, masked.prepare)
    if OURS in figures:
        figures[OURS].bar = bar
    parts = f"trainable bias {list(bias)}, {_KEPT_SHARE:.0%} of each batch entry's keys"
    return Result(name, f"{shape}, {parts}", "ms", figures)


def _max_scores(name: str, options: Options, device: str) -> Result:
    workload = Row(variants.causal, SHAPES[name], built_in=_CAUSAL).workload(device)
    options, names = dataclasses.replace(options, passes=[FORWARD]), [WITH_MAX, BUILT_IN]
    figures = run_contest(workload, names, options, timing.device_ms, modified.prepare)
    figures[WITH_MAX].bar = Bar(0, [BUILT_IN], [FORWARD])
    return Result(name, f"{workload.shape}, causal, with each head's largest score", "ms", figures)


def _unseen(heads: int, length: int, device: str) -> Variant:
    """No other row has its form, so this process has not loaded its kernels."""
    table = torch.randn(heads, 256, device=device)
    return Variant(lambda s, b, h, i, j: 20 * torch.tanh(s / 20) + table[h, abs(i - j) % 256])


def _first_call(name: str, options: Options, device: str) -> Result:
    """By the wall clock, from empty caches. The second time includes the first."""
    workload = Row(_unseen, SHAPES[name]).workload(device)
    q, k, v = leaves = [x.requires_grad_() for x in (workload.q, workload.k, workload.v)]
    times = {}
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, FMHA_CACHE_DIR=folder, TRITON_CACHE_DIR=folder),
    ):
        start = time.perf_counter()
        results = [fmha.memory_efficient_attention(q, k, v, score_mod=workload.variant.score_mod)]
        for each in options.passes:
            if each == TRAINING:
                results += torch.autograd.grad(results[0], leaves, workload.grad_out)
            results[-1].sum().item()  # Waits for the device.
            times[each] = (time.perf_counter() - start) * 1e3
    error = workload.error(results)
    figures = Figures(times, error=error, bar=Bar(0, [], most_ms=_MOST_FIRST_MS))
    if not error <= workload.tolerance:
        figures = Figures(error=error, failure=f"WRONG RESULT: error {error:.2g}", wrong=True)
    return Result(name, f"{workload.shape}, a new function, compiled", "ms", {OURS: figures})


_OTHER_ROWS = {"triangle": _triangle, "max-scores": _max_scores, "first-call": _first_call}


def measure(row: str, options: Options, device: str = "cuda") -> Result:
    return _OTHER_ROWS.get(row, _variant)(row, options, device)


SUITE = Suite("functions", [*ROWS, *_OTHER_ROWS], measure)
