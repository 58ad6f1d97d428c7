"""Writes new keys and values into a cache, with rotary embedding and quantization if asked for.

On a GPU that is one launch, which reads nothing on the host. It writes no token that has no place
in the cache, and attention then finds that sequence broken. On a CPU it is a `ValueError`.
"""

import torch
from torch.autograd import forward_ad

from fmha._append import launch, pytorch
from fmha._append.step import Options, describe, has_own_rows
from fmha._append.validation import Form, check_devices
from fmha._spec.addressing import VECTOR_BYTES
from fmha._spec.memory import are_addressable, resolved
from fmha._spec.problem import Tensors
from fmha._spec.validation import refuse_forward_mode
from fmha.native import _triton_support

Tensor = torch.Tensor
_RESULTS = "new_lengths", "rotated"


def append(tensors: Tensors, options: Options) -> Tensors:
    """Takes the tensors that `step` lists.

    Returns "new_lengths" if there are "lengths", and the "rotated" query if there is a "q".
    """
    if are_addressable(tensors.values()):
        torch.autograd.graph.increment_version([tensors[name] for name in _written(tensors)])
        return _run(tensors, options)
    if forward_ad._current_level >= 0:
        refuse_forward_mode("through a write to a cache", "Join the keys with torch.cat.")
    written = _written(tensors)
    names = written + [name for name in tensors if name not in written]
    given = [x.detach() if x.requires_grad else x for x in map(tensors.__getitem__, names)]
    parts = given[: len(written)], given[len(written) :], ",".join(names)
    return dict(zip(_RESULTS, torch.ops.fmha.append(*parts, *options), strict=True))


def _written(tensors: Tensors) -> list[str]:
    names = []
    for cache, scale, words in (
        ("k_cache", "k_scale", "k_scale_shift"),
        ("v_cache", "v_scale", "v_scale_shift"),
    ):
        if cache in tensors:
            names += [cache, words] if words in tensors else [cache]
            x = tensors.get(scale)
            if x is not None and has_own_rows(x.shape, x.stride(), tensors[cache].shape):
                names.append(scale)
    return names


def forms_of(tensors: Tensors) -> tuple[Form, ...]:
    return tuple(
        [
            (name, x.shape, x.stride(), x.dtype, not x.data_ptr() % VECTOR_BYTES, x.device)
            for name, x in tensors.items()
        ]
    )


def _run(tensors: Tensors, options: Options) -> Tensors:
    forms = forms_of(tensors)
    results = _triton_support.attempt(
        "appends to caches", tensors["k"].device, lambda: launch.append(tensors, forms, options)
    )
    return pytorch.append(tensors, describe(forms, options)) if results is None else results


@torch.library.custom_op("fmha::append", mutates_args=("written",))
def _operator(
    written: list[Tensor],
    others: list[Tensor],
    names: str,
    is_interleaved: bool,
    queries_advance: bool,
    rotary_start: int,
    page_size: int,
    slot: int,
    k_scale: float,
    v_scale: float,
) -> tuple[Tensor, Tensor]:
    given = dict(zip(names.split(","), written + others, strict=True))
    tensors = {name: resolved(name, x) for name, x in given.items()}
    numbers = rotary_start, page_size, slot, k_scale, v_scale
    results = _run(tensors, Options(is_interleaved, queries_advance, *numbers))
    for name in _written(given):
        if tensors[name] is not given[name]:
            given[name].copy_(tensors[name])
    lengths, rotated = _empty_results(tensors)
    return results.get("new_lengths", lengths), results.get("rotated", rotated)


@_operator.register_fake
def _(written: list[Tensor], others: list[Tensor], names: str, *_: float) -> tuple[Tensor, Tensor]:
    tensors = dict(zip(names.split(","), written + others, strict=True))
    check_devices({name: x.device for name, x in tensors.items()})  # One may be "meta".
    (lengths, rotated), results = _empty_results(tensors), launch.allocate_results(tensors)
    return results.get("new_lengths", lengths), results.get("rotated", rotated)


def _empty_results(tensors: Tensors) -> tuple[Tensor, Tensor]:
    """An operator returns tensors for those that the call does not have, too."""
    return tensors["k"].new_empty(0), tensors["k"].new_empty(0)
