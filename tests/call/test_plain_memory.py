"""No kernel gets the address of a wrapper, a lazy view or a placeholder."""

import copy

import oracle
import pytest
import torch
from framework import DEVICE, DTYPE, ApplyFwOp, attention, check, tensors
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing._internal.two_tensor import TwoTensor

import fmha
from fmha import attn_bias


def at_its_address(x):
    """What a kernel would see of each tensor in `x`."""
    if isinstance(x, tuple):
        return type(x)(*map(at_its_address, x))
    if not isinstance(x, torch.Tensor):
        return x
    assert type(x) is torch.Tensor and x.untyped_storage().data_ptr()
    empty = torch.empty(0, dtype=x.dtype, device=x.device)
    return empty.set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class AddressFwOp(fmha.portable.FwOp):
    @classmethod
    def run(cls, problem, needs_gradient):
        return super().run(at_its_address(problem), needs_gradient)


class AddressBwOp(fmha.portable.BwOp):
    @classmethod
    def run(cls, problem, saved):
        return super().run(at_its_address(problem), at_its_address(saved))


BY_ADDRESS = (AddressFwOp, AddressBwOp)
# On a GPU, the kernels that users get.
every_op = pytest.mark.parametrize("op", [BY_ADDRESS, None][: 1 + (DEVICE.type == "cuda")])


def awaited(x):
    return AsyncCollectiveTensor(x.detach()).requires_grad_(x.requires_grad)


def negated(x):
    if x.dtype == torch.bool:
        return x
    return torch._neg_view(-x.detach()).requires_grad_(x.requires_grad)


every_disguise = pytest.mark.parametrize("disguise", [awaited, negated])


def randn(*shape, dtype=DTYPE):
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def assert_same(found, expected):
    """A GPU adds in any order, and a copy may change which kernel runs."""
    eps = 4 * torch.finfo(DTYPE).eps
    found = [x.clone() for x in found]
    torch.testing.assert_close(found, list(expected), atol=eps, rtol=eps)


def full_call():
    q, k, v = tensors()
    bias, sinks = randn(2, 2, 24, 24).requires_grad_(), randn(2).float().requires_grad_()
    return {
        **{"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks},
        **{"mask": randn(24, 24) > -1, "slopes": randn(2).float().abs()},
        **{"grad": randn(*q.shape), "grad_lse": randn(2, 2, 24).float()},
    }


def results_of(op, q, k, v, bias, sinks, mask, slopes, grad, grad_lse):
    results = fmha.memory_efficient_attention_forward_requires_grad(
        q, k, v, attn_bias.MaskedBias(mask, bias), sinks=sinks, alibi_slopes=slopes, op=op
    )
    return *results, *torch.autograd.grad(results, (q, k, v, bias, sinks), (grad, grad_lse))


@every_op
@every_disguise
@pytest.mark.parametrize(
    "name", ["q", "k", "v", "bias", "sinks", "mask", "slopes", "grad", "grad_lse"]
)
def test_any_tensor_of_a_call_may_be_disguised(op, disguise, name):
    call = full_call()
    assert_same(results_of(op, **call | {name: disguise(call[name])}), results_of(op, **call))


@every_op
@pytest.mark.parametrize("name", ["q", "bias", "slopes", "grad"])
def test_a_tensor_of_zeros_without_memory(op, name):
    call = full_call()
    x = call[name]
    lazy = torch._efficientzerotensor((len(x) + 1, *x.shape[1:]), dtype=x.dtype, device=DEVICE)[1:]
    found, expected = (
        results_of(op, **call | {name: zeros.requires_grad_(x.requires_grad)})
        for zeros in (lazy, torch.zeros_like(x))
    )
    assert_same(found, expected)


@every_op
@every_disguise
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_what_comes_back_from_a_hook_on_saved_tensors(op, disguise, p):
    def gradients(unpack):
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, unpack):
            out = attention(*inputs, mask, p, op=op)
        return torch.autograd.grad(out, inputs, out.detach())

    inputs = tensors(batch=1)
    mask = fmha.BlockDiagonalMask.from_seqlens([10, 14], device=DEVICE)
    assert_same(gradients(disguise), gradients(torch.detach))


def paged():
    padded = attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([1, 1], 32, [20, 9], device=DEVICE)
    table = torch.tensor([[3, 0], [1, 2]], dtype=torch.int32, device=DEVICE)
    return padded.make_paged(table, 16, attn_bias.PagedBlockDiagonalPaddedKeysMask)


