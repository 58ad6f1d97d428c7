"""PyTorch's ``BlockMask`` as a `TileMask`.

Usually its ``mask_mod`` is evaluated once, into bits. That waits for the device, and gives tensors
whose size depends on the values. Where that cannot be, or would be in every call, the mask is
*live*: tiles skip the blocks that are not listed, and ``mask_mod`` joins the score function.
"""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fmha._api.contents import Contents
from fmha._call import changes
from fmha._expressions.graph import Expression
from fmha._expressions.trace import trace_mask_function
from fmha._spec.mask import CELL, SOME_HIDDEN, SOME_VISIBLE, VISIBLE_SLOT, PooledTiles
from fmha._spec.memory import are_addressable
from fmha._tiles import rules
from fmha.attn_bias import TileMask
from fmha.attn_bias._positions import is_capturing, with_version_counters

Tensor = torch.Tensor
_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_ENDLESS = 2**30  # A mask with blocks of this size fits any lengths.
_PARTIAL, _FULL = 1, 2  # The level of a block. That of a hidden one is 0.


class _Live(NamedTuple):
    tiles: TileMask
    levels: Tensor | None  # uint8 [B|1, H|1, rows, columns], if the tiles do not say as much.


class Converted(NamedTuple):
    tiles: TileMask
    score_mod: Any  # The score function that goes with them.
    # If given, call it once the attention is queued. False means that the tensors behind a
    # remembered mask have changed unannounced: convert it again, and repeat the attention.
    confirm: Callable[[], bool] | None = None


# By block mask: all that its conversion depended on but tensors, those tensors, and the result.
_known: weakref.WeakKeyDictionary[Any, tuple[Any, Contents, Any]] = weakref.WeakKeyDictionary()


def converted(block_mask: Any, score_mod: Any, query: Tensor, keys: int) -> Converted:
    """`query` has its heads first."""
    sizes: Sequence[int] = (*query.shape[:3], keys)
    lists = _checked_lists(block_mask, sizes, query.device)
    if not are_addressable(lists) or is_capturing(query.device):
        return Converted(*_with_function(_live(block_mask, sizes), block_mask, score_mod))
    try:
        expression, captured = trace_mask_function(block_mask.mask_mod, query.device)
    except Exception:  # It may still run under vmap, but nothing tells what it reads.
        return Converted(_evaluated(block_mask, sizes, None), score_mod)
    # In decoding, such a tensor is an offset or a table of pages, and changes with each token.
    is_live = (sizes[2] <= CELL and bool(captured)) or not are_addressable(captured)
    sizes = _sizes_that_count(sizes, lists, None if is_live else expression)
    form = sizes, _sides(block_mask), None if is_live else expression
    tensors = lists if is_live else [*lists, *captured]

    result, confirm = _remembered(block_mask, form, tensors)
    if result is None:
        with with_version_counters(), torch.no_grad():
            contents = Contents(tensors)
            if is_live:
                result = _live(block_mask, sizes)
            else:
                result = _evaluated(block_mask, sizes, expression)
        _known[block_mask] = form, contents, result
    if is_live:
        return Converted(*_with_function(result, block_mask, score_mod), confirm)
    return Converted(result, score_mod, confirm)


def _remembered(
    block_mask: Any, form: Any, tensors: Sequence[Tensor]
) -> tuple[Any, Callable[[], bool] | None]:
    """An earlier result or None, and its `confirm`, which keeps a GPU busy while the host waits."""
    known_form, contents, result = _known.get(block_mask, (None, None, None))
    if contents is None or known_form != form:
        return None, None
    # A checkpoint must save the same tensors when it runs again, so it can have no second try.
    may_try = contents.seem_unchanged(tensors) and not changes.saved_tensor_hooks(True)
    are_equal = contents.compare(tensors)

    def confirm() -> bool:
        if not (is_right := are_equal()):
            _known.pop(block_mask, None)
        return is_right

    if may_try and _runs_behind(tensors[0]):
        return result, confirm
    return result if confirm() else None, None


def _runs_behind(x: Tensor) -> bool:
    return x.is_cuda


def _sizes_that_count(
    sizes: Sequence[int], lists: Sequence[Tensor], expression: Expression | None
) -> tuple[int, ...]:
    """With 1 along an axis where the mask repeats, so that layers of any width can share it."""
    used = set() if expression is None else {x.op for x in expression.nodes}
    for counts in lists[::2]:
        leading = zip(("head", "batch"), reversed(counts.shape[:-1]), strict=False)
        used.update(name for name, size in leading if size != 1)
    return sizes[0] if "batch" in used else 1, sizes[1] if "head" in used else 1, *sizes[2:]


