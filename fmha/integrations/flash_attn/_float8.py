"""FlashAttention-3's float8 inputs, with a descale for each sequence and key head.

Dynamo traces this module.
"""

from typing import Any

import torch

from fmha._spec.flat_heads import check_heads_last
from fmha._spec.float8 import is_float8
from fmha._spec.mask import Band
from fmha._spec.request import HEADS_LAST, PAGES, TOKENS
from fmha._spec.validation import check_types
from fmha.integrations.flash_attn import _cache
from fmha.integrations.flash_attn._attention import Options
from fmha.integrations.flash_attn._options import check_integers

Tensor = torch.Tensor


def batched_scales(q: Tensor, k: Tensor, v: Tensor, descales: dict[str, Any]) -> dict[str, Tensor]:
    """The keywords that state these descales."""
    check_types(q, k, v)
    check_heads_last(q, k, v, HEADS_LAST)
    given = _checked(descales, (q.shape[0], k.shape[2]), q.device)
    return {f"{name[0]}_scale": x[:, None, :, None] for name, x in given.items()}


def packed_scales(
    q: Tensor, k: Tensor, v: Tensor, starts: tuple[Tensor, Tensor], descales: dict[str, Any]
) -> dict[str, Tensor]:
    """The same for packed sequences, which need a scale for each row."""
    check_types(q, k, v)
    check_heads_last(q, k, v, TOKENS)
    check_integers("cu_seqlens_q", starts[0], 1, None, q)
    check_integers("cu_seqlens_k", starts[1], 1, starts[0].shape[0], q)
    given, scales = _checked(descales, (starts[0].shape[0] - 1, k.shape[-2]), q.device), {}
    # A query meets only its own sequence's keys, so one factor on it spares one on every key.
    if (factor := _factor_of_scores(given)) is not None:
        scales["q_scale"] = _by_row(factor, starts[0], q.shape[0])[None, :, :, None]
    if "v_descale" in given:
        scales["v_scale"] = _by_row(given["v_descale"], starts[1], k.shape[0])[None, :, :, None]
    return scales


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
    """`_cache.step`, with an output in bfloat16. New keys and values are codes, as the cache's.

    The descales may differ between sequences that share pages, so no scale of a cache can state
    them. They go onto the query and the output instead, which are small.
    """
    check_types(q, cache.k, cache.v)
    check_heads_last(q, cache.k, cache.v, PAGES)
    if q.ndim != (3 if ragged else 4):
        raise ValueError(f"q is {list(q.shape)}; it must have 4 axes, or 3 with cu_seqlens_q.")
    if ragged is not None:
        check_integers("cu_seqlens_q", ragged[0], 1, None, q)
    starts = None if ragged is None else ragged[0]
    sequences = q.shape[0] if starts is None else starts.shape[0] - 1
    given = _checked(descales, (sequences, cache.k.shape[2]), q.device)
    if new is not None:
        new = new._replace(k=_widened("k", new.k, cache.k), v=_widened("v", new.v, cache.v))
    query = q.detach().float()
    if (factor := _factor_of_scores(given)) is not None:
        query = query * _for_query(factor, q, starts)
    out, lse = _cache.step(query.bfloat16(), cache, new, band, options, wants_lse, ragged)
    if "v_descale" in given:
        out = (out * _for_query(given["v_descale"], q, starts)).bfloat16()
    return out, lse


def is_used(x: Any) -> bool:
    return isinstance(x, Tensor) and is_float8(x)


def _checked(
    descales: dict[str, Any], shape: tuple[int, int], device: torch.device
) -> dict[str, Tensor]:
    """Those that are given, in float32. `shape` is ``[sequences, key heads]``."""
    given = {name: x for name, x in descales.items() if x is not None}
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor of float32, not {type(x).__name__}.")
        if x.shape != shape or not x.is_floating_point() or x.device != device:
            raise ValueError(
                f"{name} is {x.dtype} {list(x.shape)} on {x.device}; it must be torch.float32 "
                f"{list(shape)} on {device}, one for each sequence and key head."
            )
    return {name: x.detach().float() for name, x in given.items()}


def _factor_of_scores(given: dict[str, Tensor]) -> Tensor | None:
    of_query, of_key = given.get("q_descale"), given.get("k_descale")
    if of_query is None or of_key is None:
        return of_key if of_query is None else of_query
    return of_query * of_key


def _by_row(x: Tensor, starts: Tensor, rows: int) -> Tensor:
    """``[rows, heads]`` from ``[sequences, heads]``. Spare rows get 0."""
    owners = torch.searchsorted(starts[1:].long(), torch.arange(rows, device=x.device), right=True)
    return torch.nn.functional.pad(x, (0, 0, 0, 1))[owners]


def _for_query(x: Tensor, q: Tensor, starts: Tensor | None) -> Tensor:
    """From ``[sequences, key heads]``, what broadcasts to the query."""
    heads = x.repeat_interleave(q.shape[-2] // max(x.shape[1], 1), 1)
    return (heads[:, None] if starts is None else _by_row(heads, starts, q.shape[0]))[..., None]


def _widened(name: str, x: Any, cache: Tensor) -> Any:
    if not isinstance(x, Tensor):
        return x  # The step refuses it.
    if x.dtype != cache.dtype:
        raise ValueError(
            f"{name} is {x.dtype} and its cache {cache.dtype}; quantize it first, or write it with "
            "fmha.append_to_cache."
        )
    return x.bfloat16()
