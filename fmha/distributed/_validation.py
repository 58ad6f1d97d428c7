"""Checks on the arguments of `ContextParallel`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from fmha._core import autocast, validation
from fmha._core.alibi import lower_slopes
from fmha._core.inputs import Bias
from fmha._core.scalars import python_number
from fmha._core.sinks import check_sinks
from fmha.attn_bias import BlockDiagonalMask
from fmha.dispatch._routes import Options
from fmha.distributed._call import Call, Tensor, canonical
from fmha.distributed._pattern import Pattern, pattern_of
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
    options: Options,
    sinks: Tensor | None = None,
    slopes: Tensor | None = None,
) -> Call:
    """What one rank can check alone."""
    validation.check_types(*tensors)
    query, key, value = autocast.cast_inputs(*tensors)
    validation.check_tensors(query, key, value)
    validation.check_options(options.p, options.scale, options.output_dtype)
    validation.check_softcap(options.softcap)
    if sinks is not None:
        check_sinks(sinks, query)
    if options.p:
        raise ValueError(f"p is {options.p}, but context parallelism has no dropout; pass p=0.")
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
    if slopes is not None:
        layout, length = None, sum(pattern.documents or ())
        if isinstance(attn_bias, BlockDiagonalMask):
            layout = attn_bias._layout(length, length, query.device)
        slopes = lower_slopes(slopes, query, layout)
    needs_gradient = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (query, key, value, sinks)
    )
    q, k, v = canonical(query, key, value)
    vote = Vote(key, value) if q.ndim == 5 else Vote()
    return Call(q, k, v, sinks, slopes, attn_bias, pattern, options, needs_gradient, vote)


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
