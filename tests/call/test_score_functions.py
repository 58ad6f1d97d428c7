"""``score_mod=`` on its way through a call: plans, autograd, compilers and transforms."""

import io

import oracle
import pytest
import torch
from cases import CAUSAL, DEVICE, HEAD, LAYOUTS, qkv, randn
from functions import Function

import fmha
from fmha._call import plans

PORTABLE_OPS = pytest.mark.parametrize("op", ["portable", "reference"])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(randn(2, 99, dtype=torch.float32))
        self.log_gain = torch.nn.Parameter(randn(2, dtype=torch.float32) / 4)
        self.cap = 3.0

    def forward(self, q, k, v):
        queries = q.shape[1]

        def score_mod(score, batch, head, query, key):
            capped = self.cap * torch.tanh(score / self.cap)
            return capped * self.log_gain.exp()[head] + self.table[head][key - query + queries]

        return fmha.memory_efficient_attention(q, k, v, CAUSAL, score_mod=score_mod)

    def judge(self, run, queries=20, is_trained=True):
        q, k, v = qkv(2, queries, queries + 7)
        cap, out = self.cap, run(q.requires_grad_(is_trained), k, v)
        function = Function(
            lambda s, b, h, i, j, table, log_gain: (
                cap * torch.tanh(s / cap) * log_gain.exp()[h] + table[h, j - i + queries]
            ),
            (self.table, self.log_gain),
        )
        leaves, grad_out = function.trained | ({"dq": q} if is_trained else {}), randn(*q.shape)
        results = dict(
            zip(leaves, torch.autograd.grad(out, [*leaves.values()], grad_out), strict=True)
        )
        oracle.assert_accurate(
            results | {"out": out}, q, k, v, CAUSAL, grad_out, score_mod=function
        )


def test_a_function_that_is_made_again_keeps_its_plan(monkeypatch):
    layer, other = Layer(), Layer()
    layer.judge(layer)
    monkeypatch.setattr(plans, "new_plan", None)
    other.judge(other)


def test_what_a_function_reads_is_read_in_every_call():
    layer = Layer()
    layer.judge(layer)
    layer.cap = 0.5
    layer.judge(layer, is_trained=False)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_it_compiles_as_one_graph(backend):
    torch.compiler.reset()
    layer = Layer()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    layer.judge(compiled, is_trained=False)
    for queries in 20, 23:
        layer.judge(compiled, queries)
    with torch.compiler.set_stance("fail_on_recompile"):
        layer.judge(compiled, 31)
    layer.cap = 0.5
    layer.judge(compiled)


def test_it_is_recomputed_by_checkpointing():
    layer = Layer()
    layer.judge(lambda *x: torch.utils.checkpoint.checkpoint(layer, *x, use_reentrant=False))


def test_checkpointing_notices_a_change_to_what_it_reads():
    layer, (q, k, v) = Layer(), qkv(2, 20, 27)
    out = torch.utils.checkpoint.checkpoint(layer, q.requires_grad_(), k, v, use_reentrant=False)
    layer.table.detach().add_(1)
    with pytest.raises(RuntimeError, match="score_mod of fmha's attention changed"):
        out.sum().backward()


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it cannot break a graph beside a Request")
def test_a_function_that_dynamo_cannot_follow_runs_outside_the_graph():
    torch.compiler.reset()
    (q, k, v), grad = qkv(2, 9, 11), randn(2, 9, 2, HEAD)
    table = randn(11, dtype=torch.float32).requires_grad_()
    function = Function(torch.compiler.disable(lambda s, b, h, i, j, x: s + x[j]), (table,))
    attend = torch.compile(fmha.memory_efficient_attention, backend="aot_eager")
    out = attend(q, k, v, score_mod=function)
    results = {"out": out, "dcaptured0": torch.autograd.grad(out, table, grad)[0]}
    oracle.assert_accurate(results, q, k, v, None, grad, score_mod=function)
    with pytest.raises(ValueError, match="score_mod branches"):
        attend(q, k, v, score_mod=lambda s, b, h, i, j: s if i > j else -s)


def test_an_exported_program_stores_it():
    layer, inputs, file = Layer(), qkv(2, 20, 27), io.BytesIO()
    torch.export.save(torch.export.export(layer, inputs), file)
    file.seek(0)
    program = torch.export.load(file)
    assert torch.equal(program.module()(*inputs), layer(*inputs))
    plain = program.run_decompositions(fmha.decompositions())
    assert "fmha" not in str(plain.graph)
    torch.testing.assert_close(plain.module()(*inputs), layer(*inputs), atol=4e-3, rtol=4e-3)


