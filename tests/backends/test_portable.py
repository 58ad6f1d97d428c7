"""Each path through the portable backend, with tiles small enough that every mask crosses them."""

import cases
import oracle
import pytest
import torch
from cases import CAUSAL, LAYOUTS, MASKS, check, qkv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import fmha
from fmha import attn_bias as ab
from fmha._api.measure import peak_bytes
from fmha._spec import dropout
from fmha._spec.problem import BackwardInputs
from fmha.attn_bias._lowering import lower
from fmha.backends.portable import _fused, _layout, _pieces, _tiled, _whole

PORTABLE = (fmha.portable.FwOp, fmha.portable.BwOp)


@pytest.fixture(params=["fused", "tiled", "padded"])
def path(request, monkeypatch):
    """Padded is the path of a GPU that must not wait for the lengths."""
    monkeypatch.setattr(_fused, "_STRIP_ROWS", cases.sized(100, 24))
    monkeypatch.setattr(_fused, "_SPARSE_STRIP_ROWS", cases.sized(64, 16))
    monkeypatch.setattr(_pieces, "_FEWEST_SCORES", 2**9)
    monkeypatch.setattr(_tiled, "_CPU_BUDGET", _tiled._Budget(2**13, cases.sized(96, 16)))
    monkeypatch.setattr(_layout, "_avoids_host", lambda *_: request.param == "padded")
    monkeypatch.setattr(_whole, "_MOST_MASKED_KEYS", 0)
    if request.param != "fused":
        monkeypatch.setattr(_fused, "takes", lambda batch: False)


def on_cpu(inputs):
    return [None if x is None else x.to("cpu") for x in inputs]


