"""A few queries over a long cache, replayed from a CUDA graph."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence

import torch

from benchmarks import caches, timing
from benchmarks.caches import Attend, Cache, CacheShape
from benchmarks.contenders import NO_NVCC
from benchmarks.suite import FORWARD, Bar, Figures, Options, Result, Suite, describe_failure

_RAGGED = (*(256 + i * 2654435761 % 3841 for i in range(60)), 32768, 16384, 12000, 9000)
_LARGE = (4096,) * 64
_PEERS = list(caches.PEERS)
_BASELINE = "fmha bf16"  # The same keys, neither paged nor quantized.

# Each row's cache, and the speed-up wanted of the dispatcher's choice over the fastest of some.
ROWS: dict[str, tuple[CacheShape, float, Sequence[str]]] = {
    "dec-1x2k": (CacheShape((2048,)), 1.1, _PEERS),
    "dec-1x32k": (CacheShape((32768,)), 1.03, _PEERS),
    "dec-8x8k": (CacheShape((8192,) * 8), 0.99, _PEERS),
    "dec-64x4k": (CacheShape(_LARGE), 0.99, _PEERS),
    "dec-mqa-4x32k": (CacheShape((32768,) * 4, heads=16, kv_heads=1), 1.1, _PEERS),
    "dec-ragged-64": (CacheShape(_RAGGED), 1.0, _PEERS),
    "dec-64x4k-paged": (CacheShape(_LARGE, page_size=16), 1 / 1.1, [_BASELINE]),
    "dec-64x4k-fp8": (CacheShape(_LARGE, format="fp8"), 1.6, [_BASELINE]),
    "dec-64x4k-int4": (CacheShape(_LARGE, format="int4"), 2.2, [_BASELINE]),
    # Back to back, a kernel may get ready while the one before it runs. In these rows a tiny
    # PyTorch kernel, whose time counts, comes before each call and prevents that.
    "dec-1x2k-apart": (CacheShape((2048,)), 0, []),
    "dec-1x32k-apart": (CacheShape((32768,)), 0, []),
    "dec-8x8k-16q": (CacheShape((8192,) * 8, queries=16), 0, []),
    "dec-5x7k-d64": (CacheShape((7001,) * 5, heads=12, kv_heads=12, size=64), 0, []),
    "dec-3x9k-d256": (CacheShape((9001,) * 3, heads=16, size=256), 0, []),
}

_GRAPH_BYTES = 2**30  # So many that the launch of the graph itself weighs little.
_TOLERANCE = torch.finfo(torch.bfloat16).eps


def copies_of(shape: CacheShape) -> list[Cache]:
    """One for each call of a graph, so that no call finds anything in L2."""
    return [Cache(shape) for _ in range(max(-(-_GRAPH_BYTES // shape.bytes_read), 2))]


def _after_a_kernel(call: Attend) -> Attend:
    counter = torch.zeros(1, device="cuda")

    def both() -> torch.Tensor:
        counter.add_(1)
        return call()

    return both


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


def _contenders(
    row: str, options: Options
) -> dict[str, tuple[Callable[[Cache], Attend], list[Cache]]]:
    shape, _, rivals = ROWS[row]
    copies = copies_of(shape)
    ours = functools.partial(caches.through_fmha, None)
    entries: dict[str, tuple[Callable[[Cache], Attend], list[Cache]]] = {
        "fmha": (ours, copies),
        "triton_splitk": (functools.partial(caches.through_fmha, "triton_splitk"), copies),
    }
    for name in ("ck_splitk", "ck_decoder") if torch.version.hip else ():
        entries[name] = (functools.partial(caches.through_fmha, name), copies)
    if _BASELINE in rivals:
        plain = dataclasses.replace(shape, format="bf16", page_size=0)
        return entries | {_BASELINE: (ours, copies_of(plain))}
    if NO_NVCC in options.contenders:
        entries[NO_NVCC] = (caches.through_fmha_without_nvcc, copies)
    return entries | {
        name: (caches.PEERS[name], copies) for name in _PEERS if name in options.contenders
    }


def _measure(row: str, options: Options) -> Result:
    shape, speedup, rivals = ROWS[row]
    figures, steps, counts = {}, {}, {}
    held = []  # A graph does not keep its inputs alive.
    for name, (prepare, copies) in _contenders(row, options).items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # SDPA warns once for each backend that it skips.
                calls = [prepare(cache) for cache in copies]
                held.append([*map(_after_a_kernel, calls)] if row.endswith("-apart") else calls)
                graph, out = capture(held[-1])
        except Exception as refusal:
            figures[name] = Figures(failure=describe_failure(refusal))
            continue
        error = copies[0].error(out)
        if error <= _TOLERANCE:
            figures[name] = Figures(error=error, bytes_read=copies[0].shape.bytes_read)
            steps[name], counts[name] = graph.replay, len(copies)
        else:
            failure = f"WRONG RESULT: error {error:.2g}, allowed {_TOLERANCE:.2g}"
            figures[name] = Figures(error=error, failure=failure, wrong=True)
    for name, milliseconds in timing.device_ms(
        steps, options.repeats, flush_by_reading=True
    ).items():
        figures[name].times[FORWARD] = 1e3 * milliseconds / counts[name]
    if rivals:
        figures["fmha"].bar = Bar(speedup, rivals, [FORWARD])
    return Result(row, str(shape), "us", figures)


SUITE = Suite("decoding", list(ROWS), _measure)
