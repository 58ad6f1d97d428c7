"""The autograd boundary in eager mode."""

import gc
import weakref

import oracle
import pytest
import torch
from framework import DEVICE, DTYPE, ApplyFwOp, attention, check, tensors
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fmha
from fmha._api.measure import peak_bytes

CAUSAL = fmha.LowerTriangularMask()
HALF = torch.float16 if DEVICE.type == "cuda" else torch.bfloat16


def packed(lengths=(10, 14)):
    return fmha.BlockDiagonalMask.from_seqlens(lengths, device=DEVICE).make_causal()


def expanded(q, k, v, bias=None):
    shape = (-1, -1, *q.shape[2:])
    return attention(q, k.expand(shape), v.expand(shape), bias)


def trainable(*shape):
    return torch.randn(shape, device=DEVICE, dtype=DTYPE, requires_grad=True)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "bias_heads"),
    [
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((3,), (1,), (3,)),
        ((2, 3), (2, 1), (2, 3)),
        ((2, 3), (2, 3), (2, 3)),
        ((2, 3), (2, 3), (1, 3)),
        ((2, 3), (2, 3), (2, 1)),
        ((1, 3), (1, 3), (1, 1)),
    ],
)
def test_every_arrangement_of_heads(heads, kv_heads, bias_heads):
    inputs = tensors(heads=heads, kv_heads=kv_heads)
    check(expanded, *inputs, trainable(1, *bias_heads, 24, 24))


def test_a_shared_key_with_distinct_values():
    q, _, v = tensors(heads=(2, 3))
    check(attention, q, trainable(2, 24, 2, 1, 64), v)


@pytest.mark.parametrize("heads", [(3,), (2, 3)])
def test_an_expanded_leaf_gets_a_gradient_for_each_head(heads):
    q, k, v = tensors(heads=heads, kv_heads=(*heads[:-1], 1), grad=False)
    check(attention, *(x.expand_as(q).requires_grad_() for x in (q, k, v)))


@pytest.mark.parametrize("autocast", [False, True])
def test_expanded_keys_are_stored_once(autocast):
    dtype = torch.float32 if autocast else DTYPE
    q, k, v = tensors(heads=(2, 4), kv_heads=(2, 1), dtype=dtype)
    wide = k.expand_as(q), v.expand_as(q)
    with torch.autocast(DEVICE.type, HALF, enabled=autocast):
        out = attention(q, *wide)
    assert all(x.stride(3) == 0 for x in out.grad_fn.saved_tensors[1:3])


def test_the_framework_allocates_nothing():
    q, k, v = tensors(rows=256)
    out, lse = torch.empty_like(q).unsqueeze(3), q.new_empty(2, 2, 1, 256, dtype=torch.float32)
    grad, seen = torch.empty_like(q), []

    class Forward(fmha.portable.FwOp):
        @classmethod
        def run(cls, problem, needs_gradient):
            return out, lse

    class Backward(fmha.portable.BwOp):
        @classmethod
        def run(cls, problem, saved):
            seen.append(saved)
            return fmha.common.ProblemGradients(out, grad, grad)

    def step():
        function = fmha.memory_efficient_attention_forward_requires_grad
        torch.autograd.grad(function(q, k, v, op=(Forward, Backward))[0], (q, k, v), grad)

    assert peak_bytes(step, DEVICE) == 0
    assert seen[0].grad_lse is None and seen[0].grad_out.data_ptr() == grad.data_ptr()


