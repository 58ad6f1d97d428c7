"""Other libraries' kernels under our rules: what they refuse, and what they may not read."""

import contextlib
import dataclasses
import math

import cases
import hip
import hip_stand_in
import pytest
import torch
from test_wrapped import CUDNN, EFFICIENT, FLASH, HALF, kernels  # noqa: F401

import fmha
from fmha import attn_bias as ab
from fmha._spec.mask import Band, Layout, MaskPart, MaskSpec
from fmha._spec.problem import BackwardInputs, Problem
from fmha._spec.target import parse_target

CK = fmha.ck.FwOp, fmha.ck.BwOp
REFERENCE = fmha.reference.FwOp, fmha.reference.BwOp


@pytest.fixture
def op(request):
    """The pair of ops, with a stand-in for its kernels where there is no GPU."""
    if request.param is not CK:
        request.getfixturevalue("kernels")
    elif not cases.ON_GPU:
        hip.require_hipcc(uses_ck=True)
    stands_in = request.param is CK and not cases.ON_GPU
    with hip_stand_in.gpu() if stands_in else contextlib.nullcontext():
        if not request.param[0].is_available():
            pytest.skip("cannot run on this GPU")
        yield request.param


def each(*ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op[0].NAME, indirect=True)


def refusals(op, target, queries=256, keys=256, sizes=(64, 64), **options):
    shapes = (queries, sizes[0]), (keys, sizes[0]), (keys, sizes[1])
    tensors = (torch.empty(2, n, 4, size, device="meta", **HALF) for n, size in shapes)
    decision = fmha.explain(*tensors, target=target, needs_gradient=True, **options)
    assert decision.forward and decision.backward
    return "; ".join(dict(decision.candidates)[op])


def installed(monkeypatch, arch, version):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    return dataclasses.replace(parse_target(arch), hypothetical=False)


@pytest.mark.parametrize("arch", ["sm90", "sm100", "sm103", "sm110", "sm120"])
def test_cudnn_decodes_only_where_it_is_right(monkeypatch, arch):
    is_affected = arch in ("sm100", "sm103", "sm110")
    assert ("1 query" in refusals(CUDNN[0], arch, queries=1)) == is_affected
    for version in 91900, 92400, 92401, 92500, 92501, 92600:
        target = installed(monkeypatch, arch, version)
        is_wrong = is_affected and version in (91900, 92400, 92500)
        assert bool(refusals(CUDNN[0], target, queries=1)) == is_wrong
        assert not refusals(CUDNN[0], target, queries=2)


@pytest.mark.parametrize(
    ("call", "forward", "backward"),
    [
        ({}, "", ""),
        ({"keys": 1}, "1 key", "1 key"),
        ({"queries": 1, "attn_bias": ab.LowerTriangularMask()}, "1 key", "1 key"),
        ({"queries": 1}, "", "1 query"),
        ({"keys": 64}, "", "odd multiple of 64"),
        ({"keys": 192}, "", "odd multiple of 64"),
        ({"queries": 192, "attn_bias": ab.LowerTriangularMask()}, "", "odd multiple of 64"),
        ({"keys": 200}, "", ""),
        ({"p": 0.1}, "1/16", "1/16"),
    ],
)
def test_what_cudnn_refuses_on_hopper(call, forward, backward):
    for half, words in zip(CUDNN, (forward, backward), strict=True):
        reasons = refusals(half, "sm90", **call)
        assert words in reasons and bool(words) == bool(reasons)


@pytest.mark.parametrize(
    ("sizes", "version", "takes"),
    [
        ((192, 128), 91900, (True, True)),
        ((256, 256), 92200, (False, False)),
        ((256, 256), 92300, (True, True)),
        ((160, 160), 92300, (True, False)),
        ((128, 256), 92300, (True, False)),
    ],
)
def test_cudnns_wide_heads(monkeypatch, sizes, version, takes):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.14.0"))
    hopper, ampere = (installed(monkeypatch, arch, version) for arch in ("sm90", "sm80"))
    assert tuple(not refusals(half, hopper, sizes=sizes) for half in CUDNN) == takes
    assert all("head size" in refusals(half, ampere, sizes=sizes) for half in CUDNN)


