"""Integers and integer tensors that hold positions: making, reading and watching them."""

import contextlib
import operator
import reprlib
from collections.abc import Iterable
from typing import Any, cast

import torch

from fmha._spec.memory import is_intercepted
from fmha._spec.scalars import is_numpy

Tensor = torch.Tensor
Device = torch.device | str | int

INT32_MAX = 2**31 - 1
# torch.compile specialises on sizes 0 and 1, so a number kept as a size is stored this much larger.
SIZE_OFFSET = 2


def default_device(device: Device | None) -> torch.device:
    if device is not None:
        return torch.device(device)
    # A forked data-loader worker cannot start CUDA.
    in_worker = not torch.compiler.is_compiling() and torch.utils.data.get_worker_info() is not None
    return torch.device("cuda" if torch.cuda.is_available() and not in_worker else "cpu")


def as_integer(name: str, value: Any, least: int) -> int:
    """Any integer, such as NumPy's, as Python's."""
    if not isinstance(value, int):
        try:
            value = operator.index(value)
        except TypeError:
            raise ValueError(f"{name} is {value!r}; it must be an integer") from None
    if value < least:
        raise ValueError(f"{name} is {value}; it must be at least {least}")
    return value


def as_host_integer(name: str, value: Any, least: int) -> int:
    """`as_integer`, for code that must neither wait for a device nor fix a symbolic size."""
    if isinstance(value, Tensor) and not value.is_cpu:
        raise ValueError(
            f"{name} is a tensor on {value.device}, which the host would have to wait for; pass a "
            "Python integer"
        )
    if isinstance(value, torch.SymInt):
        return cast(int, value)
    if torch.compiler.is_dynamo_compiling() and is_numpy(value):
        value = torch.as_tensor(value).item()  # torch 2.11 cannot trace `operator.index` of it.
    return as_integer(name, value, least)


def smaller(a: int, b: int) -> int:
    """It puts no guard on a symbolic size. Dynamo in torch 2.11 refuses `sym_min` of constants."""
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)


def larger(a: int, b: int) -> int:
    return max(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_max(a, b)


def as_lengths(name: str, values: Iterable[int]) -> list[int]:
    """`values` as a new list of non-negative integers."""
    if isinstance(values, Tensor):
        raise ValueError(f"{name} is a tensor; pass a list of integers: {name}.tolist()")
    try:
        lengths = [value if isinstance(value, int) else operator.index(value) for value in values]
    except TypeError:
        found = reprlib.repr(values)
        raise ValueError(f"{name} is {found}; it must be a list of integers") from None
    if lengths and min(lengths) < 0:
        raise ValueError(f"{name} holds {min(lengths)}; no entry may be negative")
    return lengths


def vary_sizes(tensor: Tensor) -> Tensor:
    """Tells torch.compile to expect other sizes, so that its first graph already serves them."""
    if not torch.compiler.is_compiling():
        # What torch._dynamo.maybe_mark_dynamic records. Importing that module takes seconds.
        vars(tensor)["_dynamo_weak_dynamic_indices"] = set(range(tensor.ndim))
    return tensor


def fix_sizes(tensor: object) -> None:
    """Undoes `vary_sizes`."""
    if not torch.compiler.is_compiling() and isinstance(tensor, Tensor):
        vars(tensor).pop("_dynamo_weak_dynamic_indices", None)


def with_version_counters() -> contextlib.AbstractContextManager[Any]:
    """Tensors made in this context count their updates in place, even under inference mode."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(False)


def int32_tensor(values: list[int], device: torch.device) -> Tensor:
    if values and max(values) > INT32_MAX:
        raise ValueError(f"the sequences reach row {max(values)}; the limit is {INT32_MAX}")
    with with_version_counters():
        # Built on the host and sent without waiting for the work already queued on the device.
        return torch.tensor(values, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def stamp(tensor: Tensor) -> int | None:
    """Differs after any update that torch knows of. None for a tensor that does not count them."""
    return None if tensor.is_inference() else tensor._version


def read(tensor: Tensor) -> list[int] | None:
    """The values, after waiting for the tensor's device. None where they cannot be had."""
    if torch.compiler.is_compiling() or not _has_memory(tensor) or is_capturing(tensor.device):
        return None
    if not is_intercepted():
        return tensor.tolist()
    with torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        return tensor.tolist()


def _has_memory(tensor: Tensor) -> bool:
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not tensor.is_meta
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_capturing(device: torch.device) -> bool:
    if torch.compiler.is_compiling() or device.type != "cuda":
        return False
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def check_integers(name: str, tensor: Tensor) -> None:
    dtype = tensor.dtype
    if dtype == torch.bool or dtype.is_floating_point or dtype.is_complex:
        raise ValueError(f"{name} is {dtype}; it must hold integers: pass {name}.int()")


def check_lengths_tensor(name: str, tensor: Any, entries: int | None) -> None:
    """It has so many `entries`, or is the running sum for at least one sequence."""
    if not isinstance(tensor, Tensor):
        raise ValueError(
            f"{name} is a {type(tensor).__name__}; it must be an int32 tensor. For lists of "
            "lengths, call from_seqlens"
        )
    if tensor.dtype != torch.int32:
        check_integers(name, tensor)
    shape = tensor.shape
    if len(shape) != 1 or (shape[0] < 2 if entries is None else shape[0] != entries):
        wanted = "[sequences + 1], for at least one sequence, which may be empty"
        wanted = wanted if entries is None else f"[{entries}], to go with cu_seqlens_q"
        raise ValueError(f"{name} is {list(shape)}; it must be {wanted}")


def kernel_ready(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` as contiguous int32 on `device`. A copy is made anew for each call, never kept."""
    if tensor.device != device:
        if tensor.is_meta or is_capturing(device):
            raise ValueError(
                f"attn_bias is on {tensor.device} and query on {device}; build the mask with "
                f"device='{device}' (a CUDA graph or a meta mask allows no automatic copy)"
            )
        # The clone is pageable, so it is read now. Pinned memory would be read when the device
        # gets to it, by which time the caller may have written the next step's lengths.
        tensor = (
            tensor.clone().to(device, non_blocking=True) if tensor.is_cpu else tensor.to(device)
        )
    if tensor.dtype != torch.int32:
        # A number that wrapped around could land on another sequence's rows.
        tensor = tensor.long().clamp(-1, INT32_MAX).to(torch.int32)
    return tensor.contiguous()