def test_what_decides_whether_a_graph_is_recorded():
    q, k, v = tensors(grad=False)
    assert not attention(q, k, v).requires_grad
    assert attention(q, k, v, torch.nn.Parameter(q.new_zeros(24, 24))).requires_grad
    assert attention(q, k, v.requires_grad_()).requires_grad
    assert not fmha.memory_efficient_attention_forward(q, k, v).requires_grad
    with torch.inference_mode():
        assert not attention(q, k, v).requires_grad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_output_dtype_holds_under_autograd(dtype):
    q, k, v = tensors(dtype=torch.float16)
    out = attention(q, k, v, output_dtype=dtype)
    assert out.dtype == dtype
    torch.testing.assert_close(out, attention(q, k, v, output_dtype=torch.float32).to(dtype))
    (dq,) = torch.autograd.grad(out.sum(), q)
    oracle.assert_accurate({"dq": dq}, q, k, v, None, torch.ones_like(q))


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
@pytest.mark.parametrize("padding", [0, 8])
def test_manual_forward_and_backward(heads, padding):
    q, k, v = tensors(heads=heads, grad=False)
    if heads:
        k, v = (x[..., :1, :].expand_as(q) for x in (k, v))
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, CAUSAL)
    grad, padded = torch.randn_like(out), torch.nn.functional.pad(lse, (0, padding), value=1e9)
    dq, dk, dv = fmha.memory_efficient_attention_backward(grad, out, padded, q, k, v, CAUSAL)
    results = {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}
    oracle.assert_accurate(results, q, k, v, CAUSAL, grad)


def test_manual_backward_takes_an_lse_padded_for_each_sequence():
    inputs = *tensors(batch=1, grad=False), packed([10, 0, 14])
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs)
    padded = lse.new_full((3, 2, 32), torch.inf)
    padded[0, :, :10], padded[2, :, :14] = lse[0].split([10, 14], -1)
    grads = [fmha.memory_efficient_attention_backward(out, out, x, *inputs) for x in (lse, padded)]
    torch.testing.assert_close(*grads)


def test_the_entry_points_that_take_inputs_repeat_dropout():
    q, k, v = tensors()
    inputs = fmha.Inputs(q, k, v, p=0.5)
    torch.manual_seed(1)
    out, context = fmha._memory_efficient_attention_forward_requires_grad(inputs, None)
    dq = fmha._memory_efficient_attention_backward(context, inputs, out, None).dq
    torch.manual_seed(1)
    torch.testing.assert_close(dq, torch.autograd.grad(attention(q, k, v, p=0.5), q, out)[0])


def test_autocast():
    q, k, _ = tensors(dtype=torch.float32)
    v = torch.randn_like(q, dtype=HALF, requires_grad=True)
    with pytest.raises(ValueError, match="one dtype"):
        attention(q, k, v)
    with torch.autocast(DEVICE.type, HALF):
        out = attention(q, k, v, CAUSAL)
        grads = torch.autograd.grad(out.sum(), (q, k, v))
    assert out.dtype == HALF and [x.dtype for x in grads] == [q.dtype, k.dtype, HALF]
    results = dict(zip(("out", "dq", "dk", "dv"), (out, *grads), strict=True))
    oracle.assert_accurate(results, q.to(HALF), k.to(HALF), v, CAUSAL, torch.ones_like(out))


def _save_attention():
    return create_selective_checkpoint_contexts([torch.ops.fmha.attention.default])


@pytest.mark.parametrize(
    ("options", "forwards"),
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 2),
        ({"use_reentrant": False, "context_fn": _save_attention}, 1),
    ],
)
def test_checkpointing_repeats_dropout(options, forwards):
    def block(q, k, v):
        return attention(q * 2, k, v, packed(), p=0.3).square()

    inputs = tensors(batch=1)
    torch.manual_seed(1)
    expected = torch.autograd.grad(block(*inputs).sum(), inputs)
    torch.manual_seed(1)
    with fmha.record() as report:
        checkpoint(block, *inputs, **options).sum().backward()
    torch.testing.assert_close([x.grad for x in inputs], list(expected))
    assert report.calls == forwards


def test_checkpointing_frees_the_bias_and_the_output():
    storages = []

    def block(q, k, v, table):
        bias = table * 2
        out = attention(q, k, v, bias)
        storages.extend(weakref.ref(x.untyped_storage()) for x in (bias, out))
        return out.sum()

    loss = checkpoint(block, *tensors(), trainable(24, 24), use_reentrant=False)
    gc.collect()
    assert loss.requires_grad and [ref() for ref in storages] == [None, None]


def test_an_update_in_place_before_the_backward_is_caught():
    mask = packed()
    out = attention(*tensors(batch=1), mask)
    mask.q_seqinfo.from_seqlens_inplace([14, 10])
    with pytest.raises(RuntimeError, match="inplace"):
        out.sum().backward()


