"""One step of a server for the serving suite, and each library's call on it."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

import fmha
from benchmarks.caches import Attend
from benchmarks.contenders import fa3_operators
from fmha.attn_bias import BlockDiagonalCausalWithOffsetPaddedKeysMask as Padded
from fmha.attn_bias import PagedBlockDiagonalCausalWithOffsetPaddedKeysMask as Paged

Tensor = torch.Tensor
_FLOAT8_SCALES = {"k_scale": 1 / 32, "v_scale": 1 / 16}
_SAMPLED_QUERIES = 6  # Of each sequence that is checked.


@dataclasses.dataclass(frozen=True)
class BatchShape:
    """Causal from the bottom right, in bfloat16."""

    sequences: tuple[tuple[int, int], ...]  # Each one's queries and keys.
    page_size: int = 16  # With 0, each sequence has a slot as long as the longest.
    heads: int = 32
    kv_heads: int = 8
    size: int = 128
    latent_value: int = 0  # The value is so many of the key's first columns.
    window: int = 0  # The keys that a query sees, its own included.
    shared_prefix: int = 0  # Whole pages.
    is_float8: bool = False
    is_batched: bool = False  # Plain tensors, for equal lengths and no pages.

    @property
    def queries(self) -> list[int]:
        return [queries for queries, _ in self.sequences]

    @property
    def lengths(self) -> list[int]:
        return [keys for _, keys in self.sequences]

    @property
    def bytes_read(self) -> int:
        """Of the cache, if each visible key is read once."""
        rows = sum(min(n, m + self.window - 1) if self.window else n for m, n in self.sequences)
        rows -= self.shared_prefix * (len(self.sequences) - 1)
        columns = self.size if self.latent_value else 2 * self.size
        return rows * self.kv_heads * columns * (1 if self.is_float8 else 2)

    @property
    def flops(self) -> int:
        seen = (n - row for m, n in self.sequences for row in range(m))
        scores = sum(min(keys, self.window or keys) for keys in seen)
        return 2 * scores * self.heads * (self.size + (self.latent_value or self.size))

    def __str__(self) -> str:
        queries, keys = (
            f"{min(x)} to {max(x)}" if len(set(x)) > 1 else x[0]
            for x in (self.queries, self.lengths)
        )
        words = [f"{len(self.sequences)} x {queries} queries over {keys} keys"]
        words += [f"heads {self.heads}:{self.kv_heads}", f"K={self.size}"]
        words += [f"latent value {self.latent_value}"] * bool(self.latent_value)
        words += [f"window {self.window}"] * bool(self.window)
        words += [f"{self.shared_prefix} shared"] * bool(self.shared_prefix)
        words += ["float8_e4m3fn"] * self.is_float8
        unpaged = "plain tensors" if self.is_batched else "padded"
        return ", ".join([*words, f"pages of {self.page_size}" if self.page_size else unpaged])


class Batch:
    """Random queries ``[tokens, G, H, K]``, keys and values ``[pages or slots, rows, G, K]``."""

    def __init__(self, shape: BatchShape, device: str = "cuda") -> None:
        randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        groups, starts = shape.kv_heads, [0, *itertools.accumulate(shape.queries)]
        self.shape, self.starts = shape, starts
        self.q = randn(starts[-1], groups, shape.heads // groups, shape.size)
        self.cu_seqlens = torch.tensor(starts, dtype=torch.int32, device=device)
        self.lengths = torch.tensor(shape.lengths, dtype=torch.int32, device=device)
        self.table: Tensor | None = None
        rows = len(shape.sequences), max(shape.lengths)
        if shape.page_size:
            table = _shuffled_pages(shape)
            self.table, rows = table.to(device), (int(table.max()) + 1, shape.page_size)
        self.k = randn(*rows, groups, shape.size)
        self.v = self.k[..., : shape.latent_value] if shape.latent_value else randn(self.k.shape)
        self.scales: dict[str, Any] = _FLOAT8_SCALES if shape.is_float8 else {}
        if shape.is_float8:
            self.k, self.v = (
                (x / scale).to(torch.float8_e4m3fn)
                for x, scale in zip((self.k, self.v), self.scales.values(), strict=True)
            )

    def _exact(self, cache: Tensor, scale: str, sequence: int) -> Tensor:
        if self.table is None:
            rows = cache[sequence]
        else:
            rows = cache.view(torch.uint8)[self.table[sequence]].view(cache.dtype).flatten(0, 1)
        return rows[: self.shape.lengths[sequence]].double() * self.scales.get(scale, 1)

    @functools.cached_property
    def _expected(self) -> list[tuple[Tensor, Tensor]]:
        """Some rows of the output and their values, for each of a few sequences."""
        shape, device, results = self.shape, self.q.device, []
        largest = (x.index(max(x)) for x in (shape.queries, shape.lengths))
        for sequence in {0, len(shape.sequences) // 2, len(shape.sequences) - 1, *largest}:
            queries, keys = shape.sequences[sequence]
            own = torch.linspace(0, queries - 1, min(queries, _SAMPLED_QUERIES)).long().to(device)
            rows, k = self.starts[sequence] + own, self._exact(self.k, "k_scale", sequence)
            scores = torch.einsum("mghd,ngd->ghmn", self.q[rows].double(), k) * shape.size**-0.5
            age = (own + keys - queries)[:, None] - torch.arange(keys, device=device)
            is_hidden = (age < 0) | (age >= (shape.window or keys))
            weights = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
            v = self._exact(self.v, "v_scale", sequence)
            results.append((rows, torch.einsum("ghmn,ngd->mghd", weights, v)))
        return results

    def error(self, out: Tensor) -> float:
        """Relative to float64, on rows spread over a few sequences, the largest among them."""
        out = out.reshape(*self.q.shape[:-1], -1)
        errors = [(out[rows] - exact).norm() / exact.norm() for rows, exact in self._expected]
        return float(torch.stack(errors).max()) if out.isfinite().all() else torch.inf


def _shuffled_pages(shape: BatchShape) -> Tensor:
    """Sequences own pages from all over the cache. Entries that they do not need hold 0."""
    shared = shape.shared_prefix // shape.page_size
    own = [-(-length // shape.page_size) - shared for length in shape.lengths]
    prefix, *rest = torch.randperm(shared + sum(own)).int().split([shared, *own])
    rows = [torch.cat([prefix, pages]) for pages in rest]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def through_fmha(op: str | None, batch: Batch) -> Attend:
    """As a server calls it: the host knows no lengths but the most queries of a sequence."""
    shape, q = batch.shape, batch.q[None]
    if shape.is_batched:
        q = batch.q.unflatten(0, (len(shape.sequences), -1))
        k, v = (x[:, :, :, None].expand(-1, -1, -1, q.shape[3], -1) for x in (batch.k, batch.v))
        causal = fmha.attn_bias.LowerTriangularFromBottomRightMask()
        return lambda: fmha.memory_efficient_attention(q, k, v, causal, op=op)
    k, v = (
        x.flatten(0, 1)[None, :, :, None].expand(-1, -1, -1, q.shape[3], -1)
        for x in (batch.k, batch.v)
    )
    starts, lengths, most = batch.cu_seqlens, batch.lengths, max(shape.queries)
    mask: Any
    if batch.table is None:
        mask = Padded.from_cu_seqlens(starts, max(shape.lengths), lengths, max_seqlen_q=most)
    else:
        paging = batch.table, shape.page_size
        mask = Paged.from_cu_seqlens(starts, lengths, *paging, max_seqlen_q=most)
    if shape.window:
        mask = mask.with_window(shape.window - 1, 0)
    if shape.shared_prefix:
        mask = mask.with_shared_prefix(shape.shared_prefix)
    return lambda: fmha.memory_efficient_attention(q, k, v, mask, op=op, **batch.scales)


def _flash_arguments(batch: Batch, latent_query: str) -> dict[str, Any]:
    """Those that FA3 and FA4 share. Equal counts of queries are a shape, which they run faster."""
    shape, q = batch.shape, batch.q.flatten(1, 2)
    if shape.is_float8:
        raise NotImplementedError("takes a float8 cache only with a float8 query")
    lengths = None if shape.is_batched else batch.lengths
    arguments: dict[str, Any] = {"seqused_k": lengths, "page_table": batch.table}
    if len(set(shape.queries)) == 1:
        q = q.unflatten(0, (len(shape.sequences), -1))
    else:
        arguments |= {"cu_seqlens_q": batch.cu_seqlens, "max_seqlen_q": max(shape.queries)}
    if columns := shape.latent_value:
        arguments[latent_query] = q[..., :columns]
    q, k = q[..., columns:], batch.k[..., columns:]
    return arguments | {"q": q, "k": k, "v": batch.v, "softmax_scale": shape.size**-0.5}


def _fa3(batch: Batch) -> Attend:
    forward, arguments = fa3_operators().fwd, _flash_arguments(batch, "q_v")
    if batch.shape.window:
        arguments |= {"window_size_left": batch.shape.window - 1, "window_size_right": 0}
    return lambda: forward(**arguments, is_causal=True, num_splits=0)[0]


def _fa4(batch: Batch) -> Attend:
    forward = importlib.import_module("flash_attn.cute").flash_attn_varlen_func
    arguments = _flash_arguments(batch, "qv")
    if batch.shape.window:
        arguments["window_size"] = batch.shape.window - 1, 0
    return lambda: forward(**arguments, causal=True)[0]


PEERS: dict[str, Callable[[Batch], Attend]] = {"FA3": _fa3, "FA4": _fa4}
