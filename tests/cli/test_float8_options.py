"""The options of ``explain`` and ``build`` that ask for FP8."""

import json

import pytest

from fmha._cli import main


@pytest.mark.parametrize(
    ("options", "forward", "words"),
    [
        ("--dtype float8_e4m3fn --scale-block 128", "cutlass_fp8F", "scaled by block of 128"),
        ("--dtype float8_e4m3fn --page-size 16 --causal", "cutlass_fp8F", "scaled by tensor"),
        ("--dtype float8_e4m3fn --bias fixed", "cutlassF", "are widened to bfloat16"),
        ("--dtype float8_e5m2", "cutlassF", "are widened to bfloat16"),
        ("--precision fp8 --backward", "cutlass_fp8F", "precision fp8"),
        ("--precision fp8 --dropout 0.1", "cutlassF", "not in FP8"),
    ],
)
def test_explain(options, forward, words, capsys):
    assert main(f"explain --target sm90 --json {options}".split()) == 0
    report = capsys.readouterr().out
    assert json.loads(report)["forward"] == forward and words in report


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain --scale-block 64", "scale_block is for a float8 key"),
        ("explain --dtype float8_e4m3fn --scale-block 0", "at least 1"),
        ("explain --dtype float8_e4m3fn --scale-block 16 --page-size 16", "the mask is paged"),
        ("build --list --dtype float8_e4m3fn --target sm80", "nothing to build"),
        ("build --list --dtype float8_e4m3fn --c-library unused.so", "no float8 kernels"),
    ],
)
def test_bad_options(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err


def test_the_dtype_selects_the_fp8_kernels(capsys):
    def names(*options):
        assert main(["build", "--list", "--target", "sm90", "--head-size", "128", *options]) == 0
        return {line.split()[1] for line in capsys.readouterr().out.splitlines()}

    own = names("--dtype", "float8_e4m3fn")
    assert own == names("--dtype", "float8_e4m3fn", "--backend", "cutlass_fp8")
    assert own <= names() and not own & names("--dtype", "bfloat16")
