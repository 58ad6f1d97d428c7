"""The C interface: its library, its example, its results and its refusals."""

import ctypes
import functools
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import cases
import oracle
import pytest
import torch
import warps_on_cpu
from cases import DEVICE, qkv, randn
from paths import ROOT

import fmha
from fmha import attn_bias as ab
from fmha._cli import main
from fmha._spec import dropout
from fmha._spec.target import parse_target, target_of
from fmha.backends.cutlass import _c_library
from fmha.backends.cutlass._machine import Machine, Needs
from fmha.backends.cutlass._sm80 import backward as sm80_backward
from fmha.backends.cutlass._sm80 import variants
from fmha.native._compile import BuildScope
from fmha.native._toolchain import find_toolchain, source_root

EXAMPLE = ROOT / "examples/c_interface.c"
OK, INVALID_ARGUMENT, NOT_BUILT, UNSUPPORTED_DEVICE, CUDA_ERROR = range(5)
FORWARD, BACKWARD = range(2)
DTYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
TARGET = target_of(DEVICE) if cases.ON_GPU else parse_target("sm90")

pytestmark = pytest.mark.skipif(
    shutil.which("g++") is None or bool(fmha.cutlass.FwOp.unavailable_reasons(TARGET)),
    reason="needs g++, and on a GPU nvcc and an NVIDIA card from sm80",
)


def _fields(kind, names):
    return [(name, kind) for name in names.split()]


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), *_fields(ctypes.c_int64, "batch row head"))


class Args(ctypes.Structure):
    """Version 1, which every later library must go on accepting."""

    _fields_ = (
        *_fields(ctypes.c_int32, "version dtype batch queries keys heads kv_heads"),
        *_fields(ctypes.c_int32, "key_dim value_dim"),
        ("scale", ctypes.c_float),
        *_fields(Tensor, "q k v"),
        *_fields(ctypes.c_void_p, "out lse"),
        *_fields(ctypes.c_int32, "band window_left window_right sequences"),
        *_fields(ctypes.c_void_p, "query_starts key_starts"),
        *_fields(Tensor, "mask bias"),
        ("bias_dtype", ctypes.c_int32),
        ("dropout", ctypes.c_float),
        ("dropout_seed", ctypes.c_void_p),
        ("grad_out", Tensor),
        *_fields(ctypes.c_void_p, "grad_q grad_k grad_v workspace"),
        ("workspace_bytes", ctypes.c_size_t),
    )


def simulated_source(selection):
    return "".join(unit.source for unit in _c_library.units(TARGET, selection, backward=True))


@functools.cache
def library(dtype=torch.float16, head=64, dropout=False, masks=True):
    """For this GPU, or without one for the simulator."""
    selection = BuildScope([dtype], [(head, head)], dropout, masks)
    if cases.ON_GPU:
        units = _c_library.units(TARGET, selection, backward=True)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "libfmha.so")
            _c_library.link(units, path)
            loaded = ctypes.CDLL(str(path))
    else:
        loaded = ctypes.CDLL(str(warps_on_cpu.build(simulated_source(selection))))
    loaded.fmha_last_error.restype = ctypes.c_char_p
    return loaded


def described(tensor, axes=(0, 1, 2)):
    strides = [0 if tensor.shape[axis] == 1 else tensor.stride(axis) for axis in axes]
    return Tensor(tensor.data_ptr(), *strides)


