"""What the registry's tests cannot know about the ck backend: its code, launches and limits."""

import itertools
import math
import os
import re
import subprocess
import sys

import cases
import hip
import hip_stand_in
import oracle
import paths
import pytest
import torch
from cases import CAUSAL

import fmha
from fmha import attn_bias as ab
from fmha._spec.target import parse_target
from fmha.backends.ck import _backward, _variants
from fmha.backends.ck._variants import Variant
from fmha.native import _cache
from fmha.native._compile import BuildScope

OP = fmha.MemoryEfficientAttentionCkOp


@pytest.fixture
def toolchain():
    if torch.cuda.is_available():
        pytest.skip("needs a machine without a GPU, to stand in for one")
    hip.require_hipcc(uses_ck=True)


@pytest.fixture
def gpu(toolchain):
    with hip_stand_in.gpu() as card:
        yield card


def qkv(batch=2, queries=150, keys=200, heads=(2,), head=64, dtype=torch.float16):
    return cases.qkv(batch, queries, keys, heads, head, dtype=dtype)


@pytest.mark.parametrize(
    ("arch", "direction", "dtype"),
    [("gfx942", "backward", torch.bfloat16), ("gfx90a", "forward", torch.float16)],
)
def test_an_instance_compiles_to_matrix_code_and_launches(toolchain, arch, direction, dtype):
    unit = _variants.unit(Variant.serving(dtype, 64, False, False), direction, arch)
    library = _cache.build(unit)
    assert list(hip.code_objects(library)) == [arch]
    for usage in hip.usage(library).values():
        assert usage.spilled_registers == usage.scratch_bytes == 0
        assert usage.shared_bytes <= parse_target(arch).shared_memory
    code = hip.disassemble(library)
    assert "v_mfma" in code and "buffer_load_dwordx4" in code
    assert "buffer_load_ushort" not in code
    with hip_stand_in.gpu(arch, compiled=[unit]):
        cases.check(OP, *qkv(dtype=dtype), CAUSAL)


@pytest.mark.parametrize(
    "selection",
    [
        "bias_class or grouped_heads or head_sizes or trainable_bias",
        "strided or window_edges or minus_infinity or lowest or in_place or statistics",
    ],
)
def test_the_tests_of_every_op_pass_on_the_stand_in(toolchain, selection):
    files = ["test_ops.py", "test_ops_field_cases.py", "test_ops_dropout.py"]
    options = ["-q", "-x", "-p", "hip_stand_in", "-p", "no:cacheprovider"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "-k", f"ckF and ({selection})", *files],
        cwd=paths.TESTS / "ops",
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert int(re.search(r"(\d+) passed", result.stdout)[1]) >= 20, result.stdout


def test_the_arguments_of_a_forward_block(gpu):
    q, k, v = qkv(1, 140, 600, heads=(2, 3), head=40)
    q = q.transpose(2, 3).contiguous().transpose(2, 3)
    bias = ab.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(
        [10, 130], 300, [7, 290], 20, 5
    )
    out = fmha.memory_efficient_attention(q, k, v, bias, scale=0.5, op=OP)

    (launch,) = gpu.launches
    assert (launch.stage, launch.grid, launch.threads) == ("Forward", (6, 2, 2), 256)
    assert len(launch.blocks) == 6 * (1 + 2)  # The short sequence's second tile leaves early.
    block = launch.blocks[5, 0, 1]  # The first 140 keys of its sequence lie behind every window.
    expected = {
        "q_ptr": q[0, 10, 1, 2].data_ptr(),
        "k_ptr": k[0, 440, 1].data_ptr(),
        "v_ptr": v[0, 440, 1].data_ptr(),
        "o_ptr": out[0, 10, 1, 2].data_ptr(),
        **{"stride_q": 240, "stride_k": 80, "stride_v": 80, "stride_o": 240},
        **{"seqlen_q": 130, "seqlen_k": 150, "hdim_q": 40, "hdim_v": 40, "num_head_q": 6},
        **{"window_size_left": 20, "window_size_right": 5, "mask_type": 2},
        "scale_s": pytest.approx(0.5 * math.log2(math.e)),
    }
    assert {name: block[name] for name in expected} == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_grids_and_workspace_of_a_backward(gpu, dtype, monkeypatch):
    q, k, v = qkv(dtype=dtype)
    bias = cases.randn(150, 200, dtype=dtype)
    sizes, measure = [], _backward.workspace_bytes
    monkeypatch.setattr(
        _backward, "workspace_bytes", lambda x: sizes.append(measure(x)) or sizes[-1]
    )
    cases.check(OP, q, k, v, bias)

    rows, main = gpu.launches[1:3]
    assert (rows.stage, rows.grid, rows.threads) == ("RowPass", (3, 2, 2), 64)
    assert (main.stage, main.grid, main.threads) == ("Backward", (4, 2, 2), 256)
    # The workspace starts with the first of these and ends with the unwanted gradient of the bias.
    start = main.blocks[0, 0, 0]["do_ptr" if dtype == torch.bfloat16 else "d_ptr"]
    assert main.blocks[0, 1, 1]["dbias_ptr"] + 200 * dtype.itemsize - start == sizes[-1]


