"""``a & b`` and ``a | b`` for masks. The result is the cheapest class that states it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fmha._spec.mask import MAX_RANGES, Band, Ranges, tiles_of
from fmha._spec.memory import is_intercepted
from fmha._tiles import rules
from fmha._tiles.pool import Rule
from fmha.attn_bias import _batched, _broadcast
from fmha.attn_bias._base import CAUSAL, AttentionBias, narrower
from fmha.attn_bias._key_ranges import KeyRangeMask, intersection
from fmha.attn_bias._mask_mod import check_can_build
from fmha.attn_bias._masked import MaskedBias
from fmha.attn_bias._positions import is_capturing, kernel_ready
from fmha.attn_bias._tile_mask import TileMask, outside_graphs

Tensor = torch.Tensor
_MOST_RANGES = MAX_RANGES**2
_AS_A_FUNCTION = "or state the whole rule with TileMask.from_function"


def both(a: Any, b: Any) -> Any:
    if not _are_masks(a, b):
        return NotImplemented
    if _is_band(a) and _is_band(b):
        (left, right, _), (other_left, other_right, _) = _aligned_bands(a, b)
        left = other_left if left is None else narrower(left, other_left)
        return _mask_of(a._band()._replace(left=left, right=min(right, other_right)))
    if _is(a, KeyRangeMask) and _is(b, KeyRangeMask):
        return KeyRangeMask._of(_in_one_rank(intersection, a, b))
    for tiles, other in (a, b), (b, a):
        # Made once, in place of in each call. A band or ranges cost plain tiles nothing in a call.
        is_merged = _is(tiles, TileMask) and (tiles._slots is not None or _has_sizes(other))
        if is_merged and _can_merge(tiles, other):
            return _merged(rules.both, a, b)
    for mask, base in (a, b), (b, a):
        if isinstance(mask, (Tensor, TileMask, KeyRangeMask)):
            return MaskedBias(mask, base=base)
    for masked, other in (a, b), (b, a):
        if _is(masked, MaskedBias):
            base = other if masked.base is None else both(masked.base, other)
            return MaskedBias(masked.mask, masked.bias, base=base)
    raise ValueError(
        f"No mask states {_named(a)} & {_named(b)}. Narrow a mask over sequences with make_causal "
        f"or with_window, {_AS_A_FUNCTION}."
    )


def either(a: Any, b: Any) -> Any:
    if not _are_masks(a, b):
        return NotImplemented
    if _is_band(a) and _is_band(b):
        (left, right, _), (other_left, other_right, _) = _aligned_bands(a, b)
        left = None if left is None or other_left is None else max(left, other_left)
        return _mask_of(a._band()._replace(left=left, right=max(right, other_right)))
    for ranges, other in (a, b), (b, a):
        if _is(ranges, KeyRangeMask) and _is_band(other) and other._band() == CAUSAL:
            ends = torch.arange(ranges.start.shape[-2], device=ranges.start.device) + 1
            other = KeyRangeMask(0, ends, check=False)
        if _is(ranges, KeyRangeMask) and _is(other, KeyRangeMask):
            return KeyRangeMask._of(_in_one_rank(_side_by_side, ranges, other))
    for x in a, b:
        if not _is_rule(x):
            raise ValueError(
                f"No mask states {_named(a)} | {_named(b)}: {_named(x)} holds a bias or a layout. "
                f"Join the masks first and put the result into a MaskedBias, {_AS_A_FUNCTION}."
            )
    return _merged(rules.either, a, b)


def _are_masks(*operands: Any) -> bool:
    for x in operands:
        if isinstance(x, Tensor):
            _broadcast.check_strided("mask", x)
            _broadcast.check_is_mask(x)
    return all(isinstance(x, (Tensor, AttentionBias)) for x in operands)


def _is(x: Any, cls: type) -> bool:
    """A subclass with its own `materialize` means whatever that says."""
    own: Any = type(x)
    return isinstance(x, cls) and own.materialize is AttentionBias.materialize


def _is_band(x: Any) -> bool:
    return _is(x, _batched._BatchedBias) and x._tensor() is None


def _has_sizes(x: Any) -> bool:
    return isinstance(x, (Tensor, TileMask))


def _is_rule(x: Any) -> bool:
    return all(
        isinstance(y, Tensor) or _is_band(y) or _is(y, TileMask) or _is(y, KeyRangeMask)
        for y in _factors(x)
    ) and not any(isinstance(y, Tensor) and y.is_floating_point() for y in _factors(x))


def _factors(x: Any) -> list[Any]:
    if _is(x, MaskedBias) and x.bias is None and not (x.mask is None and x.base is None):
        return [y for part in (x.mask, x.base) if part is not None for y in _factors(part)]
    return [x]


def _named(x: Any) -> str:
    return "a tensor" if isinstance(x, Tensor) else type(x).__name__


def _aligned_bands(a: Any, b: Any) -> tuple[Any, Any]:
    if a._band().bottom_right != b._band().bottom_right:
        raise ValueError(
            f"{_named(a)} and {_named(b)} have different diagonals unless there are as many keys "
            f"as queries. Use LowerTriangularFromBottomRightMask, {_AS_A_FUNCTION}."
        )
    return a._band(), b._band()


def _mask_of(band: Any) -> AttentionBias:
    if not band.bottom_right:
        return _batched.LowerTriangularMask()
    if band.right:
        left = 2**30 if band.left is None else band.left
        return _batched.LocalAttentionFromBottomRightMask(left, band.right)
    if band.left is None:
        return _batched.LowerTriangularFromBottomRightMask()
    return _batched.LowerTriangularFromBottomRightLocalAttentionMask(band.left + 1)


def _in_one_rank(join: Any, a: KeyRangeMask, b: KeyRangeMask) -> Ranges:
    """`join` takes and gives ranges in rank 5."""
    rank = max(a.start.ndim, b.start.ndim)
    axes = {x.start.ndim for x in (a, b) if x.start.shape[1:-2].numel() > 1}
    leading = [(*x.start.shape[:-2], 1, 1, 1)[:3] for x in (a, b)]
    fits = all(m == n or 1 in (m, n) for m, n in zip(*leading, strict=True))
    if a.start.shape[-2] != b.start.shape[-2] or len(axes) > 1 or not fits:
        raise ValueError(f"{a} and {b} do not fit; give them the same queries, batch and heads")
    pair = [
        Ranges(
            *(kernel_ready(y, a.start.device).view(*own, *y.shape[-2:]) for y in (x.start, x.end))
        )
        for x, own in zip((a, b), leading, strict=True)
    ]
    return Ranges(*(x.squeeze(tuple(range(min(axes, default=rank) - 2, 3))) for x in join(*pair)))


def _side_by_side(a: Ranges, b: Ranges) -> Ranges:
    if (count := a.start.shape[-1] + b.start.shape[-1]) > _MOST_RANGES:
        raise ValueError(
            f"The union has {count} ranges a query; the limit is {_MOST_RANGES}. Use fewer, "
            f"{_AS_A_FUNCTION}."
        )
    shape = torch.broadcast_shapes(a.start.shape[:-1], b.start.shape[:-1])
    return Ranges(
        *(torch.cat([x.expand(*shape, -1) for x in pair], -1) for pair in zip(a, b, strict=True))
    )


def _can_merge(tiles: TileMask, other: Any) -> bool:
    is_readable = not (
        is_intercepted() or tiles.device.type == "meta" or is_capturing(tiles.device)
    )
    return is_readable and _is_rule(other) and _lengths([tiles, *_factors(other)]) is not None


def _lengths(parts: Sequence[Any]) -> tuple[int, int] | None:
    """None if they depend on the call, as where the only sized part broadcasts."""
    shapes = [(1, 1, *x.shape)[-2:] for x in parts if _has_sizes(x)]
    shapes += [(x.start.shape[-2], 1) for x in parts if isinstance(x, KeyRangeMask)]
    queries, keys = _common("queries and keys", shapes)
    if any(_is_band(x) for x in parts) and 1 in (queries, keys):
        return None
    return None if keys == 1 and not all(map(_has_sizes, parts)) else (queries, keys)


def _common(what: str, shapes: Sequence[Sequence[int]]) -> torch.Size:
    try:
        return torch.broadcast_shapes(*shapes)
    except RuntimeError:
        found = " and ".join(str(list(x)) for x in shapes)
        raise ValueError(f"The masks have {found} {what}; make each equal, or 1.") from None


def _merged(join: Any, a: Any, b: Any) -> TileMask:
    return outside_graphs(lambda: _merged_now(join, _factors(a), _factors(b)))


def _merged_now(join: Any, a: Sequence[Any], b: Sequence[Any]) -> TileMask:
    a, b = (
        [TileMask.from_dense(x) if isinstance(x, Tensor) else x for x in side] for side in (a, b)
    )
    parts = [*a, *b]
    if (lengths := _lengths(parts)) is None:
        raise ValueError(
            f"The union of {_named(a[0])} and {_named(b[0])} depends on the numbers of queries and "
            f"keys, which they do not both give. Expand a mask to them, {_AS_A_FUNCTION}."
        )
    devices = {x.device for x in parts if isinstance(x, TileMask)}
    if len(devices) > 1:
        raise ValueError(f"The masks are on {sorted(map(str, devices))}; move one with .to().")
    check_can_build(device := devices.pop())
    leading, has_flat_heads = _leading(parts)
    shape = (*leading, *lengths)
    if 0 in shape:
        return TileMask.from_dense(torch.empty(shape, dtype=torch.bool, device=device))
    sides = ([_rule(x, shape, device) for x in side] for side in (a, b))
    rule = join(*(functools.reduce(rules.both, side) for side in sides))
    mask = TileMask._built(rule, shape, has_flat_heads)
    if has_flat_heads and any(map(_depends_on_rank, parts)):
        mask._needs_rank_four = True
    return mask


def _depends_on_rank(x: Any) -> bool:
    """Whether its leading axes are a batch and heads in rank 4 alone."""
    if not isinstance(x, TileMask):
        return False
    return x._needs_rank_four if x._has_flat_heads else any(size != 1 for size in x.shape[:-2])


def _leading(parts: Sequence[Any]) -> tuple[Sequence[int], bool]:
    """The axes before the queries, and whether they are a batch and heads for calls of any rank."""
    plain: list[Sequence[int]] = []
    by_head: list[Sequence[int]] = []
    for x in parts:
        if isinstance(x, KeyRangeMask) and x.start.ndim > 2:
            batch, *heads = x.start.shape[:-2]
            if len(heads) == 2 and math.prod(heads) > 1:
                plain.append((batch, *heads))
            else:
                by_head.append((batch, math.prod(heads)))
        elif isinstance(x, TileMask):
            (by_head if x._has_flat_heads else plain).append(x.shape[:-2])
    named = [x for x in plain if any(size != 1 for size in x)]
    if not by_head:
        return _common("as leading axes", plain), False
    if all(len(x) == 2 for x in named):
        return _common("as batch and heads", [*by_head, *named]), True
    if all(len(x) == 3 for x in named) and all(heads == 1 for _, heads in by_head):
        return _common("as leading axes", [*named, *((batch, 1, 1) for batch, _ in by_head)]), False
    raise ValueError(
        f"One mask is for a batch and heads of {list(by_head[0])}, and another has the leading "
        f"axes {list(named[0])}. Give that one the two axes [batch or 1, heads or 1]."
    )


def _rule(x: Any, shape: Sequence[int], device: torch.device) -> Rule:
    """With the leading axes of `shape`, or with fewer."""
    *leading, queries, keys = shape

    def in_rank(y: Tensor, is_batch_first: bool) -> Tensor:
        own = tuple(y.shape[:-2])
        if is_batch_first and own and len(own) != len(leading):
            own = (own[0], math.prod(own[1:]), 1)[: len(leading)]
        return y.reshape(*own[max(len(own) - len(leading), 0) :], *y.shape[-2:])

    if isinstance(x, TileMask):
        return rules.of_tiles(tiles_of(*(in_rank(y, x._has_flat_heads) for y in x._tiles())))
    if isinstance(x, KeyRangeMask):
        ranges = (in_rank(kernel_ready(y, device), True) for y in (x.start, x.end))
        return rules.of_ranges(Ranges(*ranges), keys)
    band: Band = x._band()
    return rules.of_diagonals(*band.diagonals(queries, keys), queries, keys, device)