class Call:
    """Holds the tensors that `args` points to. Inputs are rank 5."""

    def __init__(self, q, k, v, **fields):
        self.inputs = q, k, v
        flat_q, flat_k, flat_v = (x.flatten(2, 3) for x in self.inputs)
        batch, queries, heads, key_dim = flat_q.shape
        _, keys, kv_heads, value_dim = flat_v.shape
        self.grad_out = randn(*q.shape[:-1], value_dim, dtype=q.dtype)
        likes = {"out": self.grad_out, "dq": q, "dk": k, "dv": v}
        self.results = {name: torch.full_like(x, torch.nan) for name, x in likes.items()}
        self.results["lse"] = torch.full((batch, *q.shape[2:4], queries), torch.nan, device=DEVICE)
        addresses = [tensor.data_ptr() for tensor in self.results.values()]
        self.args = Args(
            *(1, DTYPES[q.dtype], batch, queries, keys, heads, kv_heads, key_dim, value_dim),
            *(key_dim**-0.5, *map(described, (flat_q, flat_k, flat_v))),
            grad_out=described(self.grad_out.flatten(2, 3)),
            **dict(zip(["out", "grad_q", "grad_k", "grad_v", "lse"], addresses, strict=True)),
        )
        for name, value in fields.items():
            setattr(self.args, name, value)

    def reserve(self, loaded, direction):
        size = ctypes.c_size_t()
        status = loaded.fmha_workspace_size(ctypes.byref(self.args), direction, ctypes.byref(size))
        assert status == OK, loaded.fmha_last_error()
        self.workspace = torch.full((size.value + 256,), 0xFF, dtype=torch.uint8, device=DEVICE)
        self.args.workspace, self.args.workspace_bytes = self.workspace.data_ptr(), size.value

    def check(self, loaded, bias=None, **options):
        for direction, function in enumerate([loaded.fmha_forward, loaded.fmha_backward]):
            self.reserve(loaded, direction)
            assert function(ctypes.byref(self.args), None) == OK, loaded.fmha_last_error()
            assert loaded.fmha_last_error() == b""
            assert (self.workspace[self.args.workspace_bytes :] == 0xFF).all()
        oracle.assert_accurate(self.results, *self.inputs, bias, self.grad_out, **options)


def half(batch, queries, keys, heads=(2, 2), head=64, value_head=None):
    return qkv(batch, queries, keys, heads, head, value_head, torch.float16)


def test_window_with_grouped_heads_and_a_smaller_head_than_was_built():
    call = Call(*half(2, 70, 150, head=40, value_head=24), band=2, window_left=33, window_right=4)
    call.check(library(), ab.LocalAttentionFromBottomRightMask(33, 4))


def test_packed_sequences():
    bias = ab.BlockDiagonalCausalMask.from_seqlens([33, 0, 1, 140], [20, 9, 0, 150], device=DEVICE)
    starts = {"query_starts": bias.q_seqinfo.seqstart, "key_starts": bias.k_seqinfo.seqstart}
    starts = {name: tensor.data_ptr() for name, tensor in starts.items()}
    call = Call(*half(1, 174, 179), sequences=4, band=1, window_left=-1, **starts)
    call.check(library(), bias)


@pytest.mark.parametrize(
    "shape", [(2, 1, 1, 1), (1, 1, 1, 70), (1, 2, 2, 1), (2, 2, 2, 70)], ids=str
)
def test_broadcast_mask(shape):
    visible = cases.patchwork(*shape, 301).to(DEVICE).contiguous()
    call = Call(*half(2, 70, 301), mask=described(visible.flatten(1, 2), (0, 2, 1)))
    call.check(library(), visible)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_bias_and_a_negative_scale(dtype):
    bias = randn(1, 2, 2, 70, 101, dtype=dtype)
    fields = {"bias": described(bias.flatten(1, 2), (0, 2, 1)), "bias_dtype": DTYPES[dtype]}
    Call(*half(2, 70, 101), scale=-0.25, **fields).check(library(), bias, scale=-0.25)


@pytest.mark.gpu
def test_dropout_draws_the_mask_of_the_python_package():
    q, k, v = half(2, 70, 101)
    factors = cases.reference_factors(q, k, None, 0.25, seed=3)
    torch.manual_seed(3)
    seed = dropout.draw_seed(DEVICE)
    call = Call(q, k, v, dropout=0.25, dropout_seed=seed.data_ptr())
    call.check(library(dropout=True, masks=False), factors=factors)


@pytest.mark.parametrize(
    ("head", "queries", "keys"),
    cases.sized([(64, 4096, 9), (512, 4096, 9), (512, 9, 4096)], [(64, 1024, 9)]),
)
def test_split_backward_takes_the_workspace_of_the_python_package(head, queries, keys):
    q, k, v = half(1, queries, keys, (1, 1), head)
    call = Call(q, k, v)
    call.check(library() if head == 64 else library(head=head, masks=False))
    problem = fmha.Inputs(q, k, v).to_problem()
    machine = Machine.of(TARGET) if cases.ON_GPU else warps_on_cpu.small_machine(TARGET)
    wanted = sm80_backward.divide(problem, variants.variant_for(Needs.of(problem), machine))
    assert 0 <= call.args.workspace_bytes - wanted.workspace_bytes < 4 * 256


