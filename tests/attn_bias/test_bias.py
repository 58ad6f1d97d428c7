"""Bias classes as objects: building, copying, moving, checks against tensors, compilation."""

import copy
import pickle
import sys

import cases
import numpy as np
import oracle
import pytest
import torch
from cases import DEVICE, qkv, randn
from torch._dynamo.testing import CompileCounter

import fmha
from fmha import attn_bias as ab
from fmha.attn_bias._lowering import lower

PORTABLE = (fmha.portable.FwOp, fmha.portable.BwOp)
Packed = ab.BlockDiagonalMask
Padded = ab.BlockDiagonalPaddedKeysMask
Gappy = ab.BlockDiagonalGappyKeysMask
Paged = ab.PagedBlockDiagonalPaddedKeysMask
PagedGappy = ab.PagedBlockDiagonalGappyKeysMask
TABLE = torch.tensor([[2, 0], [1, -1]], dtype=torch.int32)


def attend(bias, batch, queries, keys, heads=(2,)):
    return fmha.memory_efficient_attention(*qkv(batch, queries, keys, heads), bias, op=PORTABLE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Packed.from_seqlens([3, -1]), "q_seqlen holds -1"),
        (lambda: Packed.from_seqlens([1.5]), "list of integers"),
        (lambda: Packed.from_seqlens(torch.tensor([3])), r"q_seqlen\.tolist"),
        (lambda: Packed.from_seqlens([1, 2], [3]), "2 query sequences and 1 key"),
        (lambda: Packed.from_seqlens([2**30, 2**30]), "the limit is"),
        (lambda: Packed.from_seqlens([2]).make_local_attention(1.5), "window_size is 1.5"),
        (lambda: Packed.from_tensor_list([]), "one or more"),
        (lambda: Packed.from_tensor_lists_qkv([torch.ones(2, 3)], [torch.ones(1, 3)]), "batch"),
        (lambda: Packed.from_seqlens([2], [3]).split(torch.ones(1, 2)), "split_queries"),
        (lambda: Packed.from_seqlens([2]).split(torch.ones(1, 3)), r"must be \[1, 2"),
        (lambda: Padded.from_seqlens([1], 4, [5]), "5 keys, but its slot holds 4"),
        (lambda: Padded.from_seqlens([1], 4, [2]).make_local_attention(-1, 0), "window_left"),
        (lambda: Padded.from_seqlens([1], 4, [2]).make_paged(TABLE, 2, PagedGappy), "paged_type"),
        (lambda: Gappy.from_seqlens([1], [3, 4], [2]), "end at row 5"),
        (lambda: Paged.from_seqlens([1], [2], TABLE, 2), "2 rows for 1 sequences"),
        (lambda: Paged.from_seqlens([1, 1], [2, 2], TABLE.float(), 2), "must be int32"),
        (lambda: Paged.from_seqlens([1, 1], [2, 2], TABLE, 0), "page_size is 0"),
        (lambda: PagedGappy.from_seqlens([1, 1], [3, 0], [2, 2], TABLE, 2), "pages hold 4"),
        (lambda: Packed.from_seqlens([2, 3]).q_seqinfo.from_seqlens_inplace([5]), "keep all 2"),
        (lambda: Packed.from_seqlens([2, 3]).q_seqinfo.from_seqlens_inplace([1, 4]), "max_seqlen"),
    ],
)
def test_bad_construction(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("build", "sizes", "message"),
    [
        (lambda: Packed.from_seqlens([144, 288, 512]), (1, 946, 946), "944 query rows.* 946"),
        (lambda: Packed.from_seqlens([4], [5]), (1, 4, 6), "5 key rows, but key has 6"),
        (lambda: Packed.from_seqlens([4]), (2, 4, 4), "batch of 1"),
        (lambda: Packed.from_seqlens([4], device="meta"), (1, 4, 4), "is on meta"),
        (lambda: Padded.from_seqlens([1], 4, [2]), (2, 1, 4), "batch of 1"),
        (lambda: Padded.from_seqlens([1, 1], 4, [2, 2]), (1, 2, 7), "8 key rows"),
        (lambda: Gappy.from_seqlens([1], [0, 9], [2]), (1, 1, 8), "9 key rows"),
        (lambda: Paged.from_seqlens([1, 1], [4, 2], TABLE, 2), (1, 2, 7), "whole pages"),
        (lambda: Paged.from_seqlens([1, 1], [4, 2], TABLE, 2), (1, 2, 4), r"\[0, 0\] is 2"),
        (lambda: Paged.from_seqlens([1, 1], [4, 3], TABLE, 2), (1, 2, 6), r"\[1, 1\] is -1"),
        (lambda: randn(2, 2, 4, 5), (2, 4, 4), "does not broadcast"),
        (lambda: randn(1, 1, 1, 4, 4), (2, 4, 4), "does not broadcast"),
        (lambda: randn(2, 4, 4), (2, 4, 4), "batch or the heads"),
        (lambda: randn(4, 4).long(), (2, 4, 4), r"attn_bias\.bool"),
        (lambda: randn(4, 4).to("meta"), (2, 4, 4), "is on meta"),
        (lambda: cases.CAUSAL.add_bias(randn(4, 3)), (2, 4, 4), "does not broadcast"),
        (lambda: ab.LowerTriangularMask, (2, 4, 4), "an instance"),
        (ab.AttentionBias, (2, 4, 4), "defines no materialize"),
    ],
)
def test_bias_that_does_not_fit_the_tensors(build, sizes, message):
    bias = build()
    with pytest.raises(ValueError, match=message):
        attend(bias, *sizes)


