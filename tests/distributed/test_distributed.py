"""Context parallelism in real processes, against float64 attention in one.

Four ranks on gloo start once, and groups of two and three are made of them. Given a GPU they share
it, and a world of one rank on NCCL joins them. Functions named ``on_...`` run in the ranks.
"""

import contextlib
import copy
import functools
from unittest import mock

import oracle
import pytest
import torch
import torch.distributed as dist
from framework import DEVICE, DTYPE, tensors
from parallel_cases import CAUSAL, LENGTH, STRATEGIES, compare, packed, window
from ranks import World, group_of
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

import fmha
from fmha import attn_bias
from fmha.distributed import ContextParallel
from fmha.distributed._link import Link

MASKS = {
    "none": lambda: None,
    "causal": lambda: CAUSAL,
    "window": lambda: window(7),
    "wide window": lambda: window(60),
    "two-sided": lambda: attn_bias.LocalAttentionFromBottomRightMask(9, 20),
    "packed": packed,
    "packed causal": lambda: packed().make_causal(),
    "packed window": lambda: packed().make_local_attention(6),
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("gloo"), 4) as world:
        yield world


@pytest.fixture(scope="module")
def nccl_world(tmp_path_factory):
    with World(tmp_path_factory.mktemp("nccl"), 1, "nccl") as world:
        yield world


