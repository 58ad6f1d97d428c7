"""Tangents match float64 on every op that has them, and the others refuse."""

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, LAYOUTS, MASKS, every_op, qkv, randn, sized
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vmap

import fmha
from fmha._call import rates
from fmha._spec.request import Request

attention = fmha.memory_efficient_attention
WIDE = torch.float64
WITH_TANGENTS = [op for op in cases.OPS if op[0]._HAS_TANGENTS]
every_op_with_tangents = pytest.mark.parametrize("op", WITH_TANGENTS, ids=lambda op: op[0].NAME)


def check(op, q, k, v, bias=None, *, moving="qkv", p=0.0, mask=None, **options):
    """The output, without dropout the LSE, and their tangents. NaN keys have NaN tangents."""
    cases.require(op[:1], q, k, v, bias, **options)
    inputs = {"q": q, "k": k, "v": v}
    tangents = {name: torch.randn_like(inputs[name]) + 0 * inputs[name] for name in moving}
    factors = cases.reference_factors(q, k, mask, p, seed=7) if p else None

    def ours(moved):
        torch.manual_seed(7)
        if p:
            return [attention(*(inputs | moved).values(), bias, p, op=op[0], **options)]
        forward = fmha.memory_efficient_attention_forward_requires_grad
        return forward(*(inputs | moved).values(), bias, op=op[0], **options)

    def formula(dtype):
        clean, along = (
            {n: x.nan_to_num(0, 0).to(dtype) for n, x in each.items()}
            for each in (inputs, tangents)
        )
        return jvp(
            lambda moved: oracle.attention(
                *(clean | moved).values(), bias, factors=factors, **options
            )[: 1 if p else 2],
            ({name: clean[name] for name in moving},),
            (along,),
        )

    with torch.no_grad():
        results = (
            jvp(ours, ({name: inputs[name] for name in moving},), (tangents,)),
            formula(WIDE),
            formula(q.dtype),
        )
    for found, exact, plain in zip(*([*x, *y] for x, y in results), strict=True):
        oracle.assert_as_near(found, plain, exact, q.dtype)


def test_these_have_them():
    assert {op[0].NAME for op in WITH_TANGENTS} >= {"portableF", "referenceF"}
    assert fmha.triton.FwOp._HAS_TANGENTS


@every_op
def test_a_forced_op_has_tangents_or_says_so(op):
    q, k, v = qkv(2, 3, 40)
    cases.require(op[:1], q, k, v)
    if op[0]._HAS_TANGENTS:
        check(op, q, k, v)
    else:
        with pytest.raises(ValueError, match=r"has no forward mode"):
            jvp(lambda q: attention(q, k, v, op=op[0]), (q,), (q,))


@every_op_with_tangents
@pytest.mark.parametrize("name", MASKS)
def test_bias_class(op, name):
    check(op, *MASKS[name]().inputs(heads=sized((2, 2), (1,))))


@every_op_with_tangents
@pytest.mark.parametrize("moving", ["q", "k", "v"])
def test_one_input_moves(op, moving):
    check(op, *qkv(1, 20, 150, (1, 2), 20, 12, torch.float16), moving=moving)


