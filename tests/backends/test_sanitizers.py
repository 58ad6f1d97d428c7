"""compute-sanitizer over every family of native kernels, on ragged shapes.

Run as a program, this file makes the calls of the family that its argument names.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import caches
import cases
import decoding
import float8
import paths
import pytest
import torch
from cases import LAYOUTS, MASKS, qkv, randn
from families import held_to, with_a_split_last_round
from functions import Function

import fmha
from fmha import attn_bias as ab
from fmha.backends.cutlass import _bias_grad
from fmha.backends.cutlass._sm90_wide import forward as wide_forward
from fmha.backends.cutlass._sm90_wide.variants import Pairing
from fmha.native._folder import cache_root
from fmha.native._toolchain import find_toolchain

CUTLASS = fmha.MemoryEfficientAttentionCutlassOp
SM80 = fmha.cutlass_sm80.FwOp, fmha.cutlass_sm80.BwOp


def layouts(op, head, dtype):
    for name in "batched", "packed", "padded", "gappy":
        cases.run(op, *LAYOUTS[name]().inputs(heads=(1, 2), head=head, dtype=dtype))
    cases.run(op, *qkv(1, 2100, 77, (1,), head, dtype=dtype))  # Blocks share a tile of keys.
    recounted = cases.packed(ab.BlockDiagonalCausalMask, [70, 0, 1, 33], [90, 9, 0, 131])
    cases.run(op, *recounted.inputs(heads=(1,), head=head, dtype=dtype), scale=1e4)
    torch.use_deterministic_algorithms(True)
    cases.run(op, *LAYOUTS["packed"]().inputs(heads=(1,), head=head, dtype=dtype))


def wide_heads(op, head, dtype):
    """Few rows, since racecheck would take minutes over those of `layouts`."""
    lengths = [70, 0, 1, 33], [90, 9, 0, 131]
    for build, cls in [
        (cases.packed, ab.BlockDiagonalCausalMask),
        (cases.gappy, ab.BlockDiagonalGappyKeysMask),
    ]:
        cases.run(op, *build(cls, *lengths).inputs(heads=(1, 2), head=head, dtype=dtype))
    for queries, keys in (1030, 9), (9, 1030):  # Blocks share a tile of the fewer.
        cases.run(op, *qkv(1, queries, keys, (1,), head, dtype=dtype))


def masks(op, head, dtype):
    for name in "LowerTriangularMaskWithTensorBias", "MaskedBias", "TileMask", "KeyRangeMask":
        cases.run(op, *MASKS[name]().inputs(head=head, dtype=dtype))
    q, k, v, documents = LAYOUTS["packed"]().inputs(head=head, dtype=dtype)
    scores = q.shape[1], k.shape[1]
    bias = ab.MaskedBias(cases.patchwork(*scores), randn(*scores).requires_grad_(), base=documents)
    cases.run(op, q, k, v, bias, p=0.2, softcap=3.0)


def short_keys(_, head, dtype):
    op, lengths = held_to("short-keys"), ([33, 0, 1, 0, 16, 150], [50, 9, 17, 0, 16, 100])
    for build, cls in [
        (cases.packed, ab.BlockDiagonalCausalMask),
        (cases.padded, ab.BlockDiagonalPaddedKeysMask),
        (cases.gappy, ab.BlockDiagonalGappyKeysMask),
    ]:
        cases.run(op, *build(cls, *lengths).inputs(heads=(1, 2), head=head, dtype=dtype))
    for sizes in (5, 9, 9, (3,)), (1, 700, 77, (1,)):  # Teams share a block, and then a sequence.
        cases.run(op, *qkv(*sizes, head, dtype=dtype))
    cases.run(op, *qkv(300, 2, 9, (1, 19), head, dtype=dtype))  # Heads share a strip.
    cases.run(op, *qkv(2, 40, 49, (1,), head, dtype=dtype), scale=1e4)
    cases.run(op, *qkv(3, 49, 49, (2,), head, dtype=dtype), randn(49, 49).requires_grad_(), p=0.2)


def few_tiles(_, head, dtype):
    """Heads share a tile, and blocks share the keys."""
    for name in "hopper", "mma-sync":
        cases.run(held_to(name), *qkv(1, 21, 4500, (1, 7), head, dtype=dtype))
    with with_a_split_last_round():
        cases.run(held_to("hopper"), *qkv(1, 1050, 520, (3,), head, dtype=dtype))


def shared_bias(op, head, dtype):
    inputs, bias = qkv(70, 370, 330, (2,), head, dtype=dtype), randn(370, 330).requires_grad_()
    cases.run(op, *inputs, bias)
    with mock.patch.object(_bias_grad, "multiprocessors_for_dq", return_value=12):
        cases.run(op, *inputs, ab.MaskedBias(randn(70, 1, 1, 330) > -1, bias))


def decoding_caches(op, head, dtype):
    for build, cls in (cases.padded, decoding.PADDED), (cases.paged, decoding.PAGED):
        masked = build(cls, decoding.Q_LENGTHS, decoding.K_LENGTHS)
        q, k, v, bias = decoding.inputs(masked, head=head, dtype=dtype)
        decoding.attend(op[0], q, k, v, bias)
        decoding.attend(op[0], q, fmha.quantize_int4(k), fmha.quantize_int4(v), bias)
        codes, words = zip(fmha.quantize_fp8(k), fmha.quantize_fp8(v), strict=True)
        decoding.attend(op[0], q, *codes, bias, fp8_scale_shift=words)
        keys, values = caches.coded(k), caches.coded(v)
        scales = {"k_scale": keys.scale, "v_scale": values.scale}
        decoding.attend(op[0], q, keys.codes, values.codes, bias, **scales)


def serving(op, head, dtype):
    """A mixed batch with a shared prefix, a window, and a page that is not in the cache."""
    q_lengths, k_lengths = [1, 2, 0, 70, 1, 1], [300, 700, 9, 100, 270, 20]
    for page_size in 16, 22:
        masked = cases.paged(caches.PAGED, q_lengths, k_lengths, page_size)
        q, k, v, bias = masked.inputs(heads=(1, 3), head=head, dtype=dtype)
        k, v = (caches.in_pages(x, "sliced", page_size) for x in (k, v))
        v = k[..., :512] if head > 512 else v
        bias.block_tables[[1, 4], :12] = bias.block_tables[0, :12].clone()
        bias.block_tables[5, 0] = 10**6
        for mask in bias.with_shared_prefix(12 * page_size), bias.with_window(150, 0):
            fmha.memory_efficient_attention(q, k, v, mask, op=op[0])


def wide_on_hopper(_, head, dtype):
    op = held_to("hopper-wide")
    serving(op, head, dtype)
    for pairing in Pairing:
        q, k, v = qkv(1, 280 + pairing, 130, (1, 32), head, dtype=dtype)  # A new plan for each.
        with mock.patch.object(wide_forward, "_pairings", return_value=[pairing]):
            fmha.memory_efficient_attention(q, k, k[..., :512] if head > 512 else v, op=op[0])


def in_fp8(op, head, dtype):
    def attend(q, k, v, bias=None, form="head", **options):
        call = float8.Call.of(q, k, v, form)
        fmha.memory_efficient_attention(*call.codes, bias, **call.scales, **options, op=op[0])

    sizes = {"heads": (1, 2), "head": head, "dtype": dtype}
    for name in "batched", "packed", "gappy", "paged":
        for form in "head", "row":
            attend(*LAYOUTS[name]().inputs(**sizes), form=form)
    attend(*MASKS["TileMask"]().inputs(**sizes), form=128)
    attend(*qkv(1, 21, 4500, **sizes), form=128, scale=3.0)  # Blocks share the keys.
    for form in "head", "row":  # A block has several works.
        attend(*qkv(140, 40, 1100, (1,), head, dtype=dtype), form=form)
    q, k, v, documents = LAYOUTS["packed"]().inputs(**sizes)
    for bias in None, documents:
        fmha.memory_efficient_attention(q, k, v, bias, precision="fp8", op=op[0])


def score_functions(op, head, dtype):
    """The tensors end with the sequences, so a read for a padding row would leave them."""

    def function(queries, keys):
        shapes = (2, queries + keys - 1), (queries,), (keys,)
        return Function(
            lambda s, b, h, i, j, table, gate, term: (
                s * gate[i] + table[h, j - i + queries - 1] + term[j]
            ),
            tuple(randn(*x, dtype=torch.float32).requires_grad_() for x in shapes),
        )

    sizes = {"heads": (1, 2), "head": head, "dtype": dtype}
    for lengths in (391, 530), (3, 700), (37, 49):
        q, k, v = qkv(2, *lengths, **sizes)
        if len(op) > 1:
            cases.run(op, q, k, v, score_mod=function(*lengths))
            continue
        with torch.no_grad():
            fmha.attention_with_max_scores(q, k, v, score_mod=function(*lengths), op=op[0])
    masked = cases.padded(ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask, [1, 3], [330, 9], 21)
    with torch.no_grad():
        score_mod = function(masked.queries, masked.keys)
        fmha.attention_with_max_scores(*masked.inputs(**sizes), score_mod=score_mod, op=op[0])


FP8 = (fmha.cutlass_fp8.FwOp,)
FAMILIES = {
    "cutlass": (layouts, CUTLASS, 56, torch.float16),
    "cutlass-k256": (layouts, CUTLASS, 248, torch.bfloat16),
    "cutlass-masks": (masks, CUTLASS, 56, torch.float16),
    "cutlass-shared-bias": (shared_bias, CUTLASS, 24, torch.float16),
    "short-keys": (short_keys, SM80, 56, torch.float16),
    "few-tiles": (few_tiles, CUTLASS, 56, torch.float16),
    "sm80": (layouts, SM80, 56, torch.float16),
    "sm80-float32": (layouts, SM80, 56, torch.float32),
    "sm80-k512": (wide_heads, SM80, 504, torch.float16),
    "sm80-masks": (masks, SM80, 56, torch.float16),
    "serving": (serving, CUTLASS, 56, torch.float16),
    "sm80-serving": (serving, SM80, 56, torch.float16),
    "cutlass-k512": (wide_on_hopper, CUTLASS, 504, torch.float16),
    "cutlass-latent": (wide_on_hopper, CUTLASS, 576, torch.float16),
    "decoder": (decoding_caches, (fmha.decoder.FwOp,), 64, torch.float16),
    "cutlass-functions": (score_functions, CUTLASS, 56, torch.float16),
    "sm80-functions": (score_functions, SM80, 56, torch.float16),
    "decoder-functions": (score_functions, (fmha.decoder.FwOp,), 64, torch.float16),
    "fp8": (in_fp8, FP8, 112, torch.bfloat16),
    "fp8-k256": (in_fp8, FP8, 240, torch.bfloat16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_sanitizer_finds_nothing(family, tool):
    if FAMILIES[family][1][0] not in cases.FORWARD_OPS + cases.FLOAT8_OPS:
        pytest.skip("needs an NVIDIA GPU and nvcc")
    if FAMILIES[family][0] is wide_on_hopper:
        held_to("hopper-wide")  # Which skips on another card.
    beside_nvcc = Path(find_toolchain().compiler).with_name("compute-sanitizer")
    sanitizer = shutil.which(beside_nvcc) or shutil.which("compute-sanitizer")
    if sanitizer is None:
        pytest.skip("needs compute-sanitizer")
    # Torch's allocator would hide an overrun inside its own large blocks.
    environment = {
        **os.environ,
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",
        "PYTHONPATH": paths.PYTHONPATH,
    }
    # See csrc/cuda/sm90/pipeline.cuh.
    if tool == "racecheck" and FAMILIES[family][1] in (CUTLASS, FP8):
        environment["NVCC_APPEND_FLAGS"] = "-DFMHA_FOR_RACECHECK"
        environment["FMHA_CACHE_DIR"] = f"{cache_root()}-racecheck"
    options = f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=fmha"
    options += ("--target-processes=application-only",)  # nvcc may crash under it.
    options += ("--kernel-name", "kns=quantize") * (tool == "memcheck")  # Triton's, for FP8.
    result = subprocess.run(
        [sanitizer, *options, sys.executable, __file__, family],
        env=environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    report = result.stdout[:3000] + result.stdout[-1000:] + result.stderr[-2000:]
    assert result.returncode == 0 and "every call returned" in result.stdout, report


if __name__ == "__main__":
    calls, *arguments = FAMILIES[sys.argv[1]]
    torch.manual_seed(0)
    # Autograd's own thread can abort a process that ends just after a backward in Python.
    torch.autograd.set_multithreading_enabled(False)
    calls(*arguments)
    torch.cuda.synchronize()
    print("every call returned")
