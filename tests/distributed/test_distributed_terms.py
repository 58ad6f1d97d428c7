"""Context parallelism with what depends on a token's position: ALiBi, key ranges and dropout.

Functions named ``on_...`` run in the ranks.
"""

from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from framework import DEVICE, DTYPE, tensors
from parallel_cases import CAUSAL, DOCUMENTS, LENGTH, STRATEGIES, compare, packed, window
from ranks import World, group_of
from torch.utils.checkpoint import checkpoint

import fmha
from fmha import attn_bias as ab
from fmha.distributed import ContextParallel
from fmha.distributed._link import Link

every_strategy = pytest.mark.parametrize("strategy", STRATEGIES)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("gloo"), 4) as world:
        yield world


def grouped(batch, **options):
    return tensors(batch=batch, rows=LENGTH, heads=(2, 6), kv_heads=(2, 1), **options)


def on_alibi(size, strategy):
    parallel = ContextParallel(group_of(size), strategy)
    slopes = torch.rand(len(DOCUMENTS), 2, 6, device=DEVICE) / 4
    for bias in None, CAUSAL, window(9), ab.LocalAttentionFromBottomRightMask(30, 20):
        compare(parallel, bias, *grouped(2), alibi_slopes=slopes[:2])
    for bias in packed(), packed().make_causal(), packed().make_local_attention(6):
        compare(parallel, bias, *grouped(1), alibi_slopes=slopes)
    compare(parallel, packed(), *grouped(1), alibi_slopes=slopes[0])
    for keys in 40, 150:
        compare(parallel, None, *grouped(2, keys=keys), alibi_slopes=slopes[0])
    # Far blocks then have an LSE that no kernel takes for its own.
    compare(parallel, CAUSAL, *grouped(1), alibi_slopes=4000 * slopes[0])
    with fmha.force("reference"):
        compare(parallel, None, *tensors(heads=(12,)), alibi_slopes=slopes[0].flatten())


@every_strategy
@pytest.mark.parametrize("size", [3, 4])
def test_alibi(world, size, strategy):
    world.run(size, on_alibi, strategy)


def drawn_ranges(*leading, keys=LENGTH):
    start, end = torch.randint(keys + 1, (2, *leading, LENGTH, 2), device=DEVICE).sort(0).values
    return ab.KeyRangeMask(start, end)


def on_ranges(size, strategy):
    parallel = ContextParallel(group_of(size), strategy)
    for ranges in ab.KeyRangeMask.prefix_lm(LENGTH, [5, 70]), drawn_ranges(), drawn_ranges(2, 2, 6):
        compare(parallel, ranges, *grouped(2))
    compare(parallel, drawn_ranges(1, 4), *tensors(rows=LENGTH, heads=(4,)))
    compare(parallel, drawn_ranges(keys=33), *grouped(1, keys=33))
    for base in CAUSAL, packed().make_causal():
        slopes = torch.rand(2, 6, device=DEVICE) / 4
        bias = ab.MaskedBias(drawn_ranges(), base=base)
        compare(parallel, bias, *grouped(1), alibi_slopes=slopes)


@every_strategy
def test_key_ranges(world, strategy):
    world.run(4, on_ranges, strategy)


def on_dropout(size, strategy):
    """Values that are one-hot show which scores were kept."""
    parallel, p, rows = ContextParallel(group_of(size), strategy), 0.25, 64
    q, k, v = tensors(rows=rows, heads=(4,))
    one_hot = torch.eye(rows, device=DEVICE, dtype=DTYPE)[:, None].expand_as(v).contiguous()
    grad = torch.randn_like(q)

    def attend(*whole, through=lambda function, *arguments: function(*arguments)):
        shards = [parallel.shard(x).detach().requires_grad_() for x in whole]
        torch.manual_seed(7)  # Alike on every rank, as many programs do.
        out = through(parallel.attention, *shards, CAUSAL, p)
        gradients = torch.autograd.grad(out, shards, parallel.shard(grad))
        found = [parallel.unshard(x) for x in (out.detach(), *gradients)]
        return dict(zip(["out", "dq", "dk", "dv"], found, strict=True))

    kept = attend(0 * q, k, one_hot)["out"].movedim(1, 2) != 0
    results = attend(q, k, v)
    again = attend(q, k, v, through=lambda *x: checkpoint(*x, use_reentrant=False))
    if dist.get_rank(parallel.group) == 0:
        for each in results, again:
            oracle.assert_accurate(each, q, k, v, CAUSAL, grad, factors=kept.double() / (1 - p))
        assert abs(kept.sum() / (2 * 4 * rows * (rows + 1) / 2) - (1 - p)) < 0.02
        squares = kept.unfold(2, 8, 8).unfold(3, 8, 8).flatten(0, 3).flatten(1)
        squares = squares[squares.sum(1) > 36]  # Those below the diagonal.
        assert len(squares.unique(dim=0)) == len(squares) > 200


@every_strategy
def test_dropout(world, strategy):
    world.run(4, on_dropout, strategy)


def on_spare_multiprocessors(size):
    parallel = ContextParallel(group_of(size), spare_multiprocessors=5)
    q, k, v = (parallel.shard(x, CAUSAL) for x in tensors(rows=LENGTH))
    rules, run = [], fmha._call.plans.run
    with (
        mock.patch.object(Link, "runs_kernels_on", return_value=True),
        mock.patch.object(
            fmha._call.plans, "run", lambda *x: rules.append(x[0].overrides) or run(*x)
        ),
    ):
        parallel.attention(q, k, v, CAUSAL).sum().backward()
    return [fmha.dispatch._overrides.parse(x).settings.spare_multiprocessors for x in rules]


def test_multiprocessors_are_spared_while_an_exchange_is_in_flight(world):
    forward, backward = [5, 5, 0], [5, 5, 5]
    assert world.run(3, on_spare_multiprocessors) == [forward + backward] * 3
