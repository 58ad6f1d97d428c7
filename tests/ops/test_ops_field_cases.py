"""Inputs that have broken attention libraries for their users, on every registered op."""

import functools

import cases
import framework
import oracle
import pytest
import torch
from cases import DEVICE, DTYPE, HEAD, check, every_op, qkv, randn, sized

import fmha
from fmha import attn_bias as ab
from fmha._api.measure import peak_bytes


@every_op
def test_rows_and_columns_of_minus_infinity(op):
    bias = torch.zeros(1, 1, 8, 8, dtype=DTYPE, device=DEVICE)
    bias[..., 4:, :] = bias[..., 4:] = -torch.inf
    results = check(op, *qkv(1, 8, 8, (1,)), bias)
    for name in "out", "dq", "dk", "dv":
        assert not results[name][:, 4:].any(), name


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [3, 200])
def test_row_swamped_by_the_lowest_finite_bias(op, dtype, keys):
    q, k, v = qkv(1, 3, keys, (1,), dtype=dtype)
    bias = q.new_zeros(1, 1, 3, keys)
    bias[:, :, 0] = torch.finfo(dtype).min
    grad_out = torch.randn_like(q)
    grad_out[:, 1:] = 0
    results = cases.run(op, q, k, v, bias, grad_out)
    assert all(x.isfinite().all() for x in results.values())
    eps = 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(results["out"][:, 0], v.mean(1), atol=eps / 8, rtol=eps)
    torch.testing.assert_close(results["dv"], (grad_out[:, :1] / keys).expand_as(v))


@every_op
def test_lowest_float16_bias_is_only_a_shift(op):
    q, k, v = qkv(1, 3, 3, (1,), dtype=torch.float16)
    bias = q.new_zeros(1, 1, 3, 3)
    bias[:, :, 0] = torch.finfo(torch.float16).min
    shifted, plain = cases.run(op, q, k, v, bias), cases.run(op, q, k, v, bias * 0)
    # Near 65504, float32 scores are 2**-8 apart; a kernel rounds them a few times.
    for name, expected in plain.items():
        assert (shifted[name] - expected).abs().max() <= 4 * 2**-8 * expected.abs().max(), name


@every_op
def test_causal_with_far_more_queries_than_keys(op):
    q, k, v, bias = cases.packed(ab.BlockDiagonalCausalMask, [76, 34, 146], [1, 1, 1]).inputs()
    out = check(op, q * 3, k * 3, v * 3, bias)["out"]
    repeats = torch.tensor([76, 34, 146], device=DEVICE)
    torch.testing.assert_close(out, (v * 3).repeat_interleave(repeats, dim=1))


@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_large_equal_scores(op, dtype):
    q, k, v = qkv(2, 50, 50, head=64, dtype=dtype)
    results = cases.run(op, q.fill_(1000), k.fill_(1000), v)
    mean = v.double().mean(1, keepdim=True).expand_as(v)
    assert (results["out"] - mean).abs().max() <= 2 * torch.finfo(dtype).eps
    assert all(x.isfinite().all() for x in results.values())


@every_op
def test_boolean_mask_in_rank_three(op):
    check(op, *qkv(sized(32, 4), 10, 10, ()), torch.rand(sized(32, 4), 10, 10).to(DEVICE) < 0.6)


@every_op
def test_trainable_bias_in_rank_three(op):
    check(op, *qkv(3, 40, 40, ()), torch.nn.Parameter(randn(3, 40, 40)))


@every_op
def test_trainable_bias_in_rank_three_with_an_odd_head_size(op):
    batch, rows = sized((4, 128), (1, 20))
    check(op, *qkv(batch, rows, rows, (), 80), randn(batch, rows, rows).requires_grad_())


@every_op
def test_bias_whose_rows_are_not_aligned(op):
    batch, heads, rows = sized((2, 8, 498), (1, 2, 98))
    check(op, *qkv(batch, rows, rows, (heads,)), randn(batch, heads, rows, rows).requires_grad_())


