"""Training with a dense mask, a trainable bias or key ranges."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import fmha
from benchmarks import contenders, masked, plain, timing
from benchmarks.contenders import Calls
from benchmarks.contest import run_contest
from benchmarks.masked import TILE, MaskedWorkload
from benchmarks.suite import FORWARD, Bar, Figures, Options, Result, Suite
from benchmarks.workload import Shape, Workload

Tensor = torch.Tensor
SPARSE_SHAPE = Shape(1, 8192, 16, 128)
_SPARSE_SHARE = 0.11
_SHORTEST_PADDED = 64
_BLOCKS = "+blocks"  # Marks a contender that gets the block-diagonal mask in place of key ranges.


def sparse_mask(shape: Shape, device: str, share: float = _SPARSE_SHARE) -> Tensor:
    """The diagonal tiles and a `share` of the others, with a random half of the entries in each."""
    generator, count = torch.Generator(device).manual_seed(2), shape.queries // TILE
    kept = torch.rand(1, shape.heads, count, count, generator=generator, device=device) < share
    kept.diagonal(0, 2, 3).fill_(True)
    mask = kept.new_empty(1, shape.heads, count, TILE, count, TILE).random_(generator=generator)
    return mask.logical_and_(kept[:, :, :, None, :, None]).flatten(4, 5).flatten(2, 3)


def padding_mask(shape: Shape, device: str) -> Tensor:
    lengths = torch.linspace(_SHORTEST_PADDED, shape.keys, shape.batch, device=device).round()
    return torch.arange(shape.keys, device=device) < lengths.view(-1, 1, 1, 1)


class Row(NamedTuple):
    shape: Shape
    mask: Callable[[Shape, str], Tensor] | None
    bias_rows: int | None  # The bias is [1, H, bias_rows, N].
    bar: Bar | None

    def workload(self, device: str) -> MaskedWorkload:
        shape = self.shape
        mask = None if self.mask is None else self.mask(shape, device)
        bias = None if self.bias_rows is None else (1, shape.heads, self.bias_rows, shape.keys)
        return MaskedWorkload(shape, mask, bias, device)


def _bar(forward: float, training: float, most_mib: float | None = None) -> Bar:
    return Bar(forward, list(masked.PEERS), training_speedup=training, most_mib=most_mib)


ROWS = {
    "t5-bias": Row(Shape(8, 2048, 16, 64), None, 2048, _bar(1.4, 1.6, 600)),
    "evoformer-bias": Row(Shape(256, 384, 8, 32), None, 384, _bar(1.2, 1.4)),
    "bert-padding": Row(Shape(32, 512, 16, 64), padding_mask, None, _bar(1.5, 1.4)),
    "sparse-mask-bias": Row(SPARSE_SHAPE, sparse_mask, 1, _bar(1.5, 1.5, 256)),
}


def _ours(options: Options) -> list[str]:
    return [name for name in options.contenders if name in contenders.ours()]


def measure_row(name: str, row: Row, peers: Sequence[str], options: Options) -> Result:
    names = _ours(options)
    names += [peer for peer in peers if options.yardsticks or peer in options.contenders]
    workload = row.workload("cuda")
    figures = run_contest(workload, names, options, timing.device_ms, masked.prepare)
    for contender in figures.keys() & {"cutlass", "fmha"}:
        figures[contender].bar = row.bar
    if name == "t5-bias" and "cutlass_sm80" in figures:
        figures["cutlass_sm80"].bar = Bar(1.5, ["mem-eff"])
    parts = [str(row.shape), *(f"trainable bias {list(x.shape)}" for x in workload.biases)]
    if workload.mask is not None:
        parts.append(f"bool mask {list(workload.mask.shape)}")
    return Result(name, ", ".join(parts), "ms", figures)


def _measure_tile_mask(name: str, options: Options) -> Result:
    mask = sparse_mask(SPARSE_SHAPE, "cuda")

    def build() -> fmha.attn_bias.TileMask:
        return fmha.attn_bias.TileMask.from_dense(mask)

    description = f"TileMask.from_dense of a bool mask {list(mask.shape)}"
    if not torch.equal(build().to_dense(), mask):
        wrong = Figures(failure="WRONG RESULT: it does not hold the mask", wrong=True)
        return Result(name, description, "ms", {"fmha": wrong})
    times = timing.device_ms({FORWARD: build}, options.repeats)
    figures = Figures(times, bytes_read=mask.nbytes, bar=Bar(1, [], most_ms=0.5))
    return Result(name, description, "ms", {"fmha": figures})


def prepare_ranges(name: str, workload: Workload) -> Calls:
    if name.endswith(_BLOCKS):
        return contenders.prepare(name.removesuffix(_BLOCKS), workload)
    documents, device = list(workload.shape.documents), workload.q.device
    ranges = fmha.attn_bias.KeyRangeMask.causal_documents(documents, device=device)
    return contenders.fmha_calls(masked.op_named(name), workload, ranges)


def _measure_ranges(name: str, options: Options) -> Result:
    shape = plain.ROWS["gqa-packed-32k"]
    ours = [
        name for name in _ours(options) if name not in (contenders.NO_NVCC, contenders.UNEXPANDED)
    ]
    names = [each + suffix for each in ours for suffix in ("", _BLOCKS)]
    figures = run_contest(Workload(shape), names, options, timing.device_ms, prepare_ranges)
    for contender in ours:
        figures[contender].bar = Bar(1 / 1.1, [contender + _BLOCKS])
    return Result(name, f"{shape}, as a KeyRangeMask", "ms", figures)


_OTHER_ROWS = {"tile-mask-build": _measure_tile_mask, "key-ranges-32k": _measure_ranges}


def _measure(name: str, options: Options) -> Result:
    if name in _OTHER_ROWS:
        return _OTHER_ROWS[name](name, options)
    return measure_row(name, ROWS[name], list(masked.PEERS), options)


SUITE = Suite("masks", [*ROWS, *_OTHER_ROWS], _measure)
