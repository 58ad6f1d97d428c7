"""Plans the backward kernel."""

import torch

from fmha._ops.draft import Draft
from fmha._spec.cost import Estimate
from fmha._spec.extents import Extents
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha.backends._native_functions import arguments_of
from fmha.backends._native_launch import launch
from fmha.backends._native_training import bound_limits, params_of, prepare_inputs, sources
from fmha.backends.cutlass import _bias_grad
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._short_keys.teams import Teams, best_teams
from fmha.backends.cutlass._short_keys.variants import Variant
from fmha.native._source import symbol

_ROW_TERMS = 4  # Floats for each query, which only the kernel for a bias's gradient needs.


def divide(problem: Problem, variant: Variant, machine: Machine) -> Teams | None:
    return best_teams(Extents.of(problem), variant, machine, True, not problem.deterministic)


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    problem, teams = draft.problem, divide(draft.problem, variant, machine)
    assert teams is not None
    dtype, accumulates = problem.q.dtype, _accumulates(problem, teams)
    prepare_inputs(draft, variant.scores)

    draft.allocate("dq", problem.q.shape, dtype)
    zeroed = accumulates or MaskPart.PADDED in problem.mask.parts
    for name, x in ("dk", problem.k), ("dv", problem.v):
        draft.allocate(name, x.shape, torch.float32 if accumulates else dtype, zeroed=zeroed)
    fields = teams.fields()
    if draft.needs_bias_grad:
        draft.allocate("row_terms", (*draft.operands["lse"].shape, _ROW_TERMS), torch.float32)
        fields |= bound_limits(Extents.of(problem))
    params = params_of(draft, machine.multiprocessors, accumulate_dkv=accumulates, **fields)
    unit, function = variant.backward_unit(), arguments_of(draft, variant.function)
    launch(draft, unit, symbol(teams.entry), params, sources(draft), function=function)
    draft.finish_as("dk", dtype)
    draft.finish_as("dv", dtype)
    if draft.needs_bias_grad:
        _bias_grad.plan(draft, problem, machine, is_short=True)


def resources(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    teams = divide(problem, variant, machine)
    assert teams is not None
    total = 4 * (problem.k.numel() + problem.v.numel()) * _accumulates(problem, teams)
    if problem.mask.needs_gradient:
        total += 4 * _ROW_TERMS * problem.q.shape[:-1].numel()
        total += _bias_grad.workspace_bytes(problem, machine, is_short=True)
    return Resources(workspace_bytes=total)


def estimate(problem: Problem, variant: Variant, machine: Machine) -> Estimate | None:
    teams = divide(problem, variant, machine)
    return None if teams is None else teams.estimate


def _accumulates(problem: Problem, teams: Teams) -> bool:
    """Whether several teams add to one key's dK and dV, in float32."""
    return teams.splits > 1 or MaskPart.GAPPY in problem.mask.parts
