"""The masks that context parallelism takes, as plain numbers that ranks can compare."""

import itertools
import reprlib
from typing import NamedTuple

import torch

from fmha.attn_bias import AttentionBias, BlockDiagonalMask, KeyRangeMask, MaskedBias
from fmha.attn_bias._batched import _BatchedBias


class Pattern(NamedTuple):
    """Position ``i`` sees positions ``i - left`` to ``i + right`` of its own document."""

    documents: tuple[int, ...] | None = None  # Their lengths. Otherwise each batch entry is one.
    left: int | None = None  # None is unbounded.
    right: int | None = None
    alibi_offset: int | None = None  # Under ALiBi, the whole sequence's keys less its queries.

    def check_length(self, name: str, length: int) -> None:
        if self.documents is not None and sum(self.documents) != length:
            raise ValueError(
                f"attn_bias describes {sum(self.documents)} tokens, but the whole of {name} has "
                f"{length}. The mask must describe the whole sequence, not one rank's shard."
            )


NO_MASK = Pattern()


def without_ranges(attn_bias: object) -> tuple[object, KeyRangeMask | None]:
    """The rest of a mask, and its key ranges. Those stay on their device, so no plan knows them."""
    ranges, rest = attn_bias, None
    if type(attn_bias) is MaskedBias and attn_bias.bias is None:
        ranges, rest = attn_bias.mask, attn_bias.base
    if isinstance(ranges, KeyRangeMask) and type(ranges).materialize is AttentionBias.materialize:
        return rest, ranges
    return attn_bias, None


def pattern_of(attn_bias: object) -> Pattern:
    if (attn_bias := without_ranges(attn_bias)[0]) is None:
        return NO_MASK
    if not (
        isinstance(attn_bias, (_BatchedBias, BlockDiagonalMask))
        and type(attn_bias).materialize is AttentionBias.materialize
        and attn_bias._tensor() is None
    ):
        found = "tensor" if isinstance(attn_bias, torch.Tensor) else type(attn_bias).__name__
        raise ValueError(
            f"attn_bias is a {found}, which context parallelism cannot divide among ranks. Pass "
            "None, a causal or window mask, one of the BlockDiagonalMask family, a KeyRangeMask, "
            "or a MaskedBias of a KeyRangeMask over one of the others."
        )
    documents = None
    if isinstance(attn_bias, BlockDiagonalMask):
        if attn_bias.q_seqinfo.seqstart_py != attn_bias.k_seqinfo.seqstart_py:
            raise ValueError(
                "attn_bias gives its documents other key lengths than query lengths; context "
                "parallelism needs them equal. Build it with from_seqlens(lengths) alone."
            )
        starts = attn_bias.q_seqinfo.seqstart_py
        documents = tuple(end - begin for begin, end in itertools.pairwise(starts))
        if starts[0] != 0 or min(documents, default=0) < 0:
            raise ValueError(
                f"attn_bias starts its documents at {reprlib.repr(starts)}; q_seqinfo.seqstart "
                "must rise from 0."
            )
    # With as many keys as queries, both alignments of a band are the same.
    band = attn_bias._band()
    return Pattern(documents) if band is None else Pattern(documents, band.left, band.right)
