"""Trains a small byte-level GPT with grouped heads on documents packed end to end.

python examples/train_gpt.py                    # Python's own language reference
python examples/train_gpt.py --text book.txt    # blank lines separate documents
python examples/train_gpt.py --attention both   # again on torch's SDPA, for comparison
"""

from __future__ import annotations

import argparse
import contextlib
import math
import random
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

import fmha
from fmha.attn_bias import BlockDiagonalCausalMask

VOCABULARY = 256
DOCUMENT_START = 0  # The byte from which a document's first byte is predicted.
DOCUMENTS_MULTIPLE = 32
ROTARY_BASE = 10_000
UNTIMED_STEPS = 3  # The first steps compile kernels.
FINAL_STEPS = 20  # The final loss is the mean over this many steps.


class Config(NamedTuple):
    layers: int
    groups: int  # Key and value heads.
    heads_per_group: int
    head_size: int
    rows: int
    row_length: int
    steps: int
    learning_rate: float

    @property
    def width(self) -> int:
        return self.groups * self.heads_per_group * self.head_size


CPU_CONFIG = Config(2, 2, 2, 32, rows=4, row_length=512, steps=300, learning_rate=4e-3)
GPU_CONFIG = Config(4, 2, 4, 64, rows=8, row_length=2048, steps=150, learning_rate=1e-3)

# Takes q [1, tokens, groups, heads, K] and k, v [1, tokens, groups, 1, K]; returns q's shape.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def fmha_attention(lengths: list[int], config: Config, device: torch.device) -> Attend:
    """fmha plans anew for each number of documents and each bound on their lengths.

    That takes milliseconds, so the number is rounded up with empty ones, and the bound is a row's.
    """
    padded = torch.tensor([0, *lengths] + [0] * (-len(lengths) % DOCUMENTS_MULTIPLE))
    starts = padded.cumsum(0, dtype=torch.int32).to(device, non_blocking=True)
    bound = max(config.row_length, *lengths)
    mask = BlockDiagonalCausalMask.from_cu_seqlens(starts, max_seqlen_q=bound)
    return lambda q, k, v: fmha.memory_efficient_attention(q, k, v, mask)


def sdpa_attention(lengths: list[int], config: Config, device: torch.device) -> Attend:
    """The same attention in torch, which needs a dense mask for each row of the batch."""
    document = torch.repeat_interleave(torch.tensor(lengths)).to(device, non_blocking=True)
    document = document.view(config.rows, 1, config.row_length)
    mask = (document[..., :, None] == document[..., None, :]).tril()

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        grouped, rows = q.shape, (config.rows, config.row_length, -1, config.head_size)
        q, k, v = (x.expand(grouped).reshape(rows).transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).reshape(grouped)

    return attend


ATTENTIONS = {"fmha": fmha_attention, "sdpa": sdpa_attention}


def rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding."""
    a, b = x.chunk(2, dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        self.head_shape = (config.groups, config.heads_per_group + 2, config.head_size)
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, math.prod(self.head_shape), bias=False)
        self.projection = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, angles: torch.Tensor, attend: Attend) -> torch.Tensor:
        # Each group has several query heads, then one key head and one value head.
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, self.head_shape)
        q, k, v = heads.split([heads.shape[3] - 2, 1, 1], dim=3)
        x = x + self.projection(attend(rotate(q, angles), rotate(k, angles), v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.pairs = config.head_size // 2
        self.embedding = nn.Embedding(VOCABULARY, config.width)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.head = nn.Sequential(nn.LayerNorm(config.width), nn.Linear(config.width, VOCABULARY))

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, attend: Attend
    ) -> torch.Tensor:
        frequencies = ROTARY_BASE ** -(torch.arange(self.pairs, device=tokens.device) / self.pairs)
        angles = positions[:, None, None, None] * frequencies
        x = self.embedding(tokens)[None]
        for block in self.blocks:
            x = block(x, angles, attend)
        return self.head(x)[0]


def read_documents(path: Path | None) -> list[bytes]:
    """Paragraphs, each with the indented text that follows it."""
    text = "\n\n".join(topics.values()).encode() if path is None else path.read_bytes()
    paragraphs = re.split(rb"\n\s*\n(?=\S)", text)
    return [paragraph for paragraph in dict.fromkeys(paragraphs) if paragraph.strip()]


def packed_batches(documents: list[bytes], config: Config) -> Iterator[list[bytes]]:
    """Shuffled documents that fill each row exactly; one that overflows goes on in the next."""
    generator = random.Random(0)
    batch: list[bytes] = []
    filled = 0
    while True:
        for document in generator.sample(documents, len(documents)):
            while document:
                room = config.row_length - filled % config.row_length
                piece, document = document[:room], document[room:]
                batch.append(piece)
                filled += len(piece)
                if filled == config.rows * config.row_length:
                    yield batch
                    batch, filled = [], 0


def to_tensors(batch: list[bytes], device: torch.device) -> list[torch.Tensor]:
    """Input tokens, target tokens and positions within each document."""
    lengths = torch.tensor([len(document) for document in batch])
    targets = torch.frombuffer(bytearray().join(batch), dtype=torch.uint8).long()
    positions = torch.arange(len(targets)) - (lengths.cumsum(0) - lengths).repeat_interleave(
        lengths
    )
    tokens = targets.roll(1).masked_fill(positions == 0, DOCUMENT_START)
    return [x.to(device, non_blocking=True) for x in (tokens, targets, positions)]


class Result(NamedTuple):
    losses: list[float]
    tokens_per_second: float


def train(attention: str, documents: list[bytes], config: Config, device: torch.device) -> Result:
    torch.manual_seed(0)
    model = GPT(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(  # Up over the first tenth, then down to zero.
        optimizer, lambda step: min(10 * (step + 1) / config.steps, 1 - step / config.steps)
    )
    batches, losses, seconds = packed_batches(documents, config), [], []
    progress = tqdm(range(config.steps), desc=attention, unit="step")
    for _ in progress:
        start, batch = time.perf_counter(), next(batches)
        tokens, targets, positions = to_tensors(batch, device)
        attend = ATTENTIONS[attention]([len(document) for document in batch], config, device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(model(tokens, positions, attend), targets)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    timed = seconds[UNTIMED_STEPS:] or seconds
    return Result(losses, config.rows * config.row_length * len(timed) / sum(timed))


def main(argv: list[str] | None = None) -> dict[str, Result]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="a text file to train on")
    parser.add_argument("--attention", choices=[*ATTENTIONS, "both"], default="fmha")
    parser.add_argument("--op", help="force a backend, such as triton or portable")
    parser.add_argument("--steps", type=int, help="how many steps to train for")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    try:
        device, documents = torch.device(args.device), read_documents(args.text)
        forced = fmha.force(args.op) if args.op else contextlib.nullcontext()
    except (OSError, RuntimeError, ValueError) as error:
        parser.error(str(error))
    if not documents:
        parser.error(f"{args.text} holds no text")
    if args.steps is not None and args.steps < 1:
        parser.error(f"--steps is {args.steps}; it must be at least 1")
    config = GPU_CONFIG if device.type == "cuda" else CPU_CONFIG
    config = config._replace(steps=args.steps or config.steps)
    print(
        f"{len(documents):,} documents, {sum(map(len, documents)):,} bytes, on {device}\n{config}"
    )

    names = list(ATTENTIONS) if args.attention == "both" else [args.attention]
    with forced, fmha.record() as report:
        results = {name: train(name, documents, config, device) for name in names}
    if "fmha" in results:
        print(f"\n{report}")
    print(f"\n{'attention':<10}{'first loss':>12}{'final loss':>12}{'tokens/s':>12}")
    for name, (losses, speed) in results.items():
        final = losses[-FINAL_STEPS:]
        print(f"{name:<10}{losses[0]:>12.4f}{sum(final) / len(final):>12.4f}{speed:>12,.0f}")
    return results


if __name__ == "__main__":
    main()
