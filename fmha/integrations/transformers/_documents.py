"""Documents that only the attention function hears of, as ``flash_attention_2`` does.

transformers builds them into the mask only from ``position_ids``, and only without a cache. The
arguments ``cu_seq_lens_q`` and ``cu_seq_lens_k`` never reach it.
"""

import itertools
import reprlib
from typing import Any

import torch

from fmha.attn_bias import AttentionBias, BlockDiagonalMask, KeyRangeMask, TileMask
from fmha.integrations.transformers._structure import Structure, is_tracing

Tensor = torch.Tensor
Sizes = tuple[int, int, int]  # Batch, queries, keys.


def by_starts(
    structure: Structure, q_starts: Any, k_starts: Any, sizes: Sizes, device: torch.device
) -> Structure:
    """`structure` within documents that start at these rows of the flattened batch."""
    if structure.is_padded is True:
        return structure
    q_starts = k_starts if q_starts is None else q_starts
    k_starts = q_starts if k_starts is None else k_starts
    for name, starts in ("cu_seq_lens_q", q_starts), ("cu_seq_lens_k", k_starts):
        if not isinstance(starts, Tensor) or starts.is_floating_point() or starts.numel() < 2:
            raise ValueError(f"{name} is {starts!r:.80}; it must be a tensor of integers, [0, ...]")
    if q_starts.shape != k_starts.shape:
        raise ValueError(
            f"cu_seq_lens_q is {list(q_starts.shape)} and cu_seq_lens_k {list(k_starts.shape)}; "
            "give each document a start in both"
        )
    if found := structure.recalled(q_starts, k_starts):
        return found
    queries, keys = (x.flatten().to(device, torch.int64) for x in (q_starts, k_starts))
    _check_starts(queries, keys, sizes, structure)
    return structure.remember(_within(structure, queries, keys, sizes), q_starts, k_starts)


def by_positions(structure: Structure, positions: Tensor, device: torch.device) -> Structure:
    """`structure` within the documents of one row, each of which starts at the lowest position."""
    if structure.is_padded is True or structure.documents is not None or positions.shape[1] < 2:
        return structure
    if found := structure.recalled(positions):
        return found
    length, is_traced = positions.shape[1], is_tracing(positions)
    row = positions[0].to(device if is_traced else "cpu")
    opens = row[1:] == row.min()
    if is_traced:  # A shape may not depend on values, so the spare documents are empty.
        later = torch.where(opens, torch.arange(1, length, device=device), length).sort().values
    elif opens.any():
        later = (opens.nonzero()[:, 0] + 1).to(device)
    else:
        return structure.remember(structure, positions)
    starts = torch.cat([later.new_zeros(1), later, later.new_full((1,), length)])
    return structure.remember(_within(structure, starts, starts, (1, length, length)), positions)


def packed_mask(
    q_lengths: list[int], k_lengths: list[int], band: AttentionBias | None, device: torch.device
) -> BlockDiagonalMask | None:
    """`band` within each document, if a class of packed masks can hold that."""
    reach = None if band is None else band._band()
    if reach is not None and (reach.right != 0 or q_lengths != k_lengths):
        return None
    packed = BlockDiagonalMask.from_seqlens(q_lengths, k_lengths, device=device)
    if reach is None:
        return packed
    return (
        packed.make_causal() if reach.left is None else packed.make_local_attention(reach.left + 1)
    )


def _check_starts(q_starts: Tensor, k_starts: Tensor, sizes: Sizes, structure: Structure) -> None:
    batch, queries, keys = sizes
    rows = torch.arange(batch + 1, device=q_starts.device)[:, None]
    splits_rows = ((q_starts == rows * queries) & (k_starts == rows * keys)).any(1).all()
    rises = (q_starts.diff() >= 0).all() & (k_starts.diff() >= 0).all()
    ends = torch.stack([q_starts[0], k_starts[0], q_starts[-1], k_starts[-1]])
    covers = (ends[:2] == 0).all() & (ends[2] == batch * queries) & (ends[3] == batch * keys)
    is_valid = splits_rows & rises & covers
    if isinstance(structure.keys, TileMask):  # Its rule cannot be moved to another diagonal.
        is_valid &= (q_starts == k_starts).all()
    if is_tracing(q_starts):
        is_valid |= structure.is_padded
        torch._assert_async(is_valid, "cu_seq_lens_q and cu_seq_lens_k do not fit the batch")
    elif not is_valid | structure.is_padded:
        q_found, k_found = (reprlib.repr(x.tolist()) for x in (q_starts, k_starts))
        raise ValueError(
            f"cu_seq_lens_q is {q_found} and cu_seq_lens_k is {k_found}, but this attention has "
            f"{batch} rows of {queries} queries and {keys} keys. They must rise from 0 to "
            f"{batch * queries} and {batch * keys} and start a document at each row; under any "
            "rule but a causal one or a window, they must be equal."
        )


def _within(structure: Structure, q_starts: Tensor, k_starts: Tensor, sizes: Sizes) -> Structure:
    """The band moves into the ranges, as each document aligns its last query to its last key."""
    batch, queries, keys = sizes
    device = q_starts.device
    row = torch.arange(batch * queries, device=device)
    document = torch.searchsorted(q_starts[1:-1].contiguous(), row, right=True)
    first_key = row // queries * keys
    start, end = k_starts[document] - first_key, k_starts[document + 1] - first_key
    diagonal = row - q_starts[document + 1] + end
    if isinstance(is_padded := structure.is_padded, Tensor):
        start, end = start.masked_fill(is_padded, 0), end.masked_fill(is_padded, keys)
        diagonal = torch.where(is_padded, row % queries + keys - queries, diagonal)
    reach = None if structure.band is None else structure.band._band()
    if reach is not None and reach.left is not None:
        start = torch.maximum(start, diagonal - reach.left)
    if reach is not None and reach.right is not None:
        end = torch.minimum(end, diagonal + reach.right + 1)
    ranges = KeyRangeMask(*(x.view(batch, queries, 1) for x in (start, end)), check=False)

    documents = None
    if not is_tracing(q_starts):
        q_list, k_list = torch.stack([q_starts, k_starts]).tolist()
        known = structure.documents
        if known is not None and q_list == k_list == known.q_seqinfo.seqstart_py:
            return structure
        if structure.keys is None:
            q_lengths, k_lengths = (
                [b - a for a, b in itertools.pairwise(x)] for x in (q_list, k_list)
            )
            documents = packed_mask(q_lengths, k_lengths, structure.band, device)
    return Structure(ranges, structure.keys, documents)
