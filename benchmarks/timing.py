"""Clocks. Each takes all contenders and interleaves them, so that drift touches them alike."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch

from fmha._api import measure

Step = Callable[[], object]
_Key = TypeVar("_Key")

_FLUSH_BYTES = 256 * 2**20  # Several times any L2 cache.
_CYCLES_PER_SECOND = 2e9  # At least the GPU's clock, so that a spin is never too short.
_SPIN_MARGIN, _SPIN_SLACK_SECONDS = 3.0, 3e-4  # A busy host is late by more than a short call.
_HOST_SAMPLES_PER_REPEAT = 2  # Wall-clock time is noisier than device time.
_CALLS_PER_SAMPLE = 30  # Few enough that the launch queue never fills and blocks the host.


def interleaved(steps: Mapping[_Key, Step], repeats: int) -> Iterator[_Key]:
    """Shuffles the order, since a kernel's clock depends on the heat of the one before it."""
    keys, generator = list(steps), random.Random(0)
    for _ in range(repeats):
        yield from generator.sample(keys, len(keys))


def _host_seconds(step: Step, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def device_ms(
    steps: Mapping[_Key, Step], repeats: int, *, flush_by_reading: bool = False
) -> dict[_Key, float]:
    """Median time on the GPU from a cold L2 cache. The steps must have run before.

    The GPU spins while the host queues the step, so host time stays out. A flush by reading leaves
    the step nothing to write back, which counts where memory is its limit.
    """
    flush = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    spins = {
        key: min(_host_seconds(step, 1) for _ in range(2)) * _SPIN_MARGIN + _SPIN_SLACK_SECONDS
        for key, step in steps.items()
    }
    samples: dict[_Key, list[float]] = {key: [] for key in steps}
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for key in interleaved(steps, repeats):
        flush.max() if flush_by_reading else flush.zero_()
        torch.cuda._sleep(int(spins[key] * _CYCLES_PER_SECOND))
        start.record()
        steps[key]()
        end.record()
        end.synchronize()
        samples[key].append(start.elapsed_time(end))
    return {key: statistics.median(times) for key, times in samples.items()}


def host_us(steps: Mapping[_Key, Step], repeats: int) -> dict[_Key, float]:
    """Median wall-clock time for the host to issue a step."""
    samples: dict[_Key, list[float]] = {key: [] for key in steps}
    for key in interleaved(steps, repeats * _HOST_SAMPLES_PER_REPEAT):
        samples[key].append(_host_seconds(steps[key], _CALLS_PER_SAMPLE) * 1e6)
    return {key: statistics.median(times) for key, times in samples.items()}


def host_calls(repeats: int) -> int:
    """How many times `host_us` calls each step."""
    return repeats * _HOST_SAMPLES_PER_REPEAT * _CALLS_PER_SAMPLE


def wall_ms(steps: Mapping[_Key, Step], repeats: int, device: str = "cpu") -> dict[_Key, float]:
    """Median wall-clock time until `device` has finished a step."""
    samples: dict[_Key, list[float]] = {key: [] for key in steps}
    for key in interleaved(steps, repeats):
        samples[key].append(measure.milliseconds(steps[key], torch.device(device), 1))
    return {key: statistics.median(times) for key, times in samples.items()}


def peak_mib(step: Step, device: torch.device | str = "cuda") -> float:
    """The most memory that the step holds at once, its results included."""
    return (measure.peak_bytes(step, torch.device(device)) or 0) / 2**20
