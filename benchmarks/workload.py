"""A training shape, its inputs, and the float64 result that contenders are checked against."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from benchmarks.suite import FORWARD, TRAINING

_REFERENCE_SCORES = 2**26  # At a time, to bound the memory of the check.
_CHANCE_DEVIATIONS = 4  # Of a mean over rows under dropout.


@dataclass(frozen=True)
class Shape:
    batch: int
    queries: int
    heads: int
    size: int
    causal: bool = False
    keys: int = 0  # These three default to the queries' own.
    kv_heads: int = 0
    value_size: int = 0
    window: int | None = None  # Keys that a query sees, itself included.
    documents: tuple[int, ...] = ()
    dropout: float = 0.0
    dtype: torch.dtype = torch.bfloat16

    def __post_init__(self) -> None:
        defaults = {"keys": self.queries, "kv_heads": self.heads, "value_size": self.size}
        for name, default in defaults.items():
            object.__setattr__(self, name, getattr(self, name) or default)

    def __str__(self) -> str:
        parts = [
            f"{self.batch}x{self.queries}",
            self.keys != self.queries and f"{self.keys} keys",
            f"H={self.heads}" + (f":{self.kv_heads}" if self.kv_heads != self.heads else ""),
            f"K={self.size}" + (f"/{self.value_size}" if self.value_size != self.size else ""),
            self.causal and "causal",
            self.window and f"window {self.window}",
            self.documents and f"{len(self.documents)} documents",
            self.dropout and f"p={self.dropout}",
            str(self.dtype).removeprefix("torch."),
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def flops(self) -> dict[str, float]:
        """Of the visible scores only: 2 products forward, 5 more backward."""
        if self.causal:
            lengths = self.documents or (self.queries,)
            reaches = [(length, min(self.window or length, length)) for length in lengths]
            scores = sum(length * reach - reach * (reach - 1) // 2 for length, reach in reaches)
        else:
            scores = sum(length**2 for length in self.documents) or self.queries * self.keys
        per_width = 2.0 * self.batch * self.heads * scores
        return {
            FORWARD: per_width * (self.size + self.value_size),
            TRAINING: per_width * (4 * self.size + 3 * self.value_size),
        }


class Workload:
    """Random normal inputs, all ``[B, M, H, K]``."""

    key_bias: torch.Tensor | None = None  # [N], added to the scores.

    def __init__(self, shape: Shape, device: str = "cuda") -> None:
        self.shape = shape
        generator = torch.Generator(device).manual_seed(0)

        def normal(*sizes: int) -> torch.Tensor:
            sizes = (shape.batch, *sizes)
            return torch.randn(sizes, generator=generator, device=device, dtype=shape.dtype)

        self.q = normal(shape.queries, shape.heads, shape.size)
        self.k = normal(shape.keys, shape.kv_heads, shape.size)
        self.v = normal(shape.keys, shape.kv_heads, shape.value_size)
        self.grad_out = normal(shape.queries, shape.heads, shape.value_size)
        lengths = torch.tensor(shape.documents or [max(shape.queries, shape.keys)], device=device)
        self.document_of = torch.repeat_interleave(lengths)

    def visible(self, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        visible = query >= key if self.shape.causal else key >= 0
        if self.shape.window is not None:
            visible = visible & (query - key < self.shape.window)
        if self.shape.documents:
            visible = visible & (self.document_of[query] == self.document_of[key])
        return visible

    def _sample(self, tensor: torch.Tensor) -> torch.Tensor:
        """The last group of heads in the last batch entry, as float64 ``[H, M, K]``."""
        heads = tensor.shape[2] // self.shape.kv_heads
        return tensor.detach()[-1, :, -heads:].transpose(0, 1).double()

    @functools.cached_property
    def _reference(self) -> list[torch.Tensor]:
        q, k, v = (self._sample(tensor).requires_grad_() for tensor in (self.q, self.k, self.v))
        grad_out = self._sample(self.grad_out)
        keys = torch.arange(self.shape.keys, device=q.device)
        outputs = []
        step = max(_REFERENCE_SCORES // (len(q) * len(keys)), 1)
        for rows in torch.arange(self.shape.queries, device=q.device).split(step):
            scores = q[:, rows] * self.shape.size**-0.5 @ k.mT
            scores = scores if self.key_bias is None else scores + self.key_bias
            out = scores.where(self.visible(rows[:, None], keys), -math.inf).softmax(-1) @ v
            out.backward(grad_out[:, rows])
            outputs.append(out.detach())
        return [torch.cat(outputs, 1), *(x.grad for x in (q, k, v) if x.grad is not None)]

    @property
    def tolerance(self) -> float:
        """A few roundings; with dropout, half of what forgetting to rescale at p=0.1 does."""
        return 0.05 if self.shape.dropout else max(2 * torch.finfo(self.shape.dtype).eps, 1e-5)

    def error(self, results: Sequence[torch.Tensor]) -> float:
        """The worst relative error among the output and, if given, dq, dk and dv.

        Dropout masks differ between libraries, so there only the component along the result
        without dropout counts, which is 1 on average. Few rows may stray as far as chance allows.
        """
        errors = []
        for result, expected in zip(results, self._reference, strict=False):
            difference = self._sample(result) - expected
            error = difference.norm() / expected.norm()
            if self.shape.dropout:
                # Rows count about equally, or the noise of the few with fewest keys would rule.
                squares = expected.square().sum(-1, keepdim=True)
                direction = expected / (squares + squares.median())
                shares = (difference * direction).sum(-1) / (expected * direction).sum()
                chance = _CHANCE_DEVIATIONS * shares.norm()
                error = shares.sum().abs() / (chance / self.tolerance).clamp(min=1)
            errors.append(error.where(result.isfinite().all(), math.inf))
        return torch.stack(errors).max().item()
