"""The generator of `fmha._spec.dropout`, for sequences and keys that need not be consecutive."""

import torch

from fmha._spec import dropout
from fmha.backends.portable._batch import Batch, size
from fmha.backends.portable._visibility import Strip

Tensor = torch.Tensor
_BLOCK = 16  # Positions that four patches cover between them.


def keep_mask(batch: Batch, entries: slice, heads: slice, strip: Strip) -> Tensor:
    """Bool ``[entries, heads, rows, keys]``: True where a score survives."""
    problem = batch.problem
    assert problem.seed is not None

    def numbers(start: int, stop: int) -> Tensor:
        return torch.arange(start, stop, device=problem.q.device)

    def blocks(start: int, stop: int) -> Tensor:
        return numbers(start // _BLOCK, -(-stop // _BLOCK))

    def patches(blocks: Tensor) -> Tensor:
        return (blocks[:, None] * 4 + numbers(0, 4)).flatten()

    first_key = strip.span.start + batch.keys_before
    if strip.picked is None:
        key_blocks = blocks(first_key, first_key + strip.width)
        columns = Strip(strip.rows, slice(first_key % _BLOCK, first_key % _BLOCK + strip.width))
    else:
        positions = strip.picked + batch.keys_before
        key_blocks, places = (positions // _BLOCK).unique_consecutive(return_inverse=True)
        columns = strip._replace(picked=places * _BLOCK + positions % _BLOCK)
    row_blocks = blocks(strip.rows.start, strip.rows.stop)
    counter = [
        patches(key_blocks),
        patches(row_blocks)[:, None],
        numbers(batch.first_head + heads.start, batch.first_head + heads.stop)[:, None, None],
        batch.numbers(entries)[:, None, None, None],
    ]
    words = torch.stack(dropout.philox(counter, problem.seed), dim=-1)
    octets = (words[..., None] >> numbers(0, 4) * 8) & 0xFF
    keep = (octets << 8 | octets.roll(2, dims=-1)) >= dropout.threshold(problem.p)

    # A position is (block, slot // 2, patch in the block, slot % 2).
    keep = keep.view(-1, len(row_blocks), 4, len(key_blocks), 4, 2, 2, 2, 2)
    keep = keep.permute(0, 1, 5, 2, 6, 3, 7, 4, 8)
    keep = keep.reshape(size(entries), size(heads), len(row_blocks) * _BLOCK, -1)
    return columns.select(keep.narrow(2, strip.rows.start % _BLOCK, size(strip.rows)), 3)
