"""The cudnn, flash and efficient backends, beyond what every op is tested for.

Without a GPU, stand-ins with the kernels' conventions take their place, which tests our side.
"""

import itertools

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, MASKS, check, qkv, randn
from framework import meta

import fmha
from fmha import attn_bias as ab
from fmha._spec.target import assume_target, parse_target
from fmha.backends.cudnn import _ops as cudnn_ops
from fmha.backends.efficient import _ops as efficient_ops
from fmha.backends.flash import _ops as flash_ops

CUDNN = fmha.cudnn.FwOp, fmha.cudnn.BwOp
FLASH = fmha.flash.FwOp, fmha.flash.BwOp
EFFICIENT = fmha.efficient.FwOp, fmha.efficient.BwOp
HALF = {"dtype": torch.float16}
BOTTOM_RIGHT = ab.LowerTriangularFromBottomRightMask()


def _scores(q, k, scale, left, right, bottom_right):
    """float64 ``[..., heads, M, N]``, from ``[..., rows, heads, K]``."""
    assert all(x.stride(-1) == 1 and x.data_ptr() % 16 == 0 for x in (q, k))
    (queries, heads), keys = q.shape[-3:-1], k.shape[-3]
    scores = torch.einsum("...mhk,...nhk->...hmn", q.double(), _repeat(k, heads)) * scale
    offset = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * bottom_right
    hidden = ((offset < -left) & (left >= 0)) | ((offset > right) & (right >= 0))
    return scores.masked_fill(hidden, -torch.inf)


