"""Plans the forward kernel."""

import math

import torch

from fmha._ops.draft import Draft
from fmha._spec.extents import Extents
from fmha._spec.problem import Problem, Resources
from fmha.backends._native_launch import launch
from fmha.backends._native_training import params_of, prepare_inputs, sources
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm90.tuning import ForwardTuning, drain_rounds
from fmha.backends.cutlass._sm90.variants import Variant
from fmha.native._source import symbol

# Starting and finishing a tile of queries takes about as long as this many keys.
_TILE_OVERHEAD_KEYS = 64


def plan(draft: Draft, variant: Variant, machine: Machine) -> None:
    scale, processors = draft.problem.scale, machine.multiprocessors
    if scale <= 0:
        # The kernel takes the maximum before it scales. Moving the sign into q is exact.
        draft.prepare("q", torch.neg if scale else lambda q: q * 0)
    prepare_inputs(draft, variant.scores)
    problem = draft.problem
    draft.allocate_results(problem.v.shape[-1], any_strides=True)
    drain_tiles = drain_rounds(problem.mask) * processors
    params = params_of(draft, processors, scale=abs(scale) or 1.0, drain_tiles=drain_tiles)
    times = [_estimate_time(problem, row, processors) for row in variant.forward_tunings]
    best, pointers = symbol(times.index(min(times))), {"counters": "counters", **sources(draft)}
    launch(draft, variant.forward_unit(), best, params, pointers, stride_unit=1)


def cost(problem: Problem, variant: Variant, machine: Machine) -> Resources:
    return Resources(("query (the scale is not positive)",) * (problem.scale <= 0))


def _estimate_time(problem: Problem, tuning: ForwardTuning, multiprocessors: int) -> float:
    """In scores for one multiprocessor, counting those that the tiles waste."""
    call, (layout, band, *_) = Extents.of(problem), problem.mask
    queries = call.queries if layout is None else math.ceil(call.queries / call.sequences)
    keys: float = math.ceil(call.typical_keys / tuning.tile_keys) * tuning.tile_keys
    tiles = call.sequences * call.groups * call.heads * math.ceil(queries / tuning.tile_queries)
    rounds: float = math.ceil(tiles / multiprocessors)
    if band is not None:
        # Unequal tiles even out, and each edge of the band wastes half a tile of queries.
        rounds = max(tiles / multiprocessors, 1)
        edge = tuning.tile_queries / 2
        reaches = (band.left, band.right)
        keys = min(keys, sum(call.typical_keys / 2 if x is None else x + edge for x in reaches))
    return rounds * tuning.tile_queries * (keys + _TILE_OVERHEAD_KEYS) * tuning.cost
