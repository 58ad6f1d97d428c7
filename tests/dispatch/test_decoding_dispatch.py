"""When the split-K ops are chosen, what they refuse, and that they compile for other GPUs."""

import dataclasses
import os
import re
import subprocess
import sys

import compile_splitk
import cross_compile
import hip
import paths
import pytest
import torch

import fmha
from fmha import attn_bias as ab
from fmha import ck_decoder, ck_splitk, cutlass, decoder, portable, triton_splitk
from fmha._spec.target import parse_target
from fmha.native import _cache
from fmha.native._compile import BuildScope
from fmha.native._toolchain import find_toolchain


def meta(queries=1, keys=4096, head=128, dtype=torch.bfloat16, words=None):
    q = torch.empty(1, queries, 2, 4, head, dtype=dtype, device="meta")
    k = torch.empty(
        1, keys, 2, 1, words or head, dtype=torch.int32 if words else dtype, device="meta"
    )
    return q, k, k


def cache(queries):
    return ab.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
        queries, 64, [20] * len(queries), device="cpu"
    )


@pytest.mark.parametrize(
    ("target", "inputs", "expected"),
    [
        ("sm90", meta(), decoder),
        ("sm80", meta(queries=16), decoder),
        ("sm120", meta(words=17), decoder),
        ("sm80", (*meta(queries=32, keys=128), cache([16, 16])), decoder),
        ("sm90", (*meta(queries=8, keys=128), cache([4, 4])), decoder),
        ("sm90", (*meta(queries=32, keys=128), cache([16, 16])), decoder),
        ("sm90", (*meta(queries=128, keys=512), cache([16] * 8)), cutlass),
        ("sm90", (*meta(queries=18, keys=128), cache([17, 1])), cutlass),
        ("sm90", meta(queries=17), cutlass),
        ("sm90", meta(queries=1000), cutlass),
        ("sm90", meta(queries=16, keys=16), cutlass),
        ("sm90", meta(queries=500, words=17), decoder),
        ("sm90", (*meta(queries=8), torch.empty(8, 4096, device="meta")), triton_splitk),
        ("sm80", meta(head=512), triton_splitk),
        ("sm90", meta(head=512), cutlass),
        ("sm90", meta(dtype=torch.float32), cutlass),
        ("gfx942", meta(), triton_splitk),
        ("gfx1100", meta(words=17), triton_splitk),
        ("sm75", meta(words=17), portable),
        ("cpu", meta(), portable),
    ],
)
def test_routing(target, inputs, expected):
    assert fmha.explain(*inputs, target=target).forward is expected.FwOp


@pytest.mark.parametrize("target", ["sm80", "sm89", "gfx942"])
def test_latent_heads_go_to_triton_uncopied(target):
    q, k, _ = meta(head=576)
    decision = fmha.explain(q, k, k[..., :512], target=target)
    assert decision.forward is triton_splitk.FwOp and not decision.copies


def test_softcap_sinks_and_partial_calls_stay_on_the_decoder():
    sinks = torch.empty(2, 4, device="meta")
    decision = fmha.explain(*meta(), softcap=30.0, sinks=sinks, is_partial=True, target="sm90")
    assert decision.forward is decoder.FwOp


def test_dropout_leaves_the_decoder():
    assert fmha.explain(*meta(), p=0.1, target="sm90").forward is cutlass.FwOp


@pytest.mark.parametrize("backend", [decoder, triton_splitk])
def test_workspace_follows_the_card_and_not_the_keys(backend):
    def workspace(keys, target):
        return fmha.explain(*meta(keys=keys), op=backend, target=target).workspace_bytes

    assert workspace(2**16, "sm90") == workspace(2**20, "sm90") > workspace(2**16, "sm86")
    assert workspace(64, "sm90") < 100


def test_explain_reports_a_copy_of_the_cache():
    q, k, _ = meta()
    assert not fmha.explain(q, k, k, target="sm90").copies
    unaligned = k.new_empty(*k.shape[:-1], 129)[..., :128]
    (copy,) = fmha.explain(q, k, unaligned, target="sm90").copies
    assert copy.startswith("value") and "16-byte aligned" in copy


def test_names_of_xformers():
    assert sorted(triton_splitk.FwOp_Map) == [1, 2, 4, 8, 16, 32, 48, 64, 72, 80, 96, 112, 128]
    for splits in (2**power for power in range(8)):
        op = getattr(triton_splitk, f"FwOp_S{splits}")
        assert op is triton_splitk.FwOp.get_operator(splits) is triton_splitk.FwOp_Map[splits]
        assert (splits, f"triton_splitK{splits}") == (op.SPLIT_K, op.NAME)
        op = getattr(ck_splitk, f"FwOp_S{splits}")
        assert (splits, f"ck_splitK{splits}") == (op.SPLIT_K, op.NAME)
    op = triton_splitk.FwOp.get_operator(2, block_n=32, num_warps=8)
    assert (op.SPLIT_K, op.BLOCK_N, op.NUM_WARPS) == (2, 32, 8)