BAD_ARGUMENTS = [
    ({"version": 2}, INVALID_ARGUMENT, "version is 2"),
    ({"dtype": 0}, INVALID_ARGUMENT, "dtype is 0"),
    ({"queries": 0}, INVALID_ARGUMENT, "queries is 0"),
    ({"keys": -5}, INVALID_ARGUMENT, "keys is -5"),
    ({"kv_heads": 3}, INVALID_ARGUMENT, "a multiple of kv_heads"),
    ({"key_dim": 20}, INVALID_ARGUMENT, "key_dim is 20"),
    ({"batch": 1 << 28, "queries": 1 << 28}, INVALID_ARGUMENT, "split it"),
    ({"scale": float("nan")}, INVALID_ARGUMENT, "scale is"),
    ({"dropout": 1.5}, INVALID_ARGUMENT, "dropout is 1.5"),
    ({"dropout": 0.5}, INVALID_ARGUMENT, "dropout_seed is null"),
    ({"window_left": 7}, INVALID_ARGUMENT, "set band"),
    ({"sequences": 2}, INVALID_ARGUMENT, "batch is 2"),
    ({"sequences": 2, "batch": 1}, INVALID_ARGUMENT, "query_starts is null"),
    ({"key_starts": 64}, INVALID_ARGUMENT, "sequences is 0"),
    ({"bias": Tensor(64), "bias_dtype": 2}, INVALID_ARGUMENT, "bias_dtype is 2"),
    ({"k": Tensor(None)}, INVALID_ARGUMENT, "k.data is null"),
    ({"v": Tensor(72)}, INVALID_ARGUMENT, "multiple of 16"),
    ({"q": Tensor(64, 0, 12, 0)}, INVALID_ARGUMENT, "q has strides 0, 12 and 0"),
    ({"lse": None}, INVALID_ARGUMENT, "lse is null"),
    ({"grad_k": None}, INVALID_ARGUMENT, "grad_k is null"),
    ({"workspace": None}, INVALID_ARGUMENT, "workspace is null"),
    ({"workspace_bytes": 16}, INVALID_ARGUMENT, "workspace_bytes is 16"),
    ({"dtype": 2}, NOT_BUILT, "no backward for bfloat16"),
    ({"value_dim": 128}, NOT_BUILT, "head size 64/128"),
    ({"dropout": 0.5, "dropout_seed": 64}, NOT_BUILT, "dropout"),
]


@pytest.mark.parametrize(("fields", "status", "words"), BAD_ARGUMENTS, ids=lambda x: str(x)[:30])
def test_bad_arguments_are_refused_before_anything_runs(fields, status, words):
    call = Call(*half(2, 5, 7))
    call.reserve(library(), BACKWARD)
    for name, value in fields.items():
        setattr(call.args, name, value)
    assert library().fmha_backward(ctypes.byref(call.args), None) == status
    assert words in library().fmha_last_error().decode()
    assert all(result.isnan().all() for result in call.results.values())


def test_null_arguments():
    args, size = ctypes.byref(Call(*half(2, 5, 7)).args), ctypes.byref(ctypes.c_size_t())
    assert library().fmha_forward(None, None) == INVALID_ARGUMENT
    assert library().fmha_workspace_size(None, FORWARD, size) == INVALID_ARGUMENT
    assert library().fmha_workspace_size(args, FORWARD, None) == INVALID_ARGUMENT
    assert library().fmha_last_error() == b"bytes is null"


@pytest.mark.gpu
def test_host_memory_is_refused():
    on_host = torch.zeros(1 << 16)
    call = Call(*half(2, 5, 7), out=on_host.data_ptr())
    assert library().fmha_forward(ctypes.byref(call.args), None) == INVALID_ARGUMENT
    assert b"not device memory" in library().fmha_last_error()


@pytest.mark.gpu
def test_replays_from_a_cuda_graph():
    call, graph = Call(*half(1, 4096, 9)), torch.cuda.CUDAGraph()
    call.check(library())
    with torch.cuda.graph(graph):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert library().fmha_forward(ctypes.byref(call.args), stream) == OK
        assert library().fmha_backward(ctypes.byref(call.args), stream) == OK
    call.inputs[0].normal_()
    graph.replay()
    oracle.assert_accurate(call.results, *call.inputs, None, call.grad_out)


def build_library(path, options, capsys):
    if reasons := find_toolchain().reasons:
        pytest.skip(reasons[0])
    assert main(["build", "--c-library", str(path), "--no-dropout", *options.split()]) == 0
    assert f"{path.stat().st_size / 2**20:.1f} MiB" in capsys.readouterr().out
    assert path.with_name("fmha.h").read_text() == (source_root() / "include/fmha.h").read_text()


