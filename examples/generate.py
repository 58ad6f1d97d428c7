"""A small server: continuous batching over a paged cache, checked against recomputing.

A tiny GPT first learns a few answers by heart. Requests then join and leave one running batch,
share the pages of a system prompt, and have their prompts read in chunks. Whatever the mix, a step
changes only the values of four tensors, so on a GPU one CUDA graph serves every step.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from train_gpt import DOCUMENT_START, GPT, ROTARY_BASE, Config, fmha_attention, to_tensors

import fmha
from fmha.attn_bias import PagedBlockDiagonalCausalWithOffsetPaddedKeysMask as PagedMask

Tensor = torch.Tensor

CONFIG = Config(2, 1, 2, 64, rows=0, row_length=0, steps=400, learning_rate=3e-3)
PAGE_SIZE, PAGES = 16, 18  # Too few for all requests at once, so pages are used again.
LONGEST, LONGEST_ANSWER = 128, 36  # The most tokens of one request, and of its answer.
SLOTS = 4  # The most requests in one step.
STEP_TOKENS, CHUNK = 32, 24  # The most tokens in one step, of all requests and of one.
END = ord("\n")

SYSTEM_PROMPT = [DOCUMENT_START, *b"You explain caches in one line:"]  # Two whole pages.
# The step at which each question arrives, and the answer that the model learns.
QUESTIONS = {
    " A cache": (0, " keeps earlier keys and values."),
    " A page table, which has a row for each request, says": (0, " where its keys lie."),
    " A long prompt is read in chunks, so that": (3, " no other request waits."),
    " One graph": (9, " serves every mix of requests."),
    " Free pages": (10, " go to whoever is next."),
    " A prefix that all requests have in common is": (40, " stored only once."),
}
# How far a logit may be from the recomputed one. Wrong keys move them by far more.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05}


@dataclass(eq=False)
class Request:
    tokens: list[int]  # The prompt, then the answer so far.
    most_tokens: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # The tokens whose keys are in the cache.
    logits: list[Tensor] = field(default_factory=list)  # Behind each token of the answer.


class Engine:
    """The model and its cache. It runs any step that fits its tensors."""

    def __init__(self, model: GPT, device: torch.device, dtype: torch.dtype) -> None:
        def integers(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self.model = model
        self.graph: torch.cuda.CUDAGraph | None = None
        self.tokens, self.starts = integers(STEP_TOKENS), integers(SLOTS + 1)
        self.lengths, self.table = integers(SLOTS), integers(SLOTS, LONGEST // PAGE_SIZE)
        self.mask = PagedMask.from_cu_seqlens(
            self.starts, self.lengths, self.table, PAGE_SIZE, max_seqlen_q=CHUNK
        ).with_shared_prefix(len(SYSTEM_PROMPT))
        # Unused slots never affect a result, whatever they hold.
        shape = CONFIG.layers, PAGES, 2, PAGE_SIZE, CONFIG.groups, 1, CONFIG.head_size
        self.cache = torch.full(shape, torch.nan, dtype=dtype, device=device)
        frequencies = ROTARY_BASE ** -(torch.arange(model.pairs, device=device) / model.pairs)
        angles = torch.arange(LONGEST, device=device)[:, None] * frequencies
        self.rotary: dict[str, Any] = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}

        self.logits = self.forward()  # A step without requests, which compiles the kernels.
        if device.type == "cuda":
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.forward()

    def forward(self) -> Tensor:
        layers = iter(self.cache)

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = next(layers).unbind(1)
            rotated = fmha.append_to_cache(k, v, keys, values, self.mask, query=q, **self.rotary)
            assert rotated is not None
            return fmha.memory_efficient_attention(rotated, keys, values, self.mask)

        # At position 0 the model's own rotation does nothing, which leaves it to the append.
        return self.model(self.tokens, torch.zeros_like(self.tokens), attend)

    def run(self, batch: list[tuple[Request, int]]) -> Tensor:
        """Caches so many more tokens of each request, and returns the logits after the last."""
        tokens = [t for r, count in batch for t in r.tokens[r.cached : r.cached + count]]
        ends = list(itertools.accumulate(count for _, count in batch))
        fill(self.tokens, tokens)
        fill(self.starts, [0, *ends], rest=len(tokens))  # Idle slots have no tokens and no keys.
        fill(self.lengths, [request.cached + count for request, count in batch])
        for row, (request, count) in zip(self.table, batch, strict=False):
            fill(row, request.pages)
            request.cached += count
        if self.graph is None:
            self.logits = self.forward()
        else:
            self.graph.replay()
        return self.logits[[end - 1 for end in ends]].float().cpu()


def fill(tensor: Tensor, values: list[int], rest: int = 0) -> None:
    tensor.copy_(torch.tensor(values + [rest] * (len(tensor) - len(values))))


class Server:
    """Decides whose tokens go into each step, and who has which pages."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free_pages = torch.randperm(PAGES).tolist()
        self.shared_pages = self.take_pages(len(SYSTEM_PROMPT) // PAGE_SIZE)
        prefix = Request(SYSTEM_PROMPT, len(SYSTEM_PROMPT), self.shared_pages)
        while unread := len(prefix.tokens) - prefix.cached:
            engine.run([(prefix, min(unread, CHUNK))])

    def take_pages(self, count: int) -> list[int]:
        return [self.free_pages.pop() for _ in range(count)]

    def admit(self) -> None:
        """A request gets all the pages that it may need, so none ever has to be evicted."""
        while self.waiting and len(self.running) < SLOTS:
            needed = -(-self.waiting[0].most_tokens // PAGE_SIZE) - len(self.shared_pages)
            if needed > len(self.free_pages):
                return
            request = self.waiting.popleft()
            request.pages = self.shared_pages + self.take_pages(needed)
            request.cached = len(SYSTEM_PROMPT)
            self.running.append(request)

    def step(self) -> list[int]:
        """Returns how many tokens of each request it took."""
        self.admit()
        batch, room = [], STEP_TOKENS
        # Those that are answering need one token each, and prompts get the rest.
        for request in sorted(self.running, key=lambda r: len(r.tokens) - r.cached):
            if count := min(len(request.tokens) - request.cached, CHUNK, room):
                batch.append((request, count))
                room -= count
        for (request, _), logits in zip(batch, self.engine.run(batch), strict=True):
            if request.cached < len(request.tokens):
                continue
            request.logits.append(logits)
            request.tokens.append(int(logits.argmax()))
            if request.tokens[-1] == END or len(request.tokens) == request.most_tokens:
                self.running.remove(request)
                self.free_pages += request.pages[len(self.shared_pages) :]
        return [count for _, count in batch]


def serve(engine: Engine) -> list[Request]:
    server = Server(engine)
    requests: list[Request] = []
    mixes: list[list[int]] = []
    while len(requests) < len(QUESTIONS) or server.waiting or server.running:
        for question, (arrival, _) in QUESTIONS.items():
            if arrival == len(mixes):
                prompt = [*SYSTEM_PROMPT, *question.encode()]
                requests.append(Request(prompt, len(prompt) + LONGEST_ANSWER))
                server.waiting.append(requests[-1])
        mixes.append(server.step())
    print(f"{len(mixes)} steps, with these tokens of each request:")
    runs = [(mix, len(list(steps))) for mix, steps in itertools.groupby(mixes)]
    print(", ".join(f"{mix}" + f" x {n}" * (n > 1) for mix, n in runs), end="\n\n")
    return requests


def learn_by_heart(device: torch.device) -> GPT:
    torch.manual_seed(0)
    model = GPT(CONFIG).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), CONFIG.learning_rate)
    prompts = [bytes(SYSTEM_PROMPT[1:]) + question.encode() for question in QUESTIONS]
    answers = [f"{answer}\n".encode() for _, answer in QUESTIONS.values()]
    texts = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
    tokens, targets, positions = to_tensors(texts, device)
    is_answer = positions >= positions.new_tensor(
        [len(prompt) for prompt, text in zip(prompts, texts, strict=True) for _ in text]
    )
    attend = fmha_attention([len(text) for text in texts], CONFIG, device)
    for _ in range(CONFIG.steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens, positions, attend)
        losses = F.cross_entropy(logits.float(), targets, reduction="none")[is_answer]
        if losses.max() < 0.1:  # It is sure of every token.
            break
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    return model.requires_grad_(False)


