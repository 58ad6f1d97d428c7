"""The torch operators that programs look up by name. Importing this module defines them."""

import torch

from fmha._api.attention import memory_efficient_attention_forward

Tensor = torch.Tensor


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor | None = None,
    p: float | None = 0.0,
    scale: float | None = None,
) -> Tensor:
    return memory_efficient_attention_forward(q, k, v, b, p or 0.0, scale)


def _never_called(*arguments: Tensor) -> Tensor:
    raise NotImplementedError(
        "xformers_flash::flash_fwd exists only so that programs can name it; call "
        "memory_efficient_attention. In a checkpointing policy, list torch.ops.fmha.attention."
    )


for _name, _schema, _function in (
    (
        "xformer::memory_efficient_attention_forward",
        "(Tensor q, Tensor k, Tensor v, Tensor? b=None, float? p=0.0, float? scale=None) -> Tensor",
        _forward,
    ),
    (
        "xformers_flash::flash_fwd",
        "(Tensor query, Tensor key, Tensor value) -> Tensor",
        _never_called,
    ),
):
    torch.library.define(_name, _schema)
    torch.library.impl(_name, "CompositeImplicitAutograd", _function)
