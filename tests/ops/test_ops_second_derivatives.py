"""A second derivative matches float64 or raises, on every registered op."""

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, MASKS, every_op, qkv, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fmha
from fmha.backends.portable import _layout, _tiled

attention = fmha.memory_efficient_attention
WIDE = torch.float64
DIFFERENTIABLE = [op for op in cases.OPS if op[1]._DIFFERENTIABLE and op[0].NAME[:-1] in op[1].NAME]
every_differentiable_op = pytest.mark.parametrize("op", DIFFERENTIABLE, ids=lambda op: op[0].NAME)


def penalty_gradients(function, leaves):
    """Of the squared gradients of a loss that is not linear in any result."""
    results = function(*leaves)
    loss = sum(x.nan_to_num(neginf=0.0).sin().sum() for x in results)
    gradients = torch.autograd.grad(loss, leaves, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), leaves)


def check(op, q, k, v, bias=None, *, p=0.0, mask=None, sinks=None, **options):
    """In float64, through the output and, without dropout, the LSE."""
    tensor = oracle.bias_tensor(bias)
    extras = [x for x in (tensor, sinks) if x is not None and x.requires_grad]
    factors = cases.reference_factors(q, k, mask, p, seed=7) if p else None

    def ours(q, k, v, *_):
        torch.manual_seed(7)
        if p:
            return [attention(q, k, v, bias, p, sinks=sinks, op=op, **options)]
        partial = fmha.memory_efficient_attention_partial
        return partial(q, k, v, bias, sinks=sinks, op=op, keys_after=0, **options)

    def exact(q, k, v, *_):
        results = oracle.attention(q, k, v, bias, factors=factors, sinks=sinks, **options)
        return results[: 1 if p else 2]

    found = penalty_gradients(ours, [*(x.requires_grad_() for x in (q, k, v)), *extras])
    clean = [x.detach().nan_to_num(0.0, 0.0).requires_grad_() for x in (q, k, v)]
    for result, expected in zip(found, penalty_gradients(exact, [*clean, *extras]), strict=True):
        tolerance = 1e-10 if result.dtype == WIDE else 1e-4  # Some masks hold a narrower bias.
        assert (result - expected).abs().max() <= tolerance * expected.abs().max()


def trained(*shape):
    return randn(*shape, dtype=WIDE).requires_grad_()


def test_portable_and_reference_have_them():
    assert [op[0].NAME for op in DIFFERENTIABLE] == ["portableF", "referenceF"]


@every_op
@pytest.mark.parametrize("mapped", [False, True], ids=["eager", "vmap"])
def test_matches_or_says_that_it_is_unsupported(op, mapped):
    q, k, v = (x.requires_grad_() for x in qkv(2, 32, 32))
    cases.require(op, q, k, v)

    def penalize(function, q, k, v):
        (dq,) = torch.autograd.grad(function(q, k, v).square().sum(), q, create_graph=True)
        # With the last term, a graph that had lost its way to attention would raise nothing.
        return torch.autograd.grad(dq.square().sum() + (q + k + v).sum(), (q, k, v))

    def ours(*inputs):
        if mapped:
            return torch.vmap(lambda *x: attention(*x, op=op))(*(x[None] for x in inputs))
        return attention(*inputs, op=op)

    if not op[1]._DIFFERENTIABLE:
        with pytest.raises(NotImplementedError, match=r'Second derivatives.*op="portable"'):
            penalize(ours, q, k, v)
        return
    exact, plain = (
        penalize(lambda *x: oracle.attention(*x)[0], *(x.to(dtype) for x in (q, k, v)))
        for dtype in (WIDE, q.dtype)
    )
    for result, expected, rough in zip(penalize(ours, q, k, v), exact, plain, strict=True):
        floor = oracle.FLOOR[q.dtype] * torch.finfo(q.dtype).eps * oracle.largest(expected)
        assert oracle.largest(result - expected) <= 2 * oracle.largest(rough - expected) + floor


@pytest.fixture
def fast_ops():
    """Ahead of portable, as on a GPU: a backward without second derivatives."""

    def register(generator="fmha"):
        class Forward(fmha.portable.FwOp):
            NAME, DROPOUT_GENERATOR, _HAS_TANGENTS = "fastF", generator, False

        class Backward(fmha.portable.BwOp):
            NAME, DROPOUT_GENERATOR, _DIFFERENTIABLE = "fastB", generator, False

        fmha.register((Forward, Backward), name="fast")

    yield register
    fmha.unregister("fast")


@pytest.mark.parametrize("p", [0.0, 0.3])
def test_unless_one_is_forced_they_go_to_an_op_that_has_them(fast_ops, p):
    fast_ops()
    with fmha.record() as calls:
        check(None, *qkv(2, 9, 12, (2, 2), 4, dtype=WIDE), CAUSAL, p=p, mask=CAUSAL)
    assert "fastB" in [x.decision.backward and x.decision.backward.NAME for x in calls]


def test_another_dropout_is_refused(fast_ops):
    fast_ops("its own")
    leaves = [x.requires_grad_() for x in qkv(1, 4, 4, dtype=WIDE)]
    with pytest.raises(NotImplementedError, match="portableB: cannot repeat the dropout of fastF"):
        penalty_gradients(lambda *x: [attention(*x, p=0.5)], leaves)
    with pytest.raises(NotImplementedError, match="cannot repeat the dropout of fastF"):
        torch.func.jvp(lambda *x: attention(*x, p=0.5), tuple(leaves), tuple(leaves))


