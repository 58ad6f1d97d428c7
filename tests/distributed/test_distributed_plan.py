"""How context parallelism divides its work, among more ranks than the tests have processes."""

import copy
import itertools
import types

import pytest
import torch
from framework import DEVICE
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import fmha
from benchmarks import ring, scaling
from benchmarks.workload import Shape
from fmha.attn_bias._base import band_matrix
from fmha.distributed import _ring
from fmha.distributed._blocks import plan_blocks
from fmha.distributed._pattern import Pattern
from fmha.distributed._sharding import contiguous, positions, shard_sizes, slots, zigzag
from fmha.distributed._validation import check_call

CPU = torch.device("cpu")
reaches = st.integers(0, 40)
bands = st.sampled_from([(None, None), (None, 0)]) | st.tuples(reaches, st.just(0) | reaches)
bands |= st.tuples(st.none(), reaches) | st.tuples(reaches, st.none())
documents = st.lists(st.integers(0, 4) | st.integers(0, 50), min_size=1, max_size=7).map(tuple)


def visible(lengths, left, right):
    document = torch.repeat_interleave(torch.tensor(lengths))
    ahead = torch.arange(len(document)) - torch.arange(len(document))[:, None]
    mask = document == document[:, None]
    mask = mask if left is None else mask & (ahead >= -left)
    return mask if right is None else mask & (ahead <= right)


def sequences(block):
    """The rows, keys and visible pairs of each sequence of a block."""
    top, left = block.rows.start, block.keys.start
    starts = block.starts or ((0, block.rows.stop - top), (0, block.keys.stop - left))
    for (a, b), (c, d) in zip(*map(itertools.pairwise, starts), strict=True):
        seen = band_matrix(block.band, b - a, d - c, CPU)
        yield slice(top + a, top + b), slice(left + c, left + d), seen


@settings(deadline=None, max_examples=150, derandomize=True)
@given(documents, bands, st.integers(1, 6), st.booleans())
def test_blocks_hold_each_visible_pair_once(lengths, band, ranks, gathered):
    pattern = Pattern(lengths if len(lengths) > 1 else None, *band)
    shards, mask = zigzag(lengths, ranks), visible(lengths, *band)
    for queries, keys in itertools.product(shards, contiguous(lengths, 1) if gathered else shards):
        wanted = mask[positions(queries, CPU)][:, positions(keys, CPU)]
        counts = torch.zeros_like(wanted, dtype=torch.int64)
        for block in plan_blocks(queries, keys, pattern):
            assert wanted[block.rows, block.keys].any()
            assert block.band is None or min(x or 0 for x in block.band) >= 0
            for rows, columns, seen in sequences(block):
                counts[rows, columns] += seen
        assert torch.equal(counts, wanted.long())


@settings(deadline=None, derandomize=True)
@given(documents, st.integers(1, 9), st.sampled_from([zigzag, contiguous]))
def test_shards_are_even_and_hold_each_position_once(lengths, ranks, divide):
    shards, total = divide(lengths, ranks), sum(lengths)
    held = [positions(shard, CPU) for shard in shards]
    assert [len(each) for each in held] == shard_sizes(total, ranks)
    gathered = torch.nn.utils.rnn.pad_sequence(held, batch_first=True, padding_value=-1)
    assert gathered.flatten()[slots(shards, len(held[0]), CPU)].tolist() == list(range(total))


@pytest.mark.parametrize("lengths", [(2051,), (1201, 30, 7, 640, 173)])
def test_causal_steps_are_equal_and_one_call_each(lengths):
    pattern = Pattern(lengths if len(lengths) > 1 else None, None, 0)
    work = []
    for rank in range(8):
        steps = _ring.schedule(pattern, (sum(lengths),) * 2, rank, 8)
        assert [len(step.blocks) for step in steps] == [1] * 8
        pairs = [(seen for x in step.blocks for *_, seen in sequences(x)) for step in steps]
        work.append(sum(each.sum().item() for each in itertools.chain(*pairs)))
    assert max(work) < 1.05 * min(work)


