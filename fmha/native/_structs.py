"""The C structs that kernels are called with, read from their headers, so that none is mirrored."""

import ctypes
import functools
import re
from typing import Any

from fmha.native._toolchain import source_root

_HEADERS = ("fmha_params.h", "fmha_fp8_params.h", "fmha_decode_params.h")
_NUMBERS = {
    "int32_t": ctypes.c_int32,
    "uint32_t": ctypes.c_uint32,
    "int64_t": ctypes.c_int64,
    "float": ctypes.c_float,
}


@functools.cache
def structs() -> dict[str, Any]:
    """A `ctypes.Structure` for each, by its C name."""
    text = "".join((source_root() / "include" / header).read_text() for header in _HEADERS)
    text = re.sub(r"/\*.*?\*/|\bconst\b|#ifdef .*?#endif", "", text, flags=re.DOTALL)
    types: dict[str, Any] = dict(_NUMBERS)
    for body, name in re.findall(r"typedef struct {(.*?)} (\w+);", text, re.DOTALL):
        fields = [
            (field.strip("* \n"), ctypes.c_void_p if "*" in field else types[kind])
            for kind, declared in re.findall(r"(\w+)([^;]+);", body)
            for field in declared.split(",")
        ]
        types[name] = type(name, (ctypes.Structure,), {"_fields_": fields})
    return types


@functools.cache
def field_names(struct: str) -> tuple[str, ...]:
    return tuple(name for name, _ in structs()[struct]._fields_)


def pointer_names(struct: str) -> tuple[str, ...]:
    """In order, for a struct that holds only pointers and other such structs."""
    names: list[str] = []
    for name, kind in structs()[struct]._fields_:
        names += [name] if kind is ctypes.c_void_p else pointer_names(kind.__name__)
    return tuple(names)
