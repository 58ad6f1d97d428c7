"""The training example learns, and follows the same model on torch's attention."""

import runpy

import pytest
import torch
from paths import ROOT

EXAMPLE = ROOT / "examples" / "train_gpt.py"


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(EXAMPLE))["main"]


def test_loss_falls_and_follows_sdpa(main, capsys):
    results = main(["--attention", "both", "--steps", "12"])
    ours, theirs = results["fmha"].losses, results["sdpa"].losses
    assert ours[-1] < 0.7 * ours[0]
    # A GPU trains in bfloat16.
    assert ours == pytest.approx(theirs, rel=2**-7 if torch.cuda.is_available() else 1e-4)
    assert "causal, packed" in capsys.readouterr().out  # In the dispatch report.


def test_trains_on_a_file_shorter_than_a_batch(main, tmp_path, capsys):
    path = tmp_path / "text.txt"
    path.write_text("One document.\n\nAnother, naïve and\nlonger.\n", encoding="utf-8")
    losses = main(["--text", str(path), "--steps", "3", "--device", "cpu"])["fmha"].losses
    assert losses[-1] < losses[0]
    assert "2 documents" in capsys.readouterr().out


@pytest.mark.parametrize(("content", "message"), [(None, "No such file"), (" \n", "holds no text")])
def test_unusable_file(main, tmp_path, capsys, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_text(content)
    with pytest.raises(SystemExit):
        main(["--text", str(path)])
    assert message in capsys.readouterr().err
