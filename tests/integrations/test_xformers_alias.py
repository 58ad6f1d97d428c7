"""Programs written for xFormers, run unchanged on the alias."""

import dataclasses
import importlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import cases
import oracle
import paths
import pytest
import torch
from cases import DEVICE, DTYPE, qkv, randn

import fmha
from fmha import attn_bias as ab
from fmha._cli import main
from fmha.integrations.xformers import install


@pytest.fixture
def ops(without_alias):
    install(replace=True)
    return importlib.import_module("xformers.ops")


@pytest.fixture
def tree(ops):
    return importlib.import_module("xformers.ops.tree_attention")


def test_importing_fmha_installs_nothing(without_alias):
    spec = importlib.util.find_spec("xformers")
    assert spec is None or "fmha" not in Path(spec.origin).parts


def test_detection(without_alias):
    install(replace=True)
    install()
    assert importlib.util.find_spec("xformers") is not None
    import xformers

    assert "xformers.ops" not in sys.modules
    versions = importlib.metadata.version("xformers"), xformers.version.__version__
    assert versions == (xformers.__version__,) * 2 == ("0.0.35",) * 2
    assert "xformers" in importlib.metadata.packages_distributions()
    assert xformers._has_cpp_library is True and xformers._cpp_lib._register_extensions() is None
    assert xformers._is_triton_available() == (importlib.util.find_spec("triton") is not None)


def test_a_real_xformers_is_not_hidden_silently(without_alias, tmp_path, capsys):
    (tmp_path / "xformers").mkdir()
    (tmp_path / "xformers" / "__init__.py").write_text("is_real = True")
    sys.path.insert(0, str(tmp_path))
    with pytest.raises(RuntimeError, match="replace=True"):
        install()
    with pytest.raises(SystemExit):
        main(["run", "script.py"])
    assert "--replace-xformers" in capsys.readouterr().err
    assert importlib.import_module("xformers").is_real
    with pytest.raises(RuntimeError, match="already imported"):
        install(replace=True)
    del sys.modules["xformers"]
    install(replace=True)
    assert not hasattr(importlib.import_module("xformers"), "is_real")


NAMES = {
    "ops": """fmha memory_efficient_attention memory_efficient_attention_forward
        memory_efficient_attention_forward_requires_grad memory_efficient_attention_backward
        AttentionBias AttentionMask LowerTriangularMask AttentionOp AttentionOpBase
        MemoryEfficientAttentionCutlassOp MemoryEfficientAttentionCutlassFwdFlashBwOp
        MemoryEfficientAttentionFlashAttentionOp MemoryEfficientAttentionCkOp
        MemoryEfficientAttentionSplitKCkOp unbind stack_or_none get_stack_strides
        scaled_index_add index_select_cat SwiGLU""",
    "ops.fmha": """memory_efficient_attention_partial merge_attentions Inputs Context Gradients
        AttentionFwOpBase AttentionBwOpBase BlockDiagonalMask VARLEN_BIASES ALL_FW_OPS ALL_BW_OPS
        MemoryEfficientAttentionCutlassBlackwellOp _get_use_fa3 _set_use_fa3
        _memory_efficient_attention_forward _memory_efficient_attention_forward_requires_grad""",
    "ops.fmha.common": """Inputs ScaledTensor pack_fp8_tensorwise_per_head bmk2bmhk
        check_lastdim_alignment_stride1 _is_bias_type_supported_in_BMK""",
    "ops.fmha.attn_bias": "BlockDiagonalCausalMask _SeqLenInfo _PaddedSeqLenInfo _GappySeqInfo",
    "ops.fmha.dispatch": "_dispatch_fw _dispatch_bw _dispatch_fw_priority_list fa3_available",
    "ops.fmha.merge_training": "Partial merge_attentions_autograd",
    "ops.fmha.cutlass": "FwOp BwOp",
    "ops.fmha.cutlass_blackwell": "FwOp BwOp",
    "ops.fmha.flash": "FwOp BwOp",
    "ops.fmha.flash3": "FwOp FwOp_KVSplit BwOp",
    "ops.fmha.ck": "FwOp BwOp",
    "ops.fmha.ck_splitk": "FwOp FwOp_S1 FwOp_S128",
    "ops.fmha.triton_splitk": "FwOp FwOp_S1 FwOp_Map InputsFp8",
    "ops.common": "BaseOperator register_operator OPERATORS_REGISTRY",
    "ops.tree_attention": "tree_attention TreeAttnMetadata",
    "profiler": "MemSnapshotsProfiler PyTorchProfiler profile step",
}