def on_mask(size, strategy, mask):
    batch = 1 if "packed" in mask else 2
    inputs = tensors(batch=batch, rows=LENGTH, heads=(2, 6), kv_heads=(2, 1))
    compare(ContextParallel(group_of(size), strategy), MASKS[mask](), *inputs)


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_matches_one_process(world, size, strategy, mask):
    world.run(size, on_mask, strategy, mask)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["none", "causal", "packed window"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_rank_on_nccl(nccl_world, strategy, mask):
    nccl_world.run(1, on_mask, strategy, mask)


def on_exchange_with_itself(size):
    sent = torch.randn(2, 50, 8, device=DEVICE, dtype=torch.bfloat16)[:, 10:]
    link = Link(group_of(size))
    (received,) = link.exchange([sent], 0, [sent.shape], 0, sent)()
    assert torch.equal(received, sent)
    assert torch.equal(link.all_gather(sent.cpu()), sent.cpu())


@pytest.mark.gpu
def test_nccl_carries_an_exchange(nccl_world):
    nccl_world.run(1, on_exchange_with_itself)


def on_a_busy_gpu(size):
    """The second call's exchange waits for the GPU, and the third call's agreement must not."""
    parallel, bias = ContextParallel(group_of(size)), packed().make_causal()
    q, k, v = tensors(batch=1, rows=LENGTH, heads=(2, 6), kv_heads=(2, 1))

    def step():
        out = parallel.attention(q, k.expand_as(q), v.expand_as(q), bias)
        torch.autograd.grad(parallel.unshard(out, bias), (q, k, v), torch.ones_like(out))

    step(), torch.cuda.synchronize()
    torch.cuda._sleep(10**10)
    slept = torch.cuda.current_stream().record_event()
    step(), step()
    assert not slept.query()
    torch.cuda.synchronize()


@pytest.mark.gpu
def test_the_host_does_not_wait_for_the_gpu(nccl_world):
    nccl_world.run(1, on_a_busy_gpu)


def on_variant(size, strategy, variant):
    parallel = ContextParallel(group_of(size), strategy)
    shape = {"rows": 23, "heads": (4,)}
    q, k, v = tensors(**shape)
    if variant == "fewer tokens than ranks":
        compare(parallel, CAUSAL, *tensors(rows=size - 1, heads=(4,)))
    elif variant == "cross attention":
        compare(parallel, None, *tensors(**shape, keys=9))
        compare(parallel, None, *tensors(**shape, keys=2))
    elif variant == "one key head":
        compare(parallel, CAUSAL, *tensors(rows=23, heads=(1, 4), kv_heads=(1, 1)))
    elif variant == "distinct heads in rank 5":
        compare(parallel, CAUSAL, *tensors(rows=23, heads=(2, 2)))
    elif variant == "value size":
        compare(parallel, CAUSAL, q, k, v[..., :32])
    elif variant == "options":
        compare(parallel, CAUSAL, q, k, v, scale=0.3, output_dtype=torch.float32)
    elif variant == "softcap":
        compare(parallel, CAUSAL, q, k, v, softcap=2.0)
    elif variant == "bfloat16":
        compare(parallel, CAUSAL, *tensors(rows=600, heads=(4,), dtype=torch.bfloat16, batch=1))
    elif variant == "float64":
        compare(parallel, window(5), *tensors(**shape, dtype=torch.float64))
    elif variant == "checkpointed":

        def attend(*arguments):
            return checkpoint(parallel.attention, *arguments, use_reentrant=False)

        compare(parallel, CAUSAL, q, k, v, attend)
    else:
        raise ValueError(variant)


@pytest.mark.parametrize(
    "variant",
    [
        "fewer tokens than ranks",
        "cross attention",
        "one key head",
        "distinct heads in rank 5",
        "value size",
        "options",
        "softcap",
        "bfloat16",
        "float64",
        "checkpointed",
    ],
)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_variants(world, strategy, variant):
    world.run(4, on_variant, strategy, variant)


def on_rank_3_under_compile(size):
    parallel = ContextParallel(group_of(size))

    @torch.compile(backend="eager")
    def attend(q, k, v, bias):
        return parallel.attention(q.clone(), k, v, bias).clone()

    compare(parallel, CAUSAL, *tensors(heads=()), attend)


def test_rank_3_under_compile(world):
    world.run(2, on_rank_3_under_compile)


def on_whole_graph(size, strategy):
    """From whole tensors to a whole output, with expanded heads, sinks and autocast."""
    parallel = ContextParallel(group_of(size), strategy)
    bias = packed().make_causal()
    q, k, v = tensors(batch=1, rows=LENGTH, heads=(2, 4), kv_heads=(2, 1))
    sinks, grad = torch.randn(2, 4, device=DEVICE, requires_grad=True), torch.randn_like(q)
    shards = [parallel.shard(x, bias) for x in (q, k.expand_as(q), v.expand_as(q))]
    assert shards[1].stride(3) == 0
    out = parallel.unshard(parallel.attention(*shards, bias, sinks=sinks), bias)
    *gradients, dsinks = torch.autograd.grad(out, (q, k, v, sinks), grad)
    for gradient in (*gradients, dsinks):
        dist.all_reduce(gradient, group=parallel.group)
    results = dict(zip(["out", "dq", "dk", "dv"], (out, *gradients), strict=True))
    oracle.assert_accurate(results, q, k, v, bias, grad, sinks=sinks.detach())

    exact, plain = (
        torch.autograd.grad(
            oracle.attention(q.to(dtype), k.to(dtype), v.to(dtype), bias, sinks=sinks)[0],
            sinks,
            grad.to(dtype),
        )[0]
        for dtype in (torch.float64, DTYPE)
    )
    floor = oracle.FLOOR[DTYPE] * torch.finfo(DTYPE).eps * oracle.largest(exact)
    assert oracle.largest(dsinks - exact) <= 2 * oracle.largest(plain - exact) + floor

    with torch.autocast(DEVICE.type, torch.float16):
        mixed = parallel.attention(shards[0].float(), shards[1], shards[2].half(), bias)
    halves = (x.half() for x in (q, k, v))
    oracle.assert_accurate({"out": parallel.unshard(mixed, bias)}, *halves, bias)
    assert mixed.dtype == torch.float16


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_whole_graph(world, strategy):
    world.run(4, on_whole_graph, strategy)


def on_mesh(size):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("cp", "dp"))
    torch.manual_seed(mesh["dp"].get_local_rank())  # Each replica has data of its own.
    compare(ContextParallel(mesh["cp"]), CAUSAL, *tensors())
    torch.manual_seed(0)
    compare(copy.deepcopy(ContextParallel()), CAUSAL, *tensors())
    with pytest.raises(ValueError, match="2 dimensions"):
        ContextParallel(mesh)
    if dist.get_rank() == 0:
        with pytest.raises(TypeError, match="that this rank belongs to"):
            ContextParallel(group_of(2))


def test_device_mesh_and_default_group(world):
    world.run(4, on_mesh)


def on_round_trips(size, strategy):
    parallel = ContextParallel(group_of(size), strategy)
    ids = torch.randint(99, (2, LENGTH), device=DEVICE)
    samples = [(ids, None), (ids[0], None), (ids > 50, -1), (ids.T.short(), 0), (ids[:0], 1)]
    for bias in (None, packed()):
        for x, dim in samples:
            shard = parallel.shard(x, bias, dim=dim)
            assert torch.equal(parallel.unshard(shard, bias, dim=dim), x)
    assert torch.equal(parallel.shard(ids), parallel.shard(ids, window(3)))
    return parallel.shard(torch.arange(12), CAUSAL).tolist()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_shard_and_unshard_any_tensor(world, strategy):
    zigzag = [[0, 1, 10, 11], [2, 3, 8, 9], [4, 5, 6, 7]]
    contiguous = torch.arange(12).view(3, 4).tolist()
    held = world.run(3, on_round_trips, strategy)
    assert held == (contiguous if strategy == "ulysses" else zigzag)


