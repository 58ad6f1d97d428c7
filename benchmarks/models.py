"""Wall-clock time of whole models on inputs so small that the host is the limit.

fmha and SDPA differ by a few percent here. So they share one set of random weights, and take many
short turns. The Llama rows need transformers; their layers are those of Llama 3.2 1B.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

import fmha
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
from benchmarks.versus import FUNCTIONS, PEER, Attend, Prepare, Tensors, against_sdpa

_HEAD_SIZE, _PROMPT, _PATCH = 64, 32, 16
_TOLERANCE = 0.1  # Rounding to bfloat16 adds up over the layers.


class Setting(NamedTuple):
    """Tests shrink these."""

    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    layers: int = 16
    compiled_layers: int = 4
    width: int = 2048  # A multiple of 256.
    vocabulary: int = 32000
    compiler: str = "inductor"
    vit_layers: int = 12
    vit_width: int = 768
    pixels: int = 224


def _llama(setting: Setting, layers: int) -> Any:
    import transformers

    fmha.integrations.transformers.install()
    config = transformers.LlamaConfig(
        vocab_size=setting.vocabulary,
        hidden_size=setting.width,
        intermediate_size=4 * setting.width,
        num_hidden_layers=layers,
        num_attention_heads=setting.width // _HEAD_SIZE,
        num_key_value_heads=setting.width // _HEAD_SIZE // 4,
        tie_word_embeddings=True,
        pad_token_id=0,
        eos_token_id=None,  # So that every turn makes as many tokens.
    )
    with torch.device(setting.device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=setting.dtype)


def _batch(setting: Setting, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens, and a mask that pads on the right all sequences but the first."""
    with torch.device(setting.device):
        lengths = torch.linspace(length, length // 2, batch)
        mask = (torch.arange(length) < lengths[:, None]).long()
        return torch.randint(1, setting.vocabulary, (batch, length)), mask


def _generate(
    setting: Setting, *, batch: int, new: int, static: bool = False, grows: bool = False
) -> Prepare:
    """If the prompt `grows`, a contender never sees a length twice, as in a conversation."""
    import transformers

    model = _llama(setting, setting.compiled_layers if static else setting.layers).eval()
    tokens, mask = _batch(setting, batch, _PROMPT)
    options: dict[str, Any] = {"max_new_tokens": new, "do_sample": False}
    cache = None
    if static:  # One cache for all turns, since a CUDA graph holds its addresses.
        cache = transformers.StaticCache(model.config, max_cache_len=_PROMPT + new)
        mode = "reduce-overhead" if setting.compiler == "inductor" else None
        config = transformers.CompileConfig(backend=setting.compiler, mode=mode)
        config._compile_all_devices = True
        options |= {"past_key_values": cache, "compile_config": config}

    def prepare(name: str) -> tuple[Tensors, Mapping[str, Step]]:
        prompt, visible = tokens, mask.flip(1)

        def step(**extras: Any) -> Any:
            nonlocal prompt, visible
            if grows:
                prompt, visible = (torch.cat([x, x[:, -new:]], 1) for x in (prompt, visible))
            model.config._attn_implementation = name.lower()
            if cache is not None:
                cache.reset()
            return model.generate(prompt, attention_mask=visible, **options, **extras)

        step()
        # On given tokens: rounding may change the likeliest one, and with it all later logits.
        checked = step(
            prefix_allowed_tokens_fn=lambda _, so_far: [len(so_far)],
            output_logits=True,
            return_dict_in_generate=True,
        )
        return checked.logits, {FORWARD: step}

    return prepare


def _train(setting: Setting) -> Prepare:
    model = _llama(setting, setting.layers).train()
    tokens, mask = _batch(setting, 4, 128)
    labels, first = tokens.where(mask.bool(), -100), model.model.layers[0].self_attn

    def prepare(name: str) -> tuple[Tensors, Mapping[str, Step]]:
        def step() -> Tensors:
            model.config._attn_implementation = name.lower()
            model.zero_grad()
            loss = model(tokens, attention_mask=mask, labels=labels, use_cache=False).loss
            loss.backward()
            return loss.detach(), first.q_proj.weight.grad, first.v_proj.weight.grad

        return step(), {TRAINING: step}

    return prepare


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, attend: Attend) -> torch.Tensor:
        qkv = self.qkv(self.norm1(x)).reshape(*x.shape[:2], 3, -1, _HEAD_SIZE)
        q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
        x = x + self.proj(attend(q, k, v, dropout_p=0.0).transpose(1, 2).reshape(x.shape))
        return x + self.mlp(self.norm2(x))


class _ViT(nn.Module):
    """A vision transformer, in timm's manner."""

    def __init__(self, layers: int, width: int, pixels: int) -> None:
        super().__init__()
        self.embed = nn.Conv2d(3, width, _PATCH, _PATCH)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(1, 1 + (pixels // _PATCH) ** 2, width))
        self.blocks = nn.ModuleList(_Block(width) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 1000)

    def forward(self, image: torch.Tensor, attend: Attend) -> torch.Tensor:
        x = torch.cat([self.token, self.embed(image).flatten(2).mT], 1) + self.positions
        for block in self.blocks:
            x = block(x, attend)
        return self.head(self.norm(x)[:, 0])


def _vit(setting: Setting) -> Prepare:
    with torch.device(setting.device):
        model = _ViT(setting.vit_layers, setting.vit_width, setting.pixels).to(setting.dtype).eval()
        image = torch.randn(1, 3, setting.pixels, setting.pixels, dtype=setting.dtype)

    def prepare(name: str) -> tuple[Tensors, Mapping[str, Step]]:
        step = torch.no_grad()(lambda: model(image, FUNCTIONS[name]))
        return [step()], {FORWARD: step}

    return prepare


class _Row(NamedTuple):
    build: Callable[[Setting], Prepare]
    turns: int  # For each repeat: the shorter the step, the more.
    description: str


_ROWS = {
    "generate-1": _Row(
        functools.partial(_generate, batch=1, new=8),
        2,
        f"Llama, {{layers}} layers, 8 tokens after 1x{_PROMPT}",
    ),
    "generate-new": _Row(
        functools.partial(_generate, batch=1, new=8, grows=True),
        1,
        "Llama, {layers} layers, 8 tokens after a prompt that grows by 8 in each turn",
    ),
    "generate-8": _Row(
        functools.partial(_generate, batch=8, new=8),
        2,
        f"Llama, {{layers}} layers, 8 tokens after 8x{_PROMPT}, padded on the left",
    ),
    "train-padded": _Row(_train, 3, "Llama, {layers} layers, 4x128 padded tokens"),
    "vit-b": _Row(_vit, 10, "ViT-B/16, one image of {pixels}x{pixels}"),
    "generate-static": _Row(
        functools.partial(_generate, batch=1, new=24, static=True),
        3,
        f"Llama, {{compiled_layers}} layers, 24 tokens after 1x{_PROMPT}, compiled, static cache",
    ),
}


def measure(row: str, options: Options, setting: Setting | None = None) -> Result:
    (build, turns, description), setting = _ROWS[row], setting or Setting()
    torch.manual_seed(0)
    try:
        prepare = build(setting)
    except ImportError as error:
        figures = {PEER: Figures(failure=describe_failure(error))}
    else:
        clock = functools.partial(timing.wall_ms, device=setting.device)
        figures = against_sdpa(
            prepare, _TOLERANCE, Bar(1.0, [PEER]), clock, turns * options.repeats
        )
    return Result(row, f"{description.format(**setting._asdict())}; wall clock", "ms", figures)


SUITE = Suite("models", list(_ROWS), measure)