def test_lengths_may_be_any_integers():
    assert Packed.from_seqlens(np.array([2, 3])).q_seqinfo.seqstart_py == [0, 2, 5]
    unlimited = ab.LocalAttentionFromBottomRightMask(sys.maxsize, np.int64(0))
    assert torch.equal(unlimited.materialize((4, 4)), cases.CAUSAL.materialize((4, 4)))


@pytest.mark.parametrize("name", [name for name in cases.MASKS if "Tensor" not in name][1:])
def test_copies_mean_the_same_and_hash_by_identity(name):
    q, k, v, bias = cases.MASKS[name]().inputs()
    expected = fmha.memory_efficient_attention(q, k, v, bias, op=PORTABLE)
    for duplicate in copy.copy(bias), copy.deepcopy(bias), pickle.loads(pickle.dumps(bias)):
        assert len({bias, duplicate}) == 2
        moved = duplicate.to("cpu").to(q.device)
        out = fmha.memory_efficient_attention(q, k, v, moved, op=PORTABLE)
        torch.testing.assert_close(out, expected)


def test_to_keeps_the_class_and_the_sharing():
    class Documents(ab.BlockDiagonalCausalMask):
        pass

    bias = Documents.from_seqlens([2, 3], device="cpu")
    moved = bias.to("meta")
    assert type(moved) is Documents
    assert moved.k_seqinfo is moved.q_seqinfo
    assert moved.q_seqinfo.seqstart.is_meta and bias.q_seqinfo.seqstart.is_cpu
    assert Paged.from_seqlens([1, 1], [4, 2], TABLE, 2).to("meta").block_tables.is_meta
    assert cases.CAUSAL.to("meta") is cases.CAUSAL


def test_tensor_lists_round_trip_on_their_own_device():
    tensors = [torch.randn(2, 3, 4), torch.randn(1, 0, 4), torch.randn(3, 5, 4)]
    bias, x = Packed.from_tensor_list(tensors)
    torch.testing.assert_close(bias.make_causal().split(x), tensors)
    bias._batch_sizes = None
    assert [piece.shape[1] for piece in bias.split(x)] == [3, 3, 0, 5, 5, 5]
    assert Packed.from_tensor_list([tensors[0].to("meta")])[0].q_seqinfo.seqstart.is_meta

    keys = [torch.randn(len(x), 2, 4) for x in tensors]
    bias, q, k, v = Packed.from_tensor_lists_qkv(tensors, keys)
    torch.testing.assert_close((bias.split_queries(q), bias.split_kv(k)), (tensors, keys))
    assert v is None


