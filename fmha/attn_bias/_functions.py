"""Checks the arguments of `TileMask.from_function` and `from_blocks`, and makes rules of them."""

from typing import Any

import torch

from fmha._tiles import rules
from fmha._tiles.pool import Rule
from fmha.attn_bias._base import Device
from fmha.attn_bias._broadcast import Shape, check_strided
from fmha.attn_bias._mask_mod import MaskMod, check_can_build, rule_of
from fmha.attn_bias._positions import as_integer, check_integers, default_device

Tensor = torch.Tensor
Blocks = Tensor | tuple[Tensor, Tensor]


def of_function(
    mask_mod: MaskMod,
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    device: Device | None,
) -> tuple[Rule, Shape]:
    shape = _shape(batch, heads, queries, keys)
    device = default_device(device)
    check_can_build(device)
    # As its tensors name it: to torch, "cuda" is not "cuda:0".
    return rule_of(mask_mod, shape, torch.empty(0, device=device).device, is_total=True), shape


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
        found[-1] = rules.both(found[-1], rule_of(mask_mod, shape, device, is_total=False))
    return found[0] if len(found) == 1 else rules.either(*found), shape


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
