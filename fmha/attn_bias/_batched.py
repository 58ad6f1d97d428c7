"""Biases for which every batch entry is one sequence."""

from dataclasses import dataclass

import torch

from fmha._spec.addressing import unexpanded
from fmha._spec.mask import Band
from fmha.attn_bias._base import (
    CAUSAL,
    CAUSAL_FROM_BOTTOM_RIGHT,
    AttentionBias,
    Device,
    band_matrix,
    causal_window,
    narrowed_window,
    two_sided_window,
)


class _BatchedBias(AttentionBias):
    def _visible(self, queries: int, keys: int, device: torch.device) -> torch.Tensor:
        return band_matrix(self._band(), queries, keys, device)

    def __repr__(self) -> str:
        held = getattr(self, "_bias", None)
        bias = f"bias of shape {list(held.shape)}" if isinstance(held, torch.Tensor) else ""
        return f"{type(self).__name__}({bias})"


class LowerTriangularMask(_BatchedBias):
    """Causal: query ``i`` sees keys ``0`` to ``i``. `device` is accepted and unused."""

    def __init__(self, device: Device | None = None) -> None:
        pass

    def add_bias(self, bias: torch.Tensor) -> "LowerTriangularMaskWithTensorBias":
        """This mask, with `bias` on top of any tensor that it already holds."""
        self._check_derivable("add_bias")
        result, held = LowerTriangularMaskWithTensorBias(bias), self._tensor()
        if held is not None:
            result._bias = _combined(held, result._tensor())
        return result

    def _band(self) -> Band:
        return CAUSAL


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """Causal, together with an additive or boolean tensor."""

    def __init__(self, bias: torch.Tensor) -> None:
        self._bias = bias

    def _tensor(self) -> torch.Tensor:
        if not isinstance(self._bias, torch.Tensor):
            raise ValueError(f"bias is a {type(self._bias).__name__}; it must be a tensor")
        return self._bias


class LowerTriangularFromBottomRightMask(_BatchedBias):
    """Causal, with the last query aligned to the last key, as when earlier keys are cached."""

    def make_local_attention(
        self, window_size: int
    ) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        self._check_derivable("make_local_attention")
        window_size = narrowed_window(window_size, self._band())
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _band(self) -> Band:
        return CAUSAL_FROM_BOTTOM_RIGHT


@dataclass(eq=False)
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """Bottom-right causal, limited to the latest `_window_size` keys."""

    _window_size: int

    def __post_init__(self) -> None:
        self._check_window()

    def _band(self) -> Band:
        return causal_window(self._window_size, bottom_right=True)


@dataclass(eq=False)
class LocalAttentionFromBottomRightMask(_BatchedBias):
    """The bottom-right diagonal, with `window_left` keys before it and `window_right` after."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        self._check_window()

    def _band(self) -> Band:
        return two_sided_window(self.window_left, self.window_right)


def _combined(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """One additive or boolean tensor that has the effect of both."""
    for tensor in first, second:
        if tensor.dtype != torch.bool and not tensor.is_floating_point():
            raise ValueError(f"bias is {tensor.dtype}; it must be floating point or bool")
    first, second = (x if x.requires_grad else unexpanded(x) for x in (first, second))
    if first.dtype == torch.bool:
        first, second = second, first
    if first.dtype == torch.bool:
        return first & second
    if second.dtype == torch.bool:
        return torch.where(second, first, -torch.inf)
    return first.to(torch.promote_types(first.dtype, torch.float32)) + second
