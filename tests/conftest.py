"""Tests run on the GPU if there is one. Otherwise Triton's interpreter runs its kernels."""

import gc
import os
import re
import sys
import tempfile
from pathlib import Path

import filelock
import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when a kernel is defined, so before any import.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic mode may demand it.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

pytest.register_assert_rewrite("cases", "oracle")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run those of thorough.txt")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--thorough") or torch.cuda.is_available():
        return
    lines = Path(__file__).with_name("thorough.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if line and not line.startswith("#")))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker(pytest.mark.skip("slow without a GPU; pass --thorough"))


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_plans(request):
    """A plan outlives what was patched when it was made."""
    from fmha._call import plans

    is_patched = "monkeypatch" in request.fixturenames
    if is_patched:
        plans._plans.clear()
    yield
    if is_patched:
        plans._plans.clear()


@pytest.fixture(autouse=True)
def _share_gpu_memory():
    """Tests run in many processes, none of which may sit on a large cache."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def one_at_a_time():
    """For a test that takes much of the GPU's memory."""
    with filelock.FileLock(Path(tempfile.gettempdir()) / f"fmha-tests-{os.getuid()}.lock"):
        yield
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.fixture
def without_alias(monkeypatch):
    """Removes the aliases again, if the test installs any."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    yield
    for name in [name for name in sys.modules if name.startswith(("xformers", "flash_attn"))]:
        del sys.modules[name]
