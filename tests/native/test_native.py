"""Compiling, caching and loading. A stand-in for nvcc keeps these quick and lets them misbehave."""

import ctypes
import dataclasses
import errno
import os
import platform
import re
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
from paths import ROOT

import fmha
from fmha._cli import main
from fmha._spec.target import parse_target
from fmha.backends.cutlass import _c_library
from fmha.native import BuildError, _cache, _compile, _load, _toolchain
from fmha.native._compile import Unit
from fmha.native._structs import structs
from fmha.native._toolchain import find_toolchain, source_root

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)

FAKE_NVCC = """#!/bin/sh
here=$(dirname "$0")
[ "$1" = --version ] && exec cat "$here/version"
echo $$ >> "$here/compiles"
[ -e "$here/stall" ] && exec sleep 60
[ -e "$here/idle" ] && exit 0
echo "$@" > "$here/arguments"
[ -e "$here/unloadable" ] && exec cp unit.cu unit.so
grep -q '\\.cuh' unit.cu && exec cp unit.cu unit.so
exec g++ -shared -fPIC -x c++ unit.cu -o unit.so
"""
SOURCE = """extern "C" const char* add(const int* amount, int* const* buffers, void*) {
  *buffers[0] += *amount;
  return *amount < 0 ? "the amount is negative" : nullptr;
}"""
HOPPER = dataclasses.replace(parse_target("sm90"), hypothetical=False)
UNIT = Unit("adder", "90a", SOURCE)
BUILD = f"from fmha.native import _cache; _cache.build(_cache.Unit(*{tuple(UNIT)!r}))"


class Compiler:
    def __init__(self, folder):
        self.folder = folder
        self.path = folder / "nvcc"
        self.path.write_text(FAKE_NVCC)
        self.path.chmod(0o755)
        self.report("12.8.93")

    def report(self, version):
        (self.folder / "version").write_text(f"Cuda compilation tools, V{version}")
        find_toolchain.cache_clear()

    def remove(self):
        self.path.unlink()
        find_toolchain.cache_clear()

    def processes(self):
        record = self.folder / "compiles"
        return [int(line) for line in record.read_text().split()] if record.exists() else []


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    headers = tmp_path / "include/cutlass"
    headers.mkdir(parents=True)
    (headers / "version.h").write_text(
        "#define CUTLASS_MAJOR 4\n#define CUTLASS_MINOR 2\n#define CUTLASS_PATCH 0\n"
    )
    monkeypatch.setenv("FMHA_CUTLASS_INCLUDE", str(headers.parent))
    monkeypatch.setenv("FMHA_NVCC", str(tmp_path / "nvcc"))
    monkeypatch.setenv("FMHA_CACHE_DIR", str(tmp_path / "a cache; with $odd 'name'"))
    yield Compiler(tmp_path)
    find_toolchain.cache_clear()


def load(unit=UNIT):
    return _load.load.__wrapped__(unit, "add")


def add(kernel, amount):
    total = ctypes.c_int(40)
    kernel.launch(bytes(ctypes.c_int(amount)), bytes(ctypes.c_void_p(ctypes.addressof(total))), 0)
    return total.value


def start_build():
    return subprocess.Popen([sys.executable, "-c", BUILD], cwd=ROOT)


def test_compiles_once_with_one_line(nvcc, capsys):
    assert add(load(), 2) == 42
    assert re.fullmatch(r"fmha: compiling adder, once, into .*\n", capsys.readouterr().err)
    assert add(load(), 3) == 43
    assert capsys.readouterr().err == "" and len(nvcc.processes()) == 1


def test_a_failed_launch_raises(nvcc):
    with pytest.raises(RuntimeError, match="the amount is negative"):
        add(load(), -1)


def test_the_key_covers_source_and_flags(nvcc):
    units = [UNIT, UNIT._replace(source=SOURCE + "\n"), UNIT._replace(arch="80")]
    libraries = [_cache.build(unit) for unit in units]
    assert len(set(libraries)) == len(nvcc.processes()) == 3


def set_driver(monkeypatch, major):
    monkeypatch.setattr(_toolchain, "driver_cuda_major", lambda: major)
    find_toolchain.cache_clear()


