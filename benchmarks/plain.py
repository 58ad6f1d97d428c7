"""Training without a dense mask or a bias."""

from __future__ import annotations

import dataclasses

import torch

from benchmarks import contenders, timing
from benchmarks.contenders import DETERMINISTIC_SUFFIX
from benchmarks.contest import run_contest
from benchmarks.suite import BACKWARD, Bar, Options, Result, Suite
from benchmarks.workload import Shape, Workload

_DOCUMENTS = (5210, 312, 1890, 77, 8192, 640, 2301, 1024, 133, 4096, 905, 3333, 48, 1500, 2600, 507)
_SHORT = tuple(16 + index * 2654435761 % 241 for index in range(240))

ROWS = {
    "d64-4k": Shape(4, 4096, 32, 64),
    "d64-4k-causal": Shape(4, 4096, 32, 64, causal=True),
    "d96-4k-causal": Shape(4, 4096, 16, 96, causal=True),
    "d128-512": Shape(32, 512, 16, 128),
    "d128-512-causal": Shape(32, 512, 16, 128, causal=True),
    "d128-1k": Shape(16, 1024, 16, 128),
    "d128-1k-causal": Shape(16, 1024, 16, 128, causal=True),
    "d128-4k": Shape(4, 4096, 16, 128),
    "d128-4k-causal": Shape(4, 4096, 16, 128, causal=True),
    "d128-16k": Shape(1, 16384, 16, 128),
    "d128-16k-causal": Shape(1, 16384, 16, 128, causal=True),
    "d192-128-4k-causal": Shape(4, 4096, 16, 192, causal=True, value_size=128),
    "d256-4k-causal": Shape(4, 4096, 8, 256, causal=True),
    "gqa-8k-causal": Shape(2, 8192, 32, 128, causal=True, kv_heads=8),
    "gqa-packed-32k": Shape(1, 32768, 32, 128, causal=True, kv_heads=8, documents=_DOCUMENTS),
    "gqa-window1k-16k": Shape(1, 16384, 32, 128, causal=True, kv_heads=8, window=1024),
    "vit-257": Shape(128, 257, 16, 64),
    "sd15-d40": Shape(2, 4096, 8, 40, dtype=torch.float16),
    "sdxl-cross77": Shape(8, 4096, 10, 64, keys=77, dtype=torch.float16),
    "gpt2-dropout": Shape(16, 1024, 12, 64, causal=True, dropout=0.1),
    "flux-4608": Shape(1, 4608, 24, 128),
    "phi-d80": Shape(4, 2048, 32, 80, causal=True),
    "mqa-8k": Shape(1, 8192, 16, 128, causal=True, kv_heads=1),
    "one-seq-2k": Shape(1, 2048, 8, 128, causal=True, kv_heads=1),
    "oss-window128": Shape(2, 8192, 64, 64, causal=True, kv_heads=8, window=128),
    "short-docs": Shape(1, sum(_SHORT), 16, 128, causal=True, kv_heads=4, documents=_SHORT),
    "swin-49": Shape(4096, 49, 6, 32),
    "temporal-16": Shape(8192, 16, 8, 64),
    "perceiver": Shape(1, 256, 8, 128, keys=65536),
}

# Speed-ups wanted over the best peer, forward and with the backward, where a row has more than 1.
_LEADS = {
    "gpt2-dropout": (1.25, 1.25),
    "oss-window128": (1.2, 1.3),
    "short-docs": (1.2, 1.6),
    "swin-49": (2.0, 2.0),
    "temporal-16": (3.0, 3.0),
    "perceiver": (2.0, 1.5),
}
# Their geometric mean has a bar too.
_CORE = (
    *(
        f"{row}{mask}"
        for row in ("d64-4k", "d128-1k", "d128-4k", "d128-16k")
        for mask in ("", "-causal")
    ),
    *("d256-4k-causal", "gqa-8k-causal", "gqa-packed-32k", "gqa-window1k-16k"),
    *("vit-257", "sd15-d40", "sdxl-cross77"),
)

# Where FlexAttention, also written in Triton, is the yardstick of the Triton kernels.
_FLEX_ROWS = ("d128-4k", "d128-4k-causal", "gqa-packed-32k", "gqa-window1k-16k")


def _bar(contender: str, row: str) -> Bar | None:
    if contender in contenders.PEERS or contender == "FA3" + DETERMINISTIC_SUFFIX:
        return None
    if contender == contenders.UNEXPANDED:
        return None
    if contender.endswith(DETERMINISTIC_SUFFIX):
        return Bar(1 / 1.35, [contender.removesuffix(DETERMINISTIC_SUFFIX)], [BACKWARD])
    if contender == contenders.NO_NVCC:
        return Bar(1.0, ["SDPA"])
    dropout = ROWS[row].dropout > 0
    if contender == "triton" and not dropout:
        return Bar(1.0, ["Flex"]) if row in _FLEX_ROWS else Bar(1.1, ["FA2"])
    if contender == "cutlass_sm80":  # FA2 has the same instructions. Only the mean has a bar.
        return Bar(0.0, ["FA2"], mean_speedup=0.95)
    if contender in ("cutlass", "fmha"):
        forward, training = _LEADS.get(row, (1.0, 1.0))
        mean = 1.1 if row in _CORE else None
        return Bar(forward, list(contenders.PEERS), mean_speedup=mean, training_speedup=training)
    return None


def _measure(row: str, options: Options) -> Result:
    names = list(options.contenders)
    if options.yardsticks and "triton" in names and row in _FLEX_ROWS:
        names.append("Flex")
    if options.deterministic:
        capable = [*contenders.ours(), "FA3"]
        names += [name + DETERMINISTIC_SUFFIX for name in options.contenders if name in capable]
    shape = ROWS[row]
    if shape.heads == shape.kv_heads and contenders.UNEXPANDED in names:
        names.remove(contenders.UNEXPANDED)
    figures = run_contest(Workload(shape), names, options, timing.device_ms)
    for name, entry in figures.items():
        entry.bar = _bar(name, row)
        if name in ("cutlass", "fmha") and entry.bar is not None and "FA3" in figures:
            entry.bar = dataclasses.replace(entry.bar, most_mib=figures["FA3"].peak_mib)
    return Result(row, str(shape), "ms", figures, shape.flops())


SUITE = Suite("plain", list(ROWS), _measure)