def test_mutation_is_seen_by_the_next_call():
    inputs = qkv(1, 9, 9)
    bias = Packed.from_seqlens([4, 5]).make_local_attention(2)
    cases.check(PORTABLE, *inputs, bias)
    bias._window_size = 3
    cases.check(PORTABLE, *inputs, bias)
    bias.q_seqinfo.from_seqlens_inplace([5, 4])
    cases.check(PORTABLE, *inputs, bias)
    bias.q_seqinfo = bias.k_seqinfo = ab._SeqLenInfo.from_seqlens([1, 1, 7])
    cases.check(PORTABLE, *inputs, bias)


def test_lowering_copies_nothing():
    q, k, _ = qkv(1, 9, 9)
    bias, tensor = Packed.from_seqlens([4, 5], device=DEVICE), randn(9, 9).expand(1, 2, 9, 9)
    assert lower(bias, q, k).layout.q_start is bias.q_seqinfo.seqstart
    assert lower(tensor, q, k).bias.data_ptr() == tensor.data_ptr()


@pytest.mark.parametrize("base", [ab.AttentionBias, ab.LowerTriangularMask])
@pytest.mark.parametrize("heads", [(), (2,), (2, 3)], ids=str)
def test_a_subclass_means_what_its_materialize_returns(base, heads):
    class Distance(base):
        def materialize(self, shape, dtype=torch.float32, device="cpu"):
            rows, columns = (torch.arange(n, device=device) for n in shape[-2:])
            return -(rows[:, None] - columns).abs().to(dtype).expand(shape)

    cases.check(PORTABLE, *qkv(2, 7, 9, heads), Distance())


def test_a_paged_subclass_with_its_own_materialize():
    class Dense(Paged):
        def materialize(self, *args, **kwargs):
            return super().materialize(*args, **kwargs)

    cases.check(PORTABLE, *qkv(1, 2, 10), Dense.from_seqlens([1, 1], [4, 2], TABLE, 2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_bias_of_another_float_dtype(dtype):
    q, k, v = qkv(2, 7, 9, dtype=torch.float32)
    bias = randn(2, 1, 7, 9, dtype=dtype).expand(2, 2, 7, 9)
    out = fmha.memory_efficient_attention(q, k, v, bias, op=PORTABLE)
    oracle.assert_accurate({"out": out}, q, k, v, bias)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize(
    "build",
    [
        ab.BlockDiagonalCausalMask.from_seqlens,
        lambda lengths: Packed.from_seqlens(lengths, device="cpu").to(DEVICE),
        lambda lengths: Gappy.from_seqlens(lengths, [0] * len(lengths) + [24], lengths),
    ],
    ids=["packed", "moved", "gappy"],
)
def test_new_documents_do_not_recompile(build, dynamic):
    torch._dynamo.reset()
    counter = CompileCounter()

    def step(q, k, v, bias):
        return fmha.memory_efficient_attention(q, k, v, bias, op=PORTABLE)

    compiled = torch.compile(step, backend=counter, fullgraph=True, dynamic=dynamic)
    for lengths in [10, 14], [20, 4], [3, 3, 18], [1] * 24, [0, 24]:
        inputs = (*qkv(1, 24, 24), build(lengths))
        torch.testing.assert_close(compiled(*inputs), step(*inputs))
    assert counter.frame_count == 1
    with pytest.raises(Exception, match="23"):  # Dynamo wraps the ValueError in its own type.
        compiled(*qkv(1, 24, 24), build([20, 3]))


@pytest.mark.parametrize("name", cases.MASKS)
def test_every_class_lowers_in_one_graph(name):
    torch._dynamo.reset()
    inputs = cases.MASKS[name]().inputs()

    def step(*inputs):
        return fmha.memory_efficient_attention(*inputs, op=PORTABLE)

    compiled = torch.compile(step, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), step(*inputs))


def test_a_mask_can_be_built_inside_a_compiled_function():
    def step(q, k, v):
        bias = Packed.from_seqlens([4, 5], device=q.device).make_causal()
        return fmha.memory_efficient_attention(q, k, v, bias, op=PORTABLE)

    inputs = qkv(1, 9, 9)
    compiled = torch.compile(step, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), step(*inputs))
