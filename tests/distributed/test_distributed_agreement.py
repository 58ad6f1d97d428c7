"""What the ranks must have in common: the order of tokens, the collectives, a gradient's form.

Functions named ``on_...`` run in the ranks.
"""

import contextlib
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from framework import tensors
from parallel_cases import CAUSAL, STRATEGIES, compare, packed
from ranks import World, group_of

from fmha.distributed import ContextParallel, _link
from fmha.distributed._link import Link


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("gloo"), 4) as world:
        yield world


def on_other_documents(size, strategy):
    parallel, inputs = ContextParallel(group_of(size), strategy), tensors(batch=1, rows=48)
    cut, other = packed([8, 40]), packed([40, 8])
    shards = [parallel.shard(x, cut) for x in inputs]
    for call in (
        lambda: parallel.attention(*shards, other),
        lambda: parallel.attention(*shards, CAUSAL),
        lambda: parallel.unshard(shards[0], other),
        lambda: ContextParallel(group_of(size), "ulysses").attention(*shards, cut),
    ):
        with pytest.raises(ValueError, match="same mask to shard"):
            call()

    # One rank alone cuts by other documents.
    lone = ContextParallel(group_of(size), strategy)
    shards = [lone.shard(x, cut if dist.get_rank(lone.group) else other) for x in inputs]
    with pytest.raises(ValueError, match="same mask to shard"):
        lone.attention(*shards, cut)

    # Batches may be cut ahead of their use, and by another object.
    ahead = [parallel.shard(inputs[0], mask) for mask in (cut, other)]
    for shard, mask in zip(ahead, (cut, other), strict=True):
        assert torch.equal(parallel.unshard(shard, mask), inputs[0])
        assert torch.equal(ContextParallel(group_of(size)).unshard(shard, mask), inputs[0])
    compare(parallel, other, *inputs)


@pytest.mark.parametrize("strategy", ["ring", "allgather"])
def test_tokens_cut_for_other_documents_are_refused(world, strategy):
    world.run(2, on_other_documents, strategy)


def on_first_operations(size):
    """As if the comparison of the calls went through a second backend, which NCCL never sees."""
    parallel, events = ContextParallel(dist.new_group()), []
    gather, words, exchange = Link.all_gather, Link.gather_words, dist.batch_isend_irecv

    def recorded(name, function):
        return lambda *arguments: (events.append(name), function(*arguments))[1]

    def unrecorded(*arguments, **keywords):
        with mock.patch.object(Link, "all_gather", gather):
            return words(*arguments, **keywords)

    spies = {"all_gather": recorded("collective", gather), "gather_words": unrecorded}
    shards = [parallel.shard(x) for x in tensors(rows=3)]
    with (
        mock.patch.multiple(Link, **spies),
        mock.patch.object(dist, "batch_isend_irecv", recorded("exchange", exchange)),
    ):
        for each in parallel, ContextParallel(parallel.group):
            each.attention(*shards, CAUSAL)
    return events


def test_every_rank_takes_part_in_the_first_operation_of_a_group(world):
    *busy, idle = world.run(4, on_first_operations)
    assert idle == ["collective"]
    assert all(events[0] == "collective" and set(events[1:]) == {"exchange"} for events in busy)


def on_a_rank_that_chose_no_device(size):
    link, ours = Link(group_of(size)), torch.device("cuda", 3)
    link._backends = {"cuda": "nccl"}
    assert [link._carrier(x) for x in (ours, torch.device("cpu"))] == [ours, ours]
    with mock.patch.object(_link, "on_device", wraps=lambda _: contextlib.nullcontext()) as scope:
        link.exchange([], 0, [], 0, mock.Mock(device=ours))()
    scope.assert_called_once_with(ours)


def test_collectives_run_on_the_device_of_the_tensors(world):
    world.run(1, on_a_rank_that_chose_no_device)


def on_a_group_without_a_host_backend(size):
    link = Link(group_of(size))
    link._backends = {"cuda": "nccl"}
    with mock.patch.object(Link, "all_gather", None):  # The group itself carries nothing.
        return [link.gather_words([link.rank, step]) for step in range(2)]


def test_ranks_compare_their_calls_from_host_to_host(world):
    expected = [[[rank, step] for rank in range(3)] for step in range(2)]
    assert world.run(3, on_a_group_without_a_host_backend) == [expected] * 3


def on_expanded_keys(size, strategy, observer):
    parallel = ContextParallel(group_of(size), strategy)
    q, k, v = tensors(batch=1, rows=23, heads=(2, 4), kv_heads=(2, 1))
    grad, seen = torch.randn_like(q), []
    if observer == "slice of a leaf":
        k = k.detach().expand_as(q).requires_grad_()
    whole = q, k[:, :23] if observer == "slice of a leaf" else k.expand_as(q), v.expand_as(q)
    shards = [parallel.shard(x) for x in whole]
    out = parallel.attention(*shards, CAUSAL)
    if observer == "late hook on one rank" and dist.get_rank(parallel.group) == 1:
        shards[1].register_hook(seen.append)
    leaves = (q, whole[1], v) if observer == "grad" else (q, k, v)
    sent = mock.patch.object(Link, "_outgoing", autospec=True, side_effect=Link._outgoing)
    with sent as spy:
        found = torch.autograd.grad(out, leaves, parallel.shard(grad))
    for gradient in (found := [x.contiguous() for x in found]):
        dist.all_reduce(gradient, group=parallel.group)
    results = dict(zip(["dq", "dk", "dv"], found, strict=True))
    oracle.assert_accurate(results, *leaves, CAUSAL, grad)
    if seen:
        each = oracle.evaluate(torch.float64, *whole, CAUSAL, grad)["dk"]
        allowed = 16 * torch.finfo(q.dtype).eps * oracle.largest(each)
        assert oracle.largest(seen[0] - parallel.shard(each)) <= allowed
    return sum(call.args[1].numel() for call in spy.call_args_list)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_repeat_of_a_key_gets_its_own_gradient_where_that_is_seen(world, strategy):
    unobserved = sum(world.run(4, on_expanded_keys, strategy, "none"))
    for observer in "grad", "slice of a leaf", "late hook on one rank":
        assert sum(world.run(4, on_expanded_keys, strategy, observer)) > unobserved
