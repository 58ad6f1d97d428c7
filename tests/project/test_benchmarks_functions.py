"""The suite of functions at tiny sizes, with PyTorch's Flex stood in for; and the gallery."""

import dataclasses

import pytest
import torch
from paths import ROOT

import fmha
from benchmarks import functions, gallery, masked, modified, report, timing, variants
from benchmarks.modified import BUILT_IN, DROP_IN, OURS, PEER, WITH_MAX
from benchmarks.suite import FORWARD, TRAINING, Options
from benchmarks.workload import Shape

ONCE = Options([], [FORWARD, TRAINING], 1, False, yardsticks=True)


@pytest.fixture(autouse=True)
def tiny(monkeypatch):
    """PyTorch's Flex has no backward on a CPU."""
    monkeypatch.setattr(modified, "compiled_flex", lambda: fmha.flex_attention)
    monkeypatch.setitem(masked.PEERS, PEER, masked.PEERS["SDPA"])
    monkeypatch.setattr(timing, "device_ms", lambda steps, *_, **__: dict.fromkeys(steps, 1.0))
    monkeypatch.setattr(timing, "peak_mib", lambda *_: 1.0)
    for name, row in functions.ROWS.items():
        groups = 2 if row.shape.kv_heads == row.shape.heads else 1
        length = 48 if row.make is variants.video_window else 64
        shape = Shape(1, length, 2, 16, kv_heads=groups)
        monkeypatch.setitem(functions.ROWS, name, row._replace(shape=shape))
    for name, shape in functions.SHAPES.items():
        monkeypatch.setitem(functions.SHAPES, name, Shape(min(shape.batch, 2), 64, 2, 16))


def timed(result):
    assert not [x.failure for x in result.figures.values() if x.failure]
    return set(result.figures)


@pytest.mark.parametrize("name", functions.SUITE.rows)
def test_a_row_times_its_contenders_and_has_a_bar(name):
    result = functions.measure(name, ONCE, "cpu")
    others = {
        **{"softcap-function": {OURS, BUILT_IN}, "causal-function": {OURS, BUILT_IN}},
        **{"chosen-keys": {OURS}, "first-call": {OURS}, "triangle": {OURS, PEER}},
        "max-scores": {WITH_MAX, BUILT_IN},
    }
    assert timed(result) == others.get(name, {OURS, DROP_IN, PEER})
    assert ("bar" in "".join(report.row_lines(result))) == (name != "max-scores")


def test_a_contender_can_be_run_alone():
    options = dataclasses.replace(ONCE, contenders=[PEER], yardsticks=False)
    assert timed(functions.measure("alibi", options, "cpu")) == {PEER}


@pytest.mark.parametrize("name", ["relative-table-trained", "chosen-keys"])
def test_a_wrong_gradient_of_the_table_is_seen(name):
    workload = functions.ROWS[name].workload("cpu")
    *others, table = modified.prepare(OURS, workload).training()
    assert len(others) == 4
    assert workload.error([*others, table]) < workload.tolerance
    assert workload.error([*others, 1.1 * table]) > workload.tolerance


def test_the_gallery_has_the_code_of_today():
    text = (ROOT / "docs" / "gallery.md").read_text()
    assert text == gallery.page(gallery.times_in(text)), "run python -m benchmarks.gallery"


def test_the_gallery_takes_its_times_from_a_run_and_keeps_them(monkeypatch, tmp_path):
    pytest.importorskip("matplotlib")
    monkeypatch.setattr(variants, "GALLERY", (variants.alibi,))
    run = tmp_path / "run.json"
    setting = {"gpu": "H100", "torch": torch.__version__}
    report.save(run, setting, [functions.measure("alibi", ONCE, "cpu")])
    gallery.main(["--folder", str(tmp_path), "--times", str(run), "--pictures"])
    text = (tmp_path / "gallery.md").read_text()
    assert "| 1.000 / 1.00 | 1.00x / 1.00x |" in text
    assert 0 < (tmp_path / "gallery" / "alibi.png").stat().st_size < 40_000
    gallery.main(["--folder", str(tmp_path)])
    assert (tmp_path / "gallery.md").read_text() == text