def _checked_lists(block_mask: Any, sizes: Sequence[int], device: torch.device) -> list[Tensor]:
    if not hasattr(block_mask, "kv_indices"):
        raise TypeError(
            f"block_mask must be a BlockMask or None, not {type(block_mask).__name__}. Make one "
            "with create_block_mask; other masks go to fmha.memory_efficient_attention."
        )
    lengths, sides = block_mask.seq_lengths, _sides(block_mask)
    if (lengths[0] != sizes[2] or lengths[1] != sizes[3]) and min(sides) != _ENDLESS:
        raise ValueError(
            f"block_mask was created for {lengths[0]} queries and {lengths[1]} keys, but the call "
            f"has {sizes[2]} and {sizes[3]}. Create one for these, or crop it with _adjust() and "
            "set its seq_lengths."
        )
    lists = [getattr(block_mask, name) for name in _LISTS if getattr(block_mask, name) is not None]
    rows = _count(sizes[2], sides[0])
    for counts, indices in zip(lists[::2], lists[1::2], strict=True):
        if counts.device != device or indices.device != device:
            raise ValueError(
                f"block_mask is on {indices.device}, and the query on {device}; move it with .to()."
            )
        fits = 2 <= indices.ndim <= 4 and counts.shape == indices.shape[:-1]
        if not fits or counts.shape[-1] < rows or counts.is_floating_point():
            raise ValueError(
                f"block_mask has {counts.dtype} counts {list(counts.shape)} and indices "
                f"{list(indices.shape)}; for {sizes[2]} queries they must be integers, "
                f"[batch, heads, {rows}] and [batch, heads, {rows}, any]."
            )
    return lists


def _sides(block_mask: Any) -> tuple[int, int]:
    size = block_mask.BLOCK_SIZE
    return (size[0], size[1]) if isinstance(size, (tuple, list)) else (size, size)


def _count(length: int, side: int) -> int:
    return (length + side - 1) // side


def _blocks(block_mask: Any, sizes: Sequence[int]) -> tuple[Tensor, Tensor | None]:
    """The partial and the full ones, as bool ``[B|1, H|1, rows, columns]``."""
    sides = _sides(block_mask)
    grid = sizes[0], sizes[1], _count(sizes[2], sides[0]), _count(sizes[3], sides[1])
    partial = _marked(block_mask.kv_num_blocks, block_mask.kv_indices, grid)
    if block_mask.full_kv_num_blocks is None:
        return partial, None
    return partial, _marked(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, grid)


def _marked(counts: Tensor, indices: Tensor, grid: Sequence[int]) -> Tensor:
    """It reads nothing on the host. An index outside the grid names no keys."""
    columns, device = grid[3], indices.device
    is_used = torch.arange(indices.shape[-1], device=device) < counts[..., None]
    places = indices.long().where(is_used & (indices >= 0) & (indices < columns), columns)
    marked = is_used.new_zeros((*counts.shape, columns + 1)).scatter(-1, places, True)
    marked = marked[(None,) * (4 - marked.ndim)][:, :, : grid[2], :columns]
    for axis in 0, 1:
        if marked.shape[axis] != 1 and marked.shape[axis] != grid[axis]:  # PyTorch wraps around.
            wrapped = torch.arange(grid[axis], device=device) % marked.shape[axis]
            marked = marked.index_select(axis, wrapped)
    return marked


def _evaluated(block_mask: Any, sizes: Sequence[int], expression: Expression | None) -> TileMask:
    partial, full = _blocks(block_mask, sizes)
    used = {"batch", "head"} if expression is None else {x.op for x in expression.nodes}
    return TileMask.from_blocks(
        full,
        _sides(block_mask),
        *sizes[2:],
        partial=partial,
        mask_mod=block_mask.mask_mod,
        batch=sizes[0] if "batch" in used else None,
        heads=sizes[1] if "head" in used else None,
    )


def _live(block_mask: Any, sizes: Sequence[int]) -> _Live:
    (partial, full), sides = _blocks(block_mask, sizes), _sides(block_mask)
    levels = partial.byte() if full is None else partial.byte().masked_fill(full, _FULL)
    is_used = rules.of_blocks(levels != 0, sides, sizes[2], sizes[3]).cells & SOME_VISIBLE != 0
    cells = torch.where(is_used, SOME_VISIBLE, SOME_HIDDEN).byte().contiguous()
    slots = (is_used.int() * VISIBLE_SLOT).contiguous()
    slot = torch.arange(2 * CELL * 2, device=cells.device).view(1, 1, -1, 2) // (2 * CELL)
    pool = -(slot == VISIBLE_SLOT).int()
    tiles = TileMask(PooledTiles(cells, pool, pool, slots), (*cells.shape[:2], *sizes[2:]))
    tiles._has_flat_heads = True
    if sizes[2] == 1 or sizes[3] == 1:
        tiles = tiles._unpooled()
    tiles_suffice = full is None and sides[0] % CELL == 0 and sides[1] % CELL == 0
    return _Live(tiles, None if tiles_suffice else levels.contiguous())


def _with_function(live: _Live, block_mask: Any, score_mod: Any) -> tuple[TileMask, Any]:
    (tiles, levels), mask_mod, sides = live, block_mask.mask_mod, _sides(block_mask)
    if levels is None and mask_mod is sys.modules["torch.nn.attention.flex_attention"].noop_mask:
        return tiles, score_mod

    def masked(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        visible = mask_mod(batch, head, query, key)
        if levels is not None:
            site = batch if levels.shape[0] > 1 else 0, head if levels.shape[1] > 1 else 0
            level = levels[site[0], site[1], query // sides[0], key // sides[1]]
            visible = (level == _FULL) | ((level == _PARTIAL) & visible)
        score = score if score_mod is None else score_mod(score, batch, head, query, key)
        return torch.where(visible, score, -torch.inf)

    return tiles, masked
