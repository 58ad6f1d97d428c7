"""What each way into fmha costs: on the GPU against the direct call, on the host against SDPA."""

import collections
import contextlib
import functools
import statistics
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmha
from benchmarks import timing
from benchmarks.contest import Clock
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
from benchmarks.versus import PEER, error_of
from fmha.attn_bias import BlockDiagonalCausalMask, BlockDiagonalCausalWithOffsetPaddedKeysMask
from fmha.integrations.flash_attn import _version2, _version3

Tensor = torch.Tensor
DIRECT, INSTALLED = "direct", "installed"
# A function, and the form in which it takes a tensor ``[B, length, heads, size]``.
Way = tuple[Callable[..., Tensor], Callable[[Tensor], Tensor]]
_TOLERANCE = 2 * torch.finfo(torch.bfloat16).eps
# Batch, queries, keys, heads, key heads and head size.
SIZES = {
    "device": (2, 4096, 4096, 32, 8, 128),
    "host": (1, 64, 64, 4, 4, 64),
    "device-cache": (64, 1, 4096, 32, 8, 128),
    "host-cache": (1, 1, 1024, 32, 8, 128),
}


def _same(x: Tensor) -> Tensor:
    return x


def _heads_first(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def _tokens(x: Tensor) -> Tensor:
    return x.flatten(0, 1)


def _ways(row: str, device: str) -> dict[str, Way]:
    """The one that the others are measured against comes first."""
    (batch, queries, keys, heads, groups, _), partial = SIZES[row], functools.partial
    starts = torch.arange(batch + 1, dtype=torch.int32, device=device) * queries
    lengths: dict[str, Any] = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
    varlen = partial(
        _version2.flash_attn_varlen_func,
        **lengths,
        max_seqlen_q=queries,
        max_seqlen_k=queries,
        causal=True,
    )
    sdpa = partial(
        F.scaled_dot_product_attention, is_causal=queries > 1, enable_gqa=heads != groups
    )

    def direct(mask: Any, in_one_row: bool) -> Way:
        def form(x: Tensor) -> Tensor:
            return (_tokens(x)[None] if in_one_row else x).unflatten(2, (groups, -1))

        return partial(fmha.memory_efficient_attention, attn_bias=mask), form

    if row.endswith("cache"):
        slots = BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
            [1] * batch, keys, [keys] * batch, device=device
        )
        used = torch.full((batch,), keys, dtype=torch.int32, device=device)
        first = {PEER: (sdpa, _heads_first)} if "host" in row else {DIRECT: direct(slots, True)}
        return first | {
            "kvcache": (partial(_version2.flash_attn_with_kvcache, cache_seqlens=used), _same)
        }

    ways: dict[str, Way] = (
        {PEER: (sdpa, _heads_first)}
        if row == "host"
        else {DIRECT: direct(fmha.LowerTriangularMask(), False)}
    )
    ways[INSTALLED] = sdpa, _heads_first
    ways["flash_attn"] = partial(_version2.flash_attn_func, causal=True), _same
    ways["flash_attn_3"] = partial(_version3.flash_attn_func, causal=True), _same
    if row == "device":
        ways["direct, packed"] = direct(
            BlockDiagonalCausalMask.from_seqlens([queries] * batch, device=device), True
        )
    ways["varlen"] = varlen, _tokens
    return ways | _libraries(row, heads != groups)


