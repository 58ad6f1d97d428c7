"""Merging partial results, which should take as long as moving their bytes."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence

import torch

import fmha
from benchmarks import timing
from benchmarks.suite import (
    FORWARD,
    TRAINING,
    Bar,
    Figures,
    Options,
    Result,
    Suite,
    describe_failure,
)
from benchmarks.timing import Step

Tensors = Sequence[torch.Tensor]
Merge = Callable[[Tensors, Tensors], Tensors]

_SHAPE = (1, 8192, 32, 128)
_PARTS = {"merge-2": 2, "merge-8": 8, "merge-128": 128}
_BARS = {"merge-8": Bar(0.326 / 0.235, ["xFormers"], [FORWARD])}
_CHECKED_ROWS = 64  # The last ones. All others must be finite.
_MOST_STEPS_TRAINED = 8  # Autograd keeps several float32 tensors for every step.


def _step_by_step(outs: Tensors, lses: Tensors) -> Tensors:
    out, lse = outs[0].float(), lses[0]
    for part, part_lse in zip(outs[1:], lses[1:], strict=True):
        weight = torch.sigmoid(part_lse - lse).mT[..., None]
        out, lse = torch.lerp(out, part.float(), weight), torch.logaddexp(lse, part_lse)
    return out.to(outs[0].dtype), lse


def _merge_of(library: str) -> Merge:
    return lambda outs, lses: importlib.import_module(library).merge_attentions(outs, lses)


def _steps(
    merge: Merge, outs: Tensors, lses: Tensors, grad: torch.Tensor
) -> dict[str, Callable[[], Tensors]]:
    leaves = [x.detach().requires_grad_() for x in (*outs, *lses)]

    def training() -> Tensors:
        out, lse = merge(leaves[: len(outs)], leaves[len(outs) :])
        return out, lse, *torch.autograd.grad(out, leaves, grad)

    return {FORWARD: lambda: merge(outs, lses), TRAINING: training}


def _sample(x: torch.Tensor) -> torch.Tensor:
    return (x[:, -_CHECKED_ROWS:] if x.ndim == 4 else x[..., -_CHECKED_ROWS:]).detach().double()


def _definition(outs: Tensors, lses: Tensors) -> Tensors:
    stacked = torch.stack(list(lses))
    weights = stacked.softmax(0).mT[..., None]
    return (weights * torch.stack(list(outs))).sum(0), stacked.logsumexp(0)


def _error(results: Tensors, exact: Tensors) -> float:
    errors = [
        ((_sample(result) - expected).norm() / expected.norm()).where(result.isfinite().all(), 1)
        for result, expected in zip(results, exact, strict=False)
    ]
    return torch.stack(errors).max().item()


def _measure(row: str, options: Options) -> Result:
    count, (batch, rows, heads, _) = _PARTS[row], _SHAPE
    torch.manual_seed(0)
    grad, *outs = (
        torch.randn(_SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(count + 1)
    )
    lses = [torch.randn(batch, heads, rows, device="cuda") for _ in range(count)]
    samples = [*map(_sample, outs)], [*map(_sample, lses)], _sample(grad)
    exact = _steps(_definition, *samples)[TRAINING]()
    tolerance = torch.finfo(grad.dtype).eps
    moved = (count + 1) * (grad.nbytes + lses[0].nbytes)

    contenders: dict[str, tuple[Merge, bool]] = {  # Each with whether it has a backward.
        "fmha": (_merge_of(fmha.__name__), True),
        "xFormers": (_merge_of("xformers.ops.fmha"), False),
        "step by step": (_step_by_step, count <= _MOST_STEPS_TRAINED),
    }
    figures: dict[str, Figures] = {}
    steps: dict[tuple[str, str], Step] = {}
    for name, (merge, trains) in contenders.items():
        own = _steps(merge, outs, lses, grad)
        passes = [each for each in options.passes if trains or each == FORWARD]
        try:
            error = max(_error(own[each](), exact) for each in passes)
        except Exception as refusal:
            figures[name] = Figures(failure=describe_failure(refusal))
            continue
        if error <= tolerance:
            figures[name] = Figures(error=error, bytes_read=moved)
            steps.update({(name, each): own[each] for each in passes})
        else:
            failure = f"WRONG RESULT: error {error:.2g}, allowed {tolerance:.2g}"
            figures[name] = Figures(error=error, failure=failure, wrong=True)
    source = torch.randn(moved // 8, device="cuda")
    figures["copy"], steps["copy", FORWARD] = Figures(bytes_read=moved), source.clone
    for (name, each), time in timing.device_ms(steps, options.repeats).items():
        figures[name].times[each] = time
    figures["fmha"].bar = _BARS.get(row)
    return Result(row, f"{count} bfloat16 parts of {list(_SHAPE)}", "ms", figures)


SUITE = Suite("merge", list(_PARTS), _measure)