def recompute(model: GPT, request: Request, device: torch.device) -> Tensor:
    """The logits behind the answer, from the text alone: no cache, pages or other requests."""
    tokens = torch.tensor(request.tokens[:-1], device=device)
    positions = torch.arange(len(tokens), device=device)
    logits = model(tokens, positions, fmha_attention([len(tokens)], CONFIG, device))
    return logits[-len(request.logits) :].float().cpu()


def check(model: GPT, requests: list[Request], device: torch.device, tolerance: float) -> bool:
    """It goes by the logits. Tokens alone would hide small faults, and differ at near ties."""
    served = torch.stack([logits for request in requests for logits in request.logits])
    expected = torch.cat([recompute(model, request, device) for request in requests])
    equal, error = (served.argmax(1) == expected.argmax(1)).sum(), (served - expected).abs().max()
    print(f"\n{equal} of {len(served)} tokens equal those recomputed without a cache.")
    print(f"Their logits differ by at most {error:.2g}; rounding allows {tolerance}.")
    return bool(error <= tolerance)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    parser.add_argument("--device", choices=present, default=present[0])
    device = torch.device(parser.parse_args(argv).device)
    dtype = torch.float16 if device.type == "cuda" else torch.float32

    model = learn_by_heart(device).to(dtype)
    with fmha.record() as report:
        requests = serve(Engine(model, device, dtype))
    print(report, end="\n\n")
    for request in requests:
        text = bytes(request.tokens[len(SYSTEM_PROMPT) + 1 :]).decode("latin-1")
        print(f"[{text[: -len(request.logits)]}]{text[-len(request.logits) :].rstrip()}")
    return int(not check(model, requests, device, TOLERANCE[dtype]))


if __name__ == "__main__":
    sys.exit(main())
