"""The merge in plain PyTorch, for any device and dtype. Autograd differentiates it."""

from collections.abc import Sequence

import torch

from fmha._merge.parts import Chunks, Merge, Part, Spans, Tensor


def merge_chunks(plan: Merge, outs: Chunks, lses: Chunks) -> tuple[Tensor, Tensor]:
    out, lse = merge(plan.parts(outs, lses), plan.whole)
    return plan.restore(out.to(plan.out_dtype), lse)


def merge(parts: Sequence[Part], whole: Spans) -> tuple[Tensor, Tensor]:
    """The output and LSE in a part's form: float32, or float64 if any input is."""
    is_double = any(torch.float64 in (part.out.dtype, part.lse.dtype) for part in parts)
    dtype = torch.float64 if is_double else torch.float32
    complete = [part for part in parts if part.spans == whole]
    lses, log_sums = [_packed_lse(part).to(dtype) for part in complete], None
    if incomplete := [part for part in parts if part.spans != whole]:
        combined, log_sums = _combine(incomplete, whole, dtype)
        complete.append(combined)
        lses.append(combined.lse)
    stacked = torch.stack(lses)

    # Rows with no key stay clear of inf - inf and log(0), whose gradients would be NaN.
    peak = stacked.detach().amax(0)
    below = (stacked - peak).masked_fill(peak == -torch.inf, 0)
    if log_sums is not None:
        below = torch.cat([below[:-1], below[-1:] + log_sums])
    weights, unseen = (
        x.movedim(-1, 2).unsqueeze(-1) for x in (below.softmax(0), stacked.isneginf())
    )
    out = weights.new_zeros(()).expand(complete[0].out.shape)
    for part, weight, hidden in zip(complete, weights, unseen, strict=True):
        # Where a part saw no key its output may be anything, NaN included.
        out = torch.addcmul(out, part.out.to(dtype).masked_fill(hidden, 0), weight)
    return out, below.logsumexp(0) + peak


def _combine(parts: Sequence[Part], whole: Spans, dtype: torch.dtype) -> tuple[Part, Tensor]:
    """Merges parts that hold some of the rows, at a cost that follows the rows that they hold.

    The result's LSE comes as two terms, since a huge sum would lose the second: the largest of the
    parts' LSEs, and the logarithm of their sum of weights relative to that.
    """
    places, rows = _places(parts), whole[-1][1]
    lses = torch.cat([_packed_lse(part).to(dtype) for part in parts], -1)
    peak = lses.new_full((*lses.shape[:-1], rows), -torch.inf)
    peak = peak.scatter_reduce(-1, places.expand_as(lses), lses.detach(), "amax")
    is_empty = peak == -torch.inf
    shares = (lses - peak.masked_fill(is_empty, 0)[..., places]).exp()
    sums = torch.zeros_like(peak).index_add(-1, places, shares).masked_fill(is_empty, 1)
    weights, unseen = (
        x.movedim(-1, 1).unsqueeze(-1)
        for x in (shares / sums.index_select(-1, places), lses.isneginf())
    )
    values = torch.cat([part.out for part in parts], 1).to(dtype).masked_fill(unseen, 0) * weights
    out = values.new_zeros(len(values), rows, *values.shape[2:]).index_add(1, places, values)
    return Part(out, peak, whole), sums.log()


def _places(parts: Sequence[Part]) -> Tensor:
    """The row of the result that each row of the parts, laid end to end, belongs to."""
    spans = [(begin, end) for part in parts for begin, end in part.spans if begin < end]
    return torch.cat([torch.arange(*x, device=parts[0].out.device) for x in spans or [(0, 0)]])


def _packed_lse(part: Part) -> Tensor:
    if not part.is_padded:
        return part.lse[..., : part.out.shape[1]]
    pieces = [
        lse[..., : end - begin] for lse, (begin, end) in zip(part.lse, part.spans, strict=True)
    ]
    return torch.cat(pieces, -1)[None]