@every_op_with_tangents
@pytest.mark.parametrize("layout", sized(list(LAYOUTS), ["paged"]))
def test_every_modifier_with_dropout(op, layout):
    q, k, v, bias = LAYOUTS[layout]().inputs(heads=(1, 2))
    table = randn(2, 13, dtype=torch.float32)
    options = {
        "softcap": 2.0,
        "scale": -0.3,
        "alibi_slopes": torch.rand(2, device=DEVICE) / 20,
        "sinks": randn(2, dtype=torch.float32),
        "score_mod": lambda s, b, h, i, j: s.sin() * table[h, (3 * i + j) % 13],
    }
    check(op, q, k, v, bias, p=0.25, mask=bias, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("head", [64, 128])
def test_a_gpu_takes_the_fused_kernel(head, dtype):
    q, k, v = qkv(2, 300, 700, (2, 2), head, dtype=dtype)
    with fmha.record() as calls:
        jvp(attention, (q, k, v), (q, k, v))
    assert [x.decision.forward for x in calls] == [fmha.triton.FwOp]
    check((fmha.triton.FwOp, None), q, k, v, CAUSAL)


def leaves():
    """q, k, v, a bias, sinks and a captured table."""
    shapes = (2, 3, 1, 2, 2), (2, 4, 1, 1, 2), (2, 4, 1, 1, 3), (3, 4), (2,), (2, 7)
    return tuple(randn(*shape, dtype=WIDE) for shape in shapes)


def everything(attend, **options):
    def function(q, k, v, bias, sinks, table):
        def score_mod(s, b, h, i, j):
            return s * table[h, j - i + 3].tanh()

        k, v = (x.expand(-1, -1, -1, 2, -1) for x in (k, v))
        modifiers = {"sinks": sinks, "score_mod": score_mod, "softcap": 2.0}
        return attend(q, k, v, CAUSAL.add_bias(bias), **modifiers, **options)

    return function


def partial(*inputs, **options):
    return fmha.memory_efficient_attention_partial(*inputs, **options)


def loss_of(function):
    return lambda *x: sum(y.sin().sum() for y in function(*x))


def plain(attend):
    """Without sinks or a function, vmap makes one call of all samples."""
    return lambda q, k, v, bias, *_: attend(q, k, v, CAUSAL.add_bias(bias))


def moved(function):
    """A loss of the results and their tangents."""
    return lambda x, along: sum(y.sin().sum() for each in jvp(function, x, along) for y in each)


def dually(function, x, along):
    """The same loss's gradients, and inside the level, those of the results with their tangents."""
    x, along = ([y.clone().requires_grad_() for y in each] for each in (x, along))
    with forward_ad.dual_level():
        duals = [*map(forward_ad.make_dual, x, along)]
        results = function(*duals)
        loss = sum(z.sin().sum() for y in results for z in forward_ad.unpack_dual(y))
        inner = torch.autograd.grad(
            sum(y.sin().sum() for y in results), duals[:4], retain_graph=True
        )
        inner = [tuple(forward_ad.unpack_dual(y)) for y in inner]
    return inner, torch.autograd.grad(loss, (*x, *along), materialize_grads=True)


EVERY = tuple(range(6))
TRANSFORMS = {
    "jacfwd": lambda f, x, along: jacfwd(f, EVERY)(*x),
    "trained through": lambda f, x, along: grad(moved(f), (0, 1))(x, along),
    "trained on the results": lambda f, x, along: grad(
        lambda x: jvp(f, x, along)[0][0].sin().sum()
    )(x),
    "hvp": lambda f, x, along: jvp(grad(loss_of(f), EVERY), x, along),
    "hessian of two inputs": lambda f, x, along: jacfwd(jacrev(loss_of(f), (1, 5)), 3)(*x),
    "of vmap": lambda f, x, along: jvp(vmap(f), *(tuple(y[None] for y in z) for z in (x, along))),
    "dual tensors": dually,
}


@pytest.mark.parametrize("op", [None, "reference"])
@pytest.mark.parametrize("features", [everything, plain])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(transform, features, op, monkeypatch):
    # The tangents of torch's own cannot be differentiated in a dual_level.
    monkeypatch.setattr(torch.Tensor, "logsumexp", lambda x, *a, **b: x.exp().sum(*a, **b).log())
    monkeypatch.setattr(torch.Tensor, "softmax", lambda x, n: x.exp() / x.exp().sum(n, True))
    x, along = leaves(), leaves()
    found = TRANSFORMS[transform](features(lambda *x, **more: partial(*x, **more, op=op)), x, along)
    torch.testing.assert_close(found, TRANSFORMS[transform](features(oracle.attention), x, along))


@pytest.mark.parametrize("layout", [None, fmha.BlockDiagonalMask.from_seqlens([2, 3], [1, 3])])
def test_gradcheck_with_dropout(layout):
    def attend(q, k, v, bias):
        torch.manual_seed(3)
        return attention(q, k, v, fmha.attn_bias.MaskedBias(None, bias, base=layout), 0.3)

    x = [y.requires_grad_() for y in (*qkv(1, 5, 4, head=2, dtype=WIDE), randn(5, 4, dtype=WIDE))]
    assert torch.autograd.gradcheck(attend, x, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(attend, x, fast_mode=True, check_fwd_over_rev=True)
    along = [torch.randn_like(y).requires_grad_() for y in x]
    assert torch.autograd.gradcheck(lambda *y: jvp(attend, y[:4], y[4:]), x + along, fast_mode=True)


def test_sdpa_and_batched_tangents():
    x = [y.transpose(1, 2).requires_grad_() for y in qkv(2, 3, 4, head=2, dtype=WIDE)]
    assert torch.autograd.gradcheck(
        lambda *y: fmha.scaled_dot_product_attention(*y, is_causal=True),
        x,
        fast_mode=True,
        check_forward_ad=True,
        check_batched_forward_grad=True,
    )


def test_the_forward_runs_once_and_stays_unmapped():
    q, k, v = (x.requires_grad_() for x in qkv(1, 3, 4, head=8, dtype=WIDE))
    with fmha.record() as calls:
        out = vmap(lambda x: jvp(lambda q: attention(q, k, v), (q,), (x,)), out_dims=(None, 0))(
            q[None]
        )[0]
        with forward_ad.dual_level():
            attention(forward_ad.make_dual(q, q.detach()), k, v)
    assert calls.calls == 2
    torch.testing.assert_close(out, attention(q, k, v))


def test_repeats_of_a_head_may_move_apart():
    q, k, v = qkv(1, 3, 4, (1, 2), 2, dtype=WIDE)
    k, v = (x.expand(-1, -1, -1, 2, -1) for x in (k, v))
    along = torch.randn(k.shape).to(k)
    found = rates.of_forward(Request(), {"q": q, "k": k, "v": v}, {"k": along})[2]
    expected = jvp(lambda k: oracle.attention(q, k, v)[0], (k.contiguous(),), (along,))[1]
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)], ids=str)
def test_empty_tensors(shape):
    x = qkv(*shape)
    torch.testing.assert_close(jvp(attention, x, x), (torch.zeros_like(x[0]),) * 2)


