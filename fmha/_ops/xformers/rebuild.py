"""A bias object from its lowered form, for ops that read `Inputs` inside a compiled graph.

Lengths are read back from the device. Ops that implement only `run` never pay for that.
"""

import dataclasses
import itertools
from typing import Any

import torch

from fmha._ops.xformers.bias_types import PARTS_OF_BIAS_TYPES
from fmha._spec.mask import Band, Layout, MaskPart, MaskSpec, PooledTiles
from fmha.attn_bias import (
    KeyRangeMask,
    LowerTriangularMaskWithTensorBias,
    MaskedBias,
    TileMask,
    _GappySeqInfo,
    _PaddedSeqLenInfo,
    _SeqLenInfo,
)
from fmha.attn_bias._base import CAUSAL, Bias
from fmha.attn_bias._seqinfo import _PagedSpanInfo


def rebuild_bias(mask: MaskSpec, rank: int, key_rows: int, queries: int) -> Bias:
    """`queries` is needed for pooled tiles, which do not tell their size."""

    def in_rank(x: torch.Tensor) -> torch.Tensor:
        return x.squeeze(tuple(range(rank - 2, 3))).detach().requires_grad_(x.requires_grad)

    layout, band, dense, bias, tiles, ranges = mask.map_tensors(in_rank)
    rest: Bias = _positional_bias(MaskSpec(layout, band), key_rows)
    if mask.is_positional:
        return rest
    tensors = [x for x in (dense, bias) if x is not None]
    if len(tensors) == 1 and not (layout or tiles or ranges) and band in (None, CAUSAL):
        return tensors[0] if band is None else LowerTriangularMaskWithTensorBias(tensors[0])
    masks: list[Any] = [] if dense is None else [dense]
    if tiles is not None:
        rows = queries if isinstance(tiles, PooledTiles) else tiles.by_query.shape[-2]
        masks.append(TileMask(tiles, (*tiles.cells.shape[:-2], rows, key_rows)))
    if ranges is not None:
        masks.append(KeyRangeMask._of(ranges))
    if len(masks) == 2:
        rest = MaskedBias(masks.pop(), base=rest)
    if bias is None and rest is None:
        return masks[0]
    return MaskedBias(masks[0] if masks else None, bias, base=rest)


def _positional_bias(mask: MaskSpec, key_rows: int) -> Bias:
    if not mask.parts:
        return None
    fields = _band_fields(mask.band)
    if mask.layout is not None:
        layout = mask.layout
        infos = _stated_infos(layout) if layout.is_stated else _read_infos(layout, key_rows)
        fields |= {"q_seqinfo": infos[0], "k_seqinfo": infos[1], "block_tables": layout.pages}
        fields |= {"page_size": layout.page_size, "_shared_prefix": layout.shared_prefix}
    is_gappy = isinstance(fields.get("k_seqinfo"), _GappySeqInfo)
    # Two-sided windows come last: where a causal class says the same, more ops list that one.
    candidates: list[Any] = []
    for cls in sorted(PARTS_OF_BIAS_TYPES, key=lambda cls: "window_right" in _field_names(cls)):
        is_alike = PARTS_OF_BIAS_TYPES[cls] in (mask.parts, mask.parts - {MaskPart.BAND})
        if is_alike and cls is not type(None) and is_gappy == ("Gappy" in cls.__name__):
            bias: Any = object.__new__(cls)
            candidates.append(bias)
            vars(bias).update({name: fields.get(name) for name in _field_names(cls)})
    if mask.layout is not None and mask.band is not None:  # If no class states the window.
        candidates += [x.with_window(mask.band.left, mask.band.right) for x in candidates]
    for bias in candidates:
        if bias._band() == mask.band:
            return bias
    raise NotImplementedError(f"No bias class has the parts {mask.parts} and the band {mask.band}.")


def _field_names(cls: type) -> list[str]:
    return [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []


def _band_fields(band: Band | None) -> dict[str, Any]:
    left, right = (0, 0) if band is None else (band.left or 0, band.right or 0)
    return {"_window_size": left + 1, "window_left": left, "window_right": right}


def _stated_infos(layout: Layout) -> tuple[_SeqLenInfo, _SeqLenInfo]:
    queries = _SeqLenInfo._stated(layout.q_start, None, layout.max_q)
    starts: Any = layout.k_start
    if layout.k_len is None:
        is_shared = starts is layout.q_start
        return queries, queries if is_shared else _SeqLenInfo._stated(starts, None, layout.max_k)
    if layout.kind is MaskPart.GAPPY:
        return queries, _GappySeqInfo._stated(starts, layout.k_len, layout.max_k)
    count = layout.num_sequences
    if layout.kind is MaskPart.PAGED and starts is not None:
        return queries, _PagedSpanInfo._of_keys(
            starts[:count], layout.k_len - starts[:count], count
        )
    keys = _PaddedSeqLenInfo._of_keys(layout.k_len, count, layout.max_k)
    if starts is not None:
        keys._seqstart = starts
    return queries, keys


def _read_infos(layout: Layout, key_rows: int) -> tuple[_SeqLenInfo, _SeqLenInfo]:
    device = layout.q_start.device

    def packed(starts: torch.Tensor) -> _SeqLenInfo:
        lengths = [end - start for start, end in itertools.pairwise(starts.tolist())]
        return _SeqLenInfo.from_seqlens(lengths, device=device)

    count = layout.num_sequences
    starts = [] if layout.k_start is None else layout.k_start.tolist()[:count]
    lengths = [] if layout.k_len is None else layout.k_len.tolist()
    if layout.kind is MaskPart.PACKED and layout.k_start is not None:
        keys = packed(layout.k_start)
    elif layout.kind is MaskPart.GAPPY:
        keys = _GappySeqInfo.from_seqlens_gappy([*starts, key_rows], lengths, False, device=device)
    elif layout.kind is MaskPart.PAGED and starts:
        lengths = [end - start for start, end in zip(starts, lengths, strict=True)]
        keys = _GappySeqInfo.from_seqlens_gappy(starts, lengths, True, device=device)
    else:
        keys = _PaddedSeqLenInfo.from_seqlens_padded(lengths, layout.max_k, device=device)
    return packed(layout.q_start), keys
