"""The attention backend ``"fmha"`` for the models of Hugging Face diffusers."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
import wrapt

from fmha._api.sdpa import scaled_dot_product_attention, with_band
from fmha._call.attend import attend
from fmha._spec.request import HEADS_LAST
from fmha.attn_bias import LowerTriangularMask

__all__ = ["install"]

Tensor = torch.Tensor
_NAME = "fmha"
_BACKENDS = "diffusers.models.attention_dispatch"
_CAUSAL = LowerTriangularMask()


def install() -> None:
    """Makes ``"fmha"`` a valid attention backend. No model changes until it asks for it."""
    try:
        from diffusers.models import attention_dispatch, attention_processor
    except ImportError as error:
        raise ImportError("This needs diffusers: pip install 'fmha[diffusers]'") from error
    names, backends = (
        attention_dispatch.AttentionBackendName,
        attention_dispatch._AttentionBackendRegistry,
    )
    if "FMHA" in names.__members__:
        return
    backend = _add_member(names, "FMHA", _NAME)
    backends.register(backend)(_attention)
    for processor in vars(attention_processor).values():
        call = vars(processor).get("__call__") if isinstance(processor, type) else None
        names_used = getattr(getattr(call, "__code__", None), "co_names", ())
        if (
            "scaled_dot_product_attention" in names_used
            and "dispatch_attention_fn" not in names_used
        ):
            processor._attention_backend = None
            processor.__call__ = _following_the_backend(call, backend, backends)


def _serve_as_xformers() -> None:
    """For the xFormers alias. diffusers' own code for that backend reads a boolean mask as a bias.

    It imports xFormers halfway through the module of its backends, and its models after that.
    """

    def replace(_: object) -> None:
        module: Any = sys.modules.get(_BACKENDS)
        if backends := getattr(module, "_AttentionBackendRegistry", None):
            backends.register(module.AttentionBackendName.XFORMERS)(_attention)

    for name in _BACKENDS, "diffusers.models.transformers.transformer_wan":
        wrapt.register_post_import_hook(replace, name)


def _add_member(enumeration: Any, name: str, value: str) -> Any:
    """diffusers takes only the members of this enumeration for backends."""
    member: Any = str.__new__(enumeration, value)
    member._name_, member._value_ = name, value
    type.__setattr__(enumeration, name, member)
    enumeration._member_names_.append(name)
    enumeration._member_map_[name] = enumeration._value2member_map_[value] = member
    return member


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
) -> Any:
    """As the native backend, on ``[B, length, heads, size]``. An LSE is ``[B, M, heads]``."""
    bias: Any = _CAUSAL if is_causal else None
    if attn_mask is not None:
        is_padding = attn_mask.shape == (query.shape[0], key.shape[1])
        bias = with_band(attn_mask[:, None, None] if is_padding else attn_mask, bias)
    if query.shape[0] != key.shape[0]:
        batch = max(query.shape[0], key.shape[0])
        query, key, value = (x.expand(batch, -1, -1, -1) for x in (query, key, value))
    out, lse = attend(
        query, key, value, bias, dropout_p, scale, None, None, None, HEADS_LAST, return_lse
    )
    return (out, lse.flatten(1, 2).mT) if return_lse else out


class _Functional:
    """`torch.nn.functional`, but for its attention."""

    scaled_dot_product_attention = staticmethod(scaled_dot_product_attention)

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.nn.functional, name)


def _following_the_backend(call: Any, backend: Any, backends: Any) -> Callable[..., Any]:
    """For a processor that calls PyTorch directly, as those of the UNets and of SD3 do.

    Under our backend it runs the same code, with another meaning for the name ``F``.
    """
    names = {name: x for name, x in call.__globals__.items() if name != "__name__"}
    names["F"] = _Functional()
    ours = types.FunctionType(call.__code__, names, None, call.__defaults__, call.__closure__)
    ours.__kwdefaults__ = call.__kwdefaults__

    @functools.wraps(call)
    def choose(self: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen = self._attention_backend
        is_ours = (backends._active_backend if chosen is None else chosen) is backend
        return (ours if is_ours else call)(self, *arguments, **keywords)

    return choose
