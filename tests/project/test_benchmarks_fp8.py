"""The FP8 suite and the FP8 accuracy command, with a stand-in for FlashAttention-3."""

import dataclasses
import json
import types

import pytest
import torch

from benchmarks import accuracy_fp8, fp8, quantized, timing
from benchmarks.quantized import ON_REQUEST, OURS, PEER, WIDE, Float8Workload
from benchmarks.suite import FORWARD, TRAINING, Options
from benchmarks.workload import Shape

ONCE = Options([PEER], [FORWARD, TRAINING], 1, False)


def fa3_forward(q, k, v, *, q_descale, k_descale, v_descale, is_causal, **options):
    """It asks of its arguments what FA3 does, and is exact."""
    if "window_size_left" in options:
        raise RuntimeError("This build has no local attention.")
    starts = options.get("cu_seqlens_q")
    sequences = [x if starts is None else x.split(starts.diff().tolist()) for x in (q, k, v)]
    scales = q_descale, k_descale, v_descale
    assert all(x.dtype == quantized.FLOAT8 for x in (q, k, v))
    assert all(x.shape == (len(sequences[0]), k.shape[-2]) for x in scales)
    assert all(x.dtype == torch.float32 for x in scales)
    outs = []
    for inputs in zip(*sequences, strict=True):
        wide = (x.float().transpose(0, 1) * s[0, 0] for x, s in zip(inputs, scales, strict=True))
        out = torch.nn.functional.scaled_dot_product_attention(
            *wide, is_causal=is_causal, enable_gqa=True
        )
        outs.append(out.transpose(0, 1).bfloat16())
    return (torch.stack(outs) if starts is None else torch.cat(outs),)


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    monkeypatch.setattr(quantized, "fa3_operators", lambda: types.SimpleNamespace(fwd=fa3_forward))
    monkeypatch.setattr(timing, "device_ms", lambda steps, *_, **__: dict.fromkeys(steps, 1.0))


def shrink(monkeypatch, name):
    row = fp8.ROWS[name]
    shape = dataclasses.replace(
        row.shape,
        batch=min(row.shape.batch, 2),
        queries=256,
        keys=256,
        heads=2,
        kv_heads=2 if row.shape.kv_heads == row.shape.heads else 1,
        window=row.shape.window and 40,
        documents=row.shape.documents and (100, 6, 150),
    )
    monkeypatch.setitem(fp8.ROWS, name, row._replace(shape=shape))


def timed(result):
    assert not any(figures.wrong for figures in result.figures.values())
    return {name for name, figures in result.figures.items() if figures.times}


@pytest.mark.parametrize("name", fp8.ROWS)
def test_a_row_times_everyone_who_can_run_it(monkeypatch, name):
    shrink(monkeypatch, name)
    row, result = fp8.ROWS[name], fp8.measure(name, ONCE, "cpu")
    has_peer = not (row.trains or row.block or row.tile_share or row.shape.window)
    assert timed(result) == {ON_REQUEST, WIDE, *[OURS] * (not row.trains), *[PEER] * has_peer}
    assert (TRAINING in result.figures[ON_REQUEST].times) == row.trains
    assert f"; {ON_REQUEST} ran " in result.description  # A CPU has no FP8 op.


@pytest.mark.parametrize("name", fp8.PAGED_ROWS)
def test_a_paged_row_runs(monkeypatch, name):
    small = dataclasses.replace(fp8.PAGED_ROWS[name], sequences=((9, 150),) * 2, heads=8)
    monkeypatch.setitem(fp8.PAGED_ROWS, name, small)
    assert timed(fp8.measure(name, ONCE, "cpu")) == {OURS, ON_REQUEST, WIDE}


def test_a_result_that_is_a_tenth_too_large_is_not_timed(monkeypatch):
    def faulty(*inputs, **options):
        return (1.1 * fa3_forward(*inputs, **options)[0],)

    shrink(monkeypatch, "fp8-d128-16k")
    monkeypatch.setattr(quantized, "fa3_operators", lambda: types.SimpleNamespace(fwd=faulty))
    figures = fp8.measure("fp8-d128-16k", ONCE, "cpu").figures[PEER]
    assert figures.wrong and not figures.times


@pytest.mark.parametrize("block", [None, 1, 32])
def test_fp8_inputs_are_checked_for_what_they_hold(block):
    wide = Float8Workload(Shape(2, 64, 2, 64), "cpu").allowing(0.1)
    narrow = wide.quantized(block)
    out = quantized.prepare(OURS, narrow).forward()
    assert narrow.error(out) < 0.01 < wide.error(out) < 0.06


@pytest.mark.parametrize(
    ("kind", "error", "is_met"),
    [
        ("normal", 0.05, True),
        ("normal", 0.051, False),
        ("outliers", 0.025, True),
        ("outliers", 0.026, False),
        ("GPT-2", 0.2, True),
        ("GPT-2", float("nan"), False),
    ],
)
def test_the_bars_of_accuracy(kind, error, is_met):
    errors = {name: [0.05] for name in accuracy_fp8.NAMES} | {ON_REQUEST: [error]}
    assert accuracy_fp8.is_met(kind, errors) == is_met


def test_the_accuracy_command_reads_a_model_from_a_folder(monkeypatch, tmp_path):
    transformers = pytest.importorskip("transformers")
    letters = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyz")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=32, n_positions=24, n_embd=64, n_layer=2, n_head=1)
    transformers.GPT2Model(config).save_pretrained(tmp_path)
    monkeypatch.setattr(accuracy_fp8, "_SHAPES", [Shape(1, 64, 2, 64, causal=True)])
    monkeypatch.setattr(accuracy_fp8, "_LONG_SHAPES", [Shape(1, 8, 4, 64, keys=99, kv_heads=2)])
    monkeypatch.setattr(accuracy_fp8, "_WINDOWS", 2)

    assert accuracy_fp8.run(str(tmp_path), tmp_path / "errors.json", "cpu") == 0

    results = json.loads((tmp_path / "errors.json").read_text())
    assert len(results["rows"]) == 6
    assert all(row["errors"][WIDE][0] < row["errors"][PEER][0] < 0.2 for row in results["rows"])
    assert results["perplexity"].keys() == set(accuracy_fp8.NAMES)
