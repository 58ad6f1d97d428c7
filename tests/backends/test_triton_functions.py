"""What is particular to Triton in score functions and pooled masks. The op tests have the rest."""

import cases
import compile_attention
import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, check, qkv, randn, sized
from functions import Function

import fmha
from fmha._spec.target import parse_target
from fmha.native._triton import variant_of

TRITON, SPLITK = (fmha.triton.FwOp, fmha.triton.BwOp), fmha.triton_splitk.FwOp


def trained(*shape):
    return randn(*shape, dtype=torch.float32).requires_grad_()


def variants(length, score_mod):
    problem = compile_attention.make_problem(length, length, score_mod=score_mod)
    return [variant_of(x) for x in compile_attention.plan(problem, parse_target("sm90"))]


def test_only_another_program_is_another_kernel():
    def relative(length, factor):
        table = compile_attention.meta(4, 2 * length)
        return variants(length, lambda s, b, h, i, j: factor * s + table[h, j - i + length])

    assert relative(256, 0.5) == relative(250, 3.0)
    # Triton's cache on disk tells constants apart by their text.
    assert str(variants(256, lambda s, *_: s.sin())) != str(variants(256, lambda s, *_: s.cos()))


def test_each_shape_of_gradient_is_counted_once_in_two_passes():
    def formula(s, b, h, i, j, table):
        near = table[0, (j - i).clamp(-20, 20)] + table[1, (i * j) % 7]
        return s * (1 + table[2, h] / 4) * (1 + table[3, i] / 4) + table[4, j] + near

    function = Function(formula, (trained(5, 80),))
    check(TRITON, *qkv(1, 70, 75, (1,), 256), score_mod=function)


def test_a_function_may_hide_whole_rows_and_be_nan_past_the_end():
    """The scores of the queries that pad a tile are 0."""

    def formula(s, b, h, i, j):
        return torch.where(i % 3 == 0, -torch.inf, s + 0 * s.abs().log().detach())

    check(TRITON, *qkv(1, 20, 37, (1,)), CAUSAL, score_mod=Function(formula, ()))


def test_the_decoder_gives_a_function_the_scores_of_a_float8_cache():
    q, k, v = qkv(2, 2, 70, (2, 2), dtype=torch.float16)
    k, v = (x[:, :, :, :1].to(torch.float8_e4m3fn) for x in (k, v))
    options = {"score_mod": Function(lambda s, b, h, i, j: s.sin() + h * j / 64, ()), "scale": -0.2}
    scales = {name: torch.tensor(0.5, device=DEVICE) for name in ("k_scale", "v_scale")}
    with torch.no_grad():
        out = fmha.memory_efficient_attention(q, k, v, op=(SPLITK, None), **options, **scales)
    k, v = ((x.to(q.dtype) / 2).expand(-1, -1, -1, 2, -1) for x in (k, v))
    oracle.assert_accurate({"out": out}, q, k, v, **options)


@pytest.mark.parametrize("layout", ["packed", "gappy", "paged"])
def test_the_decoder_counts_positions_within_a_sequence(layout):
    """In float16, which the op tests take only on a GPU."""
    masked = cases.LAYOUTS[layout]()
    q, k, v, bias = masked.inputs(heads=(2, 2), dtype=torch.float16)
    table = randn(len(cases.Q_LENGTHS), 4, 13, dtype=torch.float32)
    function = Function(lambda s, b, h, i, j, x: s + x[b, h, (3 * i + j) % 13], (table,))
    options = {"score_mod": function, "softcap": 3.0}
    out, found = fmha.attention_with_max_scores(q, k, v, bias, op=SPLITK, by_query=True, **options)
    oracle.assert_accurate({"out": out}, q, k, v, bias, **options)
    expected = fmha.attention_with_max_scores(
        q, k, v, bias, op="reference", by_query=True, **options
    )
    torch.testing.assert_close(found, expected[1], atol=3e-3, rtol=0)


@pytest.mark.parametrize("op", [TRITON[0], SPLITK], ids=lambda op: op.NAME)
def test_the_largest_scores_leave_out_sinks_and_show_a_nan(op):
    q, k, v = (x.detach() for x in qkv(1, 3, 40, (1,), dtype=torch.float16))
    q[:, 1] = torch.nan
    sinks = torch.full((1,), 50.0, device=DEVICE)
    _, found = fmha.attention_with_max_scores(q, k, v, sinks=sinks, op=op, by_query=True)
    scores = torch.einsum("bmhk,bnhk->bhmn", q.float(), k.float()) * q.shape[-1] ** -0.5
    torch.testing.assert_close(found, scores.amax(-1), equal_nan=True, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("layout", ["batched", "packed", "paged"])
def test_a_pool_is_read_in_place(layout, monkeypatch):
    masked = cases.LAYOUTS[layout]()
    q, k, v, base = masked.inputs(heads=(sized(2, 1),))
    dense = torch.rand(1, q.shape[2], masked.queries, masked.keys, device=DEVICE) < 0.5
    dense[..., :64, 64:128] = False
    pooled = fmha.attn_bias.TileMask.from_function(
        lambda b, h, i, j: dense[0, h, i, j], None, *dense.shape[1:], DEVICE
    )

    def results(mask):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        bias = fmha.attn_bias.MaskedBias(mask, None, base=base)
        out = fmha.memory_efficient_attention(*leaves, bias, op=TRITON)
        return out, *torch.autograd.grad(out, leaves, torch.ones_like(out))

    monkeypatch.delattr(fmha._tiles, "unpool")
    torch.testing.assert_close(results(pooled), results(dense))
