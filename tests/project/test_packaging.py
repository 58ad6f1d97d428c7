"""The package works once installed, away from the checkout.

Each way builds the launcher, and needs a package index for its build requirements. So only those
that FMHA_TEST_INSTALLS lists run: FMHA_TEST_INSTALLS=wheel,sdist,git.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from paths import ROOT

from fmha.native._toolchain import find_toolchain

NOT_SOURCE = shutil.ignore_patterns(
    ".*", "build", "dist", "*.egg-info", "_cutlass", "*.so", "__pycache__"
)

# One process, since importing torch is most of the cost.
USE = """
import importlib.metadata, pathlib, runpy, sys
import fmha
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
    options = "--target sm90 --backend cutlass --dtype float16 --head-size 64 --forward-only"
    assert main(["build", *options.split(), "--no-dropout"]) == 0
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


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_install(way, tmp_path):
    if way not in os.environ.get("FMHA_TEST_INSTALLS", "").split(","):
        pytest.skip(f"set FMHA_TEST_INSTALLS={way}")
    python = environment_with_our_dependencies(tmp_path / "venv")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    outside = {"cwd": tmp_path, "env": variables | {"FMHA_CACHE_DIR": str(tmp_path / "cache")}}
    install = ["install", "--no-deps", "--ignore-installed", "--no-cache-dir", "--no-compile"]
    run(python, "-m", "pip", *install, requirement(way, tmp_path), **outside)
    shutil.copy(ROOT / "examples" / "train_gpt.py", tmp_path)
    has_compiler = not find_toolchain().reasons
    assert "loss" in run(python, "-c", USE, has_compiler, **outside)
    assert any((tmp_path / "cache").rglob("*.so")) == has_compiler
