"""Plans the backward kernels."""

import functools
import math
from typing import Any

import torch

from fmha._ops.draft import Draft
from fmha._spec import cost
from fmha._spec.cost import Estimate, Traffic
from fmha._spec.extents import Extents
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha.backends._division import MOST_SPLITS, Division, Pace, Rates, by_keys
from fmha.backends._native_functions import arguments_of
from fmha.backends._native_launch import launch
from fmha.backends._native_training import (
    MAX_LENGTH,
    ScoreKind,
    bound_limits,
    params_of,
    prepare_inputs,
    sources,
)
from fmha.backends.cutlass import _bias_grad
from fmha.backends.cutlass._machine import Machine, hides_leading_keys
from fmha.backends.cutlass._sm90.tuning import SPACING_STEPS, WARPGROUP_ROWS, drain_rounds
from fmha.backends.cutlass._sm90.variants import Variant
from fmha.native._source import symbol

_MOST_LATE_SPLITS = 8
_KEPT_SHARE, _WORKS_EACH = 0.1, 6  # Of compacted keys; and for each multiprocessor.
_RATES = Rates(speed=1.13, start=1.6, set_up=19.5, turn=0.86, lag=0.12)


def divide(problem: Problem, variant: Variant, machine: Machine) -> Division:
    call, card, (queries, keys, *_) = Extents.of(problem), machine.card, variant.backward_tuning
    columns = 3 * variant.key_dim + 2 * variant.value_dim
    traffic = Traffic.of(call, 2)
    streamed = (3 * traffic.q + traffic.out) * call.seeing_share + 2 * traffic.kv
    pace = _RATES.pace(card, (queries, keys), columns, card.newest)
    division = by_keys(call, card, pace, streamed, 1 if problem.deterministic else MOST_SPLITS)
    if problem.has_compacted_keys and not problem.deterministic:
        return division._replace(
            splits=max(division.splits, _splits_when_compacted(call, pace, card.multiprocessors))
        )
    if division.splits > 1 or problem.deterministic or problem.mask.parts:
        return division
    return division._replace(**_filled_last_round(call, pace, card.multiprocessors))


def _splits_when_compacted(call: Extents, pace: Pace, processors: int) -> int:
    """Only the device knows how many tiles of keys are left, so there are works enough for few."""
    tiles = call.batch * call.groups * math.ceil(call.keys * _KEPT_SHARE / pace.keys)
    return min(
        math.ceil(_WORKS_EACH * processors / tiles),
        _MOST_LATE_SPLITS,
        math.ceil(call.queries / pace.queries),
    )