def test_vmap_keeps_the_batch_index_and_maps_captured_tensors():
    q, k, v = qkv(2, 9, 11)
    terms = randn(3, 2, 11, dtype=torch.float32)

    def loss(term):
        def score_mod(score, batch, head, query, key):
            return score + term[batch, key]

        return fmha.memory_efficient_attention(q, k, v, score_mod=score_mod).float().square().sum()

    expected = [torch.autograd.grad(loss(x), x)[0] for x in terms.clone().requires_grad_()]
    found = torch.vmap(torch.func.grad(loss))(terms)
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-3, rtol=1e-3)


@PORTABLE_OPS
@pytest.mark.parametrize("is_packed", [False, True])
def test_first_and_second_derivatives(op, is_packed):
    bias = fmha.BlockDiagonalMask.from_seqlens([1, 2], device=DEVICE) if is_packed else CAUSAL
    inputs = *qkv(1, 3, 3, head=2, dtype=torch.float64), randn(2, 5, dtype=torch.float64)

    def attend(q, k, v, table):
        def score_mod(s, b, h, i, j):
            return torch.atan(s * table[h, j - i]) + table[h, 0].sin() * j

        return fmha.memory_efficient_attention(q, k, v, bias, softcap=2, score_mod=score_mod, op=op)

    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)
    assert torch.autograd.gradgradcheck(attend, inputs, fast_mode=True, nondet_tol=1e-12)


def test_the_manual_backward_takes_it():
    (q, k, v), function = qkv(2, 9, 11), Function(lambda s, b, h, i, j: s.tanh() + j % 3)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, score_mod=function)
    grad = randn(*q.shape)
    found = fmha.memory_efficient_attention_backward(grad, out, lse, q, k, v, score_mod=function)
    results = dict(zip(("dq", "dk", "dv"), found, strict=True))
    oracle.assert_accurate(results, q, k, v, None, grad, score_mod=function)


def test_a_chunk_with_alibi_keeps_its_own_positions():
    q, k, v, bias = LAYOUTS["packed"]().inputs()
    options = {"score_mod": lambda s, b, h, i, j: s + j % 3, "alibi_slopes": randn(2) * 0}
    out, _ = fmha.memory_efficient_attention_partial(q, k, v, bias, keys_after=4, **options)
    oracle.assert_accurate({"out": out}, q, k, v, bias, **options)


@pytest.mark.parametrize(
    ("score_mod", "error", "words"),
    [
        (torch.zeros(3), TypeError, "must be a function .* not Tensor"),
        (lambda s, b, h, i, j: s + randn(1)[h], ValueError, "with head, and the call has 2 heads"),
        (lambda s, b, h, i, j: s + randn(9)[j], ValueError, "with key, and the call has 11 keys"),
    ],
)
def test_bad_functions(score_mod, error, words):
    with pytest.raises(error, match=f"score_mod .*{words}"):
        fmha.memory_efficient_attention(*qkv(2, 9, 11), score_mod=score_mod)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_largest_scores_in_training(backend):
    attend = fmha.attention_with_max_scores
    attend = torch.compile(attend, fullgraph=True, backend=backend) if backend else attend
    q, k, v = qkv(2, 20, 27, (2, 3))
    out, largest = attend(q.requires_grad_(), k, v, CAUSAL)
    assert not largest.requires_grad
    scores, added = oracle.scores_and_terms(q.double(), k.double(), CAUSAL)
    torch.testing.assert_close(largest, (scores + added).amax((0, -2, -1)).float())
    largest.zero_()
    out.backward(grad := randn(*q.shape))
    oracle.assert_accurate({"out": out, "dq": q.grad}, q, k, v, CAUSAL, grad)


def test_the_largest_scores_of_mapped_keys():
    q, k, v = qkv(2, 9, 11)
    found = torch.vmap(lambda k: fmha.attention_with_max_scores(q, k, v)[1])(torch.stack([k, -k]))
    torch.testing.assert_close(found[1], fmha.attention_with_max_scores(q, -k, v)[1])


def test_a_function_that_changes_nothing_is_dropped():
    assert "score function" not in str(fmha.explain(*qkv(2, 9, 11), score_mod=lambda s, *_: s))
