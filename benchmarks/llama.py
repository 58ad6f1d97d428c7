"""A training step of a transformers Llama, with ``attn_implementation`` "fmha" and "sdpa".

Run it with ``python -m benchmarks.llama``. The layers are those of Llama 3.2 1B.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import fmha
from benchmarks import report, timing

IMPLEMENTATIONS = ("sdpa", "fmha")
# Of 8192 tokens. Other totals cut them short, or repeat them.
_DOCUMENTS = (312, 1890, 77, 640, 2301, 1024, 133, 905, 48, 507, 355)
_BARS = {"causal": 1.0, "packed": 1.2}
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 2e-3, 0.05


@dataclasses.dataclass
class Figures:
    tokens_per_second: float
    milliseconds: float
    peak_gib: float


class Trainer:
    """One model and optimizer, whose attention is switched between steps."""

    def __init__(self, tokens: int, layers: int, width: int, device: str) -> None:
        import transformers

        fmha.integrations.transformers.install()
        config = transformers.LlamaConfig(
            vocab_size=32000,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=layers,
            num_attention_heads=width // 64,
            num_key_value_heads=width // 256,
            max_position_embeddings=tokens,
            tie_word_embeddings=True,
            use_cache=False,
        )
        torch.manual_seed(0)
        with torch.device(device):
            self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            self._tokens = torch.randint(config.vocab_size, (1, tokens))
            packed = torch.cat([torch.arange(length) for length in _DOCUMENTS])
            index = torch.arange(tokens)
            self._positions = {"causal": index[None], "packed": packed[index % len(packed)][None]}
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self._device = device

    def _backward(self, implementation: str, batch: str) -> torch.Tensor:
        self.model.config._attn_implementation = implementation
        self._optimizer.zero_grad()
        loss = self.model(
            self._tokens, position_ids=self._positions[batch], labels=self._tokens
        ).loss
        loss.backward()
        return loss.detach()

    def step(self, implementation: str, batch: str) -> None:
        self._backward(implementation, batch)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def check(self, batch: str) -> None:
        """That both give one loss, and one gradient for the first layer's queries."""
        weight = self.model.model.layers[0].self_attn.q_proj.weight
        theirs, ours = [(self._backward(x, batch), weight.grad.float()) for x in IMPLEMENTATIONS]
        errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs, strict=True)]
        if not (errors[0] <= _LOSS_TOLERANCE and errors[1] <= _GRADIENT_TOLERANCE):
            raise SystemExit(f"WRONG RESULT on {batch}: loss and gradient differ by {errors}.")

    def warm_up(self) -> None:
        for batch in _BARS:
            self.check(batch)
        self.step(IMPLEMENTATIONS[0], "causal")  # The optimizer allocates its state.

    def measure(self, batch: str, repeats: int) -> dict[str, Figures]:
        """Wall-clock medians, host included. The two take turns."""
        steps = {name: functools.partial(self.step, name, batch) for name in IMPLEMENTATIONS}
        held = torch.cuda.memory_allocated() / 2**20
        peaks = {name: held + timing.peak_mib(step, self._device) for name, step in steps.items()}
        return {
            name: Figures(1e3 * self._tokens.numel() / time, time, peaks[name] / 2**10)
            for name, time in timing.wall_ms(steps, repeats, self._device).items()
        }


def lines(batch: str, figures: dict[str, Figures]) -> Iterator[str]:
    for name, entry in figures.items():
        rate, time, peak = dataclasses.astuple(entry)
        yield f"{batch:<7} {name}  {rate:8.0f} tokens/s  {time:7.1f} ms  {peak:6.2f} GiB"
    speedup = figures["fmha"].tokens_per_second / figures["sdpa"].tokens_per_second
    verdict = "met" if speedup >= _BARS[batch] else "MISSED"
    yield f"{batch:<7} {speedup:.3f}x sdpa, bar {_BARS[batch]:.2f}x on an H100: {verdict}"


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.llama", description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048, help="a multiple of 256")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    trainer = Trainer(arguments.tokens, arguments.layers, arguments.width, "cuda")
    trainer.warm_up()
    results = {}
    for batch in _BARS:
        figures = trainer.measure(batch, arguments.repeats)
        print(*lines(batch, figures), sep="\n", flush=True)
        results[batch] = {name: dataclasses.asdict(entry) for name, entry in figures.items()}
    if arguments.json:
        arguments.json.write_text(json.dumps({**report.machine(), **results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