@every_op
@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize("shared", ["batch", "both", "queries"])
def test_broadcast_bias(op, shared, expanded):
    batch, heads, rows = sized((8, 4, 96), (2, 2, 24))
    shapes = {"batch": (1, heads, rows, rows), "both": (1, 1, rows, rows)}
    bias = randn(*shapes.get(shared, (batch, 1, 1, rows))).requires_grad_()
    q, k, v = qkv(batch, rows, rows, (heads,))
    given, grad_out = bias.expand(batch, heads, rows, rows) if expanded else bias, randn(*q.shape)
    cases.require(op, q, k, v, given)
    out = fmha.memory_efficient_attention(q, k, v, given, op=op)
    out.backward(grad_out)
    oracle.assert_accurate({"out": out, "dbias": bias.grad}, q, k, v, bias, grad_out)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_broadcast_bias_is_never_stored_for_each_batch_entry(op, is_deterministic, request):
    if op[0] is fmha.reference.FwOp:
        pytest.skip("stores the scores")
    if is_deterministic:
        request.getfixturevalue("deterministic")
    batch, heads, rows = 32, 2, 4096
    q, k, v = torch.randn(3, batch, rows, heads, HEAD, dtype=DTYPE, device=DEVICE)
    bias = torch.randn(1, heads, rows, rows, dtype=DTYPE, device=DEVICE, requires_grad=True)
    expanded = bias.expand(batch, -1, -1, -1)
    cases.require(op, q, k, v, bias)
    for call in (
        lambda: fmha.memory_efficient_attention(q, k, v, expanded, op=op),
        lambda: cases.run(op, q, k, v, bias),
    ):
        assert peak_bytes(call, q.device) < expanded.nbytes / 2


@pytest.mark.gpu
@every_op
def test_bias_with_more_entries_than_int32_counts(op, one_at_a_time):
    if op[0] is fmha.reference.FwOp:
        pytest.skip("stores the scores")
    rows, heads = 12184, 16
    q, k, v = torch.randn(3, 2, rows, heads, HEAD, dtype=DTYPE, device=DEVICE)
    cases.require(op, q[:, :9], k[:, :9], v[:, :9], randn(2, heads, 9, 9).requires_grad_())
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of GPU memory")
    bias = torch.randn(2, heads, rows, rows, dtype=DTYPE, device=DEVICE, requires_grad=True)
    sample = torch.tensor([0, 77, 6000, rows - 2, rows - 1], device=DEVICE)
    grad_out = torch.zeros_like(q)
    grad_out[:, sample] = randn(2, len(sample), heads, HEAD)
    results = cases.run(op, q, k, v, bias, grad_out)
    for name, axis in ("out", 1), ("dq", 1), ("dbias", 2):
        results[name] = results[name].detach().index_select(axis, sample)
    bias = bias.detach()[:, :, sample].requires_grad_()
    oracle.assert_accurate(results, q[:, sample], k, v, bias, grad_out[:, sample])


@every_op
def test_output_gradient_with_zero_strides(op):
    q, k, v = qkv(2, 32, 32)
    check(op, q, k, v, grad_out=q.new_ones(()).expand_as(q))


@every_op
def test_keys_and_values_from_the_middle_of_a_storage(op):
    q, k, v = qkv(1, sized(128, 20), sized(256, 40), (4,))
    check(op, q, k.chunk(2, 1)[1], v.chunk(2, 1)[1])


@every_op
def test_gradients_flow_back_through_expand(op):
    q, k, v = (x.requires_grad_() for x in qkv(2, 40, 40, (2, 3)))
    bias, grad_out = randn(1, 2, 1, 40, 40).requires_grad_(), randn(*q.shape)
    inputs = q, k.expand_as(q), v.expand_as(q), bias.expand(2, 2, 3, 40, 40)
    cases.require(op, *inputs)
    out = fmha.memory_efficient_attention(*inputs, op=op)
    out.backward(grad_out)
    results = {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad, "dbias": bias.grad}
    oracle.assert_accurate(results, q, k, v, bias, grad_out)


@every_op
def test_nested_key_ranges_add_their_gradients(op):
    bias = ab.BlockDiagonalGappyKeysMask.from_seqlens([2, 2, 2], [0, 0, 0, 6], [2, 4, 6])
    check(op, *qkv(1, 6, 6), bias)