@contextlib.contextmanager
def traffic():
    """What the ring does, in order: ("send", peer, bytes) for each message, and "attend"."""
    events, start = [], dist.batch_isend_irecv

    def spy(operations):
        sends = (each for each in operations if each.op is dist.isend)
        events.extend(("send", each.group_peer, each.tensor.nbytes) for each in sends)
        return start(operations)

    observers = fmha.dispatch._record.observers
    observers.append(lambda *_: events.append("attend"))
    try:
        with mock.patch.object(dist, "batch_isend_irecv", spy):
            yield events
    finally:
        observers.pop()


def on_traffic(size, mask):
    parallel, bias = ContextParallel(group_of(size)), MASKS[mask]()
    q, k, v = tensors(batch=1, rows=128, heads=(1, 4), kv_heads=(1, 1), grad=False)
    with traffic() as events:
        parallel.attention(
            *(parallel.shard(x, bias).expand(-1, -1, -1, 4, -1) for x in (q, k, v)), bias
        )
    return events


def test_ring_sends_one_step_ahead_and_only_unexpanded_rows_that_are_read(world):
    def keys_and_values(peer, rows):
        return [("send", peer, rows * 64 * DTYPE.itemsize)] * 2

    # Later ranks see only the early half of rank 1's 32 keys, and rank 0 sees all.
    assert world.run(4, on_traffic, "causal")[1] == [
        *keys_and_values(2, 16),
        "attend",
        *keys_and_values(0, 32),
        "attend",
        *keys_and_values(3, 16),
        "attend",
        "attend",
    ]


def test_ring_skips_the_steps_that_a_window_empties(world):
    for rank, events in enumerate(world.run(4, on_traffic, "window")):
        sends = {event[1:] for event in events if event != "attend"}
        neighbours = {rank - 1, rank + 1} & {0, 1, 2, 3}
        assert sends == {(peer, 6 * 64 * DTYPE.itemsize) for peer in neighbours}


def on_peak_memory(size):
    parallel = ContextParallel(group_of(size))
    shards = tensors(batch=1, rows=24576 // size, heads=(8,))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = parallel.attention(*shards, CAUSAL)
    torch.autograd.grad(out, shards, out)
    return (torch.cuda.max_memory_allocated() - before) / shards[0].nbytes


@pytest.mark.gpu
def test_a_rank_of_the_ring_holds_a_fixed_number_of_shards(world):
    """Three ranks are the fewest with a transfer in flight each way."""
    three, four = (max(world.run(size, on_peak_memory)) for size in (3, 4))
    print(f"peak, in shards of the query: {three:.1f} on 3 ranks, {four:.1f} on 4")
    assert four < 1.15 * three


def on_dispatch(size, strategy):
    parallel = ContextParallel(group_of(size), strategy)
    shards = [parallel.shard(x) for x in tensors(rows=20)]
    with fmha.force("reference"), fmha.record() as report:
        out = parallel.attention(*shards, CAUSAL)
    reference = fmha.reference.BwOp
    assert {(x.decision.forward, x.decision.backward) for x in report} == {
        (fmha.reference.FwOp, reference)
    }
    with mock.patch.object(reference, "run", wraps=reference.run) as run:
        out.sum().backward()  # Outside the block, and still with its op.
    assert run.call_count == report.calls


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_force_and_record(world, strategy):
    world.run(2, on_dispatch, strategy)


def penalty_gradients(attend, *inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    first = torch.autograd.grad(attend(*inputs).square().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in first), inputs)


def causal_formula(q, k, v):
    scores = torch.einsum("bmghk,bnghk->bghmn", q, k.expand_as(q)) / q.shape[-1] ** 0.5
    scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return torch.einsum("bghmn,bnghk->bmghk", scores.softmax(-1), v.expand_as(q))


def on_second_derivatives(size, strategy):
    parallel = ContextParallel(group_of(size), strategy)
    inputs = tensors(rows=23, heads=(2, 2), kv_heads=(2, 1), dtype=torch.float64)
    shards = [parallel.shard(x) for x in inputs]
    attend = functools.partial(parallel.attention, attn_bias=CAUSAL, op="portable")
    if strategy == "ulysses":
        found = [parallel.unshard(x) for x in penalty_gradients(attend, *shards)]
        torch.testing.assert_close(found, penalty_gradients(causal_formula, *inputs))
    else:
        with pytest.raises(NotImplementedError, match='strategy="ulysses"'):
            penalty_gradients(attend, *shards)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("size", [2, 4])
def test_second_derivatives_are_right_or_refused(world, size, strategy):
    world.run(size, on_second_derivatives, strategy)