def _filled_last_round(call: Extents, pace: Pace, processors: int) -> dict[str, Any]:
    """Equal works may leave their last round half empty. Then only the last strands are split."""
    tiles, steps = math.ceil(call.keys / pace.keys), math.ceil(call.queries / pace.queries)
    strands = call.batch * call.groups
    whole = strands * tiles // processors * processors // tiles
    # Their float32 dK and dV lie in dq, beside 16 bytes for each row.
    room = strands * call.heads * call.queries * (2 * call.key_dim - 16)
    if (
        not 0 < whole < strands
        or 4 * (strands - whole) * call.keys * (call.key_dim + call.value_dim) > room
    ):
        return {}
    work = pace.rates.start + steps * call.heads * pace.step
    rounds = math.ceil(whole * tiles / processors)

    def time(splits: int) -> float:
        piece = 2 * pace.rates.start + math.ceil(steps / splits) * call.heads * pace.step
        early = (rounds * processors - whole * tiles) * (work // piece)
        late = max((strands - whole) * tiles * splits - early, 0)
        return rounds * work + math.ceil(late / processors) * piece + 2 * cost.LAUNCH

    splits = min(range(2, _MOST_LATE_SPLITS + 1), key=time)
    is_faster = time(splits) < 0.99 * math.ceil(strands * tiles / processors) * work
    return {"splits": splits, "whole_strands": whole} if is_faster else {}


def estimate(problem: Problem, variant: Variant, machine: Machine) -> Estimate:
    traffic = Traffic.of(Extents.of(problem), 2)
    row_passes = machine.card.memory(2 * traffic.out + 3 * traffic.q)
    return divide(problem, variant, machine).estimate.then(row_passes)


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    problem, processors = draft.problem, machine.multiprocessors  # With the caller's own bias.
    call, dtype, bias = Extents.of(problem), problem.q.dtype, problem.mask.bias
    division = divide(problem, variant, machine)
    splits, accumulates = division.splits, _accumulates(problem, division)
    prepare_inputs(draft, variant.scores)

    # Some keys may lie in no block's tile.
    skips_keys = MaskPart.PADDED in problem.mask.parts or hides_leading_keys(problem.mask)
    draft.allocate("dq", problem.q.shape, dtype)
    for name, x in ("dk", problem.k), ("dv", problem.v):
        draft.allocate(name, x.shape, dtype, zeroed=skips_keys and not accumulates)
    draft.allocate("workspace", [_workspace_bytes(problem, variant, division)], torch.uint8)
    fields: dict[str, Any] = {}
    if bias is not None and draft.needs_bias_grad and _sums_key_bias(problem, variant):
        draft.allocate("grad_key_bias", bias.shape, torch.float32, zeroed=True)
    elif draft.needs_bias_grad:
        fields = bound_limits(call)
    if draft.operands.keys() & {"bias", "dense"}:
        draft.allocate("row_terms", (*draft.operands["lse"].shape, 4), torch.float32)

    # Neighbouring key tiles find each other's queries in the L2 cache if they stay close in time.
    # In a narrow window they are offset by whole tiles, which the group's heads would multiply.
    reaches = call.window_left, call.window_right
    head_by_head = min(reaches) >= 0 and sum(reaches) < call.max_queries // 2
    drain_tiles = drain_rounds(problem.mask) * processors * splits
    if problem.deterministic and not head_by_head:
        drain_tiles = _bundle_tiles(problem, variant, processors)
    aside = _dq_multiprocessors(problem, variant, machine, division) if fields else 0
    params = params_of(
        draft,
        processors,
        drain_tiles=drain_tiles,
        deterministic=problem.deterministic,
        query_splits=splits,
        whole_strands=division.whole_strands,
        accumulate_dkv=accumulates,
        query_tiles=_query_tiles(problem, variant),
        head_by_head=head_by_head,
        dq_multiprocessors=aside,
        **fields,
    )
    pointers = {"counters": "counters", **sources(draft)}
    function = arguments_of(draft, variant.function)
    # Kernels that run side by side must not be given memory that the other has just freed.
    launch_bias_grad = _bias_grad.allocate(draft, problem, machine, aside=aside) if aside else None
    launch(draft, variant.backward_unit(), symbol(), params, pointers, function=function)
    if launch_bias_grad:
        launch_bias_grad()
    elif fields:
        draft.release("workspace")
        _bias_grad.plan(draft, problem, machine)
    elif bias is not None and draft.needs_bias_grad:
        draft.finish("dbias", functools.partial(torch.Tensor.to, dtype=bias.dtype), "grad_key_bias")


def resources(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    division = divide(problem, variant, machine)
    total = _workspace_bytes(problem, variant, division)
    if problem.mask.needs_gradient and not _sums_key_bias(problem, variant):
        aside = _dq_multiprocessors(problem, variant, machine, division)
        total += _bias_grad.workspace_bytes(problem, machine.without(aside))
    return Resources(workspace_bytes=total)


def _dq_multiprocessors(
    problem: Problem, variant: Variant, machine: Machine, division: Division
) -> int:
    """Under a sparse mask, only the device knows how long the bias's gradient will take."""
    is_dense = variant.scores is ScoreKind.STAGED_BIAS and not variant.sparse
    if not is_dense or _accumulates(problem, division):
        return 0
    return _bias_grad.multiprocessors_for_dq(problem, machine)


def _accumulates(problem: Problem, division: Division) -> bool:
    """Whether several blocks add to one key's dK and dV, in float32."""
    return division.splits > 1 or MaskPart.GAPPY in problem.mask.parts


def _query_tiles(problem: Problem, variant: Variant) -> int:
    call, rows = Extents.of(problem), variant.backward_tuning.tile_queries
    if problem.mask.layout is None:
        return call.batch * math.ceil(call.queries / rows)
    return call.queries // rows + call.sequences


def _workspace_bytes(problem: Problem, variant: Variant, division: Division) -> int:
    """As in workspace.cuh: float32 gradients, and two flags for each tile of queries."""
    columns = variant.key_dim
    if variant.backward_tuning.tile_queries == WARPGROUP_ROWS:  # Its halves are whole panels.
        columns += -columns % 32
    words = problem.q.shape[:-1].numel() * columns
    if _accumulates(problem, division) and not division.whole_strands:
        words += problem.k.numel() + problem.v.numel()
    return 4 * (words + 2 * problem.q.shape[2:4].numel() * _query_tiles(problem, variant))


def _sums_key_bias(problem: Problem, variant: Variant) -> bool:
    """Whether the main kernel also gives the bias its gradient, which it adds up in any order."""
    bias = problem.mask.bias
    is_by_key = bias is not None and bias.shape[3:] == (1, problem.k.shape[1])
    return is_by_key and not problem.deterministic and variant.backward_tuning.is_narrow


def _bundle_tiles(problem: Problem, variant: Variant, multiprocessors: int) -> int:
    """Enough key tiles that those of one head start `SPACING_STEPS` apart when heads take turns."""
    call, (tile_queries, tile_keys, *_) = Extents.of(problem), variant.backward_tuning
    steps = call.heads * max(call.max_queries / tile_queries, 1) / (2 if problem.mask.band else 1)
    heads = SPACING_STEPS * multiprocessors / steps
    return min(math.ceil(heads * call.max_keys / tile_keys), MAX_LENGTH)
