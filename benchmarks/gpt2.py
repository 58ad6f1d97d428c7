"""GPT-2 on English prose, with an attention function of the caller's choice."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # Causal, on ``[B, M, H, K]``.

NAME = "openai-community/gpt2"
# Chapters of Python's reference, which its standard library carries. These have the least code.
_CHAPTERS = ("execmodel", "objects", "types", "specialnames")
_IMPLEMENTATION = "chosen_by_the_caller"


def add_option(parser: argparse.ArgumentParser) -> None:
    text = "a folder that holds GPT-2, in place of a download (default: %(default)s)"
    parser.add_argument("--model", default=NAME, metavar="FOLDER", help=text)


def _attention(module: Any, *inputs: Tensor, **_: Any) -> tuple[Tensor, None]:
    return module.attend(*(x.transpose(1, 2) for x in inputs[:3])), None


class Model:
    def __init__(self, source: str, dtype: torch.dtype, device: str) -> None:
        import transformers

        transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
        self._body = transformers.GPT2Model.from_pretrained(
            source, attn_implementation=_IMPLEMENTATION, dtype=dtype
        ).to(device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        prose = " ".join(word for name in _CHAPTERS for word in topics[name].split())
        tokens = tokenizer(prose, return_tensors="pt", verbose=False).input_ids[0]
        length = self._body.config.n_positions
        self.windows: Tensor = tokens.to(device).unfold(0, length, length)

    def loss(self, window: Tensor, attend: Attend) -> Tensor:
        """The mean cross-entropy of each token but the first."""
        for block in self._body.h:
            block.attn.attend = attend
        hidden = self._body(window[None], use_cache=False).last_hidden_state[0, :-1]
        # GPT-2's logits lie near -100, where bfloat16 has steps of 0.5: that noise would hide
        # what attention does.
        logits = hidden.float() @ self._body.wte.weight.float().T
        return torch.nn.functional.cross_entropy(logits, window[1:])
