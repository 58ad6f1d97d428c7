"""The mma.sync kernels in each target's configuration: compiled, simulated, and run on any GPU."""

import functools
import re
import shutil

import cases
import pytest
import torch
import warps_on_cpu
from cases import CAUSAL, check, check_with_dropout, packed, qkv, randn

import fmha
from fmha import attn_bias as ab
from fmha._spec.target import parse_target, target_of
from fmha.backends._native_training import ScoreKind
from fmha.backends.cutlass import _bias_grad
from fmha.backends.cutlass._families import MMA_SYNC
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm80 import tuning
from fmha.backends.cutlass._sm80.variants import Variant
from fmha.native import _cache
from fmha.native._source import unit_of
from fmha.native._toolchain import find_toolchain

OP = (fmha.cutlass_sm80.FwOp, fmha.cutlass_sm80.BwOp)
BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
DTYPES = {2: BF16, 4: F32}
BOTTOM_RIGHT = ab.LowerTriangularFromBottomRightMask()

on_gpu = pytest.mark.skipif(OP not in cases.OPS, reason="needs an NVIDIA GPU from sm80, and nvcc")


def machine_of(arch):
    return Machine.of(parse_target(arch))


@functools.cache
def ops_for(arch):
    """With the tiles and atomics of `arch`: on this GPU, or without one on the simulator."""
    if not cases.ON_GPU:
        if shutil.which("g++") is None:
            pytest.skip("needs g++")
        return warps_on_cpu.simulated(arch, MMA_SYNC)
    own, wanted = Machine.of(target_of(cases.DEVICE)), machine_of(arch)
    if OP not in cases.OPS or own.shared_limit < wanted.shared_limit:
        pytest.skip(f"needs an NVIDIA GPU with the shared memory of {arch}, and nvcc")
    machine = own._replace(
        shared_limit=wanted.shared_limit,
        wide_atomics=own.wide_atomics and wanted.wide_atomics,
        has_wgmma=own.has_wgmma and wanted.has_wgmma,
    )
    members = {"_machine": classmethod(lambda cls, target: machine), "_FAMILIES": (MMA_SYNC,)}
    return tuple(type(op)(op.__name__, (op,), members) for op in OP)


def trained(*shape, dtype=BF16):
    return randn(*shape, dtype=dtype).requires_grad_()


