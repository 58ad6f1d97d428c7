"""Writes new keys and values into a cache, with rotary embedding if asked for.

On a GPU that is one launch, which reads nothing on the host. It writes no token that has no place
in the cache, and attention then finds that sequence broken. On a CPU it is a `ValueError`.
"""

import torch

from fmha._append import launch, pytorch
from fmha._spec.memory import are_addressable, resolved
from fmha._spec.problem import Tensors
from fmha.native import _triton_support

Tensor = torch.Tensor


def append(tensors: Tensors, is_interleaved: bool, queries_advance: bool) -> Tensors:
    """Returns "new_lengths" and, under rotary embedding, the "rotated" query.

    Args:
        tensors: By name, and already checked.
            "k", "v": ``[B, new, heads, size]``.
            "k_cache", "v_cache": ``[pages or entries, rows, heads, size]``.
            "lengths": ``[B]``, the rows in use, which is where each sequence's new ones go.
            "table": ``[B, pages]``, if paged. "entries": ``[B]``, if not each sequence's own.
            "cos", "sin": ``[positions, rotated columns / 2]``, and with them "q" and "positions",
            which holds that of each sequence's first new token.
        is_interleaved: A rotation pairs neighbouring columns, and not the two halves.
        queries_advance: Each query has a position of its own, and not the first.
    """
    if are_addressable(tensors.values()):
        return _run(tensors, is_interleaved, queries_advance)
    caches = tensors["k_cache"], tensors["v_cache"]
    others = {name: x for name, x in tensors.items() if not name.endswith("_cache")}
    options = ",".join(others), is_interleaved, queries_advance
    lengths, rotated = torch.ops.fmha.append(*caches, list(others.values()), *options)
    return {"new_lengths": lengths, "rotated": rotated}


def _run(tensors: Tensors, *options: bool) -> Tensors:
    device = tensors["k"].device
    return _triton_support.attempt(
        "appends to caches", device, lambda: launch.append(tensors, *options)
    ) or pytorch.append(tensors, *options)


@torch.library.custom_op("fmha::append", mutates_args=("k_cache", "v_cache"))
def _operator(
    k_cache: Tensor,
    v_cache: Tensor,
    others: list[Tensor],
    names: str,
    is_interleaved: bool,
    queries_advance: bool,
) -> tuple[Tensor, Tensor]:
    tensors = {name: resolved(name, x) for name, x in zip(names.split(","), others, strict=True)}
    tensors.update(k_cache=k_cache, v_cache=v_cache)
    results = _run(tensors, is_interleaved, queries_advance)
    return results["new_lengths"], results.get("rotated", k_cache.new_empty(0))


@_operator.register_fake
def _(
    k_cache: Tensor, v_cache: Tensor, others: list[Tensor], names: str, *_: bool
) -> tuple[Tensor, Tensor]:
    tensors = dict(zip(names.split(","), others, strict=True))
    lengths = k_cache.new_empty(tensors["lengths"].shape, dtype=torch.int32)
    return lengths, k_cache.new_empty(tensors["q"].shape if "q" in tensors else 0)
