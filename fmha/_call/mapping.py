"""The operators' rule for `torch.vmap`: the mapped axis joins the batch, or else it is a loop."""

from collections.abc import Sequence
from typing import Any

import torch

from fmha._call.operators import Operator
from fmha._spec.functions import is_captured
from fmha._spec.problem import Tensors
from fmha._spec.request import Request
from fmha._spec.scores import MODIFIERS

Tensor = torch.Tensor


def mapped(
    operator: Operator, info: Any, in_dims: Sequence[Any], head: Any, *given: Tensor
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    (request, names), samples = head, info.batch_size
    tensors = {
        name: x.expand(samples, *x.shape) if dim is None else x.movedim(dim, 0)
        for name, x, dim in zip(names, given, in_dims[1:], strict=True)
    }
    if samples == 0 or _can_fold(request, tensors):
        results = _fold(operator, request, tensors)
    else:
        calls = [operator(request, {n: x[i] for n, x in tensors.items()}) for i in range(samples)]
        results = tuple(torch.stack(parts) for parts in zip(*calls, strict=True))
    return results, (0,) * len(results)


def _lacks_batch(name: str, x: Tensor) -> bool:
    return (
        x.ndim == 1 or is_captured(name) or (name in MODIFIERS and not MODIFIERS[name].by_sequence)
    )


def _can_fold(request: Request, tensors: Tensors) -> bool:
    """Whether the mapped axis can join the batch axis without repeating a mask in memory.

    Dropout is left out, so that each sample's mask depends on its own seed alone, and so is a
    score function, which sees the batch's index.
    """
    batch = tensors["q"].shape[1]
    if request.layout or "seed" in tensors or "score_mod" in dict(request.numbers):
        return False
    if any(_lacks_batch(name, x) and x.stride(0) for name, x in tensors.items()):
        return False
    if request.needs_bias_grad and tensors["bias"].shape[1] != batch:
        return False
    if "slots" in tensors and (tensors["by_query"].stride(0) or tensors["by_key"].stride(0)):
        return False  # A call has one pool.
    bits = "slots" if "slots" in tensors else "by_query"
    masks = [tensors[name] for name in tensors.keys() & {"bias", "dense", bits, "range_end"}]
    return all(batch == 1 or (x.stride(0) == 0) == (x.shape[1] == 1) for x in masks)


def _fold(operator: Operator, request: Request, tensors: Tensors) -> tuple[Tensor, ...]:
    sizes = tensors["q"].shape[:2]
    folded = {
        # Those without a batch axis are all alike, or there is no sample.
        name: x[:1].sum(0)
        if _lacks_batch(name, x)
        else x.expand(*sizes, *x.shape[2:]).flatten(0, 1)
        for name, x in tensors.items()
    }
    # A result of rank 1 is empty, or else there is no sample.
    results = operator(request, folded)
    return tuple(x.expand(sizes[0], -1) if x.ndim == 1 else x.unflatten(0, sizes) for x in results)
