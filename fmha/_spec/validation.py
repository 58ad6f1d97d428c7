"""Checks on the arguments of a call. Masks are checked where they are lowered.

Dynamo traces these, so they format a message only once a check has failed, and join its parts in
f-strings: Dynamo cannot add formatted strings.
"""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from fmha._spec.float8 import is_float8
from fmha._spec.formats import is_quantized

_LAYOUTS = {3: "[B, M, K]", 4: "[B, M, H, K]", 5: "[B, M, G, H, K]"}


def check_types(query: object, key: object, value: object) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}.")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise ValueError(
                f"{name} is a nested or sparse tensor; pass a dense one. For sequences of unequal "
                "length use BlockDiagonalMask.from_tensor_list."
            )


def check_tensors(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, page_size: int = 0
) -> None:
    """`page_size` is that of a paged mask, with which the key and value may have a page axis."""
    check_types(query, key, value)
    if query.ndim not in _LAYOUTS or not query.ndim == key.ndim == value.ndim:
        layouts = ", or all ".join(_LAYOUTS.values())
        raise ValueError(f"query, key and value must all be {layouts}.{_shapes(query, key, value)}")
    if not query.device == key.device == value.device:
        raise ValueError(
            f"query, key and value must be on one device, but are on {query.device}, "
            f"{key.device} and {value.device}. Move them with .to(query.device)."
        )
    quantized = is_quantized(key) and is_quantized(value)
    _check_unscaled(query, key, value)
    if is_float8(query) and not query.dtype == key.dtype == value.dtype:
        raise ValueError(
            f"query is {query.dtype}, so key and value must be too, but they are {key.dtype} and "
            f"{value.dtype}. Store all three in one float8 format, or widen the query."
        )
    if is_float8(key) or is_float8(value):
        _check_float8(key, value)
    elif not (quantized or query.dtype == key.dtype == value.dtype):
        raise ValueError(
            f"query, key and value must have one dtype, but have {query.dtype}, {key.dtype} and "
            f"{value.dtype}. Cast them, or call inside torch.autocast."
        )
    if not query.dtype.is_floating_point:
        raise ValueError(f"query must have a floating-point dtype, not {query.dtype}.")
    problem = _batch_problem(query.shape, key.shape, value.shape, page_size)
    if problem := problem or _shape_problem(query, key, value, quantized):
        raise ValueError(f"{problem}{_shapes(query, key, value)}")


def _check_float8(key: torch.Tensor, value: torch.Tensor) -> None:
    if key.dtype != value.dtype:
        raise ValueError(
            f"key and value must have one dtype, but have {key.dtype} and {value.dtype}. Store "
            "both in one float8 format, or cast both to the query's dtype."
        )


