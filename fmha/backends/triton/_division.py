"""The tiles for a call, how each kernel divides it, and how long that should take."""

import torch

from fmha._spec import addressing, cost
from fmha._spec.cost import Card, Estimate, Traffic
from fmha._spec.extents import Extents
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.backends._division import Division, Pace, Rates, by_keys, by_queries
from fmha.backends.triton._arguments import MAX_LENGTH
from fmha.backends.triton._tuning import Kind, Tiling, Tuning, tuning_for

MOST_SPLITS = 32  # The merge reads a row of each at once.
_WIDEST_SPLIT = 128  # A wider tile of float32 results outgrows shared memory on its way out.
_MIN_WIDTH = 32  # Narrower heads are padded to this; a variant of their own would gain little.
_PACKS = (1, 2, 4, 8, 16)
_MANY_HEADS = 512  # Of all sequences. For fewer, short tiles would not repay their compile.
_WGMMA_ROWS = 64
_START_ELEMENTS = 64 * 128  # Of the block that `start` was measured for.
_SHORT_TILE_SPEED = 0.4  # Of the usual tiles', on the same instructions.
_FORWARD = Rates(speed=0.65, start=1.0, set_up=8.2, alone=1.55, packing=1.05)
_BACKWARD = Rates(speed=0.6, start=0.76, set_up=6.9, alone=2.3)  # Of each kernel.


def width(size: int) -> int:
    return max(1 << (size - 1).bit_length(), _MIN_WIDTH)


def tuning_of(problem: Problem, target: Target) -> Tuning:
    call = Extents.of(problem)
    widths = width(call.key_dim) + width(call.value_dim)
    is_many = call.sequences * call.groups * call.heads >= _MANY_HEADS
    longest = max(call.max_queries, call.max_keys) if is_many else MAX_LENGTH
    return tuning_for(target, _kind(problem), widths, longest)


def may_pack(problem: Problem) -> bool:
    is_alike = problem.alibi_slopes is None and problem.score_mod is None and not problem.p
    return problem.mask.is_positional and is_alike


def forward(problem: Problem, target: Target) -> Division:
    call, tiling = Extents.of(problem), tuning_of(problem, target).forward
    pace, packs = _pace(problem, target, tiling, 1, 1), _PACKS if may_pack(problem) else (1,)
    traffic = Traffic.of(call, problem.q.itemsize).forward
    return by_queries(call, Card.of(target), pace, traffic, packs, _most_splits(problem))


def backward_queries(problem: Problem, target: Target) -> Division:
    call, tiling = Extents.of(problem), tuning_of(problem, target).backward_queries
    traffic = Traffic.of(call, problem.q.itemsize)
    # In float32 this kernel also adds up each row's weights.
    most = 1 if problem.q.dtype == torch.float32 else _most_splits(problem)
    pace = _pace(problem, target, tiling, 2, 1)
    return by_queries(call, Card.of(target), pace, traffic.backward - traffic.kv, (1,), most)


def backward_keys(problem: Problem, target: Target) -> Division:
    call, tiling = Extents.of(problem), tuning_of(problem, target).backward_keys
    traffic, pace = Traffic.of(call, problem.q.itemsize), _pace(problem, target, tiling, 2, 2)
    return by_keys(call, Card.of(target), pace, traffic.forward + traffic.kv, _most_splits(problem))


def estimate(problem: Problem, target: Target, direction: str) -> Estimate:
    survey = problem.mask.layout is not None
    if direction == "forward":
        return forward(problem, target).estimate.then(cost.launches(survey))
    first, second = backward_queries(problem, target), backward_keys(problem, target)
    sums = 2 * (first.splits > 1) + 4 * (second.splits > 1)
    return first.estimate.then(second.estimate).then(cost.launches(3 * survey + sums))


def _most_splits(problem: Problem) -> int:
    """Each split has a batch entry of results. The survey and a bias's gradient know of none."""
    if problem.mask.layout is not None or problem.mask.needs_gradient:
        return 1
    return MOST_SPLITS if max(problem.q.shape[-1], problem.v.shape[-1]) <= _WIDEST_SPLIT else 1


def _pace(problem: Problem, target: Target, tiling: Tiling, on_keys: int, on_values: int) -> Pace:
    """For a kernel with so many products over the keys' head, and over the values'."""
    card, tile = Card.of(target), (tiling.queries, tiling.keys)
    columns = on_keys * width(problem.q.shape[-1]) + on_values * width(problem.v.shape[-1])
    speed = cost.dtype_speed(problem)
    if problem.q.itemsize == 2 and max(tile) < _WGMMA_ROWS:
        speed = _SHORT_TILE_SPEED
    elif problem.q.itemsize == 2 and target.arch == "sm90":
        speed = card.newest
    rates = _FORWARD if on_keys == 1 else _BACKWARD
    # A block's start is the loads and stores of the rows that it owns.
    owned = tiling.keys if on_values == 2 else tiling.queries
    rates = rates._replace(start=rates.start * owned * columns / _START_ELEMENTS)
    return rates.pace(card, tile, columns, speed)


def _kind(problem: Problem) -> Kind:
    mask = problem.mask
    if problem.q.dtype == torch.float32:
        return Kind.FLOAT32
    if mask.bias is not None and addressing.steps(mask.bias)[3]:
        return Kind.STAGED
    is_plain = may_pack(problem) and mask.layout is None and problem.softcap is None
    return Kind.PLAIN if is_plain else Kind.GENERAL
