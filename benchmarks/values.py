"""Calls whose values could slow a kernel down, each beside the same call on plain values."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

import fmha
from benchmarks import contenders, masked, timing
from benchmarks.contenders import Calls
from benchmarks.contest import run_contest
from benchmarks.suite import Bar, Options, Result, Suite
from benchmarks.workload import Shape, Workload

_PLAIN = "+plain"  # Marks a contender that gets plain values.
_MOST_SLOWDOWN = 1.1


def _spread(factor: float) -> Callable[[Workload], None]:
    def change(workload: Workload) -> None:
        workload.q *= factor

    return change


def _rise(workload: Workload) -> None:
    """By 0.1 a key towards key 0, so that each tile of a walk from the diagonal has new peaks."""
    shape, weight = workload.shape, 8
    positions = torch.arange(shape.keys, device=workload.q.device)
    workload.q[..., 0] = weight
    workload.k[..., 0] = -0.1 * shape.size**0.5 / weight * positions[:, None]


def _left_padding(keys: torch.Tensor) -> torch.Tensor:
    return (keys < len(keys) // 2) * torch.finfo(torch.bfloat16).min


class Row(NamedTuple):
    size: int
    description: str
    change: Callable[[Workload], None] = lambda workload: None
    key_bias: Callable[[torch.Tensor], torch.Tensor] | None = None  # Of the keys' positions.


ROWS = {
    "peaked-3-d64": Row(64, "q times 3", _spread(3)),
    "peaked-10": Row(128, "q times 10", _spread(10)),
    "peaked-16": Row(128, "q times 16", _spread(16)),
    "rising": Row(128, "scores that rise by 0.1 a key towards key 0", _rise),
    "bloom-alibi": Row(64, "key bias 0.5 * j", key_bias=lambda keys: 0.5 * keys),
    "left-padded": Row(64, "key bias of finfo.min on the left half", key_bias=_left_padding),
}


def workload_of(row: Row, shape: Shape, device: str = "cuda") -> Workload:
    workload = Workload(shape, device)
    row.change(workload)
    if row.key_bias is not None:
        workload.key_bias = row.key_bias(torch.arange(shape.keys, device=device)).to(shape.dtype)
    return workload


def prepare(name: str, workload: Workload) -> Calls:
    if workload.key_bias is None:
        return contenders.prepare(name, workload)
    if name in contenders.PEERS:
        raise NotImplementedError("is not given a bias here")
    bias = fmha.LowerTriangularMask().add_bias(workload.key_bias)
    return contenders.fmha_calls(masked.op_named(name), workload, bias)


def _measure(name: str, options: Options) -> Result:
    row = ROWS[name]
    shape = Shape(4, 4096, 16, row.size, causal=True)
    plain = workload_of(Row(row.size, "", key_bias=row.key_bias and torch.zeros_like), shape)
    names = [each for each in options.contenders if each != contenders.UNEXPANDED]
    ours = [each for each in names if each in ("fmha", "cutlass")]
    others = {each + _PLAIN: (each, plain) for each in ours}
    figures = run_contest(
        workload_of(row, shape), names, options, timing.device_ms, prepare, others
    )
    for each in ours:
        figures[each].bar = Bar(1 / _MOST_SLOWDOWN, [each + _PLAIN])
    return Result(name, f"{shape}, {row.description}", "ms", figures, shape.flops())


SUITE = Suite("values", list(ROWS), _measure)
