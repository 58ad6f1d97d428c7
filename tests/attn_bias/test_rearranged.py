"""Neighbourhoods and scattered keys, whose calls move their rows, against their plain masks."""

import io
import math

import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, check, qkv, randn
from torch.utils import _pytree
from torch.utils.checkpoint import checkpoint

import fmha
from fmha import attn_bias as ab
from fmha._call import planning, rearranged
from fmha._spec.mask import MaskSpec
from fmha._spec.target import parse_target
from fmha._tiles import rows
from fmha.attn_bias import NeighborhoodMask, _bricks
from fmha.backends.cutlass._machine import Machine
from fmha.backends.cutlass._sm90.backward import divide
from fmha.backends.cutlass._sm90.variants import Variant
from fmha.native import _triton_support

attend = fmha.memory_efficient_attention
DEFAULT = None, None
TAKE = rows.take


@pytest.fixture
def moves(monkeypatch):
    """Makes every call count as long, and lists the moves."""
    made, take = [], rows.take
    monkeypatch.setattr(rearranged, "_is_long", lambda *_: True)
    monkeypatch.setattr(rearranged, "_LEAST_QUERIES_A_KEY", 0)
    monkeypatch.setattr(rearranged, "_LEAST_WORK_SAVED_BY_BRICKS", 1)
    monkeypatch.setattr(_bricks, "_COPYING", -99.0)
    monkeypatch.setattr(rows, "take", lambda *given: made.append(take(*given)) or made[-1])
    return made


