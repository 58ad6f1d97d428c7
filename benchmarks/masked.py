"""A workload with a mask or a trainable bias, and each library's public call on it."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend

import fmha
from benchmarks.contenders import NO_NVCC, UNEXPANDED, Calls, Tensors, forced_sdpa, without_nvcc
from benchmarks.workload import Shape, Workload

Tensor = torch.Tensor
Attend = Callable[..., Tensor]  # Takes the query, key, value and, if there is one, the bias.
TILE = 128  # FlexAttention's.
_MOST_FLEX_VARIANTS = 64


class MaskedWorkload(Workload):
    """The mask (bool) and the bias (random normal) are ``[B|1, H|1, M|1, N]``."""

    def __init__(
        self, shape: Shape, mask: Tensor | None, bias_shape: Sequence[int] | None, device: str
    ) -> None:
        super().__init__(shape, device)
        self.mask = mask
        generator = torch.Generator(device).manual_seed(1)
        self.biases = [
            torch.randn(size, generator=generator, device=device, dtype=shape.dtype)
            for size in ([bias_shape] if bias_shape else [])
        ]

    @functools.cached_property
    def _reference(self) -> list[Tensor]:
        """The last head of every batch entry, since a bias's gradient sums over those."""
        leaves = [x[:, :, -1] for x in (self.q, self.k, self.v)] + [x[:, -1] for x in self.biases]
        q, k, v, *biases = leaves = [x.double().requires_grad_() for x in leaves]
        scores = sum(biases, q * self.shape.size**-0.5 @ k.mT)
        if self.mask is not None:
            scores = scores.where(self.mask[:, -1], -math.inf)
        out = scores.softmax(-1) @ v
        return [out.detach(), *torch.autograd.grad(out, leaves, self.grad_out[:, :, -1].double())]

    def error(self, results: Sequence[Tensor]) -> float:
        """The worst relative error among the output and, if given, dq, dk, dv and dbias."""
        errors = [
            ((result.select(axis, -1) - expected).norm() / expected.norm()).where(
                result.isfinite().all(), math.inf
            )
            for result, expected, axis in zip(results, self._reference, (2, 2, 2, 2, 1))  # noqa: B905
        ]
        return torch.stack(errors).max().item()


def prepare(name: str, workload: MaskedWorkload) -> Calls:
    attend = PEERS[name](workload) if name in PEERS else _fmha(name, workload)
    inputs = [workload.q, workload.k, workload.v, *workload.biases]
    leaves = [x.detach().requires_grad_() for x in inputs]

    def training() -> Tensors:
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, workload.grad_out)

    return Calls(lambda: (attend(*inputs),), training, lambda x: x)


def _fmha(name: str, workload: MaskedWorkload) -> Attend:
    """A mask that is as large as the scores is made compact beforehand, as FlexAttention's is."""
    mask: Any = workload.mask
    if mask is not None and mask.shape[2] > 1:
        mask = fmha.attn_bias.TileMask.from_dense(mask)

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        parts = [part for part in (mask, bias) if part is not None]
        attn_bias = fmha.attn_bias.MaskedBias(*parts) if len(parts) > 1 else parts[0]
        return fmha.memory_efficient_attention(q, k, v, attn_bias, op=op_named(name))

    return without_nvcc(attend) if name == NO_NVCC else attend


def op_named(contender: str) -> str | None:
    return None if contender in ("fmha", NO_NVCC, UNEXPANDED) else contender


def _heads_first(attend: Attend) -> Attend:
    def transposed(*tensors: Tensor) -> Tensor:
        return attend(*(x.transpose(1, 2) for x in tensors[:3]), *tensors[3:]).transpose(1, 2)

    return transposed


def _one_tensor(workload: MaskedWorkload, bias: Tensor | None) -> Any:
    """For calls that take a mask or a bias, but not both."""
    if bias is None or workload.mask is None:
        return workload.mask if bias is None else bias
    return bias.where(workload.mask, -math.inf)


def _sdpa(backend: SDPBackend | None, workload: MaskedWorkload) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        with forced_sdpa(backend):
            mask = _one_tensor(workload, bias)
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)

    return _heads_first(attend)


def _xformers(workload: MaskedWorkload) -> Attend:
    ops, shape = importlib.import_module("xformers.ops"), workload.shape
    no_bias = workload.q.new_zeros(())  # It takes no bool mask.

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor = no_bias) -> Tensor:
        whole = _one_tensor(workload, bias).expand(shape.batch, shape.heads, shape.queries, -1)
        return ops.memory_efficient_attention(q, k, v, whole)

    return attend


def _varying_axes(x: Tensor) -> list[int]:
    return [axis for axis in range(4) if x.shape[axis] > 1]


def _entry(squeezed: Tensor, axes: Sequence[int], *place: Tensor) -> Tensor:
    """One indexing operation, which is all that FlexAttention allows on a trainable tensor."""
    return squeezed[tuple(place[axis] for axis in axes)]


def _block_mask(mask: Tensor, shape: Shape) -> Any:
    """What `create_block_mask` gives, without its temporaries of eight bytes a score."""
    from torch.nn.attention.flex_attention import BlockMask

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        order = chosen.int().argsort(dim=-1, descending=True, stable=True)
        return chosen.sum(-1, dtype=torch.int32), order.int()

    tiles = mask.expand(-1, -1, shape.queries, -1).unflatten(3, (-1, TILE)).unflatten(2, (-1, TILE))
    some, full = tiles.any(5).any(3), tiles.all(5).all(3)
    entries, axes = mask.squeeze(), _varying_axes(mask)
    return BlockMask.from_kv_blocks(
        *listed(some & ~full),
        *listed(full),
        TILE,
        lambda b, h, q, k: _entry(entries, axes, b, h, q, k),
    )


def _flex(workload: MaskedWorkload) -> Attend:
    from torch.nn.attention.flex_attention import flex_attention

    blocks = None if workload.mask is None else _block_mask(workload.mask, workload.shape)
    axes = [axis for bias in workload.biases for axis in _varying_axes(bias)]

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        add = None if bias is None else lambda s, b, h, q, k: s + _entry(bias, axes, b, h, q, k)
        return flex_attention(q, k, v, add, blocks)

    # Rows that differ only in density share their compiled code, so it is not reset between rows.
    torch._dynamo.config.recompile_limit = _MOST_FLEX_VARIANTS
    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    return _heads_first(lambda q, k, v, *biases: compiled(q, k, v, *(x.squeeze() for x in biases)))


PEERS: dict[str, Callable[[MaskedWorkload], Attend]] = {
    "cuDNN": functools.partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "mem-eff": functools.partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    "SDPA": functools.partial(_sdpa, None),
    "xFormers": _xformers,
    "Flex": _flex,
}
