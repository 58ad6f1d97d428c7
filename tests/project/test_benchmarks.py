"""The benchmark harness, apart from its clocks: a wrong result must never get a time."""

import random

import pytest
import torch

import fmha
from benchmarks import (
    adapters,
    blocks,
    contenders,
    cpu_calls,
    drawn,
    host,
    markdown,
    masked,
    masks,
    models,
    report,
    values,
    versus,
)
from benchmarks.__main__ import _select_contenders, main
from benchmarks.contest import run_contest
from benchmarks.suite import FORWARD, TRAINING, Bar, Figures, Options, Result
from benchmarks.workload import Shape, Workload

SHAPES = [
    Shape(2, 40, 2, 16, keys=23, value_size=8, dtype=torch.float32),
    Shape(2, 40, 4, 16, causal=True, kv_heads=2, dtype=torch.float32),
    Shape(1, 40, 4, 16, causal=True, kv_heads=2, window=7, dtype=torch.float32),
    Shape(1, 40, 4, 16, causal=True, kv_heads=2, documents=(9, 1, 30), dtype=torch.float32),
]


@pytest.fixture
def contest():
    def run(shape, name):
        options = Options([name], [FORWARD, TRAINING], 1, False)
        workload = Workload(shape, "cpu")
        return run_contest(workload, [name], options, lambda steps, _: dict.fromkeys(steps, 1.0))[
            name
        ]

    return run


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_right_result_is_timed(contest, shape):
    figures = contest(shape, "reference")
    assert figures.failure is None
    assert set(figures.times) == {FORWARD, TRAINING}


@pytest.mark.parametrize("factor", [1.01, float("nan")])
@pytest.mark.parametrize("spoiled", range(4), ids=["out", "dq", "dk", "dv"])
def test_a_wrong_result_is_not_timed(contest, monkeypatch, spoiled, factor):
    def faulty(workload):
        calls = contenders.prepare("reference", workload)
        results = [x * factor if i == spoiled else x for i, x in enumerate(calls.training())]
        return calls._replace(training=lambda: results)

    monkeypatch.setitem(contenders.PEERS, "faulty", faulty)
    figures = contest(SHAPES[1], "faulty")
    assert figures.wrong
    assert not figures.times


def test_dropout_passes_the_check_unless_it_is_biased():
    workload = Workload(Shape(1, 512, 1, 64, causal=True, dropout=0.1, dtype=torch.float32), "cpu")
    calls = contenders.prepare("SDPA", workload)
    for _ in range(10):
        results = [*map(calls.to_bmhk, calls.training())]
        assert workload.error(results) < workload.tolerance / 2
    assert workload.error([0.9 * x for x in results]) > workload.tolerance


def test_dropout_over_few_rows_is_not_called_wrong():
    workload = Workload(Shape(1, 16, 2, 8, dropout=0.5, dtype=torch.float32), "cpu")
    calls = contenders.prepare("SDPA", workload)
    for _ in range(20):
        assert workload.error([*map(calls.to_bmhk, calls.training())]) < workload.tolerance


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_flops_count_the_visible_scores(shape):
    visible = Workload(shape, "cpu").visible(
        torch.arange(shape.queries)[:, None], torch.arange(shape.keys)
    )
    scores = shape.batch * shape.heads * visible.expand(shape.queries, shape.keys).sum().item()
    assert shape.flops()[FORWARD] == 2 * scores * (shape.size + shape.value_size)


@pytest.mark.parametrize("row", masks.ROWS)
def test_masked_rows_check_every_gradient(row):
    small = masks.ROWS[row]._replace(shape=Shape(2, 256, 2, 16, dtype=torch.float32))
    workload = small._replace(bias_rows=small.bias_rows and min(small.bias_rows, 256)).workload(
        "cpu"
    )
    results = masked.prepare("reference", workload).training()
    assert len(results) == 4 + bool(small.bias_rows)
    assert workload.error(results) < workload.tolerance
    assert workload.error([*results[:-1], results[-1] * 1.01]) > workload.tolerance


@pytest.mark.parametrize("row", values.ROWS)
def test_rows_of_values_differ_from_plain_ones_and_are_checked(row):
    shape = Shape(1, 40, 2, 16, causal=True, dtype=torch.float32)
    workload = values.workload_of(values.ROWS[row], shape, "cpu")
    results = values.prepare("reference", workload).training()
    assert workload.error(results) < workload.tolerance < Workload(shape, "cpu").error(results)


def test_drawn_calls_time_the_default_and_each_backend_that_agrees(device):
    generator = random.Random(0)
    assert len({drawn.draw(generator) for _ in range(50)}) == 50
    call = drawn.Call(Shape(1, 9, 4, 64, True, 20, 2, dtype=torch.float16), trains=True)
    steps = dict(drawn.steps_for(call, device.type))
    assert {"default", "triton"} <= steps.keys() and "portable" not in steps
    assert len(steps["default"]()) == 4


def test_drawn_calls_have_two_bars():
    assert drawn.summary([1.0] * 19 + [1.29]).endswith(": met")
    assert drawn.summary([1.0] * 18 + [1.11] * 2).endswith(": MISSED")
    assert drawn.summary([1.0] * 99 + [1.31]).endswith(": MISSED")


def test_a_bar_may_differ_by_pass_and_limit_memory():
    bar = Bar(1.4, ["peer"], training_speedup=1.6, most_mib=600)
    figures = {
        "ours": Figures({FORWARD: 2.0, TRAINING: 4.0}, peak_mib=512, bar=bar),
        "peer": Figures({FORWARD: 3.0, TRAINING: 6.0}),
    }
    line = list(report.row_lines(Result("row", "", "ms", figures)))[1]
    assert line.endswith("bar 1.40x / 1.60x: MISSED  bar 600 MiB: met")


