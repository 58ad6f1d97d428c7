"""Plans the forward kernel."""

from fmha._ops.draft import Draft
from fmha._spec.cost import Estimate
from fmha._spec.extents import Extents, longest_alike
from fmha._spec.problem import Problem, Resources
from fmha.backends._native_functions import arguments_of
from fmha.backends._native_launch import launch
from fmha.backends._native_training import params_of, prepare_inputs, sources
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._short_keys.teams import Teams, best_teams
from fmha.backends.cutlass._short_keys.variants import Variant
from fmha.native._source import symbol


def divide(problem: Problem, variant: Variant, machine: Machine) -> Teams | None:
    return best_teams(Extents.of(problem), variant, machine, False, True)


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    teams, keys = divide(draft.problem, variant, machine), draft.problem.k.shape[1]
    assert teams is not None
    prepare_inputs(draft, variant.scores)
    draft.allocate_results(draft.problem.v.shape[-1], any_strides=True)
    params = params_of(draft, machine.multiprocessors, **teams.fields())
    # A cache that outgrows the teams deserves a new plan.
    follows = 1 if longest_alike(keys) <= teams.keys else None
    unit, entry = variant.forward_unit(), symbol(teams.entry)
    function = arguments_of(draft, variant.function)
    launch(draft, unit, entry, params, sources(draft), stride_unit=follows, function=function)


def resources(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    return Resources()


def estimate(problem: Problem, variant: Variant, machine: Machine) -> Estimate | None:
    teams = divide(problem, variant, machine)
    return None if teams is None else teams.estimate
