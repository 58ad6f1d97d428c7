"""The command line, the environment variables, and what importing the package costs."""

import json
import os
import shlex
import subprocess
import sys

import pytest
import torch
from paths import ROOT

from fmha._cli import main


def python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )


BENCH = "bench --device cpu --repeats 1 --forward-only --shape"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain --partial --dropout .1", "does not support dropout"),
        (f"explain --keys {10**23}", "too large"),
        (f"explain --shape {10**11},{10**11},8,128", "more than a tensor can hold"),
        (f"explain --shape 1,{4 * 10**9},16,8 --bias fixed", "the scores would be"),
        (f"{BENCH} 99999,99999,9999,128", "give a smaller --shape"),
        (f"{BENCH} 1,16,2,8 --keys {10**17}", "give a smaller --shape"),
        (f"{BENCH} 1,16,2,8 --json .", "a folder"),
        (f"{BENCH} 1,16,2,8 --json {shlex.quote(__file__)}/out.json", "cannot take it"),
        (f"{BENCH} 1,16,2,8 --json /dev/full", "No space left"),
        ("build --target sm80 --c-library .", "a folder"),
    ],
)
def test_what_cannot_run_ends_in_a_message(command, message, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(shlex.split(command))
    assert stopped.value.code in (1, 2) and message in capsys.readouterr().err


def test_running_out_of_memory_ends_in_a_message(monkeypatch, capsys):
    monkeypatch.setattr("fmha._cli.info.gather", lambda target: torch.empty(2**59, device="cpu"))
    with pytest.raises(SystemExit):
        main(["info"])
    assert "out of memory" in capsys.readouterr().err


def test_info(capsys):
    assert main(["info", "--target", "sm80", "--json"]) == 0
    backends = {x["name"]: x for x in json.loads(capsys.readouterr().out)["backends"]}
    tried = [name for name, backend in backends.items() if backend["automatic"]]
    assert (tried[0], tried[-1]) == ("cutlass", "portable")
    assert "sm80" in backends["ck"]["ops"][0]["reasons"][0]
    assert main(["info"]) == 0
    assert "portable ready" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("options", "status", "expected"),
    [
        ("--causal --backward", 0, "runs cutlassF, then cutlassB"),
        ("--shape 1,64,8,320", 0, "head size is 320; needs at most 256"),
        ("--shape 1,64,8,64 --kv-heads 2", 0, "8 heads sharing 2 key/value heads"),
        ("--documents 4000,96 --window 128", 0, "causal window of 128, packed, 2 sequences"),
        ("--bias trainable --causal", 0, "causal, trainable bias [1, 16, 4096, 4096]"),
        ("--mask tiles --bias fixed --window 9", 0, "tiles [1, 16, 4096, 4096], bias [1, 16,"),
        ("--mask ranges --softcap 30 --alibi --sinks", 0, "softcap 30, ALiBi, sinks"),
        ("--dropout 0.1 --deterministic", 0, "dropout 0.1, deterministic"),
        ("--op cutlass_blackwell", 1, "not in this release"),
    ],
)
def test_explain(options, status, expected, capsys):
    command = ["explain", "--target", "sm80", *options.split()]
    assert main(command) == status
    assert expected in capsys.readouterr().out
    assert main([*command, "--json"]) == status
    assert json.loads(capsys.readouterr().out)["target"] == "sm80"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--shape 1,2", "give 3, 4 or 5"),
        ("--shape 1,x,3", "whole number"),
        ("--kv-heads 5", "multiple"),
        ("--documents 1,2", "describes 3 query rows"),
        ("--dropout 2", "from 0 to 1"),
        ("--target voodoo", "unknown"),
        ("--op nope", "No backend is called"),
    ],
)
def test_usage_errors(options, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(["explain", *options.split()])
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_a_bad_variable_is_reported_and_breaks_no_import():
    printed = " ".join(python("-m", "fmha", "info", FMHA_OP="tritan").stdout.split())
    assert "Did you mean 'triton'" in printed and "FMHA_OP" in printed


def test_environment_variables_and_a_light_import():
    program = """
import sys, torch
before = set(sys.modules)
import fmha
q = torch.zeros(1, 4, 2, 8)
for _ in range(3):
    fmha.memory_efficient_attention(q, q, q)
heavy = {"triton", "torch._dynamo", "fmha.native._launcher"} & set(sys.modules) - before
assert not heavy, heavy
with fmha.force(None):
    print(fmha.explain(q, q, q))
"""
    result = python(
        "-c", program, FMHA_OP="reference", FMHA_DISABLE="triton,portable", FMHA_LOG="1"
    )
    assert result.stderr.count("[fmha] referenceF on cpu, forced by FMHA_OP: q [1,4,2,8]") == 1
    assert result.stdout.count("disabled by FMHA_DISABLE") == 2
