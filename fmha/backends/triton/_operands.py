"""Makes a call's tensors readable: head vectors must be whole, aligned vectors of elements."""

import operator

import torch

from fmha._ops import steps
from fmha._ops.draft import Draft
from fmha._spec.addressing import VECTOR, contiguous_copy, is_readable


def has_whole_vectors(x: torch.Tensor) -> bool:
    return x.shape[-1] % VECTOR == 0 and is_readable(x)


def copy_reason(x: torch.Tensor) -> str | None:
    """Why `prepare` would copy the tensor."""
    if x.shape[-1] % VECTOR:
        return f"its head size {x.shape[-1]} is padded to a multiple of {VECTOR}"
    if x.stride(-1) != 1:
        return f"its last stride is {x.stride(-1)}, not 1"
    if not is_readable(x):
        return f"its start or a stride is not a multiple of {VECTOR} elements"
    return None


def prepare(draft: Draft, *names: str) -> None:
    """Adds the steps that copy those tensors, if need be, and that summarize a sparse mask."""
    for name in names:
        if not has_whole_vectors(draft.examples[name]):
            draft.prepare(name, _padded_copy)
    steps.classify(draft, reads_pool=True)
    steps.summarize(draft)


def _padded_copy(x: torch.Tensor) -> torch.Tensor:
    *outer, size = x.shape
    if size % VECTOR == 0:
        return contiguous_copy(x)
    padded = x.new_zeros(*outer, size + -size % VECTOR)
    padded[..., :size] = x
    return padded


def trim(draft: Draft, name: str, size: int) -> None:
    """Undoes, on a result, the padding that `prepare` gave to heads of `size`."""
    if size % VECTOR:
        draft.finish(name, operator.itemgetter((..., slice(size))))
        draft.finish(name, torch.Tensor.contiguous)
