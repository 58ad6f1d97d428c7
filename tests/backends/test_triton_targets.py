"""Every Triton kernel compiles for GPUs of both vendors, within their shared memory."""

import os
import subprocess
import sys

import cross_compile
import pytest

pytest.importorskip("triton")

# Of the NVIDIA cards that share a table of tiles, the one with the least shared memory.
NVIDIA = ["sm86", "sm90"]


def compile_for(arch, *sources):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, cross_compile.__file__, arch, *sources]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("arch", cross_compile.AMD)
def test_a_sample_of_each_kernel_compiles_and_fits(arch):
    compile_for(arch, *cross_compile.SOURCES)


@pytest.mark.parametrize("arch", [*cross_compile.AMD, *NVIDIA])
def test_every_row_of_the_attention_tiles_compiles_and_fits(arch):
    compile_for(arch, "compile_attention:kernels_of_every_row")


@pytest.mark.parametrize("arch", ["gfx942", "sm90"])
def test_score_functions_compile_and_fit(arch):
    compile_for(arch, "compile_attention:functions", "compile_splitk:functions")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100", *NVIDIA])
def test_forward_mode_compiles_and_fits(arch):
    compile_for(arch, "compile_attention:tangents")
