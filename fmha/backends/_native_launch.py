"""The step that launches a compiled kernel, CUDA or HIP. Its two structs are filled by name."""

import functools
import operator
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from fmha._ops.draft import Draft, Step
from fmha._spec.problem import Tensors
from fmha.backends._native_functions import Arguments
from fmha.native import _load, _streams
from fmha.native._compile import Unit
from fmha.native._structs import field_names, pointer_names, structs

# Where a pointer comes from: a tensor's name, that and an offset in bytes, or None for null.
Source = str | tuple[str, int] | None
_address = torch.Tensor.data_ptr


def new_params(name: str, *sources: Mapping[str, Any], **fields: Any) -> Any:
    """The struct of this name, with `fields`, and with whatever fields of it the `sources` have."""
    known = field_names(name)
    found = {field: x for source in sources for field, x in source.items() if field in known}
    params = structs()[name]()
    for field, value in (found | fields).items():
        if field not in known:
            raise AttributeError(f"{name} has no field {field}")
        setattr(params, field, value)
    return params


def launch(
    draft: Draft,
    unit: Unit,
    symbol: str,
    params: Any,
    sources: Mapping[str, Source] = {},
    *,
    stride_unit: int | None = None,
    function: Arguments | None = None,
) -> None:
    """Adds the step. Each pointer is the draft's tensor of its name, or as `sources` say.

    With `stride_unit`, which is what one element of the key counts for in the struct's strides, the
    step can also follow a cache that grows: only the length and outer strides may then differ.
    """
    start, device = _load.load(unit, symbol).launch, draft.device.index
    buffers = type(params).__name__.replace("problem", "buffers")
    layout, names, offsets = "", [], []
    for slot in pointer_names(buffers):
        source = sources.get(slot, slot if slot in draft.operands else None)
        layout += "8x" if source is None else "P"
        if source is not None:
            name, offset = (source, 0) if isinstance(source, str) else source
            names.append(name)
            offsets.append(offset)
    pack: Callable[..., bytes] = struct.Struct(layout).pack
    if function is not None:
        names += function.tensors
        offsets += [0] * len(function.tensors)
        pack = _packing_with(layout + "P" * len(function.tensors), function.numbers)
    gather = operator.itemgetter(*names)
    has_offsets, has_counters, fixed = any(offsets), "counters" in names, bytes(params)
    # torch.cuda.current_stream builds an object, which takes longer than the launch.
    current_stream, work_counters = torch._C._cuda_getCurrentRawStream, _streams.work_counters

    def step(tensors: Tensors, params: bytes = fixed) -> None:
        stream = current_stream(device)
        if has_counters:
            tensors["counters"] = work_counters(device, stream)
        addresses: Any = map(_address, gather(tensors))
        if has_offsets:
            addresses = map(operator.add, addresses, offsets)
        start(params, pack(*addresses), stream)

    draft.then(step)
    if stride_unit is not None:
        draft.for_any_length[step] = lambda axis: _following(step, params, stride_unit, axis)


def _packing_with(layout: str, numbers: bytes) -> Callable[..., bytes]:
    pack = struct.Struct(layout).pack
    padded = numbers + bytes(-len(numbers) % 8)  # As C pads a struct that has pointers.
    return lambda *addresses: pack(*addresses) + padded


def _following(step: Any, params: Any, unit: int, axis: int) -> Step:
    """`axis` counts the keys of the caller's cache. Its groups lie on the other of axes 1 and 2."""
    kind, strides, other, template = type(params), type(params.k), 3 - axis, bytes(params)
    k_at, v_at, keys_at, most_at = (getattr(kind, x).offset for x in ("k", "v", "keys", "max_keys"))
    put_strides, put_length = struct.Struct("3q").pack_into, struct.Struct("i").pack_into
    assert (strides.batch.offset, strides.row.offset, strides.group.offset) == (0, 8, 16)
    k_row, v_row = params.k.row, params.v.row
    # A stride of 0 stays that: the axis is broadcast, or has one element.
    k_batch, k_group, v_batch, v_group = (
        unit * bool(step) for x in (params.k, params.v) for step in (x.batch, x.group)
    )

    @functools.lru_cache(1)  # A model's layers have one length.
    def sized(keys: int, k: tuple[int, ...], v: tuple[int, ...]) -> bytes:
        filled = bytearray(template)
        put_strides(filled, k_at, k[0] * k_batch, k_row, k[other] * k_group)
        put_strides(filled, v_at, v[0] * v_batch, v_row, v[other] * v_group)
        put_length(filled, keys_at, keys)
        put_length(filled, most_at, keys)
        return bytes(filled)

    def follow(tensors: Tensors) -> None:
        key = tensors["k"]
        step(tensors, sized(key.shape[axis], key.stride(), tensors["v"].stride()))

    return follow