@pytest.mark.parametrize(
    ("built_by", "driver", "compiler", "serves"),
    [
        ("12.8.93", 12, "12.9.1", True),
        ("13.0.88", 13, "12.8.93", True),
        ("12.8.93", 13, None, True),
        ("13.0.88", 12, None, False),
        ("13.0.88", 12, "12.8.93", False),
        ("13.0.88", 0, "12.8.93", False),
    ],
)
def test_an_entry_serves_where_the_driver_runs_it(
    nvcc, monkeypatch, built_by, driver, compiler, serves
):
    set_driver(monkeypatch, 0)
    nvcc.report(built_by)
    library = _cache.build(UNIT)
    set_driver(monkeypatch, driver)
    nvcc.report(compiler) if compiler else nvcc.remove()
    assert (_cache.find(UNIT) == library) == serves
    assert bool(_load.unavailable_reasons("adder")) == (not serves and not compiler)
    if serves or compiler:
        assert add(load(), 2) == 42 and len(nvcc.processes()) == 2 - serves


def test_processors_that_share_a_home_keep_their_own_entries(nvcc, monkeypatch):
    own = _cache.build(UNIT)
    with monkeypatch.context() as patch:
        patch.setattr(platform, "machine", lambda: "riscv64")
        assert _cache.find(UNIT) is None
        assert _cache.build(UNIT) != own
    assert _cache.find(UNIT) == own


