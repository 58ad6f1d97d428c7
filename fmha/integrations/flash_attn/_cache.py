"""A step of decoding as ``flash_attn_with_kvcache`` states it. Dynamo traces this module."""

import functools
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from fmha._append import append
from fmha._append.step import Options as AppendOptions
from fmha._spec.flat_heads import check_heads_last
from fmha._spec.float8 import is_float8
from fmha._spec.mask import Band, LayoutForm
from fmha._spec.memory import is_intercepted
from fmha._spec.problem import Tensors
from fmha._spec.request import HEADS_LAST
from fmha._spec.scalars import python_number
from fmha._spec.scores import check_scores
from fmha._spec.validation import check_options, check_types
from fmha.attn_bias._laid_out import LaidOut
from fmha.attn_bias._positions import INT32_MAX, as_integer
from fmha.integrations.flash_attn._attention import Options, as_rows, by_tokens, paged
from fmha.integrations.flash_attn._options import bound, check_integers

Tensor = torch.Tensor


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: Tensor | int | None  # Before the step, and with any padding on the left.
    entries: Tensor | None = None
    left_padding: Tensor | None = None
    table: Tensor | None = None


class Tokens(NamedTuple):
    """What a step appends."""

    k: Any
    v: Any
    cos: Any = None
    sin: Any = None
    is_interleaved: bool = True
    positions: Tensor | None = None  # For the rotation, if not the cache's lengths.
    starts: Tensor | None = None  # If they are packed.


def step(
    q: Tensor,
    cache: Cache,
    new: Tokens | None,
    band: Band | None,
    options: Options,
    wants_lse: bool,
    ragged: tuple[Tensor, Any] | None = None,
) -> tuple[Tensor, Any]:
    """It records no graph. With `ragged`, their starts and a bound, the queries are packed."""
    k, v, lengths, entries, left_padding, table = cache
    ranks = getattr(q, "ndim", 0), getattr(k, "ndim", 0), getattr(v, "ndim", 0)
    if ranks != ((3, 4, 4) if ragged else (4, 4, 4)):
        check_types(q, k, v)
        raise ValueError(
            f"q, k_cache and v_cache are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}; "
            "each must be [batch or pages, length, heads, size], or q with cu_seqlens_q "
            "[tokens, heads, size]."
        )
    # Detaching would lose a tangent too.
    if (q.requires_grad or k.requires_grad or v.requires_grad) and forward_ad._current_level < 0:
        q, k, v = q.detach(), k.detach(), v.detach()
    if ragged is None:
        count, max_q, _, _ = q.shape
    else:
        check_integers("cu_seqlens_q", ragged[0], 1, None, q)
        count, max_q = ragged[0].shape[0] - 1, bound("max_seqlen_q", ragged[1], q.shape[0])
    lengths = _checked_lengths(cache, count, q, new is not None)
    if new is not None:
        _check_options(q, options)
        cache = cache._replace(k=k, v=v, lengths=lengths)
        q, lengths = _appended(q, ragged and ragged[0], cache, new, band is not None)

    slot = stride = 0
    if table is None:
        slot, (k, v, stride) = k.shape[1], as_rows(k, v)
    if q.is_cuda and not is_intercepted() and not torch._C._cuda_isCurrentStreamCapturing():
        stream = torch._C._cuda_getCurrentRawStream(device := q.get_device())
        form, q_start, k_start = _kept_slots(count, max_q, slot, stride, device, stream)
    else:
        form, q_start, k_start = _even_slots(count, max_q, slot, stride, q.device)
    tensors = {"q_start": q_start if ragged is None else ragged[0], "k_len": lengths}
    if table is None:
        tensors["k_start"] = k_start
        if entries is not None or left_padding is not None:
            _move_slots(tensors, cache, slot, stride)
        out, lse = by_tokens(q, k, v, LaidOut(band, form, tensors), options, wants_lse)
    else:
        if left_padding is not None:
            tensors["k_start"] = torch.nn.functional.pad(left_padding, (0, 1))
        table = table if entries is None else _rows_of(table, entries)
        out, lse = paged(q, k, v, tensors, table, max_q, band, options, wants_lse)
    if wants_lse and ragged is None:
        lse = lse.unflatten(1, (count, max_q)).transpose(0, 1).contiguous()
    return out, lse


