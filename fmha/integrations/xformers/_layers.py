"""What programs import from ``xformers.ops`` along with attention, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import nn

Tensor = torch.Tensor


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Adds ``alpha * scaling * source[n]`` to ``input[index[n]]`` in place, and returns `input`."""
    if scaling is not None:
        source = source * scaling
    return input.index_add_(0, index, source.to(input.dtype), alpha=alpha)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each source, flattened and joined."""
    if len(sources) != len(indices):
        raise ValueError(
            f"there are {len(sources)} sources and {len(indices)} indices; give one for each"
        )
    rows = (source.index_select(0, index) for source, index in zip(sources, indices, strict=True))
    return torch.cat([chosen.flatten() for chosen in rows])


class SwiGLU(nn.Module):
    """``w3(silu(w1(x)) * w2(x))``. By default `w1` and `w2` are the halves of one layer, `w12`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        _pack_weights: bool = True,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.hidden_features = hidden_features or in_features
        self.out_features = out_features or in_features
        self.w12: nn.Linear | None = None
        if _pack_weights:
            self.w12 = nn.Linear(in_features, 2 * self.hidden_features, bias)
        else:
            self.w1, self.w2 = (nn.Linear(in_features, self.hidden_features, bias) for _ in "12")
        self.w3 = nn.Linear(self.hidden_features, self.out_features, bias)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = (self.w1(x), self.w2(x)) if self.w12 is None else self.w12(x).chunk(2, -1)
        return self.w3(nn.functional.silu(gate) * value)