def test_cudnn_is_passed_over_when_torch_would_move_its_lse(monkeypatch):
    monkeypatch.setenv("TORCH_CUDNN_SDPA_AVOID_RECOMPILE", "1")
    assert "AVOID_RECOMPILE=1" in refusals(CUDNN[0], installed(monkeypatch, "sm90", 91900))


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "keys"), [(192, 192), (64, 64), (256, 256), (1, 128)])
def test_very_low_scores_train_without_a_compiler(queries, keys):
    q, k, v = cases.qkv(2, queries, keys, (4,), 64, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = -800, 2
    leaves = [x.requires_grad_() for x in (q, k, v)]
    with fmha.disable("cutlass", "decoder"):
        fmha.memory_efficient_attention(*leaves).sum().backward()
    assert all(x.grad.isfinite().all() for x in leaves)


def make_problem(queries, keys, mask):
    q, k, v = cases.qkv(1, queries, keys, (2, 2), 64, **HALF)
    return Problem(q, k[:, :, :, 0], v[:, :, :, 0], mask, 0.125, 0.0, None, q.dtype, False)


def results(op, problem, trains=True):
    """With queries or keys first. The output's gradient is the query."""
    out, lse = op[0].run(problem, trains)
    found = {"out": out[0], "lse": lse[0].movedim(-1, 0)}
    if trains:
        gradients = op[1].run(problem, BackwardInputs(out, lse, problem.q, None, False))
        found |= {name: getattr(gradients, name)[0] for name in ("dq", "dk", "dv")}
    return found


def expected_results(problem, spans, broken=(), trains=True):
    """From the reference, one sequence at a time. `spans` has the sound ones' queries and keys."""
    q, k = problem.q[0], problem.k[0]
    expected = {"out": torch.zeros_like(q), "lse": torch.full_like(q[..., 0], -math.inf).float()}
    if trains:
        expected |= {
            "dq": torch.zeros_like(q),
            "dk": torch.zeros_like(k),
            "dv": torch.zeros_like(k),
        }
    for name in {"out", "lse", "dq"} & set(expected):
        for rows in broken:
            expected[name][slice(*rows)] = math.nan
    for rows, keys in ((slice(*span[:2]), slice(*span[2:])) for span in spans):
        k, v = (x[:, keys].nan_to_num() for x in problem[1:3])
        mask = MaskSpec(band=problem.mask.band)
        alone = problem._replace(q=problem.q[:, rows], k=k, v=v, mask=mask)
        for name, x in results(REFERENCE, alone, trains).items():
            expected[name][keys if name in ("dk", "dv") else rows] = x
    return expected


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=1e-2, equal_nan=True)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda" if cases.ON_GPU else "cpu")


@each(CUDNN, FLASH, EFFICIENT, CK)
def test_keys_past_a_causal_diagonal_may_be_nan(op):
    problem = make_problem(40, 100, MaskSpec(band=Band(None, 0, False)))
    problem.k[:, 40:], problem.v[:, 40:] = math.nan, math.nan
    assert_same(results(op, problem), expected_results(problem, [(0, 40, 0, 100)]))


@each(FLASH, CK)
@pytest.mark.parametrize("kind", [None, MaskPart.PACKED, MaskPart.PADDED])
def test_keys_behind_every_window_may_be_nan(op, kind):
    layout, spans = {
        None: (None, [(0, 48, 0, 300)]),
        MaskPart.PACKED: (
            Layout(kind, int32(0, 24, 48), int32(0, 199, 300), None, 24, 199),
            [(0, 24, 0, 199), (24, 48, 199, 300)],
        ),
        MaskPart.PADDED: (
            Layout(kind, int32(0, 24, 48), int32(0, 150, 300), int32(130, 101), 24, 150),
            [(0, 24, 0, 130), (24, 48, 150, 251)],
        ),
    }[kind]
    problem = make_problem(48, 300, MaskSpec(layout, Band(39, 0, True)))
    for first, last, begin, end in spans:
        behind = slice(begin, end - (last - first) - 39)
        problem.k[:, behind], problem.v[:, behind] = math.nan, math.nan
    trains = kind is None or kind in op[1].SUPPORTED_MASK_PARTS
    assert_same(results(op, problem, trains), expected_results(problem, spans, (), trains))


