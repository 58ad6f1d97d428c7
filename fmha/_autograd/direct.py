"""Runs a route whose ops implement `run`. Every microsecond here is paid by every call."""

from __future__ import annotations

import torch

from fmha._core import execution
from fmha._core.inputs import ScaleShift, lse_dtype, with_scale_shift, with_slopes
from fmha._core.mask import MaskSpec
from fmha._core.problem import BackwardInputs, Problem, ProblemGradients
from fmha._core.sinks import add_sinks
from fmha.dispatch._routes import Route

Tensor = torch.Tensor


def problem_of(
    route: Route,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: MaskSpec,
    seed: Tensor | None,
    slopes: Tensor | None = None,
) -> Problem:
    geometry = route.geometry
    problem = Problem(
        geometry.lower_query(query),
        geometry.lower_key(key),
        geometry.lower_key(value),
        geometry.lower_mask(mask),
        route.scale,
        route.p,
        seed,
        route.kernel_dtype,
        route.deterministic,
        route.softcap,
    )
    return problem if slopes is None else with_slopes(problem, slopes)


def _needs_guard(route: Route) -> bool:
    return torch._C._is_any_autocast_enabled() or (
        route.device_index is not None and route.device_index != torch.cuda.current_device()
    )


def forward(
    route: Route,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: MaskSpec,
    seed: Tensor | None,
    scale_shift: ScaleShift | None = None,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
    wants_lse: bool = True,
) -> tuple[Tensor, Tensor]:
    """The output and LSE in the problem's form."""
    problem = problem_of(route, query, key, value, mask, seed, slopes)
    if scale_shift is not None:
        problem = with_scale_shift(problem, route.geometry, scale_shift)
    if sinks is None:
        if not wants_lse and route.forward._MAY_SKIP_LSE:
            problem = problem._replace(wants_lse=False)
        return _run_forward(route, problem)
    if route.forward.FUSES_SINKS and not route.geometry.is_empty:
        sinks = sinks.float().contiguous().view(problem.q.shape[2:4])
        return _run_forward(route, problem._replace(sinks=sinks))
    if route.forward.SUPPORTS_OUTPUT_DTYPE:  # So that the output is rounded once.
        problem = problem._replace(out_dtype=lse_dtype(query.dtype))
    return add_sinks(*_run_forward(route, problem), sinks, route.kernel_dtype)


def _run_forward(route: Route, problem: Problem) -> tuple[Tensor, Tensor]:
    op, trains = route.forward, route.backward is not None
    if not (route.geometry.is_empty or _needs_guard(route)):
        return op.run(problem, trains)
    with torch._C._DisableAutocast(), execution.on_device(problem.q.device):
        return execution.run_forward(op, route.geometry, problem, trains)


def backward(
    route: Route,
    tensors: tuple[Tensor, Tensor, Tensor],
    mask: MaskSpec,
    seed: Tensor | None,
    saved: BackwardInputs,
    slopes: Tensor | None = None,
) -> ProblemGradients:
    """Gradients in the caller's rank; `saved` is in the problem's form."""
    assert route.backward is not None
    problem = problem_of(route, *tensors, mask, seed, slopes)
    arguments = (route.backward, route.geometry, problem, saved, mask.bias)
    if not _needs_guard(route):
        return execution.run_backward(*arguments)
    with torch._C._DisableAutocast(), execution.on_device(problem.q.device):
        return execution.run_backward(*arguments)