@pytest.mark.parametrize("path", NAMES)
def test_import_paths(ops, path):
    module = importlib.import_module(f"xformers.{path}")
    assert [name for name in NAMES[path].split() if not hasattr(module, name)] == []
    if path.startswith("ops.fmha."):  # One module, so that isinstance works across the two names.
        name = path.removeprefix("ops.fmha.")
        assert module is getattr(ops.fmha, name) is getattr(fmha, name)


@pytest.mark.parametrize(
    "statement",
    [
        "from xformers.ops import cross_entropy",
        "import xformers.components.attention",
        "from xformers.ops.fmha import small_k",
        "import xformers.profiler.profiler",
    ],
)
def test_unsupported_names(ops, statement):
    with pytest.raises(ImportError, match="fmha's alias"):
        exec(statement)


def test_probing_for_an_unsupported_name(ops):
    assert importlib.util.find_spec("xformers.components") is None
    assert not hasattr(ops, "cross_entropy")


def test_operators(ops):
    q, k, v = qkv(1, 5, 7)
    out = torch.ops.xformer.memory_efficient_attention_forward(q, k, v, scale=0.3)
    assert torch.equal(out, ops.memory_efficient_attention(q, k, v, scale=0.3))
    with pytest.raises(NotImplementedError, match="memory_efficient_attention"):
        torch.ops.xformers_flash.flash_fwd.default(q, k, v)


def test_a_block_in_the_style_of_dinov2(ops):
    images = [randn(2, 5, 3 * 2 * 64), randn(3, 9, 3 * 2 * 64)]
    bias = ops.fmha.BlockDiagonalMask.from_seqlens([5, 5, 9, 9, 9])
    bias._batch_sizes = [2, 3]
    rows = [torch.arange(len(x), device=DEVICE) for x in images]
    packed = ops.index_select_cat([x.flatten(1) for x in images], rows).view(1, -1, 3, 2, 64)
    out = ops.memory_efficient_attention(*ops.unbind(packed, 2), attn_bias=bias)
    for found, x in zip(bias.split(out), images, strict=True):
        oracle.assert_accurate({"out": found}, *x.unflatten(2, (3, 2, 64)).unbind(2))


def test_scaled_index_add(ops):
    x, source, scaling = (
        torch.randn(*shape, requires_grad=True) for shape in [(4, 3, 2), (2, 3, 2), (2,)]
    )
    target, index = x.clone(), torch.tensor([3, 1])
    assert ops.scaled_index_add(target, index, source, scaling, alpha=0.5) is target
    torch.testing.assert_close(target[index], x[index] + 0.5 * scaling * source)
    assert torch.equal(target[[0, 2]], x[[0, 2]])
    target.sum().backward()
    torch.testing.assert_close(scaling.grad, 0.5 * source.sum((0, 1)))


def test_swiglu(ops):
    packed, unpacked, x = (
        ops.SwiGLU(3, 4, 5),
        ops.SwiGLU(3, 4, 5, _pack_weights=False),
        torch.randn(2, 3),
    )
    state = packed.state_dict()
    assert list(state) == ["w12.weight", "w12.bias", "w3.weight", "w3.bias"]
    for name in "weight", "bias":
        state[f"w1.{name}"], state[f"w2.{name}"] = state.pop(f"w12.{name}").chunk(2)
    unpacked.load_state_dict(state)
    expected = unpacked.w3(torch.nn.functional.silu(unpacked.w1(x)) * unpacked.w2(x))
    torch.testing.assert_close((packed(x), unpacked(x)), (expected, expected))


def _plain(value):
    if isinstance(value, torch.Tensor):
        return value.tolist()
    return [*map(_plain, value)] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize(
    "case", json.loads((paths.DATA / "tree-vectors.json").read_text())["cases"]
)
def test_tree_metadata_equals_xformers(tree, case):
    metadata = tree.TreeAttnMetadata.from_tree_choices_cached(tuple(map(tuple, case["given"])))
    found = {
        field.name: _plain(getattr(metadata, field.name)) for field in dataclasses.fields(metadata)
    }
    found["attention_bias"] = [
        "".join("01"[x == 0] for x in row) for row in found["attention_bias"]
    ]
    expected = dict(case["fields"])
    for fields in found, expected:  # xFormers lists the leaves in no particular order.
        paths = zip(fields.pop("retrieval_indices"), fields.pop("path_lengths"), strict=True)
        fields["paths"] = sorted(paths)
    assert found == expected


