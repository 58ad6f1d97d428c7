"""The compiled instances: which one serves a call, its tiles, and the source that makes it."""

import functools
from typing import NamedTuple

import torch

from fmha._spec.problem import Problem
from fmha.native._compile import Unit
from fmha.native._source import struct_of_constants

PREFIX = "ck-gfx"
SYMBOL = "fmha_run"
ARCHITECTURES = ("gfx90a", "gfx942", "gfx950")
ELEMENTS = {torch.float16: "Float16", torch.bfloat16: "BFloat16"}


class ForwardTuning(NamedTuple):
    tile_queries: int
    tile_keys: int
    blocks_per_cu: int


class BackwardTuning(NamedTuple):
    tile_queries: int
    tile_keys: int


class Row(NamedTuple):
    """What an instance can do at most, and its tiles."""

    head_size: int
    bias: bool
    dropout: bool
    forward: ForwardTuning
    backward: BackwardTuning

    def covers(self, head_size: int, bias: bool, dropout: bool) -> bool:
        return self.head_size >= head_size and self.bias >= bias and self.dropout >= dropout


# A call takes the first row that covers it. Each row is twelve libraries for `python -m fmha build`
# to compile. The tiles are among those that composable_kernel's own generator lists.
ROWS = (
    Row(64, False, False, ForwardTuning(128, 64, 3), BackwardTuning(32, 128)),
    Row(128, False, False, ForwardTuning(128, 128, 2), BackwardTuning(16, 128)),
    Row(256, True, True, ForwardTuning(64, 64, 1), BackwardTuning(16, 64)),
)
MAX_HEAD_SIZE = ROWS[-1].head_size


def _needs(problem: Problem) -> tuple[int, bool, bool]:
    head_size = max(problem.q.shape[-1], problem.v.shape[-1])
    return head_size, problem.mask.bias is not None, problem.p > 0


def has_dedicated_instance(problem: Problem) -> bool:
    """Whether a row before the last, which pays for every feature, covers the call."""
    return any(row.covers(*_needs(problem)) for row in ROWS[:-1])


class Variant(NamedTuple):
    """Everything that is fixed at compile time. Lengths, layouts and bands are not."""

    dtype: torch.dtype
    row: Row

    @staticmethod
    def serving(dtype: torch.dtype, head_size: int, bias: bool, dropout: bool) -> "Variant":
        return Variant(dtype, next(row for row in ROWS if row.covers(head_size, bias, dropout)))

    @staticmethod
    def of(problem: Problem) -> "Variant":
        return Variant.serving(problem.q.dtype, *_needs(problem))

    @property
    def may_swamp(self) -> bool:
        """As kMaySwamp in csrc/hip/row_pass.hpp."""
        return self.row.bias and self.dtype == torch.bfloat16

    def definition(self, direction: str, name: str) -> str:
        """The C++ type that the templates in csrc/hip take."""
        fields = {"head_size": self.row.head_size, **getattr(self.row, direction)._asdict()}
        element = f"fmha::ck::{ELEMENTS[self.dtype]}"
        return struct_of_constants(name, element, {"dropout": self.row.dropout, **fields})


@functools.cache
def unit(variant: Variant, direction: str, arch: str) -> Unit:
    source = (
        f"#define FMHA_CK_BIAS {int(variant.row.bias)}\n"
        f'#include "hip/{direction}.hpp"\n'
        f"{variant.definition(direction, 'Variant')}"
        f"FMHA_EXPORT({SYMBOL}, fmha_problem, fmha_buffers, fmha::ck::{direction}<Variant>)\n"
    )
    dtype = str(variant.dtype).removeprefix("torch.")
    features = "-bias" * variant.row.bias + "-dropout" * variant.row.dropout
    name = f"ck-{arch}-{direction}-{dtype}-k{variant.row.head_size}{features}"
    return Unit(name, arch, source, uses_ck=True)
