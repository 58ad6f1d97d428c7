"""ALiBi over chunks of the keys, merged, equals ALiBi over all of them."""

import itertools

import numpy as np
import oracle
import pytest
import torch
from framework import DEVICE, DTYPE, check, tensors

import fmha
from fmha import attn_bias
from fmha._api.measure import peak_bytes

partial = fmha.memory_efficient_attention_partial


def merged(parts, dtype=DTYPE):
    return fmha.merge_attentions(*zip(*parts, strict=True), output_dtype=dtype)


def slopes_of(*shape):
    return torch.rand(shape, device=DEVICE) / 2


def chunks(q, k, v, cuts, mask_of=lambda keys: None, sinks=None, **options):
    """The first chunk has the sinks."""
    return [
        partial(
            *(q, k[:, a:b], v[:, a:b], mask_of(slice(a, b))),
            **options,
            sinks=sinks if a == 0 else None,
            keys_after=k.shape[1] - b,
        )
        for a, b in itertools.pairwise(cuts)
    ]


@pytest.mark.parametrize("heads", [(2,), (2, 2)], ids=str)
@pytest.mark.parametrize("rows", [1, 7, 40, 50])
def test_any_place_among_the_keys(rows, heads):
    slopes, sinks = slopes_of(2, *heads), slopes_of(*heads).requires_grad_()

    def function(q, k, v, _):
        return merged(chunks(q, k, v, [0, 13, 13, 36, 40], alibi_slopes=slopes, sinks=sinks))[0]

    inputs = tensors(rows=rows, keys=40, heads=heads, kv_heads=(2, 1) if heads[1:] else None)
    check(function, *inputs, alibi_slopes=slopes, sinks=sinks)


@pytest.mark.parametrize("kind", ["dense", "tiles", "ranges", "bias"])
def test_a_mask_for_each_chunk(kind):
    def mask_of(keys):
        if kind == "ranges":
            width = keys.stop - keys.start
            return attn_bias.KeyRangeMask(*((x - keys.start).clamp(0, width) for x in (start, end)))
        part = whole[..., keys]
        return attn_bias.TileMask.from_dense(part) if kind == "tiles" else part

    def function(q, k, v, _):
        return merged(chunks(q, k, v, [0, 9, 24], mask_of, alibi_slopes=slopes))[0]

    slopes, start = slopes_of(2), torch.randint(12, (24,), device=DEVICE)
    end, key = start + 11, torch.arange(24, device=DEVICE)
    whole = (start[:, None] <= key) & (key < end[:, None])
    if kind == "bias":
        whole = torch.randn(2, 1, 24, 24, device=DEVICE, dtype=DTYPE, requires_grad=True)
    check(function, *tensors(), whole, alibi_slopes=slopes)


def test_one_head():
    (q, k, v), options = tensors(heads=()), {"alibi_slopes": slopes_of(1), "keys_after": 5}
    out, lse = partial(q.unsqueeze(2), k.unsqueeze(2), v.unsqueeze(2), **options)
    torch.testing.assert_close(partial(q, k, v, **options), (out.squeeze(2), lse))


def test_causal_chunks():
    def function(q, k, v, _):
        masks = {0: fmha.LowerTriangularMask(), 9: attn_bias.LowerTriangularFromBottomRightMask()}
        parts = chunks(q, k, v, [0, 9, 24], lambda keys: masks[keys.start], alibi_slopes=slopes)
        return merged(parts)[0]

    slopes = slopes_of(2)
    check(function, *tensors(), fmha.LowerTriangularMask(), alibi_slopes=slopes)


def cached(kind, queries, lengths):
    if kind == "batch":
        return attn_bias.LocalAttentionFromBottomRightMask(4, 3)
    if kind == "packed":
        return fmha.BlockDiagonalMask.from_seqlens(
            queries, [*lengths[:2], 96 - sum(lengths[:2])], device=DEVICE
        )
    if kind == "gappy":
        starts = [5, 0, 8, 96]
        return attn_bias.BlockDiagonalGappyKeysMask.from_seqlens(
            queries, starts, lengths, device=DEVICE
        )
    cls = attn_bias.BlockDiagonalPaddedKeysMask
    if kind == "causal":
        cls = attn_bias.BlockDiagonalCausalWithOffsetPaddedKeysMask
    mask = cls.from_seqlens(queries, 32, lengths, device=DEVICE)
    if kind.startswith("paged"):
        table = torch.tensor([[4, 1], [4, -1], [0, 5]], dtype=torch.int32, device=DEVICE)
        mask = mask.make_paged(table, 16, attn_bias.PagedBlockDiagonalPaddedKeysMask)
    if kind.endswith("ranges"):
        end = torch.full((sum(queries),), 70, device=DEVICE)
        mask = attn_bias.MaskedBias(attn_bias.KeyRangeMask(2, end), base=mask)
    return mask


