"""Launches the forward kernel."""

from __future__ import annotations

import torch

from fmha._core.problem import Problem
from fmha.backends._native_training._alignment import readable
from fmha.backends.ck._arguments import launch, readable_bias
from fmha.backends.ck._variants import Variant


def forward(problem: Problem) -> tuple[torch.Tensor, torch.Tensor]:
    (q, k, v), strides = zip(*map(readable, problem[:3]), strict=True)
    batch, queries, groups, heads, _ = q.shape
    out = q.new_empty((batch, queries, groups, heads, v.shape[-1]))
    lse = q.new_empty((batch, groups, heads, queries), dtype=torch.float32)
    bias = readable_bias(problem, Variant.of(problem))
    fields = dict(zip("qkv", strides, strict=True))
    launch("forward", problem, fields, q=q, k=k, v=v, out=out, lse=lse, bias=bias)
    return out.to(problem.out_dtype), lse
