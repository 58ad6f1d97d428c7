"""AMD targets: their names, their routing, and the toolchain that builds for them."""

import dataclasses
import hashlib
import re
import types
import zipfile

import hip
import pytest
import torch
from cases import CAUSAL
from paths import ROOT

import fmha
from fmha._cli import info, main
from fmha._ops.capability import hardware_reasons
from fmha._spec import target as targets
from fmha._spec.target import GFX_OVERRIDE, parse_target
from fmha.native import _composable_kernel, _hip

TRITON = (fmha.triton.FwOp, fmha.triton.BwOp)
DATA_CENTRE = ["gfx90a", "gfx942", "gfx950"]
CONSUMER = ["gfx1030", "gfx1100", "gfx1201"]


def decide(target, head=128, bias=CAUSAL, **options):
    q = torch.empty(2, 512, 4, head, dtype=torch.bfloat16, device="meta", requires_grad=True)
    return fmha.explain(q, q, q, bias, **options, target=target)


def chosen(*arguments, **options):
    decision = decide(*arguments, **options)
    return decision.forward, decision.backward


def present(arch):
    return dataclasses.replace(parse_target(arch), hypothetical=False)


def report_card(monkeypatch, name):
    """ROCm's torch gives gfx90a the capability 9.0, which is also Hopper's."""
    card = types.SimpleNamespace(gcnArchName=name, major=9, minor=0, multi_processor_count=104)
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    return targets._gpu_target.__wrapped__(0)


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("GFX90A:xnack+", "gfx90a"),
        ("MI300X", "gfx942"),
        ("9.0.10", "gfx90a"),
        ("10.3.0", "gfx1030"),
        ("12.0.1", "gfx1201"),
    ],
)
def test_names(name, arch):
    assert parse_target(name) == parse_target(arch) and parse_target(name).vendor == "amd"


@pytest.mark.parametrize("name", ["gfx", "gfx942:", "gfx942:xnack", "10.3", "10.30.0"])
def test_bad_names(name):
    with pytest.raises(ValueError, match="is unknown"):
        parse_target(name)


@pytest.mark.parametrize("arch", DATA_CENTRE)
def test_ck_leads_where_it_has_a_dedicated_instance(arch):
    assert chosen(arch) == chosen(arch, head=40) == (fmha.ck.FwOp, fmha.triton.BwOp)
    bias = torch.empty(512, 512, dtype=torch.bfloat16, device="meta")
    for options in {"head": 256}, {"bias": bias}:
        assert chosen(arch, **options) == TRITON
        with fmha.disable("triton"):
            assert chosen(arch, **options) == (fmha.ck.FwOp, fmha.portable.BwOp)
    assert chosen(arch, p=0.1) == TRITON


@pytest.mark.parametrize("arch", [*CONSUMER, "gfx1151"])
def test_consumer_cards_run_triton(arch):
    assert chosen(arch) == TRITON
    (reason,) = dict(decide(arch).candidates)[fmha.ck.FwOp]
    assert f"{arch} lacks the MFMA matrix instructions" in reason


def test_no_nvidia_op_claims_a_rocm_device(monkeypatch):
    target = report_card(monkeypatch, "gfx90a:sramecc+:xnack-")
    assert (target.vendor, target.arch, target.shared_memory) == ("amd", "gfx90a", 64 * 1024)
    for machine in target, *map(parse_target, DATA_CENTRE + CONSUMER):
        for op in *fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS:
            if not op.NAME.startswith(("ck", "triton", "portable", "reference")):
                assert hardware_reasons(op, machine), op.NAME


def test_ck_claims_no_nvidia_device():
    assert "needs an AMD GPU" in dict(decide("sm90").candidates)[fmha.ck.FwOp][0]


@pytest.mark.parametrize(
    ("version", "reported", "problem"),
    [
        ("10.3.0", "gfx1030", None),
        ("10.3.0", "gfx1032", "set it before the process starts"),
        ("gfx1030", "gfx1032", "needs major.minor.stepping"),
    ],
)
def test_the_override(monkeypatch, version, reported, problem):
    monkeypatch.setenv(GFX_OVERRIDE, version)
    monkeypatch.setattr(info, "_devices", list)  # This machine's own card is not the reported one.
    facts = info.gather(report_card(monkeypatch, reported))
    assert facts["target"] == reported and facts["environment"][GFX_OVERRIDE] == version
    assert [problem in text for text in facts["problems"]] == [True] * bool(problem)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU decides")