def test_library_for_another_gpu_exports_four_functions_and_refuses_to_run(tmp_path, capsys):
    path, other = tmp_path / "libfmha.so", "sm80" if TARGET.arch == "sm120" else "sm120"
    options = f"--target {other} --dtype float16 --head-size 64 --no-masks --forward-only"
    build_library(path, options, capsys)
    symbols = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True).split()[2::3]
    assert symbols == ["fmha_backward", "fmha_forward", "fmha_last_error", "fmha_workspace_size"]
    loaded, args = ctypes.CDLL(str(path)), ctypes.byref(Call(*half(2, 5, 7)).args)
    assert loaded.fmha_forward(args, None) == (UNSUPPORTED_DEVICE if cases.ON_GPU else CUDA_ERROR)
    assert loaded.fmha_backward(args, None) == NOT_BUILT


def test_example_is_plain_c(tmp_path):
    if reasons := find_toolchain().reasons:
        pytest.skip(reasons[0])
    flags = ["-Xcompiler=-std=c99,-Wall,-Werror", f"-I{source_root()}/include", "-c"]
    subprocess.run([find_toolchain().compiler, *flags, EXAMPLE], cwd=tmp_path, check=True)


@pytest.mark.gpu
def test_example_runs_as_its_header_says(tmp_path, capsys):
    build_library(tmp_path / "libfmha.so", "--dtype float32 --head-size 64", capsys)
    nvcc, program = find_toolchain().compiler, tmp_path / "c_interface"
    folders = [f"-I{tmp_path}", f"-L{tmp_path}", f"-L{nvcc.resolve().parents[1]}/lib"]
    subprocess.run([nvcc, EXAMPLE, *folders, "-lfmha", "-o", program], check=True)
    environment = {
        **os.environ,
        "LD_LIBRARY_PATH": f"{tmp_path}:{os.getenv('LD_LIBRARY_PATH', '')}",
    }
    output = subprocess.check_output([program], env=environment, text=True)
    print(output)
    assert "All correct." in output


PROBE = """
extern "C" __attribute__((visibility("default"))) void divide(const fmha_args* args, int64_t* to) {
  using namespace fmha::c_api;
  const Variant* variant;
  Device device;
  if (find_kernels(variant, device, *args, FMHA_BACKWARD)) return;
  const Plan plan(*args, FMHA_BACKWARD, *variant, device);
  to[0] = plan.problem.query_splits;
  to[1] = plan.problem.key_splits;
  to[2] = plan.problem.accumulate_dkv;
  to[3] = plan.workspace_bytes;
}
"""


@pytest.mark.skipif(cases.ON_GPU, reason="calls into the planner, which only the simulator allows")
@pytest.mark.parametrize("head", [64, 512])
def test_c_and_python_divide_a_backward_alike(head):
    """Packed sequences are equally long here, since C knows only their mean length."""
    source = simulated_source(BuildScope([torch.float16], [(head, head)], False))
    divide = ctypes.CDLL(str(warps_on_cpu.build(source + PROBE))).divide
    machine = warps_on_cpu.small_machine(TARGET)
    lengths, seen = (1, 100, 640, 5000), set()
    for count, queries, keys, groups, heads, is_packed in itertools.product(
        (1, 3), lengths, lengths, (1, 2), (1, 6), (False, True)
    ):
        batch, each = (1, count) if is_packed else (count, 1)
        q = torch.empty(
            batch, each * queries, groups, heads, head, dtype=torch.float16, device="meta"
        )
        k = q.new_empty(batch, each * keys, groups, 1, head)
        bias = (
            ab.BlockDiagonalMask.from_seqlens([queries] * count, [keys] * count)
            if is_packed
            else None
        )
        problem = fmha.Inputs(q, k, k, bias).to_problem()
        wanted = sm80_backward.divide(problem, variants.variant_for(Needs.of(problem), machine))

        sizes = batch, q.shape[1], k.shape[1], groups * heads, groups, head, head
        args = Args(1, DTYPES[q.dtype], *sizes, 1.0, sequences=count * is_packed)
        found = (ctypes.c_int64 * 4)()
        divide(ctypes.byref(args), found)
        assert found[:3] == list(wanted[:3]), (q.shape, k.shape, is_packed)
        assert 0 <= found[3] - wanted.workspace_bytes < 5 * 256  # C aligns each of its five pieces.
        seen.add((wanted.query_splits > 1, wanted.key_splits > 1))
    assert {(False, False), (True, False)} <= seen and ((False, True) in seen) == (head > 256)