def test_tree_builders(tree):
    assert tree.construct_tree_choices([2, 1]) == [(0,), (1,), (0, 0), (1, 0)]
    assert len(tree.construct_full_tree_choices(2, 3)) + 1 == tree.get_full_tree_size(3, 3) == 13
    with pytest.raises(ValueError, match="not its parent"):
        tree.TreeAttnMetadata.from_tree_choices([(0, 1)])


@pytest.mark.parametrize("cache", ["padded", "paged", "fp8"])
@pytest.mark.parametrize(("heads", "queries"), [((2,), 7), ((2, 3), 7), ((2, 3), 4)], ids=str)
def test_tree_attention(tree, cache, heads, queries):
    lengths, choices = [40, 0, 17], tree.construct_full_tree_choices(2, 2)
    draft = tree.TreeAttnMetadata.from_tree_choices(choices, DTYPE, DEVICE).attention_bias[
        -queries:
    ]
    q, spec_k, spec_v = qkv(3, queries, 7, heads, 64)
    _, k, v = _, cache_k, cache_v = qkv(3, 1, 48, heads, 64)
    prefix, scales = ab.BlockDiagonalPaddedKeysMask.from_seqlens([queries] * 3, 48, lengths), None
    if cache == "paged":
        pages = torch.arange(9, dtype=torch.int32, device=DEVICE).view(3, 3)
        prefix = prefix.make_paged(pages, 16, ab.PagedBlockDiagonalPaddedKeysMask)
        cache_k, cache_v = (x.flatten(0, 1)[None] for x in (k, v))
    elif cache == "fp8":
        quantized = [fmha.quantize_fp8(x) for x in (k, v)]
        cache_k, cache_v = (codes.view(torch.uint8) for codes, _ in quantized)
        scales = tuple(words for _, words in quantized)
        k, v = (fmha.dequantize_fp8(*pair, DTYPE) for pair in quantized)
    arguments = (q, spec_k, spec_v, cache_k, cache_v, draft, prefix)
    out = tree.tree_attention(*arguments, quantized_kv_scales=scales)
    assert out.dtype == q.dtype
    for entry, length in enumerate(lengths):
        keys, values = (
            torch.cat([a[entry, :length], b[entry]])[None] for a, b in [(k, spec_k), (v, spec_v)]
        )
        bias = torch.nn.functional.pad(draft, (length, 0))
        oracle.assert_accurate({"out": out[[entry]]}, q[[entry]], keys, values, bias)


def run(*arguments):
    command = [sys.executable, "-m", "fmha", "run", "--replace-xformers", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ)


def test_run_passes_on_arguments_the_exit_status_and_the_alias(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import subprocess, sys\n"
        "print(__name__, sys.argv[1:], flush=True)\n"
        "probe = 'import importlib.metadata as m; print(m.version(\"xformers\"))'\n"
        "subprocess.run([sys.executable, '-c', probe])\n"
        "sys.exit(7)\n"
    )
    done = run(script, "--help", "-m", "x")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--help', '-m', 'x']\n0.0.35\n")


def test_run_a_module():
    assert "portable" in run("-m", "xformers.info").stdout


def test_a_diffusers_unet():
    if importlib.util.find_spec("diffusers") is None:
        pytest.skip("needs diffusers")
    done = run(paths.SUPPORT / "programs" / "unet.py")
    assert done.returncode == 0, done.stderr
    print(done.stdout)
    facts = json.loads(done.stdout.splitlines()[-1])
    assert facts["calls"] == facts["attention_layers"] > 0
    # Each is the distance from the same network in float32 or, on a CPU, float64.
    assert facts["xformers_error"] <= 2 * facts["default_error"]
    assert facts["enabled"] == cases.ON_GPU


def test_diffusers_keeps_its_padding_masks():
    if importlib.util.find_spec("diffusers") is None:
        pytest.skip("needs diffusers")
    done = run(paths.SUPPORT / "programs" / "padded_prompts.py")
    assert done.returncode == 0, done.stderr
    assert max(json.loads(done.stdout.splitlines()[-1])) < 1e-5