def test_a_build_without_a_gpu_follows_the_override(monkeypatch, capsys):
    monkeypatch.setenv(GFX_OVERRIDE, "10.3.0")
    assert main(["build", "--list"]) == 0
    assert all("gfx1030" in line for line in capsys.readouterr().out.splitlines())


def test_info_says_what_has_not_run(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert "compiled and host-tested, not yet run on AMD hardware" in text
    assert "python -m fmha selftest" in text


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FMHA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FMHA_CK_INCLUDE", raising=False)
    _hip.find_toolchain.cache_clear()
    yield
    _hip.find_toolchain.cache_clear()


@pytest.mark.parametrize(
    ("version", "reason"),
    [
        (None, "hipcc was not found: install ROCm"),
        ("5.7.31921", "is HIP 5.7, older than 6.2"),
        ("7.0.51831", "newer than torch's runtime"),
        ("6.4.43482", None),
    ],
)
def test_what_is_missing_is_the_reason(empty_cache, tmp_path, monkeypatch, version, reason):
    hipcc = tmp_path / "hipcc"
    if version:
        hipcc.write_text(f"#!/bin/sh\necho 'HIP version: {version}-f6f832737'\n")
        hipcc.chmod(0o755)
    monkeypatch.setenv("FMHA_HIPCC", str(hipcc))
    monkeypatch.setattr(torch.version, "hip", "6.4.0")
    *compiler, headers = fmha.ck.FwOp.unavailable_reasons(present("gfx942"))
    assert [reason in text for text in compiler] == [True] * bool(reason)
    assert "run `python -m fmha fetch`" in headers


def test_a_local_copy_must_be_the_pinned_one(tmp_path, monkeypatch):
    pinned = hip.require_hipcc(uses_ck=True).headers
    monkeypatch.setenv("FMHA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FMHA_CK_INCLUDE", str(pinned))
    assert _composable_kernel.missing_reason() is None
    (tmp_path / "ck_tile/ops/fmha").mkdir(parents=True)
    (tmp_path / "ck_tile/ops/fmha/other.hpp").write_text("// Another release.")
    monkeypatch.setenv("FMHA_CK_INCLUDE", str(tmp_path))
    assert f"FMHA_CK_INCLUDE is {tmp_path}" in _composable_kernel.missing_reason()


def test_fetch_unpacks_only_a_wheel_with_the_checksum(empty_cache, tmp_path, monkeypatch, capsys):
    wheel, include = tmp_path / "headers.whl", _composable_kernel.INCLUDE
    with zipfile.ZipFile(wheel, "w") as archive:
        for name in f"{include}/ck_tile/core.hpp", f"{include[:-7]}LICENSE", "aiter/__init__.py":
            archive.writestr(name, "text")
    folder = _composable_kernel.include_folder()
    assert main(["fetch", "--wheel", str(wheel)]) == 1
    assert "has the SHA-256" in capsys.readouterr().err and not folder.exists()

    digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
    monkeypatch.setattr(_composable_kernel, "WHEEL_SHA256", digest)
    assert main(["fetch", "--wheel", str(wheel)]) == 0
    assert {path.name for path in folder.rglob("*")} == {"ck_tile", "core.hpp", "LICENSE"}


def test_the_code_follows_the_pin():
    text = (ROOT / "third_party/composable_kernel.toml").read_text()
    pin = dict(re.findall(r'^(\w+) = "(.*)"', text, re.MULTILINE))
    for name in "distribution", "version", "wheel_sha256", "include", "attention_sha256":
        assert getattr(_composable_kernel, name.upper()) == pin[name]


def test_hipify_keeps_the_names_of_includes():
    cuda = '#include <cuda_runtime.h>\n#include "cuda/common/entry.cuh"\ncudaStream_t stream;\n'
    translated = _hip.hipify(cuda)
    assert "hipStream_t stream" in translated and "<hip/hip_runtime.h>" in translated
    assert '"cuda/common/entry.cuh"' in translated
