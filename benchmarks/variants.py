"""Well-known variants of attention. The benchmark, the tests and the gallery all use these.

Each is made for a number of query heads and a length. Its docstring is its caption in the gallery.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import fmha
from fmha.attn_bias import MaskedBias, NeighborhoodMask, TileMask


class Variant(NamedTuple):
    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    attn_bias: Any = None  # A faster way to say all that the two functions do.
    table: torch.Tensor | None = None  # What can be trained. Its first axis is one of heads.

    def arguments(self, length: int, device: str) -> dict[str, Any]:
        """For `fmha.memory_efficient_attention`."""
        if self.attn_bias is not None:
            return {"attn_bias": self.attn_bias}
        mask = None
        if self.mask_mod is not None:
            mask = TileMask.from_function(self.mask_mod, None, None, length, length, device)
        return {"attn_bias": mask, "score_mod": self.score_mod}


def causal(heads: int, length: int, device: str) -> Variant:
    """Each query sees the keys up to its own."""
    return Variant(mask_mod=lambda b, h, i, j: j <= i)


def relative_table(heads: int, length: int, device: str) -> Variant:
    """Each head has a bias for each distance, which may be trained."""
    table = torch.randn(heads, 2 * length, device=device, dtype=torch.bfloat16).requires_grad_()
    return Variant(lambda score, b, h, i, j: score + table[h, j - i + length], table=table)


def alibi(heads: int, length: int, device: str) -> Variant:
    """A causal score falls with the distance, at a slope that each head has for itself."""
    slopes = 2 ** (-8 * torch.arange(1, heads + 1, device=device) / heads)
    return Variant(
        score_mod=lambda score, b, h, i, j: score - slopes[h] * (i - j),
        mask_mod=lambda b, h, i, j: j <= i,
    )


def softcap(heads: int, length: int, device: str) -> Variant:
    """Causal scores are bent to stay between -30 and 30."""
    return Variant(
        score_mod=lambda score, b, h, i, j: 30 * torch.tanh(score / 30),
        mask_mod=lambda b, h, i, j: j <= i,
    )


def prefix_lm(heads: int, length: int, device: str) -> Variant:
    """Every query sees the prompt, here the first third. The rest is causal."""
    return Variant(mask_mod=lambda b, h, i, j: (j < length // 3) | (j <= i))


def documents(heads: int, length: int, device: str) -> Variant:
    """Causal documents of unequal lengths share one row of the batch."""
    ends = torch.tensor([0.07, 0.3, 0.35, 0.62, 0.71, 0.9], device=device) * length
    document = torch.bucketize(torch.arange(length, device=device), ends.long())
    return Variant(mask_mod=lambda b, h, i, j: (document[i] == document[j]) & (j <= i))


def sliding_window(heads: int, length: int, device: str) -> Variant:
    """Each query sees the latest keys, here a sixteenth of all."""
    return Variant(mask_mod=lambda b, h, i, j: (j <= i) & (i - j < length // 16))


def dilated_window(heads: int, length: int, device: str) -> Variant:
    """Each query sees every fourth key on both sides, up to an eighth of the length away."""
    return Variant(mask_mod=lambda b, h, i, j: (abs(i - j) <= length // 8) & ((i - j) % 4 == 0))


def image_window(heads: int, length: int, device: str) -> Variant:
    """Each pixel of a square image sees a square around itself, which shifts at the border."""
    side = math.isqrt(length)
    reach = side // 8

    def is_near(i: torch.Tensor, j: torch.Tensor) -> torch.Tensor:
        return abs(i.clamp(reach, side - 1 - reach) - j) <= reach

    return Variant(
        mask_mod=lambda b, h, i, j: is_near(i // side, j // side) & is_near(i % side, j % side),
        attn_bias=NeighborhoodMask((side, side), 2 * reach + 1, device=device),
    )


def video_window(heads: int, length: int, device: str) -> Variant:
    """The same in a video of n frames of 2n by 3n tokens, with a window of n/2 by n by n."""
    n = round((length / 6) ** (1 / 3))
    grid, window = (n, 2 * n, 3 * n), (n // 2, n, n)

    def is_near(i: torch.Tensor, j: torch.Tensor, axis: int) -> torch.Tensor:
        i, j = (x // math.prod(grid[axis + 1 :]) % grid[axis] for x in (i, j))
        first = (i - window[axis] // 2).clamp(0, grid[axis] - window[axis])
        return (first <= j) & (j < first + window[axis])

    return Variant(
        mask_mod=lambda b, h, i, j: is_near(i, j, 0) & is_near(i, j, 1) & is_near(i, j, 2),
        attn_bias=NeighborhoodMask(grid, window, device=device),
    )


def chosen_keys(heads: int, length: int, device: str) -> Variant:
    """Each key head, shared by two causal query heads, keeps the keys with the highest bias."""
    bias = torch.randn(heads // 2, length, device=device, requires_grad=True)
    best = bias.topk(length // 8).indices
    kept = torch.zeros_like(bias, dtype=torch.bool).scatter(1, best, True)
    by_group = kept[None, :, None, None], bias[None, :, None, None]  # [1, G, 1, 1, N]
    return Variant(
        score_mod=lambda score, b, h, i, j: score + bias[h // 2, j],
        mask_mod=lambda b, h, i, j: kept[h // 2, j] & (j <= i),
        attn_bias=MaskedBias(*by_group, base=fmha.LowerTriangularMask()),
        table=bias,
    )


Maker = Callable[[int, int, str], Variant]
GALLERY: tuple[Maker, ...] = (
    *(relative_table, alibi, softcap, prefix_lm, documents, sliding_window, dilated_window),
    *(image_window, video_window, chosen_keys),
)


def small_length(make: Maker) -> int:
    """One that suits its grid, for a picture or a test."""
    return 384 if make is video_window else 256
