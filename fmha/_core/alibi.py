"""ALiBi: each head's scores fall in proportion to the distance between query and key."""

from __future__ import annotations

import math

import torch

from fmha._core.mask import Layout


def lower_slopes(slopes: object, query: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    """Checked, as contiguous float32 ``[S|1, heads]`` for the call's ``S`` sequences."""
    if not isinstance(slopes, torch.Tensor):
        raise TypeError(
            f"alibi_slopes must be a torch.Tensor or None, not {type(slopes).__name__}."
        )
    if slopes.device != query.device or not slopes.is_floating_point():
        raise ValueError(
            f"alibi_slopes is {slopes.dtype} on {slopes.device}; it must be floating point and on "
            f"the query's device, {query.device}."
        )
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires grad, but slopes get no gradient. Pass alibi_slopes.detach(), "
            "or learn them through a bias tensor."
        )
    heads = tuple(query.shape[2:-1])
    count = math.prod(heads)
    sequences = query.shape[0] if layout is None else layout.num_sequences
    shape = tuple(slopes.shape)
    if shape == heads or shape == (count,):
        rows = 1
    elif shape and (shape[1:] == heads or shape[1:] == (count,)):
        rows = shape[0]
        if rows != 1 and rows != sequences:
            raise ValueError(
                f"alibi_slopes has shape {list(shape)}, whose axis 0 (sequences) must have size 1 "
                f"or {sequences}: a row for each {'batch entry' if layout is None else 'sequence'}."
            )
    else:
        raise ValueError(
            f"alibi_slopes has shape {list(shape)}, but a query of {list(query.shape)} needs "
            f"{list(heads or (1,))}, a slope for each of its heads, or "
            f"{[sequences, *(heads or (1,))]}."
        )
    return slopes.detach().reshape(rows, count).float().contiguous()
