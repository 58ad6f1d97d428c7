"""Appending in plain PyTorch, for any device. It follows the kernel, name for name."""

from typing import NamedTuple

import torch

from fmha._append import quantize
from fmha._append.step import Cache, Step
from fmha._spec.addressing import Operand
from fmha._spec.formats import lse_dtype
from fmha._spec.problem import Tensors

Tensor = torch.Tensor


class _Tokens(NamedTuple):
    """Those that belong to a sequence, and so one entry for each in all fields."""

    token: Tensor
    sequence: Tensor
    number: Tensor  # Among its sequence's.
    place: Tensor  # In its slot or its pages.
    begin: Tensor  # The row of its slot.


def append(tensors: Tensors, step: Step) -> Tensors:
    """All checks come before the first write."""
    with torch.no_grad():
        new, results = _live_tokens(tensors, step, step.keys.new, "new_start", True), {}
        new, page, row = _placed(tensors, step, new)
        key = _rows(tensors, step.keys.new, new.token)
        if "cos" in tensors:
            _rotate(key, tensors, step, new)
        if query := step.query:
            own = _live_tokens(tensors, step, query, "q_start", step.options.queries_advance)
            results["rotated"] = tensors["q"].clone(memory_format=torch.contiguous_format)
            rotated = _rotate(_rows(tensors, query, own.token), tensors, step, own)
            results["rotated"].view(query.shape).flatten(0, 1)[own.token] = rotated
        if "lengths" in tensors:
            begins, ends, is_whole = _spans(tensors, step, step.keys.new, "new_start")
            total = (tensors["lengths"] + ends - begins).where(is_whole, -1)
            results["new_lengths"] = total.clamp(-1, 2**31 - 1).int()
        value = step.values and _rows(tensors, step.values.new, new.token)
        for cache, x in (step.keys, key), (step.values, value):
            if cache is not None and x is not None and x.numel():
                _store(tensors, cache, page, row, x)
    return results


def _view(tensors: Tensors, x: Operand) -> Tensor:
    return tensors[x.name].detach().as_strided(x.shape, x.strides)


