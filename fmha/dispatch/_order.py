"""The built-in backends, and the order in which each target tries them."""

from collections.abc import Callable

import torch

from fmha._spec.cost import Estimate
from fmha._spec.extents import FEW_QUERIES, Extents, is_decoding
from fmha._spec.problem import Problem
from fmha._spec.target import Target
from fmha.backends import ck
from fmha.backends.cutlass._caches import has_agenda, shared_prefix

# Each is a package in fmha.backends that exports FwOp and, if it trains, BwOp.
BUILT_IN = (
    "cutlass",
    "cutlass_sm80",
    "cutlass_fp8",
    "ck",
    "cudnn",
    "triton",
    "flash",
    "efficient",
    "decoder",
    "triton_splitk",
    "ck_splitk",
    "ck_decoder",
    "portable",
    "reference",
)
FALLBACK = "portable"

# The usual order, by architecture or else by vendor, which the estimates for a call then change. A
# backend that a target's row omits runs there only when forced.
_ORDERS = {
    "sm90": ("cutlass", "cudnn", "triton", "flash", "efficient", FALLBACK),
    "sm100": ("cudnn", "cutlass", "flash", "triton", "efficient", FALLBACK),
    "sm103": ("cudnn", "cutlass", "flash", "triton", "efficient", FALLBACK),
    "nvidia": ("cutlass", "flash", "triton", "cudnn", "efficient", FALLBACK),
    "amd": ("ck", "triton", FALLBACK),
}


# These usually lead when a call is decoding. Otherwise they come just before the fallback, where
# they catch what the others refuse: quantized caches.
# On AMD, Triton's has matrix instructions and the native one does not.
_SPLIT_K: dict[str, tuple[str, ...]] = {
    "nvidia": ("decoder", "triton_splitk"),
    "amd": ("triton_splitk", "ck_splitk"),
}

# These lead when a call asks for FP8, and are not tried otherwise. When it is decoding they come
# just before the fallback: its time is that of reading the cache, which the others do faster.
_FLOAT8 = {"sm90": ("cutlass_fp8",)}

# Other libraries' kernels. They round their output to half precision, even where float32 is wanted.
_WRAPPED = ("cudnn", "flash", "efficient", "ck")
_WIDEST_FAST_FLOAT32 = 64  # The head size up to which Triton's forward beats `efficient`'s.
# A backend overtakes another only if it is faster by a factor, since estimates are rough.
_HEAD_START = {"forward": 1.02, "backward": 1.1}
_TRITON_HOST_TIME = 6.0  # So many microseconds longer than the others' its launches take the host.
_MOST_DECODED_QUERIES = 64  # The decoders' rates were fitted up to here.
_WIDEST_DECODED = 256  # The head size up to which there is a native decoder.
# Over a cache, wgmma decodes faster from so many queries, queries times the heads of a group, and
# groups in the batch. With fewer, its tiles are too empty or its agenda takes too long.
_FEWEST_WGMMA_QUERIES, _FEWEST_WGMMA_ROWS, _FEWEST_WGMMA_GROUPS = 8, 64, 16


def built_in_order(
    target: Target,
    problem: Problem | None = None,
    direction: str = "forward",
    estimate: Callable[[str], Estimate | None] = lambda name: None,
) -> tuple[str, ...]:
    """`estimate` gives a backend's time for the problem.

    A call with float8 inputs is given as the others would get it, and with a `precision`.
    """
    *general, fallback = _ORDERS.get(target.arch) or _ORDERS.get(target.vendor) or (FALLBACK,)
    split_k = _SPLIT_K.get(target.vendor, ())
    float8 = _FLOAT8.get(target.arch, ()) if problem is None or problem.precision else ()
    if problem is None:
        return (*general, *split_k, *float8, fallback)
    general = [name for name in general if not _may_be_wrong(name, problem, direction)]
    demoted = _demoted(target, problem, direction)
    general.sort(key=demoted.__contains__)
    usual = [*split_k, *general] if is_decoding(problem) else [*general, *split_k]
    if target.vendor == "nvidia" and _suits_tiles(problem, target):
        usual.sort(key=lambda name: name != "cutlass")
    fixed = demoted | _unranked(problem, direction, split_k)
    if target.arch != "sm90":
        fixed.add("triton")  # Its rates are those of Hopper's instructions.
    times = {name: x.microseconds for name in usual if name not in fixed and (x := estimate(name))}
    ranked: list[str] = []
    for name, time in times.items():
        clearly = (time + _TRITON_HOST_TIME * name.startswith("triton")) * _HEAD_START[direction]
        slower = (place for place, other in enumerate(ranked) if times[other] > clearly)
        ranked.insert(next(slower, len(ranked)), name)
    fastest = iter(ranked)
    order = [next(fastest) if name in times else name for name in usual]
    return (*order, *float8, fallback) if is_decoding(problem) else (*float8, *order, fallback)


def _suits_tiles(problem: Problem, target: Target) -> bool:
    """Whether `cutlass` should beat the split-K backends however few the queries are."""
    call = Extents.of(problem)
    fills_warps = call.max_queries >= _FEWEST_WGMMA_QUERIES and has_agenda(problem)
    has_many_rows = fills_warps and call.max_queries * call.heads >= _FEWEST_WGMMA_ROWS
    has_many_rows &= call.sequences * call.groups >= _FEWEST_WGMMA_GROUPS
    suits_wgmma = target.arch == "sm90" and (has_many_rows or call.key_dim > _WIDEST_DECODED)
    return suits_wgmma or (shared_prefix(problem) > 0 and call.sequences > 1)


def _unranked(problem: Problem, direction: str, split_k: tuple[str, ...]) -> set[str]:
    """The backends that keep their usual place, since an estimate would miss what matters."""
    if problem.mask.layout is not None:  # These divide a batch by lengths that the host lacks.
        return {*split_k, *["cutlass"] * (direction == "forward" and has_agenda(problem))}
    if problem.q.shape[1] > _MOST_DECODED_QUERIES:
        return set(split_k)
    if direction == "forward" and problem.q.shape[1] <= FEW_QUERIES:
        # The keys may be a cache that grows, and these would plan anew for each length.
        return {"triton", "triton_splitk", *_WRAPPED}
    return set()


def _may_be_wrong(name: str, problem: Problem, direction: str) -> bool:
    """Whether large scores could spoil the gradients, with no remedy; see backends/_coarse_lse.py.

    Such an op runs only when forced. With dropout, the forward decides which backward can follow.
    """
    return (name in _WRAPPED and problem.p > 0) or (name, direction) == ("ck", "backward")


def _demoted(target: Target, problem: Problem, direction: str) -> set[str]:
    """The backends that go after the other general ones for this call, whatever their time."""
    names: set[str] = set()
    # Their backwards make the host wait, to learn whether the scores were too large for them.
    if direction == "backward" or problem.out_dtype != problem.q.dtype:
        names.update(_WRAPPED)
    if target.vendor == "amd" and not ck.has_dedicated_instance(problem):
        names.add("ck")
    if problem.mask.layout is not None:
        names.add("flash")  # It takes some tens of small launches to make a layout safe for it.
    if problem.q.shape[1] <= FEW_QUERIES:
        names.add("cudnn")  # It plans each new shape for 0.1 s or more, and a cache may grow.
    is_float32 = problem.q.dtype == torch.float32
    is_exact = is_float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    is_slower = direction == "forward" and problem.q.shape[-1] > _WIDEST_FAST_FLOAT32
    if is_exact and is_slower and problem.q.shape[3] == 1:
        names.add("triton")  # `efficient` is faster, unless it must repeat grouped keys.
    return names
