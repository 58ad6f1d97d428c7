"""Masks in PyTorch's tools: as pytrees, as inputs of exported programs, in loaders and in files."""

import io
import subprocess
import sys

import cases
import oracle
import pytest
import torch
from cases import DEVICE, qkv, randn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_structure, tree_unflatten

import fmha
from fmha import attn_bias as ab


def visible(*shape):
    return randn(*shape) > -0.5


def composed():
    base = cases.LAYOUTS["paged"]()
    sizes = base.queries, base.keys
    return base._replace(bias=ab.MaskedBias(visible(*sizes), randn(1, sizes[1]), base=base.bias))


def batched(bias):
    return cases.Masked(bias, 2, 20, 30)


MASKS = cases.MASKS | {
    "with a bias": lambda: batched(cases.CAUSAL.add_bias(randn(2, 1, 1, 20, 30))),
    "tiles": lambda: batched(ab.TileMask.from_dense(visible(20, 30))),
    "ranges": lambda: batched(
        ab.KeyRangeMask(*torch.randint(31, (2, 20, 2)).sort(0)[0], device=DEVICE)
    ),
    "composed": composed,
}
del MASKS["none"]
every_mask = pytest.mark.parametrize("make", MASKS.values(), ids=MASKS)


class Attention(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, q, k, v, bias=None):
        return fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias, **self.options)


def judge(results, *inputs, **options):
    oracle.assert_accurate(dict(zip(["out", "lse"], results, strict=True)), *inputs, **options)


def reloaded(save, load, value):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)


@every_mask
def test_a_mask_is_its_tensors(make):
    *inputs, bias = make().inputs(heads=(2, 2))
    leaves, structure = tree_flatten(bias)
    assert all(isinstance(x, torch.Tensor) for x in leaves)
    assert tree_unflatten(leaves, structure) is bias
    assert tree_leaves(tree_map(lambda _: 0, bias)) == [0] * len(leaves)
    copied = tree_map(torch.clone, bias)
    assert type(copied) is type(bias) and tree_structure(copied) == structure
    others = bias.to(DEVICE, non_blocking=True), reloaded(torch.save, torch.load, bias)
    for each in copied, reloaded(torch.save, torch.load, copied), *others:
        judge(Attention()(*inputs, each), *inputs, bias)


def test_a_rebuilt_mask_learns_its_lengths():
    mask = tree_map(torch.clone, ab.BlockDiagonalMask.from_seqlens([3, 5], device=DEVICE))
    info = mask.q_seqinfo
    assert mask.k_seqinfo is info
    assert (info.seqstart_py, info.min_seqlen, info.max_seqlen) == ([0, 3, 8], 3, 5)


@every_mask
def test_a_program_is_exported_and_decomposed(make):
    inputs = make().inputs(heads=(2, 2))
    options = {"alibi_slopes": torch.rand(2, 2).to(DEVICE)}
    program = torch.export.export(Attention(**options), inputs)
    judge(program.module()(*inputs), *inputs, **options)
    plain = program.run_decompositions(fmha.decompositions())
    assert not any("fmha" in str(node.target) for node in plain.graph.nodes)
    judge(plain.module()(*inputs), *inputs, **options)


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_takes_other_lengths(strict):
    first, second = (
        ab.BlockDiagonalCausalMask.from_seqlens(x, device=DEVICE) for x in ([20, 20], [3, 37])
    )
    inputs = qkv(1, 40, 40)
    program = torch.export.export(Attention(), (*inputs, first), strict=strict)
    program = reloaded(torch.export.save, torch.export.load, program)
    for each in program, program.run_decompositions(fmha.decompositions()):
        judge(each.module()(*inputs, second), *inputs, second)


def test_a_program_takes_any_number_of_documents():
    first, second = (
        ab.BlockDiagonalCausalMask.from_seqlens(x, device=DEVICE) for x in ([20, 9, 11], [3] * 7)
    )
    inputs, sizes, free = (
        (*qkv(1, 40, 40), first),
        torch.export.ShapesCollection(),
        torch.export.Dim.DYNAMIC,
    )
    for x in tree_leaves(inputs):
        sizes[x] = {int(x.ndim > 1): free}
    program = torch.export.export(Attention(), inputs, dynamic_shapes=sizes)
    inputs = *qkv(1, 21, 21), second
    for each in program, program.run_decompositions(fmha.decompositions()):
        judge(each.module()(*inputs), *inputs)


OPTIONS = {
    "plain": dict,
    "softcap": lambda: {"softcap": 2.0, "scale": 0.4},
    "sinks": lambda: {"sinks": randn(2).float()},
    "slopes by sequence": lambda: {"alibi_slopes": torch.rand(len(cases.Q_LENGTHS), 2).to(DEVICE)},
}


@pytest.mark.parametrize("make", OPTIONS.values(), ids=OPTIONS)
def test_decomposed_options(make):
    inputs, options = cases.LAYOUTS["gappy"]().inputs(), make()
    program = torch.export.export(Attention(**options), inputs)
    judge(program.run_decompositions(fmha.decompositions()).module()(*inputs), *inputs, **options)


def test_a_decomposed_program_runs_without_fmha(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            (k8, k_words), (v8, v_words) = fmha.quantize_fp8(k), fmha.quantize_fp8(v)
            quantized = fmha.memory_efficient_attention(
                q, k8, v8, fp8_scale_shift=(k_words, v_words)
            )
            tiled = fmha.memory_efficient_attention(q, k, v, ab.TileMask.from_dense(mask))
            return quantized, tiled, fmha.memory_efficient_attention(q, k, v, cases.CAUSAL)

    inputs = *(x.cpu().float() for x in qkv(2, 9, 9)), visible(9, 9).cpu()
    program = torch.export.export(Model(), inputs).run_decompositions(fmha.decompositions())
    assert "logsumexp" not in program.graph_module.code  # Nor is any score matrix left.
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save((inputs, Model()(*inputs)), tmp_path / "data.pt")
    script = """import sys, torch
sys.modules["fmha"] = None
inputs, expected = torch.load("data.pt")
torch.testing.assert_close(torch.export.load("program.pt2").module()(*inputs), expected)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.gpu
@every_mask
def test_a_loader_pins_a_mask(make):
    *inputs, bias = make().inputs(heads=(2, 2))
    loader = torch.utils.data.DataLoader([{"mask": bias.to("cpu")}], None, pin_memory=True)
    pinned = next(iter(loader))["mask"]
    assert all(x.is_pinned() for x in tree_leaves(pinned) if x.numel())
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = pinned.to(DEVICE, non_blocking=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    judge(Attention()(*inputs, moved), *inputs, bias)