@every_op
def test_keys_without_queries(op):
    q_lengths = sized([0, 120, 84, 0], [0, 20, 14, 0])
    k_lengths = sized([250, 170, 84, 300], [25, 17, 14, 30])
    masked = cases.packed(ab.BlockDiagonalMask, q_lengths, k_lengths)
    results = check(op, *masked.inputs(head=256, dtype=sized(torch.bfloat16, DTYPE)))
    for name in "dk", "dv":
        assert not results[name][:, : k_lengths[0]].any()
        assert not results[name][:, -k_lengths[-1] :].any()


@every_op
def test_tokens_after_the_last_sequence(op):
    bias = ab.BlockDiagonalMask.from_seqlens([144, 288, 512], device=DEVICE)
    with pytest.raises(ValueError, match="944 query rows, but query has 946"):
        fmha.memory_efficient_attention(*qkv(1, 946, 946), bias, op=op)


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("heads", [(1,), (1, 2)], ids=["plain", "grouped"])
@pytest.mark.parametrize("head", [40, 72, 80, 160, 320, 512])
def test_head_sizes_of_image_models(op, head, heads, dtype):
    check(op, *qkv(1, sized(200, 9), sized(77, 11), heads, head, dtype=dtype))


@every_op
def test_one_query_with_grouped_heads(op):
    check(op, *qkv(3, 1, sized(200, 70), (2, 4)))


@every_op
def test_lengths_updated_in_place_are_read_afresh(op):
    q, k, v = qkv(1, 2, 96)
    bias = ab.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([1, 1], 48, [40, 3])
    check(op, q, k, v, bias)
    bias.k_seqinfo.from_seqlens_padded_inplace([5, 33])
    check(op, q, k, v, bias)
    bias.k_seqinfo.seqlen.add_(12)  # Past max_seqlen, as a decoding loop does.
    bias.k_seqinfo.seqlen_py[:] = [17, 45]
    check(op, q, k, v, bias)


@every_op
@pytest.mark.parametrize(("batch", "heads"), [(65536 + 3, 1), (1, 65536 + 3)])
def test_more_entries_than_a_grid_axis_holds(op, batch, heads):
    if not cases.ON_GPU and op[0] not in (fmha.portable.FwOp, fmha.reference.FwOp):
        pytest.skip("too many programs to interpret")
    q, k, v, grad_out = torch.randn(4, batch, 4, heads, sized(HEAD, 2), dtype=DTYPE, device=DEVICE)
    check(op, q, k, v, grad_out=grad_out)


def in_chunks(op, q, k, v, count):
    chunks = zip(k.tensor_split(count, 1), v.tensor_split(count, 1), strict=True)
    return [fmha.memory_efficient_attention_partial(q, *chunk, op=op) for chunk in chunks]


def merged(parts):
    return fmha.merge_attentions(*zip(*parts, strict=True))


@every_op
@pytest.mark.parametrize("how", ["no keys", "bias", "layout"])
def test_an_empty_chunk_changes_nothing(op, how):
    q, k, v = qkv(1, 4, 9)
    empty = {
        "no keys": (k[:, :0], v[:, :0], None),
        "bias": (k, v, q.new_full((4, 9), -torch.inf)),
        "layout": (k, v, ab.BlockDiagonalPaddedKeysMask.from_seqlens([4], 9, [0], device=DEVICE)),
    }[how]
    cases.require(op[:1], q, *empty, is_partial=True)
    nothing = fmha.memory_efficient_attention_partial(q, *empty, op=op)
    (whole,) = in_chunks(op, q, k, v, 1)
    for out, lse in nothing, merged([nothing, nothing]):
        assert not out.any() and lse.isneginf().all()
    torch.testing.assert_close(merged([nothing, whole]), whole)


@every_op
def test_three_merged_chunks_have_the_gradients_of_one_call(op):
    q, k, v = (x.requires_grad_() for x in qkv(1, 64, 64))
    cases.require(op, q, k, v, is_partial=True)
    out, lse = merged(in_chunks(op, q, k, v, 3))
    dq, dk, dv = torch.autograd.grad(out.sum() + lse.square().sum(), (q, k, v))
    results = {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}
    oracle.assert_accurate(results, q, k, v, None, torch.ones_like(q), 2 * lse.detach())


