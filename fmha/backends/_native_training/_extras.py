"""The optional tensors of a call, as the kernels take them: bias, modifiers and sparse masks."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import torch

from fmha import _tiles
from fmha._core.mask import MaskSpec, Ranges
from fmha._core.problem import Problem

Tensor = torch.Tensor
Fields = tuple[tuple[str, Any], ...]

_ALIGNMENT_ELEMENTS = 8
# Batch entries that share a larger bias would each fetch it from memory, not the L2 cache.
_CACHED_BIAS_BYTES = 16 << 20


class ScoreKind(enum.IntEnum):
    """As in csrc/cuda/common/modifiers.cuh."""

    PLAIN = 0
    STAGED_BIAS = 1
    ANY_TERMS = 2
    CAPPED = 3


class Extras(NamedTuple):
    tensors: tuple[Tensor | None, ...]  # Keeps them alive until the launch.
    addresses: tuple[int, ...]  # The fields of ``fmha_buffers`` from ``bias`` to ``range_reach``.
    fields: Fields  # Of ``fmha_problem``.


_NO_EXTRAS = Extras((), (0,) * 10, ())


def score_kind(problem: Problem) -> ScoreKind:
    """The least that a variant must be able to do."""
    bias = problem.mask.bias
    if problem.softcap is not None:
        return ScoreKind.CAPPED
    if problem.alibi_slopes is not None:
        return ScoreKind.ANY_TERMS
    if bias is None:
        return ScoreKind.PLAIN
    # Tiles of it must start at aligned addresses, which those of a ragged sequence do not.
    stageable = problem.mask.layout is None and bias.dtype == problem.q.dtype
    return ScoreKind.STAGED_BIAS if stageable and all(_steps(bias)[3:]) else ScoreKind.ANY_TERMS


def is_sparse(mask: MaskSpec) -> bool:
    return mask.dense is not None or mask.tiles is not None or mask.ranges is not None


def extras_of(problem: Problem, scores: ScoreKind) -> Extras:
    """Launches the kernels that classify the mask's tiles, if it has any."""
    mask = problem.mask
    if not scores and problem.sinks is None and mask.is_positional:
        return _NO_EXTRAS
    fields: dict[str, Any] = {"softcap": problem.softcap or 0.0}
    bias, slopes = mask.bias, problem.alibi_slopes
    if bias is not None:
        if must_copy_bias(bias, scores):
            bias = _aligned_copy(bias)
        batch, group, head, row, column = _steps(bias)
        fields["bias"] = (batch, row, group, head, column)
        fields["bias_is_float32"] = bias.dtype == torch.float32
        is_large = _unexpanded(bias).numel() * bias.element_size() > _CACHED_BIAS_BYTES
        fields["batch_fastest"] = batch == 0 and is_large
    if slopes is not None:
        fields["alibi_sequence_stride"] = _steps(slopes)[0]

    queries, keys = problem.q.shape[1], problem.k.shape[1]
    tiles = mask.tiles if mask.dense is None else _tiles.classify(mask.dense, queries, keys)
    if tiles is not None:
        fields.update(zip(tiles._fields, map(row_strides, tiles), strict=True))
    ranges: tuple[Tensor | None, ...] = (None,) * 4
    if mask.ranges is not None:
        start, end = mask.ranges
        if start.stride() != end.stride():
            start, end = start.contiguous(), end.contiguous()
        bounds, reach = _tiles.summarize(Ranges(start, end), keys)
        ranges = (start, end, bounds, reach)
        fields["range_count"] = start.shape[-1]
        fields["ranges"] = row_strides(start)
        fields["range_bounds"], fields["range_reach"] = row_strides(bounds), row_strides(reach)

    tensors = (bias, slopes, problem.sinks, *(tiles or (None,) * 3), *ranges)
    addresses = tuple(0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    return Extras(tensors, addresses, tuple(fields.items()))


def must_copy_bias(bias: Tensor, scores: ScoreKind) -> bool:
    """The bias may be on the meta device."""
    *outer, column = _steps(bias)
    if scores is not ScoreKind.STAGED_BIAS:
        return column > 1  # Readable, but each lane would fetch a sector of its own.
    offsets = (*outer, bias.storage_offset(), bias.data_ptr() // bias.element_size())
    return column != 1 or any(offset % _ALIGNMENT_ELEMENTS for offset in offsets)


def row_strides(tensor: Tensor) -> tuple[int, int, int, int]:
    """The ``fmha_strides`` of a tensor that starts with ``[B|1, G|1, H|1, rows]``."""
    batch, group, head, row = _steps(tensor)[:4]
    return batch, row, group, head


def _steps(tensor: Tensor) -> tuple[int, ...]:
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    return tuple(0 if size == 1 else stride for size, stride in sizes_and_strides)


def _unexpanded(tensor: Tensor) -> Tensor:
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]


def _aligned_copy(bias: Tensor) -> Tensor:
    bias = _unexpanded(bias)
    *outer, columns = bias.shape
    padded = bias.new_empty((*outer, columns + -columns % _ALIGNMENT_ELEMENTS))
    return padded[..., :columns].copy_(bias)
