"""Plans the backward kernels."""

import math
from typing import NamedTuple

import torch

from fmha._ops.draft import Draft
from fmha._spec import cost
from fmha._spec.cost import Estimate, Traffic, Walk
from fmha._spec.extents import Extents
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha.backends._division import Rates, estimate_of
from fmha.backends._native_functions import arguments_of
from fmha.backends._native_launch import launch
from fmha.backends._native_training import bound_limits, params_of, prepare_inputs, sources
from fmha.backends.cutlass import _bias_grad
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm80.tuning import WideTuning
from fmha.backends.cutlass._sm80.variants import Variant
from fmha.native._source import symbol

# A split must be long enough to repay its float32 additions and the launches around them.
_MIN_SPLIT_ROWS = 512
# Under a causal mask the longest tile is twice the mean, and a few rounds of blocks even that out.
_CAUSAL_ROUNDS = 4
_RATES = Rates(speed=0.66, start=1.4, set_up=17.5, alone=1.1)
_ROW_TERMS_BYTES = 16


class Division(NamedTuple):
    """How the work is divided, and the memory that takes. c_api/plan.cuh has the same rules."""

    query_splits: int
    key_splits: int
    accumulates: bool  # Several blocks add to one key's dK and dV, in float32.
    query_sum_bytes: int
    workspace_bytes: int  # All of it: those sums, the row terms and the float32 gradients.


def divide(problem: Problem, variant: Variant) -> Division:
    call, tuning = Extents.of(problem), variant.backward_tuning
    deterministic = problem.deterministic
    heads, rows = call.groups * call.heads, call.batch * call.queries

    def splits(blocks: int, walked: int) -> int:
        """Where tiles are too few to fill the card, several blocks share the walk of each."""
        rounds = _CAUSAL_ROUNDS if (call.window_left < 0) != (call.window_right < 0) else 1
        idle = rounds * variant.machine.multiprocessors // (call.sequences * max(blocks, 1))
        return 1 if deterministic else max(min(idle, walked // _MIN_SPLIT_ROWS), 1)

    if isinstance(tuning, WideTuning):
        slices = math.ceil(call.key_dim / tuning.slice)
        key_tiles = slices * math.ceil(call.max_keys / tuning.owned)
        key_splits = splits(
            heads * slices * math.ceil(call.max_queries / tuning.owned), call.max_keys
        )
        query_sums = 0
    else:
        key_tiles, key_splits = math.ceil(call.max_keys / tuning.tile_keys), 1
        query_sums = 0 if deterministic else heads * rows * variant.key_dim
    query_splits = splits(call.groups * key_tiles, call.max_queries * min(call.heads, 4))
    accumulates = query_splits > 1 or MaskPart.GAPPY in problem.mask.parts

    total = 4 * query_sums + heads * rows * _ROW_TERMS_BYTES
    if problem.q.dtype != torch.float32:  # Else they are the results themselves.
        total += 4 * heads * rows * call.key_dim * (key_splits > 1)
        key_values = call.batch * call.keys * call.groups * (call.key_dim + call.value_dim)
        total += 4 * key_values * accumulates
    return Division(query_splits, key_splits, accumulates, 4 * query_sums, total)


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    problem = draft.problem  # With the caller's own bias.
    dtype, parts, division = problem.q.dtype, problem.mask.parts, divide(problem, variant)
    prepare_inputs(draft, variant.scores)

    has_padding = MaskPart.PADDED in parts  # Which no block visits.
    for name, x, is_summed, is_skipped in (
        ("dq", problem.q, division.key_splits > 1, False),
        ("dk", problem.k, division.accumulates, has_padding),
        ("dv", problem.v, division.accumulates, has_padding),
    ):
        kind = torch.float32 if is_summed else dtype
        draft.allocate(name, x.shape, kind, zeroed=is_summed or is_skipped)
    row_terms = *draft.operands["lse"].shape, _ROW_TERMS_BYTES // 4
    draft.allocate("row_terms", row_terms, torch.float32)
    draft.allocate("workspace", [division.query_sum_bytes], torch.uint8)
    is_bounded = MaskPart.GAPPY in parts or draft.needs_bias_grad
    params = params_of(
        draft,
        machine.multiprocessors,
        query_splits=division.query_splits,
        key_splits=division.key_splits,
        accumulate_dkv=division.accumulates,
        **bound_limits(Extents.of(problem)) if is_bounded else {},
    )
    unit = variant.backward_unit(problem.deterministic)
    function = arguments_of(draft, variant.function)
    for index in range(len(variant.backward_entries(problem.deterministic))):
        launch(draft, unit, symbol(index), params, sources(draft), function=function)
    draft.release("workspace")
    for name in "dq", "dk", "dv":
        draft.finish_as(name, dtype)
    if draft.needs_bias_grad:
        _bias_grad.plan(draft, problem, machine)


def estimate(problem: Problem, variant: Variant, machine: Machine) -> Estimate:
    call, card, row = Extents.of(problem), machine.card, variant.backward_tuning
    division = divide(problem, variant)
    if isinstance(row, WideTuning):
        queries, keys, columns = row.walked, row.owned, 5 * call.key_dim + 3 * call.value_dim
    else:
        queries, keys, columns = *row[:2], 3 * variant.key_dim + 2 * variant.value_dim
    walk, traffic = (
        Walk.of(call, queries, keys, owns_keys=True),
        Traffic.of(call, problem.q.itemsize),
    )
    pace = _RATES.pace(card, (queries, keys), columns, cost.dtype_speed(problem))
    pace = pace._replace(step=pace.step * call.heads)
    streamed = (5 * traffic.q + 2 * traffic.out) * call.seeing_share + 2 * traffic.kv
    main = estimate_of(walk.tiles * call.groups, walk, division.query_splits, pace, card, streamed)
    row_passes = card.memory(2 * traffic.out + 5 * traffic.q)
    return main.then(row_passes).then(cost.launches(4 * division.accumulates))


def resources(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    total = divide(problem, variant).workspace_bytes
    if problem.mask.needs_gradient:
        total += _bias_grad.workspace_bytes(problem, machine)
    return Resources(workspace_bytes=total)
