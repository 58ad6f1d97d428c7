"""A workload for FP8 attention, and each library's public call on it."""

from __future__ import annotations

import copy
import importlib
from typing import Any

import torch

import fmha
from benchmarks import contenders
from benchmarks.contenders import Calls
from benchmarks.workload import Shape, Workload

Tensor = torch.Tensor
FLOAT8 = torch.float8_e4m3fn
OURS, PEER = "fmha", "FA3"  # These two get inputs that are already FP8.
ON_REQUEST, WIDE = "precision=fp8", "fmha bf16"  # These two get the original ones.
_TILE = 128


def quantize(x: Tensor, block: int | None = None) -> tuple[Tensor, Tensor]:
    """`x` in FP8, and its scale: one number, or ``[B, blocks, H]`` for blocks of so many tokens."""
    if block is None:
        scale = by_element = x.abs().max().float() / torch.finfo(FLOAT8).max
    else:
        scale = x.abs().unflatten(1, (-1, block)).amax((2, 4)).float() / torch.finfo(FLOAT8).max
        by_element = scale.repeat_interleave(block, 1)[..., None]
    return (x.float() / by_element).to(FLOAT8), scale


def _widen(x: Tensor, scale: Tensor) -> Tensor:
    if scale.ndim:
        scale = scale.repeat_interleave(x.shape[1] // scale.shape[1], 1)[..., None]
    return x.float() * scale


class Float8Workload(Workload):
    """With a `tile_share`, all heads see the diagonal's tiles and that share of the others."""

    def __init__(self, shape: Shape, device: str = "cuda", tile_share: float = 0) -> None:
        super().__init__(shape, device)
        self.scales: dict[str, Tensor] = {}  # By input, if they are FP8.
        self.block: int | None = None
        self.allowed = super().tolerance
        self.tiles: Tensor | None = None
        if tile_share:
            count, generator = -(-shape.queries // _TILE), torch.Generator().manual_seed(2)
            kept = torch.rand(count, count, generator=generator) < tile_share
            self.tiles = kept.fill_diagonal_(True).to(device)

    @property
    def tolerance(self) -> float:
        return self.allowed

    def visible(self, query: Tensor, key: Tensor) -> Tensor:
        visible = super().visible(query, key)
        return visible if self.tiles is None else visible & self.tiles[query // _TILE, key // _TILE]

    def allowing(self, error: float) -> Float8Workload:
        self._reference  # noqa: B018  (Computed first, so that the copy shares it.)
        other = copy.copy(self)
        other.allowed = error
        return other

    def quantized(self, block: int | None = None) -> Float8Workload:
        """The same with FP8 inputs."""
        other = copy.copy(self)
        other.block, other.scales = block, {}
        for name in "qkv":
            narrow, other.scales[name] = quantize(getattr(self, name), block)
            setattr(other, name, narrow)
        vars(other).pop("_reference", None)
        return other

    def _sample(self, tensor: Tensor) -> Tensor:
        """FP8 inputs count for what they hold, so that only the kernel's own error is judged."""
        for name, scale in self.scales.items():
            if tensor is getattr(self, name):
                return super()._sample(_widen(tensor, scale))
        return super()._sample(tensor)


def _fmha(workload: Float8Workload, **options: Any) -> Calls:
    for name, scale in workload.scales.items():
        options[f"{name}_scale"] = scale if scale.ndim else scale.item()
    if workload.block not in (None, 1):
        options["scale_block"] = workload.block
    mask = None
    if workload.tiles is not None:
        index = torch.arange(workload.shape.queries, device=workload.q.device)
        mask = fmha.attn_bias.TileMask.from_dense(workload.visible(index[:, None], index))
    return contenders.fmha_calls(None, workload, mask, **options)


def fa3_operators() -> Any:
    """xFormers' wheel is built without FP8. ``fa3-fwd`` has it, as FlashAttention-3's own does."""
    try:
        importlib.import_module("fa3_fwd._C")
    except ModuleNotFoundError:
        return contenders.fa3_operators()
    return torch.ops.fa3_fwd


def _fa3(workload: Float8Workload) -> Calls:
    if workload.block is not None or workload.tiles is not None:
        raise NotImplementedError("has neither scales within a sequence nor tile masks")
    shape = workload.shape
    sizes = len(shape.documents) or shape.batch, shape.kv_heads
    scales = {f"{name}_descale": x.repeat(sizes) for name, x in workload.scales.items()}
    # Splits would shorten the sums, whose error over many keys is to be seen.
    return contenders.fa3_calls(workload, fa3_operators(), num_splits=1, **scales)


def prepare(name: str, workload: Float8Workload) -> Calls:
    if name == PEER:
        return _fa3(workload)
    return _fmha(workload, precision="fp8") if name == ON_REQUEST else _fmha(workload)


def forwards_of(record: Any) -> list[str]:
    """The names of the forward ops in what `fmha.record` collected."""
    return sorted({entry.decision.forward.NAME for entry in record if entry.decision.forward})
