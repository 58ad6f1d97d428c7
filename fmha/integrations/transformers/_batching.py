"""Continuous batching: decoding reads the cache's pages in place, and prefill is packed.

transformers allows only implementations that it knows, and gives page tables only to those with
"flash" in their name. So for as long as a manager runs, a model has an implementation of its own
here. It makes a mask only for other calls, and passes for FlashAttention where batching is set up.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import transformers
import wrapt

from fmha._spec.mask import Band
from fmha.attn_bias._base import CAUSAL_FROM_BOTTOM_RIGHT, causal_window
from fmha.integrations.flash_attn import _attention, _cache
from fmha.integrations.transformers._attention import attention as usual_attention
from fmha.integrations.transformers._masks import create_mask

Tensor = torch.Tensor
NAME = "fmha_paged"
_PACKAGE = "transformers.generation.continuous_batching"


def register() -> None:
    transformers.AttentionInterface.register(NAME, attention)
    transformers.AttentionMaskInterface.register(NAME, _mask_on_demand)
    wrapt.register_post_import_hook(_adapt, f"{_PACKAGE}.continuous_api")


def _adapt(module: Any) -> None:
    wrapt.wrap_function_wrapper(
        module, "ContinuousBatchingManager.switch_to_cb_friendly_attn", _switch
    )
    setup = f"{_PACKAGE}.initialization"
    wrapt.wrap_function_wrapper(setup, "is_flash_attention_requested", _is_flash)
    for name in vars(importlib.import_module(setup)).keys() & _LOADED:
        wrapt.wrap_function_wrapper(setup, name, functools.partial(_load, _LOADED[name]))


def _switch(switch: Callable[..., None], manager: Any, arguments: Any, keywords: Any) -> None:
    model = arguments[0] if arguments else keywords["model"]
    if model.config._attn_implementation == "fmha":
        model.set_attn_implementation(NAME)
        manager._original_attn_impl = "fmha"
    elif model.config._attn_implementation != NAME:
        switch(*arguments, **keywords)


def _is_flash(is_flash: Callable[..., bool], _: None, arguments: Any, keywords: Any) -> bool:
    is_ours = bool(arguments) and arguments[0]._attn_implementation == NAME
    return is_ours or is_flash(*arguments, **keywords)


# By version, the function that is asked whether there is a kernel for page tables, and its answer.
_LOADED = {
    "lazy_import_paged_flash_attention": (True, True),
    "lazy_import_flash_attention": ((True, True, True), None),
}


def _load(answer: Any, load: Callable[..., Any], _: None, arguments: Any, keywords: Any) -> Any:
    return answer if arguments[0] == NAME else load(*arguments, **keywords)


def _mask_on_demand(**arguments: Any) -> Callable[[], Tensor]:
    return functools.partial(create_mask, **arguments)


@torch.compiler.disable  # As transformers does: its caches are views that no graph can write to.
def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **batch: Any,
) -> tuple[Tensor, None]:
    """``[1, tokens, heads, Kv]`` from all requests' new tokens, ``[1, heads, tokens, size]``."""
    if "write_index" not in batch:  # The model is called directly, while its manager runs.
        mask = attention_mask() if callable(attention_mask) else attention_mask
        scores: dict[str, Any] = {"softcap": softcap, "s_aux": s_aux}
        return usual_attention(module, query, key, value, mask, dropout, scaling, **scores, **batch)
    window = batch.get("sliding_window") or getattr(module, "sliding_window", None)
    band: Band = causal_window(window, bottom_right=True) if window else CAUSAL_FROM_BOTTOM_RIGHT
    options = 0.0, scaling, None, {"softcap": softcap or None, "sinks": s_aux}
    key, value = _update(module.layer_idx, bool(window), key, value, batch)
    q, starts = query[0].transpose(0, 1), (batch["cu_seq_lens_q"], batch["cu_seq_lens_k"])
    if batch.get("block_table") is None:
        longest = batch["max_length_q"], batch["max_length_k"]
        return _attention.packed(q, key, value, starts, longest, band, options, False)[0][
            None
        ], None
    # Every request has one new token, which its length counts already.
    lengths = starts[1].diff()[: len(q)] - 1
    cache = _cache.Cache(batch["k_cache"], batch["v_cache"], lengths, table=batch["block_table"])
    new = _cache.Tokens(key[:, None], value[:, None])
    return _cache.step(q[:, None], cache, new, band, options, False)[0].transpose(0, 1), None


def _update(
    layer: int, is_sliding: bool, key: Tensor, value: Tensor, batch: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Leaves this layer's part in `batch`. Returns, as ``[tokens, heads, size]``, all the keys and
    values of its requests or, if there is a table of pages, the new ones.
    """
    if (cache := batch.get("cache")) is None:  # The model has done this itself.
        return key[0].transpose(0, 1), value[0].transpose(0, 1)
    if not hasattr(cache, "key_cache"):
        key, value = cache.update(key, value, layer, batch)
        return key[0].transpose(0, 1), value[0].transpose(0, 1)
    # Earlier versions leave more to the attention function.
    batch.setdefault("max_length_q", batch.get("max_seqlen_q"))
    batch.setdefault("max_length_k", batch.get("max_seqlen_k"))
    if isinstance(batch["cu_seq_lens_k"], dict):
        kind = "sliding_attention" if is_sliding else "full_attention"
        batch.update({name: batch[name][kind] for name in ("cu_seq_lens_k", "max_length_k")})
    if batch.get("block_table") is None:
        return cache.update(key, value, layer, batch["read_index"], batch["write_index"])
    group, index = cache.layer_index_to_group_indices[layer]
    for name, rows in ("k_cache", cache.key_cache[index]), ("v_cache", cache.value_cache[index]):
        batch[name] = rows.unflatten(0, (-1, cache.block_size))
    batch["block_table"] = batch["block_table"][group]
    return key[0].transpose(0, 1), value[0].transpose(0, 1)
