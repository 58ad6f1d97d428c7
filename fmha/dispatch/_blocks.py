"""Which `force`, `disable` and `record` blocks surround the running code.

A block belongs to the thread that entered it. It must also reach the threads on which autograd runs
that thread's backward, since checkpointing repeats forwards there. Python's own thread-local and
context variables do not, so blocks are marked in the state that torch hands to those threads.
"""

import contextlib
import ctypes
import itertools
import sys
from collections.abc import Iterator

import torch

_KEY = "fmha.blocks"
_numbers = itertools.count()


def entered() -> frozenset[int]:
    return torch._C._get_obj_in_tls(_KEY) if torch._C._is_key_in_tls(_KEY) else frozenset()


@contextlib.contextmanager
def block() -> Iterator[int]:
    """Yields the number that `entered` holds inside the block."""
    number = next(_numbers)
    _store(entered() | {number})
    try:
        yield number
    finally:
        _store(entered() - {number})


def _store(numbers: frozenset[int]) -> None:
    # A thread that leaves an object there needs the GIL as it ends. Removal came with torch 2.13.
    if not numbers and (remove := getattr(torch._C, "_remove_obj_from_tls", None)):
        remove(_KEY)
        return
    references = sys.getrefcount(numbers)
    torch._C._stash_obj_in_tls(_KEY, numbers)
    if sys.getrefcount(numbers) == references:
        # torch 2.11 takes no reference, yet releases one later.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(numbers))
