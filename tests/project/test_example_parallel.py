"""Under torchrun, the example has the losses that it has in one process."""

import os
import re
import runpy
import subprocess
import sys

import pytest
import torch
from paths import ROOT

STEPS = "6"
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(scope="module")
def in_one_process():
    main = runpy.run_path(str(ROOT / "examples" / "train_gpt.py"))["main"]
    return main(["--steps", STEPS])["fmha"].losses


# Three ranks do not divide a batch. On a GPU they share it through gloo, and one rank uses NCCL.
@pytest.mark.parametrize("ranks", [3, pytest.param(1, marks=pytest.mark.gpu)])
def test_same_losses_under_torchrun(in_one_process, ranks):
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [*torchrun, *loopback, ROOT / "examples" / "train_gpt_parallel.py", "--steps", STEPS],
        env={**os.environ, **settings, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]
    print(losses, in_one_process)
    assert losses[-1] < 0.9 * losses[0]
    # A GPU trains in bfloat16.
    assert losses == pytest.approx(in_one_process, rel=2**-7 if HAS_GPU else 1e-5)
