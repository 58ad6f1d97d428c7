"""The package works once installed, away from the checkout.

Each way builds the launcher, and needs a package index for its build requirements. So only those
that FMHA_TEST_INSTALLS lists run: FMHA_TEST_INSTALLS=wheel,sdist,git. CI lists the wheel.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

import pytest
from paths import ROOT

from fmha.native._toolchain import find_toolchain

NOT_SOURCE = shutil.ignore_patterns(
    ".*", "build", "dist", "*.egg-info", "_cutlass", "*.so", "__pycache__"
)

# One process, since importing torch is most of the cost.
USE = """
import importlib.metadata, json, pathlib, runpy, sys
import fmha, torch
from fmha._cli import main
from fmha.native import _launcher

package = pathlib.Path(fmha.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
files = {file.name for file in importlib.metadata.files("fmha")}
assert {"LICENSE", "THIRD_PARTY_NOTICES.md"} <= files

fmha.integrations.xformers.install(replace=True)
import xformers.ops.tree_attention
assert importlib.metadata.version("xformers") == xformers.__version__

assert main(["bench", "--shape", "1,16,1,16", "--device", "cpu", "--repeats", "1"]) == 0
if sys.argv[1] == "True":
    with fmha.record(target="h100") as report:
        fmha.memory_efficient_attention(*torch.ones(3, 1, 99, 1, 64).half())
    pathlib.Path("record.json").write_text(json.dumps(report.to_dict()))
    assert main(["build", "--from-record", "record.json"]) == 0
sys.argv = ["train_gpt.py", "--steps", "2"]
runpy.run_path("train_gpt.py", run_name="__main__")
"""


def run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def requirement(way, folder):
    if way == "git":
        return f"git+{ROOT.as_uri()}"
    source = shutil.copytree(ROOT, folder / "source", ignore=NOT_SOURCE)
    # Without an option, build makes an sdist and then a wheel from that.
    run(sys.executable, "-m", "build", *["--sdist"] * (way == "sdist"), "--outdir", folder, source)
    shutil.rmtree(source)
    (built,) = folder.glob("*.whl" if way == "wheel" else "*.tar.gz")
    return built


def environment_with_our_dependencies(folder):
    venv.create(folder)
    specs = map(importlib.util.find_spec, ["torch", "pip", "tqdm"])
    (site,) = folder.glob("lib/*/site-packages")
    (site / "outer.pth").write_text("".join(f"{Path(spec.origin).parents[1]}\n" for spec in specs))
    return folder / "bin" / "python"


class Installed(NamedTuple):
    python: Path
    folder: Path

    def run(self, *arguments):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        variables["FMHA_CACHE_DIR"] = str(self.folder / "cache")
        return run(self.python, *arguments, cwd=self.folder, env=variables)


# The libraries of the README's table. A program is its two parts, with the table's change between.
HEADS = "q = torch.ones(1, 8, 2, 64)"
PROGRAMS = {
    "xFormers": (
        f"import xformers.ops; {HEADS}",
        "xformers.ops.memory_efficient_attention(q, q, q)",
    ),
    "FlashAttention": (f"import flash_attn; {HEADS}", "flash_attn.flash_attn_func(q, q, q)"),
    "SDPA": (
        f"model = torch.nn.MultiheadAttention(64, 1); {HEADS}[0]",
        "model(q, q, q, need_weights=False)",
    ),
    "FlexAttention": (HEADS, "flex_attention(q, q, q)"),
    "transformers": (
        "import transformers as t; model = t.GPT2Model(t.GPT2Config(n_layer=1, vocab_size=9))",
        "model(torch.tensor([[1, 2, 3]]))",
    ),
    "diffusers": (
        "import diffusers; model = diffusers.AutoencoderKL()",
        "model.encode(torch.ones(1, 3, 8, 8))",
    ),
}


def check_the_readmes_table(installed):
    table = (ROOT / "README.md").read_text().partition("| You use |")[2].partition("\n\n")[0]
    rows = [line.split("|")[1:3] for line in table.splitlines()[2:]]
    assert len(rows) == len(PROGRAMS)
    for (library, (before, after)), (used, change) in zip(PROGRAMS.items(), rows, strict=True):
        assert library in used
        steps = re.findall("`(.*?)`", change)
        command = steps.pop().split()[1:] if steps[0].startswith("python ") else ["train.py"]
        counted = f"with fmha.record() as report: {after}", "print(report.calls)"
        lines = "import torch, fmha", before, *steps, *counted
        (installed.folder / "train.py").write_text("\n".join(lines))
        assert installed.run(*command).split()[-1] == "1", library


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_install(way, tmp_path):
    if way not in os.environ.get("FMHA_TEST_INSTALLS", "").split(","):
        pytest.skip(f"set FMHA_TEST_INSTALLS={way}")
    installed = Installed(environment_with_our_dependencies(tmp_path / "venv"), tmp_path)
    install = ["install", "--no-deps", "--ignore-installed", "--no-cache-dir", "--no-compile"]
    installed.run("-m", "pip", *install, requirement(way, tmp_path))
    shutil.copy(ROOT / "examples" / "train_gpt.py", tmp_path)
    has_compiler = not find_toolchain().reasons
    assert "loss" in installed.run("-c", USE, has_compiler)
    assert any((tmp_path / "cache").rglob("*.so")) == has_compiler
    check_the_readmes_table(installed)
