"""Large layers through FlashAttention's names, against PyTorch's ways to the same result."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from benchmarks import timing
from benchmarks.suite import (
    FORWARD,
    TRAINING,
    Bar,
    Figures,
    Options,
    Result,
    Suite,
    describe_failure,
)
from benchmarks.timing import Step
from benchmarks.versus import OURS, error_of
from fmha.integrations.flash_attn._version2 import flash_attn_func, flash_attn_varlen_func

Tensor = torch.Tensor
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # On [1, tokens, heads, size].
_TOLERANCE = 0.05  # Rounding to bfloat16 adds up over the layers.


class Model(NamedTuple):
    layers: int
    heads: int
    groups: int
    size: int
    documents: tuple[int, ...]  # With one, attention has no mask; with more, each is causal.
    is_gated: bool


MODELS = {
    "flux-block": Model(1, 24, 24, 128, (4608,), is_gated=False),
    "llama-packed": Model(4, 32, 8, 64, (2300, 120, 1490, 700, 60, 1810, 310, 1402), is_gated=True),
}


class _Layer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        width, self.model = model.heads * model.size, model
        self.qkv = nn.Linear(width, width + 2 * model.groups * model.size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width * (1 + model.is_gated), bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        _, heads, groups, size, _, is_gated = self.model
        qkv = self.qkv(F.rms_norm(x, x.shape[2:])).unflatten(2, (-1, size))
        q, k, v = qkv.split([heads, groups, groups], 2)
        x = x + self.out(attend(F.rms_norm(q, [size]), F.rms_norm(k, [size]), v).flatten(2))
        hidden = self.up(F.rms_norm(x, x.shape[2:]))
        if is_gated:
            gate, hidden = hidden.chunk(2, 2)
        return x + self.down(F.silu(gate) * hidden if is_gated else F.gelu(hidden))


def _heads_first(function: Callable[..., Tensor], *inputs: Tensor, **options: object) -> Tensor:
    return function(*(x.transpose(1, 2) for x in inputs), **options).transpose(1, 2)


def _on(backend: SDPBackend, *inputs: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return _heads_first(F.scaled_dot_product_attention, *inputs)


def _contenders(model: Model, device: str) -> dict[str, Attend]:
    lengths, longest = model.documents, max(model.documents)
    if len(lengths) == 1:
        peers = {"FA2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}
        return {
            OURS: flash_attn_func,
            **{name: functools.partial(_on, x) for name, x in peers.items()},
        }
    starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    document, total = torch.repeat_interleave(starts.diff()), sum(lengths)
    rows, flex = torch.arange(total, device=device), torch.compile(flex_attention)

    def sees(_: object, __: object, query: Tensor, key: Tensor) -> Tensor:
        return (document[query] == document[key]) & (key <= query)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flash_attn_varlen_func(
            q[0], k[0], v[0], starts, starts, longest, longest, causal=True
        )[None]

    def varlen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = (x[0].repeat_interleave(model.heads // model.groups, 1) for x in (k, v))
        out = varlen_attn(q[0], k, v, starts, starts, longest, longest, window_size=(-1, 0))
        assert isinstance(out, Tensor)
        return out[None]

    dense, blocks = (
        sees(0, 0, rows[:, None], rows),
        create_block_mask(sees, 1, 1, total, total, device),
    )
    sdpa = functools.partial(F.scaled_dot_product_attention, attn_mask=dense)
    return {
        OURS: ours,
        "SDPA": functools.partial(_heads_first, sdpa, enable_gqa=True),
        "varlen_attn": varlen,
        "Flex": functools.partial(_heads_first, flex, block_mask=blocks, enable_gqa=True),
    }


def measure(row: str, options: Options, device: str = "cuda") -> Result:
    model = MODELS[row]
    torch.manual_seed(0)
    with torch.device(device):
        layers = nn.ModuleList(_Layer(model) for _ in range(model.layers)).bfloat16()
        x, grad = torch.randn(2, 1, sum(model.documents), model.heads * model.size).bfloat16()

    def forward(attend: Attend) -> Tensor:
        return functools.reduce(lambda hidden, layer: layer(hidden, attend), layers, x)

    def training(attend: Attend) -> list[Tensor]:
        out = forward(attend)
        return [out.detach(), *torch.autograd.grad(out, [*layers.parameters()], grad)]

    figures: dict[str, Figures] = {}
    steps: dict[tuple[str, str], Step] = {}
    results = []
    for name, attend in _contenders(model, device).items():
        passes = {FORWARD: torch.no_grad()(forward), TRAINING: training}
        own = {(name, each): functools.partial(passes[each], attend) for each in options.passes}
        try:
            results.append([forward(attend).detach(), *training(attend)[1:2]])
            for step in own.values():
                step()
        except Exception as refusal:
            figures[name] = Figures(failure=describe_failure(refusal))
            continue
        figures[name] = Figures(error=(error := error_of(results[-1], results[0])))
        if error <= _TOLERANCE:
            steps.update(own)
        else:
            figures[name].failure, figures[name].wrong = f"WRONG RESULT: error {error:.2g}", True
    figures[OURS].bar = Bar(1.0, [name for name in figures if name != OURS])
    for (name, each), time in timing.wall_ms(steps, options.repeats, device).items():
        figures[name].times[each] = time
    sizes = f"{sum(model.documents)} tokens, H={model.heads}:{model.groups}, K={model.size}"
    return Result(row, f"{model.layers} of its layers, {sizes}; wall clock", "ms", figures)


SUITE = Suite("blocks", list(MODELS), measure)
