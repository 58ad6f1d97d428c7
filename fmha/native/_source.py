"""Writes the few lines of C++ that turn a template of ``csrc`` into an exported function."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fmha.native._compile import Unit


class Entry(NamedTuple):
    """One launch function: a template of ``csrc/cuda``, and the constants that it is given."""

    header: str
    function: str  # With {} for the struct of constants.
    element: str
    constants: Mapping[str, int]
    structs: str = "fmha"  # The prefix of the two that it is called with.

    def source(self, symbol: str) -> str:
        more = '#include "cuda/cache/launches.cuh"\n' * bool(self.constants.get("cache"))
        return (
            f'#include "cuda/{self.header}"\n{more}'
            f"{struct_of_constants(f'Variant_{symbol}', self.element, self.constants)}"
            f"FMHA_EXPORT({symbol}, {self.structs}_problem, {self.structs}_buffers,\n"
            f"            fmha::{self.function.format(f'Variant_{symbol}')})\n"
        )


def symbol(index: int = 0) -> str:
    """The name that a unit exports its entry number `index` under."""
    return f"fmha_run_{index}"


def unit_of(name: str, arch: str, entries: Sequence[Entry]) -> Unit:
    return Unit(name, arch, "".join(x.source(symbol(index)) for index, x in enumerate(entries)))


def struct_of_constants(name: str, element: str, constants: Mapping[str, int]) -> str:
    """In it, ``tile_keys=64`` becomes ``static constexpr int kTileKeys = 64``."""
    lines = [f"struct {name} {{", f"  using Element = {element};"]
    for field, value in constants.items():
        kind, text = type(value).__name__, str(value).lower()
        if isinstance(value, enum.IntEnum):
            kind, text = "auto", f"fmha::{kind}({value:d})"
        lines.append(f"  static constexpr {kind} k{field.title().replace('_', '')} = {text};")
    return "\n".join(lines) + "\n};\n"
