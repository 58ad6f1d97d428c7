"""The server example writes what its model learned, and its check notices a faulty server."""

import copy
import importlib
import re

import pytest
import torch
from cases import DEVICE, ON_GPU
from paths import ROOT


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples")
        module = importlib.import_module("generate")
        model = module.learn_by_heart(DEVICE)
        patch.setattr(module, "learn_by_heart", lambda _: copy.deepcopy(model))
        yield module


def test_served_tokens_equal_recomputed_ones(example, capsys):
    assert example.main([]) == 0
    printed = capsys.readouterr().out
    for question, (_, answer) in example.QUESTIONS.items():
        assert f"[{question[1:]}]{answer}\n" in printed
    assert re.search(r"\b(\d{3}) of \1 tokens equal", printed)
    assert f"[1, 1, {example.CHUNK}]" in printed  # A chunk of a prompt, beside two answers.
    assert "pages of 16, shared prefix of 32" in " ".join(printed.split())
    assert ("portableF" in printed) != ON_GPU
    # One step to compile and one to capture: all others are replays.
    assert (f"fmha ran {2 * example.CONFIG.layers} attention calls" in printed) == ON_GPU


def reuses_a_page_too_early(server):
    if len(server.running) > 1:
        server.running[1].pages[2] = server.running[0].pages[2]


def loses_shared_values(server):
    server.engine.cache[:, server.shared_pages[1], 1] = 0


@pytest.mark.parametrize("fault", [None, reuses_a_page_too_early, loses_shared_values])
def test_the_check_allows_the_rounding_of_float16_and_no_fault(example, monkeypatch, fault):
    admit, model = example.Server.admit, example.learn_by_heart(DEVICE).half()
    if fault:
        monkeypatch.setattr(example.Server, "admit", lambda server: (admit(server), fault(server)))
    requests = example.serve(example.Engine(model, DEVICE, torch.float16))
    assert example.check(model, requests, DEVICE, example.TOLERANCE[torch.float16]) == (not fault)
