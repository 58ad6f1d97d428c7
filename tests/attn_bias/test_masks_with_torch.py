"""Arbitrary masks and score modifiers under the compiler, transforms, checkpoints and graphs."""

import gc
import weakref

import oracle
import pytest
import torch
from framework import DEVICE, DTYPE, ApplyFwOp, attention, check, tensors
from torch.utils.checkpoint import checkpoint

import fmha
from fmha.attn_bias import KeyRangeMask, MaskedBias, TileMask

CAUSAL = fmha.LowerTriangularMask()
every_kind = pytest.mark.parametrize("kind", ["dense", "tiles", "ranges"])


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def trainable(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype, requires_grad=True)


def noise(*shape):
    return torch.rand(shape, device=DEVICE)


def mask_from(kind, source):
    """From values between 0 and 1, ``[..., queries, keys]``."""
    if kind == "ranges":
        keys = source.shape[-1]
        return KeyRangeMask(*(source[..., i : i + 2].add(i).mul(keys / 2).int() for i in (0, 1)))
    return source < 0.5 if kind == "dense" else TileMask.from_dense(source < 0.5)


def modifiers():
    return {"alibi_slopes": noise(2) / 4, "sinks": trainable(2, dtype=torch.float32)}


@every_kind
def test_a_mask_built_inside_a_compiled_function(kind):
    function = compiled(lambda q, k, v, x, b: attention(q, k, v, MaskedBias(mask_from(kind, x), b)))
    for stance in "default", "fail_on_recompile":
        source = noise(2, 1, 24, 24)
        bias = MaskedBias(mask_from(kind, source), trainable(1, 2, 1, 24))
        with torch.compiler.set_stance(stance):
            check(lambda q, k, v, b, x=source: function(q, k, v, x, b.bias), *tensors(), bias)


@pytest.mark.parametrize("kind", ["tiles", "ranges"])
def test_masks_of_new_sizes_do_not_recompile(kind):
    function = compiled(attention, dynamic=True)
    for stance, rows, keys in ("default", 130, 300), ("fail_on_recompile", 270, 700):
        bias = MaskedBias(mask_from(kind, noise(rows, keys)), trainable(keys), base=CAUSAL)
        with torch.compiler.set_stance(stance):
            check(function, *tensors(batch=1, rows=rows, keys=keys), bias)


def test_a_range_out_of_bounds_is_caught_by_a_graph_that_is_already_compiled():
    function, inputs = compiled(attention), tensors(grad=False)
    function(*inputs, KeyRangeMask(0, [20] * 24))
    with torch.compiler.set_stance("fail_on_recompile"):
        function(*inputs, KeyRangeMask(0, [24] * 24))
    with pytest.raises(Exception, match="a range that ends at"):
        function(*inputs, KeyRangeMask(0, [25] * 24))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_modifiers(dynamic):
    options = modifiers()
    function = compiled(attention, dynamic=dynamic)
    check(lambda *x: function(*x, **options), *tensors(), CAUSAL, **options)


@every_kind
@pytest.mark.parametrize("in_dim", [0, 4, None])
def test_vmap_equals_a_loop(kind, in_dim):
    def attend(q, k, v, bias, source):
        return attention(q, k, v, MaskedBias(mask_from(kind, source), bias))

    inputs = [trainable(3, 2, 24, 2, 64) for _ in range(3)] + [trainable(3, 2, 2, 1, 24)]
    sources = noise(3, 2, 1, 24, 24) if in_dim is not None else noise(24, 24).expand(3, -1, -1)
    given = sources[0] if in_dim is None else sources.movedim(0, in_dim).contiguous()
    mapped = torch.vmap(attend, (0, 0, 0, 0, in_dim))(*inputs, given)
    looped = torch.stack([attend(*sample) for sample in zip(*inputs, sources, strict=True)])
    results = [(x, torch.autograd.grad(x.square().sum(), inputs)) for x in (mapped, looped)]
    torch.testing.assert_close(*results, atol=8 * torch.finfo(DTYPE).eps, rtol=2e-3)


