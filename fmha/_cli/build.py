"""Compile native kernels ahead of time, so that no compiler is needed at run time.

No GPU is needed. Kernels go into the cache, which FMHA_CACHE_DIR may place anywhere. Without
options, every variant is built.

examples:
  python -m fmha build --dtype bfloat16 --head-size 64 128 --no-dropout
  python -m fmha build --dtype float8_e4m3fn --head-size 128
  python -m fmha build --from-record records/
  FMHA_CACHE_DIR=/opt/fmha python -m fmha build --target sm90
  python -m fmha build --target gfx942 --backend ck
  python -m fmha build --target sm80 --dtype float16 --head-size 64 --c-library build/libfmha.so
"""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fmha._spec.float8 import FLOAT8_DTYPES
from fmha._spec.target import (
    Target,
    default_device,
    overridden_architecture,
    parse_target,
    target_of,
)
from fmha.backends._native_functions import UNIT_WORD
from fmha.backends.cutlass import _c_library
from fmha.dispatch import _registry
from fmha.native import BuildError, _cache
from fmha.native._compile import BuildScope, Unit

_DTYPES = {
    name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float8_e4m3fn")
}
_TARGET_WITHOUT_GPU = "sm90"
# Its kernels repeat the work of others, so they are built only when it is named.
_FORCED_ONLY = "cutlass_sm80"
_FROM_RECORD = "only what these records used: JSON files, or folders of them from `run --record`"
_NO_FUNCTIONS = (
    "a record does not hold the score function. Run the program once with this FMHA_CACHE_DIR, "
    "where there is a compiler and a GPU"
)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _head_size(text: str) -> tuple[int, int]:
    key, _, value = text.partition("/")
    return _positive(key), _positive(value or key)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--target", help=f"default: this machine's GPU, or {_TARGET_WITHOUT_GPU} without one")
    add("--backend", nargs="+", metavar="NAME", help="default: every native backend")
    add("--dtype", nargs="+", choices=_DTYPES, default=list(_DTYPES))
    add("--head-size", nargs="+", type=_head_size, metavar="K[/KV]", help="such as 128 or 192/128")
    add("--no-dropout", action="store_true", help="leave out the kernels with dropout")
    add("--no-masks", action="store_true", help="leave out those for mask tensors and biases")
    add("--no-deterministic", action="store_true", help="leave out those for deterministic mode")
    add("--from-record", type=Path, nargs="+", metavar="PATH", help=_FROM_RECORD)
    add("--c-library", type=Path, metavar="FILE", help="build the C interface's shared library")
    add("--forward-only", action="store_true", help="leave out the backward kernels")
    add("--jobs", type=_positive, default=os.cpu_count() or 1, help="default: %(default)s")
    add("--list", action="store_true", help="show what is built and what is not; compile nothing")


def run(arguments: argparse.Namespace) -> int:
    units = _recorded_units(arguments) if arguments.from_record else _units(arguments)
    missing = [unit for unit in units if not _cache.find(unit)]
    if arguments.list:
        for unit in units:
            print(f"{'missing' if unit in missing else 'built  '}  {unit.name}")
        return 0
    compiled = missing if arguments.c_library is None else units  # Linking needs nvcc too.
    if reasons := dict.fromkeys(why for unit in compiled for why in unit.toolchain.reasons):
        print(*reasons, sep="\n", file=sys.stderr)
        return 1
    failures = _build(missing, arguments.jobs) if missing else 0
    if arguments.c_library is not None:
        return 1 if failures else _link(units, arguments.c_library)
    print(
        f"{len(units) - failures} of {len(units)} kernel libraries are in {_cache.cache_root()}; "
        f"{len(missing) - failures} compiled now."
    )
    return int(failures > 0)


def _link(units: list[Unit], library: Path) -> int:
    try:
        _c_library.link(units, library)
    except BuildError as error:
        print(error, file=sys.stderr)
        return 1
    size = library.stat().st_size / 2**20
    print(f"{library}: {size:.1f} MiB, {len(units) - 1} kernel variants for sm{units[0].arch}")
    print(f"{library.with_name(_c_library.HEADER)}: its header")
    return 0