def _rows(tensors: Tensors, x: Operand, token: Tensor) -> Tensor:
    rows = max(x.shape[1], 1)
    return _view(tensors, x)[token // rows, token % rows]


def _spans(tensors: Tensors, step: Step, x: Operand, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's tokens begin and end, and whether that is possible."""
    starts = tensors.get(name)
    if starts is None:
        starts = torch.arange(step.sequences + 1, device=tensors["k"].device) * x.shape[1]
    begins, ends, rows = starts[:-1].long(), starts[1:].long(), x.shape[0] * x.shape[1]
    is_whole = (begins >= 0) & (begins <= ends) & (ends <= rows)
    if starts.is_cpu:
        for (s,) in (~is_whole).nonzero()[:1].tolist():
            raise ValueError(
                f"sequence {s} has the tokens {int(begins[s])}:{int(ends[s])} of {rows}; their "
                "cumulative lengths must rise from 0 to at most that number."
            )
    return begins, ends, is_whole


def _live_tokens(tensors: Tensors, step: Step, x: Operand, name: str, advances: bool) -> _Tokens:
    """Servers pad a batch with sequences that have no keys, or a length of -1 before the step."""
    begins, ends, is_whole = _spans(tensors, step, x, name)
    counts = (ends - begins) * is_whole
    sequence = torch.repeat_interleave(counts)
    index = (
        torch.arange(len(sequence), device=counts.device) - (counts.cumsum(0) - counts)[sequence]
    )
    token, index = begins[sequence] + index, index * advances
    first = tensors["lengths"] if "lengths" in tensors else tensors["k_len"] - counts
    start = tensors.get("k_start", torch.zeros_like(counts))[: step.sequences].long()
    begin, least = (start * 0, start) if step.table else (start, start * 0)
    if "k_len" in tensors and counts.is_cpu:
        keys = tensors["k_len"] - least
        for (s,) in ((keys != 0) & (keys < counts)).nonzero()[:1].tolist():
            raise ValueError(
                f"attn_bias gives sequence {s} {int(counts[s])} new tokens, but only "
                f"{int(keys[s])} keys; its kv_seqlen must count the new tokens too."
            )
    place = first[sequence] + index
    is_live = (start[sequence] >= 0) & (place >= least[sequence])
    return _Tokens(*(x[is_live] for x in (token, sequence, index, place, begin[sequence])))


def _placed(tensors: Tensors, step: Step, new: _Tokens) -> tuple[_Tokens, Tensor, Tensor]:
    """Those of the tokens that have a place in the cache, and their first two indices into it."""
    (pages, size), row = step.keys.rows.shape[:2], new.begin + new.place
    has_place = (new.place < step.slot) & (row < step.room)
    page = new.sequence * ("lengths" in tensors)
    if step.table and step.room:
        page = _view(tensors, step.table)[new.sequence, row // size * has_place].long()
        row = row % size
    has_place &= (page >= 0) & (page < pages)
    if row.is_cpu:
        for (t,) in (~has_place).nonzero()[:1].tolist():
            raise ValueError(
                f"sequence {int(new.sequence[t])} appends a key at position {int(new.place[t])} of "
                f"{step.slot}, in entry {int(page[t])} of the cache's {pages}; correct its length, "
                "or give it more room."
            )
    return _Tokens(*(x[has_place] for x in new)), page[has_place], row[has_place]


def _rotate(x: Tensor, tensors: Tensors, step: Step, tokens: _Tokens) -> Tensor:
    """In place. `x` is ``[tokens, G, H, K]``."""
    positions, (count, half) = tokens.place, tensors["cos"].shape
    if "positions" in tensors:
        positions = tensors["positions"].flatten()[tokens.token].long()
    if "first_positions" in tensors:
        positions = tensors["first_positions"][tokens.sequence] + tokens.number
    is_known, wide = (positions >= 0) & (positions < count), lse_dtype(x.dtype)
    if x.is_cpu:
        for position in positions[~is_known][:1].tolist():
            raise ValueError(
                f"rotary_cos has {count} positions, but a token is at {position}; extend it, or "
                "correct the position."
            )
    cos, sin = (
        tensors[name][positions * is_known].to(wide).where(is_known[:, None], torch.nan)
        for name in ("cos", "sin")
    )
    cos, sin = cos[:, None, None], sin[:, None, None]
    turning = x.narrow(-1, step.options.rotary_start, 2 * half)
    is_interleaved = step.options.is_interleaved
    left, right = (
        (turning[..., ::2], turning[..., 1::2]) if is_interleaved else turning.chunk(2, -1)
    )
    turned = left * cos - right * sin, left * sin + right * cos
    left.copy_(turned[0])
    right.copy_(turned[1])
    return x


def _store(tensors: Tensors, cache: Cache, page: Tensor, row: Tensor, x: Tensor) -> None:
    rows, held = _view(tensors, cache.rows), cache.coefficients
    coefficients = held and _view(tensors, held)
    if cache.int4_groups:
        x = quantize.int4_words(x.float(), cache.int4_groups)
    elif cache.is_packed_fp8 and coefficients is not None:
        x, words = quantize.fp8_words(x.float())
        coefficients[page, row] = words[..., None]
    elif cache.is_float8:
        x, scale = x.float(), x.new_tensor(cache.scale, dtype=torch.float32)
        if coefficients is not None and cache.writes_coefficients:
            largest = x.abs().amax((1, 2, 3) if cache.heads_share_scale else 3, keepdim=True)
            least = quantize.least_scale(coefficients.dtype)
            scale = (largest / torch.finfo(rows.dtype).max).clamp(min=least).to(coefficients.dtype)
            coefficients[page, row] = scale
        elif coefficients is not None:
            scale = coefficients.expand(*rows.shape[:2], -1, -1, -1)[page, row]
        x = quantize.float8_codes(x, scale.float(), rows.dtype).view(torch.uint8)
        rows = rows.view(torch.uint8)
    rows[page, row] = x