def test_short_documents_stay_whole_and_reach_only_a_neighbour():
    lengths = (7,) * 300
    for rank in range(16):
        steps = _ring.schedule(Pattern(lengths, None, 0), (2100, 2100), rank, 16)
        assert {step.source for step in steps if step.blocks} <= {rank, rank - 1}
        assert len(steps) <= 3


@pytest.mark.parametrize("ranks", [3, 4, 5, 8])
@pytest.mark.parametrize("documents", [None, (5, 30, 1, 2, 2, 1, 2), (2,) * 20 + (3,)])
def test_all_ranks_start_their_exchanges_in_one_order(ranks, documents):
    """Messages carry no tags, and NCCL runs them in order, even if only some ranks skip a step."""

    def exchanges(pattern, rank):
        started = []

        def exchange(tensors, destination, shapes, source, like):
            started.append((destination, [x.shape for x in tensors], source, list(shapes)))
            return lambda: [like.new_zeros(shape) for shape in shapes]

        link = types.SimpleNamespace(rank=rank, exchange=exchange)
        k = torch.zeros(1, shard_sizes(43, ranks)[rank], 1)
        feed = _ring._Ring(link, _ring.schedule(pattern, (43, 43), rank, ranks))
        feed.backward(k, k, lambda block, *tensors: tensors)
        return [each for each in started if each[1] or each[3]]

    for left in range(24):
        queues = [exchanges(Pattern(documents, left, 0), rank) for rank in range(ranks)]
        while any(queues):
            # An exchange ends once each of its halves has met the other rank's current one.
            before = copy.deepcopy(queues)
            for rank, queue in enumerate(queues):
                destination, sent, _, _ = queue[0] if queue else (0, [], 0, [])
                if sent and queues[destination] and queues[destination][0][2:] == (rank, sent):
                    sent.clear(), queues[destination][0][3].clear()
            queues = [[each for each in queue if each[1] or each[3]] for queue in queues]
            assert queues != before, f"the ranks wait for each other with a window of {left + 1}"


class LiveBytes(TorchDispatchMode):
    """The peak of the storage that operators have returned and that is still held."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **(keywords or {}))
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor):
                reference = StorageWeakRef(x.untyped_storage())
                self.live[reference.cdata] = reference, x.untyped_storage().nbytes()
        self.live = {key: each for key, each in self.live.items() if not each[0].expired()}
        self.peak = max(self.peak, sum(size for _, size in self.live.values()))
        return result


def peak_bytes(length, rank, ranks):
    def exchange(tensors, destination, shapes, source, like):
        """Holds what a real exchange would, until it is awaited."""
        held = [[x.contiguous() for x in tensors], [like.new_zeros(shape) for shape in shapes]]
        return lambda: (held.pop(), held.pop())[0]

    link = types.SimpleNamespace(rank=rank, size=ranks, exchange=exchange)
    shards = tuple(torch.randn(1, length // ranks, 2, 64, requires_grad=True) for _ in range(3))
    call = check_call(shards, fmha.LowerTriangularMask())
    with LiveBytes() as memory:
        out = _ring.attend(link, call._replace(lengths=(length, length)))
        torch.autograd.grad(out, shards, out)
    return memory.peak


def test_ring_memory_falls_as_one_over_the_ranks():
    peaks = {
        ranks: max(peak_bytes(512, rank, ranks) for rank in (0, ranks // 2, ranks - 1))
        for ranks in (8, 16, 32)
    }
    assert peaks[8] == 2 * peaks[16] == 4 * peaks[32]


def test_the_benchmark_runs_a_true_ring():
    shape = Shape(1, 203, 4, 64, causal=True, kv_heads=2, dtype=torch.float32)
    contenders, error = ring.prepare(8, ring.random_inputs(shape, DEVICE.type))
    assert len(contenders) == 9 and error < 1e-5


def test_the_scaling_model_hides_only_transfers_shorter_than_a_step():
    assert scaling.rank_ms(forward=2, backward=5, transfer=1, gpus=4) == 4 * (2 + 5) + 1
    assert scaling.rank_ms(forward=2, backward=5, transfer=3, gpus=4) == 7 + 3 * (3 + 6) + 3
