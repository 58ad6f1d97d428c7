"""The variants of the Triton decoder that ``cross_compile.py`` builds."""

import itertools

import compile_attention
import torch

import fmha
from fmha._ops.draft import Draft
from fmha.backends.triton_splitk import _plan
from fmha.native._triton import compile_launch

# Cache format, head size, and whether masks are staged. Each takes seconds, so a target gets one:
# between them, the widest head, the largest tile and every format meet the least shared memory.
VARIANTS = {
    "gfx90a": ("bf16", 512, False),
    "gfx942": ("bf16", 128, True),
    "gfx950": ("fp8", 128, False),
    "gfx1030": ("bf16", 64, False),
    "gfx1100": ("int4", 64, False),
    "gfx1201": ("fp8", 80, False),
    "sm86": ("bf16", 128, True),
}
# A latent cache, for a value inside the key and for one apart. ``compile_splitk:latent`` builds it.
LATENT = {
    "sm80": torch.bfloat16,
    "sm86": torch.bfloat16,
    "sm89": torch.float8_e4m3fn,
    "sm90": torch.float8_e5m2,
    "gfx942": torch.float8_e4m3fnuz,
}


def problem(format, head, masked, score_mod=None):
    """Paged, with every modifier and the most rows that a tile takes."""
    q = torch.zeros(1, 32, 2, 4, head, dtype=torch.bfloat16)
    k, words = torch.zeros(1, 1024, 2, 1, head, dtype=torch.bfloat16), None
    if format == "int4":
        k = fmha.quantize_int4(k)
    elif format == "fp8":
        k, words = fmha.quantize_fp8(k)
    paged = fmha.attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    bias = paged.from_seqlens([16, 16], [512, 512], torch.arange(64).int().view(2, -1), 16)
    inputs = fmha.triton_splitk.InputsFp8(q, k, k, bias, softcap=30.0, score_mod=score_mod)
    inputs.k_fp8_scale_shift = inputs.v_fp8_scale_shift = words
    call = inputs.to_problem()._replace(sinks=torch.zeros(2, 4), alibi_slopes=torch.zeros(1, 2, 4))
    if masked:
        scores = torch.zeros(1, 2, 4, 32, 1024)
        call = call._replace(mask=call.mask._replace(layout=None, bias=scores, dense=scores.bool()))
    return call


def compiled_kernels(target, call):
    ways = _plan.alternatives(Draft(call, target), fmha.triton_splitk.FwOp._tuning())
    for launch in itertools.chain(*ways):
        yield compile_launch(launch, target)


def kernels_for(target):
    variant = VARIANTS[target.arch]
    for kernel in compiled_kernels(target, problem(*variant)):
        yield f"{kernel.name} {variant}", kernel


def functions(target):
    call = problem("fp8", 128, False, compile_attention.every_operation("cpu"))
    for kernel in compiled_kernels(target, call._replace(max_scores=torch.zeros(1, 2, 4, 32))):
        yield f"{kernel.name} with a score function", kernel


def latent(target):
    call, dtype = problem("bf16", 576, False), LATENT[target.arch]
    k = call.k.to(dtype)
    scale = None if dtype == call.q.dtype else torch.ones(k.shape[:3])
    call = call._replace(k=k, v=k[..., :512], k_scale=scale, v_scale=scale)
    for kernel in compiled_kernels(target, call):
        yield f"{kernel.name} latent {dtype}", kernel
