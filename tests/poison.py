"""Makes memory that nobody wrote read as NaN, in every floating dtype."""

import contextlib
import ctypes

import torch

_M_PERTURB = -6
# glibc fills new memory with the complement of this number's low byte, unless the number is 0.
_ALL_ONES = 256
_LARGE_BYTES, _SMALL_BYTES, _SMALL_BLOCKS = 2**28, 2**19, 64


@contextlib.contextmanager
def poisoned_memory():
    if torch.cuda.is_available():
        # The allocator will cut its next blocks from these. It has a pool for each of two sizes.
        torch.cuda.empty_cache()
        # Gaps between live tensors come first.
        segments = torch.cuda.memory_snapshot()
        gaps = [x["size"] for each in segments for x in each["blocks"] if x["state"] == "inactive"]
        sizes = [*sorted(gaps, reverse=True), _LARGE_BYTES] + [_SMALL_BYTES] * _SMALL_BLOCKS
        blocks = [torch.full((n,), 0xFF, dtype=torch.uint8, device="cuda") for n in sizes]
        del blocks
    mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
    mallopt(_M_PERTURB, _ALL_ONES)
    try:
        yield
    finally:
        mallopt(_M_PERTURB, 0)
