"""Checks the arguments of `TileMask.from_function` and `from_blocks`, and makes rules of them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fmha._expressions.graph import INDICES
from fmha._expressions.trace import Traced, trace_mask_function
from fmha._tiles import rules
from fmha._tiles.format import cells_in
from fmha._tiles.intervals import settled_cells
from fmha._tiles.pool import MIXED, Rule
from fmha.attn_bias._base import Device
from fmha.attn_bias._broadcast import Shape, check_strided
from fmha.attn_bias._positions import as_integer, check_integers, default_device, is_capturing

Tensor = torch.Tensor
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Blocks = Tensor | tuple[Tensor, Tensor]
_NARROW_INTEGERS = {
    torch.uint8,
    torch.int8,
    torch.int16,
}  # They wrap around; an expression's do not.


def of_function(
    mask_mod: MaskMod,
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    device: Device | None,
) -> tuple[Rule, Shape]:
    shape = _shape(batch, heads, queries, keys)
    return _rule(mask_mod, shape, default_device(device), is_total=True), shape


def of_blocks(
    blocks: Blocks | None,
    partial: Blocks | None,
    mask_mod: MaskMod | None,
    block_size: Any,
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
) -> tuple[Rule, Shape]:
    if (partial is None) != (mask_mod is None):
        raise ValueError("partial and mask_mod go together: the function decides in those blocks")
    if blocks is None and partial is None:
        raise ValueError("blocks is None; give the visible blocks, or partial with a mask_mod")
    pair = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(pair) != 2:
        raise ValueError(f"block_size is {block_size}; it must be a number, or (queries, keys)")
    sides = as_integer("block_size", pair[0], 1), as_integer("block_size", pair[1], 1)
    *leading, queries, keys = _shape(batch, heads, queries, keys)
    grid = -(-queries // sides[0]), -(-keys // sides[1])
    given = {"blocks": blocks, "partial": partial}
    marked = {name: _marked(name, x, grid) for name, x in given.items() if x is not None}
    device = next(iter(marked.values())).device
    for name, x in marked.items():
        if x.device != device:
            raise ValueError(f"blocks is on {device} and {name} on {x.device}; move one with .to()")
        try:
            leading = list(torch.broadcast_shapes(leading, x.shape[:-2]))
        except RuntimeError:
            raise ValueError(
                f"{name} is for a batch and heads of {list(x.shape[:-2])}, but the other arguments "
                f"for {leading}; make each equal, or 1"
            ) from None
    shape = (*leading, queries, keys)
    found = [rules.of_blocks(x, sides, queries, keys) for x in marked.values()]
    if mask_mod is not None:
        found[-1] = rules.both(found[-1], _rule(mask_mod, shape, device, is_total=False))
    return found[0] if len(found) == 1 else rules.either(*found), shape


def check_can_build(device: torch.device) -> None:
    if device.type == "meta" or is_capturing(device):
        where = "the meta device" if device.type == "meta" else "a CUDA graph's capture"
        raise ValueError(
            f"This TileMask's size depends on its values, which {where} hides. Build it beforehand "
            "on a real device, or use from_dense."
        )


def _shape(batch: int | None, heads: int | None, queries: int, keys: int) -> Shape:
    sizes = as_integer("queries", queries, 0), as_integer("keys", keys, 0)
    if batch is None and heads is None:
        return sizes
    named = ("batch", batch), ("heads", heads)
    return (*(1 if x is None else as_integer(name, x, 0) for name, x in named), *sizes)


def _marked(name: str, blocks: Any, grid: tuple[int, int]) -> Tensor:
    """Bool ``[rows, columns]`` or ``[B|1, H|1, rows, columns]``."""
    is_pair = isinstance(blocks, (tuple, list)) and len(blocks) == 2
    tensors = blocks if is_pair else [blocks]
    if not all(isinstance(x, Tensor) for x in tensors):
        raise TypeError(
            f"{name} must be a boolean tensor or a pair of tensors (counts, indices), not "
            f"{blocks!r:.80}."
        )
    for x in tensors:
        check_strided(name, x)
        check_can_build(x.device)
    if is_pair:
        blocks = _listed(name, blocks[0], blocks[1], grid[1])
    if blocks.dtype != torch.bool:
        raise TypeError(
            f"{name} is {blocks.dtype}; it must be bool, or a pair (counts, indices) that lists "
            "the columns of each row."
        )
    if blocks.ndim not in (2, 4) or blocks.shape[-2:] != grid:
        raise ValueError(
            f"{name} is for {list(blocks.shape)} blocks; with these lengths and this block_size it "
            f"must be for {list(grid)}, or [batch or 1, heads or 1, {grid[0]}, {grid[1]}]"
        )
    return blocks


def _listed(name: str, counts: Tensor, indices: Tensor, columns: int) -> Tensor:
    check_integers(f"{name}[0]", counts)
    check_integers(f"{name}[1]", indices)
    if not indices.ndim or counts.shape != indices.shape[:-1] or counts.device != indices.device:
        raise ValueError(
            f"{name} has counts {list(counts.shape)} on {counts.device} and indices "
            f"{list(indices.shape)} on {indices.device}; they must be [..., rows] and "
            "[..., rows, any], on one device"
        )
    width = indices.shape[-1]
    is_used = torch.arange(width, device=counts.device) < counts[..., None]
    for what, x, is_bad, most in (
        ("a count", counts, (counts < 0) | (counts > width), width),
        ("an index", indices, is_used & ((indices < 0) | (indices >= columns)), columns - 1),
    ):
        if is_bad.any():
            raise ValueError(f"{name} has {what} of {int(x[is_bad][0])}; it must be 0 to {most}")
    marked = is_used.new_zeros((*counts.shape, columns + 1))
    return marked.scatter_(-1, indices.long().where(is_used, columns), True)[..., :columns]


def _rule(mask_mod: MaskMod, shape: Shape, device: torch.device, is_total: bool) -> Rule:
    """Unless it `is_total`, the function may be undefined in cells that are never asked about."""
    if not callable(mask_mod):
        raise TypeError(
            f"mask_mod must be a function (batch, head, query, key) -> bool, not {mask_mod!r:.80}."
        )
    check_can_build(device)

    def checked(*indices: Tensor) -> Tensor:
        result: Any = mask_mod(*indices)
        result = torch.full((), result, device=device) if isinstance(result, bool) else result
        if not isinstance(result, Tensor) or result.dtype != torch.bool or result.ndim:
            is_tensor = isinstance(result, Tensor)
            found = f"{result.dtype} {list(result.shape)}" if is_tensor else type(result).__name__
            raise TypeError(
                f"mask_mod returned {found}; it must return one bool, as a comparison does."
            )
        return result

    by_key = torch.vmap(checked, (None, None, None, 0))
    by_cell = torch.vmap(torch.vmap(by_key, (None, None, 0, None)))

    def visible(leading: tuple[Tensor, ...], query: Tensor, key: Tensor) -> Tensor:
        batch, head = leading or (query.new_zeros(len(query)),) * 2
        return by_cell(batch.flatten(), head.flatten(), query[:, :, 0], key[:, 0]).to(device)

    sizes, cells = (1, 1, *shape)[-4:], None
    if 0 not in sizes and (traced := _traced(mask_mod, visible, device)):
        used = {node.op for node in traced[0].nodes}
        leading = (
            size if name in used else 1 for name, size in zip(INDICES[:2], sizes, strict=False)
        )
        sizes = (*leading, *sizes[2:])
        try:
            cells = settled_cells(*traced, sizes, device) if is_total else None
        except IndexError:
            raise ValueError(
                f"mask_mod indexes outside a tensor, or divides by 0, for a batch, heads, queries "
                f"and keys of {list(sizes)}; give its tensors those sizes."
            ) from None
    if cells is None:
        mixed = torch.full((), MIXED, dtype=torch.uint8, device=device)
        cells = mixed.expand(*sizes[:2], *map(cells_in, sizes[2:]))
    return Rule(cells if len(shape) == 4 else cells[0, 0], visible)


def _traced(mask_mod: MaskMod, visible: Any, device: torch.device) -> Traced | None:
    """None where its expression may not say the same. Every entry is then evaluated."""
    zero = torch.zeros((1, 1, 1), dtype=torch.int64, device=device)
    with _Dtypes() as seen:
        visible((), zero, zero)  # This also reports any fault in the function.
    if seen.dtypes & _NARROW_INTEGERS:
        return None
    try:
        return trace_mask_function(mask_mod, device)
    except Exception:
        return None


class _Dtypes(TorchFunctionMode):
    """Collects those of the results of all operations."""

    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor):
            self.dtypes.add(result.dtype)
        return result
