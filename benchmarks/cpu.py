"""The CPU path against torch's SDPA: ``python -m benchmarks.cpu [--json PATH]``.

Contenders take turns within one run, and each is credited with its fastest turn.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import multiprocessing
import platform
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import fmha
from fmha import attn_bias

HEAD_SIZE = 64
DOCUMENTS = [1302, 78, 472, 19, 2048, 160, 575, 256, 33, 1024, 226, 833, 12, 375, 650, 129]
MEMORY_TOKENS = 65536
MEMORY_BAR_MB = 500


class Row(NamedTuple):
    name: str
    batch: int
    tokens: int
    heads: int
    bias: attn_bias.AttentionBias | None
    bar: float | None  # The speed-up over SDPA that the row should reach.


def rows() -> list[Row]:
    packed = attn_bias.BlockDiagonalCausalMask.from_seqlens(DOCUMENTS, device="cpu")
    window = attn_bias.LowerTriangularFromBottomRightLocalAttentionMask(256)
    return [
        Row("dense-2k", 2, 2048, 8, None, 0.9),
        Row("causal-2k", 2, 2048, 8, attn_bias.LowerTriangularMask(), 0.9),
        Row("packed-8k", 1, sum(DOCUMENTS), 4, packed, 4.0),
        Row("window256-8k", 1, 8192, 4, window, 4.0),
        *(Row(f"tiles{share}%-4k", 1, 4096, 4, _tiles(share), None) for share in (50, 10)),
    ]


def _tiles(percent: int) -> attn_bias.TileMask:
    """For each head, random 128 x 128 tiles, with a random half of the entries in each."""
    tiles = (torch.rand(1, 4, 32, 32) < percent / 100).repeat_interleave(128, 2)
    return attn_bias.TileMask.from_dense(
        tiles.repeat_interleave(128, 3) & (torch.rand(4096, 4096) < 0.5)
    )


def contenders(row: Row, qkv: list[torch.Tensor]) -> dict[str, Callable[[], torch.Tensor]]:
    q, k, v = qkv
    causal, mask = isinstance(row.bias, attn_bias.LowerTriangularMask), None
    if row.bias is not None and not causal:
        # Additive and built beforehand, so that SDPA spends no time converting it.
        is_tiles = isinstance(row.bias, attn_bias.TileMask)
        mask = row.bias.materialize(
            (1, row.heads if is_tiles else 1, row.tokens, row.tokens), q.dtype
        )

    def sdpa() -> torch.Tensor:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal).transpose(1, 2)

    return {"fmha": lambda: fmha.memory_efficient_attention(q, k, v, row.bias), "sdpa": sdpa}


def measure(
    row: Row, dtype: torch.dtype, backward: bool, turns: int, clock: Callable[[], float]
) -> dict[str, Any]:
    shape = (row.batch, row.tokens, row.heads, HEAD_SIZE)
    qkv = [torch.randn(shape, dtype=dtype, requires_grad=backward) for _ in range(3)]
    grad_out, calls = torch.randn(shape, dtype=dtype), contenders(row, qkv)

    def step(name: str) -> tuple[torch.Tensor, ...]:
        out = calls[name]()
        return (out, *torch.autograd.grad(out, qkv, grad_out)) if backward else (out,)

    for ours, theirs in zip(step("fmha"), step("sdpa"), strict=True):
        if not (ours - theirs).norm() <= 16 * torch.finfo(dtype).eps * theirs.norm():
            raise RuntimeError(f"{row.name}: fmha and SDPA disagree")
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(turns):
        for name in calls:
            start = clock()
            step(name)
            best[name] = min(best[name], (clock() - start) * 1e3)
    return {
        "row": row.name,
        "pass": "forward+backward" if backward else "forward",
        "fmha_ms": best["fmha"],
        "sdpa_ms": best["sdpa"],
        "speedup": best["sdpa"] / best["fmha"],
        "bar": row.bar,
    }


def added_megabytes(dtype: torch.dtype) -> float:
    """The growth of this process's peak memory over one long causal forward and backward."""

    def peak() -> float:
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6

    shape = (1, MEMORY_TOKENS, 1, HEAD_SIZE)
    q, k, v = (torch.randn(shape, dtype=dtype, requires_grad=True) for _ in range(3))
    grad_out, before = torch.randn(shape, dtype=dtype), peak()
    fmha.memory_efficient_attention(q, k, v, attn_bias.LowerTriangularMask()).backward(grad_out)
    return peak() - before


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--turns", type=int, choices=range(1, 100), default=5, metavar="N")
    parser.add_argument(
        "--cpu-time", action="store_true", help="for a busy machine: one thread, and its CPU time"
    )
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    clock = time.process_time if args.cpu_time else time.perf_counter
    if args.cpu_time:
        torch.set_num_threads(1)
    dtype = getattr(torch, args.dtype)
    machine = f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
    print(f"{machine}, {args.dtype}")

    # First, and in a process of its own, so that no earlier peak hides this one.
    spawn = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, mp_context=spawn) as pool:
        added = pool.submit(added_megabytes, dtype).result()
    print(
        f"causal forward+backward, {MEMORY_TOKENS} tokens, 1 head: adds {added:.0f} MB "
        f"(bar {MEMORY_BAR_MB}){'' if added < MEMORY_BAR_MB else '  MISSED'}\n"
    )

    print(f"{'row':<14}{'pass':<18}{'fmha ms':>9}{'SDPA ms':>9}{'speed-up':>10}{'bar':>6}")
    results = []
    for row in rows():
        for backward in False, True:
            results.append(result := measure(row, dtype, backward, args.turns, clock))
            line = "{row:<14}{pass:<18}{fmha_ms:>9.1f}{sdpa_ms:>9.1f}{speedup:>9.2f}x"
            if row.bar is not None:
                line += "{bar:>5.1f}x" + "  MISSED" * (result["speedup"] < row.bar)
            print(line.format_map(result), flush=True)
    if args.json:
        report = {"machine": machine, "dtype": args.dtype, "added_mb": added, "rows": results}
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