@pytest.mark.parametrize("in_dim", [0, None])
def test_gradients_of_sinks_for_each_sample(in_dim):
    def loss(sinks, slopes, q):
        out = attention(q, q, q, CAUSAL, sinks=sinks, alibi_slopes=slopes, op="portable")
        return out.square().sum()

    q, slopes, sinks = torch.randn(3, 2, 9, 2, 64, device=DEVICE), noise(3, 2), noise(3, 2) + 8
    sinks = sinks if in_dim == 0 else sinks[:1].expand(3, 2)
    given = sinks if in_dim == 0 else sinks[0]
    mapped = torch.vmap(torch.func.grad(loss), (in_dim, 0, 0))(given, slopes, q)
    leaf = sinks.clone().requires_grad_()
    sum(loss(*sample) for sample in zip(leaf, slopes, q, strict=True)).backward()
    torch.testing.assert_close(mapped, leaf.grad, atol=1e-4, rtol=1e-4)


def test_a_batch_of_output_gradients():
    (q, k, v), options = tensors(dtype=torch.float32), modifiers()
    bias = MaskedBias(mask_from("tiles", noise(24, 24)), trainable(24, dtype=q.dtype))
    out = attention(q, k, v, bias, **options, op="portable")
    leaves, grads = (q, bias.bias, options["sinks"]), noise(3, *out.shape)
    together = torch.autograd.grad(out, leaves, grads, retain_graph=True, is_grads_batched=True)
    apart = [torch.autograd.grad(out, leaves, grad, retain_graph=True) for grad in grads]
    torch.testing.assert_close(together, tuple(map(torch.stack, zip(*apart, strict=True))))


def test_a_second_derivative_through_the_sinks_raises():
    options = modifiers()
    out = attention(*tensors(grad=False), CAUSAL, **options, op="triton")
    (dsinks,) = torch.autograd.grad(out.sum(), options["sinks"], create_graph=True)
    with pytest.raises(NotImplementedError, match="Second derivatives"):
        dsinks.sum().backward()


@pytest.mark.parametrize("kind", ["tiles", "ranges"])
def test_checkpointing_frees_the_mask(kind):
    source, storages = noise(24, 24), []

    def block(q, k, v, bias):
        mask = mask_from(kind, source)
        held = [x for x in vars(mask).values() if isinstance(x, torch.Tensor)]
        storages.extend(weakref.ref(x.untyped_storage()) for x in held)
        return attention(q, k, v, MaskedBias(mask, bias.bias))

    def function(*inputs):
        out = checkpoint(block, *inputs, use_reentrant=False)
        gc.collect()
        assert storages and not any(storage() for storage in storages)
        return out

    check(function, *tensors(), MaskedBias(mask_from(kind, source), trainable(24)))


def test_ranges_updated_before_the_backward_are_caught():
    mask = KeyRangeMask.prefix_lm(24, 5)
    out = attention(*tensors(), mask)
    mask.end.fill_(24)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("kind", ["tiles", "ranges"])
def test_a_mask_from_inference_mode_can_train(kind):
    with torch.inference_mode():
        mask = mask_from(kind, noise(24, 24))
    check(attention, *tensors(), MaskedBias(mask, trainable(24)))


def test_autocast_leaves_the_bias_and_the_sinks_in_float32():
    dtype = torch.float16 if DEVICE.type == "cuda" else torch.bfloat16
    inputs, sinks = tensors(dtype=torch.float32), trainable(2, dtype=torch.float32)
    bias = MaskedBias(mask_from("tiles", noise(24, 24)), trainable(24, dtype=torch.float32))
    with torch.autocast(DEVICE.type, dtype):
        out = attention(*inputs, bias, sinks=sinks)
    out.backward(grad := torch.randn_like(out))
    assert (out.dtype, bias.bias.grad.dtype) == (dtype, torch.float32)
    results = {"out": out, "dbias": bias.bias.grad, "dsinks": sinks.grad}
    oracle.assert_accurate(results, *(x.to(dtype) for x in inputs), bias, grad, sinks=sinks)


