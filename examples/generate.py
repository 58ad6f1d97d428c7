"""Generates text from a paged key/value cache, and checks it against recomputing from scratch.

A small GPT first learns a few sentences by heart, then continues their beginnings as one batch. On
a GPU, a decoding step is captured in a CUDA graph once and replayed for every token.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from train_gpt import DOCUMENT_START, GPT, Attend, Config, fmha_attention, to_tensors

import fmha
from fmha.attn_bias import PagedBlockDiagonalCausalWithOffsetPaddedKeysMask as PagedMask

Tensor = torch.Tensor

CONFIG = Config(2, 2, 2, 32, rows=0, row_length=0, steps=80, learning_rate=3e-3)
PAGE_SIZE = 16
NEW_TOKENS = 48
# Each prompt, and how the sentence goes on.
SENTENCES = {
    "A cache": " keeps the keys and values of every earlier token.",
    "A page table says where": " in the cache each sequence has put its own keys.",
    "One long sequence is cut into pieces,": " so that no part of the card has to stand idle.",
}


def learn_by_heart(device: torch.device) -> GPT:
    torch.manual_seed(0)
    model = GPT(CONFIG).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), CONFIG.learning_rate)
    texts = [f"{prompt}{rest}\n".encode() for prompt, rest in SENTENCES.items()]
    tokens, targets, positions = to_tensors(texts, device)
    attend = fmha_attention([len(text) for text in texts], CONFIG, device)
    for _ in range(CONFIG.steps):
        with mixed_precision(device):
            loss = F.cross_entropy(model(tokens, positions, attend), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.requires_grad_(False)


def mixed_precision(device: torch.device) -> torch.autocast:
    # A graph would outlive the casts that autocast keeps.
    return torch.autocast(device.type, torch.bfloat16, device.type == "cuda", cache_enabled=False)


class PagedCache:
    """Every layer's keys and values, in pages that lie in any order."""

    def __init__(self, sequences: int, longest: int, device: torch.device) -> None:
        pages = sequences * -(-longest // PAGE_SIZE)
        self.table = torch.randperm(pages, device=device).int().view(sequences, -1)
        shape = (CONFIG.layers, 2, 1, pages * PAGE_SIZE, CONFIG.groups, 1, CONFIG.head_size)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        # Unused slots never affect a result, whatever they hold.
        self.layers = torch.full(shape, torch.nan, dtype=dtype, device=device)

    def attention(self, mask: PagedMask, sequences: Tensor, positions: Tensor) -> Attend:
        """For one pass through the model: each call stores its layer's new tokens, then attends."""
        rows = self.table[sequences, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        layers = iter(self.layers)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = next(layers)
            keys[:, rows], values[:, rows] = k, v
            return fmha.memory_efficient_attention(q, keys, values, mask)

        return attend


def pack(texts: list[list[int]], device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token, its sequence and its position; and where each sequence's last token is."""
    places = [(token, s, i) for s, text in enumerate(texts) for i, token in enumerate(text)]
    tokens, sequences, positions = torch.tensor(places, device=device).unbind(1)
    return tokens, sequences, positions, sequences.bincount().cumsum(0) - 1


def as_graph(step: Callable[[], None]) -> Callable[[], None]:
    """`step` must have run once, so that its kernels are compiled."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def generate(model: GPT, prompts: list[list[int]], device: torch.device) -> list[list[int]]:
    lengths = [len(prompt) for prompt in prompts]
    cache = PagedCache(len(prompts), max(lengths) + NEW_TOKENS, device)
    tokens, sequences, positions, last = pack(prompts, device)
    mask = PagedMask.from_seqlens(lengths, lengths, cache.table, PAGE_SIZE)
    newest = model(tokens, positions, cache.attention(mask, sequences, positions))[last].argmax(-1)

    mask = PagedMask.from_seqlens([1] * len(prompts), lengths, cache.table, PAGE_SIZE)
    everyone = torch.arange(len(prompts), device=device)

    def step() -> None:
        """Changes only tensors, in place, so that a replay goes on from where the last ended."""
        positions = mask.k_seqinfo.seqlen.long()
        mask.k_seqinfo.seqlen.add_(1)
        attend = cache.attention(mask, everyone, positions)
        newest.copy_(model(newest, positions, attend).argmax(-1))

    generated = [newest.clone()]
    step()
    generated.append(newest.clone())
    advance = as_graph(step) if device.type == "cuda" else step
    while len(generated) < NEW_TOKENS:
        advance()
        generated.append(newest.clone())
    return torch.stack(generated, 1).tolist()


def recompute(model: GPT, prompts: list[list[int]], device: torch.device) -> list[list[int]]:
    """Without a cache: the whole text goes through the model again for every token."""
    texts = prompts
    for _ in range(NEW_TOKENS):
        tokens, _, positions, last = pack(texts, device)
        attend = fmha_attention([len(text) for text in texts], CONFIG, device)
        newest = model(tokens, positions, attend)[last].argmax(-1).tolist()
        texts = [[*text, token] for text, token in zip(texts, newest, strict=True)]
    return [text[-NEW_TOKENS:] for text in texts]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=present, default=present[0])
    device = torch.device(parser.parse_args(argv).device)

    model = learn_by_heart(device)
    prompts = [[DOCUMENT_START, *prompt.encode()] for prompt in SENTENCES]
    with mixed_precision(device):
        with fmha.record() as report:
            generated = generate(model, prompts, device)
        expected = recompute(model, prompts, device)
    print(report, end="\n\n")
    for prompt, tokens in zip(SENTENCES, generated, strict=True):
        print(f"[{prompt}]{bytes(tokens).decode(errors='replace').rstrip()}")
    verdict = "the same as" if generated == expected else "NOT the same as"
    print(f"\nThe tokens are {verdict} those recomputed without a cache.")
    return int(generated != expected)


if __name__ == "__main__":
    sys.exit(main())
