"""The gate in front of the kernels, which read a tensor by its address and strides alone.

That is wrong for a wrapper subclass, whose values are elsewhere, for a view that torch negates
lazily, and for a tensor without memory. A call that has one goes through the operator, where
torch's dispatcher resolves it by its own rules; code with no operator in front calls `resolved`.
Conjugate views need no check, since every tensor here is real.
"""

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import torch
from torch.autograd import forward_ad

Tensor = torch.Tensor
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_T = TypeVar("_T")
_NO_DISPATCH = Tensor.__torch_dispatch__
_is_dynamo_tracing, _is_jit_tracing = torch.compiler.is_dynamo_compiling, torch._C._is_tracing
_is_transformed = torch._C._are_functorch_transforms_active
_count_modes = torch._C._len_torch_dispatch_stack


def are_plain(tensors: Iterable[Tensor]) -> bool:
    """Whether each tensor's values are what lies at its address."""
    try:
        for x in tensors:
            if type(x).__torch_dispatch__ is not _NO_DISPATCH or x.is_neg():
                return False
            if x.data_ptr() <= 16 * x.storage_offset() and _lacks_memory(x):
                return False
    except RuntimeError:  # A function transform's wrapper has no storage to ask.
        return False
    return True


def is_intercepted() -> bool:
    """Whether operations are being traced or transformed, so that only torch's own may run."""
    return _is_dynamo_tracing() or _is_transformed() or _count_modes() > 0 or _is_jit_tracing()


def are_addressable(tensors: Collection[Tensor]) -> bool:
    """Whether a kernel with no operator in front of it may read these."""
    return (
        not is_intercepted()
        and forward_ad._current_level < 0
        and all(type(x) in PLAIN_TYPES and not x.is_meta for x in tensors)
        and not any(map(torch._is_functional_tensor, tensors))
        and are_plain(tensors)
    )


def _lacks_memory(x: Tensor) -> bool:
    # Elsewhere, as on the meta device or XLA, no tensor has an address and no kernel takes one.
    has_addresses = x.is_cuda or x.is_cpu
    return has_addresses and x.numel() > 0 and x.data_ptr() == x.storage_offset() * x.itemsize


def resolved(name: str, value: _T) -> _T:
    """`value`, with plain memory for each tensor in it. What it replaces keeps no graph."""
    return value if torch.compiler.is_compiling() else map_tensors(_resolved, name, value)


def _resolved(name: str, x: Tensor) -> Tensor:
    if are_plain((x,)):
        return x
    if not torch._C._has_storage(x):
        raise TypeError(
            f"{name} has no memory of its own, as a sparse tensor or one under a function "
            "transform has none. Pass a dense tensor, or call memory_efficient_attention."
        )
    if x._is_zerotensor():
        plain = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    elif type(x).__torch_dispatch__ is not _NO_DISPATCH or x.is_neg():
        plain = x.detach().clone()
    else:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, but its storage has been freed, as that of a "
            "sharded or offloaded parameter is between its uses. Gather it first."
        )
    if not are_plain((plain,)):
        raise TypeError(
            f"{name} is a {type(x).__name__}, which wraps other tensors and has no values that a "
            "kernel could read. Pass the tensor inside it, such as a DTensor's to_local()."
        )
    return plain.requires_grad_(x.requires_grad)


def map_tensors(change: Callable[[str, Tensor], Tensor], name: str, value: Any) -> Any:
    """`value`, or a copy if `change`, given the name and a tensor in it, replaces any.

    It looks into tuples and lists, and into the attributes of fmha's classes and their subclasses.
    """
    if isinstance(value, Tensor):
        return change(name, value)
    if isinstance(value, tuple) or (isinstance(value, list) and not _holds_numbers(value)):
        fields = getattr(value, "_fields", None)
        names = [_joined(name, field) for field in fields] if fields else [name] * len(value)
        items = [map_tensors(change, *pair) for pair in zip(names, value, strict=True)]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return (getattr(value, "_make", None) or type(value))(items)
    if not hasattr(value, "__dict__") or not _is_ours(type(value)):
        return value
    changed = {
        field: new
        for field, old in vars(value).items()
        if (new := map_tensors(change, _joined(name, field), old)) is not old
    }
    if changed:
        value = copy.copy(value)
        vars(value).update(changed)
    return value


def _holds_numbers(values: list[Any]) -> bool:
    """So that the lengths of many sequences are not visited one by one."""
    return bool(values) and isinstance(values[0], int)


def _is_ours(cls: type) -> bool:
    return any(
        base.__module__.startswith(("fmha.attn_bias.", "fmha._ops.xformers."))
        for base in cls.__mro__
    )


def _joined(name: str, field: str) -> str:
    return f"{name}.{field}" if name else field


def savable(x: Tensor) -> Tensor:
    """`x` for `save_for_backward`, which refuses a tensor that was made in inference mode."""
    return snapshot(x) if x.is_inference() else x


def snapshot(x: Tensor) -> Tensor:
    """A copy in which expanded axes stay expanded."""
    stored = x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]
    return stored.clone().expand(x.shape)
