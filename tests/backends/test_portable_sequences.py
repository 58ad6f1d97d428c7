"""`portable` and `reference` go by a layout's tensors, on each path that they take off the CPU too.

The ops are run directly, so that no check in front of them and no refreshed maximum helps.
"""

import oracle
import pytest
import torch

import fmha
from fmha import attn_bias as ab
from fmha._spec.problem import BackwardInputs
from fmha.backends.portable import _layout
from fmha.backends.reference import _ops as reference

PATHS = ["reference", "exact", "padded", "padded after reading"]


@pytest.fixture(params=PATHS)
def backend(request, monkeypatch):
    """As on a GPU, where nothing raises."""
    take_path(monkeypatch, request.param)
    return fmha.reference if request.param == "reference" else fmha.portable


def take_path(monkeypatch, path):
    monkeypatch.setattr(reference, "check_sequences", lambda *_: None)
    monkeypatch.setattr(_layout, "_is_on_host", lambda _: False)
    monkeypatch.setattr(_layout, "_avoids_host", lambda *_: path == "padded")
    monkeypatch.setattr(_layout, "_PADDING_ALLOWANCE", 0 if path == "exact" else 1000)


def build(kind, device, q_lengths=(3, 4, 2), k_lengths=(9, 12, 5)):
    """Inputs with room for three sequences of 16 keys."""
    if kind == "packed":
        mask = ab.BlockDiagonalMask.from_seqlens(q_lengths, k_lengths, device=device)
    elif kind == "padded":
        mask = ab.BlockDiagonalPaddedKeysMask.from_seqlens(q_lengths, 16, k_lengths, device=device)
    elif kind == "gappy":
        starts = [0, 16, 32, 48]
        mask = ab.BlockDiagonalGappyKeysMask.from_seqlens(
            q_lengths, starts, k_lengths, device=device
        )
    else:
        table = torch.tensor([[4, 1], [0, 5], [3, 2]], dtype=torch.int32, device=device)
        mask = ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens(q_lengths, k_lengths, table, 8)
    keys = sum(k_lengths) if kind == "packed" else 48
    return *(torch.randn(1, n, 2, 16, device=device) for n in (sum(q_lengths), keys, keys)), mask


def problem_of(*inputs):
    return fmha.Inputs(*inputs).to_problem()


def results(backend, problem):
    out, lse = backend.FwOp.run(problem, True)
    saved = BackwardInputs(out, lse, torch.ones_like(out), None, False)
    dq, dk, dv, _ = backend.BwOp.run(problem, saved)
    by_query = {"out": out.squeeze(3), "dq": dq.squeeze(3), "lse": lse.squeeze(2)}
    return by_query | {"dk": dk, "dv": dv}


def assert_matches(found, q, k, v, mask):
    oracle.assert_accurate(found, q, k, v, mask, torch.ones_like(q))


def with_layout(problem, **fields):
    return problem._replace(
        mask=problem.mask._replace(layout=problem.mask.layout._replace(**fields))
    )


@pytest.mark.parametrize("kind", ["packed", "padded", "gappy", "paged"])
def test_sequences_longer_than_the_stated_maxima_are_followed(backend, kind, device):
    inputs = build(kind, device)
    stale = {"max_q": 1} if kind == "padded" else {"max_q": 1, "max_k": 2}
    assert_matches(results(backend, with_layout(problem_of(*inputs), **stale)), *inputs)


# The layout, and the tensor, index and value that break its last sequence.
FAULTS = {
    "negative page": ("paged", "pages", (2, 0), -1),
    "page past the cache": ("paged", "pages", (2, 0), 6),
    "keys past the table": ("paged", "k_len", 2, 17),
    "keys past the slot": ("padded", "k_len", 2, 17),
    "negative length": ("padded", "k_len", 2, -1),
    "negative start": ("gappy", "k_start", 2, -3),
    "keys past the tensor": ("gappy", "k_len", 2, 2**31 - 1),
    "keys that run backwards": ("packed", "k_start", 3, 4),
    "queries past the tensor": ("packed", "q_start", 3, 10),
}


def broken(problem, field, index, value):
    changed = getattr(problem.mask.layout, field).clone()
    changed[index] = value
    return with_layout(problem, **{field: changed})


