"""A few queries over a long cache, replayed from a CUDA graph."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch

from benchmarks import caches, replays
from benchmarks.caches import Attend, Cache, CacheShape
from benchmarks.contenders import NO_NVCC
from benchmarks.suite import FORWARD, Bar, Options, Result, Suite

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


def copies_of(shape: CacheShape) -> list[Cache]:
    return [Cache(shape) for _ in range(replays.copies_needed(shape.bytes_read))]


def _after_a_kernel(prepare: Callable[[Cache], Attend], cache: Cache) -> Attend:
    call, counter = prepare(cache), torch.zeros(1, device="cuda")

    def both() -> torch.Tensor:
        counter.add_(1)
        return call()

    return both


def _contenders(row: str, options: Options) -> dict[str, replays.Entrant]:
    shape, _, rivals = ROWS[row]
    copies = copies_of(shape)
    ours = functools.partial(caches.through_fmha, None)
    entries: dict[str, replays.Entrant] = {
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
    entrants = _contenders(row, options)
    if row.endswith("-apart"):
        for name, (prepare, copies) in entrants.items():
            entrants[name] = functools.partial(_after_a_kernel, prepare), copies
    figures = replays.measure(entrants, options.repeats)
    if rivals:
        figures["fmha"].bar = Bar(speedup, rivals, [FORWARD])
    return Result(row, str(shape), "us", figures)


SUITE = Suite("decoding", list(ROWS), _measure)
