"""The options of ``explain`` that describe a cache."""

import pytest

from fmha._cli import main

STEP = "explain --target sm90 --shape 3,4,8,64 --kv-heads 2"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--keys 40 --page-size 16", ["[1, 12, 2, 4, 64]", "[1, 144, 2, 1, 64]", "pages of 16"]),
        ("--cache-lengths 9,50,0 --causal", ["[1, 150,", "bottom right, padded, 3 sequences"]),
        ("--query-lengths 4,0,1 --keys 70", ["[1, 5, 2, 4, 64]", "[1, 210,"]),
        ("--cache-lengths 99 --page-size 48 --window 7", ["causal window of 7", "[1, 432,"]),
        ("--keys 64 --page-size 16 --shared-prefix 32", ["shared prefix of 32"]),
        ("--cache-format float8_e5m2", ["float8_e5m2 cache scaled by tensor"]),
        ("--cache-format float8_e4m3fn --cache-scale head", ["e4m3fn cache scaled by head"]),
        ("--cache-format float8_e4m3fnuz --cache-scale row --page-size 2", ["scaled by row"]),
        ("--cache-format fp8 --page-size 2", ["[1, 12, 2, 1, 16]", "packed FP8 cache"]),
        ("--cache-format int4", ["[3, 4, 2, 1, 9]", "int4 cache"]),
        ("--latent-value 48 --page-size 4", ["[1, 12, 2, 1, 48]", "latent value of 48"]),
        ("--page-size 16 --bias bool", ["boolean [1, 2, 4, 12, 48]"]),
    ],
)
def test_the_answer_names_the_cache(options, expected, capsys):
    assert main(f"{STEP} {options}".split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert [text for text in expected if text not in printed] == []


def test_a_value_of_its_own_is_not_called_latent(capsys):
    assert main(f"{STEP} --value-size 48".split()) == 0
    assert "latent value of" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--page-size 0", "--page-size is 0"),
        ("--page-size 4 --window 0", "--window is 0"),
        ("--page-size 4 --shape 0,1,8,64", "at least one sequence"),
        ("--page-size 4 --documents 2,2", "give --query-lengths"),
        ("--cache-lengths 5,6", "has 2 lengths, but --shape has 3"),
        ("--cache-lengths 50 --keys 40", "holds 50, but --keys is 40"),
        ("--query-lengths 1,5,1", "holds 5, but M is 4"),
        (f"--cache-lengths {2**30}", "the limit is"),
        ("--shared-prefix 2", "give --page-size too"),
        ("--shared-prefix 9 --page-size 4", "a sequence has 4 keys"),
        ("--cache-scale row --cache-format fp8", "is for a float8 cache"),
        ("--cache-format int4 --value-size 32", "of one head size"),
        ("--latent-value 65", "from 1 to K, 64"),
        ("--latent-value 8 --value-size 8", "goes with neither"),
    ],
)
def test_bad_options(options, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(f"{STEP} {options}".split())
    assert message in capsys.readouterr().err
