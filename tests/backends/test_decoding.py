"""Every split-K op against float64. Without a GPU, the native decoder runs on a simulated one."""

import dataclasses

import cases
import decoding
import oracle
import pytest
import torch
from cases import DEVICE, HEAD, ON_GPU, randn, sized
from decoding import (
    HEADS,
    K_LENGTHS,
    LONG,
    PADDED,
    PAGED,
    Q_LENGTHS,
    attend,
    batched,
    check,
    every_split_k_op,
    inputs,
)
from gpu_on_cpu import SIMULATED_OPS

import fmha
from fmha import attn_bias as ab
from fmha.backends.triton_splitk import _plan as triton_plan

BOTTOM_RIGHT = ab.LowerTriangularFromBottomRightMask()
WINDOW = sized(700, 210)
RAGGED = Q_LENGTHS, K_LENGTHS
CACHES = {
    "batched": batched,
    "batched-causal": lambda: batched(BOTTOM_RIGHT, queries=3),
    "batched-top-left": lambda: batched(ab.LowerTriangularMask(), queries=3),
    "batched-window": lambda: batched(ab.LocalAttentionFromBottomRightMask(WINDOW, 2), queries=4),
    "packed": lambda: cases.packed(ab.BlockDiagonalMask, *RAGGED),
    "padded": lambda: cases.padded(PADDED, *RAGGED),
    "padded-window": lambda: cases.padded(
        ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask, *RAGGED, WINDOW
    ),
    "gappy": lambda: cases.gappy(ab.BlockDiagonalCausalWithOffsetGappyKeysMask, *RAGGED),
    "paged": lambda: cases.paged(PAGED, *RAGGED),
    "paged-gappy": lambda: cases.paged(ab.PagedBlockDiagonalCausalWithOffsetGappyKeysMask, *RAGGED),
}
every_format = pytest.mark.parametrize("format", [None, "fp8", "int4"])


@pytest.fixture(autouse=True)
def _fp8_of_the_simulated_gpu(request, monkeypatch):
    if (
        getattr(request.node, "callspec", None)
        and request.node.callspec.params.get("op") in SIMULATED_OPS
    ):
        decoding.use_fp8_of_amd(monkeypatch)


@every_split_k_op
@pytest.mark.parametrize(
    ("cache", "splits"),
    [*((name, None) for name in CACHES), *((name, 3) for name in sized(CACHES, ["gappy"]))],
)
def test_caches(op, cache, splits):
    check(op.get_operator(splits), *inputs(CACHES[cache]()))


@every_split_k_op
@pytest.mark.parametrize("format", ["fp8", "int4"])
@pytest.mark.parametrize("cache", ["paged", *sized(["batched-causal"], [])])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_quantized_caches(op, format, cache, dtype):
    q, k, v, bias = inputs(CACHES[cache](), dtype=dtype)
    check(op, q, k + 0.5, v - 2, bias, format=format)


@pytest.mark.skipif(ON_GPU, reason="a GPU has its own format")
def test_triton_reads_the_fp8_of_amd(monkeypatch):
    decoding.use_fp8_of_amd(monkeypatch)
    amd = dataclasses.replace(triton_plan._INTERPRETER, vendor="amd")
    monkeypatch.setattr(triton_plan, "_INTERPRETER", amd)
    check(fmha.triton_splitk.FwOp, *inputs(batched(batch=1)), format="fp8")


@pytest.mark.parametrize(("groups", "head"), [(4, 96), *sized([(2, 64), (8, 128)], [])])
def test_int4_groups(groups, head):
    class Grouped(fmha.triton_splitk.FwOp):
        NUM_GROUPS = groups

    q, k, v, _ = inputs(batched(batch=1), head=head)
    ramp = torch.linspace(0.1, 2, head, device=DEVICE)
    check(Grouped, q, k * ramp, v * ramp, format="int4")


