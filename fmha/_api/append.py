"""`append_to_cache`. Dynamo traces this module; `_append` checks what depends on shapes alone."""

from typing import Any

import torch

from fmha._append import append
from fmha._append.step import Options
from fmha._append.validation import ARGUMENTS
from fmha._spec.float8 import Scale, check_number, is_float8
from fmha._spec.formats import SCALE_SHIFT_TENSORS, ScaleShift
from fmha._spec.mask import LayoutForm, MaskPart, MaskSpec
from fmha._spec.memory import is_intercepted
from fmha._spec.problem import Tensors
from fmha._spec.scalars import is_numpy, python_number
from fmha.attn_bias._base import AttentionBias
from fmha.attn_bias._masked import MaskedBias
from fmha.attn_bias._positions import as_integer
from fmha.attn_bias._varlen import VarlenBias

Tensor = torch.Tensor


def append_to_cache(
    key: Tensor,
    value: Tensor | None,
    key_cache: Tensor,
    value_cache: Tensor | None,
    attn_bias: AttentionBias,
    *,
    query: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_start: int = 0,
    positions: Tensor | None = None,
    k_scale: Scale | None = None,
    v_scale: Scale | None = None,
    fp8_scale_shift: ScaleShift | None = None,
) -> Tensor | None:
    """Writes a step's new keys and values into their caches, in one launch. It has no gradient.

    The caches, the mask and the scales are those of the step's attention call. So the mask's
    lengths count the new tokens: a sequence's ``n`` queries are its last ``n`` keys. Nothing is
    written for a sequence without keys, or for rows after the last sequence.

    Args:
        key: ``[1, tokens, heads, K]`` or ``[1, tokens, G, 1, K]``, packed as the queries are.
        value: The same with its own head size; None for a latent cache, whose key holds it.
        key_cache: ``[1, rows, ...]``, or under a paged mask ``[pages, page_size, ...]``, with any
            strides. It has the key's dtype, or one to quantize to: a float8, where values past the
            range saturate, or int32, for the format of `quantize_int4` or of `quantize_fp8`.
        value_cache: The same for the value.
        attn_bias: A padded, gappy or paged mask.
        query: To be rotated as the key is.
        rotary_cos: ``[positions, R / 2]``. With it, ``R`` columns of the key and the query turn.
        rotary_sin: The same.
        rotary_interleaved: Neighbouring columns are pairs, and not those of the two halves.
        rotary_start: The first column that turns.
        positions: ``[tokens]``, for the rotation. By default, each token's place in its slot or its
            pages.
        k_scale: Of a float8 cache. One for each row, shaped as ``key_cache.shape[:-1]``, is
            computed and written; its heads may be 1. Any other is read.
        v_scale: The same for the value.
        fp8_scale_shift: The coefficients of int32 FP8 caches, which are written.

    Returns:
        The query, rotated if that was asked for; None without one.

    Raises:
        ValueError: On a CPU, also for a bad page, length or position. On a GPU a token without a
            place is not written, and one at a position that the tables lack becomes NaN.
    """
    tensors: dict[str, Any] = {"k": key, "k_cache": key_cache}
    if value is not None or value_cache is not None:
        tensors["v"], tensors["v_cache"] = value, value_cache
    if rotary_cos is not None or rotary_sin is not None:
        tensors["cos"], tensors["sin"] = rotary_cos, rotary_sin
        if query is not None:
            tensors["q"] = query
        if positions is not None:
            tensors["positions"] = positions
    if fp8_scale_shift is not None:
        _add_words(fp8_scale_shift, tensors)
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            _refuse_type(name, x)
    form = _add_layout(attn_bias, key, key_cache, tensors)
    options = Options(
        bool(rotary_interleaved),
        True,
        as_integer("rotary_start", rotary_start, 0),
        form.page_size,
        form.max_k if form.kind == "PADDED" else -1,
        1.0 if k_scale is None else _add_scale("k", k_scale, tensors),
        1.0 if v_scale is None else _add_scale("v", v_scale, tensors),
    )
    results = append(tensors, options)
    return results["rotated"] if "q" in tensors else query


def _refuse_type(name: str, x: object) -> None:
    partners = {"v": "value_cache", "v_cache": "value", "cos": "rotary_sin", "sin": "rotary_cos"}
    hint = f" Give it together with {partners[name]}, or neither." if name in partners else ""
    raise TypeError(
        f"{ARGUMENTS.get(name, name)} must be a torch.Tensor, not {type(x).__name__}.{hint}"
    )


def _add_words(words: object, tensors: Tensors) -> None:
    if not isinstance(words, (tuple, list)) or len(words) != 2:
        raise TypeError(
            "fp8_scale_shift must be a pair of tensors, the key's and the value's, not "
            f"{type(words).__name__}."
        )
    tensors[SCALE_SHIFT_TENSORS[0]] = words[0]
    if "v" in tensors:
        tensors[SCALE_SHIFT_TENSORS[1]] = words[1]


def _add_scale(side: str, scale: Any, tensors: Tensors) -> float:
    """A tensor joins `tensors`, and a number is returned."""
    name, cache = f"{side}_scale", tensors.get(f"{side}_cache")
    if cache is None:
        return 1.0  # A latent value has the key's.
    if not is_float8(cache):
        raise ValueError(
            f"{name} is for a float8 cache, but {ARGUMENTS[f'{side}_cache']} is {cache.dtype}; "
            "leave it out."
        )
    if is_numpy(scale := python_number(scale)):  # Dynamo does not know its value.
        scale = torch.as_tensor(scale)
    if isinstance(scale, Tensor):
        is_host_number = scale.is_cpu and not cache.is_cpu and scale.numel() == 1
        if not is_host_number or is_intercepted():
            tensors[name] = scale.to(cache.device) if is_host_number else scale
            return 1.0
        scale = scale.item()
    check_number(name, scale)
    if scale == 0:
        raise ValueError(f"{name} is 0; values are divided by it, so give another number.")
    return float(scale)


def _add_layout(attn_bias: object, key: Tensor, cache: Tensor, tensors: Tensors) -> LayoutForm:
    mask = attn_bias
    while isinstance(mask, MaskedBias):  # Such as a tree mask over a paged one.
        mask = mask.base
    if not isinstance(mask, VarlenBias) or mask._KIND is MaskPart.PACKED:
        raise ValueError(
            f"attn_bias is a {type(attn_bias).__name__}, which does not say where keys lie in a "
            "cache; pass the padded, gappy or paged mask of the step's attention call."
        )
    if key.ndim not in (4, 5) or key.shape[0] != 1:
        raise ValueError(
            f"key is {list(key.shape)}; it must be [1, tokens, heads..., K], with the sequences "
            "end to end: pass x.flatten(0, 1)[None] for a batch."
        )
    page_size = getattr(mask, "page_size", None)
    if cache.ndim not in (4, 5) or (cache.shape[0] != 1 and cache.shape[1] != page_size):
        paged = f", or have the mask's page_size, {page_size}, in axis 1" if page_size else ""
        raise ValueError(
            f"key_cache is {list(cache.shape)}; it must be [1, rows, heads..., K]{paged}."
        )
    sizes = key.shape[1], cache.shape[0] * cache.shape[1], key.device
    if is_intercepted():
        layout = mask._layout(*sizes)
        form, held = layout.form, MaskSpec(layout).tensors()
    else:
        form, held = mask._remembered_layout(*sizes)
    tensors.update(held)
    tensors["new_start"] = held["q_start"]
    return form