@pytest.mark.parametrize("dense", [False, True])
def test_the_default_ops_have_them_in_pytorchs_order_of_axes(dense):
    mask = torch.rand(200, 200, device=DEVICE) < 0.9 if dense else None
    inputs = [x.transpose(1, 2) for x in qkv(2, 200, 200)]

    def penalized(attend, dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs]
        with sdpa_kernel(SDPBackend.MATH):
            return penalty_gradients(lambda *x: [attend(*x, mask)], leaves)

    found = penalized(fmha.scaled_dot_product_attention, cases.DTYPE)
    exact = penalized(torch.nn.functional.scaled_dot_product_attention, WIDE)
    for result, expected in zip(found, exact, strict=True):
        assert (result - expected).norm() <= 10 * torch.finfo(cases.DTYPE).eps * expected.norm()


@every_differentiable_op
@pytest.mark.parametrize("name", MASKS)
def test_bias_class(op, name):
    check(op, *MASKS[name]().inputs(heads=(1, 2), head=8, dtype=WIDE))


@every_differentiable_op
@pytest.mark.parametrize("p", [0.0, 0.3])
@pytest.mark.parametrize("layout", cases.LAYOUTS)
def test_every_feature_at_once(op, layout, p):
    masked = cases.LAYOUTS[layout]()
    q, k, v, base = masked.inputs(heads=(2, 2), head=8, value_head=5, dtype=WIDE)
    bias = fmha.attn_bias.MaskedBias(None, trained(1, 1, 2, masked.queries, masked.keys), base=base)
    slopes = torch.rand(2, 2, device=DEVICE) / 8
    modifiers = {"softcap": 2.0, "alibi_slopes": slopes, "sinks": trained(2, 2), "scale": -0.4}
    check(op, q, k, v, bias, p=p, mask=base, **modifiers)


@every_differentiable_op
@pytest.mark.parametrize(
    ("heads", "key_heads", "bias_shape"),
    [
        ((), (), (2, 1, 9)),
        ((3,), (3,), (1, 3, 7, 1)),
        ((3,), (1,), (2, 3, 7, 9)),
        ((2, 3), (2, 1), (7, 9)),
        ((2, 3), (2, 3), (1, 2, 1, 7, 9)),
    ],
    ids=str,
)
def test_gradgradcheck(op, heads, key_heads, bias_shape):
    def attend(q, k, v, bias):
        k, v = (x.expand(-1, -1, *heads, -1) for x in (k, v))
        return attention(q, k, v, bias, op=op)

    leaves = trained(2, 7, *heads, 3), *(trained(2, 9, *key_heads, 3) for _ in "kv")
    leaves += (trained(*bias_shape),)
    assert torch.autograd.gradgradcheck(attend, leaves, fast_mode=True, check_batched_grad=True)


def test_portable_in_many_tiles_and_with_padded_sequences(monkeypatch):
    """The way it takes on a GPU, which reads no length on the host."""
    monkeypatch.setattr(_layout, "_avoids_host", lambda *_: True)
    monkeypatch.setattr(_tiled, "_CPU_BUDGET", _tiled._Budget(scores=512, band_rows=16))
    for build in cases.LAYOUTS.values():
        check("portable", *build().inputs(heads=(2, 2), head=8, dtype=WIDE))


@every_differentiable_op
@pytest.mark.parametrize("inner", range(4), ids=["q", "k", "v", "bias"])
def test_hessians_by_function_transforms(op, inner):
    inputs = [x.detach() for x in (*qkv(2, 3, 4, head=2, dtype=WIDE), trained(3, 4))]

    def hessians(function):
        def loss(q, k, v, bias):
            return function(q, k, v, CAUSAL.add_bias(bias)).sin().sum()

        return torch.func.jacrev(torch.func.jacrev(loss, inner), (0, 1, 2, 3))(*inputs)

    expected = hessians(lambda *x: oracle.attention(*x)[0])
    torch.testing.assert_close(hessians(lambda *x: attention(*x, op=op)), expected)


@every_differentiable_op
def test_under_checkpointing(op):
    def block(q, k, v):
        torch.manual_seed(1)
        return [attention(q, k, v, CAUSAL, 0.2, op=op)]

    leaves = [x.requires_grad_() for x in qkv(1, 20, 20, head=4, dtype=WIDE)]
    found = penalty_gradients(lambda *x: checkpoint(block, *x, use_reentrant=False), leaves)
    torch.testing.assert_close(found, penalty_gradients(block, leaves))


@every_differentiable_op
@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)], ids=str)
def test_empty_tensors(op, shape):
    leaves = [x.requires_grad_() for x in qkv(*shape)]
    found = penalty_gradients(lambda *x: [attention(*x, op=op)], leaves)
    torch.testing.assert_close(found, tuple(map(torch.zeros_like, leaves)))


@every_differentiable_op
def test_a_third_derivative_raises(op):
    q, k, v = (x.requires_grad_() for x in qkv(1, 4, 4, dtype=WIDE))
    result = attention(q, k, v, op=op)
    for _ in range(2):
        (result,) = torch.autograd.grad(result.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="Third derivatives"):
        (result.sum() + q.sum()).backward()