@every_op
@every_disguise
@pytest.mark.parametrize("field", ["block_tables", "seqlen", "coefficients", "ranges"])
def test_the_integers_of_a_mask_or_a_cache(op, disguise, field):
    q, k, v = tensors(batch=1, rows=2, keys=64, grad=False)
    mask, options = paged(), {"op": op and op[0]}
    if field == "ranges":
        mask = attn_bias.KeyRangeMask([3, 5], [9, 40], device=DEVICE)
    if field == "coefficients":
        (k, k_words), (v, v_words) = fmha.quantize_fp8(k), fmha.quantize_fp8(v)
        options["fp8_scale_shift"] = k_words, v_words
    expected = attention(q, k, v, mask, **options)
    if field == "coefficients":
        options["fp8_scale_shift"] = disguise(k_words), v_words
    else:
        holder, name = {
            "seqlen": (getattr(mask, "k_seqinfo", None), field),
            "ranges": (mask, "end"),
        }.get(field, (mask, field))
        setattr(holder, name, disguise(getattr(holder, name)))
    assert_same([attention(q, k, v, mask, **options)], [expected])


@every_disguise
@pytest.mark.parametrize("name", ["q", "bias", "slopes", "grad", "out", "lse"])
@pytest.mark.parametrize("entry", ["apply", "manual", "inputs"])
def test_the_entry_points_without_autograd(disguise, name, entry):
    def step(q, k, v, bias, slopes, grad, out, lse, **_):
        inputs = fmha.Inputs(q, k, v, attn_bias.MaskedBias(bias=bias), alibi_slopes=slopes)
        if entry == "manual":
            return fmha.memory_efficient_attention_backward(
                grad, out, lse, q, k, v, inputs.attn_bias, alibi_slopes=slopes, op=AddressBwOp
            )
        if entry == "apply":
            new = AddressFwOp.apply(inputs, False)[0]
            grads = AddressBwOp.apply(fmha.Context(lse, out), inputs, grad)
        else:
            new = fmha._memory_efficient_attention_forward(inputs, AddressFwOp)
            context = fmha.Context(lse, out)
            grads = fmha._memory_efficient_attention_backward(context, inputs, grad, AddressBwOp)
        return new, grads.dq, grads.dk, grads.dv, grads.db

    call = full_call()
    call["out"], call["lse"] = (x.detach() for x in results_of(BY_ADDRESS, **call)[:2])
    assert_same(step(**call | {name: disguise(call[name])}), step(**call))


@every_disguise
def test_an_op_in_xformers_style_gets_plain_tensors(disguise):
    class Forward(ApplyFwOp):
        @classmethod
        def apply(cls, inp, needs_gradient):
            inp = copy.copy(inp)
            inp.query, inp.attn_bias = at_its_address(inp.query), at_its_address(inp.attn_bias)
            return super().apply(inp, needs_gradient)

    (q, k, v), bias = tensors(grad=False), randn(2, 2, 24, 24)
    inputs = disguise(q), k, v, disguise(bias)
    found = attention(*inputs, op=Forward)
    assert_same([found], [fmha._memory_efficient_attention_forward(fmha.Inputs(*inputs), Forward)])
    oracle.assert_accurate({"out": found}, q, k, v, bias)


def test_a_wrapper_keeps_its_own_meaning_or_is_refused():
    (q, k, v), first, second = tensors(grad=False), randn(24, 24), randn(24, 24)
    out = attention(q, k, v, TwoTensor(first, second), op=AddressFwOp)
    assert_same([out.a, out.b], [attention(q, k, v, x, op=AddressFwOp) for x in (first, second)])
    with pytest.raises(TypeError, match="attn_bias is a TwoTensor"):
        AddressFwOp.apply(fmha.Inputs(q, k, v, TwoTensor(first, second)), False)


def test_a_negated_view_is_not_stacked_as_its_memory():
    first, second = randn(2, 8).unbind(0)
    assert fmha.stack_or_none([first, second], 0) is not None
    assert fmha.stack_or_none([first, torch._neg_view(second)], 0) is None


def test_freed_storage_is_named():
    q, k, v = tensors()
    out = attention(q, k, v)
    k.untyped_storage().resize_(0)
    for use in (lambda: attention(q, k, v), out.sum().backward):
        with pytest.raises(ValueError, match=r"key has shape .* storage has been freed"):
            use()


