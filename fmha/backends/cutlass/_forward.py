"""Plans and launches the forward kernel."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

import torch

from fmha._core.problem import Problem
from fmha.backends._native_training._alignment import readable
from fmha.backends._native_training._extras import Fields, extras_of
from fmha.backends._native_training._params import Signature, mask_addresses, problem_struct
from fmha.backends.cutlass._tuning import ForwardTuning, drain_rounds
from fmha.backends.cutlass._variants import Variant, symbol
from fmha.native import _load
from fmha.native._streams import current_stream, work_counters

if TYPE_CHECKING:
    from fmha.native._launcher import Kernel

# Starting and finishing a tile of queries takes about as long as this many keys.
_TILE_OVERHEAD_KEYS = 64


def forward(problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
    if problem.scale <= 0:
        # The kernel takes the maximum before it scales. Moving the sign into q is exact.
        signed = -problem.q if problem.scale else problem.q * 0
        problem = problem._replace(q=signed, scale=-problem.scale or 1.0)
    q, q_strides = readable(problem.q)
    k, k_strides = readable(problem.k)
    v, v_strides = readable(problem.v)
    call = Signature.of(problem)
    device = q.get_device()
    out_dtype = problem.out_dtype
    extras = extras_of(problem, Variant.of(call).scores)
    strides = (q_strides, k_strides, v_strides)
    kernel, params = _plan(call, device, strides, extras.fields, out_dtype, needs_gradient)

    batch, queries, groups, heads = call[:4]
    out = q.new_empty((batch, queries, groups, heads, call.value_dim), dtype=out_dtype)
    lse = q.new_empty((batch, groups, heads, queries), dtype=torch.float32)
    stream = current_stream(device)
    counters = work_counters(device, stream)
    tensors = (q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr(), lse.data_ptr())
    addresses = (*tensors, *mask_addresses(problem), *extras.addresses, counters.data_ptr())
    kernel.launch(params, addresses, stream)
    return out, lse


@functools.lru_cache(maxsize=1024)
def _plan(
    call: Signature,
    device: int,
    strides: tuple[tuple[int, ...], ...],
    extras: Fields,
    out_dtype: torch.dtype,
    needs_gradient: bool,
) -> tuple[Kernel, bytes]:
    variant = Variant.of(call)
    if needs_gradient:
        _load.build_in_background(variant.backward_unit)
    q, k, v = strides
    params = problem_struct(call, device, extras, q=q, k=k, v=v)
    params.out_is_float32 = out_dtype == torch.float32
    rounds = drain_rounds(call.band is not None, params.range_count > 0)
    params.drain_tiles = rounds * params.multiprocessors
    times = [_estimate_time(call, row, params.multiprocessors) for row in variant.forward_tunings]
    return _load.load(variant.forward_unit, symbol(times.index(min(times)))), bytes(params)


def _estimate_time(call: Signature, tuning: ForwardTuning, multiprocessors: int) -> float:
    """In scores for one multiprocessor, counting those that the tiles waste."""
    queries = call.queries if call.layout is None else math.ceil(call.queries / call.sequences)
    keys: float = math.ceil(call.max_keys / tuning.tile_keys) * tuning.tile_keys
    tiles = call.sequences * call.groups * call.heads * math.ceil(queries / tuning.tile_queries)
    rounds: float = math.ceil(tiles / multiprocessors)
    if call.band is not None:
        # Unequal tiles even out, and each edge of the band wastes half a tile of queries.
        rounds = max(tiles / multiprocessors, 1)
        edge = tuning.tile_queries / 2
        reaches = (call.band.left, call.band.right)
        keys = min(keys, sum(call.max_keys / 2 if x is None else x + edge for x in reaches))
    return rounds * tuning.tile_queries * (keys + _TILE_OVERHEAD_KEYS) * tuning.cost
