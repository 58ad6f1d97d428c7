"""A lowered call's scores as whole tensors, for all its queries or for some."""

from typing import Any, NamedTuple

import torch

from fmha import _tiles
from fmha._spec.float8 import by_row
from fmha._spec.formats import real_values
from fmha._spec.functions import ScoreFunction
from fmha._spec.mask import CELL, AnyTiles, Layout, MaskSpec, PooledTiles, Ranges, Tiles
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.sequences import broken_sequences, key_spans, owned_rows
from fmha.attn_bias._key_ranges import covered

Tensor = torch.Tensor


class DenseForm(NamedTuple):
    visible: Tensor  # These two broadcast to [B, G, H, M, N].
    added: Tensor
    # For paged keys, the cache's row for each column. With all queries, the sequences are laid end
    # to end, [N]. A chosen query has only its own sequence's, [M, N].
    rows: Tensor | None
    indices: list[Tensor]  # Those of a score function.


def real(name: str, tensors: Tensors, dtype: torch.dtype, block: int | None) -> Tensor:
    """The values that the query, key or value stands for."""
    values = real_values(tensors[name], tensors.get(f"{name}_scale_shift"), dtype)
    scale = tensors.get(f"{name}_scale")
    if scale is None:
        return values
    return values * by_row(scale.to(values.device), values.shape[1], block)[..., None]


def scale_of(request: Request, tensors: Tensors) -> Any:
    default = tensors["q"].shape[-1] ** -0.5
    return tensors.get("scale", default if request.scale is None else request.scale)


def modified(scores: Tensor, request: Request, tensors: Tensors, form: DenseForm) -> Tensor:
    """Scaled scores after the softcap and the score function: the same tensor if there is none."""
    numbers = dict(request.numbers)
    if (softcap := tensors.get("softcap", numbers.get("softcap"))) is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if (expression := numbers.get("score_mod")) is not None:
        scores = ScoreFunction.of(expression, tensors)(scores, *form.indices).expand_as(scores)
    return scores


def form_of(
    mask: MaskSpec, slopes: Tensor | None, q: Tensor, keys: int, chosen: Tensor | None = None
) -> DenseForm:
    """With `chosen`, it has only those rows of the query."""
    layout, band, queries, rows = mask.layout, mask.band, q.shape[1], None
    row = torch.arange(queries, device=q.device) if chosen is None else chosen
    query, key = row[:, None], torch.arange(keys, device=q.device)
    offset: Any = keys - queries
    if layout is None:
        visible, own = key >= 0, torch.arange(q.shape[0], device=q.device).view(-1, 1, 1, 1, 1)
    else:
        own, (begin, end) = _sequences_of(row, layout)[:, None], key_spans(layout)
        if layout.pages is not None:
            within = torch.arange(layout.page_size, device=q.device)
            pages = layout.pages if chosen is None else layout.pages[own[:, 0]]
            slots = (pages.long()[..., None] * layout.page_size + within).flatten(1)
            rows = (slots.flatten() if chosen is None else slots).clamp(0, keys - 1)
            key = torch.arange(rows.shape[-1], device=q.device)
            key = key - own * slots.shape[1] if chosen is None else key
        first, last = layout.q_start[own], layout.q_start[own + 1]
        visible = (first <= query) & (query < last) & (begin[own] <= key) & (key < end[own])
        query, key, offset = query - first, key - begin[own], (end - begin)[own] - (last - first)
    if band is not None:
        ahead = key - (query + offset if band.bottom_right else query)
        visible = visible if band.left is None else visible & (ahead >= -band.left)
        visible = visible if band.right is None else visible & (ahead <= band.right)

    def of_queries(x: Tensor) -> Tensor:
        return x if chosen is None or x.shape[-2] == 1 else x[..., chosen, :]

    visible = visible[(None,) * (5 - visible.ndim)]
    if mask.dense is not None:
        visible = visible & in_columns(of_queries(mask.dense), rows)
    if mask.tiles is not None:
        tiles = mask.tiles if chosen is None else _rows_of(mask.tiles, chosen, keys)
        visible = visible & in_columns(_tiles.unpack(tiles, queries, keys), rows)
    if mask.ranges is not None:
        visible = visible & in_columns(covered(Ranges(*map(of_queries, mask.ranges)), keys), rows)
    added = q.new_zeros((1,) * 5) if mask.bias is None else in_columns(of_queries(mask.bias), rows)
    if slopes is not None:
        slopes = slopes[..., None, None]
        if layout is not None and slopes.shape[0] > 1:
            slopes = slopes[own[:, 0]].transpose(0, 3)
        added = added - slopes * (query + offset - key).abs()
    head = torch.arange(q.shape[2] * q.shape[3], device=q.device).view(*q.shape[2:4], 1, 1)
    added = added.to(torch.promote_types(added.dtype, q.dtype))
    return DenseForm(visible, added, rows, [own, head, query, key])


def in_columns(x: Tensor, rows: Tensor | None) -> Tensor:
    """From a column for each row of the key, to those of a `DenseForm` with these `rows`."""
    if rows is None or x.shape[-1] == 1:
        return x
    return x[..., rows] if rows.ndim == 1 else x.take_along_dim(rows[None, None, None], -1)


def broken_rows(layout: Layout, queries: int, keys: int, chosen: Tensor | None = None) -> Tensor:
    """Whether each query belongs to a broken sequence."""
    row = torch.arange(queries, device=layout.q_start.device) if chosen is None else chosen
    is_broken = broken_sequences(layout, queries, keys)[_sequences_of(row, layout)]
    return is_broken & owned_rows(layout, queries)[row]


def _sequences_of(row: Tensor, layout: Layout) -> Tensor:
    return (row[:, None] >= layout.q_start[1:-1]).sum(1)


def _rows_of(tiles: AnyTiles, chosen: Tensor, keys: int) -> Tiles:
    """Enough of the `chosen` queries' tiles to unpack them."""
    words = tiles.by_query
    if isinstance(tiles, PooledTiles):
        places = tiles.slots[..., chosen // CELL, :] * CELL + chosen[:, None] % CELL
        words = words[0, 0, 0][places].flatten(-2)
    elif words.shape[-2] > 1:
        words = words[..., chosen, :].contiguous()
    return Tiles(tiles.cells, words, words.new_empty((keys, 0)))