@pytest.mark.parametrize("op", [None, (ApplyFwOp, None)], ids=["run", "apply"])
def test_the_output_may_be_updated_in_place(op):
    q, k, v = tensors()
    with torch.no_grad():
        frozen = attention(q, k, v, op=op)
    assert torch.autograd.grad(frozen.add_(q).sum(), q)[0].eq(1).all()
    assert attention(q, k, v, op=op).mul_(2).requires_grad


def test_the_backward_notices_that_the_output_was_updated():
    doubled = attention(*tensors()).mul_(2)
    with pytest.raises(RuntimeError, match="needed for gradient computation has been modified"):
        doubled.sum().backward()


@pytest.mark.parametrize("how", ["is_grads_batched", "vmap"])
def test_a_batch_of_output_gradients(how):
    q, k, v = tensors(heads=(2, 2), kv_heads=(2, 1))
    leaves = q, k, v, trainable(24, 24)
    out = expanded(*leaves)
    grads = torch.randn(3, *out.shape).to(out)

    def gradients(grad, **options):
        return torch.autograd.grad(out, leaves, grad, retain_graph=True, **options)

    if how == "vmap":
        batched = torch.vmap(gradients)(grads)
    else:
        batched = gradients(grads, is_grads_batched=True)
    for grad, *results in zip(grads, *batched, strict=True):
        results = dict(zip(("dq", "dk", "dv", "dbias"), results, strict=True))
        oracle.assert_accurate(results, *leaves, grad)


def test_a_mask_from_inference_mode_can_train():
    with torch.inference_mode():
        mask = packed()
    check(attention, *tensors(batch=1), mask)


@pytest.mark.parametrize("bias", ["none", "shared", "full", "mapped", "packed"])
@pytest.mark.parametrize("batch", [1, 2])
def test_vmap_equals_a_loop(bias, batch):
    batch = 1 if bias == "packed" else batch
    qs = trainable(batch, 3, 24, 2, 64)
    _, k, v = tensors(batch=batch)
    bias, dim = {
        "none": (None, None),
        "shared": (trainable(24, 24), None),
        "full": (trainable(batch, 2, 24, 24), None),
        "mapped": (trainable(3, 24, 24), 0),
        "packed": (packed(), None),
    }[bias]
    leaves = [x for x in (qs, k, v, bias) if isinstance(x, torch.Tensor)]
    mapped = torch.vmap(attention, (1, None, None, dim))(qs, k, v, bias)
    looped = torch.stack(
        [attention(qs[:, i], k, v, bias[i] if dim == 0 else bias) for i in range(3)]
    )
    results = [(out, torch.autograd.grad(out, leaves, looped.detach())) for out in (mapped, looped)]
    eps = 16 * torch.finfo(DTYPE).eps
    torch.testing.assert_close(*results, rtol=eps, atol=eps)


def test_gradients_for_each_sample():
    def loss(bias, q):
        return attention(q, k, v, bias).square().sum()

    q, k, v = tensors(grad=False)
    qs, bias = torch.stack([q, k, v]), trainable(24, 24)
    found = torch.vmap(torch.func.grad(loss), (None, 0))(bias.detach(), qs)
    expected = torch.stack([torch.autograd.grad(loss(bias, q), bias)[0] for q in qs])
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(("randomness", "same"), [("same", True), ("different", False)])
def test_vmap_obeys_randomness(randomness, same):
    q, k, v = tensors(grad=False)
    out = torch.vmap(lambda q: attention(q, k, v, p=0.5), randomness=randomness)(
        q.expand(2, *q.shape)
    )
    assert torch.equal(out[0], out[1]) == same


def test_meta_tensors_give_shapes():
    q, k, v = tensors(device="meta")
    attention(q, k, v, CAUSAL, p=0.1).sum().backward()
    assert k.grad.shape == k.shape and k.grad.is_meta


@pytest.mark.gpu
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_cuda_graph(p):
    inputs, mask = tensors(batch=1), packed([10, 14])

    def step():
        out = attention(*inputs, mask, p)
        return out.detach(), *torch.autograd.grad(out.sum(), inputs)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    mask.q_seqinfo.from_seqlens_inplace([13, 11])
    for seed in (1, 2):
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        torch.testing.assert_close(captured, step())
