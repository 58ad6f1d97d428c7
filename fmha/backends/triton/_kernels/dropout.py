"""The generator that `fmha._spec.dropout` defines: one Philox call for 4 queries by 4 keys."""

import triton
import triton.language as tl

from fmha._spec.dropout import PHILOX_ROUNDS
from fmha.backends._triton_keys import Sequence
from fmha.backends.triton._arguments import KernelProblem

_ROUNDS = tl.constexpr(PHILOX_ROUNDS)


@triton.jit
def _interleave(
    slot0: tl.tensor, slot1: tl.tensor, slot2: tl.tensor, slot3: tl.tensor
) -> tl.tensor:
    """``[rows, positions]`` from the ``[rows, patches]`` of each slot."""
    rows: tl.constexpr = slot0.shape[0]
    patches: tl.constexpr = slot0.shape[1]
    slots = tl.join(tl.join(slot0, slot2), tl.join(slot1, slot3))
    # A position is (block of 16, slot // 2, patch in the block, slot % 2).
    slots = slots.reshape(rows, patches // 4, 4, 2, 2).permute(0, 1, 3, 2, 4)
    return slots.reshape(rows, patches * 4)


@triton.jit
def keep_tile(
    call: KernelProblem,
    seq: Sequence,
    head: tl.tensor,
    q0: tl.tensor,
    k0: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """``[queries, keys]``: True where a probability survives."""
    zeros = tl.full((config.block_k // 4, config.block_q // 4), 0, tl.int32)
    word0, word1, word2, word3 = tl.philox(
        tl.load(call.dropout.seed),
        zeros + (k0 // 4 + tl.arange(0, config.block_k // 4))[:, None],
        zeros + (q0 // 4 + tl.arange(0, config.block_q // 4))[None, :],
        zeros + (seq.group * call.heads + head),
        zeros + seq.number,
        _ROUNDS,
    )
    words = tl.trans(_interleave(word0, word1, word2, word3)).to(tl.int32, bitcast=True)
    byte0, byte1 = words & 0xFF, (words >> 8) & 0xFF
    byte2, byte3 = (words >> 16) & 0xFF, (words >> 24) & 0xFF
    threshold = call.dropout.threshold
    return _interleave(
        (byte0 << 8 | byte2) >= threshold,
        (byte1 << 8 | byte3) >= threshold,
        (byte2 << 8 | byte0) >= threshold,
        (byte3 << 8 | byte1) >= threshold,
    )
