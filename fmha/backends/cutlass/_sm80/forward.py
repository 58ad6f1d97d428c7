"""Plans the forward kernel."""

import math

import torch

from fmha._ops.draft import Draft
from fmha._spec import cost
from fmha._spec.cost import Estimate, Traffic
from fmha._spec.extents import Extents
from fmha._spec.problem import Problem, Resources
from fmha.backends._division import (
    MOST_SPLITS,
    Division,
    Rates,
    by_queries,
    piece_bytes,
    piece_rows,
    shares_sparse_mask,
)
from fmha.backends._native_functions import arguments_of
from fmha.backends._native_launch import launch
from fmha.backends._native_training import params_of, prepare_inputs, sources
from fmha.backends.cutlass import _agenda
from fmha.backends.cutlass._agenda import Agenda, Tiling
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm80.tuning import ForwardTuning, WideTuning
from fmha.backends.cutlass._sm80.variants import Variant
from fmha.native._source import symbol

_RATES = Rates(speed=1.0, start=1.9, set_up=8.5, alone=1.6)
_PACKS = 1, 2, 4, 8


def divide(problem: Problem, variant: Variant, machine: Machine) -> Division:
    call, card, row = Extents.of(problem), machine.card, variant.forward_tuning
    if isinstance(row, WideTuning):
        slices = math.ceil(call.value_dim / row.slice)
        tile, columns, warps = (row.owned, row.walked), call.key_dim + row.slice, 1
        # Slices are more works, as groups are.
        tiled = call._replace(groups=call.groups * slices, value_dim=call.value_dim // slices)
    else:
        tile, columns, warps, tiled = row[:2], variant.key_dim + variant.value_dim, row[2], call
    pace = _RATES.pace(card, tile, columns, cost.dtype_speed(problem))
    packs = tuple(x for x in _PACKS if x <= (warps if shares_sparse_mask(problem) else 1))
    return by_queries(
        tiled, card, pace, Traffic.of(call, problem.q.itemsize).forward, packs, MOST_SPLITS
    )


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    if variant.cache:
        agenda = _agenda_of(draft.problem, variant, machine)
        fields, sizes = agenda.fields, agenda.sizes
    else:
        _, packed_heads, splits, *_ = divide(draft.problem, variant, machine)
        rows = piece_rows(draft.problem, splits)
        fields = {"packed_heads": packed_heads, "key_splits": splits, "piece_rows": rows}
        sizes = {"workspace": piece_bytes(draft.problem, rows)} if rows else {}
    prepare_inputs(draft, variant.scores)
    draft.allocate_results(draft.problem.v.shape[-1], any_strides=True)
    for name, size in sizes.items():
        draft.allocate(name, [size], torch.uint8)
    params = params_of(draft, machine.multiprocessors, **fields)
    unit, function = variant.forward_unit(), arguments_of(draft, variant.function)
    launch(draft, unit, symbol(), params, sources(draft), stride_unit=1, function=function)


def resources(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    if variant.cache:
        return Resources(workspace_bytes=_agenda_of(problem, variant, machine).workspace_bytes)
    rows = piece_rows(problem, divide(problem, variant, machine).splits)
    return Resources(workspace_bytes=piece_bytes(problem, rows))


def estimate(problem: Problem, variant: Variant, machine: Machine) -> Estimate:
    if variant.cache:
        return _agenda_of(problem, variant, machine).estimate
    return divide(problem, variant, machine).estimate


def _agenda_of(problem: Problem, variant: Variant, machine: Machine) -> Agenda:
    row, columns = variant.forward_tuning, variant.key_dim + variant.value_dim
    assert isinstance(row, ForwardTuning)
    # Resident blocks share their multiprocessor's speed.
    speed = cost.dtype_speed(problem) / row.resident_blocks
    pace = _RATES._replace(alone=1.0).pace(machine.card, row[:2], columns, speed)
    workers = machine.multiprocessors * row.resident_blocks
    return _agenda.of(
        problem, machine, [Tiling(pace, x, workers) for x in _PACKS if x <= row.warps]
    )
