"""Every registered op on scores of any size: weights add up to 1, and errors stay FA2's."""

import cases
import oracle
import pytest
import torch
import warps_on_cpu
from cases import CAUSAL, DEVICE, HEAD, LAYOUTS, every_op, qkv, sized
from torch.nn.attention import SDPBackend, sdpa_kernel

import fmha
from fmha import attn_bias as ab

LENGTH = sized(1024, 48)
HALVES = [torch.bfloat16, torch.float16]
every_dtype = pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
every_guarded_op = pytest.mark.parametrize(
    "op", [op for op in cases.OPS if op[1] is not cases.UNGUARDED], ids=lambda op: op[0].NAME
)


def assert_weights_add_up(op, q, k, v, bias=None, **options):
    """Column c of the output's gradient marks the rows c, c + Kv, ..., so dv adds up their weights.

    One column of the values is 1, so that column of the output is the forward's sum.
    """
    v[..., 0] = 1
    size = v.shape[-1]
    marks = torch.arange(q.shape[1])[:, None] % size == torch.arange(size)
    grad_out = marks[:, None].to(q).expand(*q.shape[:-1], size)
    results = cases.run(op, q, k, v, bias, grad_out, **options)
    for name, result in results.items():
        assert result.isfinite().all(), name
    # A weight is rounded and so is the result. In float32, an LSE of 256 is good to 2**-16.
    rtol = max(2 * torch.finfo(q.dtype).eps, 2**-14)
    sums = results["out"][..., 0].double()
    sees_keys = sums != 0 if isinstance(bias, ab.VARLEN_BIASES) else torch.ones_like(sums).bool()
    torch.testing.assert_close(sums, sees_keys.double(), rtol=rtol, atol=0)
    expected = (grad_out * sees_keys[..., None]).double().sum(1)
    torch.testing.assert_close(results["dv"].double().sum(1), expected, rtol=rtol, atol=0)


@every_op
@every_dtype
@pytest.mark.parametrize("fill", [-1e3, -1e4, -1e7, -3e7, -1e8, -1e9, 1e9, "min"])
@pytest.mark.parametrize("spread", sized([1, 4], [4]))
def test_weights_add_up_under_any_finite_key_bias(op, dtype, fill, spread):
    q, k, v = qkv(1, LENGTH, LENGTH, sized((4,), (1,)), dtype=dtype)
    bias_dtype = torch.float32 if dtype == torch.float16 else dtype
    fill = torch.finfo(bias_dtype).min if fill == "min" else fill
    bias = torch.full((LENGTH,), fill, dtype=bias_dtype, device=DEVICE)
    assert_weights_add_up(op, q * spread, k * spread, v, bias)


@every_guarded_op
@every_dtype
@pytest.mark.parametrize("spread", [1e-3, 30, 300, 3000, 10000, 30000, 1e15])
@pytest.mark.parametrize("bias", sized([None, CAUSAL], [CAUSAL]), ids=lambda x: type(x).__name__)
def test_weights_add_up_for_any_finite_scores(op, dtype, spread, bias):
    if 6 * spread > torch.finfo(dtype).max:
        pytest.skip("the inputs would overflow")
    q, k, v = qkv(1, 2 * LENGTH, 2 * LENGTH, sized((2,), (1,)), dtype=dtype)
    assert_weights_add_up(op, q * spread, k * spread, v, bias)


@every_guarded_op
@pytest.mark.parametrize("queries", [1, 8])
def test_weights_add_up_over_distant_ties(op, queries):
    """So few queries make a kernel split the keys, and every part holds a copy of the best one."""
    q, k, v = qkv(1, queries, sized(256, 16), (1,))
    k, v = (x.repeat(1, 8, 1, 1) for x in (k, torch.ones_like(v)))
    cases.require(op[:1], q, k, v)
    out = fmha.memory_efficient_attention(q * 2000, k * 2000, v, op=op[0])
    torch.testing.assert_close(out, torch.ones_like(out))


