"""ALiBi on a chunk of the keys that other keys follow.

A kernel takes its last key to lie beside its last query, so it sees the distance ``|d|``, with
``d = i + keys - queries - j``, where the true one is ``|d + after|``. If no visible ``d`` is
negative, the two differ by a constant, which only shifts the LSE. Otherwise the chunk is copied
with hidden keys behind it. As many as there are queries are enough, and the rest is again a shift.
Nothing here reads a tensor on the host.
"""

import operator
from typing import Any, NamedTuple

import torch

from fmha import _tiles
from fmha._call.repeats import may_train
from fmha._spec import float8
from fmha._spec.formats import SCALE_SHIFT_TENSORS, lse_dtype
from fmha._spec.geometry import cache_rows, is_expanded, joined_pages
from fmha._spec.mask import Band, Layout, MaskPart, MaskSpec, Ranges
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scalars import is_numpy
from fmha._spec.sequences import broken_sequences, key_spans, owned_rows

Tensor = torch.Tensor
KeysAfter = int | Tensor


def checked_keys_after(given: Any, slopes: object, is_required: bool) -> KeysAfter | None:
    """None where the call needs no placing."""
    if given is None:
        if slopes is not None and is_required:
            raise ValueError(
                "With alibi_slopes, partial attention needs the chunk's place among the keys. Pass "
                "keys_after, the number of keys that follow this chunk: 0 for the last one."
            )
        return None
    if torch.compiler.is_compiling() and is_numpy(given):
        given = torch.as_tensor(given)
    if isinstance(given, Tensor):
        if given.ndim > 1 or given.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"keys_after is {given.dtype} {list(given.shape)}; it must be an integer, or int32 "
                "or int64 with an entry for each sequence."
            )
        return None if slopes is None else given
    if not isinstance(given, int):
        if not hasattr(given, "__index__") or getattr(given, "ndim", 0) != 0:
            raise TypeError(
                f"keys_after must be an integer, or a tensor with one for each sequence, not "
                f"{type(given).__name__}."
            )
        given = operator.index(given)
    if given < 0:
        raise ValueError(f"keys_after is {given}; it counts keys, so it must be at least 0.")
    return None if slopes is None or given == 0 else given


