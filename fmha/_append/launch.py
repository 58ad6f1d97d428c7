"""Plans and launches the kernel that appends."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from fmha._spec.addressing import Operand, contiguous_strides
from fmha._spec.problem import Tensors
from fmha._spec.target import actual_target, on_device
from fmha.native._triton import Launch, Stride, bind

_HEADS = 8  # For one program.
_Form = tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]


class Heads(NamedTuple):
    ptr: Any
    outer_stride: int
    row_stride: int
    head_stride: int
    column_stride: int


class Integers(NamedTuple):
    ptr: Any
    row_stride: int
    column_stride: int = Stride(0)


class Rotary(NamedTuple):
    cos: Any
    cos_row_stride: int
    cos_column_stride: int
    sin: Any
    sin_row_stride: int
    sin_column_stride: int
    positions: int
    half: int  # Of the columns that turn.


class Sizes(NamedTuple):
    head_blocks: int
    tokens: int  # The queries or the new keys, whichever are more.
    queries: int
    new: int
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    pages: int
    rows: int
    table_columns: int


def append(tensors: Tensors, is_interleaved: bool, queries_advance: bool) -> Tensors | None:
    """None for a dtype that the kernel does not take."""
    key = tensors["k"]
    if key.dtype is torch.float64:
        return None
    results = {"new_lengths": key.new_empty(key.shape[0], dtype=torch.int32)}
    if "q" in tensors:
        results["rotated"] = key.new_empty(tensors["q"].shape)
    forms = tuple([(name, x.shape, x.stride(), x.dtype) for name, x in tensors.items()])
    with on_device(device := key.device):
        _bound(forms, is_interleaved, queries_advance, device)(tensors | results)
    return results


@functools.lru_cache(maxsize=256)
def _bound(
    forms: tuple[_Form, ...], is_interleaved: bool, queries_advance: bool, device: torch.device
) -> Callable[[Tensors], None]:
    return bind(plan(forms, is_interleaved, queries_advance), actual_target(device), device.index)


def plan(forms: tuple[_Form, ...], is_interleaved: bool, queries_advance: bool) -> Launch:
    given = {form[0]: Operand(*form)._replace(is_aligned=False) for form in forms}
    batch, new, groups, key_dim = given["k"].shape
    queries, heads, rotary = 0, 0, None
    if q := given.get("q"):
        queries, heads = q.shape[1:3]
        given["rotated"] = q._replace(name="rotated", strides=contiguous_strides(q.shape))
        rotary = Rotary(*_strided(given["cos"]), *_strided(given["sin"]), *given["cos"].shape)
    table, value_dim = given.get("table") or given.get("entries"), given["v"].shape[3]
    columns = given["table"].shape[1] if "table" in given else 1
    blocks, tokens = -(-max(heads, groups, 1) // _HEADS), max(queries, new, 1)
    by_token = blocks, tokens, queries, new, heads, groups, key_dim, value_dim
    by_head = map(given.get, ("k", "v", "k_cache", "v_cache", "q", "rotated"))
    arguments = (
        *(x and Heads(*_strided(x)) for x in by_head),
        Integers(*_strided(given["lengths"])),
        Operand("new_lengths", (batch,), (1,), torch.int32),
        *(x and Integers(*_strided(x)) for x in (table, given.get("positions"))),
        rotary,
        Sizes._make((*by_token, *given["k_cache"].shape[:2], columns)),
    )
    width = 1 << (max(key_dim, value_dim, 1) - 1).bit_length()
    constants = _HEADS, width, is_interleaved, int(queries_advance)
    return Launch("fmha._append.kernels:append", batch * tokens * blocks, arguments, constants)


def _strided(x: Operand) -> tuple[Any, ...]:
    return x, *map(Stride, x.strides)
