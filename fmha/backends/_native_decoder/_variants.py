"""Which instances of the kernel exist, and how each is shaped on a GPU."""

import functools
import itertools
from typing import NamedTuple

import torch

from fmha._spec.formats import Format
from fmha._spec.target import Target
from fmha.native._compile import BuildScope, Unit

SYMBOL = "fmha_decode"
HEAD_SIZES = (32, 64, 128, 256)
TEAM_ROWS = TEAM_KEYS = 16

_ELEMENTS = {torch.float16: ("fp16", "Float16"), torch.bfloat16: ("bf16", "BFloat16")}
_TEAMS = 4
# By head size, the blocks whose registers fit a processor. A grid must count on all of them: blocks
# that start early take any free place, and would crowd some processors and leave others empty.
_RESIDENT = {32: 4, 64: 3, 128: 2, 256: 2}
_RESERVED_BYTES = 2048  # Of shared memory, for each block: the driver's, and the scheduler's.


class Variant(NamedTuple):
    """The arguments of ``Config`` in ``csrc/cuda/decoder/config.cuh``."""

    dtype: torch.dtype
    format: Format
    head_size: int
    teams: int
    stages: int
    resident: int

    @property
    def block_rows(self) -> int:
        return self.teams * TEAM_ROWS

    @property
    def tile_keys(self) -> int:
        return self.teams * TEAM_KEYS

    def config(self, target: Target) -> str:
        """The C++ type, in the namespace ``fmha::decoder``."""
        formats = {
            Format.PLAIN: "Unquantized",
            Format.FLOAT8: "ScaledFloat8",
            Format.FP8: "Float8<8>" if target.vendor == "amd" else "Float8<7>",
            Format.INT4: "Int4",
        }
        arguments = (_ELEMENTS[self.dtype][1], formats[self.format], *map(str, self[2:]))
        return f"Config<{', '.join(arguments)}>"


@functools.cache
def choose(dtype: torch.dtype, format: Format, head_size: int, target: Target) -> Variant:
    """As many blocks as a processor holds. On an H100 more than two stages were slower."""
    narrowest = 8 * format.per_word  # A row is at least 32 bytes.
    size = next(size for size in HEAD_SIZES if size >= max(head_size, narrowest))
    coefficients = 0 if format is Format.PLAIN else 8
    key_bytes = 2 * 4 * size // format.per_word + coefficients
    row_bytes = 4 * size + 40  # Of the results, which take the place of the stages.
    if target.vendor == "amd":  # Copies are not asynchronous there, so one stage is enough.
        teams = _TEAMS if _TEAMS * TEAM_ROWS * row_bytes < target.shared_memory else _TEAMS // 2
        used = teams * TEAM_ROWS * max(row_bytes, key_bytes) + _RESERVED_BYTES
        return Variant(dtype, format, size, teams, 1, min(max(target.shared_memory // used, 1), 2))
    for teams, resident in itertools.product((_TEAMS, _TEAMS // 2), range(_RESIDENT[size], 0, -1)):
        room = target.shared_memory // resident - _RESERVED_BYTES
        tile_bytes = teams * TEAM_KEYS * key_bytes
        if max(2 * tile_bytes, teams * TEAM_ROWS * row_bytes) <= room:
            stages = 4 if size == min(HEAD_SIZES) and 4 * tile_bytes <= room else 2
            return Variant(dtype, format, size, teams, stages, resident)
    return Variant(dtype, format, size, _TEAMS // 2, 1, 1)


def prefix(target: Target) -> str:
    """Of the names of the units for `target`."""
    return f"decoder-{target.arch}-"


@functools.cache
def unit(variant: Variant, target: Target) -> Unit:
    overlaps = "true" if (target.capability or (0, 0)) >= (9, 0) else "false"
    source = (
        '#include "cuda/decoder/launch.cuh"\n'
        "using namespace fmha::decoder;\n"
        f"FMHA_EXPORT({SYMBOL}, fmha_decode_problem, fmha_decode_buffers,\n"
        f"            decode<{variant.config(target)}, {overlaps}>)\n"
    )
    cache = "" if variant.format is Format.PLAIN else f"-{variant.format.name.lower()}"
    name = f"{prefix(target)}{_ELEMENTS[variant.dtype][0]}{cache}-k{variant.head_size}"
    return Unit(name, target.arch.removeprefix("sm"), source)


def units(target: Target, selection: BuildScope) -> list[Unit]:
    """Every library that the selected calls may load, whatever the format of their cache."""
    pairs = selection.head_sizes or zip(HEAD_SIZES, HEAD_SIZES, strict=True)
    sizes = [key for key, value in pairs if key == value <= max(HEAD_SIZES)]
    every = itertools.product(selection.dtypes, Format, sizes)
    return list(dict.fromkeys(unit(choose(*each, target), target) for each in every))