def by_definition(grid, window, dilation, causal):
    visible = torch.ones(1, 1, dtype=torch.int8)
    for length, size, step, is_causal in zip(grid, window, dilation, causal, strict=True):
        own = torch.zeros(length, length, dtype=torch.int8)
        for i in range(length):
            line = list(range(i % step, length, step))
            start = min(max(i // step - size // 2, 0), len(line) - size)
            own[i, line[: i // step + 1][-size:] if is_causal else line[start : start + size]] = 1
        visible = torch.kron(visible, own)
    return visible.bool().to(DEVICE)


GRIDS = [
    ((150,), (8,), (3,), (False,)),
    ((13, 22), (4, 7), (1, 1), (False, False)),
    ((9, 20), (3, 20), (2, 1), (True, False)),
    ((5, 7, 9), (2, 3, 4), (1, 2, 2), (True, False, False)),
]


@pytest.mark.parametrize(("grid", "window", "dilation", "causal"), GRIDS, ids=str)
def test_a_neighborhood(moves, grid, window, dilation, causal):
    mask = NeighborhoodMask(grid, window, dilation=dilation, causal=causal, device=DEVICE)
    assert torch.equal(mask.to_dense(), by_definition(grid, window, dilation, causal))
    tokens, sinks = math.prod(grid), randn(4, dtype=torch.float32).requires_grad_()
    heads = [(), (4,), (2, 2)][len(grid) - 1]
    options = {"softcap": 5.0, "sinks": sinks} if heads else {}
    check(DEFAULT, *qkv(2, tokens, tokens, heads), mask, through_lse=True, **options)
    assert len(moves) == 6


def test_an_even_window_has_more_keys_before_the_query():
    assert NeighborhoodMask(9, 4).to_dense()[[0, 4, 8]].nonzero()[:, 1].view(3, 4).tolist() == [
        [0, 1, 2, 3],
        [2, 3, 4, 5],
        [5, 6, 7, 8],
    ]


def test_bricks_are_used_where_they_save_tiles():
    axes = [_bricks.Axis(n, w, 1, False) for n, w in zip((16, 32, 48), (8, 16, 16), strict=True)]
    assert _bricks.best_cutting(axes).cost < 192 * 42
    assert NeighborhoodMask((4, 1024), (1, 64))._saved_keys == 0
    assert NeighborhoodMask(4096, 512)._in_bricks is None


def test_what_sees_positions_keeps_the_raster_order(moves):
    mask = NeighborhoodMask((9, 16), 3, device=DEVICE)
    inputs = qkv(1, 144, 144, dtype=torch.float32)
    for options in (
        {"p": 0.3},
        {"alibi_slopes": torch.rand(2, device=DEVICE)},
        {"score_mod": lambda s, b, h, q, k: s + (q - k) / 9},
    ):
        found = []
        for each in mask, mask.to_dense():
            torch.manual_seed(1)
            found.append(attend(*inputs, each, **options, op="portable"))
        torch.testing.assert_close(*found)
    check(DEFAULT, *qkv(1, 144, 144), ab.MaskedBias(mask, randn(144, 144).requires_grad_()))
    largest = [
        fmha.attention_with_max_scores(*inputs, x, by_query=True) for x in (mask, mask.to_dense())
    ]
    torch.testing.assert_close(*largest)
    assert not moves


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (((2, 2, 2, 2), 1), "1 to 3 sizes"),
        (((4, 4), (3,)), "one for each of the 2 axes"),
        (((4, 4), 5), "window is 5"),
        (((4, 0), 1), "grid is 0"),
        (((4, 4.0), 1), "must be an integer"),
        (((2**12, 2**12), 1), "at most"),
    ],
)
def test_bad_neighborhoods(arguments, words):
    with pytest.raises(ValueError, match=words):
        NeighborhoodMask(*arguments)


def test_a_neighborhood_is_stored_and_must_fit(moves):
    mask, inputs, file = NeighborhoodMask((9, 16), 3, device=DEVICE), qkv(1, 144, 144), io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    for copy in torch.load(file), _pytree.tree_map(torch.clone, mask), mask.to("cpu").to(DEVICE):
        assert repr(copy) == "NeighborhoodMask(grid=(9, 16), window=(3, 3))"
        oracle.assert_accurate({"out": attend(*inputs, copy)}, *inputs, mask)
    assert len(moves) == 9
    with pytest.raises(ValueError, match="does not broadcast"):
        attend(*qkv(1, 140, 140), mask)


def chosen(*leading, keys=150, base=CAUSAL, bias_leading=None):
    mask = torch.rand(*leading, 1, keys, device=DEVICE) < 0.3
    bias = randn(*(bias_leading or leading), 1, keys).requires_grad_()
    return ab.MaskedBias(mask, bias, base=base)


BASES = [
    None,
    CAUSAL,
    ab.LowerTriangularFromBottomRightMask(),
    ab.LocalAttentionFromBottomRightMask(20, 5),
]


@pytest.mark.parametrize("base", BASES, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("queries", [70, 200])
def test_scattered_keys_under_each_band(moves, base, queries):
    inputs, bias = qkv(2, queries, 150, (2, 2)), chosen(2, 2, 1, base=base)
    bias.mask[0, 0], bias.mask[1, 1] = False, True
    check(DEFAULT, *inputs, bias, through_lse=True)
    assert len(moves) == 2


@pytest.mark.parametrize(
    ("heads", "leading", "bias_leading"),
    [
        ((), (2,), (1,)),
        ((3,), (1, 3), (2, 1)),
        ((3,), (2, 1), (1, 3)),
        ((2, 2), (2, 2, 2), (1, 2, 1)),
        ((2, 2), (1, 2, 1), (2, 2, 2)),
        ((2, 2), (1, 1, 2), (1, 1, 1)),
    ],
    ids=str,
)
def test_scattered_keys_broadcast(moves, heads, leading, bias_leading):
    check(DEFAULT, *qkv(2, 70, 150, heads), chosen(*leading, bias_leading=bias_leading))
    assert moves


def test_nothing_under_a_hidden_key_reaches_the_products(moves):
    (q, k, v), bias = qkv(1, 150, 150), chosen(1, 2)
    expected, hidden = attend(q, k, v, bias), ~bias.mask[:, :, 0].mT
    k[hidden], v[hidden], bias.bias.data[~bias.mask] = torch.nan, torch.inf, torch.nan
    assert torch.equal(attend(q, k, v, bias), expected)


def test_a_backward_over_compacted_keys_is_split(moves, monkeypatch):
    problems, examine = [], planning.examine
    monkeypatch.setattr(
        planning, "examine", lambda *x: problems.append(examine(*x)) or problems[-1]
    )
    inputs, bias = [x.requires_grad_() for x in qkv(1, 600, 600, (2, 2))], chosen(1, 2, 1, keys=600)
    out = attend(*inputs, bias)
    found = torch.autograd.grad(out, [*inputs, bias.bias], grad := randn(*out.shape))
    results = dict(zip(("out", "dq", "dk", "dv", "dbias"), (out, *found), strict=True))
    oracle.assert_accurate(results, *inputs, bias, grad)
    assert len(problems) == 2 and all(
        question.problem.has_compacted_keys for _, question in problems
    )

    q = torch.empty(1, 16384, 8, 128, dtype=torch.bfloat16, device="meta")
    problem = fmha.Inputs(q, q, q).to_problem()
    variant, machine = Variant.serving(q.dtype, 128, 128, False), Machine.of(parse_target("h100"))
    assert divide(problem._replace(has_compacted_keys=True), variant, machine).splits > 3


def test_the_shapes_decide():
    def compacts(length, leading=(1, 8, 1), base=CAUSAL):
        with torch._subclasses.FakeTensorMode():
            q = torch.empty(1, length, 8, 2, 128, device="cuda", dtype=torch.bfloat16)
            k = torch.empty(1, length, 8, 1, 128, device="cuda", dtype=torch.bfloat16)
            mask = torch.empty(*leading, 1, length, device="cuda", dtype=torch.bool)
            bias = ab.MaskedBias(mask, base=base)
            spec = MaskSpec(band=base._band(), dense=mask)
            return rearranged._is_long(q, k, bias) and rearranged._compaction_pays(q, k, spec)

    assert compacts(16384) and compacts(65536, (1, 1, 1))
    assert not compacts(4096) and not compacts(16384, (1, 1, 1))
    assert not compacts(16384, base=ab.LocalAttentionFromBottomRightMask(512, 0))
    assert rearranged._takes_any_mask("cutlass") and not rearranged._takes_any_mask("triton_splitk")


def both_kinds():
    return NeighborhoodMask((9, 16), 3, device=DEVICE), chosen(1, 2, 1, keys=144)


def plain(bias):
    """The same mask in a form that is never rearranged."""
    return ab.MaskedBias(base=bias)


@pytest.mark.parametrize("is_observed", [False, True])
def test_an_expanded_key_is_moved_once(moves, is_observed):
    q, k, v = (x.requires_grad_() for x in qkv(1, 144, 144, (2, 3)))

    def gradients(bias):
        wide = [x.expand(q.shape) for x in (k, v)]
        return torch.autograd.grad(
            attend(q, *wide, bias).square().sum(), wide if is_observed else (k, v)
        )

    for bias in both_kinds():
        moves.clear()
        torch.testing.assert_close(gradients(bias), gradients(plain(bias)), atol=2e-2, rtol=2e-2)
        of_one_head = [x for made in moves for x in made if x.shape[3:] == k.shape[3:]]
        assert len(of_one_head) == (2 if is_observed else 4)


def test_transforms_and_second_derivatives(moves):
    q, k, v = qkv(1, 144, 144, (2, 2), dtype=torch.float64)

    def results(bias):
        def loss(k):
            return attend(q, k, v, bias, op="portable").square().sum()

        leaf = k.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        second = torch.autograd.grad(first.square().sum(), leaf)
        saved = torch.autograd.grad(checkpoint(loss, leaf, use_reentrant=False), leaf)
        return second, saved, torch.vmap(torch.func.grad(loss))(torch.stack([k, -k]))

    for bias in both_kinds():
        torch.testing.assert_close(results(bias), results(plain(bias)))


def test_a_changed_mask_is_noticed_under_checkpointing(moves):
    (q, k, v), bias = qkv(1, 150, 150), chosen(1, 2)
    out = checkpoint(attend, q.requires_grad_(), k, v, bias, use_reentrant=False)
    bias.mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


def test_compiled(moves, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setattr(rows, "take", TAKE)
    q, k, _ = (x.requires_grad_() for x in qkv(1, 144, 144, (2, 2)))
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for bias in both_kinds():
        leaves = [q, k, *[x for x in _pytree.tree_leaves(bias) if x.requires_grad]]
        outs = [
            run(q, k, k, bias)
            for run in (torch.compile(attend, fullgraph=True, backend=backend), attend)
        ]
        found, wanted = ([x, *torch.autograd.grad(x.square().sum(), leaves)] for x in outs)
        torch.testing.assert_close(found, wanted, atol=2e-2, rtol=2e-2)
    assert len(graphs) == 2 and all("index_select" in x for x in graphs)


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_mask(moves):
    inputs, bias, graph = qkv(1, 150, 150), chosen(1, 2), torch.cuda.CUDAGraph()
    with torch.no_grad():
        attend(*inputs, bias)
        with torch.cuda.graph(graph):
            out = attend(*inputs, bias)
        bias.mask.logical_not_()
        graph.replay()
        assert torch.equal(out, attend(*inputs, bias))


def in_both_ways(monkeypatch, function, *arguments):
    pytest.importorskip("triton")
    for has_kernels in False, True:
        monkeypatch.setattr(_triton_support, "has_kernels", lambda _, x=has_kernels: x)
        yield function(*arguments)


def test_the_kernel_that_compacts(monkeypatch):
    mask = (torch.rand(2, 1, 2, 4600, device=DEVICE) < 0.3)[..., ::2]
    for band in (9, -9, 2300), (2500, -2500, 0), (2500, -230, -190), (70, 2200, 2**30):
        found, wanted = in_both_ways(monkeypatch, rows.compact, mask, *band)
        assert all(map(torch.equal, found, wanted))


def test_the_kernel_that_moves(monkeypatch):
    wide = randn(2, 2, 2, 40, 136).permute(0, 3, 1, 2, 4)
    tensors = [wide, wide[:, :, :, :1, 3:8], wide[..., ::2].double(), wide[:, :, :1], wide[..., :1]]
    for leading in (1, 1, 1), (2, 1, 2):
        index = torch.randint(-1, 40, (*leading, 50), dtype=torch.int32, device=DEVICE)
        found, wanted = in_both_ways(monkeypatch, rows.take, tensors, index, [2, 2, 1, 2, 2])
        for x, y in zip(found, wanted, strict=True):
            assert torch.equal(x, y) and x.stride()[1] == y.stride()[1]