@pytest.mark.parametrize("name", MASKS)
def test_bias_class(path, name):
    check(PORTABLE, *on_cpu(MASKS[name]().inputs(heads=(2, 2), dtype=torch.float32)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("broadcast", [False, True])
@pytest.mark.parametrize("p", [0.0, 0.3])
def test_every_mask_part_at_once_agrees_with_the_reference(path, layout, broadcast, p):
    inputs = on_cpu(LAYOUTS[layout]().inputs(heads=(2, 2), dtype=torch.float64))
    problem = fmha.Inputs(*inputs, p=p).to_problem()
    queries, keys = problem.q.shape[1], problem.k.shape[1]
    bias = torch.randn((1, 2, 1, 1, keys) if broadcast else (1, 1, 2, queries, keys)).double()
    mask = problem.mask._replace(dense=torch.rand(1, 1, 1, queries, keys) < 0.7, bias=bias)
    ranges = cases.scattered_ranges(1, 2, 1, queries, 2, keys=keys).to("cpu")
    mask = mask._replace(ranges=lower(ranges, *inputs[:2]).ranges)
    if broadcast:
        tiles = ab.TileMask.from_dense(cases.patchwork(1, 1, 2, queries, keys).cpu())
        mask = mask._replace(dense=None, tiles=lower(tiles, *inputs[:2]).tiles)
    sequences = mask.layout.num_sequences if mask.layout else len(problem.q)
    slopes = torch.rand(sequences, 2, 2) / 9 if p else None
    problem = problem._replace(mask=mask, seed=dropout.draw_seed(bias.device), alibi_slopes=slopes)

    out, lse = fmha.reference.FwOp.run(problem, True)
    torch.testing.assert_close(fmha.portable.FwOp.run(problem, True), (out, lse))
    for grad_lse, needs_bias_grad in (None, False), (torch.randn_like(lse), True):
        saved = BackwardInputs(out, lse, torch.randn_like(out), grad_lse, needs_bias_grad)
        expected = fmha.reference.BwOp.run(problem, saved)
        torch.testing.assert_close(fmha.portable.BwOp.run(problem, saved), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_error_does_not_grow_over_a_long_sequence(dtype):
    check(PORTABLE, *on_cpu(qkv(1, 2100, 2100, (1,), dtype=dtype)), CAUSAL)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return result


def forward_and_backward(inputs):
    problem = inputs.to_problem()
    with torch.no_grad():
        out, lse = fmha.portable.FwOp.run(problem, True)
        fmha.portable.BwOp.run(
            problem, BackwardInputs(out, lse, out, None, problem.mask.needs_gradient)
        )


@pytest.mark.parametrize("value_head", [8, 16], ids=["fused", "tiled"])
def test_no_tensor_is_quadratic_in_length(value_head):
    q, k, v = on_cpu(qkv(1, 4000, 4096, (1,), 8, value_head, torch.float32))
    with LargestTensor() as largest:
        forward_and_backward(fmha.Inputs(q, k, v, ab.LowerTriangularFromBottomRightMask()))
    assert 4096 * 8 < largest.elements < 4000 * 4096 / 16


@pytest.mark.parametrize("kind", ["ranges", "tiles", "bias"])
def test_no_tensor_outgrows_a_compact_mask_or_a_shared_bias(kind):
    count, rows = (16, 1024) if kind == "bias" else (1, 4096)
    q, k, v = on_cpu(qkv(count, rows, rows, (1,), 8, 8, torch.float32))
    if kind == "bias":
        bias = torch.randn(rows, rows, requires_grad=True)
    elif kind == "ranges":
        bias = ab.KeyRangeMask.prefix_lm(rows, 100, device="cpu")
    else:
        bias = ab.TileMask.from_dense(torch.rand(rows, rows) < 0.5)
    with LargestTensor() as largest:
        forward_and_backward(fmha.Inputs(q, k, v, bias))
    assert largest.elements <= count * rows * rows / 8


@pytest.mark.parametrize("p", [0.0, 0.1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_explain_bounds_the_workspace(dtype, p):
    q, k, v = (x.requires_grad_() for x in on_cpu(qkv(1, 1024, 1024, (2,), 64, 32, dtype)))

    def step():
        out = fmha.memory_efficient_attention(q, k, v, p=p)
        torch.autograd.grad(out, (q, k, v), out)

    workspace = peak_bytes(step, q.device) - 2 * (q.nbytes + v.nbytes)
    assert workspace <= fmha.explain(q, k, v, p=p).workspace_bytes <= 2 * workspace


@pytest.mark.parametrize("kind", ["window", "packed", "dense", "tiles", "ranges", "padding"])
def test_masked_tiles_are_skipped(kind):
    inputs = on_cpu(qkv(1, 2048, 2048, (1, 2), 8, 16, torch.float32))
    scattered = (torch.rand(1, 1, 2, 16, 16) < 0.09).repeat_interleave(128, 3)
    scattered = scattered.repeat_interleave(128, 4)
    packed = ab.BlockDiagonalMask.from_seqlens([100, 156] * 8)
    bias = {
        "window": ab.LowerTriangularFromBottomRightLocalAttentionMask(64),
        "packed": packed,
        "dense": scattered,
        "tiles": ab.TileMask.from_dense(scattered),
        "ranges": ab.KeyRangeMask.shared_prefix(64, [64] * 31, device="cpu"),
        "padding": torch.rand(2048) < 0.1,
    }

    def work(bias):
        with FlopCounterMode(display=False) as counter:
            forward_and_backward(fmha.Inputs(*inputs, bias))
        return counter.get_total_flops()

    assert 0 < work(bias[kind]) < work(None) / 8


@pytest.mark.parametrize("layout", LAYOUTS)
def test_off_the_cpu_it_can_run_without_reading_a_tensor(layout):
    q, k, v, bias = (x.to("meta") for x in LAYOUTS[layout]().inputs())
    out, _ = fmha.portable.FwOp.run(fmha.Inputs(q, k, v, bias).to_problem(), False)
    assert out.is_meta and out.numel() == q.numel()


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_lengths():
    q, k, v = qkv(1, 300, 300)
    bias = ab.BlockDiagonalCausalMask.from_seqlens([200, 99, 1])
    fmha.memory_efficient_attention(q, k, v, bias, op=PORTABLE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fmha.memory_efficient_attention(q, k, v, bias, op=PORTABLE)
    bias.q_seqinfo.from_seqlens_inplace([0, 130, 170])
    graph.replay()
    oracle.assert_accurate({"out": out}, q, k, v, bias)


@pytest.mark.parametrize("keys", [_whole._MOST_MASKED_KEYS, _whole._MOST_MASKED_KEYS + 1])
def test_a_row_without_keys_in_one_call_and_in_strips(keys):
    q, k, v = (torch.randn(1, length, 2, 16) for length in (20, keys, keys))
    visible = torch.ones(1, 1, 20, keys, dtype=torch.bool)
    visible[:, :, 5] = False
    out, lse = fmha.memory_efficient_attention_partial(q, k, v, visible, op="portable")
    scores = torch.einsum("bmhk,bnhk->bhmn", q.double(), k.double()) / 4
    expected = scores.masked_fill(~visible, -torch.inf).logsumexp(-1)
    torch.testing.assert_close(lse, expected.float())
    assert not out[:, 5].any()
