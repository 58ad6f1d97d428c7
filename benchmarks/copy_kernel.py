"""A copy by a few blocks of 512 threads, which is how NCCL's kernels occupy a GPU."""

import torch
import triton
import triton.language as tl

_WORDS = 32768  # That a block moves at a time.


@triton.jit
def _copy(source: tl.tensor, target: tl.tensor, count: tl.tensor, WORDS: tl.constexpr) -> None:
    for start in range(tl.program_id(0) * WORDS, count, tl.num_programs(0) * WORDS):
        at = start + tl.arange(0, WORDS)
        tl.store(target + at, tl.load(source + at, at < count), at < count)


def copy(source: torch.Tensor, target: torch.Tensor, blocks: int) -> None:
    _copy[blocks,](source, target, source.numel(), _WORDS, num_warps=16)
