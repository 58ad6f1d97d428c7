"""One piece of work done with fmha and with PyTorch's SDPA: check it, then time both together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F

import fmha
from benchmarks.contest import Clock
from benchmarks.suite import Bar, Figures, describe_failure
from benchmarks.timing import Step

OURS, PEER = "fmha", "SDPA"
Attend = Callable[..., torch.Tensor]
FUNCTIONS: dict[str, Attend] = {
    OURS: fmha.scaled_dot_product_attention,
    PEER: F.scaled_dot_product_attention,
}
Tensors = Sequence[torch.Tensor]
# From a contender's name: its results, and its steps by pass, warmed up.
Prepare = Callable[[str], tuple[Tensors, Mapping[str, Step]]]


def error_of(results: Tensors, expected: Tensors) -> float:
    pairs = zip(results, expected, strict=True)
    return torch.stack([(a.double() - b).norm() / b.double().norm() for a, b in pairs]).max().item()


def against_sdpa(
    prepare: Prepare, tolerance: float, bar: Bar, clock: Clock, repeats: int
) -> dict[str, Figures]:
    """fmha is timed only if its results are SDPA's, within `tolerance` in the L2 norm."""
    figures, results, steps = {OURS: Figures(bar=bar), PEER: Figures()}, {}, {}
    for name in PEER, OURS:
        try:
            results[name], steps[name] = prepare(name)
        except Exception as refusal:
            return {name: Figures(failure=describe_failure(refusal))}
    figures[OURS].error = error = error_of(results[OURS], results[PEER])
    if not error <= tolerance:
        failure = f"WRONG RESULT: error {error:.2g}, allowed {tolerance:.2g}"
        figures[OURS] = Figures(error=error, failure=failure, wrong=True)
        del steps[OURS]
    timed = {(name, each): step for name in steps for each, step in steps[name].items()}
    for (name, each), time in clock(timed, repeats).items():
        figures[name].times[each] = time
    return figures