@every_split_k_op
def test_fp8_coefficients_with_a_shift(op):
    q, k, v, _ = inputs(batched())
    codes = [fmha.quantize_fp8(x)[0] for x in (k, v)]
    pairs = [randn(*k.shape[:-1], 2) * k.new_tensor([0.003, 0.5]) for _ in codes]
    words = [pair.half().view(torch.int32)[..., 0] for pair in pairs]
    out, lse = attend(op, q, *codes, fp8_scale_shift=words)
    k, v = (fmha.dequantize_fp8(*both, torch.float64) for both in zip(codes, words, strict=True))
    oracle.assert_accurate({"out": out, "lse": lse}, q, k, v)


@every_split_k_op
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bfloat16_queries_beyond_float16_over_a_quantized_cache(op, size):
    q, k, v, _ = inputs(batched(keys=70), dtype=torch.bfloat16)
    check(op, q * size, k, v, format="int4", scale=0.1 / size)


@every_split_k_op
@pytest.mark.parametrize(
    ("queries", "heads"),
    [(1, 1), (2, 9), (11, 3), (8, 9), *sized([(1, 16), (4, 8), (16, 4), (16, 9), (40, 2)], [])],
)
def test_queries_and_heads_of_a_group(op, queries, heads):
    check(op, *inputs(batched(BOTTOM_RIGHT, 1, queries), heads=(1, heads)))


@every_split_k_op
@pytest.mark.parametrize("keys", [1, 17, 64, 193, *sized([15, 65, 192, 257], [])])
def test_lengths_around_tile_edges(op, keys):
    check(op, *inputs(batched(batch=1, keys=keys)))


@every_split_k_op
@every_format
@pytest.mark.parametrize("head", sized([32, 48, 80, 128, 192, 256], [144]))
def test_head_sizes(op, format, head):
    masked = cases.paged(PAGED, [2, 1], sized([3000, 77], [200, 20]))
    dtype = sized(torch.bfloat16, torch.float16)
    check(op, *inputs(masked, sized(HEADS, (1, 2)), dtype, head=head), format=format)


@every_split_k_op
@pytest.mark.parametrize("page_size", [17, 256, *sized([1, 48], [])])
def test_page_sizes(op, page_size):
    check(op, *inputs(cases.paged(PAGED, [1, 2, 1], [32, 64, LONG], page_size)))


@every_split_k_op
@pytest.mark.parametrize("splits", [None, 1])
@pytest.mark.parametrize("cache", ["padded-window", *sized(["paged"], [])])
def test_softcap_sinks_and_partial_results(op, splits, cache):
    modifiers = {"softcap": 1.5, "sinks": randn(*HEADS, dtype=torch.float32) + 3, "scale": 0.3}
    check(op.get_operator(splits), *inputs(CACHES[cache]()), partial=True, **modifiers)


@every_split_k_op
@pytest.mark.parametrize("cache", ["batched-window", "paged-gappy"])
def test_alibi(op, cache):
    sequences = () if cache.startswith("batched") else (len(Q_LENGTHS),)
    slopes = randn(*sequences, *HEADS, dtype=torch.float32).abs() / 50
    check(op, *inputs(CACHES[cache]()), alibi_slopes=slopes, softcap=5.0)


@every_split_k_op
@pytest.mark.parametrize("scale", [0.0, -0.5])
def test_zero_and_negative_scale(op, scale):
    check(op, *inputs(CACHES["batched-causal"]()), scale=scale)


@every_split_k_op
def test_scores_that_keep_rising(op):
    q, k, v, _ = inputs(batched(batch=1))
    ramp = torch.linspace(-8, 8, LONG, device=DEVICE).view(1, -1, 1, 1, 1)
    check(op, q.abs(), (k + ramp).half(), v)


