"""What long sequences and long runs cost."""

import gc
import sys

import cases
import pytest
import torch
from cases import CAUSAL, HEAD, every_op, qkv, sized

import fmha
from fmha._api.measure import peak_bytes
from fmha._call import plans

WINDOW = fmha.attn_bias.LowerTriangularFromBottomRightLocalAttentionMask(16)


@every_op
@pytest.mark.parametrize("head", sized([HEAD, 40, 160, 320, 512], [HEAD]))
def test_ten_times_the_length_takes_about_ten_times_the_memory(op, head):
    if op[0] is fmha.reference.FwOp:
        pytest.skip("stores the scores")
    bias = sized(CAUSAL, WINDOW)  # A window saves the interpreter time, and no op memory.

    def peak(length):
        inputs = *qkv(1, length, length, (1,), head), bias
        gc.collect()  # What is freed during the measurement would count against it.
        with torch.autograd.set_multithreading_enabled(False):  # Its thread frees gradients late.
            return peak_bytes(lambda: cases.run(op, *inputs), cases.DEVICE)

    length = sized(4096, 128)
    assert peak(10 * length) <= 12 * peak(length)


def test_ten_thousand_calls_with_new_lengths_leave_nothing_behind():
    q, k, v = qkv(1, 100, 100, (1,), sized(HEAD, 8))

    def blocks_after(all_queries):
        for queries in all_queries:
            for keys in range(1, 101):
                inputs = q[:, :queries].requires_grad_(keys == 1), k[:, :keys], v[:, :keys]
                fmha.memory_efficient_attention(*inputs, CAUSAL)
                assert len(plans._plans) <= plans._CAPACITY
        plans._plans.clear()
        gc.collect()
        return sys.getallocatedblocks(), torch.cuda.memory_allocated()

    # By then, every bounded cache is full.
    objects, memory = blocks_after(range(1, 51))
    more_objects, more_memory = blocks_after(range(51, 101))
    assert more_objects - objects < 1000 and more_memory == memory  # Under 1 for every 5 calls.


@pytest.mark.parametrize(
    ("backend", "target", "shape", "words"),
    [
        ("cutlass", "sm90", (1, 2**29, 1, 64), f"less than {2**29}"),
        ("cutlass", "sm80", (2**15, 2**15, 16, 64), "tiles"),
        ("cutlass", "sm90", (1, 8, 1, 4104), "at most 4096"),
        ("triton", "sm90", (1, 2**29, 1, 64), f"below {2**29}"),
        ("decoder", "sm90", (1, 2**30, 1, 64), f"less than {2**30}"),
        ("triton_splitk", "gfx942", (1, 2**30, 1, 64), f"less than {2**30}"),
        ("cudnn", "sm90", (1, 2**25, 1, 64), f"fewer than {2**31}"),
        ("flash", "sm80", (2**11, 2**11, 8, 64), f"fewer than {2**31}"),
        ("efficient", "sm80", (2**11, 2**11, 8, 64), f"fewer than {2**31}"),
        ("flash", "sm80", (65536, 8, 1, 64), "at most 65535"),
        ("efficient", "sm80", (1, 8, 65536, 64), "at most 65535"),
        ("ck", "gfx942", (1, 2**24, 1, 64), "less than 2 GiB"),
    ],
    ids=str,
)
def test_past_a_limit_the_op_refuses_from_the_shape_alone(backend, target, shape, words):
    q = torch.empty(shape, dtype=torch.float16, device="meta")
    ((_, reasons),) = fmha.explain(q, q, q, op=backend, target=target).candidates
    assert any(words in reason for reason in reasons), reasons
    assert fmha.explain(q, q, q, target=target).forward is not None


@pytest.mark.parametrize("backend", ["cudnn", "flash", "efficient"])
def test_the_backwards_of_pytorch_count_their_padding(backend):
    """Under a fifth of the limit, but FlashAttention's scratch for dq is past it."""
    q = torch.empty(28800, 15, 16, 56, dtype=torch.float16, device="meta", requires_grad=True)
    (_, forward), (_, backward) = fmha.explain(q, q, q, op=backend, target="sm90").candidates
    assert not forward and f"fewer than {2**31}" in backward[0]


def test_a_mask_refuses_rows_past_32_bits():
    with pytest.raises(ValueError, match=f"the limit is {2**31 - 1}"):
        fmha.BlockDiagonalMask.from_seqlens([2**30, 2**30])
