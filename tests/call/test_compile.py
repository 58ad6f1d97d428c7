"""torch.compile and torch.export."""

import functools

import cases
import oracle
import pytest
import torch
from framework import DEVICE, DTYPE, ApplyFwOp, attention, check, tensors
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import fmha
from fmha._call.describe import describe
from fmha._call.schema import to_arguments
from fmha._ops.xformers.rebuild import rebuild_bias
from fmha.attn_bias._lowering import lower


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def packed(lengths):
    return fmha.BlockDiagonalMask.from_seqlens(lengths, device=DEVICE).make_causal()


BIASES = {
    "none": lambda: None,
    "causal": fmha.LowerTriangularMask,
    "window": lambda: fmha.attn_bias.LocalAttentionFromBottomRightMask(5, 2),
    "tensor": lambda: torch.randn(1, 1, 24, 24, device=DEVICE, dtype=DTYPE, requires_grad=True),
    "bool": lambda: torch.rand(24, 24, device=DEVICE) < 0.5,
    "packed": lambda: packed([10, 14]),
}


@pytest.mark.parametrize("bias", BIASES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph(bias, dynamic):
    function = compiled(lambda *x: attention(*x, scale=0.2), dynamic=dynamic)
    check(function, *tensors(batch=1), BIASES[bias](), scale=0.2)


def test_inductor():
    def block(q, k, v, bias):
        k, v = k.expand_as(q), v.expand_as(q)
        return attention(q.transpose(0, 1).contiguous().transpose(0, 1), k, v, bias)

    inputs = tensors(heads=(2, 2), kv_heads=(2, 1))
    check(compiled(block, "inductor"), *inputs, fmha.LowerTriangularMask())


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)])
def test_expanded_inputs_and_every_rank(heads):
    q, k, v = tensors(heads=heads, kv_heads=(*heads[:-1], 1)[: len(heads)])
    function = compiled(attention)
    check(lambda q, k, v, bias: function(q, k.expand_as(q), v.expand_as(q), bias), q, k, v)
    torch.compiler.reset()  # Dynamo has no guard on whether an input is a leaf.
    check(function, q, *(x.detach().expand_as(q).requires_grad_() for x in (k, v)))


def test_new_document_lengths_do_not_recompile():
    counter = CompileCounterWithBackend("aot_eager")
    function = compiled(attention, counter)
    for lengths in ([10, 14], [24], [1, 20, 3], [1] * 24):
        check(function, *tensors(batch=1), packed(lengths))
    assert counter.frame_count == 1


def test_dynamic_shapes_do_not_recompile():
    function, causal = compiled(attention, dynamic=True), fmha.LowerTriangularMask()
    check(function, *tensors(batch=3, rows=17, keys=40), causal)
    with torch.compiler.set_stance("fail_on_recompile"):
        for batch, rows, keys in ((4, 130, 9), (5, 33, 33)):
            check(function, *tensors(batch=batch, rows=rows, keys=keys), causal)


@pytest.mark.parametrize("op", [(fmha.reference.FwOp, None), fmha.reference, "reference"])
def test_a_named_op_runs(op):
    with fmha.record() as report:
        check(compiled(lambda *x: attention(*x, op=op)), *tensors())
    assert [entry.decision.forward for entry in report] == [fmha.reference.FwOp]


def test_force_and_record_reach_a_graph_that_is_already_compiled():
    function, inputs = compiled(attention), tensors()
    function(*inputs)
    with fmha.record() as report:
        with fmha.force("reference"):
            function(*inputs)
        function(*inputs)
    assert [x.decision.forward is fmha.reference.FwOp for x in report] == [True, False]


def test_an_op_in_xformers_style():
    function = compiled(lambda *x: attention(*x, op=(ApplyFwOp, None)))
    check(function, *tensors(batch=1), packed([10, 14]))


@pytest.mark.parametrize("name", cases.MASKS)
def test_every_bias_can_be_rebuilt_for_such_an_op(name):
    q, k, v, bias = cases.MASKS[name]().inputs()
    rebuilt = rebuild_bias(lower(bias, q, k), q.ndim, k.shape[1], q.shape[1])
    if name == "NeighborhoodMask":  # Tiles, and on a large grid the band that holds them.
        assert type(rebuilt) in (fmha.attn_bias.TileMask, fmha.attn_bias.MaskedBias)
    else:
        assert type(rebuilt) is type(bias)
    assert torch.equal(*(attention(q, k, v, x, op="reference") for x in (bias, rebuilt)))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_dropout_follows_eager(checkpointed):
    def block(q, k, v):
        return attention(q, k, v, p=0.3) - attention(q, k, v, p=0.3)

    inputs, results = tensors(), []
    wrapped = (lambda *x: checkpoint(block, *x, use_reentrant=False)) if checkpointed else block
    # On a GPU, torch would give each random operator that it repeats a generator of its own.
    with torch._functorch.config.patch(graphsafe_rng_functionalization=False):
        for function in (block, compiled(wrapped)):
            torch.manual_seed(1)
            out = function(*inputs)
            results.append((out, torch.autograd.grad(out.sum(), inputs)))
    assert results[1][0].any()
    torch.testing.assert_close(*results)

    # The output is linear in the value, so this holds only if the backward drops the same scores.
    torch.compiler.reset()
    out = compiled(wrapped)(*inputs)
    (dv,) = torch.autograd.grad(out, inputs[2], out.detach())
    torch.testing.assert_close(
        (dv.float() * inputs[2]).sum(), out.float().square().sum(), atol=0, rtol=2e-3
    )


