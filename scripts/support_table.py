"""Writes docs/support.md from the registry: ``python scripts/support_table.py``.

Each cell is the answer of a backend's own capability check to a sample call.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

import fmha
from fmha import attn_bias as ab
from fmha._ops.capability import hardware_reasons
from fmha._spec.target import parse_target
from fmha.dispatch import _registry
from fmha.dispatch._order import BUILT_IN

PAGE = Path(__file__).parents[1] / "docs" / "support.md"

_MACHINES = {
    "sm75": "T4",
    "sm80": "A100",
    "sm89": "L4, RTX 40",
    "sm90": "H100, H200",
    "sm100": "B200",
    "sm120": "RTX 50",
    "gfx90a": "MI200",
    "gfx942": "MI300",
    "gfx1100": "RX 7900",
    "cpu": "",
}
_SAMPLE_TARGETS = ("sm90", "gfx942")
_LENGTH = 256


def _meta(*shape: int, dtype: torch.dtype = torch.float16) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _call(
    bias: Any = None,
    *,
    size: int = 64,
    value_size: int = 0,
    heads: Sequence[int] = (2,),
    dtype: torch.dtype = torch.float16,
    **options: Any,
) -> dict[str, Any]:
    key_heads = (heads[0], 1)[: len(heads)]
    return {
        "query": _meta(1, _LENGTH, *heads, size, dtype=dtype),
        "key": _meta(1, _LENGTH, *key_heads, size, dtype=dtype),
        "value": _meta(1, _LENGTH, *key_heads, value_size or size, dtype=dtype),
        "attn_bias": bias,
        **options,
    }


def _calls() -> dict[str, dict[str, Any]]:
    half = _LENGTH // 2
    queries, keys = [half, half], [half, 9]
    pages = torch.arange(4, dtype=torch.int32).view(2, 2)
    padded, gappy = ab.BlockDiagonalPaddedKeysMask, ab.BlockDiagonalGappyKeysMask
    paged = ab.PagedBlockDiagonalPaddedKeysMask.from_seqlens(
        queries, keys, pages, half // 2, device="cpu"
    )
    codes = _meta(1, _LENGTH, 2, 64, dtype=torch.float8_e4m3fn)
    return {
        "float16": _call(),
        "bfloat16": _call(dtype=torch.bfloat16),
        "float32": _call(dtype=torch.float32),
        "float64": _call(dtype=torch.float64),
        "float8_e4m3fn": _call(dtype=torch.float8_e4m3fn),
        **{f"Head size {size}": _call(size=size) for size in (36, 40, 128, 256, 512)},
        "Head sizes 192 and 128": _call(size=192, value_size=128),
        "Head sizes 576 and 512": _call(size=576, value_size=512),
        "Grouped heads": _call(heads=(2, 4)),
        "Causal": _call(ab.LowerTriangularMask()),
        "Window": _call(ab.LocalAttentionFromBottomRightMask(9, 0)),
        "Packed sequences": _call(ab.BlockDiagonalCausalMask.from_seqlens(queries, device="cpu")),
        "Padded keys": _call(padded.from_seqlens(queries, half, keys, device="cpu")),
        "Gappy keys": _call(gappy.from_seqlens(queries, [0, half, _LENGTH], keys, device="cpu")),
        "Paged keys": _call(paged),
        "Float8 cache": _call() | {"key": codes, "value": codes},
        "Boolean mask": _call(_meta(_LENGTH, _LENGTH, dtype=torch.bool)),
        "Key ranges": _call(ab.KeyRangeMask.causal_documents(queries, device="cpu")),
        "Bias": _call(_meta(_LENGTH, _LENGTH)),
        "Trainable bias": _call(_meta(_LENGTH, _LENGTH).requires_grad_()),
        "Dropout": _call(p=0.25),
        "Softcap": _call(softcap=30.0),
        "ALiBi": _call(alibi_slopes=_meta(2, dtype=torch.float32)),
        "Score function": _call(score_mod=lambda score, *indices: score.tanh()),
        "Partial": _call(is_partial=True),
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _runs_on(backend: _registry.Backend, target: str) -> bool:
    return not hardware_reasons(backend.ops[0], parse_target(target))


def _cell(backend: _registry.Backend, call: dict[str, Any]) -> str:
    target = next(name for name in _SAMPLE_TARGETS if _runs_on(backend, name))
    op, trains = (backend.forward, backend.backward), backend.backward is not None
    decision = fmha.explain(**call, target=target, op=op, needs_gradient=trains, precision="fp8")
    if decision._widened:
        return "widened"
    return "" if decision.forward is None else "F" if decision.backward is None else "FB"


def _order(target: str) -> str:
    tried, _ = _registry.ordered(parse_target(target))
    return ", ".join(f"`{x.name}`" for x in tried if x.name in BUILT_IN and _runs_on(x, target))


def _features(is_chosen: Callable[[_registry.Backend], bool]) -> str:
    backends = [x for x in _registry.backends() if x.name in BUILT_IN and is_chosen(x)]
    rows = ([name, *(_cell(x, call) for x in backends)] for name, call in _calls().items())
    return _table(["", *(f"`{x.name}`" for x in backends)], rows)


def _has_fp8(backend: _registry.Backend) -> bool:
    return backend.ops[0].SUPPORTS_FLOAT8_QUERY


def render() -> str:
    orders = ([f"`{name}`", cards, _order(name)] for name, cards in _MACHINES.items())
    return f"""# Support

<!-- Generated by scripts/support_table.py. Run that after changing a backend. -->

These tables state what each backend accepts. The tests have run on Hopper GPUs and CPUs only; for
other cards see [other NVIDIA GPUs](other-gpus.md) and [ROCm](rocm.md).

## By machine

{_table(["Target", "Cards", "Backends, in their usual order"], orders)}

Without a compiler, a native backend is passed over unless its kernel was built beforehand. For a
few queries over a long cache, the decoding backends go first. `cutlass_fp8` goes first in a call
that [asks for FP8](fp8.md), and is not tried in any other. [Dispatch](dispatch.md#the-order) has
the finer rules.

## By feature

Each row is a float16 call with head size 64, changed in the one way named, on an H100 or, for AMD's
backends, an MI300. `FB` means forward and backward, and `F` the forward alone; another backend
then supplies the backward. `widened` means a forward on bfloat16 copies. The column of
`cutlass_fp8` is for calls with `precision="fp8"`. For your own call or card, ask
[`fmha.explain`](dispatch.md#which-op-will-run-explain).

{_features(lambda backend: backend.backward is not None or _has_fp8(backend))}

### Decoding backends

{_features(lambda backend: backend.backward is None and not _has_fp8(backend))}
"""


if __name__ == "__main__":
    PAGE.write_text(render())