def _checked_lengths(cache: Cache, count: int, q: Tensor, appends: bool) -> Tensor:
    k, _, lengths, entries, left_padding, table = cache
    if entries is not None:
        check_integers("cache_batch_idx", entries, 1, count, q)
    if left_padding is not None:
        check_integers("cache_leftpad", left_padding, 1, count, q)
    if table is not None:
        rows = count if entries is None else getattr(table, "shape", (count,))[0]
        check_integers("the table of pages", table, 2, rows, q)
    elif entries is None and k.shape[0] < count:
        raise ValueError(
            f"k_cache has {k.shape[0]} entries for {count} sequences; give it one for each, or "
            "pass cache_batch_idx."
        )
    if isinstance(lengths, Tensor):
        check_integers("cache_seqlens", lengths, 1, count, q)
        return lengths
    if lengths is None and appends:
        raise ValueError("k and v go after the keys that are in the cache; pass cache_seqlens.")
    capacity = k.shape[1] * (1 if table is None else table.shape[1])
    length = capacity if lengths is None else as_integer("cache_seqlens", lengths, 0)
    if length > capacity:
        raise ValueError(f"cache_seqlens is {length}, but a sequence has room for {capacity} keys.")
    return q.new_full((count,), length, dtype=torch.int32)


def _even_slots(
    count: int, max_q: int, slot: int, stride: int, device: Any
) -> tuple[LayoutForm, Tensor, Tensor]:
    """Where queries and keys start if each sequence has the next entry, `stride` rows further."""
    _check_span(count * stride)
    index = torch.arange(count + 1, dtype=torch.int32, device=device)
    return LayoutForm("PADDED", max_q, slot, 0, False), index * max_q, index * stride


@functools.lru_cache(maxsize=256)
def _kept_slots(
    count: int, max_q: int, slot: int, stride: int, device: int, stream: int
) -> tuple[LayoutForm, Tensor, Tensor]:
    """By stream, since only its own order says when they have been written."""
    return _even_slots(count, max_q, slot, stride, torch.device("cuda", device))


def _move_slots(tensors: Tensors, cache: Cache, slot: int, stride: int) -> None:
    """To the entries that the call names, and past their padding."""
    _check_span(cache.k.shape[0] * stride)
    if cache.entries is not None:
        tensors["k_start"] = torch.nn.functional.pad(cache.entries, (0, 1)).long() * stride
    if (padding := cache.left_padding) is not None:
        fits = (padding >= 0) & (tensors["k_len"] <= slot)
        tensors["k_start"] = tensors["k_start"] + torch.nn.functional.pad(padding, (0, 1))
        tensors["k_len"] = torch.where(fits, tensors["k_len"] - padding, -1)


def _check_span(rows: int) -> None:
    if rows > INT32_MAX:
        raise ValueError(f"k_cache spans {rows} rows; the limit is {INT32_MAX}.")


def _rows_of(table: Tensor, entries: Tensor) -> Tensor:
    """An entry that the table lacks has no pages."""
    inside = entries.clamp(0, table.shape[0] - 1)
    return table[inside].masked_fill((inside != entries)[:, None], -1)