def test_autocast():
    dtype = torch.float16 if DEVICE.type == "cuda" else torch.bfloat16
    inputs, results = tensors(dtype=torch.float32), []
    for function in (attention, compiled(attention)):
        with torch.autocast(DEVICE.type, dtype):
            out = function(*inputs)
        results.append((out, torch.autograd.grad(out.sum(), inputs)))
    assert results[1][0].dtype == dtype
    torch.testing.assert_close(*results)


def test_partial_and_merge():
    def chunked(q, k, v, _):
        chunks = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
        parts = [fmha.memory_efficient_attention_partial(q, *chunk) for chunk in chunks]
        return fmha.merge_attentions(*zip(*parts, strict=True), output_dtype=q.dtype)[0]

    check(compiled(chunked), *tensors())


@pytest.mark.parametrize("dynamic", [False, True])
def test_manual_backward(dynamic):
    def step(q, k, v, bias, grad):
        out, lse = fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias)
        return fmha.memory_efficient_attention_backward(grad, out, lse, q, k, v, bias)

    q, k, v = tensors(batch=1, heads=(2, 3), kv_heads=(2, 1), grad=False)
    inputs = q, k, v, packed([10, 14]), torch.randn_like(q)
    gradients = compiled(step, dynamic=dynamic)(*inputs)
    oracle.assert_accurate(dict(zip(("dq", "dk", "dv"), gradients, strict=True)), *inputs)


def test_a_bad_shape_is_named_while_tracing():
    with pytest.raises(Exception, match="Grouped heads need rank 5"):
        compiled(attention)(*tensors(heads=(4,), kv_heads=(2,)))


def test_inference_vmap_and_unbind():
    def block(x):
        return torch.vmap(fmha.memory_efficient_attention_forward)(*fmha.unbind(x, 3))

    x = torch.randn(3, 2, 24, 3, 2, 64, device=DEVICE, dtype=DTYPE)
    torch.testing.assert_close(compiled(block)(x), block(x))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Block(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, fmha.LowerTriangularMask())

    shapes = [{1: torch.export.Dim("rows")}] * 3
    example = tuple(tensors(grad=False))
    program = torch.export.export(Block(), example, dynamic_shapes=shapes, strict=strict)
    inputs = tensors(rows=37, grad=False)
    torch.testing.assert_close(program.module()(*inputs), Block()(*inputs))


def test_the_operator_keeps_torchs_rules():
    q, k, v = tensors()
    call = describe(q, k, v, BIASES["tensor"](), 0.0, None, None, None, None, True, lowers=True)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    results = torch.library.opcheck(
        torch.ops.fmha.attention.default, tuple(to_arguments(*call)), test_utils=checks
    )
    assert set(results.values()) == {"SUCCESS"}


TRANSFORMS = {
    "grad": lambda loss: torch.func.grad(loss, (0, 1, 2, 3)),
    "grad-of-vmap": lambda loss: torch.func.grad(
        lambda *x: _by_entry(loss, *x).sum(), (0, 1, 2, 3)
    ),
    "vmap-of-grad": lambda loss: functools.partial(_by_entry, torch.func.grad(loss, (0, 1, 2, 3))),
}


def _by_entry(function, q, k, v, bias):
    return torch.vmap(function, (0, 0, 0, None))(q[:, None], k[:, None], v[:, None], bias)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_around_function_transforms(transform):
    q, k, v = tensors(grad=False)
    bias = BIASES["tensor"]().detach()
    function = compiled(TRANSFORMS[transform](lambda *x: attention(*x).float().sum()))
    dq, dk, dv, dbias = function(q, k, v, bias)
    results = {"dq": dq.view_as(q), "dk": dk.view_as(k), "dv": dv.view_as(v)}
    results["dbias"] = dbias.view(-1, *bias.shape).sum(0)
    oracle.assert_accurate(results, q, k, v, bias.requires_grad_(), torch.ones_like(q))


NEW_LENGTHS = [[60, 140], [200], [30, 20, 150], [19] * 10 + [10], [100, 100]]


def test_new_document_lengths_give_a_graph_the_same_sizes():
    """torch.compile records a CUDA graph for each set of sizes. Here the meta device stands in."""
    seen = set()

    def backend(graph, _):
        def run(*inputs):
            seen.add(tuple(getattr(x, "shape", x) for x in inputs))
            return graph(*inputs)

        return run

    function, inputs = compiled(attention, backend), tensors(batch=1, rows=200, device="meta")
    for lengths in NEW_LENGTHS:
        mask = fmha.BlockDiagonalMask.from_seqlens(lengths, device="meta").make_causal()
        function(*inputs, mask)
        function(
            *inputs,
            fmha.BlockDiagonalMask.from_seqlens(lengths, device="cpu").make_causal().to("meta"),
        )
    assert len(seen) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("is_lent", [False, True])
def test_compiled_cuda_graphs_follow_new_lengths(is_lent, monkeypatch):
    from torch._inductor.cudagraph_trees import CUDAGraphNode

    recorded, record = [], CUDAGraphNode._record
    monkeypatch.setattr(CUDAGraphNode, "_record", lambda *x: recorded.append(1) or record(*x))
    function = compiled(attention, "inductor", mode="reduce-overhead")
    for lengths in NEW_LENGTHS * 2:
        mask = packed(lengths)
        if is_lent:
            assert mask.q_seqinfo.seqstart.tolist() == mask.q_seqinfo.seqstart_py
        torch.compiler.cudagraph_mark_step_begin()
        check(function, *tensors(batch=1, rows=200), mask)
    assert is_lent or len(recorded) == 2  # The forward and the backward.
