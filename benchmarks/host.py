"""Host time of one call, on inputs so small that the GPU is never the limit."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks import timing
from benchmarks.contest import run_contest
from benchmarks.suite import FORWARD, TRAINING, Bar, Options, Result, Suite
from benchmarks.timing import Step
from benchmarks.versus import FUNCTIONS, OURS, PEER, Tensors, against_sdpa
from benchmarks.workload import Shape, Workload

_SHAPE = Shape(1, 64, 4, 64)
_SLOWER = 1 / 1.2  # As a speed-up: at most 1.2 times SDPA's time.
_PLAIN_BAR = Bar(1.0, [PEER], training_speedup=_SLOWER)
_BARS = {"triton": Bar(2.0, ["xFormers"]), "cutlass": _PLAIN_BAR, OURS: _PLAIN_BAR}
# Forcing a backend of SDPA costs host time of its own, so its default call stands for them all.
_FORCED = ("cuDNN", "FA2", "mem-eff")
_TOLERANCE = 2 * torch.finfo(_SHAPE.dtype).eps
_FIRST_KEYS, _CHECKED_LENGTHS = 1024, 3


def _plain(options: Options, device: str) -> Result:
    names = [name for name in options.contenders if name not in _FORCED]
    names = list(dict.fromkeys([OURS, *names, PEER, "xFormers"]))
    figures = run_contest(Workload(_SHAPE, device), names, options, timing.host_us)
    for name, entry in figures.items():
        entry.bar = _BARS.get(name)
    return Result("host-time", f"{_SHAPE}; host time", "us", figures)


def _sdpa(options: Options, device: str, *, padded: bool) -> Result:
    workload = Workload(_SHAPE, device)
    tensors = workload.q, workload.k, workload.v, workload.grad_out
    q, k, v, grad_out = (x.transpose(1, 2).contiguous() for x in tensors)
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    mask = (torch.arange(_SHAPE.keys, device=device) < 50).view(1, 1, 1, -1) if padded else None

    def prepare(name: str) -> tuple[Tensors, Mapping[str, Step]]:
        attend = FUNCTIONS[name]

        def training() -> Tensors:
            out = attend(*leaves, mask)
            return out, *torch.autograd.grad(out, leaves, grad_out)

        steps = {FORWARD: lambda: (attend(q, k, v, mask),), TRAINING: training}
        steps = {each: steps[each] for each in options.passes}
        return [x for step in steps.values() for x in step()], steps

    figures = against_sdpa(
        prepare, _TOLERANCE, Bar(_SLOWER, [PEER]), timing.host_us, options.repeats
    )
    description = f"{_SHAPE}, heads first{', boolean padding mask' * padded}; host time"
    return Result("host-padding" if padded else "host-sdpa", description, "us", figures)


def _growing(options: Options, device: str) -> Result:
    """Each call is on a longer view of one cache, so a contender never sees a length twice."""
    last = _FIRST_KEYS + _CHECKED_LENGTHS + timing.host_calls(options.repeats) - 1
    shape = Shape(1, 1, 32, 128, keys=last, kv_heads=8)
    workload = Workload(shape, device)
    q, k, v = (x.transpose(1, 2).contiguous() for x in (workload.q, workload.k, workload.v))
    views = [(k[:, :, :n], v[:, :, :n]) for n in range(_FIRST_KEYS, last + 1)]

    def prepare(name: str) -> tuple[Tensors, Mapping[str, Step]]:
        attend, caches = FUNCTIONS[name], iter(views)

        def step() -> torch.Tensor:
            return attend(q, *next(caches), enable_gqa=True)

        return [step() for _ in range(_CHECKED_LENGTHS)], {FORWARD: step}

    # Left to itself, SDPA may choose cuDNN, which builds a plan for every new length.
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        bar = Bar(_SLOWER, [PEER], [FORWARD])
        figures = against_sdpa(prepare, _TOLERANCE, bar, timing.host_us, options.repeats)
    description = f"{shape}, growing from {_FIRST_KEYS} keys; SDPA on flash; host time"
    return Result("host-growing", description, "us", figures)


_ROWS: dict[str, Callable[[Options, str], Result]] = {
    "host-time": _plain,
    "host-sdpa": functools.partial(_sdpa, padded=False),
    "host-padding": functools.partial(_sdpa, padded=True),
    "host-growing": _growing,
}


def measure(row: str, options: Options, device: str = "cuda") -> Result:
    return _ROWS[row](options, device)


SUITE = Suite("host", list(_ROWS), measure)
