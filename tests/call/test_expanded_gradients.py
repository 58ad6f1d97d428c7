"""The gradient of a key or value that repeats one head is right for whoever looks at it."""

import cases
import oracle
import pytest
import torch
from framework import DEVICE, DTYPE, ApplyFwOp, attention, tensors
from torch.utils.checkpoint import checkpoint

import fmha
from fmha._api.measure import peak_bytes

HALF = torch.float16 if DEVICE.type == "cuda" else torch.bfloat16


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def key_heads():
    """A backward op, and the number of key heads in each problem that it runs."""

    class Backward(fmha.portable.BwOp):
        @classmethod
        def run(cls, problem, saved):
            seen.append(problem.k.shape[2])
            return super().run(problem, saved)

    seen = []
    return Backward, seen


def with_autocast(*inputs, **options):
    with torch.autocast(DEVICE.type, HALF):
        return attention(*inputs, **options)


WAYS = {
    "eager": lambda: attention,
    "autocast": lambda: with_autocast,
    "checkpoint": lambda: lambda *x: checkpoint(attention, *x, use_reentrant=False),
    "apply": lambda: lambda *x: attention(*x, op=(ApplyFwOp, None)),
    "operator": lambda: torch.compile(attention, backend="eager", fullgraph=True),
    "compiled": lambda: torch.compile(attention, backend="aot_eager", fullgraph=True),
    "compiled-autocast": lambda: torch.compile(with_autocast, backend="aot_eager", fullgraph=True),
}


def grouped(way="eager", heads=(2, 3)):
    dtype = torch.float32 if "autocast" in way else DTYPE
    return tensors(heads=heads, kv_heads=(*heads[:-1], 1), dtype=dtype)


def judge(way, found, q, k, v, grad):
    inputs = (x.detach().to(HALF if "autocast" in way else x.dtype) for x in (q, k, v))
    oracle.assert_accurate(found, *inputs, None, grad)


@pytest.mark.parametrize("way", WAYS)
def test_whoever_looks_sees_each_heads_gradient(way):
    function = WAYS[way]()
    for observer in "hook", "retain", "node-prehook", "node-hook", "grad", "edge", "inputs", None:
        q, k, v = grouped(way)
        wide, seen = k.expand_as(q), []
        out = function(q, wide, v.expand_as(q))
        grad = torch.randn_like(out)
        # Each comes after the forward, which therefore cannot know of it.
        if observer == "hook":
            wide.register_hook(seen.append)
        elif observer == "retain":
            wide.retain_grad()
        elif observer == "node-prehook":
            wide.grad_fn.register_prehook(seen.extend)
        elif observer == "node-hook":
            wide.grad_fn.register_hook(lambda _, grads, seen=seen: seen.extend(grads))
        if observer in ("grad", "edge"):
            wanted = wide if observer == "grad" else torch.autograd.graph.get_gradient_edge(wide)
            *seen, k.grad = torch.autograd.grad(out, [wanted, k], grad)
        else:
            out.backward(grad, inputs=[wide, k] if observer == "inputs" else None)
        judge(way, {"dk": k.grad}, q, k, v, grad)
        if observer:
            (found,) = seen or [wide.grad]
            assert type(found) is torch.Tensor
            judge(way, {"dk": found}, q, wide, v, grad)


def test_a_hook_counts_after_its_tensor_is_gone():
    (q, k, v), seen = grouped(), []
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        wide = k.expand_as(q)
        out = attention(q, wide, v)
    wide.register_hook(seen.append)
    del wide
    out.backward(out.detach())
    judge("eager", {"dk": seen[0]}, q, k.expand_as(q), v, out.detach())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("heads", [(4,), (2, 3)], ids=str)
def test_views_of_an_expanded_leaf(way, heads):
    function = WAYS[way]()
    q, *narrow = grouped(way, heads)
    function(q, *(x.expand_as(q) for x in narrow))  # No graph of this call may serve the next.
    for view in (lambda x: x[:, :24], lambda x: x.expand_as(q), lambda x: x):
        k, v = (x.detach().expand_as(q).requires_grad_() for x in narrow)
        out = function(q, view(k), view(v))
        out.backward(grad := torch.randn_like(out))
        judge(way, {"dk": k.grad, "dv": v.grad}, q, k, v, grad)


def test_a_view_of_an_expanded_input_inside_a_graph():
    q, k, v = grouped()
    k = k.detach().expand_as(q).requires_grad_()
    out = torch.compile(lambda k: attention(q, k[:, :24], v), backend="aot_eager")(k)
    out.backward(out.detach())
    judge("eager", {"dk": k.grad}, q, k, v, out.detach())


def test_function_transforms():
    q, k, v = (x.detach() for x in grouped())
    wide, grad = k.expand_as(q), torch.randn_like(q)

    def dk(k):
        return torch.func.vjp(lambda k: attention(q, k[:, :24], v), k)[1](grad)[0]

    for found in dk(wide), torch.vmap(dk)(wide[None])[0]:
        judge("eager", {"dk": found}, q, wide, v, grad)


def test_vmap_in_a_graph():
    q, k, v = grouped()
    k = k.detach().expand_as(q).requires_grad_()
    function = torch.vmap(lambda k: attention(q.detach(), k, v.detach()))
    out = torch.compile(function, backend="aot_eager", fullgraph=True)(k[None])[0]
    out.backward(out.detach())
    judge("eager", {"dk": k.grad}, q, k, v, out.detach())