class Chunk(NamedTuple):
    """How to attend to a chunk with kernels that know nothing of its place."""

    mask: MaskSpec
    penalty: Tensor  # Shaped to broadcast to the LSE: what each score of a row has yet to lose.
    rows: Tensor | None = None  # [B|1, N']: the key row that each row of the copy comes from.
    is_key: Tensor | None = None  # Likewise; False for a hidden row, which holds zeros.

    def keys(self, x: Tensor) -> Tensor:
        """The key, the value or their coefficients, as the kernel is to take them."""
        if self.rows is None or self.is_key is None:
            return x
        rows, is_key = self.rows, self.is_key[(..., *(None,) * (x.ndim - 2))]

        def copied(x: Tensor) -> Tensor:
            if self._has_page_axis(x):
                return torch.where(is_key, x[rows // x.shape[1], rows % x.shape[1]], 0)
            return torch.where(is_key, x.gather(1, _along_keys(rows, x)), 0)

        return float8.moved(x, copied)

    def scale(self, x: Tensor, cache: Tensor, block: int | None) -> Tensor:
        """That of a float8 `cache`, to go with its `keys`."""
        if self.rows is None or x.ndim == 0 or x.shape[:2] == (1, 1):
            return x
        x = float8.by_row(x, cache.shape[1], block)
        return self.keys(x.expand(*cache.shape[:2], *x.shape[2:]))

    def _has_page_axis(self, x: Tensor) -> bool:
        return self.mask.layout is not None and x.shape[0] != 1

    def key_and_value(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """A repeated head is copied once, unless each repeat may be owed a gradient."""
        is_trained = may_train(key, value)
        return [
            self.keys(x.narrow(-2, 0, 1)).expand(-1, -1, *x.shape[2:])
            if is_expanded(x) and not is_trained
            else self.keys(x)
            for x in (key, value)
        ]

    def key_gradient(self, grad: Tensor, like: Tensor) -> Tensor:
        """The adjoint of `keys`."""
        if self.rows is None:
            return grad
        zeros = grad.new_zeros(like.shape)
        zeros = joined_pages(zeros) if self._has_page_axis(like) else zeros
        return zeros.scatter_add(1, _along_keys(self.rows, grad), grad).view(like.shape)

    def results(self, out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The chunk's own output and LSE, from the kernel's."""
        lse = lse - self.penalty
        is_broken = self.penalty.isnan().expand_as(lse).movedim(-1, 1)
        return out.masked_fill(is_broken.reshape(*out.shape[:-1], 1), torch.nan), lse


def _along_keys(index: Tensor, like: Tensor) -> Tensor:
    return index[(..., *(None,) * (like.ndim - 2))].expand(like.shape[0], -1, *like.shape[2:])


class _Sequences(NamedTuple):
    """Int64, each ``[B|1, 1]`` for a batch and ``[1, S]`` for a layout."""

    queries: Tensor
    keys: Tensor
    first_query: Tensor
    first_key: Tensor
    is_broken: Tensor


def placed(request: Request, tensors: Tensors, after: KeysAfter) -> tuple[Chunk, Request, Tensors]:
    """The call that kernels are to get, from one as the operators take it."""
    mask = MaskSpec.of(request.band, request.layout, tensors)
    chunk = _place(tensors["q"], tensors["k"], mask, tensors["alibi_slopes"], after)
    replaced = mask.tensors()
    moved = {name: x for name, x in tensors.items() if name not in replaced}
    moved["k"], moved["v"] = chunk.key_and_value(tensors["k"], tensors["v"])
    moved.update({name: chunk.keys(moved[name]) for name in SCALE_SHIFT_TENSORS if name in moved})
    for name in float8.SCALE_TENSORS:
        if name in moved:
            moved[name] = chunk.scale(moved[name], tensors[name[0]], request.scale_block)
    layout = None if chunk.mask.layout is None else chunk.mask.layout.form
    request = request._replace(band=chunk.mask.band, layout=layout)
    return chunk, request, {**moved, **chunk.mask.tensors()}


def _place(query: Tensor, key: Tensor, mask: MaskSpec, slopes: Tensor, after: KeysAfter) -> Chunk:
    layout, rows, keys = mask.layout, query.shape[1], cache_rows(query, key)
    following = _following(after, query, layout)
    each = _sequences(query, key, layout)
    is_broken = each.is_broken | (following < 0)
    of_query = _owners(each.first_query, rows)
    has_one_query = rows == 1 or (layout is not None and layout.max_q == 1)
    is_causal = mask.band is not None and mask.band.right == 0 and mask.band.bottom_right

    if has_one_query or is_causal or rows == 0 or keys == 0:
        hidden = torch.zeros_like(following)
        if not is_causal and layout is not None:
            is_broken = is_broken | (has_one_query & (each.queries > 1))
        chunk = Chunk(mask, following)
    else:
        hidden = torch.minimum(following, each.queries).clamp(min=0)
        most_hidden = min(after, rows) if isinstance(after, int) and layout is None else rows
        chunk = _copied(mask, each, hidden, of_query, keys, most_hidden)

    dtype = lse_dtype(query.dtype)
    distance = torch.where(is_broken, torch.nan, (following - hidden).to(dtype))
    by_head = slopes[:, :, None] if layout is None else slopes.T[None]
    penalty = by_head * distance[:, None]
    penalty = penalty.expand(-1, -1, each.queries.shape[1])[:, :, of_query]
    if layout is not None:
        penalty = penalty.where(owned_rows(layout, rows), 0)
    return chunk._replace(penalty=penalty.unflatten(1, query.shape[2:-1] or (1,)))


def _following(after: KeysAfter, query: Tensor, layout: Layout | None) -> Tensor:
    count = query.shape[0] if layout is None else layout.num_sequences
    if not isinstance(after, Tensor):
        after = query.new_full((1,), after, dtype=torch.int64)
    elif after.numel() != 1 and after.numel() != count:
        raise ValueError(
            f"keys_after has {after.numel()} entries; it needs 1, or one for each of the {count} "
            f"{'batch entries' if layout is None else 'sequences'}."
        )
    elif after.is_cpu and not torch.compiler.is_compiling() and (after < 0).any():
        raise ValueError(f"keys_after holds {int(after.min())}; no entry may be negative.")
    after = after.to(query.device, torch.int64, non_blocking=after.is_cpu)
    return after.reshape(-1, 1) if layout is None else after.reshape(1, -1).expand(1, count)


def _sequences(query: Tensor, key: Tensor, layout: Layout | None) -> _Sequences:
    if layout is None:
        zero = query.new_zeros((1, 1), dtype=torch.int64)
        return _Sequences(zero + query.shape[1], zero + key.shape[1], zero, zero, zero != 0)
    is_broken = broken_sequences(layout, query.shape[1], cache_rows(query, key))
    starts, (begin, end) = layout.q_start.long(), key_spans(layout)
    queries, keys = (x.masked_fill(is_broken, 0) for x in (starts.diff(), end - begin))
    return _Sequences(*(x[None] for x in (queries, keys, starts[:-1], begin, is_broken)))


def _owners(firsts: Tensor, rows: int) -> Tensor:
    """``[rows]``: the sequence that each row belongs to, given the first row of each."""
    row = torch.arange(rows, device=firsts.device)
    return torch.searchsorted(firsts[0, 1:].contiguous(), row, right=True)


def _copied(
    mask: MaskSpec, each: _Sequences, hidden: Tensor, of_query: Tensor, keys: int, most_hidden: int
) -> Chunk:
    """Each sequence's keys, then `hidden` rows. Key ranges hide those, and replace the band."""
    layout = mask.layout
    if layout is None:
        width = keys + most_hidden
        first = most_hidden - hidden  # Distances count from the end, so any slack goes in front.
        new_layout = None
    else:
        width = most_hidden + (
            layout.num_sequences * layout.max_k if layout.may_share_keys else keys
        )
        starts = torch.nn.functional.pad((each.keys + hidden).cumsum(1), (1, 0))
        first, bounds = starts[:, :-1], (layout.max_q, layout.max_k + layout.max_q)
        new_layout = Layout(MaskPart.PACKED, layout.q_start, starts[0].int(), None, *bounds)

    of_key = _owners(first, width)
    position = torch.arange(width, device=first.device) - first[:, of_key]
    lowest, _ = _visible(mask.band, each, torch.zeros_like(each.queries))
    _, highest = _visible(mask.band, each, each.queries - 1)
    is_key = (lowest[:, of_key] <= position) & (position < highest[:, of_key])
    rows = torch.where(is_key, position + each.first_key[:, of_key], 0)
    if layout is not None and layout.pages is not None:
        size = layout.page_size
        rows = torch.where(
            is_key, layout.pages[of_key, rows // size].long() * size + rows % size, 0
        )

    own = _Sequences(*(x[:, of_query] for x in each))
    query = torch.arange(len(of_query), device=first.device) - own.first_query
    start, end = (_by_query(x) for x in _visible(mask.band, own, query))
    dense = None if mask.dense is None else _columns(mask.dense, rows)
    if mask.tiles is not None:
        dense = _columns(_tiles.unpack(mask.tiles, len(of_query), keys), rows)
    if mask.ranges is not None and layout is not None and layout.pages is not None:
        # Ranges count rows of the cache, which pages scatter.
        row, (low, high) = rows[0], (x[..., None] for x in mask.ranges)
        covered = ((low <= row) & (row < high)).any(-2)
        dense = covered if dense is None else dense & covered
    elif mask.ranges is not None:
        origin = _by_query(own.first_key)
        start, end = ((x - origin).clamp(start, end) for x in mask.ranges)
    origin = _by_query(first[:, of_query])
    ranges = Ranges(*((x + origin).int().contiguous() for x in (start, end)))
    bias = None if mask.bias is None else _columns(mask.bias, rows)
    return Chunk(MaskSpec(new_layout, None, dense, bias, None, ranges), hidden, rows, is_key)


def _visible(band: Band | None, each: _Sequences, query: Tensor) -> tuple[Tensor, Tensor]:
    """The first position that a query of each sequence sees, and the one after its last."""
    start, end = torch.zeros_like(query), each.keys.expand_as(query)
    if band is not None:
        diagonal = query + each.keys - each.queries if band.bottom_right else query
        if band.left is not None:
            start = (diagonal - band.left).clamp(start, end)
        if band.right is not None:
            end = (diagonal + band.right + 1).clamp(start, end)
    return start, end


def _by_query(x: Tensor) -> Tensor:
    return x[:, None, None, :, None]


def _columns(x: Tensor, rows: Tensor) -> Tensor:
    """The columns of a mask or bias ``[B|1, G|1, H|1, M|1, N|1]`` for the copied keys."""
    if x.shape[-1] == 1:
        return x
    batch = x.shape[0] if rows.shape[0] == 1 else rows.shape[0]
    index = rows[:, None, None, None].expand(batch, *x.shape[1:-1], -1)
    return x.expand(batch, *x.shape[1:]).gather(4, index)
