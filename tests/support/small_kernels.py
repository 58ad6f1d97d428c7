"""Compiles the merge, mask and cache kernels for absent GPUs: ``small_kernels.py ARCH...``.

A script, because kernels that were defined for Triton's interpreter cannot be compiled.
"""

import re
import sys

import torch

from fmha._append import forms_of
from fmha._append import launch as append
from fmha._append.step import Options, describe
from fmha._merge import launch as merge
from fmha._merge.parts import Part
from fmha._spec.addressing import Operand
from fmha._spec.target import parse_target
from fmha._tiles import launch as tiles
from fmha._tiles import rows
from fmha.native._triton import compile_launch


def mask(*shape):
    return Operand.of("dense", torch.zeros(shape, dtype=torch.bool))


def streaming_launches():
    """Those that must run at the speed of memory. The merges have every option on."""
    parts = [
        Part(torch.zeros(1, 8, 1, 2, 128, dtype=dtype), torch.zeros(1, 1, 2, 8), ((0, 4), (4, 8)))
        for dtype in (torch.float32, torch.bfloat16, torch.float32)
    ]
    k = Operand.of("k", torch.zeros(1, 8, 2, 2, 128).bfloat16())
    index = Operand.of("index", torch.zeros(1, 2, 1, 8).int())
    return [
        *rows.plan_take(k, k, index, heads=(1, 1))[1],
        merge.plan("merge_forward", parts, 2, True)[0],
        merge.plan("merge_backward", parts + parts[1:], 2, True)[0],
        tiles.plan_classify(mask(16, 16))[1],
    ]


def append_launches():
    """Between them they have each way to find a token's place, and each format."""
    new, numbers = torch.zeros(1, 4, 2, 64).bfloat16(), torch.zeros(2, dtype=torch.int32)
    common = {"k": new, "v": new, "q": new, "cos": torch.zeros(9, 8), "sin": torch.zeros(9, 8)}
    packed = dict.fromkeys(["q_start", "new_start"], torch.zeros(3, dtype=torch.int32))
    float8 = new.to(torch.float8_e4m3fn)
    flash = {"lengths": numbers, "first_positions": numbers, "k_cache": new, "v_cache": float8}
    paged = {"k_len": numbers, "pages": torch.zeros(2, 2).int(), "k_scale": torch.zeros(1, 4, 1)}
    paged |= {"k_cache": float8, "v_cache": float8, "v_scale": torch.zeros(2).double()}
    padded = {"k_len": numbers, "k_start": numbers, "k_scale_shift": new[..., 0].int()}
    padded |= {"k_cache": new[..., :16].int(), "v_cache": new[..., :10].int()}
    steps = [(common | flash, Options(True)), (common | packed | paged, Options(page_size=2))]
    steps.append((common | packed | padded, Options(rotary_start=48)))
    return [append.plan(describe(forms_of(tensors), options)) for tensors, options in steps]


def other_launches():
    start = Operand.of("start", torch.zeros(4, 2, dtype=torch.int32))
    return [
        *(tiles.plan_classify(mask(queries, 5))[1] for queries in (1, 5)),
        rows.plan_compact(mask(1, 2, 1, 8), 8, -8, 0)[1],
        *tiles.plan_summarize(start, start, 4)[1],
        *append_launches(),
    ]


def launches():
    return streaming_launches() + other_launches()


def kernels_for(target):
    return [(launch.name, compile_launch(launch, target)) for launch in launches()]


if __name__ == "__main__":
    for target in map(parse_target, sys.argv[1:]):
        for launch in streaming_launches():
            code = compile_launch(launch, target).asm
            if "ptx" in code:
                assert re.search(r"ld\.global\S*\.v4", code["ptx"]), launch.kernel
            else:
                assert "load_dwordx4" in code["amdgcn"] or "load_b128" in code["amdgcn"]
        for launch in other_launches():
            compile_launch(launch, target)