def _appended(
    q: Tensor, q_start: Tensor | None, cache: Any, new: Tokens, is_causal: bool
) -> tuple[Tensor, Tensor]:
    """The query, rotated if that was asked for, and the lengths with the new tokens."""
    batched = q if q_start is None else q[None]
    _check_tokens(batched, cache, new)
    tensors = {"k": new.k, "v": new.v, "k_cache": cache.k, "v_cache": cache.v}
    if new.starts is not None:
        tensors.update(k=new.k[None], v=new.v[None], new_start=new.starts)
    tensors["lengths"] = cache.lengths
    if cache.table is not None:
        is_own = cache.entries is None
        tensors["pages"] = cache.table if is_own else _rows_of(cache.table, cache.entries)
    elif cache.entries is not None:
        tensors["entries"] = cache.entries
    if new.cos is not None or new.sin is not None:
        _check_rotary(q, new, cache.lengths.shape[0])
        tensors.update(q=batched, cos=new.cos, sin=new.sin)
        if q_start is not None:
            tensors["q_start"] = q_start
        if new.positions is not None:
            tensors["first_positions"] = new.positions
    results = append(tensors, AppendOptions(bool(new.is_interleaved), is_causal))
    if "q" in tensors:
        q = results["rotated"] if q_start is None else results["rotated"][0]
    return q, results["new_lengths"]


def _check_options(q: Tensor, options: Options) -> None:
    """Attention does this too, but by then the cache has been written."""
    p, scale, _, scores = options
    if scale is not None and type(scale) is not float:
        check_options(p, python_number(scale), None)
    if scores:
        given = {name: python_number(x) for name, x in scores.items() if x is not None}
        check_scores(given, q, None)


def _check_tokens(q: Tensor, cache: Any, new: Tokens) -> None:
    if not (isinstance(new.k, Tensor) and isinstance(new.v, Tensor)):
        raise ValueError(
            f"k is {type(new.k).__name__} and v is {type(new.v).__name__}; give both as tensors. "
            "The rotary embedding applies only where they are given."
        )
    check_heads_last(q, cache.k, cache.v, HEADS_LAST)
    count, dtype, device = cache.lengths.shape[0], q.dtype, q.device
    rows = (count, *new.k.shape[1:2])
    if new.starts is not None:
        check_integers("cu_seqlens_k_new", new.starts, 1, count + 1, q)
        rows = new.k.shape[:1]
    if cache.k.shape[:2] != cache.v.shape[:2] or cache.k.shape[3] != q.shape[-1]:
        raise ValueError(
            f"k_cache is {list(cache.k.shape)} and v_cache {list(cache.v.shape)}; their first axes "
            f"must agree, and a key's head must have the size of q's, {q.shape[-1]}."
        )
    for name, x, held in ("k", new.k, cache.k), ("v", new.v, cache.v):
        shape = (*rows, *held.shape[2:])
        has_dtype = x.dtype == dtype and (held.dtype == dtype or is_float8(held))
        if x.shape != shape or not (has_dtype and x.device == held.device == device):
            raise ValueError(
                f"{name} is {x.dtype} {list(x.shape)} on {x.device}, and its cache {held.dtype} on "
                f"{held.device}; {name} must be {list(shape)}, and both {dtype} on {device}."
            )


def _check_rotary(q: Tensor, new: Tokens, count: int) -> None:
    for name, x in ("rotary_cos", new.cos), ("rotary_sin", new.sin):
        if not isinstance(x, Tensor):
            raise ValueError(f"{name} is {x!r:.40}; give rotary_cos and rotary_sin as tensors.")
        fits = x.ndim == 2 and x.shape == new.cos.shape and 0 < 2 * x.shape[1] <= q.shape[-1]
        if not (
            fits and x.shape[0] and x.dtype in (q.dtype, torch.float32) and x.device == q.device
        ):
            raise ValueError(
                f"{name} is {x.dtype} {list(x.shape)} on {x.device}; both it and its partner must "
                f"be [positions, at most {q.shape[-1] // 2}], {q.dtype} or float32, on {q.device}."
            )
    if new.positions is not None:
        check_integers("rotary_seqlens", new.positions, 1, count, q)
