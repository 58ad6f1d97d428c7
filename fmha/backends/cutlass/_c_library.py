"""Builds the shared library behind csrc/include/fmha.h from the mma.sync kernels."""

import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from fmha._spec.formats import dtype_name
from fmha._spec.target import Target
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm80 import tuning
from fmha.backends.cutlass._sm80.variants import Variant
from fmha.native import _cache
from fmha.native._compile import BuildError, BuildScope, Unit
from fmha.native._nvidia import OLDEST_NVCC
from fmha.native._toolchain import find_toolchain, source_root

HEADER = "fmha.h"
_EXPORTS = (
    "{ global: fmha_forward; fmha_backward; fmha_workspace_size; fmha_last_error; local: *; };"
)
# By their names in library.cuh: the kind of scores, and whether a mask may be sparse.
_GENERALITIES = {
    "kBandOnly": (ScoreKind.PLAIN, False),
    "kMask": (ScoreKind.PLAIN, True),
    "kBias": (ScoreKind.ANY_TERMS, True),
}


class ObjectUnit(Unit):
    """A unit that is compiled, and cached, but not yet linked."""

    @property
    def flags(self) -> tuple[str, ...]:
        return tuple("-c" if flag == "-shared" else flag for flag in super().flags)


def units(target: Target, selection: BuildScope, backward: bool) -> list[Unit]:
    """The kernels, and last the interface with its table of them."""
    if target.capability not in OLDEST_NVCC:
        raise ValueError(f"--target is {target}; the C library needs an NVIDIA GPU from sm80")
    machine = Machine.of(target)
    kernels: list[Unit] = []
    declarations, rows = [], []
    for variant, generality in _variants(machine, selection):
        words = [dtype_name(variant.dtype), f"k{variant.key_dim}", f"v{variant.value_dim}"]
        words += [generality[1:].lower()] + ["dropout"] * variant.dropout
        entries = {
            "forward": variant.forward_entries(),
            "backward": variant.backward_entries(False),
        }
        launchers = ["nullptr", "nullptr"]
        for index, (direction, (entry,)) in enumerate(list(entries.items())[: 1 + backward]):
            symbol = launchers[index] = "_".join(["fmha", direction, *words])
            name = "-".join(["c-library", direction, *words])
            kernels.append(ObjectUnit(name, machine.arch, entry.source(symbol)))
            declarations.append(f'extern "C" fmha::c_api::Launcher {symbol};')
        rows.append(_table_row(variant, generality, launchers))

    major, minor = target.capability
    lines = [
        '#include "cuda/c_api/api.cuh"',
        *declarations,
        "namespace fmha::c_api {",
        "const Variant kVariants[] = {",
        *rows,
        "};",
        f"const Library kLibrary{{{major}, {minor}, {machine.shared_limit},",
        f"                       kVariants, {len(rows)}}};",
        "}",
    ]
    return [*kernels, ObjectUnit("c-library-interface", machine.arch, "\n".join(lines) + "\n")]


def link(objects: Sequence[Unit], library: Path) -> None:
    """Writes `library`, and the header beside it. The CUDA runtime is linked in and hidden."""
    nvcc = find_toolchain().compiler
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        # nvcc hands its paths to a shell. Links with plain names keep odd ones out of it.
        names = [f"{index}.o" for index in range(len(objects))]
        for name, unit in zip(names, objects, strict=True):
            (scratch / name).symlink_to(_cache.build(unit))
        (scratch / "cuda_lib").symlink_to(nvcc.resolve().parents[1] / "lib")
        (scratch / "exports").write_text(_EXPORTS)
        flags = ["-shared", f"-arch=sm_{objects[0].arch}", "-Lcuda_lib", "-o", "library.so"]
        flags += ["-Xlinker=--version-script=exports,--no-undefined,--strip-all"]
        linker = subprocess.run(
            [nvcc.absolute(), *flags, *names], cwd=scratch, capture_output=True, text=True
        )
        if linker.returncode != 0:
            raise BuildError(f"linking {library} failed: {linker.stdout}{linker.stderr}")
        try:
            library.parent.mkdir(parents=True, exist_ok=True)
            library.unlink(missing_ok=True)  # A running program may have the old one mapped.
            shutil.copy(scratch / "library.so", library)
            header = (source_root() / "include" / HEADER).read_bytes()
            library.with_name(HEADER).write_bytes(header)
        except OSError as error:
            raise BuildError(f"cannot write {library} ({error})") from error


def _variants(machine: Machine, selection: BuildScope) -> list[tuple[Variant, str]]:
    """Cheapest first, since a call runs the first that can serve it."""
    all_sizes = [row[1:] for row in tuning.FORWARD[machine.shared_limit]]
    for sizes in selection.head_sizes or ():
        if max(sizes) > tuning.MAX_HEAD:
            raise ValueError(f"--head-size is {max(sizes)}; it must be at most {tuning.MAX_HEAD}")
    choices = itertools.product(
        selection.dtypes,
        selection.head_sizes or all_sizes,
        (False, True)[: 1 + selection.dropout],
        list(_GENERALITIES)[: None if selection.masks else 1],
    )
    variants = dict.fromkeys(
        (Variant.serving(machine, dtype, sizes, dropout, *_GENERALITIES[generality]), generality)
        for dtype, sizes, dropout, generality in choices
    )
    return sorted(variants, key=lambda pair: (pair[0].key_dim, pair[0].value_dim))


def _table_row(variant: Variant, generality: str, launchers: Sequence[str]) -> str:
    row = variant.backward_tuning
    division = (row.owned, row.slice) if isinstance(row, tuning.WideTuning) else (row.tile_keys, 0)
    fields = (_c_dtype(variant.dtype), variant.key_dim, variant.value_dim, int(variant.dropout))
    return "  {" + ", ".join(map(str, (*fields, generality, *division, *launchers))) + "},"


def _c_dtype(dtype: torch.dtype) -> str:
    return f"FMHA_{dtype_name(dtype).upper()}"
