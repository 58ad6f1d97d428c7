"""Checks on the arguments of `ContextParallel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fmha._call import autocast
from fmha._call.describe import describe
from fmha._spec import validation
from fmha._spec.problem import Tensors
from fmha._spec.scalars import python_number
from fmha._spec.scores import MODIFIERS, check_scores
from fmha.attn_bias import BlockDiagonalMask, KeyRangeMask
from fmha.attn_bias._base import Bias
from fmha.distributed._call import RankCall, Tensor, canonical
from fmha.distributed._pattern import Pattern, pattern_of, without_ranges
from fmha.distributed._repeats import Vote
from fmha.distributed._sharding import shard_sizes

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def process_group(group: Any) -> dist.ProcessGroup:
    if not dist.is_available() or not dist.is_initialized():
        raise RuntimeError(
            "ContextParallel needs torch.distributed: start the program with torchrun, and call "
            "torch.distributed.init_process_group() first."
        )
    from torch.distributed.device_mesh import DeviceMesh

    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group is a DeviceMesh of {group.ndim} dimensions, named {group.mesh_dim_names}; "
                "pass the one that divides the sequence: mesh['cp'] or mesh.get_group(index)."
            )
        group = group.get_group()
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group is {group!r:.80}; it must be None, a ProcessGroup that this rank belongs to, "
            "or one dimension of a DeviceMesh."
        )
    return group


def sequence_axis(x: Tensor, dim: int | None) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch.Tensor, not {type(x).__name__}.")
    axis = (1 if x.ndim > 1 else 0) if dim is None else python_number(dim)
    if not isinstance(axis, int) or not -x.ndim <= axis < x.ndim:
        raise ValueError(f"dim is {dim!r}, but x is {list(x.shape)}; name the axis of its tokens.")
    return axis % x.ndim


def check_call(
    tensors: tuple[Tensor, Tensor, Tensor],
    attn_bias: Bias,
    p: float = 0.0,
    scale: float | None = None,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
    ranks: int = 1,
    /,
    **keywords: Any,
) -> RankCall:
    """What one rank can check alone."""
    validation.check_types(*tensors)
    query, key, value = autocast.cast_inputs(*tensors)
    validation.check_tensors(query, key, value)
    request, named = describe(query, key, value, None, p, scale, op, output_dtype, keywords)
    validation.check_options(request.p, request.scale, output_dtype)
    if request.precision is not None:  # Its backward needs the LSE of the forward's own merge.
        raise ValueError("precision is not for context parallelism; leave it out.")
    if keywords.get("score_mod") is not None:
        raise ValueError(
            "score_mod is not for context parallelism, where it would see one rank's indices; "
            "leave it out."
        )
    if key.dtype not in _DTYPES:
        raise ValueError(f"key is {key.dtype}; context parallelism needs one of {_DTYPES}.")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.is_meta or hasattr(x, "to_local"):
            found = "on the meta device" if x.is_meta else "a DTensor"
            raise ValueError(f"{name} is {found}; pass this rank's shard as a plain tensor.")
    pattern = pattern_of(attn_bias)
    if pattern.documents is not None and query.shape[0] != 1:
        raise ValueError(
            f"attn_bias packs its documents end to end in a batch of 1, but query is "
            f"{list(query.shape)}; shard x.flatten(0, 1)[None] instead."
        )
    scores, layout = {name: x for name, x in named.items() if name in MODIFIERS}, None
    base, ranges = without_ranges(attn_bias)
    if isinstance(base, BlockDiagonalMask) and any(MODIFIERS[x].by_sequence for x in scores):
        length = sum(pattern.documents or ())
        layout = base._layout(length, length, query.device)
    check_scores(dict(request.numbers) | scores, query, layout)
    heads = query.shape[2:-1].numel()
    scores = {
        n: x.reshape((-1, heads) if MODIFIERS[n].by_sequence else heads) for n, x in scores.items()
    }
    q, k, v = canonical(query, key, value)
    vote = Vote(key, value) if q.ndim == 5 else Vote()
    bounds = {} if ranges is None else _lowered(ranges, query, q, (key.shape[1] + 1) * ranks)
    return RankCall(q, k, v, scores, base, pattern, op, request, vote, bounds)


def _lowered(ranges: KeyRangeMask, query: Tensor, q: Tensor, most_keys: int) -> Tensors:
    """`q` is the canonical form of the `query`. Only the ranks together can check the rows."""
    rows = ranges.start.shape[-2] if ranges.start.ndim > 1 else len(ranges.start)
    bounds = ranges._spec((len(query), *query.shape[2:-1], rows, most_keys), query.device).tensors()
    if bounds["range_start"].shape[1:3] == (1, 1):
        return bounds
    given, heads = ((*x.shape[2:-1], 1)[:2] for x in (query, q))
    return {
        name: x.expand(-1, *given, -1, -1).reshape(len(x), *heads, *x.shape[3:])
        for name, x in bounds.items()
    }


def whole_length(name: str, rows: Sequence[int], pattern: Pattern) -> int:
    """From each rank's rows, so that every rank comes to the same verdict."""
    length = sum(rows)
    pattern.check_length(name, length)
    if list(rows) != (wanted := shard_sizes(length, len(rows))):
        raise ValueError(
            f"The ranks hold {list(rows)} tokens of {name}, but shards of {length} tokens have "
            f"{wanted}. Give every rank the same whole sequence, and cut it with shard()."
        )
    return length
