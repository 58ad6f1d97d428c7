"""The time and the peak memory of a function."""

import itertools
import statistics
import time
import warnings
from collections.abc import Callable

import torch
from torch.autograd import profiler_legacy

_ENOUGH_SECONDS = 1.0


def milliseconds(run: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median wall-clock time of `run`, including the device's work."""
    samples: list[float] = []
    while len(samples) < repeats and sum(samples) < _ENOUGH_SECONDS:
        _synchronize(device)
        start = time.perf_counter()
        run()
        _synchronize(device)
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e3


def peak_bytes(run: Callable[[], object], device: torch.device) -> int | None:
    """The most that torch allocates during `run`; None where that cannot be measured."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    # The CPU allocator keeps no statistics, but it reports to the profiler if that is free.
    if device.type != "cpu" or torch.autograd._profiler_enabled():
        return None
    # The legacy profiler, because the current one writes to stderr as it starts and stops.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        config = profiler_legacy.profile(profile_memory=True).config()
    torch.autograd._enable_profiler_legacy(config)
    try:
        run()
    finally:
        threads = torch.autograd._disable_profiler_legacy()
    sizes = (event.cpu_memory_usage() for events in threads for event in events)
    return max(itertools.accumulate(sizes, initial=0))


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def l2_error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """As a share of the norm of `expected`, which is float64. Infinite if either holds NaN."""
    error = (found.double() - expected).norm()
    return float((error / expected.norm()).nan_to_num(torch.inf, torch.inf)) if error else 0.0
