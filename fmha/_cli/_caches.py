"""The options of ``explain`` that describe a cache. Its tensors are on the meta device."""

import argparse
from typing import Any

import torch

from fmha import attn_bias as biases
from fmha._cli import _options
from fmha._spec.float8 import SCALE_TENSORS
from fmha.attn_bias._positions import INT32_MAX
from fmha.attn_bias._varlen import VarlenBias

Tensor = torch.Tensor
_ELEMENTS_IN_WORD = {"fp8": 4, "int4": 8}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    meaning = "With any of the first four, B counts sequences and --keys is the room of each."
    add = parser.add_argument_group("cache", meaning).add_argument
    size, sizes = _options.size, _options.sizes
    add("--page-size", type=size, metavar="P", help="keys lie in pages (default: padded slots)")
    add("--cache-lengths", type=sizes, metavar="L,L,...", help="each one's keys, or one for all")
    add("--query-lengths", type=sizes, metavar="L,L,...", help="each one's queries (default: M)")
    add("--shared-prefix", type=size, metavar="N", help="all have the same first N tokens' pages")
    add(
        "--cache-format",
        choices=[*_options.FLOAT8, *_ELEMENTS_IN_WORD],
        help="the last two are int32",
    )
    add("--cache-scale", choices=("tensor", "head", "row"), help="of float8 (default: tensor)")
    add("--latent-value", type=size, metavar="KV", help="the value is the key's first KV columns")


def has_layout(arguments: argparse.Namespace) -> bool:
    names = "page_size", "cache_lengths", "query_lengths", "shared_prefix"
    return any(getattr(arguments, name) is not None for name in names)


def laid_out(
    arguments: argparse.Namespace, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, Tensor, VarlenBias]:
    """The batch's entries end to end, and the mask that a server would give with them."""
    (count, most), page_size = query.shape[:2], arguments.page_size
    if arguments.documents:
        raise ValueError("--documents are for a call without a cache; give --query-lengths.")
    if count == 0:
        raise ValueError("--shape starts with 0; a cache needs at least one sequence.")
    if page_size == 0 or arguments.window == 0:
        raise ValueError(f"--{'page-size' if page_size == 0 else 'window'} is 0; give at least 1.")
    if arguments.shared_prefix is not None and page_size is None:
        raise ValueError("--shared-prefix is for sequences that share pages; give --page-size too.")
    queries = _lengths("--query-lengths", arguments.query_lengths or [most], count, "M", most)
    lengths = arguments.cache_lengths or [key.shape[1]]
    room = max(lengths) if arguments.keys is None else arguments.keys
    lengths = _lengths("--cache-lengths", lengths, count, "--keys", room)
    if (arguments.shared_prefix or 0) > min(lengths):
        raise ValueError(
            f"--shared-prefix is {arguments.shared_prefix}, but a sequence has {min(lengths)} keys."
        )
    pages = -(-room // (page_size or 1))
    tokens, rows = sum(queries) * (count // len(queries)), count * pages * (page_size or 1)
    if max(tokens, rows, count + 1) > INT32_MAX:
        raise ValueError(
            f"{count} sequences have {tokens} queries and room for {rows} keys; the limit is "
            f"{INT32_MAX}."
        )
    _options.check_size("the cache", (rows, *key.shape[2:-1], max(key.shape[-1], value.shape[-1])))
    query = query.new_empty(1, tokens, *query.shape[2:])
    key, value = (x.new_empty(1, rows, *x.shape[2:]) for x in (key, value))
    return query, key, value, _mask(arguments, count, max(queries), pages)


def _lengths(option: str, given: list[int], count: int, bound: str, most: int) -> list[int]:
    if len(given) not in (1, count):
        raise ValueError(
            f"{option} has {len(given)} lengths, but --shape has {count} sequences; give one for "
            "each, or one for all."
        )
    if max(given) > most:
        raise ValueError(f"{option} holds {max(given)}, but {bound} is {most}; raise that.")
    return given


def _mask(arguments: argparse.Namespace, count: int, most_queries: int, pages: int) -> VarlenBias:
    """Without pages, `pages` is the size of a slot."""

    def integers(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device="meta")

    is_causal = arguments.causal or arguments.window is not None
    if arguments.page_size is None:
        kind: Any = biases.BlockDiagonalPaddedKeysMask
        kind = biases.BlockDiagonalCausalWithOffsetPaddedKeysMask if is_causal else kind
        keys: tuple[Any, ...] = pages, integers(count)
    else:
        kind = biases.PagedBlockDiagonalPaddedKeysMask
        kind = biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask if is_causal else kind
        keys = integers(count), integers(count, pages), arguments.page_size
    mask = kind.from_cu_seqlens(integers(count + 1), *keys, max_seqlen_q=most_queries)
    if arguments.shared_prefix:
        mask = mask.with_shared_prefix(arguments.shared_prefix)
    return mask if arguments.window is None else mask.with_window(arguments.window - 1, 0)


def formatted(
    arguments: argparse.Namespace, key: Tensor, value: Tensor
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The key and the value as the cache holds them, and the keywords with their scales."""
    name, columns, size = arguments.cache_format, arguments.latent_value, key.shape[-1]
    if arguments.cache_scale and name not in _options.FLOAT8:
        raise ValueError("--cache-scale is for a float8 cache; give --cache-format float8_e4m3fn.")
    if columns is not None and (arguments.value_size is not None or name in _ELEMENTS_IN_WORD):
        raise ValueError("--latent-value goes with neither --value-size nor an int32 format.")
    if columns is not None and not 0 < columns <= size:
        raise ValueError(f"--latent-value is {columns}; it must be from 1 to K, {size}.")
    scales: dict[str, Any] = {}
    if name in _options.FLOAT8:
        key, value = key.to(_options.FLOAT8[name]), value.to(_options.FLOAT8[name])
        shape = {"head": key.shape[2:-1], "row": key.shape[:-1]}.get(arguments.cache_scale, ())
        scales = dict.fromkeys(SCALE_TENSORS, key.new_empty(shape, dtype=torch.float32))
    elif name is not None:
        if size % _ELEMENTS_IN_WORD[name] or value.shape[-1] != size:
            raise ValueError(
                f"--cache-format {name} needs keys and values of one head size, a multiple of "
                f"{_ELEMENTS_IN_WORD[name]}; they have {size} and {value.shape[-1]}."
            )
        words = size // _ELEMENTS_IN_WORD[name] + (name == "int4")
        key = value = key.new_empty(*key.shape[:-1], words, dtype=torch.int32)
        if name == "fp8":
            scales = {"fp8_scale_shift": (key.new_empty(key.shape[:-1]),) * 2}
    return key, value if columns is None else key[..., :columns], scales
