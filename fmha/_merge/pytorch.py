"""The merge in plain PyTorch, for any device and dtype. Autograd differentiates it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fmha._merge.parts import Chunks, Part, Plan, Spans, Tensor


def merge_chunks(plan: Plan, outs: Chunks, lses: Chunks) -> tuple[Tensor, Tensor]:
    out, lse = merge(plan.parts(outs, lses), plan.whole)
    return plan.restore(out.to(plan.out_dtype), lse)


def merge(parts: Sequence[Part], whole: Spans) -> tuple[Tensor, Tensor]:
    """The output and LSE in a part's form: float32, or float64 if any input is."""
    is_double = any(torch.float64 in (part.out.dtype, part.lse.dtype) for part in parts)
    dtype, rows = torch.float64 if is_double else torch.float32, whole[-1][1]
    places = [None if part.spans == whole else _places(part) for part in parts]
    lses = torch.stack(
        [
            _spread(_packed_lse(part).to(dtype), where, rows)
            for part, where in zip(parts, places, strict=True)
        ]
    )

    # Rows with no key stay clear of inf - inf and log(0), whose gradients would be NaN.
    peak = lses.detach().amax(0)
    is_empty = peak == -torch.inf
    below = (lses - peak).masked_fill(is_empty, 0)
    weights, unseen = (x.movedim(-1, 2).unsqueeze(-1) for x in (below.softmax(0), lses.isneginf()))

    first = parts[0].out
    out = weights.new_zeros(()).expand(first.shape[0], rows, *first.shape[2:])
    for part, where, weight, hidden in zip(parts, places, weights, unseen, strict=True):
        # Where a part saw no key its output may be anything, NaN included.
        if where is None:
            out = torch.addcmul(out, part.out.to(dtype).masked_fill(hidden, 0), weight)
        else:
            values = part.out.to(dtype).masked_fill(hidden[:, where], 0)
            out = out.index_add(1, where, values * weight[:, where])
    return out, below.logsumexp(0) + peak


def _places(part: Part) -> Tensor:
    """The row of the result that each of the part's rows belongs to."""
    return torch.cat([torch.arange(*span, device=part.out.device) for span in part.spans])


def _packed_lse(part: Part) -> Tensor:
    if not part.is_padded:
        return part.lse[..., : part.out.shape[1]]
    pieces = [
        lse[..., : end - begin] for lse, (begin, end) in zip(part.lse, part.spans, strict=True)
    ]
    return torch.cat(pieces, -1)[None]


def _spread(lse: Tensor, where: Tensor | None, rows: int) -> Tensor:
    if where is None:
        return lse
    return lse.new_full((*lse.shape[:-1], rows), -torch.inf).index_copy(-1, where, lse)
