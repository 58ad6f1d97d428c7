"""xFormers' ops list bias classes, where fmha's declare mask parts. This relates the two."""

from collections.abc import Iterable

import torch

from fmha import attn_bias
from fmha._spec.mask import MaskPart
from fmha.attn_bias._varlen import VarlenBias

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
            has_rule = getattr(cls, "_RULE", None) is not None
            parts += [MaskPart.BAND] * (has_rule or cls._band not in (base._band, VarlenBias._band))
            parts += [MaskPart.BIAS] * (cls._tensor is not base._tensor)
            table[cls] = frozenset(parts)
    table[attn_bias.MaskedBias] = frozenset({MaskPart.DENSE, MaskPart.BIAS})
    table[attn_bias.TileMask] = table[attn_bias.NeighborhoodMask] = frozenset({MaskPart.TILES})
    table[attn_bias.KeyRangeMask] = frozenset({MaskPart.RANGES})
    return table


PARTS_OF_BIAS_TYPES = _parts_of_bias_types()


def beyond_its_class(bias: object) -> str | None:
    """What `bias` means that an op which goes by its class would miss, as that op's reason."""
    while isinstance(bias, attn_bias.MaskedBias):
        bias = bias.base
    if not isinstance(bias, VarlenBias):
        return None
    if bias._window is not None:
        return "attn_bias has a window from with_window; needs a class that states its whole rule"
    if bias.q_seqinfo._is_stated:
        return "attn_bias is from from_cu_seqlens, so it may leave rows out; needs from_seqlens"
    return None


def is_listed(bias: object, listed: Iterable[type]) -> bool:
    """A subclass passes for a listed class unless it changes what the mask means."""
    listed = tuple(listed)
    for cls in type(bias).__mro__:
        if cls in listed:
            return True
        if cls in PARTS_OF_BIAS_TYPES or "materialize" in vars(cls):
            break
    return False