@every_op
def test_error_does_not_grow_with_the_chunks(op):
    dtype = sized(torch.bfloat16, torch.float16)  # Triton's interpreter has no bfloat16.
    q, k, v = qkv(1, sized(128, 16), sized(4096, 512), sized((4,), (1,)), dtype=dtype)
    cases.require(op[:1], q, k, v, is_partial=True)
    exact, _ = oracle.attention(q.double(), k.double(), v.double())
    errors = []
    for count in 2, 8, 32:
        parts = in_chunks(op, q, k, v, count)
        assert parts[0][0].dtype == torch.float32
        out = merged(parts)[0].to(dtype)
        oracle.assert_accurate({"out": out}, q, k, v)
        errors.append((out - exact).abs().mean())
    assert max(errors) < 1.2 * errors[0]


@every_op
def test_dropout_differs_among_equal_entries_and_averages_out(op):
    rows, copies = sized((128, 256), (16, 16))
    one = qkv(1, rows, rows, (1,))
    q, k, v = (x.repeat(copies, 1, 2, 1) for x in one)
    cases.require(op[:1], q, k, v, p=0.3)
    out = fmha.memory_efficient_attention(q, k, v, p=0.3, op=op).double()
    samples = out.transpose(1, 2).flatten(0, 1)
    assert len(samples.flatten(1).unique(dim=0)) == len(samples)
    exact = oracle.attention(*(x.double() for x in one))[0].squeeze()
    standard_error = (samples.var(0).mean() / len(samples)).sqrt()
    assert (samples.mean(0) - exact).square().mean().sqrt() < 1.3 * standard_error


@every_op
def test_ten_deterministic_runs_or_a_refusal(op, deterministic):
    inputs = qkv(*sized((2, 1024, 1024, (8,)), (1, 20, 20, (1,))), 40)
    if not op[1].IS_DETERMINISTIC:
        with pytest.raises(ValueError, match="is not deterministic"):
            fmha.memory_efficient_attention(*(x.requires_grad_() for x in inputs), op=op)
        return
    first = cases.run(op, *inputs)
    for _ in range(9):
        assert all(torch.equal(x, first[name]) for name, x in cases.run(op, *inputs).items())


@every_op
def test_autocast_with_float32_queries_and_keys(op):
    q, k, _ = (x.requires_grad_() for x in qkv(2, 40, 40, dtype=torch.float32))
    v = torch.randn_like(k, dtype=torch.float16, requires_grad=True)
    cases.require(op, v, v, v)
    with pytest.raises(ValueError, match="one dtype"):
        fmha.memory_efficient_attention(q, k, v, op=op)
    with torch.autocast(DEVICE.type, torch.float16):
        out = fmha.memory_efficient_attention(q, k, v, op=op)
    dq, dk, dv = torch.autograd.grad(out.sum(), (q, k, v))
    assert [x.dtype for x in (out, dq, dk, dv)] == [v.dtype, q.dtype, k.dtype, v.dtype]
    results = {"out": out, "dq": dq, "dk": dk, "dv": dv}
    oracle.assert_accurate(results, q.half(), k.half(), v, None, torch.ones_like(out))


@every_op
@pytest.mark.parametrize("kind", ["none", "causal", "tensor", "documents"])
def test_compiles_to_one_graph(op, kind):
    rows = sized(128, 24)
    q, k, v = (x.requires_grad_() for x in qkv(1, rows, rows))
    bias = {
        "none": None,
        "causal": cases.CAUSAL,
        "tensor": randn(rows, rows),
        "documents": ab.BlockDiagonalMask.from_seqlens([10, rows - 10], device=DEVICE),
    }[kind]
    cases.require(op, q, k, v, bias)
    torch.compiler.reset()
    attend = torch.compile(fmha.memory_efficient_attention, backend="aot_eager", fullgraph=True)
    framework.check(functools.partial(attend, op=op), q, k, v, bias)


def test_cpu_tensors_with_no_op_named():
    check((None, None), *(x.cpu() for x in qkv(1, 257, 257, (6,), 64, dtype=torch.float32)))


@pytest.mark.gpu
@every_op
def test_mask_built_on_the_cpu(op):
    check(op, *qkv(1, 90, 90), ab.BlockDiagonalCausalMask.from_seqlens([70, 20], device="cpu"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_second_gpu(op):
    q, k, v = (x.to("cuda:1") for x in qkv(1, 90, 90))
    out = check(op, q, k, v, ab.BlockDiagonalCausalMask.from_seqlens([70, 20]))["out"]
    assert out.device == q.device
    assert torch.cuda.current_device() == 0
