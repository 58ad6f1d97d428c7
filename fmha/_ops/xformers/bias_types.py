"""xFormers' ops list bias classes, where fmha's declare mask parts. This relates the two."""

from collections.abc import Iterable

import torch

from fmha import attn_bias
from fmha._spec.mask import MaskPart

_LAYOUTS = {
    attn_bias.BlockDiagonalMask: MaskPart.PACKED,
    attn_bias.BlockDiagonalPaddedKeysMask: MaskPart.PADDED,
    attn_bias.BlockDiagonalGappyKeysMask: MaskPart.GAPPY,
    attn_bias.PagedBlockDiagonalPaddedKeysMask: MaskPart.PAGED,
    attn_bias.PagedBlockDiagonalGappyKeysMask: MaskPart.PAGED,
}


def _parts_of_bias_types() -> dict[type, frozenset[MaskPart]]:
    base = attn_bias.AttentionBias
    table: dict[type, frozenset[MaskPart]] = {
        type(None): frozenset(),
        torch.Tensor: frozenset({MaskPart.BIAS}),
    }
    for cls in (getattr(attn_bias, name) for name in attn_bias.__all__):
        if isinstance(cls, type) and issubclass(cls, base) and cls is not base:
            parts = [part for family, part in _LAYOUTS.items() if issubclass(cls, family)]
            parts += [MaskPart.BAND] * (cls._band is not base._band)
            parts += [MaskPart.BIAS] * (cls._tensor is not base._tensor)
            table[cls] = frozenset(parts)
    table[attn_bias.MaskedBias] = frozenset({MaskPart.DENSE, MaskPart.BIAS})
    table[attn_bias.TileMask] = frozenset({MaskPart.TILES})
    table[attn_bias.KeyRangeMask] = frozenset({MaskPart.RANGES})
    return table


PARTS_OF_BIAS_TYPES = _parts_of_bias_types()


def is_listed(bias: object, listed: Iterable[type]) -> bool:
    """A subclass passes for a listed class unless it changes what the mask means."""
    listed = tuple(listed)
    for cls in type(bias).__mro__:
        if cls in listed:
            return True
        if cls in PARTS_OF_BIAS_TYPES or "materialize" in vars(cls):
            break
    return False