@torch.no_grad()
def test_with_the_largest_scores_and_a_float8_cache():
    q, k, v = qkv(1, 3, 9, dtype=torch.float16)
    codes = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    found = jvp(lambda q: fmha.attention_with_max_scores(q, *codes)[0], (q,), (q,))
    expected = jvp(lambda q: attention(q, *(x.half() for x in codes), op="portable"), (q,), (q,))
    torch.testing.assert_close(found, expected, atol=4e-3, rtol=1e-3)


def test_what_has_no_tangent_raises():
    q, k, v = qkv(1, 3, 4, head=2, dtype=WIDE)
    slopes = torch.ones(2, device=DEVICE)
    with pytest.raises(NotImplementedError, match="a tangent of alibi_slopes"):
        jvp(lambda x: attention(q, k, v, alibi_slopes=x), (slopes,), (slopes,))

    def loss(q):
        return attention(q, k, v).sin().sum()

    for inner in loss, grad(loss):
        with pytest.raises(NotImplementedError, match="twice over"):
            jacfwd(jacfwd(inner))(q)


def test_a_compiled_jvp_is_one_graph_and_trains():
    def loss(attend, q, k, v, sinks):
        return moved(lambda *x: [attend(*x[:3], CAUSAL, sinks=x[3])])(
            (q, k, v, sinks), (k, v, q, -sinks)
        )

    x = [y.requires_grad_() for y in (*qkv(1, 4, 4, head=2, dtype=WIDE), randn(2, dtype=WIDE))]
    torch.compiler.reset()
    found = torch.compile(loss, backend="aot_eager", fullgraph=True)(attention, *x)
    expected = loss(lambda *y, **more: oracle.attention(*y, **more)[0], *x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (found, expected)))


@pytest.mark.parametrize("how", ["dual_level", "score_mod"])
def test_what_no_graph_can_hold_keeps_its_tangent(how):
    def tangent(q):
        if how == "score_mod":
            return jvp(lambda q: attention(q, k, v, score_mod=lambda s, *_: s.sin()), (q,), (k,))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attention(forward_ad.make_dual(q, k), k, v)).tangent

    q, k, v = qkv(1, 4, 4, head=2, dtype=WIDE)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(tangent, backend="aot_eager")(q), tangent(q))
