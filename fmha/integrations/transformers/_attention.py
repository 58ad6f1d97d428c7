"""The attention interface."""

from __future__ import annotations

from typing import Any

import torch

from fmha._api import memory_efficient_attention
from fmha._core.inputs import Bias
from fmha.attn_bias import LowerTriangularMask, MaskedBias
from fmha.integrations import _heads_first
from fmha.integrations.transformers._structure import Structure, StructuredMask

Tensor = torch.Tensor

# They change the result, and only a kernel written for the model that passes them reads them.
_UNREAD = ("indices", "block_indices", "block_table", "sinks")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """``[B, M, heads, Kv]`` from ``[B, heads, length, size]``; there are no weights to return."""
    _check_understood(module, attention_mask, others)
    batch, groups = key.shape[:2]
    options: dict[str, Any] = {"p": dropout, "scale": scaling, "softcap": softcap or None}
    if s_aux is not None:
        options["sinks"] = s_aux.reshape(groups, -1)

    added = position_bias
    if isinstance(attention_mask, StructuredMask):
        structure = attention_mask.structure
        if attention_mask.shape[2:] != (query.shape[2], key.shape[2]):
            # It is meant to broadcast, or else the call will say that it does not fit.
            structure, added = Structure(), _sum(added, attention_mask.dense())
    elif attention_mask is None:
        is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        structure = Structure(LowerTriangularMask() if is_causal and query.shape[2] > 1 else None)
    elif attention_mask.dtype == torch.bool:
        structure = Structure(keys=_in_rank_five(attention_mask, groups))
    else:
        structure, added = Structure(), _sum(added, attention_mask)

    if added is None and structure.documents is not None:
        q, k, v = (
            x.transpose(1, 2).flatten(0, 1).transpose(0, 1)[None] for x in (query, key, value)
        )
        out = _heads_first.attend(q, k, v, structure.documents, **options)
        return out.view(batch, -1, *out.shape[2:]), None
    # The portable backend would loop over the sequences, which costs a CPU more than it saves.
    if added is None and structure.spans is not None and s_aux is None and not query.is_cpu:
        return decode(query, key, value, structure, options), None
    return _heads_first.attend(query, key, value, _bias(structure, added, groups), **options), None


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


def _in_rank_five(x: Tensor, groups: int) -> Tensor:
    return _heads_first.grouped(x[(None,) * (4 - x.ndim)], groups)


def _bias(structure: Structure, added: Tensor | None, groups: int) -> Bias:
    if structure.keys is None and added is None:
        return structure.band
    added = None if added is None else _in_rank_five(added, groups)
    return MaskedBias(structure.keys, added, base=structure.band)


def _check_understood(module: torch.nn.Module, mask: Tensor | None, others: dict[str, Any]) -> None:
    for name in (*_UNREAD, *["cu_seq_lens_q"] * (mask is None)):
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