@pytest.mark.parametrize("backend", [decoder, triton_splitk])
@pytest.mark.parametrize("splits", [0, -1, 2.5, 5000])
def test_bad_split_counts(backend, splits):
    with pytest.raises(ValueError, match=f"splitk is {splits}; needs an integer from 1 to"):
        backend.FwOp.get_operator(splits)


@pytest.mark.parametrize(
    ("backend", "attributes", "inputs", "reason"),
    [
        (decoder, {}, meta(head=36), "head size is 36; needs a multiple of 8"),
        (decoder, {"NUM_GROUPS": 4}, meta(words=20), "NUM_GROUPS is 4; needs 1"),
        (decoder, {"SPLIT_K": 0}, meta(), "SPLIT_K is 0"),
        (decoder, {}, meta(keys=2**30), "length is 1073741824"),
        (triton_splitk, {}, meta(words=20), "triton_splitk.FwOp with NUM_GROUPS=4"),
        (triton_splitk, {"NUM_GROUPS": 3}, meta(words=19), "NUM_GROUPS is 3"),
        (triton_splitk, {}, meta(head=576), "value head size is 576; needs at most 512"),
        (triton_splitk, {"BLOCK_N": 48}, meta(), "BLOCK_N is 48"),
    ],
)
def test_refusals(backend, attributes, inputs, reason):
    op = type(backend.FwOp)("Custom", (backend.FwOp,), attributes)
    decision = fmha.explain(*inputs, op=op, target="sm90")
    assert decision.forward is None and reason in str(decision.candidates[0].reasons)


@pytest.mark.parametrize(
    ("arch", "source"),
    [("sm86", "compile_splitk"), *((x, "compile_splitk:latent") for x in compile_splitk.LATENT)],
)
def test_triton_fits_shared_memory(arch, source):
    """test_triton_targets.py compiles the usual heads for AMD."""
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": paths.PYTHONPATH}
    command = [sys.executable, paths.SUPPORT / "cross_compile.py", arch, source]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "attend_to_pieces" in result.stdout


def built(op, name):
    everything = BuildScope([torch.float16, torch.bfloat16], None, dropout=False)
    units = op._native_units(parse_target(name.split("-")[1]), everything)
    (unit,) = (unit for unit in units if unit.name == name)
    return _cache.build(unit)


def test_an_nvcc_too_old_for_the_gpu_is_a_reason(monkeypatch, tmp_path):
    monkeypatch.setenv("FMHA_CACHE_DIR", str(tmp_path))
    old = find_toolchain()._replace(version="12.4.131")
    monkeypatch.setattr("fmha.native._nvidia.find_toolchain", lambda: old)
    for arch, is_refused in ("sm120", True), ("sm90", False):
        target = dataclasses.replace(parse_target(arch), hypothetical=False)
        reasons = decoder.FwOp.unavailable_reasons(target)
        assert any("nvcc is 12.4.131" in reason for reason in reasons) == is_refused


@pytest.mark.skipif(bool(find_toolchain().reasons), reason="needs nvcc")
@pytest.mark.parametrize(
    "name",
    [
        "decoder-sm90-bf16-k128",
        "decoder-sm90-bf16-float8-k128",
        "decoder-sm80-fp16-fp8-k128",
        "decoder-sm120-bf16-int4-k64",
    ],
)
def test_native_compiles_without_spills(name):
    log = _cache.log_of(built(decoder.FwOp, name)).read_text()
    spills = dict(re.findall(r"(attend|merge)_kernel.*\n.* (\d+) bytes spill stores", log))
    assert spills["attend"] == "0"
    # The merge's cap on registers is sized for Hopper, and costs sm120 a few words.
    assert spills["merge"] == "0" or "sm120" in name


@pytest.mark.parametrize(
    "name",
    [
        "decoder-gfx90a-fp16-k64",
        "decoder-gfx942-bf16-k128",
        "decoder-gfx950-bf16-fp8-k64",
        "decoder-gfx942-fp16-float8-k64",
        "decoder-gfx1030-fp16-k64",
        "decoder-gfx1100-fp16-int4-k64",
        "decoder-gfx1201-bf16-k32",
    ],
)
def test_hipified_source_compiles_without_spills(name):
    hip.require_hipcc()
    library = built(ck_splitk.FwOp, name)
    assert list(hip.code_objects(library)) == [name.split("-")[1]]
    assert [kernel.spilled_registers for kernel in hip.usage(library).values()] == [0, 0]


@pytest.mark.parametrize("arch", cross_compile.AMD)
def test_each_vendor_has_its_own_ops(arch):
    def chosen(target, **options):
        return fmha.explain(*meta(), target=target, **options).forward

    assert chosen(arch) is triton_splitk.FwOp
    with fmha.disable("triton_splitk"):
        assert chosen(arch) is ck_splitk.FwOp
    assert chosen(arch, op=ck_decoder) is ck_decoder.FwOp
    assert fmha.explain(*meta(), target=arch, op=ck_decoder).workspace_bytes == 0
    assert chosen(arch, op=decoder) is chosen("sm90", op=ck_splitk) is None
