"""Adds a backend of your own, and shows the dispatcher choosing it.

    python examples/custom_backend.py

The op is two matrix products, which is all that a handful of keys needs. It has no backward:
every forward returns the same log-sum-exp, so any other backend's backward can follow it.
"""

from __future__ import annotations

import torch

import fmha
from fmha.common import MaskPart, Problem, Resources, Target

MOST_KEYS = 16


class FewKeysOp(fmha.AttentionFwOpBase):
    NAME = "fewKeysF"
    SUPPORTED_DTYPES = frozenset({torch.float32, torch.float64})
    SUPPORTED_MASK_PARTS = frozenset({MaskPart.BIAS})
    SUPPORTS_CUSTOM_SCALE = True
    SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_BMGHK = True

    @classmethod
    def problem_reasons(cls, problem: Problem, target: Target) -> list[str]:
        keys = problem.k.shape[1]
        return [f"there are {keys} keys; needs at most {MOST_KEYS}"] if keys > MOST_KEYS else []

    @classmethod
    def resources(cls, problem: Problem, target: Target) -> Resources:
        scores = problem.q.shape[:-1].numel() * problem.k.shape[1]
        return Resources(workspace_bytes=2 * scores * problem.q.element_size())

    @classmethod
    def run(cls, problem: Problem, needs_gradient: bool) -> tuple[torch.Tensor, torch.Tensor]:
        scores = torch.einsum("bmghk,bngk->bghmn", problem.q, problem.k) * problem.scale
        if problem.mask.bias is not None:
            scores += problem.mask.bias
        lse = scores.logsumexp(-1)
        # A row that sees no key must give zeros.
        weights = scores.softmax(-1).masked_fill_(lse.isneginf()[..., None], 0)
        return torch.einsum("bghmn,bngk->bmghk", weights, problem.v).contiguous(), lse


def main() -> None:
    fmha.register(FewKeysOp, name="few_keys", before="cutlass")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    query = torch.randn(2, 256, 4, 64, device=device, requires_grad=True)
    with fmha.record() as report:
        for keys in (8, 8, 100):
            memory = torch.randn(2, keys, 4, 64, device=device)
            fmha.memory_efficient_attention(query, memory, memory).sum().backward()
    print(report, end="\n\n")
    print(fmha.compare(query, memory[:, :8], memory[:, :8]))


if __name__ == "__main__":
    main()
