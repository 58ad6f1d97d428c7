"""The mask interface: from transformers' mask functions to a `Structure`.

Those functions are closures, built from a few known parts. We read their parameters, so that work
and memory stay linear in the length. Any other function is evaluated, and stored as a `TileMask`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

from fmha import attn_bias
from fmha.attn_bias import AttentionBias, KeyRangeMask, TileMask
from fmha.integrations.transformers._documents import packed_mask
from fmha.integrations.transformers._structure import Structure, StructuredMask, is_tracing

Tensor = torch.Tensor
MaskFunction = Callable[..., Any]


@dataclass
class _Rule:
    """Query ``i`` sees keys ``i - left`` to ``i + right`` that are in its own document."""

    left: int | None = None
    right: int | None = None
    documents: Tensor | None = None  # [B, M]: equal for the tokens of one document.
    positions: Tensor | None = None  # [B, M]: what a part of the rule takes for ``i``.

    def read(self, function: MaskFunction) -> bool:
        """Narrows the rule by `function`. False if that has a part which we do not know."""
        if function is masking_utils.bidirectional_mask_function:
            return True
        if function is masking_utils.causal_mask_function:
            self.right = 0
            return True
        if torch.compiler.is_dynamo_compiling():  # It cannot look into a closure.
            return False
        if not inspect.isfunction(function) or function.__module__ != masking_utils.__name__:
            return False
        cells = (cell.cell_contents for cell in function.__closure__ or ())
        held = dict(zip(function.__code__.co_freevars, cells, strict=True))
        match function.__qualname__.partition(".")[0], held:
            case "and_masks", {"mask_functions": parts}:
                # Last first: the documents are added last, and what precedes them may need them.
                return all(self.read(part) for part in reversed(parts))
            case "packed_sequence_mask_function", {"packed_sequence_mask": Tensor() as documents}:
                is_first, self.documents = self.documents is None, documents
                return is_first
            case "remap_positions_for_packed_sequence", {
                "mask_function": inner,
                "position_ids": Tensor() as positions,
            }:
                is_first, self.positions = self.positions is None, positions
                return is_first and self.documents is not None and self.read(inner)
            case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
                self.left = _smaller(self.left, size - 1)
            case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)} if size >= 0:
                self.left, self.right = _smaller(self.left, size), _smaller(self.right, size)
            case _:
                return False
        return True

    def runs(self, batch: int, length: int) -> Tensor | None:
        """The documents renumbered to rise, if each is one run in which positions count by 1.

        Only then is a document a range of keys, and a band of positions a band of indices.
        """
        documents, positions = self.documents, self.positions
        if documents is None or is_tracing(documents):
            return None
        if any(x is not None and x.shape != (batch, length) for x in (documents, positions)):
            return None
        if documents.is_floating_point() or documents.numel() == 0:
            return None
        opens, ordered = documents[:, 1:] != documents[:, :-1], documents.long().sort().values
        is_regular = opens.sum() == (ordered[:, 1:] != ordered[:, :-1]).sum()
        if positions is not None:
            is_regular &= (opens | (positions.to(opens.device).diff() == 1)).all()
        return torch.nn.functional.pad(opens.cumsum(1), (1, 0)) if is_regular else None

    def band(self, keys: int) -> AttentionBias | None:
        if self.left is None and self.right is None:
            return None
        if self.right == 0 and (self.left is None or self.left >= keys - 1):
            return attn_bias.LowerTriangularFromBottomRightMask()
        left, right = (2**30 if reach is None else reach for reach in (self.left, self.right))
        return attn_bias.LocalAttentionFromBottomRightMask(left, right)


def _smaller(reach: int | None, other: int) -> int:
    return other if reach is None else min(reach, other)


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **unused: Any,
) -> Tensor:
    """Never None, which a model that attends by itself would take for "see everything"."""

    def evaluated(evaluate: MaskFunction) -> Tensor:
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        options = {"dtype": dtype, "device": device, "use_vmap": use_vmap}
        return evaluate(
            *sizes, mask_function, attention_mask, allow_is_causal_skip=False, **options
        )

    rule = _Rule()
    is_known = rule.read(mask_function)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        is_known = is_known and padding.ndim == 2 and padding.shape[0] == batch_size
        if kv_offset or padding.shape[-1] != kv_length or padding.dtype != torch.bool:
            padding = padding[..., kv_offset : kv_offset + kv_length].bool()
    is_causal = is_known and rule.left is rule.documents is None and rule.right == 0
    # A static cache's step is compiled and replayed, so it takes a plain tensor: one row an entry.
    if q_length == 1 and (isinstance(q_offset, Tensor) or not unused.get("allow_is_causal_skip")):
        if not is_causal:
            return evaluated(masking_utils.eager_mask)
        visible = torch.arange(kv_offset, kv_offset + kv_length, device=device) <= q_offset
        row = visible.new_full((batch_size, kv_length), torch.finfo(dtype).min, dtype=dtype)
        return row.masked_fill_(visible if padding is None else visible & padding, 0)[:, None, None]
    # Our bands put the last query on the last key, which a static cache's spare slots do not.
    is_aligned = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
    is_whole = is_aligned and q_offset == kv_offset == 0 and padding is None
    if is_known and rule.documents is None and (is_aligned or rule.band(kv_length) is None):
        structure = _padded(rule, padding, q_length, kv_length)
    elif is_known and is_whole and (runs := rule.runs(batch_size, q_length)) is not None:
        structure = _packed(rule, runs.to(device))
    elif (is_padded := _is_padded(padding)) is True and is_causal and q_offset == kv_offset:
        assert padding is not None
        # The prefill of a static cache, whose spare slots count as padding.
        band = attn_bias.LowerTriangularMask()
        structure = Structure(band, padding[:, None, None], is_padded=True)
    else:
        visible = evaluated(masking_utils.sdpa_mask).unsqueeze(1)
        structure = Structure(keys=TileMask.from_dense(visible.bool()), is_padded=is_padded)
    return StructuredMask.of(structure, (batch_size, 1, q_length, kv_length), dtype, device)


def _padded(rule: _Rule, padding: Tensor | None, queries: int, keys: int) -> Structure:
    band = None if queries == 1 and rule.left is None else rule.band(keys)
    if padding is None or (is_padded := _is_padded(padding)) is False:
        return Structure(band)
    structure = Structure(band, padding[:, None, None], is_padded=is_padded)
    if queries > 1 or is_padded is not True:  # In a trace or a capture, values cannot be read.
        return structure
    start, end = padding.byte().argmax(1), keys - padding.flip(1).byte().argmax(1)
    starts, ends, counts = torch.stack([start, end, padding.sum(1)]).tolist()
    if not any(n and n != b - a for a, b, n in zip(starts, ends, counts, strict=True)):  # No holes.
        first = 0 if rule.left is None else keys - 1 - rule.left
        structure.spans = [
            (max(a, first), max(a + n, first)) for a, n in zip(starts, counts, strict=True)
        ]
    return structure


def _packed(rule: _Rule, documents: Tensor) -> Structure:
    """For `documents` that rise."""
    start, end = (torch.searchsorted(documents, documents, right=side) for side in (False, True))
    ranges = KeyRangeMask(start[..., None], end[..., None], check=False)
    lengths = [
        n for row in documents.cpu() for n in row.unique_consecutive(return_counts=True)[1].tolist()
    ]
    band = rule.band(documents.shape[1])
    return Structure(band, ranges, packed_mask(lengths, lengths, band, documents.device))


def _is_padded(padding: Tensor | None) -> bool | Tensor:
    if padding is None:
        return False
    return ~padding.all() if is_tracing(padding) else not padding.all()
