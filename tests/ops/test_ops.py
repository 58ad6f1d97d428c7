"""Every registered op, forward and backward, against float64: masks, shapes and dtypes."""

import itertools

import cases
import oracle
import pytest
import torch
from cases import (
    CAUSAL,
    HEAD,
    LAYOUTS,
    MASKS,
    VIEWS,
    WINDOW,
    M,
    N,
    check,
    every_op,
    qkv,
    randn,
    sized,
)
from poison import poisoned_memory

import fmha
from fmha import attn_bias as ab

BOTTOM_RIGHT = ab.LowerTriangularFromBottomRightMask()


def test_every_bias_class_has_a_case():
    classes = {name for name in ab.__all__ if "Mask" in name}
    assert {type(build().bias).__name__ for build in MASKS.values()} == classes | {"NoneType"}


def test_triton_and_portable_are_under_test():
    pytest.importorskip("triton")
    assert (fmha.triton.FwOp, fmha.triton.BwOp) in cases.OPS
    assert (fmha.portable.FwOp, fmha.portable.BwOp) in cases.OPS
    for op in fmha.triton.FwOp, fmha.triton.BwOp, fmha.portable.FwOp, fmha.portable.BwOp:
        for build in MASKS.values():
            assert op.not_supported_reasons(fmha.Inputs(*build().inputs(), p=0.1)) == []


def test_the_oracle_rejects_a_small_error():
    q, k, v = qkv(1, M, N)
    out = oracle.attention(q.double(), k.double(), v.double())[0]
    oracle.assert_accurate({"out": out.to(q.dtype)}, q, k, v)
    with pytest.raises(AssertionError, match="out errs"):
        oracle.assert_accurate({"out": out * (1 + 50 * torch.finfo(q.dtype).eps)}, q, k, v)


@every_op
@pytest.mark.parametrize("name", MASKS)
def test_bias_class(op, name):
    masked = MASKS[name]()
    with poisoned_memory():
        results = check(op, *masked.inputs())
    unused = ~masked.owned_keys()
    assert not results["dk"][:, unused].any() and not results["dv"][:, unused].any()
    empty = results["lse"].transpose(1, 2) == -torch.inf
    assert not results["out"][empty].any() and not results["dq"][empty].any()


@every_op
@pytest.mark.parametrize("layout", LAYOUTS)
def test_grouped_heads_and_lse_gradient(op, layout):
    check(op, *LAYOUTS[layout]().inputs(heads=(2, 3)), through_lse=True)


EDGES = sized(
    [(1, 1), (1, 700), (700, 1), (63, 65), (128, 128), (129, 127), (191, 193), (385, 640)],
    [(1, 1), (1, 130), (130, 1), (31, 33), (64, 64), (65, 63), (129, 128)],
)


@every_op
@pytest.mark.parametrize("bias", [None, CAUSAL, BOTTOM_RIGHT], ids=["none", "causal", "br"])
@pytest.mark.parametrize(("queries", "keys"), EDGES)
def test_lengths_around_tile_edges(op, bias, queries, keys):
    check(op, *qkv(1, queries, keys, heads=sized((2,), (1,))), bias)


@every_op
@pytest.mark.parametrize(
    ("left", "right"), [(0, 0), (1, 0), (0, 64), (63, 1), (64, 0), (128, 129), (2**40, 2**40)]
)
@pytest.mark.parametrize(("queries", "keys"), sized([(450, 700), (700, 450)], [(140, 75)]))
def test_window_edges(op, left, right, queries, keys):
    bias = ab.LocalAttentionFromBottomRightMask(left, right)
    check(op, *qkv(1, queries, keys, heads=(1,)), bias)


@every_op
def test_calls_of_one_shape_do_not_inherit_each_others_settings(op):
    """Decisions and prepared launches are cached."""
    q, k, v = qkv(1, 12, 20, heads=(1,))
    for window in (3, 0), (9, 0), (3, 2):
        check(op, q, k, v, ab.LocalAttentionFromBottomRightMask(*window))
    for options in {"scale": 0.1}, {"scale": 0.2}, {"softcap": 1.0}, {"softcap": 2.0}:
        check(op, q, k, v, **options)
    for lengths in ([5, 7], [9, 11]), ([7, 5], [11, 9]), ([1, 11], [19, 1]):
        check(op, q, k, v, ab.BlockDiagonalMask.from_seqlens(*lengths, device=q.device))


