"""A workload with a score or mask function, and each library's public call on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

import fmha
from benchmarks import masked
from benchmarks.contenders import Calls, Tensors
from benchmarks.variants import Maker
from benchmarks.workload import Shape, Workload

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # On [B, M, H, K].
OURS, DROP_IN, PEER = "fmha", "fmha.flex_attention", "Flex"
BUILT_IN, WITH_MAX = "built-in", "with max scores"
_REFERENCE_SCORES = 2**25  # At a time, to bound the memory of the check.
_FLEX_COMPILATIONS = 64  # Each row takes two, and the default limit is 8.


class VariantWorkload(Workload):
    """`built_in` are the keywords that say the same without a function."""

    def __init__(
        self, shape: Shape, make: Maker, trains_table: bool, built_in: dict[str, Any], device: str
    ) -> None:
        super().__init__(shape, device)
        torch.manual_seed(1)
        self.variant, self.built_in = make(shape.heads, shape.queries, device), built_in
        table = self.variant.table
        if table is not None:
            table.requires_grad_(trains_table)
        self.tables = [table] if table is not None and trains_table else []
        assert shape.batch == 1 or not self.tables, "the check sees one batch entry"

    def _scores(self, q: Tensor, k: Tensor, rows: Tensor) -> Tensor:
        """The functions are called on whole tensors, so neither library's tracer has a part."""
        shape, (score_mod, mask_mod, *_) = self.shape, self.variant
        head = torch.arange(shape.heads - len(q), shape.heads, device=q.device)[:, None, None]
        key = torch.arange(shape.keys, device=q.device)
        indices = rows.new_tensor(shape.batch - 1), head, rows[:, None], key
        scores = q[:, rows] * shape.size**-0.5 @ k.mT
        scores = scores if score_mod is None else score_mod(scores, *indices)
        return scores if mask_mod is None else scores.where(mask_mod(*indices), -math.inf)

    def _chunks(self) -> Sequence[Tensor]:
        shape = self.shape
        step = max(_REFERENCE_SCORES * shape.kv_heads // (shape.heads * shape.keys), 1)
        return torch.arange(shape.queries, device=self.q.device).split(step)

    @functools.cached_property
    def _reference(self) -> list[Tensor]:
        q, k, v = (self._sample(x).requires_grad_() for x in (self.q, self.k, self.v))
        leaves, grad_out, outputs = [q, k, v, *self.tables], self._sample(self.grad_out), []
        totals = [torch.zeros_like(x, dtype=torch.float64) for x in leaves]
        for rows in self._chunks():
            scores = self._scores(q, k, rows)
            is_empty = scores.amax(-1, keepdim=True) == -math.inf
            out = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) @ v
            gradients = torch.autograd.grad(out, leaves, grad_out[:, rows])
            totals = [total + x for total, x in zip(totals, gradients, strict=True)]
            outputs.append(out.detach())
        return [torch.cat(outputs, 1), *totals]

    def error(self, results: Sequence[Tensor]) -> float:
        """The worst among the output and, if given, dq, dk, dv and the table's gradient."""
        errors = [super().error(results[:4])]
        for found, expected in zip(results[4:], self._reference[4:], strict=False):
            error = (found[-1] - expected[-1]).norm() / expected[-1].norm()
            errors.append(error.where(found.isfinite().all(), math.inf).item())
        return max(errors)

    def check_max_scores(self, by_head: Tensor) -> None:
        q, k = self._sample(self.q), self._sample(self.k)
        with torch.no_grad():
            by_chunk = [self._scores(q, k, rows).amax((1, 2)) for rows in self._chunks()]
        found = by_head.flatten()[-len(q) :].double()
        assert self.shape.batch == 1, "the check sees one batch entry"
        torch.testing.assert_close(found, torch.stack(by_chunk).amax(0), rtol=1e-3, atol=1e-3)

    @functools.cached_property
    def block_mask(self) -> Any:
        from torch.nn.attention.flex_attention import create_block_mask

        mask_mod, shape = self.variant.mask_mod, self.shape
        heads = shape.heads if shape.kv_heads != shape.heads else None
        sizes = shape.queries, shape.keys
        return mask_mod and create_block_mask(mask_mod, None, heads, *sizes, self.q.device)


def prepare(name: str, workload: VariantWorkload) -> Calls:
    attend = _flex(name, workload) if name in (DROP_IN, PEER) else _fmha(name, workload)
    inputs = workload.q, workload.k, workload.v
    leaves = [x.detach().requires_grad_() for x in inputs]

    def forward() -> Tensors:
        with torch.no_grad():
            return (attend(*inputs),)

    def training() -> Tensors:
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, [*leaves, *workload.tables], workload.grad_out)

    return Calls(forward, training, lambda x: x)


def _fmha(name: str, workload: VariantWorkload) -> Attend:
    shape, call = workload.shape, fmha.memory_efficient_attention
    if name in (BUILT_IN, WITH_MAX):
        arguments = workload.built_in
    else:
        arguments = workload.variant.arguments(shape.queries, workload.q.device.type)
        arguments["op"] = masked.op_named(name)
    if name == WITH_MAX:
        inputs = workload.q, workload.k, workload.v
        workload.check_max_scores(fmha.attention_with_max_scores(*inputs, **arguments)[1])
        return lambda q, k, v: fmha.attention_with_max_scores(q, k, v, **arguments)[0]
    if shape.kv_heads == shape.heads:
        return functools.partial(call, **arguments)

    def grouped(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q = q.unflatten(2, (shape.kv_heads, -1))
        k, v = (x.unsqueeze(3).expand(-1, -1, -1, q.shape[3], -1) for x in (k, v))
        return call(q, k, v, **arguments).flatten(2, 3)

    return grouped


def compiled_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    torch._dynamo.config.recompile_limit = _FLEX_COMPILATIONS
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _flex(name: str, workload: VariantWorkload) -> Attend:
    call = compiled_flex() if name == PEER else fmha.flex_attention
    functions, shape = (workload.variant.score_mod, workload.block_mask), workload.shape

    def attend(*inputs: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        return call(q, k, v, *functions, enable_gqa=shape.kv_heads != shape.heads).transpose(1, 2)

    return attend