def _libraries(row: str, has_groups: bool) -> dict[str, Way]:
    """On the host, each is measured against that library's own way to SDPA."""
    ways: dict[str, Way] = {}
    with contextlib.suppress(ImportError):
        from diffusers.models.attention_dispatch import AttentionBackendName, dispatch_attention_fn

        fmha.integrations.diffusers.install()
        for name, backend in {"diffusers": "fmha", "diffusers, SDPA": "native"}.items():
            options = {"backend": AttentionBackendName(backend), "enable_gqa": has_groups}
            ways[name] = functools.partial(dispatch_attention_fn, is_causal=True, **options), _same
    with contextlib.suppress(ImportError):
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        fmha.integrations.transformers.install()
        layer = types.SimpleNamespace(is_causal=True)

        def attend(function: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return function(layer, q, k, v, None)[0]

        for name, key in {"transformers": "fmha", "transformers, SDPA": "sdpa"}.items():
            ways[name] = functools.partial(attend, ALL_ATTENTION_FUNCTIONS[key]), _heads_first
    return {name: way for name, way in ways.items() if row == "host" or PEER not in name}


def _context(name: str, row: str) -> contextlib.AbstractContextManager[Any]:
    if name == INSTALLED:
        return fmha.integrations.sdpa.install()
    # As in the row of the growing cache, since cuDNN builds a plan for every new length.
    return (
        sdpa_kernel(SDPBackend.FLASH_ATTENTION) if row == "host-cache" else contextlib.nullcontext()
    )


def _prepared(
    name: str, way: Way, tensors: list[Tensor], trains: bool
) -> tuple[list[Tensor], dict[str, Step]]:
    """Its results in the order of ``[B, length, heads, size]``, and its steps by pass."""
    attend, form = way
    *inputs, grad = map(form, tensors)
    if name.startswith("transformers"):  # Its output has the length first.
        grad = tensors[3]
    leaves = [x.detach().requires_grad_() for x in inputs]

    def training() -> list[Tensor]:
        out = attend(*leaves)
        return [out, *torch.autograd.grad(out, leaves, grad)]

    steps: dict[str, Step] = {FORWARD: lambda: attend(*inputs)} | (
        {TRAINING: training} if trains else {}
    )
    results = [attend(*inputs), *(training()[1:] if trains else ())]
    is_turned = [form is _heads_first and (i > 0 or grad is not tensors[3]) for i in range(4)]
    return [
        (_heads_first(x) if turned else x).flatten()
        for x, turned in zip(results, is_turned, strict=False)
    ], steps


def _bar(name: str, row: str, names: Mapping[str, Way]) -> Bar | None:
    if DIRECT in name or PEER in name:
        return None
    if "device" in row:
        return Bar(1 / 1.01, ["direct, packed" if name == "varlen" else DIRECT])
    return Bar(1 / 1.2, [own if (own := f"{name}, {PEER}") in names else PEER])


def measure(row: str, options: Options, device: str = "cuda") -> Result:
    kind = row.removeprefix("adapters-")
    batch, queries, keys, heads, groups, size = SIZES[kind]
    shapes = [
        (batch, n, count, size)
        for n, count in [(queries, heads), *[(keys, groups)] * 2, (queries, heads)]
    ]
    tensors = [torch.randn(shape, device=device, dtype=torch.bfloat16) for shape in shapes]
    ways, trains = _ways(kind, device), TRAINING in options.passes and "cache" not in row
    figures, steps, expected = {}, {}, None
    for name, way in ways.items():
        try:
            with _context(name, kind):
                results, own = _prepared(name, way, tensors, trains)
        except Exception as refusal:
            figures[name] = Figures(failure=describe_failure(refusal))
            continue
        expected = expected or results
        figures[name] = Figures(
            error=(error := error_of(results, expected)), bar=_bar(name, kind, ways)
        )
        if error <= _TOLERANCE:
            steps[name] = own
        else:
            figures[name].failure, figures[name].wrong = f"WRONG RESULT: error {error:.2g}", True

    # One cannot be timed while PyTorch's function is ours, so they take turns of one sample.
    clock: Clock = timing.host_us if "host" in row else timing.device_ms
    samples = collections.defaultdict(list)
    for name in timing.interleaved(dict.fromkeys(steps, tuple), options.repeats):
        with _context(name, kind):
            for key, time in clock({(name, each): x for each, x in steps[name].items()}, 1).items():
                samples[key].append(time)
    for (name, each), times in samples.items():
        figures[name].times[each] = statistics.median(times)
    description = f"{batch}x{queries}, {keys} keys, H={heads}:{groups}, K={size}, causal"
    is_host = "host" in row
    return Result(row, description + "; host time" * is_host, "us" if is_host else "ms", figures)


SUITE = Suite("adapters", [f"adapters-{row}" for row in SIZES], measure)
