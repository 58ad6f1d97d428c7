"""``python -m fmha selftest`` and ``bench``."""

import json

import float8
import pytest
import torch

import fmha
from fmha._cli import _checks, main
from fmha.dispatch import _registry


class Faulty(fmha.portable.FwOp):
    NAME = "faultyF"

    @classmethod
    def run(cls, problem, needs_gradient):
        if problem.mask.layout is not None:
            raise RuntimeError("an illegal memory access")
        return super().run(problem._replace(scale=problem.scale * 1.1), needs_gradient)


@pytest.fixture
def faulty():
    fmha.register(Faulty, name="faulty", automatic=False)
    yield
    fmha.unregister("faulty")


def test_selftest_passes(capsys):
    state = torch.get_rng_state()
    assert main(["selftest", "--backend", "portable", "--json"]) == 0
    assert torch.equal(torch.get_rng_state(), state)
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert [check["status"] for check in checks] == ["passed"] * len(_checks.CASES)
    assert "out, dq, dk, dv, dbias" in [check["detail"] for check in checks]


@pytest.mark.parametrize(("factor", "status"), [(1, "passed"), (1.1, "FAILED")])
def test_selftest_holds_an_fp8_op_to_its_own_tolerance(factor, status):
    class Scaled(float8.StandIn):
        @classmethod
        def run(cls, problem, needs_gradient):
            out, lse = super().run(problem, needs_gradient)
            return factor * out, lse

    backend, cpu = _registry.Backend("scaled", Scaled, None), torch.device("cpu")
    for case in _checks.CASES:
        if case.name in ("causal", "float8"):
            assert _checks.check(backend, case, cpu).status == status


def test_selftest_reports_wrong_results_and_errors(faulty, capsys):
    assert main(["selftest", "--backend", "faulty"]) == 1
    report = capsys.readouterr().out
    assert torch.__version__ in report and f"0 passed, {len(_checks.CASES)} failed" in report
    assert "out errs by" in report and "RuntimeError: an illegal memory access" in report


@pytest.mark.parametrize("mask", ["--keys 9 --value-size 8", "--window 5 --documents 20,12"])
def test_bench_on_a_shape(mask, tmp_path, capsys):
    options = f"--shape 1,32,4,16 --kv-heads 2 {mask} --backend portable --repeats 1 --device cpu"
    files = ["--json", str(tmp_path / "speed.json"), "--plot", str(tmp_path / "speed.svg")]
    assert main(["bench", *options.split(), *files]) == 0
    assert "x SDPA" in capsys.readouterr().out
    (row,) = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert list(row["figures"]) == ["fmha", "portable", "SDPA"]
    assert all(len(figures["times"]) == 2 for figures in row["figures"].values())
    assert "<svg" in (tmp_path / "speed.svg").read_text()


def test_bench_does_not_time_a_wrong_result(faulty, capsys):
    options = "--shape 1,32,1,16 --backend faulty --repeats 1 --device cpu"
    assert main(["bench", *options.split()]) == 1
    assert "WRONG RESULT" in capsys.readouterr().out


@pytest.mark.gpu
def test_bench_on_a_standard_row(capsys):
    assert main(["bench", "--rows", "sdxl-cross77", "--backend", "flash", "--repeats", "1"]) == 0
    report = capsys.readouterr().out
    assert report.count("x SDPA") == 4 and "bar" not in report


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("bench --shape 1,8,4", "four positive sizes"),
        ("bench --shape 1,8,4,8 --kv-heads 3", "must divide"),
        ("bench --shape 1,8,4,8 --documents 3,3", "add up to 6"),
        ("bench --shape 1,8,4,8 --causal --keys 9", "must be M"),
        ("bench --shape 1,8,4,8 --rows plain", "not both"),
        ("bench --causal", "give --shape too"),
        ("bench --device cpu", "need a GPU"),
        ("selftest --device tpu", "this machine has cpu"),
        ("selftest --backend flesh", "there are"),
        ("selftest --backend flash --device cpu", "needs an NVIDIA GPU"),
        ("run", "give a script"),
    ],
)
def test_usage_errors(command, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert words in capsys.readouterr().err