def test_case_matters_only_where_two_contenders_share_a_name():
    assert _select_contenders(["cudnn", "cuDNN", "fa2"]) == ["cudnn", "cuDNN", "FA2"]


def test_saved_results_are_judged_against_the_best_peer(tmp_path):
    figures = {
        "ours": Figures({FORWARD: 2.0, TRAINING: 4.0}, bar=Bar(1.0, ["slow", "fast", "absent"])),
        "slow": Figures({FORWARD: 8.0, TRAINING: 9.0}),
        "fast": Figures({FORWARD: 1.0, TRAINING: 6.0}),
    }
    report.save(tmp_path / "run.json", {}, [Result("row", "", "ms", figures)])
    _, (result,) = report.load(tmp_path / "run.json")
    assert "0.50x fast / 1.50x fast, bar 1.00x: MISSED" in list(report.row_lines(result))[1]
    *_, line = markdown.table_lines([result], ["ours", "fast", "absent"])
    assert line == "| `row` |  | 2.000 / 4.00 | 1.000 / 6.00 | - | 0.50x / 1.50x |"


ONCE = Options(["SDPA"], [FORWARD, TRAINING], 1, False)
TINY = models.Setting("cpu", torch.float32, 1, 1, 256, 97, "eager", 1, 64, 32)


def assert_judged(result):
    lines = list(report.row_lines(result))
    assert lines[1].split()[0] == "fmha" and lines[1].endswith((": met", ": MISSED")), lines


@pytest.fixture
def host_clock(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr("benchmarks.timing._CALLS_PER_SAMPLE", 2)


@pytest.mark.parametrize("row", host.SUITE.rows)
def test_host_rows_run(host_clock, row):
    result = host.measure(row, ONCE, "cpu")
    assert result.row == row
    assert_judged(result)


@pytest.mark.parametrize("row", adapters.SIZES)
def test_adapter_rows_run(host_clock, monkeypatch, row):
    queries = 1 if "cache" in row else 16
    monkeypatch.setitem(adapters.SIZES, row, (2, queries, 16, 4, 4 if row == "host" else 2, 64))
    monkeypatch.setattr(adapters.timing, "device_ms", adapters.timing.wall_ms)
    figures = adapters.measure(f"adapters-{row}", ONCE, "cpu").figures
    assert len(figures) > 1 and all(x.failure is None and x.times for x in figures.values())


@pytest.mark.parametrize("row", blocks.MODELS)
def test_block_rows_run(monkeypatch, row):
    model = blocks.MODELS[row]
    documents = (9, 7)[: len(model.documents)]
    monkeypatch.setitem(blocks.MODELS, row, blocks.Model(1, 2, 2, 16, documents, model.is_gated))
    monkeypatch.setattr(torch, "compile", lambda _: None)
    figures = blocks.measure(row, ONCE, "cpu").figures
    assert figures["fmha"].times and sum(bool(x.times) for x in figures.values()) > 1
    assert not any(x.wrong for x in figures.values())


def test_no_contender_sees_a_length_of_the_growing_cache_twice(host_clock, monkeypatch):
    lengths = {name: [] for name in versus.FUNCTIONS}
    for name, attend in versus.FUNCTIONS.items():

        def spy(q, k, v, name=name, attend=attend, **options):
            lengths[name].append(k.shape[2])
            return attend(q, k, v, **options)

        monkeypatch.setitem(versus.FUNCTIONS, name, spy)
    host.measure("host-growing", ONCE, "cpu")
    assert lengths["fmha"] == lengths["SDPA"] == list(range(1024, 1031))


@pytest.mark.parametrize("row", models.SUITE.rows)
def test_model_rows_run(monkeypatch, row):
    pytest.importorskip("transformers")
    ran = {}

    def clock(steps, repeats, device):
        for (name, _), step in steps.items():
            with fmha.record() as record:
                step()
            ran[name] = record.calls > 0
        return dict.fromkeys(steps, 1.0)

    monkeypatch.setattr("benchmarks.timing.wall_ms", clock)
    assert_judged(models.measure(row, ONCE, TINY))
    assert ran == {"fmha": True, "SDPA": False}


@pytest.mark.parametrize("row", ["generate-8", "train-padded"])
def test_a_model_that_attends_to_its_padding_is_not_timed(monkeypatch, row):
    transformers = pytest.importorskip("transformers")
    fmha.integrations.transformers.install()
    monkeypatch.setattr(fmha.integrations.transformers, "install", lambda: None)

    def unmasked(module, q, k, v, mask, **options):
        return versus.FUNCTIONS["SDPA"](q, k, v, enable_gqa=True).transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fmha", unmasked)
    figures = models.measure(row, ONCE, TINY).figures["fmha"]
    assert figures.wrong and not figures.times


@pytest.mark.parametrize("factor", [1.1, float("nan")])
def test_a_result_unlike_sdpas_is_not_timed(host_clock, monkeypatch, factor):
    attend = versus.FUNCTIONS["fmha"]
    monkeypatch.setitem(versus.FUNCTIONS, "fmha", lambda *arguments: attend(*arguments) * factor)
    figures = host.measure("host-padding", ONCE, "cpu").figures["fmha"]
    assert figures.wrong and not figures.times


def test_cpu_rows_need_no_gpu(tmp_path):
    assert main(["--rows", "cpu-calls", "--repeats", "1", "--json", str(tmp_path / "a.json")]) == 0
    _, results = report.load(tmp_path / "a.json")
    assert [result.row for result in results] == cpu_calls.SUITE.rows
    for result in results:
        assert_judged(result)
