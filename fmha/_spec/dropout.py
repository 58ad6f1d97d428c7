"""The dropout generator that all of our own kernels implement, and its definition in PyTorch.

One Philox4x32-7 call decides a patch of 4 queries by 4 keys. Position ``x`` (counted within its
sequence) lies in patch ``x // 16 * 4 + x % 8 // 2``, at slot ``x % 2 + x % 16 // 8 * 2``. Those are
the elements that two neighbouring lanes hold of a tensor-core fragment, transposed or not, so
neither the forward nor the backward wastes random bits.

    key      the low and high words of the seed
    counter  (key patch, query patch, head ``g * H + h``, batch entry or sequence)
    word     the output word numbered by the query's slot
    uniform  ``byte[slot] << 8 | byte[slot ^ 2]`` of that word, for the key's slot

A score is kept when its uniform is at least `threshold`. Borrowing the low byte from a neighbour
makes the rate exact to 2**-16 at the price of 8 bits a score; the borrowed byte decides only one
comparison in 256.
"""

import torch

PHILOX_ROUNDS = 7
PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> torch.Tensor:
    """An int64 ``[1]`` from torch's generator. On the device, so that a graph replay redraws it."""
    return torch.randint(2**63 - 1, (1,), dtype=torch.int64, device=device)


def threshold(p: float) -> int:
    """Uniforms below this, from 0 to 65536, are dropped."""
    return round(p * 65536)


def keep_scale(p: float) -> float:
    """The factor on kept probabilities."""
    return 0.0 if p == 1 else 1 / (1 - p)


def philox(counter: list[torch.Tensor], seed: torch.Tensor) -> list[torch.Tensor]:
    """Four 32-bit words from four, all held in int64 tensors that broadcast together."""
    c0, c1, c2, c3 = counter
    k0, k1 = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(PHILOX_ROUNDS):
        # The products wrap into the sign bit, which the masks discard.
        product0, product1 = c0 * PHILOX_MULTIPLIERS[0], c2 * PHILOX_MULTIPLIERS[1]
        c0, c2 = ((product1 >> 32) ^ c1 ^ k0) & _WORD, ((product0 >> 32) ^ c3 ^ k1) & _WORD
        c1, c3 = product1 & _WORD, product0 & _WORD
        k0, k1 = k0 + PHILOX_KEY_STEPS[0], k1 + PHILOX_KEY_STEPS[1]
    return [c0, c1, c2, c3]


def keep_mask(
    seed: torch.Tensor, p: float, sequences: range, heads: range, queries: range, keys: range
) -> torch.Tensor:
    """Bool ``[sequences, heads, queries, keys]``: True where a score survives."""

    def indices(start: int, stop: int) -> torch.Tensor:
        return torch.arange(start, stop, device=seed.device)

    def patches(positions: range) -> torch.Tensor:
        return indices(positions.start // 16 * 4, -(-positions.stop // 16) * 4)

    counter = [
        patches(keys),
        patches(queries)[:, None],
        indices(heads.start, heads.stop)[:, None, None],
        indices(sequences.start, sequences.stop)[:, None, None, None],
    ]
    words = torch.stack(philox(counter, seed), dim=-1)
    octets = (words[..., None] >> indices(0, 4) * 8) & 0xFF
    keep = (octets << 8 | octets.roll(2, dims=-1)) >= threshold(p)

    # A position is (block of 16, slot // 2, patch in the block, slot % 2).
    count, head_count, query_patches, key_patches = keep.shape[:4]
    keep = keep.view(count * head_count, query_patches // 4, 4, key_patches // 4, 4, 2, 2, 2, 2)
    keep = keep.permute(0, 1, 5, 2, 6, 3, 7, 4, 8)
    keep = keep.reshape(count, head_count, query_patches * 4, key_patches * 4)
    return keep.narrow(2, queries.start % 16, len(queries)).narrow(3, keys.start % 16, len(keys))