@every_op
@pytest.mark.parametrize("page_size", [1, 24, 256])
def test_page_sizes(op, page_size):
    cls = ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask
    check(op, *cases.paged(cls, [1, 3, 2], sized([32, 64, 600], [32, 3, 70]), page_size).inputs())


@every_op
@pytest.mark.parametrize("heads", [(), (1,), (3,), (1, 4), (3, 1)], ids=str)
def test_ranks(op, heads):
    check(op, *qkv(2, M // 2, N // 2, heads), CAUSAL)


@every_op
def test_rank_five_with_a_key_head_for_each_query_head(op):
    check(op, randn(1, M, 2, 2, HEAD), randn(1, N, 2, 2, HEAD), randn(1, N, 2, 2, HEAD), CAUSAL)


@every_op
@pytest.mark.parametrize("dtype", list(oracle.FLOOR), ids=str)
@pytest.mark.parametrize("name", ["none", "BlockDiagonalCausalMask"])
def test_dtypes(op, dtype, name):
    check(op, *MASKS[name]().inputs(dtype=dtype))


@every_op
@pytest.mark.parametrize(
    ("head", "value_head"),
    [(n, n) for n in (1, 8, 20, 40, 72, 80, 96, 128, 160, 192, 256, 320)]
    + [(192, 128), (40, 64), (64, 24)],
)
def test_head_sizes(op, head, value_head):
    dtype = sized(torch.bfloat16, torch.float32)
    queries, keys = sized((391, 530), (35, 40))
    check(op, *qkv(1, queries, keys, (1, 2), head, value_head, dtype), BOTTOM_RIGHT)


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize(("head", "value_head"), [(64, 64), (128, 128), (192, 128), (256, 256)])
@pytest.mark.parametrize("name", ["none", "causal", "packed"])
def test_more_tiles_than_the_gpu_runs_at_once(op, head, value_head, name):
    masked = cases.Masked(CAUSAL if name == "causal" else None, 2, 1400, 1400)
    if name == "packed":
        masked = cases.packed(ab.BlockDiagonalCausalMask, [900, 1, 0, 257, 640, 77])
    options = {"head": head, "value_head": value_head, "dtype": torch.bfloat16}
    check(op, *masked.inputs(heads=(6, 2), **options))


@every_op
@pytest.mark.parametrize("scale", [0.0, -0.5, 1.0])
@pytest.mark.parametrize("bias", [None, CAUSAL], ids=["none", "causal"])
def test_scale(op, bias, scale):
    check(op, *qkv(1, 130, 130, heads=(1,)), bias, scale=scale)


@every_op
@pytest.mark.parametrize(
    "shape",
    [(2, 2, M, N), (1, 2, M, N), (2, 1, 1, N), (1, 1, M, 1), (M, N), (N,)],
    ids=lambda shape: "x".join({M: "M", N: "N"}.get(n, str(n)) for n in shape),
)
def test_trainable_bias(op, shape):
    check(op, *qkv(2, M, N), randn(*shape).requires_grad_())


@every_op
@pytest.mark.parametrize("heads", [(1, 1), (2, 1), (1, 2), (2, 2)], ids=str)
def test_trainable_bias_with_grouped_heads(op, heads):
    check(op, *qkv(1, M // 2, N // 2, (2, 2)), randn(1, *heads, M // 2, N // 2).requires_grad_())


@every_op
def test_float32_bias_with_half_inputs(op):
    bias = randn(1, 2, M, N, dtype=torch.float32).requires_grad_()
    assert check(op, *qkv(1, M, N, dtype=torch.float16), bias)["dbias"].dtype == torch.float32


@every_op
@pytest.mark.parametrize("kind", ["bool", "additive", "causal-bool"])
@pytest.mark.parametrize("shape", [(2, 2, M, N), (2, 1, 1, N)], ids=["full", "padding"])
def test_frozen_mask(op, kind, shape):
    visible = torch.rand(shape, device=cases.DEVICE) < 0.5
    visible[0, ..., : N // 3] = False  # Whole tiles, before any visible key.
    visible[1, 0, : M // 2] = False  # Whole rows.
    bias = {
        "bool": visible,
        "additive": randn(*shape).masked_fill(~visible, -torch.inf),
        "causal-bool": CAUSAL.add_bias(visible),
    }
    check(op, *qkv(2, M, N), bias[kind])


@every_op
@pytest.mark.parametrize("view", VIEWS)
def test_strided_inputs_and_output_gradient(op, view):
    q, k, v, grad_out = map(VIEWS[view], (*qkv(2, M // 2, N // 2), randn(2, M // 2, 2, HEAD)))
    check(op, q, k, v, CAUSAL, grad_out=grad_out)


@every_op
@pytest.mark.parametrize("view", ["length-last", "odd-stride", "misaligned", "expanded-batch"])
def test_strided_bias(op, view):
    check(op, *qkv(2, M // 2, N // 2), VIEWS[view](randn(2, 2, M // 2, N // 2)).requires_grad_())


@pytest.mark.parametrize(
    "op",
    [op for op in itertools.product(cases.FORWARD_OPS, cases.BACKWARD_OPS) if op not in cases.OPS],
    ids=lambda op: f"{op[0].NAME}-{op[1].NAME}",
)
def test_any_forward_with_any_backward(op):
    check(op, *LAYOUTS["packed"]().inputs())


@every_op
def test_backward_over_one_chunk_of_keys_given_the_merged_results(op):
    q, k, v = qkv(1, M, N)
    cases.require(op, q, k, v)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, op=op[0])
    grad_out = torch.randn_like(out)
    chunks = [
        fmha.memory_efficient_attention_backward(grad_out, out, lse, q, *chunk, op=op[1])
        for chunk in zip(k.split(N // 2 + 9, 1), v.split(N // 2 + 9, 1), strict=True)
    ]
    dq, dk, dv = zip(*chunks, strict=True)
    results = {"dq": sum(x.double() for x in dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}
    oracle.assert_accurate(results, q, k, v, None, grad_out)


@every_op
@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)], ids=str)
def test_empty_tensors(op, shape):
    q, k, v = qkv(*shape)
    results = cases.run(op, q, k, v)
    for name, like in {"out": q, "dq": q, "dk": k, "dv": v}.items():
        assert torch.equal(results[name], torch.zeros_like(like)), name


@every_op
@pytest.mark.parametrize("which", range(3), ids=["q", "k", "v"])
@pytest.mark.parametrize("length", [3, M])
@pytest.mark.parametrize("window", [None, WINDOW])
def test_nan_in_a_visible_input_shows(op, which, length, window):
    inputs = qkv(1, length, length)
    inputs[which][0, 0, 0] = torch.nan
    bias = BOTTOM_RIGHT.make_local_attention(window) if window else None
    cases.require(op, *inputs, bias)
    out = fmha.memory_efficient_attention(*inputs, bias, op=op)
    assert out[0, 0, 0].isnan().all()
    assert out[0, :, 1].isfinite().all()


@every_op
def test_nan_stays_in_its_own_sequence(op):
    q, k, v, bias = cases.packed(ab.BlockDiagonalCausalMask, [M // 2, 9, N // 2]).inputs()
    clean = cases.run(op, q, k, v, bias)
    middle = slice(M // 2, M // 2 + 9)
    q[:, middle] = k[:, middle] = v[:, middle] = torch.nan
    for name, result in cases.run(op, q, k, v, bias).items():
        result = result.detach().clone()
        result[:, middle] = clean[name][:, middle]
        torch.testing.assert_close(result, clean[name], msg=name)


@every_op
@pytest.mark.parametrize("layout", ["batched", "gappy", "paged"])
def test_deterministic_runs_repeat_bit_for_bit(op, layout, deterministic):
    inputs = LAYOUTS[layout]().inputs(heads=sized((2, 3), (1,)))
    first = cases.run(op, *inputs)
    for _ in range(sized(10, 1)):
        for name, result in cases.run(op, *inputs).items():
            assert torch.equal(result, first[name]), name


@every_op
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_gradcheck(op, p):
    q, k, v = qkv(1, 4, 5, (1, 2), 3, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in (q, k, v, randn(1, 1, 2, 4, 5, dtype=torch.float64))]
    cases.require(op, *inputs, p=p)

    def attend(q, k, v, bias):
        torch.manual_seed(1)
        if p:
            return fmha.memory_efficient_attention(q, k, v, CAUSAL.add_bias(bias), p, op=op)
        return fmha.memory_efficient_attention_partial(q, k, v, CAUSAL.add_bias(bias), op=op)

    assert torch.autograd.gradcheck(attend, inputs)