def assert_only_last_is_nan(found, sound, problem):
    """Against the results of the first two sequences alone."""
    problem = with_layout(problem, q_start=problem.mask.layout.q_start.clamp(max=7))
    expected = results(sound, problem)
    assert not expected["out"][:, 7:].any() and not expected["dq"][:, 7:].any()
    assert expected["lse"][..., 7:].isneginf().all()
    expected["out"][:, 7:] = expected["dq"][:, 7:] = expected["lse"][..., 7:] = torch.nan
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("fault", FAULTS)
def test_off_the_cpu_a_broken_sequence_is_nan_and_harms_no_other(backend, fault, device):
    kind, *change = FAULTS[fault]
    problem = problem_of(*build(kind, device))
    assert_only_last_is_nan(results(backend, broken(problem, *change)), backend, problem)


@pytest.mark.parametrize("outside", [-1, 2**31 - 1])
def test_a_query_boundary_outside_the_tensor_breaks_only_its_neighbours(backend, outside, device):
    problem = problem_of(*build("padded", device))
    found = results(backend, broken(problem, "q_start", 1, outside))["out"]
    assert found[:, :7].isnan().all()
    torch.testing.assert_close(found[:, 7:], results(backend, problem)["out"][:, 7:])


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("ops", [fmha.portable, fmha.reference], ids=["portable", "reference"])
def test_on_the_cpu_a_broken_sequence_is_an_error(ops, fault):
    kind, *change = FAULTS[fault]
    with pytest.raises(ValueError, match=r"sequence 2|block_tables\[2, 0\]"):
        ops.FwOp.run(broken(problem_of(*build(kind, "cpu")), *change), False)


def test_a_large_captured_call_gives_nan_past_the_stated_maximum(monkeypatch, device):
    take_path(monkeypatch, "padded")
    problem = problem_of(*build("gappy", device, k_lengths=(5, 5, 6)))
    monkeypatch.setattr(_layout, "_SMALL_CALL_ROWS", 0)
    found = results(fmha.portable, with_layout(problem, max_k=5))
    assert_only_last_is_nan(found, fmha.portable, problem)


@pytest.mark.parametrize("kind", ["padded window", "packed causal", "window", "causal"])
def test_keys_that_the_band_hides_from_every_query_may_hold_nan(backend, kind, device):
    if kind == "padded window":
        cls, shape = ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask, (72, 768)
        mask = cls.from_seqlens_local([24] * 3, 256, [230, 101, 170], 40, device=device)
    elif kind == "packed causal":
        mask = ab.BlockDiagonalCausalMask.from_seqlens([5, 9, 5], [20, 9, 20], device=device)
        shape = 19, 49
    else:
        window = ab.LowerTriangularFromBottomRightLocalAttentionMask(40)
        mask, shape = window if kind == "window" else ab.LowerTriangularMask(), (24, 200)
    q, k, v = (torch.randn(1, n, 2, 16, device=device) for n in (*shape, shape[1]))
    is_hidden = mask.materialize(shape, device=device).isneginf().all(0)
    k[:, is_hidden] = v[:, is_hidden] = torch.nan
    found = results(backend, problem_of(q, k, v, mask))
    assert_matches(found, q, k, v, mask)
    assert not found["dk"][:, is_hidden].any() and not found["dv"][:, is_hidden].any()


@pytest.mark.gpu
def test_a_small_call_reads_nothing_back(device):
    problem = problem_of(*build("paged", device))
    changed = broken(problem, *FAULTS["negative page"][1:])
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = results(fmha.portable, changed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_only_last_is_nan(found, fmha.portable, problem)


@pytest.mark.parametrize("form", ["fp8", "int4"])
@pytest.mark.parametrize("kind", ["padded", "paged", "window", "ranges"])
def test_the_rows_that_are_read_of_a_quantized_cache(backend, form, kind, device):
    q, k, v, mask = build(kind if kind == "paged" else "padded", device, k_lengths=(9, 12, 9))
    if kind == "window":
        mask = ab.LowerTriangularFromBottomRightLocalAttentionMask(5)
    elif kind == "ranges":
        start = torch.tensor([2, 40]).expand(9, 2)
        mask = ab.KeyRangeMask(start, start + 3, device=device)
    if form == "fp8":
        stored = [fmha.quantize_fp8(x) for x in (k, v)]
        (k, k_words), (v, v_words) = stored
        real = [fmha.dequantize_fp8(*x, dtype=torch.float32) for x in stored]
    else:
        k, v, k_words, v_words = fmha.quantize_int4(k), fmha.quantize_int4(v), None, None
        real = [fmha.dequantize_int4(x, dtype=torch.float32) for x in (k, v)]
    problem = problem_of(q, *real, mask)
    problem = problem._replace(k=k, v=v, k_scale_shift=k_words, v_scale_shift=v_words)
    out, _ = backend.FwOp.run(problem, False)
    oracle.assert_accurate({"out": out.squeeze(3)}, q, *real, mask)
