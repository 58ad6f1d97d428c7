"""A mask as a few lines of text."""

import torch

_LONGEST_SIDE = 16
_HIDDEN, _VISIBLE = "··", "██"
_SHADES = ("░░", "▒▒", "▓▓")


def draw(visible: torch.Tensor) -> list[str]:
    """Lines for a grid of fractions from 0 (hidden) to 1 (visible), shrunk to fit a screen."""
    height, width = (min(side, _LONGEST_SIDE) for side in visible.shape)
    rows = visible.cpu().double().tensor_split(height)
    return [
        "".join(_shade(block.mean().item()) for block in row.tensor_split(width, dim=1))
        for row in rows
    ]


def _shade(fraction: float) -> str:
    if 0 < fraction < 1:
        return _SHADES[int(fraction * len(_SHADES))]
    return _VISIBLE if fraction else _HIDDEN
