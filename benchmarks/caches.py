"""Key/value caches for the decoding suite, and each library's call on one."""

from __future__ import annotations

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import fmha
from benchmarks.contenders import forced_sdpa, without_nvcc

Tensor = torch.Tensor
Attend = Callable[[], Tensor]  # Its result reshapes to [sequences, queries, heads, size].


@dataclasses.dataclass(frozen=True)
class CacheShape:
    lengths: tuple[int, ...]
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    queries: int = 1
    format: str = "bf16"  # Or "fp8" or "int4".
    page_size: int = 0

    @property
    def is_ragged(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def bytes_read(self) -> int:
        row = {"bf16": 2 * self.size, "fp8": self.size + 4, "int4": self.size // 2 + 4}
        return 2 * sum(self.lengths) * self.kv_heads * row[self.format]

    def __str__(self) -> str:
        keys = f"{'up to ' * self.is_ragged}{max(self.lengths)} keys"
        words = [f"{len(self.lengths)} x {keys}", f"heads {self.heads}:{self.kv_heads}"]
        words += [f"K={self.size}", self.format]
        words += [f"{self.queries} queries"] * (self.queries > 1)
        return ", ".join(words + [f"pages of {self.page_size}"] * bool(self.page_size))


class Cache:
    """Random queries ``[S, M, G, H, K]``, and keys and values ``[S, N, G, 1, K]``."""

    def __init__(self, shape: CacheShape, device: str = "cuda") -> None:
        count, groups = len(shape.lengths), shape.kv_heads
        randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.shape = shape
        self.q = randn(count, shape.queries, groups, shape.heads // groups, shape.size)
        self.k, self.v = (randn(count, max(shape.lengths), groups, 1, shape.size) for _ in "kv")
        self.words: tuple[Tensor, Tensor] | None = None
        if shape.format == "int4":
            self.k, self.v = fmha.quantize_int4(self.k), fmha.quantize_int4(self.v)
        elif shape.format == "fp8":
            (self.k, k_words), (self.v, v_words) = map(fmha.quantize_fp8, (self.k, self.v))
            self.words = k_words, v_words
        self.table: Tensor | None = None
        if shape.page_size:  # Sequences own pages from all over the cache.
            pages = count * max(shape.lengths) // shape.page_size
            self.table = torch.randperm(pages, device=device).int().view(count, -1)

    def _exact(self, which: int, sequence: int) -> Tensor:
        def own_rows(x: Tensor) -> Tensor:
            if self.table is None:
                return x[sequence, : self.shape.lengths[sequence]]
            pages = x.view(-1, self.shape.page_size, *x.shape[2:])[self.table[sequence]]
            return pages.flatten(0, 1)[: self.shape.lengths[sequence]]

        rows = own_rows((self.k, self.v)[which])
        if self.words is not None:
            return fmha.dequantize_fp8(rows, own_rows(self.words[which]), torch.float64)
        is_int4 = self.shape.format == "int4"
        return fmha.dequantize_int4(rows, torch.float64) if is_int4 else rows.double()

    @functools.cached_property
    def _expected(self) -> dict[int, Tensor]:
        lengths, results = self.shape.lengths, {}
        for sequence in {0, lengths.index(max(lengths)), len(lengths) - 1}:
            k, v = (self._exact(which, sequence)[:, :, 0] for which in range(2))
            scores = torch.einsum("mghd,ngd->ghmn", self.q[sequence].double(), k)
            future = torch.ones_like(scores[0, 0], dtype=torch.bool).triu(
                len(k) - self.q.shape[1] + 1
            )
            weights = (scores * self.shape.size**-0.5).masked_fill(future, -torch.inf).softmax(-1)
            results[sequence] = torch.einsum("ghmn,ngd->mghd", weights, v)
        return results

    def error(self, out: Tensor) -> float:
        """Relative to float64, on the first, the longest and the last sequence."""
        out = out.reshape(self.q.shape)
        errors = [(out[s] - exact).norm() / exact.norm() for s, exact in self._expected.items()]
        return float(torch.stack(errors).max()) if out.isfinite().all() else torch.inf

    def bias(self, classes: Any) -> Any:
        """The mask, from fmha's or xFormers' module of bias classes."""
        shape = self.shape
        queries, lengths = [shape.queries] * len(shape.lengths), list(shape.lengths)
        if self.table is not None:
            paged = classes.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
            return paged.from_seqlens(queries, lengths, self.table, shape.page_size)
        padded = classes.BlockDiagonalCausalWithOffsetPaddedKeysMask
        return padded.from_seqlens(queries, max(lengths), lengths, device=self.q.device)


def _end_to_end(x: Tensor) -> Tensor:
    return x.flatten(0, 1)[None]


def through_fmha(op: str | None, cache: Cache) -> Attend:
    """As a server calls it: the lengths are on the device, even where they are all equal."""
    words = cache.words and (_end_to_end(cache.words[0]), _end_to_end(cache.words[1]))
    q, k, v = map(_end_to_end, (cache.q, cache.k, cache.v))
    bias = cache.bias(fmha.attn_bias)
    return lambda: fmha.memory_efficient_attention(q, k, v, bias, op=op, fp8_scale_shift=words)


def _require_plain(cache: Cache) -> None:
    if cache.shape.format != "bf16" or cache.shape.page_size:
        raise NotImplementedError("is measured on unpaged bfloat16 caches only")


def _require_one_length(cache: Cache) -> None:
    _require_plain(cache)
    if cache.shape.is_ragged or cache.shape.queries > 1:
        raise NotImplementedError("takes this mask only as a dense tensor")


def _sdpa(backend: SDPBackend | None, cache: Cache) -> Attend:
    _require_one_length(cache)
    q, k, v = (x.flatten(2, 3).transpose(1, 2) for x in (cache.q, cache.k, cache.v))

    def attend() -> Tensor:
        with forced_sdpa(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return attend


def through_fmha_without_nvcc(cache: Cache) -> Attend:
    """The call that SDPA gets, with equal lengths as shapes."""
    _require_one_length(cache)
    return without_nvcc(lambda: fmha.memory_efficient_attention(cache.q, cache.k, cache.v))


def _fa3(cache: Cache) -> Attend:
    _require_plain(cache)
    importlib.import_module("xformers.flash_attn_3._C")
    shape, options = cache.shape, {}
    q, k, v = (x.flatten(2, 3) for x in (cache.q, cache.k, cache.v))
    if shape.is_ragged:
        options["seqused_k"] = q.new_tensor(shape.lengths, dtype=torch.int32)
    forward = functools.partial(
        torch.ops.flash_attn_3.fwd, softmax_scale=shape.size**-0.5, is_causal=shape.queries > 1
    )
    return lambda: forward(q, k, v, num_splits=0, **options)[0]


def _xformers(cache: Cache) -> Attend:
    _require_plain(cache)
    ops = importlib.import_module("xformers.ops")
    q, k, v = map(_end_to_end, (cache.q, cache.k, cache.v))
    k, v = (x.expand(-1, -1, -1, q.shape[3], -1) for x in (k, v))
    bias = cache.bias(ops.fmha.attn_bias)
    return lambda: ops.memory_efficient_attention_forward(q, k, v, bias)


PEERS: dict[str, Callable[[Cache], Attend]] = {
    "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "FA2": functools.partial(_sdpa, SDPBackend.FLASH_ATTENTION),
    "SDPA": functools.partial(_sdpa, None),
    "FA3": _fa3,
    "xFormers": _xformers,
}
