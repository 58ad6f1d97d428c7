"""Plans the forward kernel."""

import math
from collections.abc import Iterator

import torch

from fmha._ops.draft import Draft
from fmha._spec import addressing
from fmha._spec.cost import Estimate, Traffic
from fmha._spec.extents import Extents
from fmha._spec.problem import Problem, Resources
from fmha.backends._division import (
    MOST_SPLITS,
    Division,
    Pace,
    Rates,
    by_queries,
    piece_bytes,
    piece_rows,
)
from fmha.backends._native_functions import arguments_of
from fmha.backends._native_launch import launch
from fmha.backends._native_training import params_of, prepare_inputs
from fmha.backends.cutlass import _agenda
from fmha.backends.cutlass._agenda import Agenda, Tiling
from fmha.backends.cutlass._caches import has_agenda
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm90.forward import copy_time, has_neighbouring_heads
from fmha.backends.cutlass._sm90.tuning import WARPGROUP_ROWS, drain_rounds
from fmha.backends.cutlass._sm90_wide.variants import VALUE_DIM, Pairing, Variant
from fmha.native._source import symbol

_TILE_KEYS = 64
_RATES = Rates(speed=0.68, start=4.0, set_up=8.0)
_L2_BYTES = 46e3  # That a multiprocessor gets in a microsecond, when all ask.


def divide(problem: Problem, variant: Variant, machine: Machine) -> tuple[Division, Tiling]:
    call, ways = Extents.of(problem), []
    traffic = Traffic.of(call, 2)
    traffic = traffic._replace(kv=traffic.kv * _columns(problem) / (call.key_dim + call.value_dim))
    for tiling in _tilings(problem, variant, machine):
        card, packs = machine.card.for_workers(tiling.workers), (tiling.packed_heads,)
        ways.append(
            (by_queries(call, card, tiling.pace, traffic.forward, packs, MOST_SPLITS), tiling)
        )
    return min(ways, key=lambda way: way[0].estimate.microseconds)


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    prepare_inputs(draft)
    problem, processors = draft.problem, machine.multiprocessors
    draft.allocate_results(problem.v.shape[-1], any_strides=True)
    pointers, drain = {}, drain_rounds(problem.mask)
    if variant.cache:
        agenda = _agenda_of(problem, variant, machine)
        agenda.allocate(draft)
        tiling, fields = agenda.tiling, agenda.fields
    else:
        division, tiling = divide(problem, variant, machine)
        rows, drain = piece_rows(problem, division.splits), drain * division.splits
        fields = {"packed_heads": tiling.packed_heads, "key_splits": division.splits}
        fields["piece_rows"] = rows
        if rows:
            draft.allocate("workspace", [piece_bytes(problem, rows)], torch.uint8)
        # In a CUDA graph, counters cost a launch.
        if problem.mask.layout or _works(problem, tiling) * division.splits > tiling.workers:
            pointers["counters"] = "counters"
    params = params_of(draft, processors, drain_tiles=drain * tiling.workers, **fields)
    unit, function = variant.forward_unit(), arguments_of(draft, variant.function)
    launch(
        draft, unit, symbol(int(tiling.entry)), params, pointers, stride_unit=1, function=function
    )


def resources(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    if variant.cache:
        return Resources(workspace_bytes=_agenda_of(problem, variant, machine).workspace_bytes)
    rows = piece_rows(problem, divide(problem, variant, machine)[0].splits)
    return Resources(workspace_bytes=piece_bytes(problem, rows))


def estimate(problem: Problem, variant: Variant, machine: Machine) -> Estimate:
    if variant.cache:
        return _agenda_of(problem, variant, machine).estimate
    return divide(problem, variant, machine)[0].estimate


def _agenda_of(problem: Problem, variant: Variant, machine: Machine) -> Agenda:
    return _agenda.of(problem, machine, _tilings(problem, variant, machine), _columns(problem))


def _columns(problem: Problem) -> int:
    """That are read for a key. Only a launch can tell a latent value, so this guesses."""
    k, v = problem.k, problem.v
    is_latent = v.shape[-1] < k.shape[-1] and addressing.steps(k) == addressing.steps(v)
    return k.shape[-1] + v.shape[-1] * (not is_latent)


def _tilings(problem: Problem, variant: Variant, machine: Machine) -> Iterator[Tiling]:
    """Of ways that are estimated alike, the earlier is taken."""
    card, heads, columns = machine.card, problem.q.shape[3], _columns(problem)
    alone = _RATES.pace(
        card, (WARPGROUP_ROWS, _TILE_KEYS), variant.key_dim + VALUE_DIM, card.newest
    )
    loading = max(2 * columns * _TILE_KEYS / _L2_BYTES, copy_time(problem, _TILE_KEYS, columns))
    for pairing in _pairings(problem, machine):
        by_rows, by_keys = (1 + (pairing is x) for x in (Pairing.BY_ROWS, Pairing.BY_KEYS))
        step = max(alone.step, loading / by_rows)
        pace = Pace(by_rows * alone.queries, by_keys * alone.keys, step, _RATES)
        most = min(pace.queries, 2 * heads - 1) if has_neighbouring_heads(problem) else 1
        for power in reversed(range(most.bit_length())):
            yield Tiling(pace, 1 << power, card.multiprocessors // (by_rows * by_keys), pairing)


def _pairings(problem: Problem, machine: Machine) -> list[Pairing]:
    """A merge in shared memory delays the next work, so it is for calls that must split anyway.

    Not for a cache: its lengths are uneven, and half as many workers share them less evenly.
    """
    if not machine.has_clusters or machine.multiprocessors < 2:
        return [Pairing.ALONE]
    call = Extents.of(problem)
    tiles = call.groups * max(
        call.batch * call.queries * call.heads / WARPGROUP_ROWS, call.sequences
    )
    must_split = tiles < machine.multiprocessors and not has_agenda(problem)
    return [Pairing.BY_KEYS] * must_split + [Pairing.ALONE, Pairing.BY_ROWS]


def _works(problem: Problem, tiling: Tiling) -> int:
    batch, queries, groups, heads, _ = problem.q.shape
    return (
        batch * groups * math.ceil(queries / tiling.rows) * math.ceil(heads / tiling.packed_heads)
    )
