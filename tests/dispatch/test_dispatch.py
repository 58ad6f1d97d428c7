"""Which op runs, and the tools that show and steer that."""

import json
import warnings

import pytest
import torch
from cases import DEVICE
from framework import attention, meta, tensors

import fmha
from fmha._call import plans
from fmha._spec.target import assume_target, parse_target
from fmha.dispatch import _warnings

CUTLASS = (fmha.cutlass.FwOp, fmha.cutlass.BwOp)
PORTABLE = fmha.portable.FwOp, fmha.portable.BwOp
TRITON = fmha.triton.FwOp, fmha.triton.BwOp
FLASH = fmha.flash.FwOp, fmha.flash.BwOp
REFERENCE = fmha.reference.FwOp, fmha.reference.BwOp


def cpu(**options):
    return tensors(device="cpu", dtype=torch.float32, **options)


def ran(*arguments, **options):
    with fmha.record() as report:
        attention(*arguments, **options)
    (entry,) = report
    return entry.decision.forward, entry.decision.backward


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("cpu", {}, PORTABLE),
        ("mps", {}, PORTABLE),
        ("sm75", {}, (fmha.efficient.FwOp, fmha.efficient.BwOp)),
        ("sm75", {"dtype": torch.bfloat16}, PORTABLE),
        ("sm80", {}, CUTLASS),
        ("A100", {}, CUTLASS),
        ("sm120", {}, CUTLASS),
        ("sm80", {"size": 36}, TRITON),
        ("sm130", {}, TRITON),
        ("sm90", {"dtype": torch.float32}, CUTLASS),
        ("sm90", {"dtype": torch.float64}, PORTABLE),
        ("sm90", {"size": 1024}, CUTLASS),
    ],
)
def test_routing_for_any_target(target, options, expected):
    decision = fmha.explain(*meta(grad=True, **options), target=target)
    assert (decision.forward, decision.backward) == expected
    assert {op for op, _ in decision.candidates} == {*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS}


def test_hopper_tries_cutlass_first():
    assert fmha.explain(*meta(), target="sm90").candidates[0].op is fmha.cutlass.FwOp


@pytest.mark.parametrize(
    ("target", "words"),
    [("sm75", "(too old); needs sm80 or newer"), ("sm130", "(too new); needs sm121 or older")],
)
def test_a_gpu_of_another_generation(target, words):
    reasons = dict(fmha.explain(*meta(), target=target).candidates)[fmha.cutlass.FwOp]
    assert reasons == [f"GPU is {target} {words}"]


def test_unknown_target():
    with pytest.raises(ValueError, match="gfx942"):
        fmha.explain(*meta(), target="voodoo")


@pytest.mark.parametrize("grad", [False, True])
def test_explain_agrees_with_the_call(grad):
    inputs = *tensors(grad=grad), fmha.LowerTriangularMask()
    decision = fmha.explain(*inputs)
    assert (decision.forward, decision.backward) == ran(*inputs)
    assert (decision.backward is not None) == grad


def test_explain_gives_every_reason_as_text_and_as_data():
    decision = fmha.explain(*meta(size=320, dtype=torch.float64), target="sm80")
    reasons = dict(decision.candidates)[fmha.triton.FwOp]
    assert len(reasons) == 2 and "float64" in reasons[0] and "320" in reasons[1]
    text = str(decision)
    assert text.startswith("On sm80 (assumed) this runs portableF.")
    assert all(reason in text for reason in reasons) and "blackwell" not in text
    data = json.loads(json.dumps(decision.to_dict()))
    assert (data["forward"], data["backward"]) == ("portableF", None)
    assert {"op": "tritonF", "direction": "forward", "reasons": reasons} in data["candidates"]


def test_an_op_for_other_hardware_is_printed_with_that_reason_alone():
    decision = fmha.explain(*meta(dtype=torch.float64), target="cpu", op="cutlass")
    hardware, dtype = dict(decision.candidates)[fmha.cutlass.FwOp]
    assert hardware in str(decision) and dtype not in str(decision)


