"""Notices that a mask or a modifier was changed in place between a forward and its backward.

Autograd does that for the tensors that a function saves, but not under hooks on saved tensors:
checkpointing would run the forward again on the new mask. Nor does it see inside the bias object
that an op's `apply` is given.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fmha._spec.memory import map_tensors, snapshot

Tensor = torch.Tensor
saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def watch(results: Iterable[Tensor | None], **arguments: object) -> None:
    """Makes the backward of the `results` raise if a tensor in the `arguments` has changed."""
    nodes = {x.grad_fn for x in results if x is not None and x.grad_fn is not None}
    if not nodes:
        return
    versions: list[tuple[str, Tensor, int]] = []
    snapshots: list[tuple[str, Tensor, Tensor]] = []

    def note(name: str, x: Tensor) -> Tensor:
        if x.numel() and x.is_inference():  # It counts no versions, so values must be compared.
            snapshots.append((name, x, snapshot(x)))
        elif x.numel():
            versions.append((name, _version_counter(x), x._version))
        return x

    for name, value in arguments.items():
        map_tensors(note, name, value)
    if versions or snapshots:
        for node in nodes:
            node.register_prehook(functools.partial(_check, versions, snapshots))


def _version_counter(x: Tensor) -> Tensor:
    """A tensor that shares the version of `x`, but does not keep its memory alive."""
    if type(x) is not Tensor:
        return x
    counter = x.detach()
    counter.data = x.new_empty(0)
    return counter


def _check(
    versions: Sequence[tuple[str, Tensor, int]],
    snapshots: Sequence[tuple[str, Tensor, Tensor]],
    grads: tuple[Any, ...],
) -> tuple[Any, ...]:
    for name, counter, version in versions:
        if counter._version != version:
            raise _changed(name)
    for name, now, before in snapshots:
        differs = ((now != before) & ~before.isnan()).any()
        if now.is_cpu and differs:
            raise _changed(name)
        if now.is_cuda:  # Reading the answer would wait for the GPU.
            grads = tuple(x if x is None else x.masked_fill(differs, torch.nan) for x in grads)
    return grads


def _changed(name: str) -> RuntimeError:
    """In autograd's words, which programs and searches know."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: {name} of fmha's attention changed between the forward and the backward. "
        "Change it after the backward, or build a new one."
    )
