"""The generation example writes what its model learned, as recomputing from scratch does."""

import runpy

from cases import ON_GPU
from paths import ROOT

EXAMPLES = ROOT / "examples"


def test_cached_tokens_equal_recomputed_ones(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = runpy.run_path(str(EXAMPLES / "generate.py"))
    assert example["main"]([]) == 0
    printed = capsys.readouterr().out
    for prompt, rest in example["SENTENCES"].items():
        assert f"[{prompt}]{rest[: example['NEW_TOKENS']]}" in printed
    assert "pages of 16" in printed
    assert ("decoderF" in printed or "triton_splitKF" in printed) == ON_GPU
