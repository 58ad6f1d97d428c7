"""Results as text and as JSON."""

from __future__ import annotations

import collections
import dataclasses
import importlib.metadata
import json
import statistics
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.suite import FORWARD, TRAINING, Result

_SECONDS = {"ms": 1e-3, "us": 1e-6}


def machine(device: torch.device | str = "cuda") -> dict[str, Any]:
    versions = {"torch": torch.__version__, "cudnn": torch.backends.cudnn.version()}
    for package in ("fmha", "triton", "xformers", "flash-attn-4"):
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = getattr(sys.modules.get(package), "__version__", None)
    on_gpu = torch.device(device).type == "cuda"
    return {"gpu": torch.cuda.get_device_name(device) if on_gpu else "the CPU", **versions}


def save(path: Path, setting: dict[str, Any], results: Sequence[Result]) -> None:
    """One line for each row."""
    rows = ",\n".join(json.dumps(dataclasses.asdict(result)) for result in results)
    opening = json.dumps({**setting, "results": []}).removesuffix("]}")
    path.write_text(f"{opening}\n{rows}\n]}}\n")


def load(path: Path) -> tuple[dict[str, Any], list[Result]]:
    setting = json.loads(path.read_text())
    return setting, [Result.from_dict(row) for row in setting.pop("results")]


def tflops(result: Result, contender: str, name: str) -> float | None:
    figures = result.figures.get(contender)
    if figures is None or name not in figures.times or name not in result.flops:
        return None
    return result.flops[name] / (figures.times[name] * _SECONDS[result.unit]) / 1e12


def _pair(values: Sequence[float | None], digits: int, width: int) -> str:
    texts = ["-" if value is None else f"{value:.{digits}f}" for value in values]
    return f"{texts[0]:>{width}} / {texts[1]:<{width}}"


def _verdicts(result: Result, contender: str) -> Iterator[str]:
    figures = result.figures[contender]
    if (bar := figures.bar) is None:
        return
    found = {
        name: each for name in bar.passes if (each := result.speedup(contender, bar.peers, name))
    }
    if found:
        speedups = " / ".join(f"{speedup:.2f}x {peer}" for speedup, peer in found.values())
        wanted = " / ".join(dict.fromkeys(f"{bar.wanted(name):.2f}x" for name in found))
        met = all(speedup >= bar.wanted(name) for name, (speedup, _) in found.items())
        yield speedups + f", bar {wanted}: {'met' if met else 'MISSED'}" * (bar.speedup > 0)
    elif bar.peers and bar.speedup:
        yield f"bar {bar.speedup:.2f}x {' or '.join(bar.peers)}: not measured"
    in_ms = {x: t * (_SECONDS[result.unit] / _SECONDS["ms"]) for x, t in figures.times.items()}
    limits = (
        (in_ms.get(FORWARD), bar.most_ms, "ms"),
        (in_ms.get(TRAINING), bar.most_training_ms, "ms with backward"),
        (figures.peak_mib, bar.most_mib, "MiB"),
    )
    for value, most, unit in limits:
        if value is not None and most is not None:
            yield f"bar {most:.4g} {unit}: {'met' if value <= most else 'MISSED'}"


def row_lines(result: Result) -> Iterator[str]:
    yield f"{result.row}: {result.description}"
    width = max(12, *map(len, result.figures))
    for name, figures in result.figures.items():
        if figures.failure is not None:
            yield f"  {name:<{width}} {figures.failure[:120]}"
            continue
        passes = (FORWARD, TRAINING)
        times = _pair([figures.time(each) for each in passes], 3 if result.unit == "ms" else 1, 7)
        cells = [f"  {name:<{width}}", f"{times} {result.unit}"]
        if figures.bytes_read:
            seconds = figures.times[FORWARD] * _SECONDS[result.unit]
            cells.append(f"{figures.bytes_read / seconds / 1e12:.2f} TB/s")
        if result.flops:
            rates = [tflops(result, name, each) for each in passes]
            cells.append(f"{_pair(rates, 0 if (rates[0] or 0) >= 10 else 2, 4)} TFLOP/s")
        if figures.peak_mib is not None:
            cells.append(f"{figures.peak_mib:5.0f} MiB")
        yield "  ".join([*cells, *_verdicts(result, name)]).rstrip()


def summary_lines(results: Sequence[Result]) -> Iterator[str]:
    """Geometric means, for the bars that ask for one."""
    speedups = collections.defaultdict(list)
    for result in results:
        for contender, figures in result.figures.items():
            bar = figures.bar
            if bar is None or bar.mean_speedup is None:
                continue
            for name in bar.passes:
                if found := result.speedup(contender, bar.peers, name):
                    speedups[contender, name, bar.mean_speedup].append(found[0])
    for (contender, name, wanted), values in speedups.items():
        mean = statistics.geometric_mean(values)
        verdict = "met" if mean >= wanted else "MISSED"
        yield (
            f"{contender}, {name}: geometric mean {mean:.3f}x the best peer on {len(values)} rows "
            f"(lowest {min(values):.2f}x), bar {wanted:.2f}x: {verdict}"
        )