def test_explain_reports_copies_and_workspace():
    q, k, v = tensors(heads=(2, 3), device="meta")
    assert not fmha.explain(q, k, v, target="cpu").copies
    swapped = torch.empty(2, 24, 3, 2, 64, device="meta", dtype=q.dtype).transpose(2, 3)
    (copy,) = fmha.explain(q, swapped, v, target="cpu").copies
    assert copy.startswith("key:")
    assert fmha.explain(q, k, v, op="reference").workspace_bytes > 0


def test_a_forced_op_that_cannot_run_lists_its_reasons():
    q = torch.zeros(1, 4, 1, 320, dtype=torch.float64)
    with pytest.raises(ValueError, match=r"(?s)does not support inputs.*tritonF.*float64.*320"):
        attention(q, q, q, op=TRITON)
    with fmha.force("triton"), pytest.raises(ValueError, match=r"forced by fmha\.force"):
        attention(q, q, q)


def test_the_backward_op_is_checked_during_the_forward():
    inputs, op = cpu(), (None, fmha.cutlass_blackwell.BwOp)
    with pytest.raises(ValueError, match=r"(?s)attention_backward.*not in this release"):
        attention(*inputs, op=op)
    with fmha.disable(fmha.portable.BwOp), pytest.raises(NotImplementedError, match="backward"):
        attention(*inputs)
    with torch.no_grad():
        assert ran(*inputs, op=op) == (fmha.portable.FwOp, None)


def test_no_capable_op_lists_every_op():
    with fmha.disable("portable"):
        with pytest.raises(NotImplementedError, match="No operator found") as error:
            attention(*cpu())
        assert fmha.explain(*cpu()).forward is None
    assert all(f"`{op.NAME}` is not supported" in str(error.value) for op in fmha.ALL_FW_OPS)
    assert "disabled by fmha.disable" in str(error.value)


def test_quantized_keys_are_refused_by_ops_that_cannot_read_them():
    packed = torch.zeros(1, 4, 1, 9, dtype=torch.int32)
    with pytest.raises(ValueError, match="key and value are quantized"):
        attention(torch.zeros(1, 4, 1, 64), packed, packed, op="triton")


@pytest.mark.parametrize("op", ["reference", fmha.reference, REFERENCE])
def test_force_and_op_take_a_backend_in_any_form(op):
    assert ran(*cpu(), op=op) == REFERENCE
    with fmha.force(op):
        assert ran(*cpu()) == REFERENCE
    assert ran(*cpu()) == PORTABLE


def test_precedence_of_overrides():
    inputs = cpu()
    with fmha.force(fmha.reference.FwOp):
        assert ran(*inputs) == (fmha.reference.FwOp, fmha.portable.BwOp)
        assert ran(*inputs, op=PORTABLE) == ran(*inputs, op="portable") == PORTABLE
        with fmha.force("referenceB"):
            assert ran(*inputs) == (fmha.portable.FwOp, fmha.reference.BwOp)
        with fmha.force(None):
            assert ran(*inputs) == PORTABLE
    with fmha.disable("portable"):
        assert ran(*inputs, op=PORTABLE) == PORTABLE


def test_an_override_ends_with_an_exception_too():
    with pytest.raises(KeyError), fmha.force("reference"):
        raise KeyError
    assert ran(*cpu()) == PORTABLE
    with pytest.raises(ValueError, match="No backend is called 'nope'"):
        fmha.disable("nope")


def test_record_groups_and_counts():
    with fmha.record() as outer:
        attention(*cpu(rows=8))
        with fmha.record() as inner:
            for lengths in ([8, 16], [4, 4, 16]):
                mask = fmha.BlockDiagonalMask.from_seqlens(lengths, device="cpu")
                attention(*cpu(batch=1), mask)
    attention(*cpu(rows=8))
    assert [entry.count for entry in outer] == [1, 2] and inner.calls == 2
    assert "portableF + portableB on cpu" in str(outer) and "2 x  q [1,24,2,64]" in str(outer)
    assert json.loads(json.dumps(outer.to_dict()))["entries"][1]["count"] == 2