def _check_unscaled(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    """The attention functions have unpacked these by now. An op's own methods do not."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        if type(x).__name__ == "ScaledTensor":
            raise ValueError(
                f"{name} is a ScaledTensor, whose scale would not be applied here. Pass its data, "
                f"and its scale as {name[0]}_scale, or call memory_efficient_attention."
            )


def check_options(p: float, scale: float | None, output_dtype: torch.dtype | None) -> None:
    if not isinstance(p, (float, int, numbers.Real)):
        raise TypeError(f"p, the dropout probability, must be a float, not {type(p).__name__}.")
    if not 0 <= p <= 1:
        raise ValueError(f"p, the dropout probability, must be from 0 to 1, not {p}.")
    if scale is not None:
        if not isinstance(scale, (float, int, numbers.Real)):
            raise TypeError(
                f"scale must be a float or None, not {type(scale).__name__}. For a learned scale, "
                "multiply the query by it and pass scale=1.0."
            )
        if not -math.inf < scale < math.inf:
            raise ValueError(f"scale must be finite, not {scale}.")
    check_output_dtype(output_dtype)


def check_results(shape: tuple[int, ...], device: torch.device, tensors: Mapping[str, Any]) -> None:
    """The forward's results and the output's gradient, as a manual backward is given them."""
    for name, label in ("grad_out", "grad"), ("out", "output"), ("lse", "lse"):
        if not isinstance(x := tensors[name], torch.Tensor):
            raise TypeError(f"{label} must be a torch.Tensor, not {type(x).__name__}.")
        if x.device != device or not x.is_floating_point():
            raise ValueError(
                f"{label} is {x.dtype} on {x.device}; it must be floating point and on the "
                f"query's device, {device}."
            )
        if name != "lse" and x.shape != shape:
            raise ValueError(
                f"{label} has shape {list(x.shape)}, but the output of these inputs has "
                f"{list(shape)}."
            )


def refuse_dropout(p: float, function: str) -> None:
    if p != 0:
        raise NotImplementedError(
            f"{function} does not support dropout (p={p}); memory_efficient_attention does."
        )


def check_output_dtype(output_dtype: object) -> None:
    if output_dtype is not None and not (
        isinstance(output_dtype, torch.dtype) and output_dtype.is_floating_point
    ):
        raise ValueError(f"output_dtype must be a floating-point dtype, not {output_dtype!r}.")


def refuse_forward_mode(where: str = "for this call", fix: str = "Use torch.func.jvp.") -> NoReturn:
    raise NotImplementedError(
        f"Forward-mode derivatives of fmha's attention are not supported {where}. {fix}"
    )


def _shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> str:
    return (
        f"\n  query: {list(query.shape)}\n  key:   {list(key.shape)}\n  value: {list(value.shape)}"
    )


def _batch_problem(q: torch.Size, k: torch.Size, v: torch.Size, page_size: int) -> str | None:
    if q[0] == k[0] == v[0]:
        return None
    if not page_size:
        return (
            "The batch sizes (axis 0) differ. Nothing broadcasts: use .expand(). Only with a paged "
            "mask may key and value be [pages, page_size, ...]."
        )
    if q[0] != 1:
        return "With a paged mask, the query's batch (axis 0) must be 1: its sequences end to end."
    if k[0] != v[0]:
        return "key and value must have the same number of pages (axis 0)."
    if k[1] != page_size or v[1] != page_size:
        return (
            f"Axis 1 of key and value must be the mask's page_size, {page_size}, as in [pages, "
            "page_size, ...]. If the heads come before it, use .transpose(1, 2)."
        )
    return None


def _shape_problem(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, quantized: bool
) -> str | None:
    q, k, v = query.shape, key.shape, value.shape
    if k[1] != v[1]:
        return "key and value must have the same length (axis 1)."
    if quantized and k[-1] != v[-1]:
        return "Quantized key and value must have the same last axis."
    if not quantized and q[-1] != k[-1]:
        return "query and key must have the same head size (last axis)."
    if q[-1] == 0:
        return "The head size (last axis) of query and key must be at least 1."
    if len(q) == 4 and k[2] != v[2]:
        return "key and value must have the same number of heads (axis 2)."
    if len(q) == 4 and q[2] != k[2]:
        return _unequal_heads(q, k)
    if len(q) == 5 and not q[2] == k[2] == v[2]:
        return "The numbers of head groups (axis 2 of [B, M, G, H, K]) differ."
    if len(q) == 5 and not all(heads == 1 or heads == q[3] for heads in (k[3], v[3])):
        return f"key and value must have 1 head in a group (axis 3), or the query's {q[3]}."
    return None


def _unequal_heads(q: torch.Size, k: torch.Size) -> str:
    heads, groups = q[2], k[2]
    found = f"query has {heads} heads (axis 2 of [B, M, H, K]) but key and value have {groups}."
    if groups and heads % groups == 0:
        fix = (
            "Grouped heads need rank 5, [B, M, G, H, K]. Write this, which copies nothing:\n"
            f"    query = query.unflatten(2, ({groups}, {heads // groups}))\n"
            "    key, value = key.unsqueeze(3), value.unsqueeze(3)\n"
            "    out = memory_efficient_attention(query, key, value, ...).flatten(2, 3)"
        )
    else:
        fix = "Grouped heads need rank 5, and the first must be a multiple of the second."
    if k[1] and q[1] % k[1] == 0:
        fix = f"{fix}\nIf your tensors are [B, H, M, K], as for PyTorch's, use .transpose(1, 2)."
    return f"{found} {fix}"
