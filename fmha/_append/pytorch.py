"""Appending in plain PyTorch, for any device."""

import torch

from fmha._spec.formats import lse_dtype
from fmha._spec.problem import Tensors

Tensor = torch.Tensor


def append(tensors: Tensors, is_interleaved: bool, queries_advance: bool) -> Tensors:
    key, lengths = tensors["k"], tensors["lengths"].long()
    new = torch.arange(key.shape[1], device=key.device)
    page, row, has_place = _places(tensors, lengths[:, None] + new)
    results = {"new_lengths": (lengths + key.shape[1]).clamp(-1, 2**31 - 1).int()}
    if "cos" in tensors:
        query, first = tensors["q"], tensors["positions"].long()[:, None]
        steps = torch.arange(query.shape[1], device=key.device) * queries_advance
        results["rotated"] = _rotated(query, first + steps, tensors, is_interleaved)
        key = _rotated(key, first + new, tensors, is_interleaved)
    for cache, x in (tensors["k_cache"], key), (tensors["v_cache"], tensors["v"]):
        cache[page[has_place], row[has_place]] = x[has_place]
    return results


def _places(tensors: Tensors, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The first two indices into the cache of each new token, and whether they are in bounds."""
    (pages, rows, *_), table = tensors["k_cache"].shape, tensors.get("table")
    if table is None:
        table = tensors.get("entries", torch.arange(len(positions), device=positions.device))
        table = table[:, None]
    capacity = table.shape[1] * rows
    page = table.long().gather(1, (positions // rows).clamp(0, table.shape[1] - 1))
    is_owed = positions >= 0  # Servers pad a batch with sequences of length -1.
    has_place = is_owed & (positions < capacity) & (page >= 0) & (page < pages)
    if positions.is_cpu:
        for sequence, token in (is_owed & ~has_place).nonzero()[:1].tolist():
            raise ValueError(
                f"sequence {sequence} appends a key at position {int(positions[sequence, token])} "
                f"of {capacity}, in entry {int(page[sequence, token])} of the cache's {pages}; "
                "correct cache_seqlens, or give the sequence more room."
            )
    return page, positions % rows, has_place


def _rotated(x: Tensor, positions: Tensor, tensors: Tensors, is_interleaved: bool) -> Tensor:
    count, half = tensors["cos"].shape
    if x.is_cpu and positions.numel() and (last := int(positions.max())) >= count:
        raise ValueError(f"rotary_cos has {count} positions, but a token is at {last}; extend it.")
    is_known, wide = (positions >= 0) & (positions < count), lse_dtype(x.dtype)
    cos, sin = (
        tensors[name][positions * is_known]
        .to(wide)
        .where(is_known[..., None], torch.nan)[:, :, None]
        for name in ("cos", "sin")
    )
    columns = (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
    left, right = columns if is_interleaved else (slice(half), slice(half, 2 * half))
    result = x.clone(memory_format=torch.contiguous_format)
    result[..., left] = x[..., left] * cos - x[..., right] * sin
    result[..., right] = x[..., left] * sin + x[..., right] * cos
    return result
