"""The error of FP8 attention against float64, beside FlashAttention-3's, and GPT-2's perplexity."""

from __future__ import annotations

import argparse
import functools
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import fmha
from benchmarks import gpt2, quantized, report
from benchmarks.accuracy import exact_results
from benchmarks.contenders import Calls
from benchmarks.quantized import ON_REQUEST, OURS, PEER, WIDE, Float8Workload
from benchmarks.suite import describe_failure
from benchmarks.workload import Shape

Tensor = torch.Tensor
# By contender, the relative L2 error of the output and, if it has a backward, of dq, dk and dv.
Errors = dict[str, list[float]]

NAMES = (ON_REQUEST, OURS, PEER, WIDE)
MOST_ERROR = {"normal": 1.0, "outliers": 0.5}  # Of a request, times FA3's.
_SHAPES = (
    Shape(1, 4096, 8, 64),
    Shape(1, 4096, 8, 128),
    Shape(1, 4096, 8, 128, causal=True),
    Shape(1, 4096, 8, 256),
)
# Whole rounds of tiles on 132 multiprocessors, so that splitting the keys would gain nothing. It
# would shorten the sums, in which an accumulator that truncates drifts.
_LONG_SHAPES = tuple(Shape(1, 384, 132, 128, keys=2**n, kv_heads=33) for n in (10, 14, 17))
_OUTLIER_SHARE, _OUTLIER_DEVIATION = 0.001, 10  # As in FlashAttention-3's paper.
_WINDOWS = 16


def _add_outliers(workload: Float8Workload) -> None:
    generator = torch.Generator(workload.q.device).manual_seed(1)
    for x in workload.q, workload.k, workload.v:
        is_outlier = torch.empty_like(x).bernoulli_(_OUTLIER_SHARE, generator=generator)
        x += torch.empty_like(x).normal_(0, _OUTLIER_DEVIATION, generator=generator) * is_outlier


def _calls(name: str, workload: Float8Workload) -> Calls:
    return quantized.prepare(name, workload.quantized() if name in (OURS, PEER) else workload)


def errors_of(workload: Float8Workload) -> Errors:
    """Against the original inputs, so the error of quantizing them counts for everyone."""
    exact, errors = exact_results(workload), {}
    for name in NAMES:
        calls = _calls(name, workload)
        results = calls.forward() if name in (OURS, PEER) else calls.training()
        pairs = zip(results, exact, strict=False)
        errors[name] = [((x.detach() - truth).norm() / truth.norm()).item() for x, truth in pairs]
    return errors


def _random_rows(device: str) -> Iterator[tuple[str, str, Errors]]:
    for kind in MOST_ERROR:
        for shape in _SHAPES:
            workload = Float8Workload(shape, device)
            if kind == "outliers":
                _add_outliers(workload)
            yield kind, str(shape), errors_of(workload)
    for mean in 0, 1:
        for shape in _LONG_SHAPES:
            workload = Float8Workload(shape, device)
            workload.v += mean
            # On one group of heads, as the scores of all would not fit in float64.
            errors = {name: [workload.error(_calls(name, workload).forward())] for name in NAMES}
            yield f"long, values of mean {mean}", str(shape), errors


def _workload_of(q: Tensor, k: Tensor, v: Tensor) -> Float8Workload:
    batch, length, heads, size = q.shape
    workload = Float8Workload(Shape(batch, length, heads, size, causal=True), q.device.type)
    workload.q, workload.k, workload.v = (x.contiguous() for x in (q, k, v))
    return workload


def _attend(name: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _calls(name, _workload_of(q, k, v)).forward()[0]


def _model_rows(model: gpt2.Model) -> Iterator[tuple[str, str, Errors]]:
    """Every layer gets the inputs that it has in bfloat16, and a random gradient."""
    workloads = []

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        workloads.append(_workload_of(q, k, v))
        return _attend(WIDE, q, k, v)

    with torch.no_grad():
        model.loss(model.windows[0], attend)
    layers = [errors_of(workload) for workload in workloads]
    by_name = {name: torch.tensor([errors[name] for errors in layers]) for name in NAMES}
    yield "GPT-2", "mean of the layers", {name: x.mean(0).tolist() for name, x in by_name.items()}
    yield "GPT-2", "worst layer", {name: x.amax(0).tolist() for name, x in by_name.items()}


@torch.no_grad()
def perplexities(model: gpt2.Model, windows: Tensor) -> dict[str, float]:
    losses = {
        name: [model.loss(window, functools.partial(_attend, name)) for window in windows]
        for name in NAMES
    }
    return {name: torch.stack(own).mean().exp().item() for name, own in losses.items()}


def is_met(kind: str, errors: Errors) -> bool:
    """An error that is not finite fails on any inputs."""
    ours = [error for name in NAMES if name != PEER for error in errors[name]]
    if not torch.tensor(ours).isfinite().all():
        return False
    return kind not in MOST_ERROR or errors[ON_REQUEST][0] <= MOST_ERROR[kind] * errors[PEER][0]


def _row_lines(kind: str, label: str, errors: Errors) -> Iterator[str]:
    ratio = errors[ON_REQUEST][0] / errors[PEER][0]
    verdict = "met" if is_met(kind, errors) else "MISSED"
    bar = f", bar {MOST_ERROR[kind]:.2f}x: {verdict}" if kind in MOST_ERROR else ""
    yield f"{kind}: {label}"
    for name, own in errors.items():
        line = f"  {name:<14}" + " ".join(f"{error:7.3%}" for error in own)
        yield line + f"  {ratio:.3f}x {PEER}{bar}" * (name == ON_REQUEST)


def _save(path: Path | None, results: Mapping[str, Any]) -> None:
    if path is not None:
        path.write_text(json.dumps(results, indent=1) + "\n")


def run(source: str, path: Path | None, device: str) -> int:
    results: dict[str, Any] = {**report.machine(device), "rows": []}

    def show(rows: Iterator[tuple[str, str, Errors]]) -> None:
        for kind, label, errors in rows:
            print(*_row_lines(kind, label, errors), sep="\n", flush=True)
            results["rows"].append({"kind": kind, "label": label, "errors": errors})
            _save(path, results)  # A model that fails to load loses none of the other rows.

    print("Relative L2 error against float64: the output, dq, dk and dv.")
    print(f"{OURS} and {PEER} get FP8 inputs with one scale for each tensor.")
    with fmha.record() as record:
        show(_random_rows(device))
        model = gpt2.Model(source, torch.bfloat16, device)
        show(_model_rows(model))
        windows = model.windows[:_WINDOWS]
        results |= {"perplexity": perplexities(model, windows), "windows": list(windows.shape)}
    results["record"] = str(record)
    _save(path, results)
    print(f"GPT-2's perplexity on {len(windows)} windows of {windows.shape[1]} tokens:")
    for name, perplexity in results["perplexity"].items():
        print(f"  {name:<14}{perplexity:.3f}")
    print("fmha's forwards were", *quantized.forwards_of(record))
    return int(not all(is_met(row["kind"], row["errors"]) for row in results["rows"]))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy_fp8", description=__doc__)
    gpt2.add_option(parser)
    parser.add_argument("--json", type=Path, help="write every figure here")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        sys.exit("The comparison needs a GPU.")
    try:
        _calls(PEER, Float8Workload(_SHAPES[0])).forward()
    except Exception as error:
        sys.exit(f"{PEER} cannot run FP8; pip install fa3-fwd. {describe_failure(error)}")
    return run(arguments.model, arguments.json, "cuda")


if __name__ == "__main__":
    sys.exit(main())
