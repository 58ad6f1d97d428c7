"""Makes the mask classes known to PyTorch: as pytrees of their tensors, and to `torch.load`.

A tree's structure holds no length, so a program exported with one mask takes any other of its kind.
A bound that the caller stated is no length, and is part of the structure.
"""

import dataclasses
import json
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

from fmha.attn_bias._batched import LowerTriangularMaskWithTensorBias
from fmha.attn_bias._key_ranges import KeyRangeMask
from fmha.attn_bias._masked import MaskedBias
from fmha.attn_bias._mirror import Mirror
from fmha.attn_bias._neighborhood import NeighborhoodMask
from fmha.attn_bias._positions import fix_sizes
from fmha.attn_bias._tile_mask import TileMask

_AXES = ("_has_flat_heads", "_needs_rank_four")
# Without the enclosing band, which follows from the values.
_TILES = ("_cells", "_by_query", "_by_key", "_shape", "_slots", *_AXES)
_GRID = ("grid", "window", "dilation", "causal", "_saved_keys")
_ORDERS = ("_query_origins", "_query_places", "_key_origins", "_key_places")
_FIELDS: dict[type, tuple[str, ...]] = {
    LowerTriangularMaskWithTensorBias: ("_bias",),
    MaskedBias: ("mask", "bias", "base"),
    TileMask: _TILES,
    NeighborhoodMask: (*_TILES, *_GRID, "_in_bricks", *_ORDERS),
    KeyRangeMask: ("start", "end", "_most_ranges"),
}
# These are part of a tree's structure only where they differ from the class's default.
_OPTIONAL = ("_window", "_shared_prefix", "_is_stated", "_bound", *_AXES, "_most_ranges")
_NUMBERS = (
    "padding",
    "page_size",
    "_window_size",
    "window_left",
    "window_right",
    *_GRID,
    *_OPTIONAL,
)
# They follow the lengths, or nothing reads them. The classes have defaults for them.
_LEFT_OUT = ("_batch_sizes", "causal_diagonal")


class _Source:
    """The object that was flattened. It is no part of the structure, so any two are equal.

    Wrappers such as FSDP take a call's arguments apart and put them together again. That must give
    back the mask itself, with what the host knows of its lengths.
    """

    def __init__(self, mask: object = None) -> None:
        is_kept = mask is not None and not torch.compiler.is_dynamo_compiling()
        self._reference = weakref.ref(mask) if is_kept else None

    def mask(self) -> Any:
        """None for Dynamo, whose graph may read no tensor but the leaves."""
        if torch.compiler.is_dynamo_compiling() or self._reference is None:
            return None
        return self._reference()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Source, ()

    def __repr__(self) -> str:
        return "..."


class _Context(NamedTuple):
    children: tuple[str, ...]  # Without "k_seqinfo" if that is the queries' own.
    numbers: tuple[tuple[str, Any], ...]
    source: _Source


def register(classes: Iterable[type]) -> None:
    for cls in classes:
        if issubclass(cls, Mirror):
            names = [f"_{name}" for name in cls._TENSORS]
            names += ["padding"] * ("padding" in cls.__annotations__)
            _FIELDS[cls] = (*names, "_is_stated", "_bound")
        elif dataclasses.is_dataclass(cls):
            _FIELDS[cls] = tuple(x.name for x in dataclasses.fields(cls) if x.name not in _LEFT_OUT)
        _FIELDS.setdefault(cls, ())
        _register(cls)
        torch.serialization.add_safe_globals([cls])


def _register(cls: type) -> None:
    def unflatten(children: Iterable[Any], context: _Context) -> Any:
        return _unflatten(cls, list(children), context)

    _pytree.register_pytree_node(
        cls,
        _flatten,
        unflatten,
        serialized_type_name=f"fmha.attn_bias.{cls.__name__}",
        to_dumpable_context=lambda context: json.dumps(context[:2]),
        from_dumpable_context=_loaded,
        flatten_with_keys_fn=_flatten_with_keys,
    )


def _flatten(mask: Any) -> tuple[list[Any], _Context]:
    fields = {name: getattr(mask, name) for name in _FIELDS[type(mask)]}
    for name in _OPTIONAL:
        if name in fields and fields[name] == getattr(type(mask), name):
            del fields[name]
    if "k_seqinfo" in fields and fields["k_seqinfo"] is fields["q_seqinfo"]:
        del fields["k_seqinfo"]
    absent = [
        name for name, x in fields.items() if x is None and isinstance(mask, (MaskedBias, TileMask))
    ]
    children = {name: x for name, x in fields.items() if name not in (*_NUMBERS, *absent)}
    numbers = tuple((name, x) for name, x in fields.items() if name not in children)
    if isinstance(mask, Mirror):  # torch.export would let a size vary, and record no range for it.
        for x in children.values():
            fix_sizes(x)
    return list(children.values()), _Context(tuple(children), numbers, _Source(mask))


def _flatten_with_keys(mask: Any) -> tuple[list[tuple[Any, Any]], _Context]:
    children, context = _flatten(mask)
    return list(zip(map(_pytree.GetAttrKey, context.children), children, strict=True)), context


def _unflatten(cls: type, children: list[Any], context: _Context) -> Any:
    """It looks at no child, which need not be a tensor."""
    fields = dict(zip(context.children, children, strict=True))
    source = context.source.mask()
    if source is not None and all(getattr(source, name) is x for name, x in fields.items()):
        return source
    if "q_seqinfo" in fields:
        fields.setdefault("k_seqinfo", fields["q_seqinfo"])
    mask: Any = object.__new__(cls)
    for name, value in (*fields.items(), *context.numbers):
        setattr(mask, name, value)
    return mask


def _loaded(text: str) -> _Context:
    children, numbers = json.loads(text)
    numbers = [(name, tuple(x) if isinstance(x, list) else x) for name, x in numbers]
    return _Context(tuple(children), tuple(numbers), _Source())
