"""FlashAttention-3's step over a float8 cache. Dynamo traces this module.

Its descales may differ between sequences that share pages, so no scale of a cache can state them.
They go onto the query and the output instead, which are small.
"""

from typing import Any

import torch

from fmha._spec.flat_heads import check_heads_last
from fmha._spec.float8 import is_float8
from fmha._spec.mask import Band
from fmha._spec.request import PAGES
from fmha._spec.validation import check_types
from fmha.integrations.flash_attn import _cache
from fmha.integrations.flash_attn._attention import Options
from fmha.integrations.flash_attn._options import check_integers

Tensor = torch.Tensor


def step(
    q: Tensor,
    cache: _cache.Cache,
    new: _cache.Tokens | None,
    band: Band | None,
    options: Options,
    wants_lse: bool,
    ragged: tuple[Tensor, Any] | None,
    descales: dict[str, Any],
) -> tuple[Tensor, Any]:
    """`_cache.step`, with an output in bfloat16. New keys and values are codes, as the cache's."""
    check_types(q, cache.k, cache.v)
    check_heads_last(q, cache.k, cache.v, PAGES)
    if q.ndim != (3 if ragged else 4):
        raise ValueError(f"q is {list(q.shape)}; it must have 4 axes, or 3 with cu_seqlens_q.")
    if ragged is not None:
        check_integers("cu_seqlens_q", ragged[0], 1, None, q)
    factors = {
        name: _by_row(name, x, q, cache.k.shape[2], ragged and ragged[0])
        for name, x in descales.items()
        if x is not None
    }
    if new is not None:
        new = new._replace(k=_widened("k", new.k, cache.k), v=_widened("v", new.v, cache.v))
    query = q.detach().float()
    for name in "q_descale", "k_descale":
        query = query * factors[name] if name in factors else query
    out, lse = _cache.step(query.bfloat16(), cache, new, band, options, wants_lse, ragged)
    return (out * factors["v_descale"]).bfloat16() if "v_descale" in factors else out, lse


def is_used(k_cache: Any) -> bool:
    return isinstance(k_cache, Tensor) and is_float8(k_cache)


def _by_row(name: str, x: Any, q: Tensor, groups: int, starts: Tensor | None) -> Tensor:
    """From ``[sequences, key heads]``, what broadcasts to the query."""
    shape = q.shape[0] if starts is None else starts.shape[0] - 1, groups
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor of float32, not {type(x).__name__}.")
    if x.shape != shape or not x.is_floating_point() or x.device != q.device:
        raise ValueError(
            f"{name} is {x.dtype} {list(x.shape)} on {x.device}; it must be torch.float32 "
            f"{list(shape)} on {q.device}, one for each sequence and key head."
        )
    heads = x.detach().float().repeat_interleave(q.shape[-2] // max(groups, 1), 1)[..., None]
    if starts is None:
        return heads[:, None]
    rows = torch.arange(q.shape[0], device=q.device)
    owners = torch.searchsorted(starts[1:].long(), rows, right=True)
    return torch.nn.functional.pad(heads, (0, 0, 0, 0, 0, 1))[owners]  # Spare rows get 0.


def _widened(name: str, x: Any, cache: Tensor) -> Any:
    if not isinstance(x, Tensor):
        return x  # The step refuses it.
    if x.dtype != cache.dtype:
        raise ValueError(
            f"{name} is {x.dtype} and its cache {cache.dtype}; quantize it first, or write it with "
            "fmha.append_to_cache."
        )
    return x.bfloat16()