def test_a_second_derivative_is_each_heads_too():
    def second(key):
        (dq,) = torch.autograd.grad(attention(q, key, v, op="portable").sum(), q, create_graph=True)
        return torch.autograd.grad(dq.square().sum(), key)

    q, k, v = (x.double() for x in grouped())
    torch.testing.assert_close(second(k.expand_as(q)), second(k.expand_as(q).contiguous()))


@pytest.mark.parametrize("entry", ["manual", "compiled", "apply"])
def test_a_manual_backward_returns_each_heads_gradient(entry):
    q, k, v = grouped()
    k, v = k.expand_as(q), v.expand_as(q)
    with torch.no_grad():
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v)
        if entry == "apply":
            dk = fmha.portable.BwOp.apply(fmha.Context(lse, out), fmha.Inputs(q, k, v), out).dk
        else:
            backward = fmha.memory_efficient_attention_backward
            backward = torch.compile(backward, backend="aot_eager", disable=entry == "manual")
            dk = backward(out, out, lse, q, k, v)[1]
    judge("eager", {"dk": dk}, q, k, v, out)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
def test_the_usual_call_computes_only_the_sum(key_heads, backend, autocast):
    def block(q, k, v):
        k, v = (x.unsqueeze(3).expand_as(q) for x in (k * 2, v))
        return (with_autocast if autocast else attention)(q, k, v, op=(fmha.portable.FwOp, op))

    (op, seen), way = key_heads, "autocast" * autocast
    q, k, v = grouped(way)
    function = block if backend is None else torch.compile(block, backend=backend, fullgraph=True)
    outs = [function(q, k.squeeze(3) / 2, v.squeeze(3)) for _ in range(2)]
    outs[0].backward(grad := torch.randn_like(outs[0]))
    for dk, dv in (k.grad, v.grad), torch.autograd.grad(outs[1], (k, v), grad):
        judge(way, {"dk": dk, "dv": dv}, q, k, v, grad)
    assert seen == [2, 2]


@cases.every_op
@pytest.mark.parametrize("heads", [(3,), (2, 2)], ids=str)
def test_every_op_gives_the_sum_and_each_heads_gradient(op, heads):
    q, k, v = cases.qkv(1, 9, 12, heads)
    k, v = (x[..., :1, :].clone().requires_grad_() for x in (k, v))
    wide = [x.expand(-1, -1, *heads, -1) for x in (k, v)]
    cases.require(op, q, *wide)
    out, grad = attention(q, *wide, op=op), torch.randn_like(q)
    for inputs in (k, v), wide:
        dk, dv = torch.autograd.grad(out, inputs, grad, retain_graph=True)
        oracle.assert_accurate({"dk": dk, "dv": dv}, q, *inputs, None, grad)


def test_expanding_costs_no_memory():
    def step(k, v):
        return lambda: torch.autograd.grad(attention(q, k, v).sum(), leaves)

    q, *leaves = tensors(rows=2, keys=256, heads=(2, 16), kv_heads=(2, 1))
    step(*leaves)()
    wide = peak_bytes(step(*(x.expand(-1, -1, -1, 16, -1) for x in leaves)), DEVICE)
    assert wide <= peak_bytes(step(*leaves), DEVICE)


def test_an_expanded_key_with_several_uses():
    q, k, v = grouped()
    wide = k.expand_as(q), v.expand_as(q)
    out = torch.cat([attention(part, *wide) for part in q.chunk(2, 1)], 1)
    dk, dv = torch.autograd.grad([out, wide[1]], (k, v), [out.detach(), torch.zeros_like(q)])
    judge("eager", {"dk": dk, "dv": dv}, q, k, v, out.detach())


@pytest.mark.parametrize("heads", [(48,), (1, 48)], ids=str)
def test_small_float16_gradients_survive_many_repeats(heads, deterministic):
    q, k, v = tensors(batch=1, heads=heads, kv_heads=(*heads[:-1], 1), dtype=torch.float16)
    grad = torch.randn_like(q) * 1e-6
    found = torch.autograd.grad(attention(q, k.expand_as(q), v.expand_as(q)), (k, v), grad)
    q, keys, values, grad = (x.view(1, 24, 1, -1, 64) for x in (q, k, v, grad))
    expected = torch.autograd.grad(attention(q, keys, values), (k, v), grad)
    assert expected[1].any()
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_each_heads_gradient_repeats_the_dropout():
    def dv(value):
        torch.manual_seed(1)
        return torch.autograd.grad(attention(q, k, value, p=0.4), value, grad)[0]

    q, k, v = grouped()
    grad = torch.randn_like(q)
    eps = 16 * torch.finfo(DTYPE).eps
    torch.testing.assert_close(dv(v.expand_as(q)).sum(3, keepdim=True), dv(v), atol=eps, rtol=eps)


def test_an_expanded_bias_under_vmap_gets_each_entrys_gradient():
    q, k, v = tensors(batch=1)
    row = torch.randn(3, 1, 2, 1, k.shape[1]).to(q)
    biases = row.expand(-1, -1, -1, q.shape[1], -1).requires_grad_()
    mapped = torch.vmap(lambda bias: attention(q, k, v, bias))(biases)
    looped = torch.stack([attention(q, k, v, bias) for bias in biases])
    grad = torch.randn_like(looped)
    torch.testing.assert_close(*(torch.autograd.grad(x, biases, grad) for x in (mapped, looped)))