FIRST, SECOND, LAST = (0, 16, 0, 16), (16, 32, 16, 32), (32, 48, 32, 48)
SOUND = (0, 16, 32, 48)


@each(FLASH, CK)
@pytest.mark.parametrize(
    ("q_start", "k_start", "spans", "broken"),
    [
        ((0, 10, 32, 48), None, [(0, 10, 0, 10), LAST], [(10, 32)]),  # Longer than the bound.
        ((0, 10**9, 32, 48), None, [LAST], [(0, 32)]),
        ((0, 16, -7, 48), None, [FIRST], [(16, 48)]),
        ((0, 16, 32, 49), None, [FIRST, SECOND], [(32, 48)]),
        ((3, 16, 32, 40), None, [(3, 16, 3, 16), SECOND, (32, 40, 32, 40)], []),
        (SOUND, (0, 16, 32, 10**9), [FIRST, SECOND], [(32, 48)]),
        (SOUND, (-1, 16, 32, 48), [SECOND, LAST], [(0, 16)]),
        (SOUND, (0, 10, 32, 44), [(0, 16, 0, 10), (32, 48, 32, 44)], [(16, 32)]),
    ],
)
def test_rewritten_offsets_spoil_only_their_own_sequence(op, q_start, k_start, spans, broken):
    q_start = int32(*q_start)
    k_start = q_start if k_start is None else int32(*k_start)
    problem = make_problem(
        48, 48, MaskSpec(Layout(MaskPart.PACKED, q_start, k_start, None, 16, 16))
    )
    assert_same(results(op, problem), expected_results(problem, spans, broken))


@each(FLASH, CK)
@pytest.mark.parametrize("kind", [MaskPart.PADDED, MaskPart.GAPPY])
@pytest.mark.parametrize(
    ("start", "length"), [(32, 33), (32, -1), (32, 2**31 - 1), (-4, 8), (90, 8)]
)
def test_a_bad_length_never_reads_a_neighbour(op, kind, start, length):
    layout = Layout(kind, int32(0, 2, 4, 6), int32(0, start, 64, 96), int32(5, length, 32), 2, 32)
    problem = make_problem(6, 96, MaskSpec(layout))
    trains = kind in op[1].SUPPORTED_MASK_PARTS
    expected = expected_results(problem, [(0, 2, 0, 5), (4, 6, 64, 96)], [(2, 4)], trains)
    assert_same(results(op, problem, trains), expected)


@each(CK)
def test_a_bias_keeps_its_columns_when_keys_are_cut_off(op):
    bias = cases.randn(1, 2, 20, 70, **HALF).requires_grad_()
    cases.check(op, *cases.qkv(1, 20, 70, (2,), 64, **HALF), cases.CAUSAL.add_bias(bias))


@each(CK)
@pytest.mark.parametrize("fill", [-1e5, -1e7, -3e7, -1e8, -1e9, 1e9, -1e30])
@pytest.mark.parametrize("spread", [1, 4])
def test_weights_add_up_to_one_under_any_finite_bias(op, fill, spread):
    q, k, v = cases.qkv(1, 64, 64, (2,), 64, dtype=torch.bfloat16)
    found = cases.run(op, q * spread, k * spread, v, q.new_full((64,), fill))
    assert all(x.isfinite().all() for x in found.values())
    assert found["dv"].float().mean().item() == pytest.approx(1, abs=0.01)
