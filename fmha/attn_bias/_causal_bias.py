"""PyTorch's ``CausalBias``: a tensor in name only, whose memory is never initialised."""

from typing import Any

import torch

from fmha._spec.validation import check_types
from fmha.attn_bias._batched import (
    LowerTriangularFromBottomRightMask,
    LowerTriangularMask,
    LowerTriangularMaskWithTensorBias,
)
from fmha.attn_bias._masked import MaskedBias

Tensor = torch.Tensor


def is_causal_bias(x: object) -> bool:
    """By its name, or a method that subclasses inherit: importing its module takes seconds."""
    cls = type(x)
    if cls is Tensor or cls is torch.nn.Parameter:
        return False
    return cls.__name__ == "CausalBias" or hasattr(cls, "_lower_right")


def causal_mask(
    name: str, bias: Tensor, queries: int, keys: int
) -> LowerTriangularMask | LowerTriangularFromBottomRightMask:
    given: Any = bias
    if not hasattr(given, "variant"):
        raise TypeError(
            f"{name} was computed from a CausalBias, which holds no values. Pass the CausalBias "
            "itself: it needs no .to()."
        )
    if given.variant.name == "UPPER_LEFT":
        return LowerTriangularMask()
    if given.seq_len_kv - given.seq_len_q != keys - queries:
        raise ValueError(
            f"{name} is causal_lower_right({given.seq_len_q}, {given.seq_len_kv}), but the call "
            f"has {queries} queries and {keys} keys. Build it with those."
        )
    return LowerTriangularFromBottomRightMask()


def without_causal_bias(attn_bias: Any, query: Tensor, key: Tensor) -> Any:
    """`attn_bias`, with one of our causal masks where it is a ``CausalBias`` or has one as base."""
    if isinstance(attn_bias, MaskedBias):
        _refuse("MaskedBias.mask", attn_bias.mask)
        _refuse("MaskedBias.bias", attn_bias.bias)
        base = without_causal_bias(attn_bias.base, query, key)
        if base is not attn_bias.base:
            return MaskedBias(attn_bias.mask, attn_bias.bias, base=base)
    elif isinstance(attn_bias, LowerTriangularMaskWithTensorBias):
        _refuse("The tensor of LowerTriangularMaskWithTensorBias", attn_bias._bias)
    elif isinstance(attn_bias, Tensor) and is_causal_bias(attn_bias):
        check_types(query, key, key)
        if min(query.ndim, key.ndim) >= 3:  # Any other rank is refused later.
            return causal_mask("attn_bias", attn_bias, query.shape[1], key.shape[1])
    return attn_bias


def _refuse(name: str, part: object) -> None:
    if isinstance(part, Tensor) and is_causal_bias(part):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values. Pass it as attn_bias itself, or as "
            "the base= of a MaskedBias."
        )