@every_guarded_op
@pytest.mark.parametrize("scale", [-1e4, 1e4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_weights_add_up_in_any_layout_and_for_any_scale(op, layout, scale):
    assert_weights_add_up(op, *LAYOUTS[layout]().inputs(heads=(1,)), scale=scale)


@pytest.mark.skipif(cases.ON_GPU, reason="the real kernels run")
@pytest.mark.parametrize(("scale", "fill"), [(1e6, None), (-1e6, None), (1.0, -3e7)])
def test_weights_add_up_on_simulated_tensor_cores(scale, fill):
    q, k, v = qkv(1, 100, 150, (1,), 64, dtype=torch.float16)
    bias = CAUSAL if fill is None else CAUSAL.add_bias(torch.full((150,), fill))
    assert_weights_add_up(warps_on_cpu.simulated("sm86"), q / 16, k, v, bias, scale=scale)


@pytest.mark.gpu
@every_guarded_op
@pytest.mark.parametrize("head", [40, 128, 256, 320])
def test_weights_add_up_for_any_head_size(op, head):
    q, k, v = qkv(1, 700, 700, head=head, dtype=torch.bfloat16)
    assert_weights_add_up(op, q * 3000, k * 3000, v, CAUSAL)


@every_op
@pytest.mark.parametrize("form", ["full", "by-query", "masked", "softcap", "alibi"])
def test_weights_add_up_where_only_some_rows_are_swamped(op, form):
    queries, keys = cases.M, cases.N
    q, k, v = qkv(1, queries, keys, (1,))
    fill = torch.finfo(q.dtype).min if form == "full" else -3e7
    dtype = q.dtype if form == "full" else torch.float32
    bias = torch.zeros(queries, 1 if form == "by-query" else keys, dtype=dtype, device=DEVICE)
    bias[5 : queries // 2 : 3] = fill
    options = {
        "softcap": {"softcap": 20.0},
        "alibi": {"alibi_slopes": torch.full((1,), 0.25, device=DEVICE)},
    }
    if form == "masked":
        visible = cases.patchwork(queries, keys)
        visible[:, 3] = True
        bias = ab.MaskedBias(visible, bias)
    assert_weights_add_up(op, q * 2, k * 2, v, bias, **options.get(form, {}))


@every_op
def test_a_swamped_bias_gets_the_gradient_of_its_weights(op):
    """The products vanish beside the bias, so the weights are equal."""
    q, k, v = qkv(1, cases.M, cases.N, (1,), dtype=sized(torch.bfloat16, torch.float32))
    bias = q.new_full((cases.M, cases.N), -1e30).requires_grad_()
    grad_out = torch.randn_like(q)
    found = cases.run(op, q, k, v, bias, grad_out)
    level = torch.zeros_like(bias).requires_grad_()
    results = {name: found[name] for name in ("out", "dv", "dbias")}
    oracle.assert_accurate(results, 0 * q, k, v, level, grad_out)


@every_op
def test_a_chunk_keeps_its_share_of_a_large_lse(op):
    """The halves are alike, so each holds half of every row's weight."""
    q, k, v = qkv(1, LENGTH, LENGTH, (1,))
    bias = torch.full((LENGTH,), -4e4, dtype=q.dtype, device=DEVICE)
    cases.require(op, q, k, v, bias)
    doubled = k.repeat(1, 2, 1, 1), v.repeat(1, 2, 1, 1), bias.repeat(2)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, *doubled, op=op[0])
    saved = torch.ones_like(out), out, lse
    dv = fmha.memory_efficient_attention_backward(*saved, q, k, v, bias, op=op[1])[2]
    assert dv.double().mean().item() == pytest.approx(0.5, rel=4e4 * 2**-23)


def _flash(q, k, v, bias, grad_out):
    leaves = [x.detach().transpose(1, 2).requires_grad_() for x in (q, k, v)]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        out = torch.nn.functional.scaled_dot_product_attention(*leaves, is_causal=bias is CAUSAL)
    results = (out, *torch.autograd.grad(out, leaves, grad_out.transpose(1, 2)))
    return dict(zip(("out", "dq", "dk", "dv"), (x.transpose(1, 2) for x in results), strict=True))


@pytest.mark.gpu
@every_guarded_op
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("spread", [1e-3, 1, 1.2, 1.5, 3, 9])
@pytest.mark.parametrize(("queries", "bias"), [(1024, CAUSAL), (1024, None), (3, None)], ids=str)
def test_as_accurate_as_flash_attention_2(op, dtype, spread, queries, bias):
    if op[0] is fmha.efficient.FwOp:
        pytest.skip("its dq is rounded more often, so it comes after FlashAttention-2 itself")
    q, k, v = qkv(4 if queries > 16 else 128, queries, 1024, (4,), HEAD, dtype=dtype)
    q, grad_out = q * spread, torch.randn_like(q)
    results, peer = cases.run(op, q, k, v, bias, grad_out), _flash(q, k, v, bias, grad_out)
    exact = oracle.evaluate(torch.float64, q, k, v, bias, grad_out)
    for name, result in results.items():
        assert (result - exact[name]).norm() <= 1.05 * (peer[name] - exact[name]).norm(), name


@pytest.mark.skipif(cases.ON_GPU, reason="the real kernels run")
@pytest.mark.parametrize("spread", [0.01, 1, 1.5, 3, 9])
@pytest.mark.parametrize("bias", [CAUSAL, None], ids=["causal", "dense"])
def test_simulated_forward_is_as_accurate_as_an_exact_maximum(spread, bias):
    """The peer rounds as FlashAttention-2 does: weights under the peak so far, and the output."""
    q, k, v = qkv(1, 1024, 1024, (), 64, dtype=torch.float16)
    q = q * spread
    scores = q.double() @ k.double().mT / 8
    if bias is not None:
        scores += bias.materialize(scores.shape)
    exact = scores.softmax(-1) @ v.double()
    peaks = scores.unflatten(-1, (-1, 128)).amax(-1).cummax(-1).values.repeat_interleave(128, -1)
    weights = (scores - peaks).exp().half() * (peaks - scores.logsumexp(-1, keepdim=True)).exp()
    peer = (weights @ v.double()).half()
    out = fmha.memory_efficient_attention(q, k, v, bias, op=warps_on_cpu.simulated("sm86"))
    assert (out - exact).norm() <= 1.05 * (peer - exact).norm()


@every_op
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_peaked_scores_stay_within_the_declared_tolerance(op, dtype):
    q, k, v = (3 * x for x in qkv(1, LENGTH, LENGTH, dtype=dtype))
    cases.require(op[:1], q, k, v, CAUSAL)
    out = fmha.memory_efficient_attention(q, k, v, CAUSAL, op=op[0])
    exact = oracle.attention(q.double(), k.double(), v.double(), CAUSAL)[0]
    tolerance = {"atol": op[0].ERROR_ATOL[dtype], "rtol": op[0].ERROR_RTOL[dtype]}
    torch.testing.assert_close(out.double(), exact, **tolerance)
