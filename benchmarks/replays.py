"""Times calls on a cache, alone or from a CUDA graph, with nothing of it in L2."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from benchmarks import timing
from benchmarks.caches import Attend
from benchmarks.suite import FORWARD, Figures, describe_failure

# What makes a contender's call, and a copy of the inputs for each call of its graph. A copy has
# `error(out)` and `shape.bytes_read`.
Entrant = tuple[Callable[[Any], Attend], Sequence[Any]]

TOLERANCE = torch.finfo(torch.bfloat16).eps
_GRAPH_BYTES = 2**30  # So many that the launch of the graph itself weighs little.


def copies_needed(bytes_read: int) -> int:
    """One for each call of a graph, so that no call finds anything in L2."""
    return max(-(-_GRAPH_BYTES // bytes_read), 2)


def capture(calls: Sequence[Attend]) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """A graph that goes through the calls in turn, and its first output."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        calls[0]()
        stream.synchronize()
        graph.capture_begin()
        try:
            outputs = [call() for call in calls]
        finally:
            graph.capture_end()
    graph.replay()
    return graph, outputs[0]


def _step(calls: Sequence[Attend]) -> tuple[timing.Step, torch.Tensor]:
    if len(calls) == 1:
        return calls[0], calls[0]()
    graph, out = capture(calls)
    return graph.replay, out


def measure(
    entrants: Mapping[str, Entrant], repeats: int, tolerance: float = TOLERANCE
) -> dict[str, Figures]:
    """Microseconds a call, for each contender that runs and is right.

    Several copies are replayed from a graph. A single one is timed as any other call is.
    """
    figures, steps = {}, {}
    held = []  # A graph does not keep its inputs alive.
    for name, (prepare, copies) in entrants.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA warns once for each backend that it skips.
                held.append([prepare(copy) for copy in copies])
                step, out = _step(held[-1])
        except Exception as refusal:
            figures[name] = Figures(failure=describe_failure(refusal))
            continue
        error = copies[0].error(out)
        if error <= tolerance:
            figures[name] = Figures(error=error, bytes_read=copies[0].shape.bytes_read)
            steps[name] = step
        else:
            failure = f"WRONG RESULT: error {error:.2g}, allowed {tolerance:.2g}"
            figures[name] = Figures(error=error, failure=failure, wrong=True)
    in_graphs = any(len(calls) > 1 for calls in held)
    for name, milliseconds in timing.device_ms(steps, repeats, flush_by_reading=in_graphs).items():
        figures[name].times[FORWARD] = 1e3 * milliseconds / len(entrants[name][1])
    return figures
