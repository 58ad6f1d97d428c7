"""Trains a GPT with dynamic sparse attention: a learned bias for each key, and a top-k mask.

Every layer scores each key's importance. The score is added to the attention logits, which trains
it, and it also ranks the blocks of keys: a block of queries attends to itself, to the block before
it and to the best few earlier ones. So every layer has a new mask on every step.

python examples/train_sparse.py
python examples/train_sparse.py --attention both   # again on torch's SDPA, for comparison
"""

from __future__ import annotations

import argparse
import functools
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm
from train_gpt import (
    FINAL_STEPS,
    GPT,
    UNTIMED_STEPS,
    Block,
    Config,
    Result,
    packed_batches,
    read_documents,
    to_tensors,
)

import fmha
from fmha.attn_bias import LowerTriangularMask, MaskedBias, TileMask

BLOCK = 128  # Whole tiles, so that the kernels skip all that is hidden.
TOP_K = 2
CPU_CONFIG = Config(2, 2, 2, 32, rows=1, row_length=2048, steps=200, learning_rate=4e-3)
GPU_CONFIG = Config(4, 2, 4, 64, rows=1, row_length=8192, steps=150, learning_rate=1e-3)


def top_k_mask(importance: Tensor) -> Tensor:
    """Bool ``[1, groups, 1, tokens, tokens]`` from ``[1, groups, 1, 1, tokens]``."""
    merit = importance.detach().unflatten(-1, (-1, BLOCK)).logsumexp(-1)
    block = torch.arange(merit.shape[-1], device=merit.device)
    age = block[:, None] - block
    best = torch.where(age > 1, merit, -torch.inf).topk(TOP_K).indices
    chosen = (best[..., None] == block).any(-2)
    visible = (chosen | (age <= 1)) & (age >= 0)
    return visible.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)


def fmha_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    attn_bias = MaskedBias(mask, bias, base=LowerTriangularMask())
    return fmha.memory_efficient_attention(q, k, v, attn_bias)


def sdpa_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor) -> Tensor:
    """The same attention in torch, which needs the mask and the bias as one tensor."""
    added = torch.where(mask.tril(), bias, -torch.inf)[0]
    q, k, v = (x.expand_as(q)[0].permute(1, 2, 0, 3) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, added).permute(2, 0, 1, 3)[None]


ATTENTIONS = {"fmha": fmha_attention, "sdpa": sdpa_attention}


class SparseBlock(Block):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.importance = nn.Linear(config.width, config.groups, bias=False)

    def forward(self, x: Tensor, angles: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        bias = self.importance(self.attention_norm(x)).mT[:, :, None, None].contiguous()
        self.mask = top_k_mask(bias)
        return super().forward(x, angles, functools.partial(attend, mask=self.mask, bias=bias))


def train(attention: str, config: Config, device: torch.device, seed: int) -> tuple[Result, GPT]:
    torch.manual_seed(seed)
    model = GPT(config)
    model.blocks = nn.ModuleList(SparseBlock(config) for _ in range(config.layers))
    optimizer = torch.optim.AdamW(model.to(device).parameters(), config.learning_rate)
    positions = torch.arange(config.row_length, device=device)
    batches, losses, seconds = packed_batches(read_documents(None), config), [], []
    progress = tqdm(range(config.steps), desc=attention, unit="step")
    for _ in progress:
        start = time.perf_counter()
        tokens, targets, _ = to_tensors(next(batches), device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(model(tokens, positions, ATTENTIONS[attention]), targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    timed = seconds[UNTIMED_STEPS:] or seconds
    return Result(losses, config.row_length * len(timed) / sum(timed)), model


def main(argv: list[str] | None = None) -> dict[str, tuple[Result, GPT]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--attention", choices=[*ATTENTIONS, "both"], default="fmha")
    parser.add_argument("--steps", type=int, help="how many steps to train for")
    parser.add_argument("--tokens", type=int, help=f"in a step; a multiple of {BLOCK}")
    parser.add_argument("--seed", type=int, default=0, help="of the initial weights")
    args = parser.parse_args(argv)
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}; it must be at least 1")
    if args.tokens is not None and (args.tokens < TOP_K * BLOCK or args.tokens % BLOCK):
        parser.error(f"--tokens is {args.tokens}; give a multiple of {BLOCK} from {TOP_K * BLOCK}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    config = GPU_CONFIG if device.type == "cuda" else CPU_CONFIG
    config = config._replace(
        steps=args.steps or config.steps, row_length=args.tokens or config.row_length
    )

    names = list(ATTENTIONS) if args.attention == "both" else [args.attention]
    with fmha.record() as report:
        results = {name: train(name, config, device, args.seed) for name in names}
    if "fmha" in results:
        print(f"\n{report}")
    last_block = results[names[0]][1].blocks[-1]
    assert isinstance(last_block, SparseBlock)
    print(f"\nThe last layer's last mask:\n{TileMask.from_dense(last_block.mask)}")
    print(f"\n{'attention':<10}{'first loss':>12}{'final loss':>12}{'tokens/s':>12}")
    for name, ((losses, speed), _) in results.items():
        final = losses[-FINAL_STEPS:]
        print(f"{name:<10}{losses[0]:>12.4f}{sum(final) / len(final):>12.4f}{speed:>12,.0f}")
    return results


if __name__ == "__main__":
    main()
