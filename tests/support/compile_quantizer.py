"""Compiles the FP8 quantizer for an absent H100, and checks its instructions.

A script, because kernels that were defined for Triton's interpreter cannot be compiled.
"""

import re

import torch
from fp8_quantizer import packed, problem_of

from fmha._ops.draft import Draft
from fmha._spec.target import parse_target
from fmha.backends.cutlass_fp8 import _quantize
from fmha.native._triton import compile_launch


def compiled(size, value_size, cache_dtype=torch.bfloat16, **mask):
    q = torch.zeros(1, 8, 2, 2, size, dtype=torch.bfloat16)
    k, v = (torch.zeros(1, 8, 2, n, dtype=cache_dtype) for n in (size, value_size))
    draft = Draft(problem_of(q, k, v, **mask), parse_target("sm90"))
    _quantize.allocate(draft)
    return compile_launch(_quantize.launch_for(draft), draft.target)


def check(kernel, is_rotated=True):
    code = kernel.asm["ptx"]
    assert "cvt.rn.satfinite.e4m3x2.f32" in code
    assert ("wgmma.mma_async" in code) == is_rotated
    assert re.search(r"ld\.global\S*\.v4", code)
    assert re.search(r"st\.global\S*\.v[24]", code)
    assert not re.search(r"(ld|st)\.global\S*\.b16|st\.global\S*\.b8", code)


if __name__ == "__main__":
    check(compiled(128, 128, layout=packed([0, 3, 8], [0, 4, 8], "cpu")))
    check(compiled(128, 128, torch.float8_e4m3fn), is_rotated=False)
