"""``run`` with its options, and ``build`` from what a run recorded."""

import json
import os
import subprocess
import sys

import cases
import pytest
import torch

import fmha
from fmha._cli import main
from fmha.native import _load

PROGRAM = """
import os, subprocess, sys
assert "torch" not in sys.modules and sys.was_customized
if sys.argv[1:]:
    import fmha
import torch
from flash_attn import flash_attn_func
q = torch.ones(1, 2, 3, 64)
torch.nn.functional.scaled_dot_product_attention(q, q, q), flash_attn_func(q, q, q)
if not sys.argv[1:]:
    subprocess.run([sys.executable, __file__, "child"], check=True)
"""


def test_the_options_act_in_every_process_once_it_imports_torch(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.was_customized = True")
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    command = [
        "-m",
        "fmha",
        "run",
        "--sdpa",
        "--replace-flash-attn",
        "--record",
        "records",
        "program.py",
    ]
    subprocess.run(
        [sys.executable, *command], cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths}, check=True
    )
    records = [json.loads(x.read_text()) for x in (tmp_path / "records").iterdir()]
    assert [x["calls"] for x in records] == [2, 2]


def a_model():
    q, k, v = (x.requires_grad_() for x in cases.qkv(1, 20, 300, head=64, dtype=torch.half))
    bias = cases.randn(20, 300, dtype=torch.half).requires_grad_()
    for mask in None, bias, bias > 0:
        fmha.memory_efficient_attention(q, k, v, mask).sum().backward()
    fmha.memory_efficient_attention_forward(q[:, :1], k, v)


def listed(capsys, *paths):
    assert main(["build", "--list", "--from-record", *map(str, paths)]) == 0
    return sorted(line.split()[1] for line in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize("target", ["h100", "a100", "gfx942"])
def test_a_build_takes_the_variants_of_a_record(tmp_path, capsys, target):
    with fmha.record(target) as report:
        a_model()
    (tmp_path / "record.json").write_text(json.dumps(report.to_dict()))
    names = listed(capsys, tmp_path / "record.json")
    assert [names] == list(report.to_dict()["kernels"].values()) and names == listed(
        capsys, tmp_path
    )
    assert 0 < len(names) < 20 and not any("dropout" in x for x in names)


@pytest.mark.gpu
def test_those_include_the_ones_that_the_run_loads(monkeypatch):
    """The others serve other lengths."""
    loaded, load = set(), _load.load
    monkeypatch.setattr(
        _load, "load", lambda unit, symbol: loaded.add(unit.name) or load(unit, symbol)
    )
    with fmha.record() as report:
        a_model()
    (names,) = report.to_dict()["kernels"].values()
    assert len(loaded) >= 6 and loaded <= set(names)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[", "is not the JSON"),
        ('{"kernels": {}}', "used no native kernel"),
        ('{"kernels": {"sm90": ["other"]}}', "has no kernel other"),
    ],
)
def test_a_record_that_cannot_be_built(tmp_path, capsys, text, message):
    (tmp_path / "record.json").write_text(text)
    with pytest.raises(SystemExit):
        main(["build", "--from-record", str(tmp_path)])
    assert message in capsys.readouterr().err
