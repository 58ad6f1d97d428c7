"""Runs PyTorch's own ``scaled_dot_product_attention`` on fmha, whoever calls it.

This replaces the operator's kernel in torch's dispatcher, so it also reaches C++ callers and names
that were imported earlier. PyTorch switches it on and off as the flash implementation "fmha".
"""

import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import attention as registry
from torch.nn.functional import linear

from fmha._api.sdpa import scaled_dot_product_attention
from fmha._call.sharded import is_sharded
from fmha.dispatch import _overrides
from fmha.dispatch._record import notify

__all__ = ["install"]

Tensor = torch.Tensor
_NAME = "fmha"
_SDPA, _MULTI_HEAD = "scaled_dot_product_attention", "_native_multi_head_attention"
_NESTED = "the tensors are nested"
_TRACED_TYPES = ("FakeTensor", "FunctionalTensor")
_is_flash_enabled = torch._C._get_flash_sdp_enabled


def install() -> contextlib.ExitStack:
    """Acts at once, on all threads. To undo it, use the result in a ``with`` block, or close it."""
    undo, previous = contextlib.ExitStack(), registry.current_flash_attention_impl()
    if previous != _NAME:
        registry.activate_flash_attention_impl(_NAME)
        if previous is not None:
            undo.callback(registry.activate_flash_attention_impl, previous)
        undo.callback(registry.restore_flash_attention_impl)
    return undo


class _Kernels:
    """In the dispatcher for as long as this object lasts."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        sdpa = _torchs_own(_SDPA, "CPU")
        self._replace(_SDPA, "CompositeImplicitAutograd", _routing(sdpa))
        # vmap would otherwise go straight to torch's code. Its kernel there takes every transform.
        transformed = _leaving(sdpa, "a function transform is active")
        self._replace(_SDPA, "FuncTorchDynamicLayerFrontMode", transformed)
        # The fast path of nn.MultiheadAttention and nn.TransformerEncoder has its own arithmetic.
        for key in ("CPU", "CUDA")[: 1 + torch.backends.cuda.is_built()]:
            self._replace(_MULTI_HEAD, key, _multi_head(_torchs_own(_MULTI_HEAD, key)))
            nested = _leaving(_torchs_own(_MULTI_HEAD, f"NestedTensor{key}"), _NESTED)
            self._replace(_MULTI_HEAD, f"NestedTensor{key}", nested)
        # Jagged tensors never reach the dispatcher.
        from torch.nested._internal import ops

        self._jagged = ops.jagged_scaled_dot_product_attention
        ops.jagged_scaled_dot_product_attention = _leaving(self._jagged, _NESTED)
        # A graph looks the same either way, so torch.compile's caches must be told.
        torch.compiler.config.cache_key_tag += _NAME

    def _replace(self, name: str, key: str, kernel: Callable[..., Any]) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(name, kernel, key, allow_override=True)

    def remove(self) -> None:
        self._library._destroy()
        ops: Any = sys.modules["torch.nested._internal.ops"]
        ops.jagged_scaled_dot_product_attention = self._jagged
        config = torch.compiler.config
        config.cache_key_tag = config.cache_key_tag.removesuffix(_NAME)


def _torchs_own(name: str, key: str) -> Callable[..., Any]:
    kernel = torch.library.get_kernel(f"aten::{name}", key)
    keys = torch.DispatchKeySet(getattr(torch.DispatchKey, key))
    return lambda *arguments, **keywords: kernel.call_boxed(keys, *arguments, **keywords)


def _leaving(own: Callable[..., Any], reason: str) -> Callable[..., Any]:
    def kernel(*arguments: Any, **keywords: Any) -> Any:
        notify(reason)
        return own(*arguments, **keywords)

    return kernel


def _routing(own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(query: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        is_usual = type(query) is Tensor and query.is_cuda and _is_flash_enabled()
        if (is_usual and forward_ad._current_level < 0) or not (reason := _reason_against(query)):
            try:
                return scaled_dot_product_attention(query, *arguments, **keywords)
            except (TypeError, ValueError, NotImplementedError) as error:
                # These come before any kernel. Torch takes the call, or raises in its own words.
                if any(x.is_nested for x in (query, *arguments[:2])):
                    reason = _NESTED
                elif _overrides.parse(_overrides.state.text).forced_by:
                    raise
                else:
                    reason = str(error).partition("\n")[0]
        notify(reason)
        return own(query, *arguments, **keywords)

    return kernel


def _reason_against(query: Any) -> str | None:
    """Why torch keeps a call that fmha could run."""
    fused = torch.backends.cuda
    if not (
        fused.flash_sdp_enabled() or fused.mem_efficient_sdp_enabled() or fused.cudnn_sdp_enabled()
    ):
        return "sdpa_kernel allows only the math backend"  # As programs do for second derivatives.
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    if query.device.type not in ("cpu", "cuda"):
        return f"the device is {query.device.type}"
    if torch.compiler.is_exporting():
        return "the program is being exported"
    if is_sharded(query):  # PyTorch's context parallelism reorders the tokens that it divides.
        divides_rows = any(getattr(x, "dim", 0) >= query.ndim - 2 for x in query.placements)
        return "a DTensor is sharded along its length or head size" if divides_rows else None
    is_wrapper = type(query).__torch_dispatch__ is not Tensor.__torch_dispatch__
    name = type(query).__name__
    return f"the query is a {name}" if is_wrapper and name not in _TRACED_TYPES else None


def _multi_head(own: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(*arguments: Any) -> Any:
        query, key, value, _, heads, qkv_weight, qkv_bias, weight, bias, *given = arguments
        hidden, needs_weights, _, mask_type = given + [None, True, True, None][len(given) :]
        if needs_weights or not (
            query.is_set_to(key) and query.is_set_to(value) and query.ndim == 3
        ):
            notify("nn.MultiheadAttention has need_weights=True")
            return own(*arguments)
        qkv = linear(query, qkv_weight, qkv_bias).unflatten(2, (3, heads, -1))
        visible = None if hidden is None else hidden == 0
        if visible is not None and mask_type == 1:  # A row of keys for each batch entry.
            visible = visible[:, None, None]
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
        return linear(out.transpose(1, 2).flatten(2), weight, bias), None

    return kernel


registry.register_flash_attention_impl(_NAME, register_fn=_Kernels)