def _units(arguments: argparse.Namespace) -> list[Unit]:
    if arguments.target is None and torch.cuda.is_available():
        target = target_of(default_device())
    else:
        target = parse_target(arguments.target or overridden_architecture() or _TARGET_WITHOUT_GPU)
    selection = BuildScope(
        [_DTYPES[name] for name in arguments.dtype],
        arguments.head_size,
        dropout=not arguments.no_dropout,
        masks=not arguments.no_masks,
        deterministic=not arguments.no_deterministic,
    )
    if arguments.c_library is not None:
        if arguments.backend:
            raise ValueError("--backend does not apply to --c-library; leave it out")
        if arguments.c_library.is_dir():
            raise ValueError(f"--c-library is {arguments.c_library}, a folder; name a file")
        # The C interface has no FP8.
        selection = selection._replace(
            dtypes=[x for x in selection.dtypes if x not in FLOAT8_DTYPES]
        )
        if not selection.dtypes:
            raise ValueError("--c-library has no float8 kernels; give another --dtype")
        return _c_library.units(target, selection, backward=not arguments.forward_only)
    native = _native_backends(arguments.forward_only)
    for name in arguments.backend or ():
        if name not in native:
            raise ValueError(f"--backend is {name!r}; the native backends are {', '.join(native)}")
    names = arguments.backend or [name for name in native if name != _FORCED_ONLY]
    units = _native_units(names, arguments.forward_only, target, selection)
    if not units:
        raise ValueError(
            f"no native kernel serves these options on {target.arch}, so there is nothing to "
            "build; `python -m fmha info` shows what each backend takes"
        )
    return units


def _recorded_units(arguments: argparse.Namespace) -> list[Unit]:
    """A record holds only names, which are looked up among all the variants."""
    for option in "target", "backend", "head_size", "c_library":
        if getattr(arguments, option):
            raise ValueError(f"--{option.replace('_', '-')} does not apply to --from-record")
    wanted: dict[str, set[str]] = {}
    for given in arguments.from_record:
        for path in sorted(given.glob("*.json")) if given.is_dir() else [given]:
            try:
                for target, names in json.loads(path.read_text())["kernels"].items():
                    wanted.setdefault(target, set()).update(names)
            except (ValueError, LookupError, TypeError, AttributeError):
                raise ValueError(f"{path} is not the JSON of a record's to_dict()") from None
    if not wanted:
        raise ValueError(
            "the records used no native kernel; record on a GPU, or with fmha.record(target=...)"
        )
    units = []
    for target, names in wanted.items():
        for name in sorted(x for x in names if UNIT_WORD in str(x)):
            names.remove(name)
            print(f"cannot build {name}: {_NO_FUNCTIONS}", file=sys.stderr)
        scope = BuildScope(list(_DTYPES.values()), None, True, True, True)
        every = _native_units(_native_backends(False), False, parse_target(target), scope)
        known = {unit.name: unit for unit in every}
        if unknown := sorted(map(str, names - known.keys())):
            raise ValueError(
                f"this fmha has no kernel {unknown[0]}; record again with this version"
            )
        units += [known[name] for name in sorted(names)]
    return units


def _native_backends(forward_only: bool) -> dict[str, Any]:
    return {
        backend.name: backend.ops[:1] if forward_only else backend.ops
        for backend in _registry.backends()
        if any(hasattr(op, "_native_units") for op in backend.ops)
    }


def _native_units(
    names: Iterable[str], forward_only: bool, target: Target, scope: BuildScope
) -> list[Unit]:
    native, units = _native_backends(forward_only), []
    for op in (op for name in names for op in native[name]):
        dtypes = [dtype for dtype in scope.dtypes if dtype in op.SUPPORTED_DTYPES]
        units += op._native_units(target, scope._replace(dtypes=dtypes))
    return list(dict.fromkeys(units))


def _build(units: list[Unit], jobs: int) -> int:
    """Returns how many failed."""
    failures = 0
    pool = ThreadPoolExecutor(jobs)
    try:
        builds = [pool.submit(_cache.build, unit, announce=False) for unit in units]
        for build in tqdm(as_completed(builds), "compiling", len(units), unit="library"):
            try:
                build.result()
            except BuildError as error:
                tqdm.write(str(error), file=sys.stderr)
                failures += 1
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, starts no more.
    return failures
