"""The attention kernels' source for `cross_compile`."""

from unittest import mock

import torch

import fmha
from fmha._ops.draft import Draft
from fmha._spec.mask import PooledTiles, Ranges
from fmha._spec.problem import BackwardInputs
from fmha.backends import _division
from fmha.backends.triton import _backward, _forward, _tangents, _tuning
from fmha.backends.triton._tuning import Kind
from fmha.native._triton import compile_launch

# These take the tiles of gfx942 or gfx1100, for which every row is compiled, so a sample will do.
SHARING_A_TABLE = ("gfx90a", "gfx950", "gfx1201")


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def make_problem(
    queries=256, keys=256, batch=2, heads=2, size=64, dtype=torch.float16, bias=None, score_mod=None
):
    q = meta(batch, queries, 2, heads, size, dtype=dtype)
    k = meta(batch, keys, 2, 1, size, dtype=dtype)
    return fmha.Inputs(q, k, k, bias, score_mod=score_mod).to_problem()


def every_operation(device="meta"):
    """A score function with each operation, and each shape of a load and of a gradient."""
    table = torch.zeros(8, 512, device=device, dtype=torch.bfloat16)
    counts = torch.zeros(512, device=device, dtype=torch.int64)
    flags = torch.zeros(256, 512, device=device, dtype=torch.bool)

    def score_mod(s, b, h, i, j):
        own, other, gain = table[0, i], table[1, j], table[h, b]
        steps = ((own.log() + own.log2().exp() ** gain) / other).floor() + other.tanh().sqrt()
        whole = (i << 2 ^ j >> 1 | counts[j]) // counts[i] - steps.long().abs()
        terms = own.sin() * other.cos().log() + 1 / own.erf() + torch.minimum(own, -other).exp()
        near = torch.where(~flags[i, j] & (whole != 3), table[h, j - i + 256], table[2, i + j])
        return gain * s.tanh() + terms + near

    return score_mod


def with_pool_and_function(size=64, score_mod=None):
    problem = make_problem(
        size=size, dtype=torch.bfloat16, score_mod=score_mod or every_operation()
    )
    function = problem.score_mod
    trained = tuple(i for i, x in enumerate(function.captured) if x.is_floating_point())
    pool, cells = meta(1, 1, 1, 256, 2, dtype=torch.int32), meta(1, 2, 1, 4, 4, dtype=torch.uint8)
    return problem._replace(
        mask=problem.mask._replace(tiles=PooledTiles(cells, pool, pool, cells.int())),
        score_mod=function._replace(trained=trained, dcaptured=meta(4096)),
        max_scores=meta(2, 2, 2, 256),
    )


def plan(problem, target):
    """The launches of the forward and the backward."""
    batch, queries, groups, heads, _ = problem.q.shape
    out = meta(*problem.q.shape[:-1], problem.v.shape[-1], dtype=problem.out_dtype)
    lse = meta(batch, groups, heads, queries)
    saved = BackwardInputs(out, lse, out, None, problem.mask.bias is not None)
    return _forward.launches(Draft(problem, target)) + _backward.launches(
        Draft(problem, target, saved)
    )


def with_every_option(problem):
    bound = meta(1, 1, 1, 256, 1, dtype=torch.int32)
    return problem._replace(
        mask=problem.mask._replace(ranges=Ranges(bound, bound)),
        p=0.1,
        seed=torch.tensor([1]),
        softcap=30.0,
        sinks=meta(2, 2),
        alibi_slopes=meta(1, 2, 2),
    )


def largest_problem(kind, widths):
    """Of those that a row of a table serves, the one that stages the most."""
    size = 1 << (widths - 1).bit_length() - 1
    problem = make_problem(
        size=size, dtype=torch.float32 if kind is Kind.FLOAT32 else torch.bfloat16
    )
    if kind is not Kind.PLAIN:
        bias = meta(1, 2, 2, 1 if kind is Kind.GENERAL else 256, 256)
        dense = meta(1, 2, 2, 256, 256, dtype=torch.bool)
        problem = problem._replace(mask=problem.mask._replace(bias=bias, dense=dense))
    return problem._replace(v=problem.v[..., : widths - size])


def largest_problems(target):
    rows = {}
    for kind in Kind.STAGED, Kind.GENERAL, Kind.PLAIN, Kind.FLOAT32:  # Most demanding first.
        for widths, tuning in _tuning.table_for(target, kind).items():
            rows.setdefault((kind is Kind.FLOAT32, widths, tuning), largest_problem(kind, widths))
    return rows.values()


def kernels_for(target):
    """A sample: the row for heads of 64, with nothing staged; and the survey of a paged cache."""
    yield from compiled([make_problem(dtype=torch.bfloat16)], target)
    if target.arch == "gfx942":  # The interpreter takes some things that the compiler does not.
        forward = plan(with_every_option(make_problem()), target)[0]
        yield forward.name, compile_launch(forward, target)
    table = torch.zeros(1, 16, dtype=torch.int32)
    paged = fmha.attn_bias.PagedBlockDiagonalPaddedKeysMask.from_seqlens([256], [3], table, 16)
    for launch in plan(make_problem(batch=1, bias=paged), target)[:2]:
        yield launch.name, compile_launch(launch, target)


def kernels_of_every_row(target):
    first, *others = largest_problems(target)
    if target.arch in SHARING_A_TABLE:
        first, others = with_every_option(first), others[-1:]
    elif target.arch == "sm90":
        first = with_every_option(first)
    for splits in 2, 1:  # Splits store float32, which takes more shared memory.
        _division.by_queries.cache_clear()
        _division.by_keys.cache_clear()
        with mock.patch.object(
            _division, "_worth_trying", lambda _, most, __, n=splits: [min(n, most)]
        ):
            yield from compiled([first, *others], target)


def functions(target):
    yield from compiled([with_pool_and_function()], target)


def tangents(target):
    """The largest tiles, with all that they may stage; and every option, with one tangent."""
    kinds = (Kind.STAGED, 128), (Kind.STAGED, 256), (Kind.FLOAT32, 128), (Kind.FLOAT32, 256)
    problems = [largest_problem(*kind) for kind in kinds]
    problems = [x._replace(along_q=x.q, along_k=x.k, along_v=x.v) for x in problems]
    problem = with_every_option(make_problem(score_mod=lambda s, b, h, i, j: s.sin() * i))
    for x in *problems, problem._replace(along_v=problem.v, sinks=None):
        (launch,) = _tangents.launches(Draft(x, target))
        kernel = compile_launch(launch, target)
        while (
            kernel.metadata.shared > target.shared_memory and launch.stages > 1
        ):  # As `bind` does.
            kernel = compile_launch(launch := launch._replace(stages=launch.stages - 1), target)
        yield f"{launch.name}, {x.q.dtype}, K={x.q.shape[-1]}, {launch[-3:]}", kernel


def compiled(problems, target):
    for problem in problems:
        for launch in plan(problem, target):
            label = f"{launch.name}, {problem.q.dtype}, K={problem.q.shape[-1]}"
            label += f", {launch[-3:]}"
            yield label, compile_launch(launch, target)