def as_bias(slopes, mask, after, q, k):
    """The chunk's mask and its true distances, as one float32 tensor."""
    scores = q.new_zeros(len(q), 2, q.shape[1], k.shape[1], dtype=torch.float32)
    total = scores + oracle.additive(mask, None, scores)
    inner = oracle.innermost(mask)
    spans = [(slice(0, q.shape[1]), torch.arange(k.shape[1]))] * len(q)
    if isinstance(inner, attn_bias.VARLEN_BIASES):
        spans = oracle.sequences(inner)
    for s, (queries, rows) in enumerate(spans):
        m, n = queries.stop - queries.start, len(rows)
        distance = (torch.arange(m)[:, None] + n + after[s] - m - torch.arange(n)).abs().to(DEVICE)
        total[s % len(q)][:, queries, rows.to(DEVICE)] -= slopes[s, :, None, None] * distance
    return total


@pytest.mark.parametrize("queries", [[1, 1, 1], [6, 0, 11]], ids=str)
@pytest.mark.parametrize(
    "kind", ["batch", "packed", "padded", "causal", "gappy", "paged", "ranges", "paged-ranges"]
)
def test_each_sequence_has_its_own_place(kind, queries):
    mask, slopes, after = cached(kind, queries, [20, 9, 30]), slopes_of(3, 2), [2, 0, 15]
    q, k, v = tensors(batch=3 if kind == "batch" else 1, rows=sum(queries), keys=96)
    options = {"alibi_slopes": slopes, "keys_after": torch.tensor(after, device=DEVICE)}
    out, lse = partial(q, k, v, mask, output_dtype=DTYPE, **options)
    grad = torch.randn_like(out)
    manual = fmha.memory_efficient_attention_backward(grad, out, lse, q, k, v, mask, **options)
    for gradients in torch.autograd.grad(out, (q, k, v), grad), manual:
        results = {"out": out, "lse": lse, **dict(zip(("dq", "dk", "dv"), gradients, strict=True))}
        oracle.assert_accurate(results, q, k, v, as_bias(slopes, mask, after, q, k), grad)
    assert fmha.explain(q, k, v, mask, is_partial=True, **options).backward


def test_a_quantized_cache_whose_other_rows_hold_anything():
    mask, slopes = cached("paged", [2, 3, 4], [20, 9, 30]), slopes_of(3, 2)
    q, k, v = tensors(batch=1, rows=9, keys=96, grad=False)
    (k, k_words), (v, v_words) = fmha.quantize_fp8(k), fmha.quantize_fp8(v)
    values = [fmha.dequantize_fp8(*x, DTYPE) for x in ((k, k_words), (v, v_words))]
    v_words[:, 32:64] = -1  # NaN, in pages that no sequence has.
    options = {"alibi_slopes": slopes, "keys_after": 2, "fp8_scale_shift": (k_words, v_words)}
    out, _ = partial(q, k, v, mask, output_dtype=DTYPE, **options, op="portable")
    oracle.assert_accurate({"out": out}, q, *values, as_bias(slopes, mask, [2] * 3, q, k))


def test_one_graph():
    def function(q, k, v, _):
        return merged(chunks(q, k, v, [0, 9, k.shape[1]], alibi_slopes=slopes))[0]

    torch.compiler.reset()
    slopes = slopes_of(2)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    check(compiled, *tensors(), alibi_slopes=slopes)


def test_memory_is_linear_in_length():
    def peak(rows):
        q, k, v = tensors(batch=1, rows=rows, heads=(1,), grad=False)
        return peak_bytes(
            lambda: partial(q, k, v, alibi_slopes=slopes, keys_after=rows // 2), DEVICE
        )

    slopes = slopes_of(1)
    assert peak(4096) < 5 * peak(1024)


def test_the_place_is_checked():
    def call(**options):
        return partial(*inputs, alibi_slopes=slopes, **options)

    inputs, slopes = tensors(), slopes_of(2)
    torch.testing.assert_close(call(keys_after=np.int32(3)), call(keys_after=3))
    with pytest.raises(ValueError, match="Pass keys_after"):
        call()
    with pytest.raises(ValueError, match="keys_after is -1"):
        call(keys_after=-1)
    with pytest.raises(ValueError, match="keys_after holds -1"):
        call(keys_after=torch.tensor([1, -1]))
    with pytest.raises(ValueError, match="keys_after has 3 entries"):
        call(keys_after=torch.tensor([1, 2, 3]))
    with pytest.raises(TypeError, match="keys_after must be an integer"):
        call(keys_after=1.0)