def test_every_row_fits_its_targets_shared_memory():
    """The kernels' own static assertions, for every table at once."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    entries = {}
    for arch in "sm86", "sm80", "sm100":
        machine = machine_of(arch)
        for element_bytes, *sizes in tuning.FORWARD[machine.shared_limit]:
            variant = Variant.serving(machine, DTYPES[element_bytes], tuple(sizes))
            own = [*variant.forward_entries(), *variant.backward_entries(deterministic=True)]
            entries |= {repr(entry): entry for entry in own}
        staged, other = ScoreKind.STAGED_BIAS, ScoreKind.ANY_TERMS
        for dtype, size, scores in [(BF16, 32, staged), (BF16, 64, staged), (F32, 64, other)]:
            entry = _bias_grad.entry_for(dtype, size, False, scores, machine)
            entries[repr(entry)] = entry
    warps_on_cpu.check_syntax(unit_of("all", machine, list(entries.values())).source)


@pytest.mark.parametrize(
    ("arch", "dtype", "size", "scores"),
    [
        ("sm80", BF16, 128, ScoreKind.PLAIN),
        ("sm86", F16, 64, ScoreKind.STAGED_BIAS),
        ("sm89", F32, 32, ScoreKind.PLAIN),
        ("sm90", F16, 512, ScoreKind.PLAIN),
        ("sm100", BF16, 32, ScoreKind.PLAIN),
        ("sm120", BF16, 64, ScoreKind.PLAIN),
    ],
    ids=str,
)
def test_compiles_for_each_target(arch, dtype, size, scores):
    if reasons := find_toolchain().reasons:
        pytest.skip(reasons[0])
    machine = machine_of(arch)
    variant = Variant.serving(machine, dtype, (size, size), False, scores)
    entries = [*variant.forward_entries(), *variant.backward_entries(deterministic=False)]
    if scores:
        entries.append(_bias_grad.entry_for(dtype, size, False, scores, machine))
    library = _cache.build(unit_of(f"test-{arch}", machine.arch, entries))
    log = _cache.log_of(library).read_text()
    assert f"for 'sm_{machine.arch}'" in log
    # The main loops are at the limit of registers, and a few spilled words cost nothing measurable.
    assert max(map(int, re.findall(r"(\d+) bytes spill stores", log))) <= 256


@pytest.mark.parametrize("target", ["sm80", "sm86", "sm89", "sm90", "sm100", "sm120"])
@pytest.mark.parametrize(
    ("dtype", "head", "value_head"), [(F32, 64, 64), (F16, 512, 512), (BF16, 1024, 576)], ids=str
)
def test_cutlass_takes_float32_and_wide_heads_on_every_card(target, dtype, head, value_head):
    q, v = (torch.empty(2, 512, 4, n, dtype=dtype, device="meta") for n in (head, value_head))
    decision = fmha.explain(q.requires_grad_(), q, v, CAUSAL, target=target)
    assert (decision.forward, decision.backward) == fmha.MemoryEfficientAttentionCutlassOp


def configurations():
    """Each row for the first target that has it. The simulator gets one of each kind of kernel."""
    if not cases.ON_GPU:
        return [("sm80", BF16, 192, 128), ("sm86", BF16, 768, 768), ("sm90", F32, 64, 64)]
    found = {}
    for arch in "sm86", "sm80", "sm90":
        limit = machine_of(arch).shared_limit
        for row, forward in tuning.FORWARD[limit].items():
            case = (arch, DTYPES[row[0]], *(min(size, 1288) for size in row[1:]))
            found.setdefault((row, forward, tuning.BACKWARD[limit][row]), case)
    return [*found.values(), ("sm120", BF16, 128, 128)]


@pytest.mark.parametrize(("arch", "dtype", "head", "value_head"), configurations(), ids=str)
def test_configuration(arch, dtype, head, value_head):
    """Full heads, then heads that end inside a tile, over ragged sequences."""
    op = ops_for(arch)
    lengths = cases.sized((391, 530), (70, 140))
    check(op, *qkv(1, *lengths, (1, 2), head, value_head, dtype), BOTTOM_RIGHT)
    masked = packed(ab.BlockDiagonalMask, cases.Q_LENGTHS, cases.FEW_KEYS)
    check(op, *masked.inputs(heads=(1,), head=head - 8, value_head=value_head - 24, dtype=dtype))


@pytest.mark.parametrize("arch", cases.sized(["sm86", "sm80", "sm90", "sm100"], ["sm80"]))
@pytest.mark.parametrize("head", cases.sized([32, 64, 128], [64]))
def test_bias_shared_by_a_batch(arch, head):
    queries, keys = cases.sized((391, 536), (135, 200))
    bias = CAUSAL.add_bias(trained(1, 1, queries, keys))
    check(ops_for(arch), *qkv(cases.sized(40, 3), queries, keys, (1,), head, dtype=BF16), bias)


@pytest.mark.parametrize("head", cases.sized([64, 512], [64]))
@pytest.mark.parametrize("dtype", cases.sized([F16, F32], [F16]), ids=str)
def test_every_feature_at_once(dtype, head):
    masked = packed(ab.BlockDiagonalCausalMask, [150, 0, 1, 77])
    q, k, v, base = masked.inputs(heads=(1, 2), head=head, dtype=dtype)
    visible = cases.patchwork(masked.queries, masked.keys).to(cases.DEVICE)
    bias = ab.MaskedBias(visible, trained(1, 1, 2, 1, masked.keys, dtype=dtype), base=base)
    modifiers = {
        "softcap": 3.0,
        "alibi_slopes": torch.tensor([[0.1, 0.01]], device=cases.DEVICE),
        "sinks": trained(1, 2, dtype=F32),
    }
    check_with_dropout(ops_for("sm86"), q, k, v, bias, 0.2, mask=base, **modifiers)


@pytest.mark.parametrize(
    ("arch", "dtype", "head"), [("sm86", BF16, 520), ("sm90", F32, 64)], ids=str
)
@pytest.mark.parametrize("few", ["queries", "keys"])
def test_one_head_is_split_to_fill_the_card(arch, dtype, head, few):
    lengths = (cases.sized(77, 9), cases.sized(9000, 1030))
    queries, keys = lengths if few == "queries" else reversed(lengths)
    check(ops_for(arch), *qkv(1, queries, keys, (1,), head, dtype=dtype))


@on_gpu
@pytest.mark.parametrize(("head", "dtype"), [(128, BF16), (512, F16), (64, F32)], ids=str)
def test_deterministic_backward_under_contention(head, dtype, deterministic):
    q, k, v = qkv(2, 1500, 1500, (3, 2), head, dtype=dtype)
    grad_out = torch.randn_like(q)
    first = check(OP, q, k, v, CAUSAL, grad_out=grad_out)
    for _ in range(10):
        again = cases.run(OP, q, k, v, CAUSAL, grad_out)
        assert all(torch.equal(again[name], first[name]) for name in again)


@on_gpu
def test_float32_stays_accurate_over_long_sums():
    """Positive values, so that truncation in the tensor cores would add up and not cancel."""
    q, k, v = qkv(1, 300, 16384, (1,), 64, dtype=F32)
    check(OP, q, k, v.abs())


def reported_workspace(op, q, k, v, target=None):
    """Of the backward."""
    problem = fmha.Inputs(q.requires_grad_(), k, v).to_problem()
    target = parse_target(target) if target else target_of(q.device)
    return op[1].resources(problem, target).workspace_bytes


@pytest.mark.parametrize("head", [64, 256, 512, 1024])
@pytest.mark.parametrize("target", ["sm80", "sm86", "sm90"])
def test_workspace_does_not_grow_with_the_keys(head, target):
    def workspace(keys):
        q, k = (torch.empty(1, n, 1, head, dtype=F16, device="meta") for n in (16384, keys))
        return reported_workspace(OP, q, k, k, target)

    assert workspace(16384) == workspace(163840) <= 16384 * (4 * head + 16)
    # Few keys are shared by several blocks, whose sums take at most a tile for each.
    tiles = parse_target(target).multiprocessors * 128 * 2 * head * 4
    assert all(workspace(keys) <= workspace(16384) + tiles for keys in (77, 1000, 4000, 8000))


@on_gpu
@pytest.mark.parametrize("op", [OP, fmha.MemoryEfficientAttentionCutlassOp], ids=["sm80", "own"])
@pytest.mark.parametrize(("head", "dtype"), [(64, F16), (512, F16), (64, F32)], ids=str)
@pytest.mark.parametrize(
    ("queries", "keys"), [(2000, 2000), (20000, 20000), (2000, 77), (20000, 77), (77, 20000)]
)
def test_reported_workspace_is_what_the_backward_allocates(op, head, dtype, queries, keys):
    q, k, v = qkv(1, queries, keys, (1,), head, dtype=dtype)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, op=op[0])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    gradients = fmha.memory_efficient_attention_backward(out, out, lse, q, k, v, op=op[1])
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    reported = reported_workspace(op, q, k, v)
    results = sum(gradient.nbytes for gradient in gradients)
    # Where dK and dV are narrowed, that happens after the sums for dQ have been freed.
    assert reported + gradients[0].nbytes <= peak <= reported + results