@pytest.mark.parametrize("name", ["batched", "packed", "bias"])
def test_the_backward_repeats_the_dropout_of_the_forward(gpu, name):
    bias = {
        "batched": CAUSAL,
        "packed": ab.BlockDiagonalMask.from_seqlens([100, 0, 50], [30, 70, 100]),
        "bias": cases.randn(1, 2, 2, 150, 200, dtype=torch.float16).requires_grad_(),
    }[name]
    q, k, v = qkv(1, heads=(2, 2))
    one_hot = torch.eye(200).view(1, 200, 1, 1, 200).expand(1, 200, 2, 1, 200).half()
    torch.manual_seed(3)
    with torch.no_grad():
        mask = None if name == "bias" else bias
        kept = fmha.memory_efficient_attention(q * 0, k, one_hot, mask, 0.3, op=OP) != 0
    factors = kept.movedim(1, -2).double() / (1 - 77 / 256)

    grad_out = torch.randn_like(q)
    torch.manual_seed(3)
    results = cases.run(OP, q, k, v, bias, grad_out, p=0.3)
    oracle.assert_accurate(results, q, k, v, bias, grad_out, factors=factors)


@pytest.mark.parametrize("low", [-1e9, -1e30, torch.finfo(torch.bfloat16).min])
def test_swamped_rows_share_their_gradient_among_the_visible_keys(gpu, low):
    q, k, v = qkv(1, 20, 20, dtype=torch.bfloat16)
    bias = torch.zeros(20, dtype=torch.bfloat16)
    bias[:6], bias[2] = low, -torch.inf
    grad_out = torch.randn_like(q)
    grad_out[:, 6:] = 0
    results = cases.run(OP, q, k, v, CAUSAL.add_bias(bias), grad_out)
    weights = (torch.ones(6, 20).tril() * (bias == bias[0])).float()
    weights /= weights.sum(1, keepdim=True)
    expected = torch.einsum("mn,bmhk->bnhk", weights, grad_out[:, :6].float())
    assert all(x.isfinite().all() for x in results.values())
    torch.testing.assert_close(results["dv"].float(), expected, atol=0.02, rtol=0.02)


def test_a_failed_launch_raises(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "execute", None)
    with pytest.raises(RuntimeError, match="launching a kernel: the stand-in refused"):
        fmha.memory_efficient_attention(*qkv(), op=OP)


@pytest.mark.parametrize("op", OP, ids=lambda op: op.NAME)
@pytest.mark.parametrize("arch", _variants.ARCHITECTURES)
def test_the_build_command_covers_every_instance(op, arch):
    dtypes = list(op.SUPPORTED_DTYPES)
    everything = BuildScope(dtypes, None, dropout=True, masks=True)
    calls = itertools.product(dtypes, range(8, 257, 8), (False, True), (False, True))
    wanted = {_variants.unit(Variant.serving(*call), op._DIRECTION, arch) for call in calls}
    assert set(op._native_units(parse_target(arch), everything)) == wanted


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


SMALL = meta(2, 64, 4, 64)


@pytest.mark.parametrize(
    ("q", "options", "reason"),
    [
        (meta(2, 64, 4, 36), {}, "head size is 36; needs a multiple of 8"),
        (meta(2, 64, 4, 264), {}, "needs at most 256"),
        (meta(2, 64, 4, 64, dtype=torch.float32), {}, "dtype is float32"),
        (meta(65536, 4, 1, 64), {}, "65536 sequences"),
        (meta(1, 4, 65536, 64), {}, "65536 heads"),
        (meta(1, 1 << 18, 32, 128), {}, "the queries of one sequence span"),
        (meta(1, 1 << 15, 1, 64), {"attn_bias": meta(1 << 15, 1 << 15)}, "the bias rows"),
        (SMALL, {"scale": 0.0}, "needs a positive one"),
        (SMALL, {"p": 0.01}, "multiple of 1/256"),
        (SMALL, {"p": 1.0}, "below 1"),
        (SMALL, {"attn_bias": meta(64, 64, dtype=torch.float32)}, "the bias is float32"),
        (SMALL, {"attn_bias": meta(1, 4, 64, 64)}, "the trainable bias is broadcast"),
    ],
)
def test_what_ck_cannot_do_is_a_reason(q, options, reason):
    decision = fmha.explain(q, q, q, **options, target="gfx942")
    assert decision.backward not in (None, fmha.ck.BwOp)
    assert any(reason in why for op, reasons in decision.candidates if op in OP for why in reasons)