def _repeat(x, heads):
    return x.double().repeat_interleave(heads // x.shape[-2], -2)


def _forward(q, k, v, *band):
    scores = _scores(q, k, *band)
    lse = scores.logsumexp(-1).nan_to_num(neginf=torch.inf)
    out = torch.einsum(
        "...hmn,...nhk->...mhk", (scores - lse[..., None]).exp(), _repeat(v, q.shape[-2])
    )
    return torch.empty_like(q[..., :1].expand_as(out)).copy_(out), lse.float()


def _backward(grad_out, q, k, v, out, lse, scale, *band):
    assert grad_out.is_contiguous() and out.is_contiguous() and out.dtype == q.dtype
    heads, grad_out = q.shape[-2], grad_out.double()
    weights = (_scores(q, k, scale, *band) - lse[..., None]).exp()
    d_weights = torch.einsum("...mhk,...nhk->...hmn", grad_out, _repeat(v, heads))
    d_scores = weights * (d_weights - (grad_out * out).sum(-1).mT[..., None]) * scale
    dk, dv = (
        torch.einsum("...hmn,...mhk->...nhk", a, b).unflatten(-2, (k.shape[-2], -1)).sum(-2)
        for a, b in [(d_scores, q.double()), (weights, grad_out)]
    )
    dq = torch.einsum("...hmn,...nhk->...mhk", d_scores, _repeat(k, heads))
    return [x.to(q.dtype) for x in (dq, dk, dv)]


def _flash_band(causal, scale, window_size_left=-1, window_size_right=-1):
    return scale, window_size_left, 0 if causal else window_size_right, True


def _spans(rows, starts, lengths=None):
    """The kernels check nothing, so whatever they are given must be in bounds."""
    ends = starts[1:] if lengths is None else starts[:-1] + lengths
    assert starts.dtype == ends.dtype == torch.int32
    assert ((starts[:-1] >= 0) & (starts[:-1] <= ends) & (ends <= rows)).all()
    return [slice(*span) for span in zip(starts.tolist(), ends.tolist(), strict=False)]


def _unwritten(*shape, like):
    return like.new_full(shape, 777)


def _flash_forward(q, k, v, q_start, k_start, m, n, p, causal, debug, seqused_k=None, **options):
    band = _flash_band(causal, **options)
    if q_start is None:
        return *_forward(q, k, v, *band), None, None, None
    out, lse = _unwritten(*q.shape, like=q), _unwritten(q.shape[1], len(q), like=q.float())
    for i, j in zip(_spans(len(q), q_start), _spans(len(k), k_start, seqused_k), strict=True):
        own_out, own_lse = _forward(q[i], k[j], v[j], *band)
        out[i][:m], lse[:, i][:, :m] = own_out[:m], own_lse[:, :m]  # The grid covers no more.
    return out, lse, None, None, None


def _flash_backward(grad, q, k, v, out, lse, q_start, k_start, m, n, p, causal, *seed, **options):
    band = _flash_band(causal, **options)
    if q_start is None:
        return _backward(grad, q, k, v, out, lse, *band)
    dq, dk, dv = (_unwritten(*x.shape, like=x) for x in (q, k, v))
    for i, j in zip(_spans(len(q), q_start), _spans(len(k), k_start), strict=True):
        own = _backward(grad[i], q[i], k[j], v[j], out[i], lse[:, i], *band)
        dq[i][:m], dk[j][:n], dv[j][:n] = own[0][:m], own[1][:n], own[2][:n]
    return dq, dk, dv


def _cudnn_forward(q, k, v, bias, wants_lse, p, causal, scale):
    out, lse = _forward(*(x.transpose(1, 2) for x in (q, k, v)), scale, -1, causal - 1, False)
    return out.transpose(1, 2), lse[..., None] if wants_lse else None, *[None] * 7


def _cudnn_backward(*arguments, scale):
    tensors, lse, causal = arguments[:5], arguments[5][..., 0], arguments[-1]
    grads = _backward(*(x.transpose(1, 2) for x in tensors), lse, scale, -1, causal - 1, False)
    return [x.transpose(1, 2) for x in grads]


def _efficient_forward(q, k, v, *others, scale):
    mask_type = others[-2]
    assert q.shape[2] == k.shape[2]
    out, lse = _forward(q, k, v, scale, -1, (mask_type > 0) - 1, mask_type == 2)
    return out, torch.nn.functional.pad(lse, (0, -q.shape[1] % 32)), None, None, 0, 0


def _efficient_backward(grad, q, k, v, bias, out, q_start, k_start, m, n, lse, *others, scale):
    mask_type = others[-2]
    assert lse.shape[2] % 32 == 0
    band = -1, (mask_type > 0) - 1, mask_type == 2
    return *_backward(grad, q, k, v, out, lse[..., :m], scale, *band), None


@pytest.fixture
def kernels(monkeypatch):
    if cases.ON_GPU:
        yield
        return
    monkeypatch.setattr(flash_ops, "_FORWARD", _flash_forward)
    monkeypatch.setattr(flash_ops, "_BACKWARD", _flash_backward)
    monkeypatch.setattr(cudnn_ops, "_FORWARD", _cudnn_forward)
    monkeypatch.setattr(cudnn_ops, "_BACKWARD", _cudnn_backward)
    monkeypatch.setattr(efficient_ops, "_FORWARD", _efficient_forward)
    monkeypatch.setattr(efficient_ops, "_BACKWARD", _efficient_backward)
    with assume_target(parse_target("sm90")):
        yield
    fmha._call.plans._plans.clear()


each = pytest.mark.parametrize("op", [CUDNN, FLASH, EFFICIENT], ids=lambda op: op[0].NAME)


def _claimed(op, masks):
    with assume_target(parse_target("sm90")):
        return [name for name in masks if op.supports(fmha.Inputs(*masks[name]().inputs(**HALF)))]


SELF_ATTENTION = {
    "causal": lambda: cases.Masked(CAUSAL, 2, cases.M, cases.M),
    "documents": lambda: cases.packed(ab.BlockDiagonalCausalMask, cases.Q_LENGTHS),
    "windows": lambda: cases.packed(
        ab.BlockDiagonalCausalLocalAttentionMask, cases.Q_LENGTHS, None, 9
    ),
    "empty-rows": lambda: cases.Masked(BOTTOM_RIGHT, 2, cases.N, cases.M),
    "one-query-or-none": lambda: cases.packed(ab.BlockDiagonalMask, [1, 0, 1], [40, 3, 9]),
}
ALL_MASKS = MASKS | SELF_ATTENTION


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("splits", [False, True])
def test_flash_gives_one_result_whether_or_not_it_would_split(
    kernels, monkeypatch, queries, splits
):
    monkeypatch.setattr(flash_ops, "_may_split_keys", lambda _: splits)
    check(FLASH, *qkv(3, queries, 90, (2, 2), **HALF), BOTTOM_RIGHT)


@pytest.mark.parametrize("name", _claimed(fmha.flash.FwOp, ALL_MASKS))
def test_flash_on_every_mask_that_it_claims(kernels, name):
    inputs = ALL_MASKS[name]().inputs(heads=(2, 2), **HALF)
    backward = FLASH[1] if FLASH[1].supports(fmha.Inputs(*inputs)) else fmha.portable.BwOp
    check((FLASH[0], backward), *inputs)


def test_which_masks_are_claimed():
    assert _claimed(CUDNN[1], ALL_MASKS) == ["none", "LowerTriangularMask", "causal"]
    assert set(_claimed(FLASH[1], ALL_MASKS)) >= set(SELF_ATTENTION)
    assert "BlockDiagonalCausalWithOffsetPaddedKeysMask" in _claimed(FLASH[0], MASKS)


@each
@pytest.mark.parametrize("through_lse", [False, True])
def test_heads_first_inputs(kernels, op, through_lse):
    inputs = (x.movedim(1, 3).contiguous().movedim(3, 1) for x in qkv(2, 70, 70, (2, 2), **HALF))
    check(op, *inputs, CAUSAL, through_lse=through_lse)


@each
@pytest.mark.parametrize("sinks", [None, 1.0])
def test_inference(kernels, op, sinks):
    inputs, sinks = qkv(2, 70, 70, **HALF), sinks and randn(2, **HALF)
    out = fmha.memory_efficient_attention(*inputs, CAUSAL, sinks=sinks, op=op)
    oracle.assert_accurate({"out": out}, *inputs, CAUSAL, sinks=sinks)


@each
def test_one_query_sees_every_key(kernels, op):
    inputs = (*qkv(2, 1, 300, (2, 2), **HALF), BOTTOM_RIGHT)
    op = (op[0], FLASH[1]) if op is CUDNN else op  # cuDNN's backward refuses one query.
    assert all(half.supports(fmha.Inputs(*inputs)) for half in op)
    check(op, *inputs)


@pytest.mark.parametrize(
    ("op", "options", "bias", "words"),
    [
        (FLASH[0], {"size": 36}, None, "multiple of 8"),
        (FLASH[0], {"keys": 99}, CAUSAL, "top left"),
        (FLASH[0], {"keys": 5}, ab.LocalAttentionFromBottomRightMask(1, 7), "to the right"),
        (CUDNN[0], {"keys": 99}, BOTTOM_RIGHT, "bottom right"),
        (EFFICIENT[0], {"keys": 99}, BOTTOM_RIGHT, "before the first key"),
        (CUDNN[0], {}, BOTTOM_RIGHT.make_local_attention(3), "window"),
    ],
)
def test_reasons(op, options, bias, words):
    q, k, v = meta(size=options.get("size", 64))
    k, v = (x[:, : options.get("keys")] for x in (k, v))
    (reason,) = dict(fmha.explain(q, k, v, bias, target="sm90").candidates)[op]
    assert words in reason


@pytest.mark.parametrize(
    ("op", "target", "p"),
    [(FLASH[0], "sm90", 0.001), (FLASH[0], "sm90", 1), (CUDNN[0], "sm100", 0.1)],
)
def test_dropout_rates_that_the_kernels_cannot_draw(op, target, p):
    (reason,) = dict(fmha.explain(*meta(), p=p, target=target).candidates)[op]
    assert reason.startswith(f"p is {p};")


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize("disabled", [(), ("cutlass",)], ids=["nvcc", "no-nvcc"])
@pytest.mark.parametrize("target", ["sm80", "sm90", "sm100", "gfx942"])
def test_our_backward_goes_before_one_that_trusts_the_lse(target, disabled, p):
    with fmha.disable(*disabled):
        decision = fmha.explain(*meta(grad=True), p=p, target=target)
    assert decision.backward in (fmha.cutlass.BwOp, fmha.triton.BwOp)


@pytest.mark.parametrize(("target", "p"), [("sm90", 0.25), ("gfx942", 0.25), ("gfx942", 0.0)])
def test_a_backward_that_cannot_be_guarded_runs_only_when_forced(target, p):
    with fmha.disable("cutlass", "triton"):
        assert fmha.explain(*meta(grad=True), p=p, target=target).backward is fmha.portable.BwOp


@each
@pytest.mark.parametrize("spread", [1, 3000, 1e15])
def test_only_large_scores_go_to_portable(kernels, monkeypatch, op, spread):
    calls, run = [], fmha.portable.BwOp.run
    monkeypatch.setattr(fmha.portable.BwOp, "run", lambda *given: calls.append(1) or run(*given))
    q, k, v = cases.qkv(1, 128, 128, head=64, dtype=torch.bfloat16)
    found = cases.run(op, q * spread, k * spread, v, CAUSAL, torch.ones_like(q))
    assert len(calls) == (spread > 1)
    assert found["dv"].double().mean().item() == pytest.approx(1, rel=2**-7)
    assert found["dq"].isfinite().all()


@pytest.mark.gpu
@each
def test_a_graph_gives_nan_for_scores_that_the_kernel_cannot_take(op):
    q, k, v = cases.qkv(1, 128, 128, head=64, dtype=torch.bfloat16)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q * 1e7, k, v, op=op[0])
    arguments = torch.ones_like(out), out, lse, q * 1e7, k, v
    fmha.memory_efficient_attention_backward(*arguments, op=op[1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dv = fmha.memory_efficient_attention_backward(*arguments, op=op[1])[2]
    graph.replay()
    assert dv.isnan().all()


def test_order_without_a_compiler():
    def chosen(*arguments, **options):
        q = torch.empty(4, 4096, 16, 64, dtype=torch.float16, device="meta")
        return fmha.explain(q, q, q, *arguments, target="sm90", **options).forward

    with fmha.disable("cutlass"):
        assert chosen() is fmha.cudnn.FwOp
        assert chosen(is_partial=True) is fmha.triton.FwOp  # Which rounds its output only once.
        assert fmha.explain(*meta(size=512), target="sm90").forward is fmha.efficient.FwOp
        float32 = fmha.explain(*meta(dtype=torch.float32, grad=True), target="sm90")
        assert (float32.forward, float32.backward) == (fmha.triton.FwOp, fmha.triton.BwOp)
        wider = fmha.explain(*meta(size=128, dtype=torch.float32), target="sm90")
        assert wider.forward is fmha.efficient.FwOp
        with fmha.disable("triton"):
            assert chosen(BOTTOM_RIGHT.make_local_attention(3)) is fmha.flash.FwOp


@pytest.mark.parametrize("keys", [100, 1000])
def test_cudnn_is_not_chosen_for_a_cache_that_may_grow(keys):
    q, k, v = qkv(1, 1, keys + 1, **HALF)

    def step(length):
        inputs = q, k[:, :length], v[:, :length]
        fmha.memory_efficient_attention(*inputs, op="portable")  # No call changes a decision.
        return fmha.explain(*inputs, target="sm90").forward

    own = fmha.triton.FwOp if keys < 256 else fmha.triton_splitk.FwOp
    with fmha.disable("cutlass", "decoder"):
        assert [step(keys + more) for more in (0, 0, 1)] == [own] * 3


def test_compiled_calls_refuse_its_dropout(kernels):
    q = randn(1, 16, 2, 64, **HALF)
    attend = torch.compile(fmha.memory_efficient_attention, backend="aot_eager", fullgraph=True)
    with pytest.raises(ValueError, match=r"cannot pass through torch\.compile"):
        attend(q, q, q, p=0.25, op=FLASH)


def test_a_compiled_backward_takes_one_pass(kernels, monkeypatch):
    passes, backward = [], flash_ops._BACKWARD
    monkeypatch.setattr(
        flash_ops, "_BACKWARD", lambda *a, **k: passes.append(0) or backward(*a, **k)
    )
    q = randn(1, 16, 2, 64, **HALF).requires_grad_()
    attend = torch.compile(fmha.memory_efficient_attention, backend="aot_eager", fullgraph=True)
    attend(q, q, q, op=FLASH).sum().backward()
    assert len(passes) == 1


@pytest.mark.gpu
@each
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_backward_repeats_the_dropout_of_the_forward(op, checkpointed):
    p, (q, k, v) = 0.25, qkv(2, 200, 128, (2, 2), head=128, **HALF)
    cases.require(op, q, k, v, p=p)
    one_hot = torch.eye(128).to(v)[None, :, None, None].expand_as(v).contiguous()
    torch.manual_seed(3)
    kept = fmha.memory_efficient_attention(q * 0, k, one_hot, p=p, op=op) != 0
    leaves, grad_out = [x.detach().requires_grad_() for x in (q, k, v)], torch.randn_like(q)
    torch.manual_seed(3)
    if checkpointed:
        out = torch.utils.checkpoint.checkpoint(
            fmha.memory_efficient_attention, *leaves, p=p, op=op, use_reentrant=False
        )
    else:
        out = fmha.memory_efficient_attention(*leaves, p=p, op=op)
    dq, dk, dv = torch.autograd.grad(out, leaves, grad_out)
    results, factors = {"out": out, "dq": dq, "dk": dk, "dv": dv}, kept.movedim(1, -2) / (1 - p)
    oracle.assert_accurate(results, q, k, v, None, grad_out, factors=factors.double())


@pytest.mark.gpu
@each
def test_dropout_in_a_cuda_graph(op):
    q, k, grad_out = torch.zeros(3, 1, 128, 1, 128, device="cuda", **HALF)
    v = torch.eye(128).to(q)[None, :, None].contiguous().requires_grad_()
    grad_out = v.detach().clone()
    cases.require(op, q, k, v, p=0.5)

    def step():
        out = fmha.memory_efficient_attention(q, k, v, p=0.5, op=op)
        return out.detach(), torch.autograd.grad(out, v, grad_out)[0]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out, dv = step()
    draws = []
    for _ in range(3):
        graph.replay()
        assert torch.equal(out, dv.transpose(1, 3))
        draws.append(out.clone())
    assert not any(torch.equal(*pair) for pair in itertools.combinations(draws, 2))


def test_flash3_names_our_own_kernels():
    assert (fmha.flash3.FwOp.NAME, fmha.flash3.BwOp.NAME) == ("cutlassF", "cutlassB")
    assert fmha.flash3.FwOp_KVSplit.NAME == fmha.triton_splitk.FwOp.NAME
    assert fmha.explain(*meta(), op="flash3", target="sm90").forward is fmha.flash3.FwOp
    assert fmha.dispatch.fa3_available() == fmha.cutlass.FwOp.is_available()
