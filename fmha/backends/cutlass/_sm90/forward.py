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
    shares_sparse_mask,
    with_last_round_filled,
)
from fmha.backends._native_functions import arguments_of
from fmha.backends._native_launch import launch
from fmha.backends._native_training import (
    ScoreKind,
    params_of,
    prepare_inputs,
    sources,
)
from fmha.backends.cutlass import _agenda
from fmha.backends.cutlass._agenda import Tiling
from fmha.backends.cutlass._caches import shared_prefix
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm90.tuning import WARP_ROWS, ForwardTuning, drain_rounds
from fmha.backends.cutlass._sm90.variants import Variant
from fmha.native._source import symbol

_RATES = Rates(speed=1.01, start=1.0, set_up=10.2, least=1.5, idle=0.77)
# The code is unrolled over a tile's keys. From so many on, it takes a call longer to fetch it.
_LONG_CODE_KEYS, _LONG_CODE_RATES = 128, _RATES._replace(set_up=11.4)
_COPY = 0.03  # Microseconds that TMA takes for one, however small.
_SHORT_WORKS = 1.1  # What a single stage of queries costs them. A shared prefix leaves many.


def divide(problem: Problem, variant: Variant, machine: Machine) -> tuple[Division, int]:
    """The fastest way, and the index of its tuning."""
    rows = enumerate(variant.forward_tunings)
    return min((_divide_for(problem, variant, row, machine), index) for index, row in rows)


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    scale, processors = draft.problem.scale, machine.multiprocessors
    if _moves_sign(draft.problem, variant):
        # The kernel takes the maximum before it scales. Moving the sign into q is exact.
        draft.prepare("q", torch.neg if scale else lambda q: q * 0)
    if variant.key_mask and "dense" in draft.operands:  # That saves the launch which makes bits.
        draft.derive(lambda dense: {"key_mask": dense}, "dense")
    prepare_inputs(draft, variant.scores)
    problem = draft.problem
    draft.allocate_results(problem.v.shape[-1], any_strides=True)
    pointers, drain = sources(draft), drain_rounds(problem.mask) * processors
    if variant.cache:
        agenda = _agenda.of(problem, machine, _tilings(problem, variant, machine))
        agenda.allocate(draft)
        row, fields = agenda.tiling.entry, agenda.fields
    else:
        (_, packed_heads, splits, _, split_queries), row = divide(problem, variant, machine)
        if rows := piece_rows(problem, splits, split_queries):
            draft.allocate("workspace", [piece_bytes(problem, rows)], torch.uint8)
        fields = {"packed_heads": packed_heads, "key_splits": splits, "piece_rows": rows}
        fields["split_queries"] = split_queries
        pointers["counters"], drain = "counters", drain * splits
    params = params_of(draft, processors, scale=abs(scale) or 1.0, drain_tiles=drain, **fields)
    unit, function = variant.forward_unit(), arguments_of(draft, variant.function)
    launch(draft, unit, symbol(row), params, pointers, stride_unit=1, function=function)


def resources(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    copies = ("query (the scale is not positive)",) * _moves_sign(problem, variant)
    if variant.cache:
        agenda = _agenda.of(problem, machine, _tilings(problem, variant, machine))
        return Resources(copies, agenda.workspace_bytes)
    way = divide(problem, variant, machine)[0]
    rows = piece_rows(problem, way.splits, way.split_queries)
    return Resources(copies, piece_bytes(problem, rows))


def estimate(problem: Problem, variant: Variant, machine: Machine) -> Estimate:
    if variant.cache:
        return _agenda.of(problem, machine, _tilings(problem, variant, machine)).estimate
    return divide(problem, variant, machine)[0].estimate


def copy_time(problem: Problem, tile_keys: int, columns: int) -> float:
    """For a step over pages, whose tiles come in runs of rows and in panels of columns."""
    page_size = problem.mask.layout.page_size if problem.mask.layout else 0
    return tile_keys // math.gcd(page_size, tile_keys) * math.ceil(columns / 64) * _COPY


def has_neighbouring_heads(problem: Problem) -> bool:
    """One copy by TMA takes only heads that are neighbours on its axis."""
    _, _, group, head, _ = addressing.steps(problem.q)
    return head > 0 and group % head == 0


def _moves_sign(problem: Problem, variant: Variant) -> bool:
    return problem.scale <= 0 and variant.function is None


def _pace(problem: Problem, variant: Variant, row: ForwardTuning, machine: Machine) -> Pace:
    card, columns = machine.card, variant.key_dim + variant.value_dim
    rates = _LONG_CODE_RATES if row.tile_keys >= _LONG_CODE_KEYS else _RATES
    pace = rates.pace(card, (row.tile_queries, row.tile_keys), columns, card.newest / row.cost)
    return pace._replace(step=max(pace.step, copy_time(problem, row.tile_keys, columns)))


def _packs(problem: Problem, variant: Variant, row: ForwardTuning) -> tuple[int, ...]:
    """Of ways that are estimated alike, the most packed is about 2% faster, so it comes first."""
    warps = row.tile_queries // WARP_ROWS if _may_pack(problem, variant) else 1
    return tuple(count for count in range(warps, 0, -1) if warps % count == 0)


def _divide_for(
    problem: Problem, variant: Variant, row: ForwardTuning, machine: Machine
) -> Division:
    call, pace = Extents.of(problem), _pace(problem, variant, row, machine)
    traffic, packs = Traffic.of(call, 2).forward, _packs(problem, variant, row)
    way = by_queries(call, machine.card, pace, traffic, packs, MOST_SPLITS)
    return way if problem.mask.parts else with_last_round_filled(way, call, machine.card, pace)


def _tilings(problem: Problem, variant: Variant, machine: Machine) -> Iterator[Tiling]:
    for index, row in enumerate(variant.forward_tunings):
        pace = _pace(problem, variant, row, machine)
        if row.query_stages == 1 and shared_prefix(problem) and not machine.forced_splits:
            pace = pace._replace(step=pace.step * _SHORT_WORKS)
        for pack in _packs(problem, variant, row):
            yield Tiling(pace, pack, machine.multiprocessors, index)


def _may_pack(problem: Problem, variant: Variant) -> bool:
    """A bias that comes by TMA is for one head."""
    is_staged = variant.scores is ScoreKind.STAGED_BIAS
    return has_neighbouring_heads(problem) and not is_staged and shares_sparse_mask(problem)
