"""fmha's operators in terms of PyTorch's, for an exported program that must run without fmha."""

from collections.abc import Callable
from typing import Any

import torch

from fmha import _tiles
from fmha._call.schema import from_arguments
from fmha._spec.float8 import by_row, is_float8
from fmha._spec.formats import lse_dtype, output_dtype_of, real_values
from fmha._spec.functions import ScoreFunction
from fmha._spec.geometry import Geometry
from fmha._spec.mask import Layout, MaskSpec
from fmha._spec.problem import Tensors
from fmha._spec.sequences import broken_sequences, key_spans, owned_rows
from fmha._spec.sinks import add_sinks
from fmha.attn_bias._key_ranges import covered

Tensor = torch.Tensor


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `torch.export.ExportedProgram.run_decompositions` that leaves only ATen.

    Attention becomes PyTorch's own where that can state the call, and otherwise the formula. Any
    mask but a causal one is then a dense tensor.
    """
    ops = torch.ops.fmha
    table: dict[Any, Any] = {
        ops.attention.default: lambda *arguments: _attention_and_max(*arguments)[:2],
        ops.attention_and_max.default: _attention_and_max,
        ops.classify.default: lambda dense: tuple(_tiles.pytorch.classify(dense)),
        ops.checked_starts.default: lambda q_start, *_: q_start.clone(),
        ops.cast_expanded.default: lambda x, dtype: x.to(dtype),
    }
    return table


def _attention_and_max(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    request, given = from_arguments(arguments)
    geometry = Geometry.of(given["q"], given["k"], given["v"])
    tensors: Tensors = {name: geometry.lower(name, x) for name, x in given.items()}
    q, wide = tensors["q"], lse_dtype(given["q"].dtype)
    k, v = (_real(x, tensors, wide, request.scale_block) for x in "kv")
    q = _real("q", tensors, wide, request.scale_block) if is_float8(q) else q
    mask = MaskSpec.of(request.band, request.layout, tensors)
    scale = tensors.get("scale", q.shape[-1] ** -0.5 if request.scale is None else request.scale)
    softcap = tensors.get("softcap", dict(request.numbers).get("softcap"))

    visible, added, rows, indices = _dense_form(mask, tensors.get("alibi_slopes"), q, k.shape[1])
    if rows is not None:
        k, v = k[:, rows], v[:, rows]
    if mask.layout is not None or (mask.band is not None and mask.band.left is not None):
        is_seen = visible.any((0, 1, 2, 3))[:, None, None]  # The others may hold NaN.
        k, v = k.where(is_seen, 0), v.where(is_seen, 0)
    scores = torch.einsum("bmghd,bngd->bghmn", q.to(wide), k) * scale
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    if (expression := dict(request.numbers).get("score_mod")) is not None:
        scores = ScoreFunction.of(expression, tensors)(scores, *indices).expand_as(scores)
    masked = torch.where(visible, scores + added, -torch.inf)
    lse, max_scores = masked.logsumexp(-1), masked.amax(-1).reshape(geometry.lse_shape)

    dtype = output_dtype_of(given["q"].dtype, request.output_dtype, request.is_partial)
    if softcap is expression is None and dtype == q.dtype and not isinstance(scale, Tensor):
        # The scores above are dead code then, unless the program uses the LSE.
        is_plain = "alibi_slopes" not in tensors and mask.is_positional and mask.layout is None
        is_plain = is_plain and mask.band in (None, (None, 0, False))
        out = _by_pytorch(q, k, v, None if is_plain else (visible, added), mask, request.p, scale)
    else:
        weights = (scores + added - lse.unsqueeze(-1).nan_to_num(torch.nan, neginf=0)).exp()
        weights = torch.dropout(weights.where(visible, 0), request.p, True)
        out = torch.einsum("bghmn,bngd->bmghd", weights, v)
    if "sinks" in tensors:
        out, lse = add_sinks(out, lse, tensors["sinks"], dtype)
    if mask.layout is not None:
        is_broken = broken_sequences(mask.layout, q.shape[1], tensors["k"].shape[1])
        is_broken = is_broken[_sequence_of_rows(mask.layout, q.shape[1])]
        is_broken = is_broken & owned_rows(mask.layout, q.shape[1])
        out = out.masked_fill(is_broken[:, None, None, None], torch.nan)
        lse = lse.masked_fill(is_broken, torch.nan)
    out = out.to(dtype).contiguous().view(geometry.out_shape)
    return out, lse.contiguous().view(geometry.lse_shape), max_scores


def _real(name: str, tensors: Tensors, dtype: torch.dtype, block: int | None) -> Tensor:
    values = real_values(tensors[name], tensors.get(f"{name}_scale_shift"), dtype)
    scale = tensors.get(f"{name}_scale")
    if scale is None:
        return values
    return values * by_row(scale.to(values.device), values.shape[1], block)[..., None]


def _by_pytorch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dense: tuple[Tensor, Tensor] | None,
    mask: MaskSpec,
    p: float,
    scale: float,
) -> Tensor:
    # On a GPU, PyTorch accepts a float32 mask with half-precision inputs but then misreads it.
    heads, added, dtype = q.shape[2:4], None, q.dtype if dense is None else dense[1].dtype
    query, key, value = (x.to(dtype).transpose(1, 2) for x in (q.flatten(2, 3), k, v))
    if dense is not None:
        added = torch.where(*dense, -torch.inf)
        added = added if added.shape[1:3] == (1, 1) else added.expand(-1, *heads, -1, -1)
        added = added.flatten(1, 2)
    is_causal = added is None and mask.band is not None
    out = torch.ops.aten.scaled_dot_product_attention.default(
        query, key, value, added, p, is_causal, scale=scale, enable_gqa=bool(heads[1] > 1)
    )
    if added is not None:  # Not all of PyTorch's kernels give zeros to a query that sees no key.
        out = out.masked_fill(added.amax(-1, keepdim=True) == -torch.inf, 0)
    return out.transpose(1, 2).unflatten(2, heads)


def _dense_form(
    mask: MaskSpec, slopes: Tensor | None, q: Tensor, keys: int
) -> tuple[Tensor, Tensor, Tensor | None, list[Tensor]]:
    """What is visible and what is added, each broadcasting to ``[B, G, H, M, N]``.

    Paged keys are laid end to end, a slot for each sequence. The third result is then the row of
    the cache for each of those ``N``. The last holds a score function's indices.
    """
    layout, band, queries, rows = mask.layout, mask.band, q.shape[1], None
    query = torch.arange(queries, device=q.device)[:, None]
    key = torch.arange(keys, device=q.device)
    offset: Any = keys - queries
    if layout is None:
        visible, own = key >= 0, torch.arange(q.shape[0], device=q.device).view(-1, 1, 1, 1, 1)
    else:
        own, (begin, end) = _sequence_of_rows(layout, queries)[:, None], key_spans(layout)
        if layout.pages is not None:
            within = torch.arange(layout.page_size, device=q.device)
            slots = layout.pages.long()[..., None] * layout.page_size + within
            rows = slots.flatten().clamp(0, keys - 1)
            key = torch.arange(rows.shape[0], device=q.device) - own * slots[0].numel()
        first, last = layout.q_start[own], layout.q_start[own + 1]
        visible = (first <= query) & (query < last) & (begin[own] <= key) & (key < end[own])
        query, key, offset = query - first, key - begin[own], (end - begin)[own] - (last - first)
    if band is not None:
        ahead = key - (query + offset if band.bottom_right else query)
        visible = visible if band.left is None else visible & (ahead >= -band.left)
        visible = visible if band.right is None else visible & (ahead <= band.right)

    def by_row(x: Tensor) -> Tensor:
        return x if rows is None or x.shape[-1] == 1 else x[..., rows]

    visible = visible[(None,) * (5 - visible.ndim)]
    if mask.dense is not None:
        visible = visible & by_row(mask.dense)
    if mask.tiles is not None:
        visible = visible & by_row(_tiles.unpack(mask.tiles))
    if mask.ranges is not None:
        visible = visible & by_row(covered(mask.ranges, keys))
    added = q.new_zeros((1,) * 5) if mask.bias is None else by_row(mask.bias)
    if slopes is not None:
        slopes = slopes[..., None, None]
        if layout is not None and slopes.shape[0] > 1:
            slopes = slopes[own[:, 0]].transpose(0, 3)
        added = added - slopes * (query + offset - key).abs()
    head = torch.arange(q.shape[2] * q.shape[3], device=q.device).view(*q.shape[2:4], 1, 1)
    return (
        visible,
        added.to(torch.promote_types(added.dtype, q.dtype)),
        rows,
        [own, head, query, key],
    )


def _sequence_of_rows(layout: Layout, queries: int) -> Tensor:
    row = torch.arange(queries, device=layout.q_start.device)
    return (row[:, None] >= layout.q_start[1:-1]).sum(1)
