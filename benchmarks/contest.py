"""Runs the contenders on one workload: check each, then time them all together."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benchmarks import contenders, timing
from benchmarks.contenders import Calls
from benchmarks.suite import FORWARD, TRAINING, Figures, Options, describe_failure
from benchmarks.timing import Step
from benchmarks.workload import Workload

Clock = Callable[[Mapping[tuple[str, str], Step], int], dict[tuple[str, str], float]]
Prepare = Callable[[str, Any], Calls]  # A contender's calls on a workload.


def _qualify(
    name: str, workload: Workload, passes: Sequence[str], prepare: Prepare
) -> tuple[Figures, dict[str, Step]]:
    """The contender's steps by pass, warmed up; none if it refuses or its result is wrong."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # SDPA warns once for each backend that it skips.
            calls = prepare(name, workload)
            steps = {FORWARD: calls.forward, TRAINING: calls.training}
            error = max(workload.error([*map(calls.to_bmhk, steps[each]())]) for each in passes)
    except Exception as refusal:
        return Figures(failure=describe_failure(refusal)), {}
    if not error <= workload.tolerance:
        failure = f"WRONG RESULT: error {error:.2g}, allowed {workload.tolerance:.2g}"
        return Figures(error=error, failure=failure, wrong=True), {}
    peak = timing.peak_mib(steps[passes[-1]], workload.q.device)
    return Figures(error=error, peak_mib=peak), {each: steps[each] for each in passes}


def run_contest(
    workload: Workload,
    names: Sequence[str],
    options: Options,
    clock: Clock,
    prepare: Prepare = contenders.prepare,
    others: Mapping[str, tuple[str, Workload]] = {},
) -> dict[str, Figures]:
    """`others` are timed in the same turns. Each is a contender with a workload of its own."""
    figures, steps = {}, {}
    for name, entrant in {**{name: (name, workload) for name in names}, **others}.items():
        figures[name], own_steps = _qualify(*entrant, options.passes, prepare)
        steps.update({(name, each): step for each, step in own_steps.items()})
    for (name, each), time in clock(steps, options.repeats).items():
        figures[name].times[each] = time
    return figures
