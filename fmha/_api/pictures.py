"""Attention weights as a picture."""

import itertools
import math
import os
from typing import Any

import torch

Tensor = torch.Tensor
_MOST_PANELS, _MOST_COLUMNS = 64, 4
_MOST_SIDE = 512  # Entries. More would be lost between the pixels.
_DECADES = 5  # Of the colours, below the largest weight.
_PANEL_INCHES = 2.8


def plot_attention_weights(weights: Tensor, path: str | os.PathLike[str] | None = None) -> Any:
    """Draws ``[..., rows, keys]``, as from `attention_weights`, in a panel for each head.

    The colours are logarithmic, and a weight of 0 is grey. Where entries share a pixel, the largest
    is drawn. It needs matplotlib.

    Args:
        path: A file to save it in, such as ``weights.png``.

    Returns:
        A ``matplotlib.figure.Figure``.
    """
    if not isinstance(weights, Tensor):
        raise TypeError(f"weights must be a torch.Tensor, not {type(weights).__name__}.")
    leading = weights.shape[:-2]
    if weights.ndim < 2 or not weights.numel() or leading.numel() > _MOST_PANELS:
        raise ValueError(
            f"weights is {list(weights.shape)}; it must be [..., rows, keys], not empty, with at "
            f"most {_MOST_PANELS} heads in all. Index it, as in weights[0, :8]."
        )
    try:
        from matplotlib import colormaps, colors, figure, ticker
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("A plot needs matplotlib: pip install matplotlib") from error

    rows, keys = weights.shape[-2:]
    sides = min(rows, _MOST_SIDE), min(keys, _MOST_SIDE)
    images = weights.detach().float().reshape(-1, rows, keys)
    images = torch.nn.functional.adaptive_max_pool2d(images, sides).cpu()
    shown = images[images.isfinite() & (images > 0)]
    least, most = map(float, shown.aminmax()) if len(shown) else (1.0, 1.0)
    norm = colors.LogNorm(min(max(least, most / 10**_DECADES), most / 10), most)
    palette = colormaps["viridis"].with_extremes(bad="#ececec")

    columns = min(len(images), _MOST_COLUMNS)
    lines = math.ceil(len(images) / columns)
    size = _PANEL_INCHES * columns + 1, _PANEL_INCHES * lines + 0.2
    result = figure.Figure(size, layout="constrained")
    places, extent = itertools.product(*map(range, leading)), (-0.5, keys - 0.5, rows - 0.5, -0.5)
    for number, (image, place) in enumerate(zip(images, places, strict=True)):
        panel = result.add_subplot(lines, columns, number + 1, xlabel="key", ylabel="query")
        drawn = panel.imshow(
            image.numpy(), palette, norm, aspect="auto", interpolation="nearest", extent=extent
        )
        panel.set_title(str(list(place)) if len(images) > 1 else "", fontsize="medium")
        for axis in panel.xaxis, panel.yaxis:
            axis.set_major_locator(ticker.MaxNLocator(4, integer=True, min_n_ticks=1))
    result.colorbar(drawn, ax=result.axes, label="weight")
    if path is not None:
        result.savefig(path)
    return result
