"""Fits the tensors of a mask or bias to the scores of a call."""

from collections.abc import Sequence

import torch

from fmha._spec.addressing import unexpanded
from fmha._spec.geometry import cache_rows

Shape = tuple[int, ...]

_AXES = {3: ("B", "Mq", "Mk"), 4: ("B", "H", "Mq", "Mk"), 5: ("B", "G", "H", "Mq", "Mk")}
_MEANINGS = {"B": "batch", "G": "groups", "H": "heads", "Mq": "queries", "Mk": "keys"}


def score_shape(query: torch.Tensor, key: torch.Tensor) -> Shape:
    return (query.shape[0], *query.shape[2:-1], query.shape[1], cache_rows(query, key))


def check_strided(name: str, tensor: torch.Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        raise ValueError(f"{name} is a nested or sparse tensor; pass a dense one")


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device} and query on {device}; move it with .to()")


def check_broadcasts(name: str, shape: Sequence[int], scores: Shape) -> None:
    missing = len(scores) - len(shape)
    if missing < 0:
        raise ValueError(f"{_misfit(name, shape, scores)}: it has {-missing} more axes; drop them")
    for axis, size in enumerate(shape):
        if size != 1 and size != scores[missing + axis]:
            raise ValueError(
                f"{_misfit(name, shape, scores)}: axis {axis_name(missing + axis, scores)} has "
                f"size {size}; give each axis that size or 1"
            )
    # Broadcasting from the right would quietly take a batch axis for a head axis of the same size.
    if missing and len(shape) > 2 and shape[0] != 1 and shape[0] == scores[0]:
        raise ValueError(
            f"{name} is {list(shape)}, whose first axis could be the batch or the heads of "
            f"{_described(scores)}; add the missing axes with unsqueeze"
        )


def axis_name(axis: int, scores: Shape) -> str:
    letter = _AXES[len(scores)][axis]
    return f"{letter} ({_MEANINGS[letter]})"


def _described(scores: Shape) -> str:
    return f"[{', '.join(_AXES[len(scores)])}] = {list(scores)}"


def _misfit(name: str, shape: Sequence[int], scores: Shape) -> str:
    return f"{name} is {list(shape)}, which does not broadcast to {_described(scores)}"


def widened(name: str, held: Sequence[int], shape: Sequence[int]) -> Shape:
    """The `shape` of `materialize`, of any rank, broadcast with the leading axes of a tensor."""
    rank = max(len(held), len(shape))
    own, asked = ((1,) * (rank - len(x)) + tuple(x) for x in (held, shape))
    wide = (*(a if b == 1 else b for a, b in zip(own[:-2], asked, strict=False)), *asked[-2:])
    if any(size not in (1, wanted) for size, wanted in zip(own, wide, strict=True)):
        raise ValueError(
            f"{name} is {list(held)}, which does not broadcast to shape, {list(shape)}"
        )
    return wide


def in_rank_five(tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """A view ``[B|1, G|1, H|1, _, _]`` of a tensor that broadcasts to scores of `rank`."""
    sizes = (1,) * (rank - tensor.ndim) + tuple(tensor.shape)
    return tensor.view(*sizes[:-2], *(1,) * (5 - rank), *sizes[-2:])


def check_is_mask(mask: torch.Tensor) -> None:
    if mask.is_floating_point() or mask.is_complex():
        raise TypeError(
            f"mask is {mask.dtype}, in which 0 could mean visible or hidden. For an additive mask "
            "(0 is visible, -inf is hidden) pass mask == 0; for one of ones and zeros, mask != 0."
        )


def nonzero_entries(mask: torch.Tensor) -> torch.Tensor:
    """A boolean or integer mask as a boolean one, with expanded axes shrunk to size 1."""
    return unexpanded(mask) if mask.dtype == torch.bool else unexpanded(mask) != 0