class _OwnForward(fmha.portable.FwOp):
    @classmethod
    def apply(cls, inp, needs_gradient):
        return super().apply(inp, needs_gradient)


class _OwnBackward(fmha.portable.BwOp):
    @classmethod
    def apply(cls, ctx, inp, grad):
        return super().apply(ctx, inp, grad)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("heads", [(), (2,)], ids=str)
def test_an_op_that_overrides_apply(heads, is_compiled):
    source = noise(2, *heads, 24, 24)
    base = MaskedBias(mask_from("ranges", noise(2, 24, 24)), base=CAUSAL)
    bias = MaskedBias(mask_from("tiles", source), trainable(2, *heads, 1, 24), base=base)
    options = {name: x[: len(heads) + 1] for name, x in modifiers().items()} | {"softcap": 2.0}

    def function(*inputs):
        return attention(*inputs, **options, op=(_OwnForward, _OwnBackward))

    check(compiled(function) if is_compiled else function, *tensors(heads=heads), bias, **options)


def test_an_op_written_for_xformers_is_given_nothing_that_it_would_ignore():
    class Trusting(ApplyFwOp):
        @classmethod
        def not_supported_reasons(cls, d):
            return []

    inputs = tensors(grad=False)
    with pytest.raises(ValueError, match="attn_bias is KeyRangeMask"):
        attention(*inputs, KeyRangeMask.prefix_lm(24, 5), op=ApplyFwOp)
    for name, value in {"softcap": 1.0, "alibi_slopes": noise(2)}.items():
        with pytest.raises(ValueError, match=f"does not support {name}"):
            attention(*inputs, **{name: value}, op=Trusting)


def test_compare():
    bias = MaskedBias(mask_from("tiles", noise(24, 24)), trainable(24))
    with fmha.disable("triton"):
        rows = fmha.compare(*tensors(), bias, **modifiers(), repeats=1).measurements
    ran = [row for row in rows if not row.reasons]
    assert {"portable", "reference"} <= {row.backend for row in ran}
    for row in ran:
        assert list(row.errors) == ["out", "dq", "dk", "dv", "dbias", "dsinks"]
        assert max(row.errors.values()) < 200 * torch.finfo(DTYPE).eps


@pytest.mark.gpu
def test_a_boolean_mask_is_not_kept_for_the_backward():
    source = noise(24, 24)

    def function(q, k, v, bias):
        mask = source < 0.5
        storage, out = (
            weakref.ref(mask.untyped_storage()),
            attention(q, k, v, MaskedBias(mask, bias.bias)),
        )
        del mask
        gc.collect()
        assert storage() is None
        return out

    check(function, *tensors(), MaskedBias(source < 0.5, trainable(24)))


@pytest.mark.gpu
@every_kind
def test_a_cuda_graph_builds_a_new_mask_on_each_replay(kind):
    (q, k, v), source, options = tensors(rows=300), noise(300, 300), modifiers()
    leaves = {"dq": q, "dbias": trainable(300), "dsinks": options["sinks"]}
    grad = torch.randn_like(q)

    def step():
        out = attention(q, k, v, MaskedBias(mask_from(kind, source), leaves["dbias"]), **options)
        return dict(zip(leaves, torch.autograd.grad(out, [*leaves.values()], grad), strict=True))

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    for _ in range(2):
        source.uniform_(), options["alibi_slopes"].uniform_(0, 0.1)
        graph.replay()
        bias = MaskedBias(mask_from(kind, source), leaves["dbias"])
        oracle.assert_accurate(results, q, k, v, bias, grad, **options)


@pytest.mark.gpu
def test_inductor_with_cuda_graphs():
    def attend(q, k, v, bias, source):
        return attention(q, k, v, MaskedBias(mask_from("tiles", source), bias))

    function = compiled(attend, "inductor", mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        source = noise(24, 24)
        bias = MaskedBias(source < 0.5, trainable(24))
        check(lambda q, k, v, b, x=source: function(q, k, v, b.bias, x), *tensors(), bias)