@every_split_k_op
def test_field_cases(op):
    """Garbage in unused slots, small pages, and one query with grouped heads."""
    lengths = [32, 64, 96, 48]
    padded = cases.Masked(PADDED.from_seqlens([1] * 4, 128, lengths, device=DEVICE), 1, 4, 512)
    q, k, v, bias = inputs(padded, sized((8,), (1,)), head=sized(64, HEAD))
    out, _ = check(op, q, k, v, bias)
    assert torch.equal(out, attend(op, q, k.nan_to_num(0, 0), v.nan_to_num(0, 0), bias)[0])

    table = torch.randperm(32, device=DEVICE).int().view(4, 8)
    order = table.flatten().argsort()
    k, v = (x.unflatten(1, (32, 16))[:, order].flatten(1, 2) for x in (k, v))
    assert torch.equal(out, attend(op, q, k, v, bias.make_paged(table, 16, PAGED))[0])

    q, k, v, _ = inputs(batched(batch=3, keys=200), (2, 4), head=sized(128, HEAD))
    check(op, q, k.expand(-1, -1, -1, 4, -1), v.expand(-1, -1, -1, 4, -1))


@every_split_k_op
def test_a_visible_nan_is_not_hidden(op):
    q, k, v, _ = inputs(batched())
    k[0, LONG // 2, 0, 0, 3] = torch.nan
    out, _ = attend(op, q, k, v)
    assert out[0, :, 0].isnan().all() and out[0, :, 1].isfinite().all() and out[1].isfinite().all()


@every_split_k_op
def test_sequences_that_get_workers_of_their_own(op):
    lengths = sized([4000, 8100, 3900], [250, 130])
    check(op, *inputs(cases.padded(PADDED, [1] * len(lengths), lengths), heads=(1, 2)))


@every_split_k_op
def test_many_short_sequences(op):
    if op is fmha.triton_splitk.FwOp and not ON_GPU:
        pytest.skip("too slow for Triton's interpreter")
    lengths = torch.randint(0, sized(200, 20), (sized(700, 140),)).tolist()
    lengths[77] = LONG
    masked = cases.gappy(ab.BlockDiagonalGappyKeysMask, [1] * len(lengths), lengths)
    check(op, *inputs(masked, heads=(1, 1)))


@every_split_k_op
@pytest.mark.parametrize("layout", ["heads-first", "offset", "strided", "expanded"])
def test_strides(op, layout):
    q, k, v, _ = inputs(batched(queries=2))
    arrange = {
        "heads-first": lambda x: x.movedim(1, 3).contiguous().movedim(3, 1),
        "offset": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        "strided": lambda x: torch.stack([x, x], -1)[..., 0],
        "expanded": lambda x: x[:1].expand(2, -1, -1, HEADS[1], -1),
    }[layout]
    check(op, *map(arrange, (q, k, v)))


@every_split_k_op
@pytest.mark.parametrize(("kind", "splits"), [("bool", None), ("additive", 2)])
def test_tree_mask(op, kind, splits):
    q, k, v, _ = inputs(batched(queries=6))
    visible = torch.ones(6, LONG, dtype=torch.bool, device=DEVICE)
    visible[:, -6:] = torch.eye(6, dtype=torch.bool) | (torch.rand(6, 6) < 0.5).tril()
    visible[1, :-6] = visible[2] = False
    additive = randn(2, 1, HEADS[1], 6, LONG, dtype=q.dtype).masked_fill(~visible, -torch.inf)
    check(op.get_operator(splits), q, k, v, visible if kind == "bool" else additive)


@every_split_k_op
@pytest.mark.parametrize("splits", sized([1, 5, 128], [3]))
def test_forced_splits_give_the_same_bits_in_any_batch(op, splits):
    op, slot, heads = op.get_operator(splits), 2 * LONG, sized(HEADS, (1, 2))
    q, k, v, _ = inputs(batched(batch=1, queries=2), heads)
    alone = attend(op, q, k, v, PADDED.from_seqlens([2], LONG, [LONG], device=DEVICE))
    bias = PADDED.from_seqlens([16, 2, 1], slot, [slot, LONG, 3], device=DEVICE)
    all_q, all_k, all_v, _ = inputs(cases.Masked(None, 1, 19, 3 * slot), heads)
    all_q[:, 16:18], all_k[:, slot : slot + LONG], all_v[:, slot : slot + LONG] = q, k, v
    out, lse = attend(op, all_q, all_k, all_v, bias)
    assert torch.equal(out[:, 16:18], alone[0]) and torch.equal(lse[..., 16:18], alone[1])


@pytest.mark.gpu
@every_split_k_op
@pytest.mark.parametrize("paged", [False, True])
def test_a_graph_follows_lengths_updated_in_place(op, paged):
    build = cases.paged if paged else cases.padded
    masked = build(PAGED if paged else PADDED, [1, 2, 1], [LONG] * 3)
    q, k, v, bias = inputs(masked)
    attend(op, q, k, v, bias)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = fmha.memory_efficient_attention_partial(q, k, v, bias, op=op)
    for lengths in [0, 7, LONG], [LONG, 700, 1], [0, 0, 0], [LONG] * 3:
        bias.k_seqinfo.from_seqlens_padded_inplace(lengths)
        graph.replay()
        oracle.assert_accurate({"out": out, "lse": lse}, q, k, v, bias)


@pytest.mark.gpu
@every_split_k_op
def test_dependent_calls_repeat_bit_for_bit(op):
    """Each call reads the output of the one before, which may still be running as it starts."""
    q, k, v, bias = inputs(cases.paged(PAGED, [1, 2, 1], [32, 640, LONG]))

    def chain(wait):
        x = q
        for _ in range(20):
            x = fmha.memory_efficient_attention(x, k, v, bias, scale=20.0, op=op)
            wait()
        return x

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.gpu
@every_split_k_op
@pytest.mark.parametrize("sequences", [1, 5])
def test_lengths_written_by_the_kernel_just_before(op, sequences):
    """The native decoder plans from them while that kernel still runs, and must plan again."""
    q, k, v, _ = inputs(batched(batch=1, keys=10 * LONG), (1, 1))
    *tensors, bias = inputs(cases.padded(PADDED, [1] * sequences, [LONG] * sequences))
    words = v.view(torch.int32).fill_(LONG)  # Attention averages them, and so returns them.
    problem, first = (fmha.Inputs(*x).to_problem() for x in [(*tensors, bias), (q.zero_(), k, v)])
    mask, graph = problem.mask, torch.cuda.CUDAGraph()
    op.run(first, False)
    full, _ = op.run(
        problem._replace(mask=mask._replace(layout=mask.layout._replace(max_k=LONG))), False
    )
    with torch.cuda.graph(graph):
        lengths = op.run(first, False)[0].flatten().view(torch.int32)[:sequences]
        layout = mask.layout._replace(k_len=lengths, max_k=LONG)
        out, _ = op.run(problem._replace(mask=mask._replace(layout=layout)), False)
    for turn in range(20):
        graph.replay()
        assert torch.equal(out, full * (turn % 2 == 0))
        words ^= LONG


@pytest.mark.gpu
@every_split_k_op
@pytest.mark.parametrize("paged", [False, True])
def test_a_cache_of_over_two_billion_elements(op, paged):
    rows, used = 2**31 // (HEADS[0] * HEAD) + 4096, 2048
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB")
    q, k, _, _ = inputs(batched(batch=1, keys=used))
    cache = k.new_empty(1, rows, *k.shape[2:])
    cache[:, -used:] = k
    if paged:
        table = torch.arange(rows - used, rows, 16, device=DEVICE)[None] // 16
        bias = PAGED.from_seqlens([1], [used], table.int(), 16)
    else:
        bias = ab.BlockDiagonalGappyKeysMask.from_seqlens([1], [rows - used, rows], [used])
    out, lse = attend(op, q, cache, cache, bias)
    oracle.assert_accurate({"out": out, "lse": lse}, q, k, k)


def test_all_backends_are_under_test():
    pytest.importorskip("triton")
    names = {op.NAME for op in decoding.SPLIT_K_OPS}
    native = {"ck_splitKF", "ck_decoderF"} if torch.version.hip else {"decoderF"}
    assert names == {"triton_splitKF", *sized(native, ["wave64F", "wave32F"])}