def test_falling_back_on_a_gpu_warns_once(monkeypatch):
    monkeypatch.setattr(plans, "_plans", {})
    monkeypatch.setattr(_warnings, "_warned", set())
    with assume_target(parse_target("sm80")), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        attention(*tensors(device="cpu", dtype=torch.float64), op=PORTABLE)
        assert not caught
        for keys in (8, 9):  # Some of the reasons name the lengths.
            inputs = tensors(rows=3, keys=keys, device="cpu", dtype=torch.float64)
            attention(*inputs, fmha.attn_bias.LowerTriangularFromBottomRightMask())
    (warning,) = caught
    assert "tritonF: dtype is float64" in str(warning.message) and warning.filename == __file__


def test_decisions_are_cached_and_the_cache_is_bounded(monkeypatch):
    asked = []

    class Counting(fmha.portable.FwOp):
        @classmethod
        def problem_reasons(cls, problem, target):
            asked.append(problem.q.shape[1])
            return []

    monkeypatch.setattr(plans, "_CAPACITY", 4)
    plans._plans.clear()
    for rows in (1, 1, 2, 1, 3, 4, 5, 6):
        attention(*cpu(rows=rows), op=Counting)
    assert asked == [1, 2, 3, 4, 5, 6] and len(plans._plans) <= 4


def test_no_cached_decision_outlives_a_change(monkeypatch):
    inputs = cpu()
    attention(*inputs)
    monkeypatch.setattr(fmha.portable.BwOp, "IS_DETERMINISTIC", False)
    attention(*inputs)
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(NotImplementedError, match="not deterministic"):
            attention(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(fmha.portable.FwOp, "SUPPORTED_MAX_K", 32)
    with pytest.raises(NotImplementedError, match="at most 32"):
        attention(*inputs)


@pytest.mark.parametrize("p", [0.0, 0.25])
def test_compare(p):
    q, k, v = tensors(batch=1, heads=(1, 2), kv_heads=(1, 1))
    bias = q.new_zeros(24, 24, requires_grad=True)
    state = torch.get_rng_state()
    result = fmha.compare(q, k.expand_as(q), v.expand_as(q), bias, p, repeats=1)
    assert torch.equal(state, torch.get_rng_state()) and q.grad is None
    rows = {row.backend: row for row in result.measurements}
    for name in ("triton", "portable", "reference"):
        assert list(rows[name].errors) == ["out", "dq", "dk", "dv", "dbias"]
        assert 0 < max(rows[name].errors.values()) < 100 * torch.finfo(q.dtype).eps
        assert rows[name].total_ms > 0 and rows[name].peak_bytes >= 2 * q.nbytes
    assert "peak memory" in str(result) and json.dumps(result.to_dict())


def test_a_record_for_another_card_runs_here_and_answers_for_there():
    inputs = tensors(device="cpu", dtype=torch.float16)
    odd = [x[..., :36] for x in inputs]
    with fmha.record(target="rtx4090") as there, fmha.record() as here:
        results = [attention(*each) for each in (inputs, inputs, odd)]
        torch.compile(attention, backend="aot_eager", fullgraph=True)(*inputs)
    assert torch.equal(results[0], attention(*inputs))
    assert [(x.decision.forward, x.count) for x in here] == [(PORTABLE[0], 3), (PORTABLE[0], 1)]
    assert [x.count for x in there] == [3, 1]
    for entry, each in zip(there, (inputs, odd), strict=True):
        asked = fmha.explain(*each, target="RTX 4090")
        assert (entry.decision.forward, entry.decision.backward) == (asked.forward, asked.backward)
    assert "would run 4" in str(there) and "cutlassF + cutlassB on sm89" in str(there)
    with pytest.raises(ValueError, match="is unknown"), fmha.record(target="rtx1"):
        pass


def test_the_precision_setting_is_part_of_a_decision():
    """Triton's float32 forward of wide heads leads only with TF32."""
    q, chosen = torch.zeros(1, 32, 1, 128, device=DEVICE), []
    before = torch.backends.cuda.matmul.fp32_precision
    try:
        for precision in "ieee", "tf32", "ieee", "tf32":
            torch.backends.cuda.matmul.fp32_precision = precision
            with fmha.disable("cutlass"), fmha.record(None if q.is_cuda else "h100") as report:
                attention(q, q, q)
            chosen += [entry.decision.forward.NAME for entry in report]
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert chosen == ["efficientF", "tritonF"] * 2