def test_a_foreign_entry_that_does_not_load_is_passed_over(nvcc, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(platform, "libc_ver", lambda: ("glibc", "9.99"))
        (nvcc.folder / "unloadable").touch()
        for _ in range(2):
            with pytest.raises(BuildError, match="cannot load"):
                load()
        (nvcc.folder / "unloadable").unlink()
    assert len(nvcc.processes()) == 1
    assert add(load(), 2) == add(load(), 2) == 42 and len(nvcc.processes()) == 2


def test_an_object_file_comes_from_the_compiler_that_links_it(nvcc):
    unit = _c_library.ObjectUnit(*UNIT)
    first = _cache.build(unit)
    nvcc.report("12.9.1")
    assert _cache.build(unit) != first


def test_a_cache_can_be_moved(nvcc, monkeypatch, tmp_path):
    _cache.build(UNIT)
    shutil.move(_cache.cache_root(), tmp_path / "elsewhere")
    monkeypatch.setenv("FMHA_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert add(load(), 2) == 42 and len(nvcc.processes()) == 1


def test_builds_overlap_safely_where_there_are_no_locks(nvcc, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    def compile_together(*arguments, compile_unit=_cache.compile_unit):
        built = compile_unit(*arguments)
        if not others:  # Another node builds from start to end, before this one has finished.
            others.append(None)
            others.append(_cache.build(UNIT))
        return built

    others = []
    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(_cache, "compile_unit", compile_together)
    libraries = {_cache.build(UNIT), others[1]}
    assert set(_cache.entries(UNIT)) == libraries and len(libraries) == 2
    assert add(load(), 2) == 42


def test_any_failure_is_a_build_error(nvcc, monkeypatch):
    monkeypatch.setattr(_compile, "_stage_cuda", lambda *arguments: {}["a header"])
    with pytest.raises(fmha.native.BuildError, match="KeyError"):
        load()


def test_a_user_without_a_home_has_a_cache(monkeypatch):
    monkeypatch.delenv("FMHA_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert _cache.cache_root() == Path(tempfile.gettempdir(), f"fmha-{os.getuid()}")


LATE_WORKER = """
import contextlib, threading, torch
from fmha.native import _streams

if not torch.cuda.is_available():
    torch.cuda.current_stream = lambda device: None
    torch.cuda.stream = contextlib.nullcontext
    _streams._zeros = lambda device: torch.zeros(2, dtype=torch.int32)

def work():
    threading.main_thread().join()
    print(_streams._lasting_zeros(0).tolist())

threading.Thread(target=work).start()
"""


def test_a_worker_gets_its_counters_after_the_main_thread_has_returned():
    command = [sys.executable, "-c", LATE_WORKER]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == "[0, 0]\n", result.stderr


def test_the_key_covers_included_headers(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "source_root", lambda: tmp_path)
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    digests = set()
    for text in "one", "two":
        (tmp_path / "inner.h").write_text(text)
        digests.add(_cache._recipe_digest.__wrapped__(UNIT._replace(source='#include "outer.h"')))
    assert len(digests) == 2


def test_eight_processes_compile_once(nvcc):
    forking = f"import os, fmha\nfor _ in range(3): os.fork()\n{BUILD}\nprint('built')"
    result = subprocess.run(
        [sys.executable, "-c", forking],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert result.stdout.count("built") == 8
    assert len(nvcc.processes()) == 1


def test_a_killed_build_heals(nvcc):
    (nvcc.folder / "stall").touch()
    builder = start_build()
    while not nvcc.processes():
        assert builder.poll() is None
        time.sleep(0.05)
    builder.kill()
    builder.wait()
    (nvcc.folder / "stall").unlink()
    try:
        assert add(load(), 2) == 42  # While the orphaned compiler is still running.
    finally:
        os.kill(nvcc.processes()[0], signal.SIGKILL)
    (scratch,) = _cache.cache_root().glob("*/scratch-*")  # It might be another node's, in use.
    os.utime(scratch, (0, 0))
    _cache.find(UNIT).unlink()
    _cache.build(UNIT)
    assert not scratch.exists()


@pytest.mark.parametrize("keep", [0, 1000])
def test_a_corrupt_entry_heals(nvcc, keep):
    library = _cache.build(UNIT)
    library.write_bytes(library.read_bytes()[:keep])
    assert add(load(), 2) == 42 and len(nvcc.processes()) == 2


def test_a_compile_error_names_its_log(nvcc):
    with pytest.raises(BuildError) as raised:
        load(UNIT._replace(source="#error the broken line"))
    log = re.search(r"the log is (.*\.log)", str(raised.value))[1]
    assert "the broken line" in Path(log).read_text()


def test_an_unwritable_cache_names_the_fix(nvcc, monkeypatch):
    monkeypatch.setenv("FMHA_CACHE_DIR", str(nvcc.path / "below a file"))
    with pytest.raises(BuildError, match="set FMHA_CACHE_DIR"):
        load()


def test_a_compiler_that_hangs_is_killed(nvcc, monkeypatch):
    monkeypatch.setattr(_compile, "_TIMEOUT_SECONDS", 1)
    (nvcc.folder / "stall").touch()
    with pytest.raises(BuildError, match=r"ran past 1 s.*FMHA_DISABLE"):
        load()
    with pytest.raises(ProcessLookupError):
        os.kill(nvcc.processes()[0], 0)
    (nvcc.folder / "stall").unlink()
    assert add(load(), 2) == 42


def test_a_compiler_that_writes_nothing_or_vanishes(nvcc):
    (nvcc.folder / "idle").touch()
    with pytest.raises(BuildError, match="wrote no library"):
        load()
    nvcc.path.unlink()
    with pytest.raises(BuildError, match=r"could not start.*nvcc"):
        load()


def test_a_full_disk_names_the_fix_and_heals(nvcc, monkeypatch):
    def compile_without_space(unit, toolchain, scratch, log):
        return _compile.compile_unit(unit, toolchain, scratch, Path("/dev/full"))

    with monkeypatch.context() as patch:
        patch.setattr(_cache, "compile_unit", compile_without_space)
        with pytest.raises(BuildError, match=r"No space left.*set FMHA_CACHE_DIR"):
            load()
    assert add(load(), 2) == 42


def test_a_cache_that_is_read_only_serves_what_it_has(nvcc):
    def contents():
        return {path: path.stat().st_mtime_ns for path in _cache.cache_root().rglob("*")}

    for lock in _cache.build(UNIT).parent.glob("*.lock"):
        lock.unlink()
    before = contents()  # Permissions would not hold back root, so this checks for any write.
    assert add(load(), 2) == 42 and contents() == before


def test_the_cache_is_private_whatever_the_umask(nvcc):
    before = os.umask(0)
    try:
        library = _cache.build(UNIT)
    finally:
        os.umask(before)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (library, *library.parents[:2])]
    assert modes == [0o755, 0o755, 0o700]


@pytest.mark.parametrize("fault", ["writable by other users", "belongs to another user"])
def test_nothing_is_loaded_from_a_cache_that_others_could_change(nvcc, monkeypatch, fault):
    root = _cache.build(UNIT).parents[1]
    if fault.startswith("writable"):
        root.chmod(0o777)
    elif os.geteuid() == 0:
        os.chown(root, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(BuildError, match=f"{fault}.*set FMHA_CACHE_DIR"):
        load()
    q = torch.empty(1, 512, 2, 64, dtype=torch.bfloat16, device="meta")
    decision = fmha.explain(q, q, q, target=HOPPER)
    assert decision.forward not in (None, fmha.cutlass.FwOp)
    assert fault in decision.candidates[0].reasons[0]


def test_no_path_of_the_users_reaches_the_compiler(nvcc):
    """nvcc would hand it to a shell."""
    _cache.build(UNIT)
    arguments = (nvcc.folder / "arguments").read_text()
    assert "/" not in arguments and re.fullmatch(r"[\w\s=,.+-]+", arguments)


def test_the_cache_serves_without_a_compiler(nvcc):
    _cache.build(UNIT)
    nvcc.remove()
    assert add(load(), 2) == 42
    with pytest.raises(BuildError, match=r"nvcc was not found: install the \[cuda\] extra"):
        load(UNIT._replace(name="other"))


def reasons_on_hopper():
    return fmha.cutlass.FwOp.unavailable_reasons(HOPPER)


def test_what_is_missing_is_the_reason(nvcc, monkeypatch):
    assert reasons_on_hopper() == []
    nvcc.report("11.8.89")
    assert re.search(r"is CUDA 11.8, older than .*\[cuda\] extra", *reasons_on_hopper())
    nvcc.remove()
    monkeypatch.setenv("FMHA_CUTLASS_INCLUDE", str(nvcc.folder))
    compiler, headers = reasons_on_hopper()
    assert "nvcc was not found" in compiler and "pip install --no-deps nvidia-cutlass" in headers


def test_another_op_runs_without_a_compiler(nvcc):
    q = torch.empty(1, 512, 2, 64, dtype=torch.bfloat16, device="meta")
    nvcc.remove()
    decision = fmha.explain(q, q, q, target=HOPPER)
    assert decision.forward not in (None, fmha.cutlass.FwOp)  # Which one depends on the torch.
    assert "nvcc was not found" in " ".join(str(decision).split())  # Lines wrap by the path.


def test_a_gpu_newer_than_the_kernels_that_were_built(nvcc):
    command = "build --target sm90 --backend cutlass --dtype bfloat16 --head-size 64 --no-masks"
    assert main([*command.split(), "--no-dropout", "--forward-only"]) == 0
    nvcc.remove()
    q = torch.empty(1, 512, 2, 64, dtype=torch.bfloat16, device="meta")
    assert fmha.explain(q, q, q, target=HOPPER).forward is fmha.cutlass.FwOp
    newer = dataclasses.replace(parse_target("sm120"), hypothetical=False)
    decision = fmha.explain(q, q, q, target=newer)
    assert decision.forward not in (None, fmha.cutlass.FwOp)
    assert "was not built ahead of time" in decision.candidates[0].reasons[0]


def test_build_command(nvcc, capsys):
    command = "build --target sm90 --backend cutlass --dtype bfloat16 --head-size 40 48 192/128"
    command += " --no-masks"
    assert main([*command.split(), "--no-dropout"]) == 0
    output = capsys.readouterr()
    assert "12 of 12" in output.out and "12/12" in output.err
    nvcc.remove()
    assert main([*command.split(), "--no-dropout"]) == 0
    assert "0 compiled now" in capsys.readouterr().out
    assert main([*command.split(), "--list"]) == 0
    assert capsys.readouterr().out.count("missing") == 10
    assert main(command.split()) == 1
    assert "nvcc was not found" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--head-size 0", "not a positive"),
        ("--head-size 5000", "no native kernel"),
        ("--backend triton", "the native backends are"),
    ],
)
def test_build_refuses_bad_options(options, message, capsys):
    with pytest.raises(SystemExit):
        main(["build", "--target", "sm90", *options.split()])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["problem", "buffers", "decode_problem", "decode_buffers"])
def test_python_reads_the_c_structs_as_a_compiler_does(kind):
    name, struct = f"fmha_{kind}", structs()[f"fmha_{kind}"]
    checks = [f"sizeof({name}) == {ctypes.sizeof(struct)}"] + [
        f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        for field, _ in struct._fields_
    ]
    source = '#include <stddef.h>\n#include "include/fmha_params.h"\n'
    source += '#include "include/fmha_decode_params.h"\n'
    source += "".join(f'_Static_assert({check}, "");\n' for check in checks)
    command = ["g++", "-fsyntax-only", "-x", "c", f"-I{source_root()}", "-"]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_native_code_includes_no_torch_header():
    files = [path for path in source_root().rglob("*") if path.suffix.startswith((".c", ".h"))]
    assert files
    for path in files:
        assert not re.search(r"#\s*include\s*.(torch|ATen|c10)/", path.read_text()), path
