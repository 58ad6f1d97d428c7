"""Plans the backward kernels."""

import functools
import math
from typing import Any, NamedTuple

import torch

from fmha._ops.draft import Draft
from fmha._spec.extents import Extents
from fmha._spec.mask import MaskPart
from fmha._spec.problem import Problem, Resources
from fmha.backends._native_launch import launch
from fmha.backends._native_training import (
    MAX_LENGTH,
    bound_limits,
    params_of,
    prepare_inputs,
    sources,
)
from fmha.backends.cutlass import _bias_grad
from fmha.backends.cutlass._machine import Machine, hides_leading_keys
from fmha.backends.cutlass._sm90.tuning import SPACING_STEPS, drain_rounds
from fmha.backends.cutlass._sm90.variants import Variant
from fmha.native._source import symbol

# A split must be long enough to repay its float32 additions and the launches around them.
_MIN_SPLIT_STEPS = 16


class Division(NamedTuple):
    """How the work is divided, and the memory that takes."""

    query_splits: int
    accumulates: bool  # Several blocks add to one key's dK and dV, in float32.
    query_tiles: int
    scratch_bytes: int
    accumulator_bytes: int


def divide(problem: Problem, variant: Variant, multiprocessors: int) -> Division:
    call, deterministic = Extents.of(problem), problem.deterministic
    tile_queries, tile_keys = variant.backward_tuning[:2]
    sequence_tiles = math.ceil(call.max_queries / tile_queries)
    if problem.mask.layout is None:
        query_tiles = call.batch * sequence_tiles
    else:
        query_tiles = call.queries // tile_queries + call.sequences

    # Where key tiles are too few to fill the card, several blocks share the queries of each.
    blocks = call.sequences * call.groups * max(math.ceil(call.max_keys / tile_keys), 1)
    most_splits = min(sequence_tiles, sequence_tiles * call.heads // _MIN_SPLIT_STEPS)
    splits = 1 if deterministic else max(min(multiprocessors // blocks, most_splits), 1)
    accumulates = splits > 1 or MaskPart.GAPPY in problem.mask.parts

    # As in workspace.cuh: float32 dQ, two progress flags, and row terms unless they fit in dq.
    tile_bytes = 4 * (tile_queries * variant.key_dim + 2)
    term_bytes = 12 * tile_queries + 16
    if query_tiles * term_bytes > call.batch * call.queries * call.key_dim * 2:
        tile_bytes += term_bytes
    key_bytes = 4 * call.groups * (call.key_dim + call.value_dim)
    return Division(
        splits,
        accumulates,
        query_tiles,
        call.groups * call.heads * query_tiles * tile_bytes,
        call.batch * call.keys * key_bytes if accumulates else 0,
    )


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    problem, processors = draft.problem, machine.multiprocessors  # With the caller's own bias.
    call, dtype, bias = Extents.of(problem), problem.q.dtype, problem.mask.bias
    division = divide(problem, variant, processors)
    prepare_inputs(draft, variant.scores)

    # Some keys may lie in no block's tile.
    skips_keys = MaskPart.PADDED in problem.mask.parts or hides_leading_keys(problem.mask)
    key_dtype = torch.float32 if division.accumulates else dtype
    draft.allocate("dq", problem.q.shape, dtype)
    for name, x in ("dk", problem.k), ("dv", problem.v):
        draft.allocate(name, x.shape, key_dtype, zeroed=division.accumulates or skips_keys)
    draft.allocate("workspace", [division.scratch_bytes], torch.uint8)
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
    drain_tiles = drain_rounds(problem.mask) * processors
    if problem.deterministic and not head_by_head:
        drain_tiles = _bundle_tiles(problem, variant, processors)
    params = params_of(
        draft,
        processors,
        drain_tiles=drain_tiles,
        deterministic=problem.deterministic,
        query_splits=division.query_splits,
        accumulate_dkv=division.accumulates,
        query_tiles=division.query_tiles,
        head_by_head=head_by_head,
        **fields,
    )
    pointers = {"counters": "counters", **sources(draft)}
    launch(draft, variant.backward_unit(), symbol(), params, pointers)
    if division.accumulates or fields:
        draft.release("workspace")
    draft.finish_as("dk", dtype)
    draft.finish_as("dv", dtype)
    if bias is not None and "grad_key_bias" in draft.operands:
        draft.finish("dbias", functools.partial(torch.Tensor.to, dtype=bias.dtype), "grad_key_bias")
    elif draft.needs_bias_grad:
        _bias_grad.plan(draft, problem, machine)


def cost(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    division = divide(problem, variant, machine.multiprocessors)
    total = division.scratch_bytes + division.accumulator_bytes
    if problem.mask.needs_gradient and not _sums_key_bias(problem, variant):
        total += _bias_grad.workspace_bytes(problem, machine)
    return Resources(workspace_bytes=total)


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
