"""The attention interface."""

import sys
from typing import Any

import torch

from fmha._api.attention import memory_efficient_attention
from fmha._call.attend import attend
from fmha._spec.request import HEADS_FIRST_TO_LAST as _AXES
from fmha.attn_bias import (
    AttentionBias,
    LocalAttentionFromBottomRightMask,
    LowerTriangularFromBottomRightMask,
    MaskedBias,
)
from fmha.attn_bias._base import Bias
from fmha.integrations.transformers import _documents
from fmha.integrations.transformers._structure import Structure, has_structure

Tensor = torch.Tensor

# They change the result, and only a kernel written for the model that passes them reads them.
_UNREAD = {"indices", "block_indices", "sinks", "head_mask"}
_UNREAD |= {"block_table", "k_cache", "read_index", "write_index"}


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """``[B, M, heads, Kv]`` from ``[B, heads, length, size]``; there are no weights to return."""
    if others.get("output_attentions") or not _UNREAD.isdisjoint(others):
        _check_understood(module, others)
    (entries, _, queries, _), (batch, groups, keys, _) = query.shape, key.shape
    if entries != batch:  # Learned queries, which eager attention broadcasts.
        batch = max(entries, batch)
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    sizes = batch, queries, keys
    p = dropout if getattr(module, "training", True) else 0.0
    scores: dict[str, Any] = {"softcap": softcap} if softcap else {}
    if s_aux is not None:
        scores["sinks"] = s_aux.reshape(groups, -1)

    q_starts, k_starts = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    has_starts = q_starts is not None or k_starts is not None
    added, positions = position_bias, None
    if has_structure(attention_mask):
        structure = attention_mask.structure
        if attention_mask.sizes == sizes:
            positions = others.get("position_ids")
        else:  # It is meant to broadcast, or else the call will say that it does not fit.
            structure = Structure(is_padded=structure.is_padded)
            added = _sum(added, attention_mask + 0)
    elif attention_mask is None:
        causal = _is_causal(module, is_causal)
        window = others.get("sliding_window") if causal or has_starts else None
        structure = Structure(_band(causal, window))
    elif attention_mask.dtype == torch.bool:
        structure = Structure(keys=attention_mask)
    else:
        structure, added = Structure(), _sum(added, attention_mask)

    if has_starts:
        structure = _documents.by_starts(structure, q_starts, k_starts, sizes, query.device)
    elif isinstance(positions, Tensor) and (1, queries) == (batch, keys) == positions.shape:
        structure = _documents.by_positions(structure, positions, query.device)

    if added is None and structure.documents is not None:
        q, k, v = (
            x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (query, key, value)
        )
        out = attend(q, k, v, structure.documents, p, scaling, None, None, scores, _AXES)[0]
        return out.view(batch, -1, *out.shape[2:]), None
    # The portable backend would loop over the sequences, which costs a CPU more than it saves.
    if added is None and structure.spans is not None and s_aux is None and not query.is_cpu:
        return decode(query, key, value, structure, {"p": p, "scale": scaling, **scores}), None
    bias: Bias = structure.band
    if structure.keys is not None or added is not None:
        bias = MaskedBias(structure.keys, added, base=structure.band)
    return attend(query, key, value, bias, p, scaling, None, None, scores, _AXES)[0], None


def decode(
    query: Tensor, key: Tensor, value: Tensor, structure: Structure, options: dict[str, Any]
) -> Tensor:
    """Each key head of each entry is a sequence, so the decoders read the cache where it lies."""
    batch, groups, keys, _ = key.shape
    q = query.reshape(1, batch * groups, 1, -1, query.shape[3])
    k, v = (x.reshape(1, -1, 1, 1, x.shape[3]) for x in (key, value))
    bias = structure.cache_bias(groups, keys, key.device)
    return memory_efficient_attention(q, k, v, bias, **options).view(batch, 1, query.shape[1], -1)


def _sum(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second


def _is_causal(module: torch.nn.Module, is_causal: bool | None) -> bool:
    """For a call without a mask, which our mask interface never causes.

    Eager attention then hides nothing. Code that runs a decoder's layers by itself does rely on the
    flag, but transformers also has encoders that were copied from a decoder along with it.
    """
    flag = getattr(module, "is_causal", False)
    if type(module).__module__.startswith("transformers.models."):
        is_decoder = hasattr(module, "layer_idx") and _makes_causal_masks(type(module).__module__)
        return bool(flag) and is_causal is not False and is_decoder
    return bool(flag if is_causal is None else is_causal)


@torch.compiler.assume_constant_result
def _makes_causal_masks(modeling_file: str) -> bool:
    return any(x.startswith("create_") and "causal" in x for x in vars(sys.modules[modeling_file]))


def _band(is_causal: bool, window: int | tuple[int, int] | None) -> AttentionBias | None:
    """As ``flash_attention_2`` reads the two."""
    if window is None:
        return LowerTriangularFromBottomRightMask() if is_causal else None
    reaches = window if isinstance(window, (tuple, list)) else (window - 1, window - 1)
    left, right = (sys.maxsize if reach < 0 else reach for reach in reaches)
    return LocalAttentionFromBottomRightMask(left, 0 if is_causal else right)


def _check_understood(module: torch.nn.Module, others: dict[str, Any]) -> None:
    for name in sorted(_UNREAD):
        if others.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} passes {name}, which attn_implementation="fmha" does '
                'not read. Load this model with "eager".'
            )
    if others.get("output_attentions"):
        raise NotImplementedError(
            'attn_implementation="fmha" forms no attention weights; for output_attentions=True, '
            'load the model with "eager".'
        )
