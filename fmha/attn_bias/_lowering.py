"""Turns anything that a caller may pass as ``attn_bias`` into the one mask description."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from fmha import _tiles
from fmha._spec.addressing import unexpanded
from fmha._spec.float8 import working_dtype
from fmha._spec.formats import lse_dtype
from fmha._spec.geometry import cache_rows
from fmha._spec.mask import AnyTiles, Band, LayoutForm, MaskSpec
from fmha._spec.memory import PLAIN_TYPES
from fmha._spec.problem import Tensors
from fmha.attn_bias import _broadcast
from fmha.attn_bias._base import AttentionBias, Bias
from fmha.attn_bias._batched import (
    LowerTriangularFromBottomRightMask,
    LowerTriangularMask,
    _BatchedBias,
)
from fmha.attn_bias._broadcast import in_rank_five, score_shape
from fmha.attn_bias._causal_bias import without_causal_bias
from fmha.attn_bias._classify import both_tiles, classified
from fmha.attn_bias._key_ranges import KeyRangeMask, intersection
from fmha.attn_bias._laid_out import LaidOut
from fmha.attn_bias._masked import MaskedBias, materialized
from fmha.attn_bias._packed import BlockDiagonalMask
from fmha.attn_bias._paged import PagedBias
from fmha.attn_bias._tile_mask import TileMask
from fmha.attn_bias._varlen import VarlenBias

_NO_MASK = MaskSpec()
_CAUSAL_FORMS = {
    kind: (kind()._band(), None)
    for kind in (LowerTriangularMask, LowerTriangularFromBottomRightMask)
}
_PartT = TypeVar("_PartT")


def as_given(attn_bias: Bias, tensors: Tensors) -> tuple[Band | None, LayoutForm | None] | None:
    """The band and layout of a bias whose other parts are plain tensors, which join `tensors`.

    Such a bias means the same in all calls of one signature, so a plan checks and lowers it once.
    For any other this returns None, and each call needs `lower`.
    """
    held: Any = attn_bias
    if type(held) in _CAUSAL_FORMS:
        return _CAUSAL_FORMS[type(held)]
    if type(held) is LaidOut and tensors["q"].is_cuda:  # A CPU's lengths are checked in each call.
        tensors.update(held.tensors)
        return held.band, held.form
    band, parts = None, {}
    if type(held) is MaskedBias:
        held, parts = held.base, {"dense": held.mask, "bias": held.bias}
    if isinstance(held, _BatchedBias) and type(held).materialize is AttentionBias.materialize:
        band, held = held._band(), held._tensor()
    if held is not None:
        if parts or type(held) not in PLAIN_TYPES:
            return None
        parts = {"dense" if held.dtype is torch.bool else "bias": held}
    dtypes = torch.float32, getattr(tensors["q"], "dtype", None)
    for name, x in parts.items():
        # A trained bias of another dtype is widened under autograd, so its gradients add unrounded.
        if type(x) in PLAIN_TYPES and (not x.requires_grad or x.dtype in dtypes):
            tensors[name] = x
        elif x is not None:
            return None
    return band, None


def gather(
    attn_bias: Bias,
    query: torch.Tensor,
    key: torch.Tensor,
    tensors: Tensors,
    is_eager: bool,
    may_pad: bool,
) -> tuple[Band | None, LayoutForm | None]:
    """`lower`, as what a `Request` holds of the mask. Its tensors are put into `tensors`.

    `is_eager` says that nothing traces or intercepts the call. With `may_pad`, nothing else in it
    counts sequences, so empty ones may be added.
    """
    mask = None
    is_ours = getattr(type(attn_bias), "materialize", None) is AttentionBias.materialize
    if is_ours and isinstance(attn_bias, VarlenBias) and query.shape[0] == 1:
        sizes = query.shape[1], cache_rows(query, key), query.device
        if is_eager:
            form, held = attn_bias._remembered_layout(*sizes)
            tensors.update(held)
            return attn_bias._band(), form
        if may_pad and torch.compiler.is_compiling() and isinstance(attn_bias, BlockDiagonalMask):
            layout = attn_bias._steady_layout(*sizes)
            mask = None if layout is None else MaskSpec(layout, attn_bias._band())
    mask = lower(attn_bias, query, key) if mask is None else mask
    tensors.update(mask.tensors())
    return mask.band, None if mask.layout is None else mask.layout.form


def page_size_of(attn_bias: Bias) -> int:
    """0 unless the bias lowers to a paged layout."""
    if getattr(type(attn_bias), "materialize", None) is not AttentionBias.materialize:
        return 0
    if isinstance(attn_bias, MaskedBias):
        return page_size_of(attn_bias.base)
    if isinstance(attn_bias, LaidOut):
        return attn_bias.form.page_size
    return attn_bias.page_size if isinstance(attn_bias, PagedBias) else 0


def lower_tensor(name: str, x: torch.Tensor, rank: int, dtype: torch.dtype, trains: bool) -> Any:
    """`MaskSpec.dense` or `MaskSpec.bias`, for a query of this rank and dtype."""
    if name == "dense":
        return in_rank_five(_broadcast.nonzero_entries(x), rank)
    # Each entry of a trained bias is owed a gradient, even where it repeats another.
    x = x if trains else unexpanded(x)
    is_read = x.dtype in (torch.float32, working_dtype(dtype))
    return in_rank_five(x if is_read else x.to(lse_dtype(dtype)), rank)


def lower(attn_bias: Bias, query: torch.Tensor, key: torch.Tensor) -> MaskSpec:
    """The mask for the caller's own `query` and `key` (rank 3, 4 or 5), or a `ValueError`.

    The heads of a rank-4 call become the ``G`` axis of the result's tensors. Those are
    differentiable views of the caller's.
    """
    if attn_bias is None:
        return _NO_MASK
    attn_bias = without_causal_bias(attn_bias, query, key)
    if isinstance(attn_bias, torch.Tensor):
        return MaskSpec(None, None, *_tensor_parts(attn_bias, query, key))
    if not isinstance(attn_bias, AttentionBias):
        raise ValueError(
            f"attn_bias is {attn_bias!r:.80}; it must be None, a tensor or an instance of "
            "fmha.AttentionBias"
        )
    if type(attn_bias).materialize is not AttentionBias.materialize:
        # A user's own bias means whatever that method returns.
        dtype = working_dtype(query.dtype)
        tensor = materialized(attn_bias, score_shape(query, key), dtype, query.device)
        return MaskSpec(None, None, *_tensor_parts(tensor, query, key))
    if not isinstance(attn_bias, (_BatchedBias, VarlenBias, LaidOut)):
        return _lower_arbitrary(attn_bias, query, key)

    layout = None
    if not isinstance(attn_bias, _BatchedBias):
        if query.shape[0] != 1:
            raise ValueError(
                f"{type(attn_bias).__name__} needs its sequences end to end in a batch of 1, but "
                f"query is {list(query.shape)}; pass x.flatten(0, 1)[None] for query, key and value"
            )
        layout = attn_bias._layout(query.shape[1], cache_rows(query, key), query.device)
    held = attn_bias._tensor()
    if held is None:
        return MaskSpec(layout, attn_bias._band())
    return MaskSpec(layout, attn_bias._band(), *_tensor_parts(held, query, key))


def _lower_arbitrary(attn_bias: AttentionBias, query: torch.Tensor, key: torch.Tensor) -> MaskSpec:
    if isinstance(attn_bias, (TileMask, KeyRangeMask)):
        return attn_bias._spec(score_shape(query, key), query.device)
    if not isinstance(attn_bias, MaskedBias):
        raise ValueError(
            f"attn_bias is a {type(attn_bias).__name__}, which defines no materialize(); add that "
            "method"
        )
    attn_bias._check()
    mask, spec = attn_bias.mask, lower(attn_bias.base, query, key)
    sizes = query.shape[1], cache_rows(query, key)
    if isinstance(mask, torch.Tensor):
        _check_tensor("mask", mask, query, key)
        dense = lower_tensor("dense", mask, query.ndim, query.dtype, False)
        spec = _both(spec, MaskSpec(dense=dense), *sizes)
    elif isinstance(mask, TileMask) and type(mask).materialize is AttentionBias.materialize:
        # A band counts within each sequence, where tiles count the rows of the tensors.
        may_add_band = spec.layout is None and spec.band is None
        spec = _both(spec, mask._spec(score_shape(query, key), query.device, may_add_band), *sizes)
    elif mask is not None:
        spec = _both(spec, lower(mask, query, key), *sizes)
    if attn_bias.bias is not None:
        own = MaskSpec(None, None, *_tensor_parts(attn_bias.bias, query, key, "bias"))
        spec = _both(spec, own, *sizes)
    return spec


def _both(base: MaskSpec, own: MaskSpec, queries: int, keys: int) -> MaskSpec:
    """`base` with the tensors of `own`. Parts of one kind are merged, which copies them."""
    bias = own.bias if base.bias is None else base.bias
    if base.bias is not None and own.bias is not None:
        wide = torch.promote_types(base.bias.dtype, torch.float32)
        bias = base.bias.to(wide) + own.bias

    dense = _merged(base.dense, own.dense, torch.logical_and)

    def common(a: AnyTiles, b: AnyTiles) -> AnyTiles:
        """The size of a common pool would have to be read from the device."""
        return both_tiles(_tiles.unpool(a, queries, keys), _tiles.unpool(b, queries, keys))

    tiles = _merged(base.tiles, own.tiles, common)
    if dense is not None and tiles is not None:
        tiles = common(tiles, classified(dense.expand(*dense.shape[:4], keys)))
        dense = None
    ranges = _merged(base.ranges, own.ranges, intersection)
    return MaskSpec(base.layout, base.band or own.band, dense, bias, tiles, ranges)


def _merged(a: _PartT | None, b: _PartT | None, merge: Callable[..., _PartT]) -> _PartT | None:
    if a is None or b is None:
        return b if a is None else a
    return merge(a, b)


def _tensor_parts(
    tensor: torch.Tensor, query: torch.Tensor, key: torch.Tensor, name: str = "attn_bias"
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """`MaskSpec.dense` and `MaskSpec.bias`."""
    _check_tensor(name, tensor, query, key)
    dtype = tensor.dtype
    if dtype != torch.bool and not dtype.is_floating_point:
        raise ValueError(
            f"{name} is {dtype}; it must be floating point (added to the scores) or "
            f"bool (True may attend): for a mask of 0 and 1, pass {name}.bool()"
        )
    if dtype == torch.bool:
        return lower_tensor("dense", tensor, query.ndim, query.dtype, False), None
    # Under vmap, a tensor does not tell whether it is trained.
    trains = tensor.requires_grad or (
        torch.is_grad_enabled() and torch._C._are_functorch_transforms_active()
    )
    if dtype not in (torch.float32, query.dtype) and not torch.is_grad_enabled():
        trains = False  # It is about to be copied, which should not store its repeats.
    return None, lower_tensor("bias", tensor, query.ndim, query.dtype, trains)


def _check_tensor(name: str, tensor: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> None:
    _broadcast.check_strided(name, tensor)
    _broadcast.check_device(name, tensor, query.device)
    _broadcast.check_broadcasts(name, tensor.shape, score_shape(query, key))
