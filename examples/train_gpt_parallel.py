"""Trains the GPT of train_gpt.py with each batch of documents divided among the ranks.

torchrun --nproc-per-node 4 examples/train_gpt_parallel.py
torchrun --nproc-per-node 2 examples/train_gpt_parallel.py --strategy ulysses --steps 50

The seed and the batches are those of train_gpt.py, and so are the losses, up to rounding.
"""

from __future__ import annotations

import argparse
import functools
import os
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import train_gpt
from torch import nn

from fmha.attn_bias import BlockDiagonalCausalMask
from fmha.distributed import ContextParallel


def train(
    parallel: ContextParallel,
    documents: list[bytes],
    config: train_gpt.Config,
    device: torch.device,
) -> Iterator[float]:
    """Yields the loss of each step, over all the tokens."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(train_gpt.GPT(config).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / config.steps, 1 - step / config.steps)
    )
    batches = train_gpt.packed_batches(documents, config)
    for _ in range(config.steps):
        # Every rank reads the same batch, and keeps its own tokens of it.
        batch = next(batches)
        mask = BlockDiagonalCausalMask.from_seqlens([len(each) for each in batch], device=device)
        whole = train_gpt.to_tensors(batch, device)
        tokens, targets, positions = (parallel.shard(x, mask) for x in whole)
        attend = functools.partial(parallel.attention, attn_bias=mask)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            losses = F.cross_entropy(model(tokens, positions, attend), targets, reduction="none")
        optimizer.zero_grad()
        # Shards may differ in length, and DistributedDataParallel averages over the ranks.
        (losses.sum() * dist.get_world_size() / len(whole[0])).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        yield parallel.unshard(losses.detach(), mask).mean().item()


def start_ranks(use_gpu: bool) -> torch.device:
    if not use_gpu:
        dist.init_process_group("gloo")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    # NCCL refuses ranks that share a GPU.
    dist.init_process_group("nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus else "gloo")
    return device


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--strategy", choices=["ring", "allgather", "ulysses"], default="ring")
    parser.add_argument("--steps", type=int, help="how many steps to train for")
    parser.add_argument("--cpu", action="store_true", help="use no GPU, even if there is one")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --nproc-per-node N")
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}; it must be at least 1")
    try:
        documents = train_gpt.read_documents(args.text)
    except OSError as error:
        parser.error(str(error))
    if not documents:
        parser.error(f"{args.text} holds no text")

    device = start_ranks(torch.cuda.is_available() and not args.cpu)
    config = train_gpt.GPU_CONFIG if device.type == "cuda" else train_gpt.CPU_CONFIG
    config = config._replace(steps=args.steps or config.steps)
    parallel = ContextParallel(strategy=args.strategy)
    for step, loss in enumerate(train(parallel, documents, config, device), 1):
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.6f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
