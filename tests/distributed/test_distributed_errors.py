"""Context parallelism on bad input and with lost ranks: an error everywhere, and no hang.

Functions named ``on_...`` run in the ranks.
"""

import datetime
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from framework import DEVICE, ApplyFwOp, tensors
from parallel_cases import CAUSAL, STRATEGIES, compare, packed, window
from ranks import World, group_of

from fmha import attn_bias
from fmha.distributed import ContextParallel
from fmha.distributed._link import Link


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("gloo"), 4) as world:
        yield world


class UnmaskedOp(ApplyFwOp):
    SUPPORTS_PARTIAL = True
    SUPPORTED_ATTN_BIAS_TYPES = (type(None),)


def changed(change, *names):
    return lambda call: {name: change(call[name]) for name in names or ("query", "key", "value")}


def padded_keys(call):
    return {"attn_bias": attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([24], 24, [20])}


def unequal_documents(call):
    return {"attn_bias": attn_bias.BlockDiagonalMask.from_seqlens([4, 20], [20, 4])}


EYE = torch.eye(24, dtype=torch.bool)
# Wrong on any rank: what it changes in the call, and what every rank is then told.
FAULTS = {
    "tensor bias": (lambda _: {"attn_bias": torch.zeros(24, 24)}, "attn_bias is a tensor"),
    "held bias": (lambda _: {"attn_bias": CAUSAL.add_bias(torch.zeros(24, 24))}, "TensorBias"),
    "tile mask": (lambda _: {"attn_bias": attn_bias.TileMask.from_dense(EYE)}, "TileMask, which"),
    "masked bias": (lambda _: {"attn_bias": attn_bias.MaskedBias(EYE, base=CAUSAL)}, "MaskedBias"),
    "a shard's ranges": (
        lambda _: {"attn_bias": attn_bias.KeyRangeMask.prefix_lm(8, 5)},
        "has 8 q|ranges: ",
    ),
    "slopes": (lambda _: {"alibi_slopes": torch.ones(5, device=DEVICE)}, "alibi_slopes has shape"),
    "cache mask": (padded_keys, "BlockDiagonalPaddedKeysMask, which"),
    "unequal documents": (unequal_documents, "other key lengths"),
    "dropout": (lambda _: {"p": 1.5}, "not 1.5"),
    "value rows": (changed(lambda x: x[:, 1:], "value"), "same length"),
    "op refuses": (lambda _: {"op": UnmaskedOp}, "UnmaskedOp|applyF"),
    "unknown op": (lambda _: {"op": "absent"}, "absent"),
    "shard() without documents": (lambda _: {"attn_bias": packed([9, 15])}, "same mask to shard"),
}
# Wrong on one rank alone.
DISAGREEMENTS = {
    "head size": (changed(lambda x: x[..., :32]), r"query: .*64\].* rank 0, .*32\].* rank 1"),
    "dtype": (changed(torch.Tensor.double), "float64.* on rank 1"),
    "tokens": (changed(lambda x: x[:, 2:]), r"hold \[8, 6, 8\] tokens"),
    "mask": (lambda _: {"attn_bias": window(3)}, "attn_bias: .*left=2"),
    "scale": (lambda _: {"scale": 1.0}, "scale: None on rank 0, 1.0 on rank 1"),
    "dropout": (lambda _: {"p": 0.5}, "p: 0.0 on rank 0, 0.5 on rank 1"),
    "gradient": (changed(torch.Tensor.detach), "requires_grad"),
}


def assert_refused_unsent(parallel, call, message):
    """Only the words by which ranks compare their calls may travel."""
    gather = Link.all_gather

    def only_words(link, x):
        assert x.dtype == torch.int64
        return gather(link, x)

    forbidden = dict.fromkeys(["exchange", "all_to_all", "reduce_scatter"])
    spies = mock.patch.multiple(Link, all_gather=only_words, **forbidden)
    with spies, pytest.raises(ValueError, match=message):
        parallel.attention(**call)


def good_call(parallel, heads=3):
    q, k, v = (parallel.shard(x) for x in tensors(batch=1, heads=(heads,)))
    return {"query": q, "key": k, "value": v, "attn_bias": CAUSAL}


def on_refusals(size, strategy):
    parallel = ContextParallel(group_of(size), strategy)
    call, is_odd_one = good_call(parallel), dist.get_rank(parallel.group) == 1
    for name, (change, message) in FAULTS.items():
        if strategy != "ulysses" or "shard()" not in name:
            assert_refused_unsent(parallel, call | change(call), message)
            assert_refused_unsent(parallel, call | change(call) if is_odd_one else call, message)
    for change, message in DISAGREEMENTS.values():
        assert_refused_unsent(parallel, call | change(call) if is_odd_one else call, message)
    fewer_keys = changed(lambda x: x[:, :4], "key", "value")(call)
    assert_refused_unsent(parallel, call | fewer_keys, "24 queries and 12 keys")
    assert_refused_unsent(parallel, call | {"attn_bias": packed([8])}, "describes 8 tokens")
    if strategy == "ulysses":
        assert_refused_unsent(parallel, good_call(parallel, heads=4), "4 heads and 3 ranks")
    with pytest.raises(ValueError, match="method: attention on rank 0, unshard on rank 1"):
        parallel.unshard(call["query"]) if is_odd_one else parallel.attention(**call)
    with pytest.raises(ValueError, match="dim is 4"):
        parallel.shard(call["query"], dim=4)
    compare(parallel, CAUSAL, *tensors(heads=(3,)))  # The group is still in step.


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_rank_refuses_before_anything_is_sent(world, strategy):
    world.run(3, on_refusals, strategy)


def test_needs_a_process_group_and_a_known_strategy():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ContextParallel()
    with pytest.raises(ValueError, match="strategy is 'star'"):
        ContextParallel(strategy="star")


def on_lost_rank(size, fate, timeout):
    """The last rank agrees to the call, and is lost before its first exchange."""
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout))
    parallel = ContextParallel(group)
    shards = [parallel.shard(x) for x in tensors(device="cpu", dtype=torch.float32)]
    if dist.get_rank() == size - 1:

        def leave(*_):
            time.sleep(timeout + 1 if fate == "stalls" else 0)
            os._exit(0)

        with mock.patch.object(Link, "exchange", leave):
            parallel.attention(*shards)
    with pytest.raises(RuntimeError) as caught:
        parallel.attention(*shards)
    return str(caught.value)


@pytest.mark.parametrize(("fate", "timeout"), [("dies", 20), ("stalls", 3)])
def test_a_lost_rank_is_an_error_on_the_others(tmp_path, fate, timeout):
    with World(tmp_path, 3) as world:
        *errors, lost = world.run(3, on_lost_rank, fate, timeout)
    assert lost is None and all(errors)
    assert any("Timed out" in error for error in errors) == (fate == "stalls")