@pytest.mark.parametrize(
    ("make", "mask"),
    [
        (causal_upper_left, fmha.LowerTriangularMask()),
        (causal_lower_right, attn_bias.LowerTriangularFromBottomRightMask()),
    ],
)
@pytest.mark.parametrize("how", ["alone", "base", "compiled", "manual", "apply", "sdpa"])
def test_torchs_causal_bias_means_causal_attention(make, mask, how):
    def function(q, k, v, _):
        if how == "sdpa":
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            return (
                fmha.scaled_dot_product_attention(*heads_first, bias).transpose(1, 2).contiguous()
            )
        return attention(q, k, v, attn_bias.MaskedBias(base=bias) if how == "base" else bias)

    inputs, bias = tensors(rows=24, keys=40), make(24, 40)
    if how == "apply":
        out = fmha.portable.FwOp.apply(fmha.Inputs(*inputs, bias), False)[0]
        oracle.assert_accurate({"out": out}, *inputs, mask)
    elif how == "manual":
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(*inputs, bias)
        dq = fmha.memory_efficient_attention_backward(out, out, lse, *inputs, bias)[0]
        oracle.assert_accurate({"dq": dq}, *inputs, mask, out.detach())
        assert fmha.explain(*inputs, bias).call == fmha.explain(*inputs, mask).call
    else:
        torch.compiler.reset()
        check(
            torch.compile(function, backend="aot_eager", disable=how != "compiled"), *inputs, mask
        )


def test_a_parameter_as_the_bias_compiles_to_one_graph():
    torch.compiler.reset()
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    check(compiled, *tensors(), attn_bias.MaskedBias(bias=torch.nn.Parameter(randn(24, 24))))


def test_a_causal_bias_where_values_are_needed_is_refused():
    inputs, bias = tensors(), causal_upper_left(24, 24)
    with pytest.raises(TypeError, match="CausalBias"):
        attention(*inputs, attn_bias.MaskedBias(bias=bias))
    with pytest.raises(TypeError, match="CausalBias"):
        attention(*inputs, fmha.LowerTriangularMask().add_bias(bias))
    with pytest.raises(TypeError, match="computed from a CausalBias"):
        attention(*inputs, bias.double())
    with pytest.raises(ValueError, match=r"causal_lower_right\(10, 24\), but the call has 24"):
        attention(*inputs, causal_lower_right(10, 24))


@pytest.mark.parametrize("how", ["eager", "compiled", "one-graph", "exported", "hessian", "manual"])
def test_a_tangent_is_never_dropped(how):
    class Block(torch.nn.Module):
        def forward(self, q):
            return attention(q, k, v)

    dtype = torch.float64 if how == "hessian" else DTYPE  # As in all tests of second derivatives.
    q, k, v = tensors(batch=1, rows=2, grad=False, dtype=dtype)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v)
    block = torch.export.export(Block(), (q,)).module() if how == "exported" else Block()

    def manual(grad):
        return fmha.memory_efficient_attention_backward(grad, out, lse, q, k, v)

    def derivative(block, q):
        if how == "hessian":
            return torch.func.hessian(lambda q: block(q).sum())(q)
        return torch.func.jvp(block, (q,), (k.to(q.dtype),))[1]

    def function(q):
        return derivative(manual if how == "manual" else block, q)

    def formula(dtype):
        return derivative(lambda q: oracle.attention(q, k.to(dtype), v.to(dtype))[0], q.to(dtype))

    torch.compiler.reset()
    if how in ("compiled", "one-graph", "hessian"):
        function = torch.compile(function, backend="aot_eager", fullgraph=how == "one-graph")
    if how == "manual":  # The backward is linear in the output's gradient.
        torch.testing.assert_close(function(q), manual(k))
    elif how == "hessian":
        torch.testing.assert_close(function(q), formula(dtype), rtol=0, atol=1e-12)
    else:
        oracle.assert_as_near(function(q), formula(dtype), formula(torch.float64), dtype)


def test_a_tangent_of_the_output_gradient_is_kept():
    q, k, v = tensors()
    out = attention(q, k, v)
    (expected,) = torch.autograd.grad(out, q, v, retain_graph=True)
    with forward_ad.dual_level():
        (dq,) = torch.autograd.grad(out, q, forward_ad.make_dual(k.detach(), v.detach()))
        torch.testing.assert_close(forward_ad.unpack_dual(dq).tangent, expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_broken_sequence_on_a_cpu_is_an_error(compiled):
    q, k, v = tensors(batch=1, rows=2, keys=64, device="cpu", dtype=torch.float32, grad=False)
    mask = paged().to("cpu")
    torch.compiler.reset()
    function = torch.compile(attention, backend="aot_eager", fullgraph=True, disable=not compiled)
    function(q, k, v, mask)
    mask.block_tables[0, 1] = -1
    with pytest.raises(ValueError, match=r"block_tables\[0, 1\] is -1"):
        function(q, k, v, mask)
