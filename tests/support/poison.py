"""Makes memory that nobody wrote read as NaN, in every floating dtype."""

import contextlib
import ctypes
from unittest import mock

import torch

from fmha.native import _load, _streams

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


def poisoning_allocator(shape, strides, dtype, device):
    """Stands for `Draft.allocator`. Its bytes are NaN in every floating dtype."""

    def allocate():
        empty = torch.empty_strided(shape, strides, dtype=dtype, device=device)
        empty.untyped_storage().fill_(0xFF)
        return empty

    return allocate


@contextlib.contextmanager
def planning_for_host(draft, load):
    """Native kernels that are planned in here come from `load`, and get poisoned buffers."""
    draft.allocator = poisoning_allocator
    counters = torch.zeros(2, dtype=torch.int32)
    with (
        mock.patch.object(_streams, "work_counters", lambda device, stream: counters),
        mock.patch.multiple(_load, load=load, build_in_background=lambda unit: None),
        mock.patch.object(torch._C, "_cuda_getCurrentRawStream", lambda device: 0, create=True),
    ):
        yield
