"""`MaskedBias`: a mask and a bias, kept apart, over any other bias."""

from collections.abc import Sequence
from typing import Any

import torch

from fmha.attn_bias._base import AttentionBias, Device
from fmha.attn_bias._broadcast import check_is_mask, widened
from fmha.attn_bias._key_ranges import KeyRangeMask
from fmha.attn_bias._paged import PagedBias
from fmha.attn_bias._tile_mask import TileMask

Tensor = torch.Tensor


class MaskedBias(AttentionBias):
    """A key is visible where both `mask` and `base` allow it, and its score gains `bias`.

    Each tensor broadcasts to the scores on its own, and is indexed by the rows of the query and
    the key, whatever sequences `base` packs into them.

    Args:
        mask: A `TileMask`, a `KeyRangeMask` or a tensor. A boolean tensor is True where visible. An
            integer one hides exactly its zeros.
        bias: Added to the scaled scores. Its gradient has its own shape, and is 0 where hidden.
        base: Any other ``attn_bias``: causal, a window, packed sequences, a cache.
    """

    def __init__(
        self,
        mask: Tensor | TileMask | KeyRangeMask | None = None,
        bias: Tensor | None = None,
        *,
        base: AttentionBias | Tensor | None = None,
    ) -> None:
        self.mask, self.bias, self.base = mask, bias, base
        self._check()

    def __repr__(self) -> str:
        def brief(part: object) -> str:
            if isinstance(part, TileMask):
                return f"TileMask({list(part.shape)})"
            if isinstance(part, Tensor):
                return f"{str(part.dtype).removeprefix('torch.')} {list(part.shape)}"
            return type(part).__name__

        parts = {"mask": self.mask, "bias": self.bias, "base": self.base}
        words = (f"{name}={brief(part)}" for name, part in parts.items() if part is not None)
        return f"MaskedBias({', '.join(words)})"

    def _check(self) -> None:
        mask, bias, base = self.mask, self.bias, self.base
        if mask is not None and not isinstance(mask, (Tensor, TileMask, KeyRangeMask)):
            raise TypeError(
                f"mask must be a tensor, a TileMask, a KeyRangeMask or None, not "
                f"{type(mask).__name__}. Pass any other mask as base=."
            )
        if isinstance(mask, Tensor):
            check_is_mask(mask)
        if bias is not None and not isinstance(bias, Tensor):
            raise TypeError(
                f"bias must be a tensor or None, not {type(bias).__name__}. Pass a class of "
                "fmha.attn_bias as base=."
            )
        if bias is not None and not bias.is_floating_point():
            raise ValueError(
                f"bias is {bias.dtype}; it must be floating point. Pass a mask as mask="
            )
        if base is not None and not isinstance(base, (Tensor, AttentionBias)):
            raise TypeError(
                f"base must be a tensor, an fmha.AttentionBias or None, not {base!r:.80}."
            )

    def _additive(self, shape: Sequence[int], dtype: torch.dtype, device: Device) -> Tensor:
        self._check()
        for name, part in ("mask", self.mask), ("bias", self.bias), ("base", self.base):
            if isinstance(part, (Tensor, TileMask)):
                own = part.shape if isinstance(part, Tensor) else part._fitted(shape)[1]
                shape = widened(name, own, shape)
        total = torch.zeros((), dtype=dtype, device=device)
        if isinstance(self.base, AttentionBias):
            total = materialized(self.base, shape, dtype, device)
        elif self.base is not None:
            total = self.base.to(device)
        if total.dtype == torch.bool:
            total = torch.where(total, 0.0, -torch.inf)
        total = total.to(dtype) if self.bias is None else (total + self.bias.to(device)).to(dtype)
        if self.mask is not None:
            mask = self.mask
            mask = mask if isinstance(mask, Tensor) else mask.materialize(shape, dtype, device) == 0
            total = torch.where(mask.to(device) != 0, total, -torch.inf)
        return total.expand(widened("base", total.shape, shape))


def without_pools(attn_bias: Any) -> Any:
    """The same bias, in which every `TileMask` holds all its bits."""
    if isinstance(attn_bias, MaskedBias) and type(attn_bias).materialize is MaskedBias.materialize:
        mask, base = without_pools(attn_bias.mask), without_pools(attn_bias.base)
        return MaskedBias(mask, attn_bias.bias, base=base)
    return attn_bias._unpooled() if isinstance(attn_bias, TileMask) else attn_bias


def materialized(
    bias: AttentionBias, shape: Sequence[int], dtype: torch.dtype, device: Device
) -> Tensor:
    """`materialize`, with a column for each of the key's rows, even where `bias` is paged."""
    is_paged = isinstance(bias, PagedBias)
    width = bias._addressed_keys() if isinstance(bias, PagedBias) else shape[-1]
    tensor = bias.materialize((*shape[:-1], width), dtype=dtype, device=device)
    if not isinstance(tensor, Tensor):
        raise ValueError(
            f"{type(bias).__name__}.materialize() returned {type(tensor).__name__}, not a tensor"
        )
    if is_paged and tensor.shape[-1] < shape[-1]:
        hidden = False if tensor.dtype == torch.bool else -torch.inf
        tensor = torch.nn.functional.pad(tensor, (0, shape[-1] - tensor.shape[-1]), value=hidden)
    return tensor
