"""The sparse example learns its bias under a changing mask, and follows torch's attention."""

import importlib

import pytest
import torch
from paths import ROOT


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("train_sparse")


def test_loss_falls_and_follows_sdpa(example, capsys):
    results = example.main(["--attention", "both", "--steps", "8", "--tokens", "768"])
    (ours, model), (theirs, their_model) = results["fmha"], results["sdpa"]
    assert ours.losses[-1] < 0.75 * ours.losses[0]
    # A GPU trains in bfloat16, where a near tie may also choose another block.
    on_gpu = torch.cuda.is_available()
    assert ours.losses == pytest.approx(theirs.losses, rel=2**-6 if on_gpu else 1e-4)
    for block, their_block in zip(model.blocks, their_model.blocks, strict=True):
        grad, expected = block.importance.weight.grad, their_block.importance.weight.grad
        assert grad.any() and (on_gpu or (grad - expected).norm() < 1e-2 * expected.norm())
    printed = " ".join(capsys.readouterr().out.split())
    assert "trainable bias" in printed and "of tiles in use" in printed


def test_the_mask_follows_the_bias_and_never_looks_ahead(example):
    size = example.BLOCK
    importance = torch.tensor([0.0, 3, 1, 2, 9, 9]).repeat_interleave(size).view(1, 1, 1, 1, -1)
    blocks = example.top_k_mask(importance)[0, 0, 0, ::size, ::size]
    assert blocks[5].tolist() == [False, True, False, True, True, True]
    assert not blocks.triu(1).any()
