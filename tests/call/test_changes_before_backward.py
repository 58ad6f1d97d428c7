"""A mask, slopes or sinks that change after the forward: its gradients, or a loud failure."""

import contextlib

import pytest
import torch
from framework import DEVICE, DTYPE, attention, tensors
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fmha
from fmha import attn_bias


class ApplyingBwOp(fmha.portable.BwOp):
    @classmethod
    def apply(cls, ctx, inp, grad):
        return super().apply(ctx, inp, grad)


def lengths():
    mask = fmha.BlockDiagonalMask.from_seqlens([10, 14], device=DEVICE)
    return {"attn_bias": mask}, lambda: mask.q_seqinfo.from_seqlens_inplace([14, 10])


def pages():
    padded = attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([12, 12], 12, [9, 7], device=DEVICE)
    table = torch.tensor([[0], [1]], device=DEVICE)  # Int64, so that each call makes a copy.
    mask = padded.make_paged(table, 12, attn_bias.PagedBlockDiagonalPaddedKeysMask)
    return {"attn_bias": mask}, lambda: mask.block_tables.fill_(1)


def ranges():
    mask = attn_bias.KeyRangeMask.prefix_lm(24, 5, device=DEVICE)
    return {"attn_bias": mask}, lambda: mask.end.fill_(3)


def tiles():
    mask = attn_bias.TileMask.from_dense(torch.rand(24, 24, device=DEVICE) < 0.5)
    return {"attn_bias": mask}, lambda: mask._by_query.zero_()


def dense():
    buffer = torch.rand(32, 32, device=DEVICE) < 0.5
    return {"attn_bias": buffer[:24, :24]}, buffer.logical_not_


def numeric():
    mask = torch.randint(2, (24, 24), device=DEVICE)
    return {"attn_bias": attn_bias.MaskedBias(mask)}, lambda: mask.fill_(1)


def bias():
    tensor = torch.randn(24, 24, device=DEVICE, dtype=DTYPE)
    return {"attn_bias": fmha.LowerTriangularMask().add_bias(tensor)}, tensor.neg_


def slopes():
    tensor = torch.rand(2, device=DEVICE)
    return {"alibi_slopes": tensor}, tensor.neg_


def sinks():
    tensor = torch.rand(2, device=DEVICE)
    return {"sinks": tensor}, lambda: tensor.add_(3)


def selective():
    return create_selective_checkpoint_contexts([torch.ops.fmha.attention.default])


def hooked(function, *inputs):
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        return function(*inputs)


WAYS = {
    "eager": lambda function, *inputs: function(*inputs),
    "hooks": hooked,
    "checkpoint": lambda *x: checkpoint(*x, use_reentrant=False),
    "selective": lambda *x: checkpoint(*x, use_reentrant=False, context_fn=selective),
    "compiled": lambda function, *inputs: torch.compile(function, backend="aot_eager")(*inputs),
}
WAYS["apply"] = WAYS["eager"]
CASES = [
    (make, way, inference)
    for make in (lengths, pages, ranges, tiles, dense, numeric, bias, slopes, sinks)
    for way in WAYS
    for inference in (False, True)
    # A compiled graph saves its own inputs, and torch refuses that for an inference tensor.
    if way != "compiled" or (not inference and make in (lengths, pages, dense, slopes))
]


@pytest.mark.parametrize(("make", "way", "inference"), CASES)
def test_a_change_in_place(make, way, inference):
    def block(q, k, v):
        return attention(q, k, v, **options, op=op).square()

    torch.compiler.reset()
    op = (None, ApplyingBwOp) if way == "apply" else None
    mode = torch.inference_mode if inference else contextlib.nullcontext
    with mode():
        options, change = make()
    inputs = tensors(batch=1)
    expected = torch.autograd.grad(WAYS[way](block, *inputs).sum(), inputs)
    assert all(x.isfinite().all() for x in expected)

    loss = WAYS[way](block, *inputs).sum()
    with mode():
        change()
    try:
        found = torch.autograd.grad(loss, inputs)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
    else:
        # A GPU is not waited for, and an inference tensor has no version to tell by.
        if not (inference and DEVICE.type == "cuda" and found[0].isnan().any()):
            eps = 4 * torch.finfo(DTYPE).eps
            torch.testing.assert_close(found, expected, atol=eps, rtol=eps)


@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_trains_with_a_mask_from_inference_mode(is_causal):
    with torch.inference_mode():
        mask = torch.rand(24, 24, device=DEVICE) < 0.7
    inputs = [x.transpose(1, 2) for x in tensors()]
    outs = [
        fmha.scaled_dot_product_attention(*inputs, x, is_causal=is_causal)
        for x in (mask, mask.clone())
    ]
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), inputs) for out in outs))
