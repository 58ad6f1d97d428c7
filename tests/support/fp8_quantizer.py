"""Runs the quantizer of ``precision="fp8"`` alone."""

import torch
from poison import poisoning_allocator

from fmha._ops.draft import Draft
from fmha._spec.mask import Layout, MaskPart, MaskSpec
from fmha._spec.problem import Problem
from fmha._spec.target import actual_target
from fmha.backends.cutlass_fp8 import _quantize


def packed(q_start, k_start, device):
    starts = [torch.tensor(x, dtype=torch.int32, device=device) for x in (q_start, k_start)]
    return Layout(MaskPart.PACKED, *starts, None, max(q_start), max(k_start))


def problem_of(q, k, v, **mask):
    return Problem(q, k, v, MaskSpec(**mask), 1.0, 0.0, None, q.dtype, False)


def quantize(q, k, v, **mask):
    problem = problem_of(q, k, v, **mask)
    draft = Draft(problem, actual_target(q.device))
    draft.allocator = poisoning_allocator
    _quantize.plan(draft)
    tensors = draft.run_once(problem.tensors())
    return {name: tensors[name] for name in draft.allocated}
