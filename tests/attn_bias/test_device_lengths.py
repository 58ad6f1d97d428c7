"""Masks from `from_cu_seqlens`: the caller's tensors, a stated bound, and rows to spare."""

import copy
import io
import itertools

import cases
import numpy as np
import oracle
import pytest
import torch
from cases import DEVICE, qkv
from framework import ApplyFwOp
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_map

import fmha
from fmha import attn_bias as ab
from fmha._ops.xformers.rebuild import rebuild_bias
from fmha.attn_bias._lowering import lower

attention = fmha.memory_efficient_attention
PORTABLE = (fmha.portable.FwOp, fmha.portable.BwOp)
CLASSES = {
    "packed": ab.BlockDiagonalCausalFromBottomRightMask,
    "padded": ab.BlockDiagonalCausalWithOffsetPaddedKeysMask,
    "gappy": ab.BlockDiagonalCausalWithOffsetGappyKeysMask,
    "paged": ab.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask,
    "paged gappy": ab.PagedBlockDiagonalCausalWithOffsetGappyKeysMask,
}
every_kind = pytest.mark.parametrize("kind", CLASSES)
QUERIES, KEYS, SLOT, PAGE, BOUND = 20, 96, 32, 16, 12
TABLE = [[4, 0], [2, 5], [1, 3]]
# The queries, the keys, and where gappy keys begin within a slot.
BEFORE = [5, 0, 9], [7, 3, 20], [2, 0, 5]
AFTER = [1, 12, 4], [25, 14, 4], [6, 9, 0]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def running(lengths):
    return [0, *itertools.accumulate(lengths)]


def listed_arguments(kind, lengths):
    """Those of `from_seqlens`."""
    queries, keys, offsets = lengths
    starts = [*(s * SLOT + x for s, x in enumerate(offsets)), KEYS]
    return {
        "packed": [queries, keys],
        "padded": [queries, SLOT, keys],
        "gappy": [queries, starts, keys],
        "paged": [queries, keys, TABLE, PAGE],
        "paged gappy": [queries, offsets, keys, TABLE, PAGE],
    }[kind]


def ints(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def arguments(kind, lengths=BEFORE, device=DEVICE):
    """Those of `from_cu_seqlens`."""
    given = listed_arguments(kind, lengths)
    summed = 2 if kind == "packed" else 1
    given[:summed] = map(running, given[:summed])
    return [ints(x, device) if isinstance(x, list) else x for x in given]


def build(kind, given=None, bound=BOUND):
    return CLASSES[kind].from_cu_seqlens(*given or arguments(kind), max_seqlen_q=bound)


def overwrite(given, kind, lengths):
    for old, new in zip(given, arguments(kind, lengths), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)


def dense(kind, lengths=BEFORE):
    """The same rule by way of `from_seqlens`, as a boolean tensor with the spare rows hidden."""
    given = [ints(x) if x is TABLE else x for x in listed_arguments(kind, lengths)]
    shape = sum(lengths[0]), sum(lengths[1]) if kind == "packed" else KEYS
    visible = CLASSES[kind].from_seqlens(*given, device=DEVICE).materialize(shape) == 0
    return torch.nn.functional.pad(visible, (0, KEYS - shape[1], 0, QUERIES - shape[0])).to(DEVICE)


def judge(out, inputs, kind, lengths=BEFORE):
    oracle.assert_accurate({"out": out}, *inputs, dense(kind, lengths))


def reloaded(save, load, value):
    save(value, file := io.BytesIO())
    file.seek(0)
    return load(file)


def layout_of(mask, device=DEVICE):
    return lower(mask, *(torch.empty(1, n, 8, device=device) for n in (QUERIES, KEYS))).layout


@every_kind
def test_it_is_the_mask_of_from_seqlens(kind):
    mask = build(kind, given := arguments(kind))
    assert type(mask) is CLASSES[kind] and mask.q_seqinfo.seqstart is given[0]
    assert (mask.q_seqinfo.max_seqlen, mask.q_seqinfo.seqstart_py) == (BOUND, running(BEFORE[0]))
    assert [end - start for start, end in mask.k_seqinfo.intervals()] == BEFORE[1]
    assert torch.equal(mask.materialize((QUERIES, KEYS), device=DEVICE) == 0, dense(kind))


@every_kind
@cases.every_op
def test_spare_rows_give_zeros(op, kind):
    q, k, v, mask = cases.Masked(build(kind), 1, QUERIES, KEYS).inputs(heads=(1,))
    cases.require((op[0], None), q, k, v, mask)
    junk = q.index_fill(1, torch.arange(14, QUERIES, device=DEVICE), torch.nan)
    out, lse = fmha.memory_efficient_attention_forward_requires_grad(junk, k, v, mask, op=op[0])
    oracle.assert_accurate({"out": out, "lse": lse}, q, k, v, mask)
    assert not out[:, sum(BEFORE[0]) :].any()


@pytest.mark.parametrize("shared", [False, True])
@cases.every_op
def test_packed_training_leaves_spare_rows_out(op, shared):
    q_starts, k_starts = arguments("packed")
    mask = ab.BlockDiagonalMask.from_cu_seqlens(
        q_starts, None if shared else k_starts, max_seqlen_q=BOUND, max_seqlen_k=20
    ).make_causal_from_bottomright()
    inputs = cases.Masked(mask, 1, QUERIES, QUERIES if shared else KEYS).inputs(heads=(1,))
    results = cases.check(op, *inputs)
    assert not results["dq"][:, 14:].any() and not results["dv"][:, 14 if shared else 30 :].any()


@every_kind
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_it_follows_its_tensors(kind, dtype):
    with torch.inference_mode():
        given = [x.to(dtype) if isinstance(x, torch.Tensor) else x for x in arguments(kind)]
        mask, inputs = build(kind, given, np.int64(BOUND)), qkv(1, QUERIES, KEYS)
        for lengths in BEFORE, AFTER:
            overwrite(given, kind, lengths)
            out = attention(*inputs, mask)
            assert layout_of(mask).max_q == BOUND
            assert torch.equal(out, attention(*inputs, build(kind, arguments(kind, lengths))))


@pytest.mark.parametrize("kind", ["padded", "gappy"])
def test_a_paged_mask_follows_the_tensors_of_its_source(kind):
    given, paged = arguments(kind), {"padded": "paged", "gappy": "paged gappy"}[kind]
    rest = (SLOT,) * (kind == "gappy")
    mask = build(kind, given).make_paged(ints(TABLE), PAGE, *rest, CLASSES[paged].__base__)
    overwrite(given, kind, AFTER)
    inputs = qkv(1, QUERIES, KEYS)
    judge(attention(*inputs, mask), inputs, paged, AFTER)
    assert torch.equal(mask.materialize((QUERIES, KEYS), device=DEVICE) == 0, dense(paged, AFTER))


COPIES = {
    "tree": lambda mask: tree_map(torch.clone, mask),
    "file": lambda mask: reloaded(torch.save, torch.load, mask),
    "deep": copy.deepcopy,
    "moved": lambda mask: mask.to("cpu").to(DEVICE),
}


@every_kind
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_keeps_the_bound(kind, how):
    mask, inputs = COPIES[how](build(kind)), qkv(1, QUERIES, KEYS)
    assert layout_of(mask).max_q == layout_of(mask.to("meta"), "meta").max_q == BOUND
    judge(attention(*inputs, mask), inputs, kind)


def test_the_keys_bound_reaches_the_layout():
    starts, mask = arguments("packed"), ab.BlockDiagonalMask.from_cu_seqlens
    assert layout_of(mask(*starts, max_seqlen_q=9, max_seqlen_k=21))[4:6] == (9, 21)
    assert layout_of(mask(*starts, max_seqlen_q=2**40))[4:6] == (QUERIES, KEYS)
    own = layout_of(mask(starts[0], max_seqlen_q=11))
    assert own[4:6] == (11, 11) and own.k_start is own.q_start
    gappy = CLASSES["gappy"].from_cu_seqlens(*arguments("gappy"), max_seqlen_q=9, max_seqlen_k=21)
    gappy.q_seqinfo.max_seqlen = 10
    assert layout_of(gappy)[4:6] == (10, 21)


def derived_masks(kind, given, table):
    mask = build(kind, given)
    masks = [mask, mask.with_window(3, None), mask.to(table.device), copy.deepcopy(mask)]
    if kind == "packed":
        masks += [mask.make_causal(), mask.make_local_attention_from_bottomright(2)]
        masks += [ab.BlockDiagonalMask(mask.q_seqinfo, mask.k_seqinfo).make_local_attention(2)]
    elif kind == "padded":
        masks += [mask.make_local_attention(2, 1), mask.make_paged(table, PAGE, CLASSES["paged"])]
    elif kind == "gappy":
        masks += [mask.make_paged(table, PAGE, SLOT, CLASSES["paged gappy"])]
    else:
        masks += [mask.with_shared_prefix(PAGE)]
    return masks


@every_kind
def test_the_host_asks_for_no_value(kind, monkeypatch):
    given, table = arguments(kind, device="meta"), ints(TABLE, "meta")
    monkeypatch.setattr(ab._positions, "read", lambda _: pytest.fail("it read a tensor"))
    for mask in derived_masks(kind, given, table):
        assert layout_of(mask, "meta").max_q == mask.q_seqinfo.max_seqlen == BOUND


@pytest.mark.gpu
@every_kind
def test_nothing_waits_for_the_gpu(kind):
    given, table, inputs = arguments(kind), ints(TABLE), qkv(1, QUERIES, KEYS)
    for mode in "default", "error":  # The first round compiles the kernels.
        torch.cuda.set_sync_debug_mode(mode)
        try:
            outs = [attention(*inputs, mask) for mask in derived_masks(kind, given, table)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    judge(outs[0], inputs, kind)


@pytest.mark.gpu
@every_kind
@pytest.mark.parametrize("inside", [False, True])
def test_a_graph_follows_the_tensors(kind, inside):
    given, inputs, graph = arguments(kind), qkv(1, QUERIES, KEYS), torch.cuda.CUDAGraph()
    attention(*inputs, mask := build(kind, given))
    with torch.cuda.graph(graph):
        out = attention(*inputs, build(kind, given) if inside else mask)
    for lengths in AFTER, BEFORE:
        overwrite(given, kind, lengths)
        graph.replay()
        judge(out, inputs, kind, lengths)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_bound_decides_whether_a_call_is_decoding(compiled):
    """There are too many rows for a step of decoding, were they one sequence's."""
    starts = torch.arange(41, dtype=torch.int32, device=DEVICE)
    inputs, lengths = qkv(1, 40, 40 * PAGE, head=64, dtype=torch.float16), starts[1:] % PAGE

    def step(bound):
        mask = CLASSES["padded"].from_cu_seqlens(starts, PAGE, lengths, max_seqlen_q=bound)
        return attention(*inputs, mask)

    step = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    with fmha.record(target="sm90") as record:
        step(1), step(40)
    few, many = (x.decision.forward for x in record)
    assert few is fmha.decoder.FwOp and many is not few


@every_kind
@pytest.mark.parametrize("inside", [False, True])
def test_new_lengths_do_not_recompile(kind, inside):
    counter, inputs = CompileCounterWithBackend("eager"), qkv(1, QUERIES, KEYS)

    @torch.compile(backend=counter, fullgraph=True)
    def step(given):
        mask = build(kind, given) if inside else given
        mask = mask.with_shared_prefix(PAGE) if "paged" in kind else mask
        return attention(*inputs, mask.with_window(KEYS, 3).to(DEVICE))

    given = arguments(kind)
    first = given if inside else build(kind, given)
    judge(step(first), inputs, kind)
    overwrite(given, kind, AFTER)
    repr(first)  # Which reads the lengths.
    judge(step(first), inputs, kind, AFTER)
    judge(step(arguments(kind) if inside else build(kind, bound=9)), inputs, kind)
    assert counter.frame_count == 1


def test_compiled_training_takes_any_documents():
    counter = CompileCounterWithBackend("aot_eager")

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def step(q, k, v, starts, bound):
        mask = ab.BlockDiagonalMask.from_cu_seqlens(starts, max_seqlen_q=bound)
        return attention(q, k, v, mask.make_causal())

    compilations = []
    for lengths in [5, 9, 2], [3, 0, 4, 11, 1]:
        inputs = [x.requires_grad_() for x in qkv(1, QUERIES, QUERIES)]
        starts = ints(running(lengths))
        out = step(*inputs, starts, max(lengths))
        grads = torch.autograd.grad(out, inputs, grad_out := torch.randn_like(out))
        results = dict(zip(["out", "dq", "dk", "dv"], [out, *grads], strict=True))
        mask = ab.BlockDiagonalCausalMask.from_cu_seqlens(starts, max_seqlen_q=QUERIES)
        oracle.assert_accurate(results, *inputs, mask, grad_out)
        compilations.append(counter.frame_count)
    assert compilations[0] == compilations[1]


class Attention(torch.nn.Module):
    def forward(self, q, k, v, mask):
        return attention(q, k, v, mask)


@pytest.mark.parametrize(("kind", "strict"), [("packed", True), ("paged gappy", False)])
def test_a_saved_program_takes_other_lengths(kind, strict):
    inputs = qkv(1, QUERIES, KEYS)
    first, second = (build(kind, arguments(kind, x)).with_window(KEYS, 0) for x in (BEFORE, AFTER))
    program = torch.export.export(Attention(), (*inputs, first), strict=strict)
    program = reloaded(torch.export.save, torch.export.load, program)
    for each in program, program.run_decompositions(fmha.decompositions()):
        judge(each.module()(*inputs, second), inputs, kind, AFTER)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_cpu_refuses_a_length_above_its_bound(compiled):
    def step(starts, bounds):
        mask = ab.BlockDiagonalMask.from_cu_seqlens(*starts, **bounds)
        return attention(*inputs, mask)

    step = torch.compile(step, backend="eager", fullgraph=True) if compiled else step
    inputs, starts = [x.cpu() for x in qkv(1, QUERIES, KEYS)], arguments("packed", device="cpu")
    bounds = {"max_seqlen_q": 9, "max_seqlen_k": 20}
    step(starts, bounds)
    for side, index, value, message in [
        (0, 3, 15, "sequence 2 10 queries, but max_seqlen_q is 9"),
        (1, 3, 31, "sequence 2 21 keys, but max_seqlen_k is 20"),
        (0, 0, 2, "cu_seqlens_q starts at 2"),
        (0, 3, 21, "rows 5:21, but query has 20; cu_seqlens_q must rise"),
    ]:
        changed = [x.clone() for x in starts]
        changed[side][index] = value
        with pytest.raises(ValueError, match=message):
            step(changed, bounds)


@pytest.mark.parametrize(
    ("kind", "index", "value", "message"),
    [
        ("packed", 0, [0, 5], "cu_seqlens_q is a list; it must be an int32 tensor"),
        ("packed", 0, torch.zeros(4), "cu_seqlens_q is torch.float32; it must hold integers"),
        ("packed", 0, ints([0]), r"cu_seqlens_q is \[1\]; it must be \[sequences \+ 1\]"),
        ("packed", 1, ints([0, 1]), r"cu_seqlens_k is \[2\]; it must be \[4\]"),
        ("padded", 1, -1, "kv_padding is -1"),
        ("padded", 1, 2**30, "reach row 3221225472"),
        ("padded", 2, ints([[1, 2, 3]]), r"kv_seqlen is \[1, 3\]; it must be \[3\]"),
        ("gappy", 1, ints([0, 1, 2]), r"kv_seqstarts is \[3\]; it must be \[4\]"),
        ("paged", 2, ints([[0]]), "block_tables has 1 rows for 3 sequences"),
        ("paged", 3, 0, "page_size is 0"),
        ("paged gappy", 1, ints([0, 1, 2, 3]), r"kv_seqstarts is \[4\]; it must be \[3\]"),
    ],
)
def test_a_bad_argument_is_named(kind, index, value, message):
    given = arguments(kind)
    given[index] = value
    with pytest.raises(ValueError, match=message):
        build(kind, given)


@pytest.mark.parametrize("bound", [-1, 2.5, None, ints(3, "meta")], ids=repr)
def test_a_bad_bound_is_named(bound):
    with pytest.raises(ValueError, match="max_seqlen_q is"):
        build("paged", bound=bound)


def test_a_class_that_needs_a_window_says_what_to_call():
    for kind, cls in [
        ("packed", ab.BlockDiagonalCausalLocalAttentionMask),
        ("packed", ab.BlockDiagonalCausalLocalAttentionFromBottomRightMask),
        ("padded", ab.BlockDiagonalCausalLocalAttentionPaddedKeysMask),
        ("padded", ab.BlockDiagonalLocalAttentionPaddedKeysMask),
    ]:
        with pytest.raises(TypeError, match=r"needs a window.*with_window"):
            cls.from_cu_seqlens(*arguments(kind), max_seqlen_q=BOUND)


@every_kind
def test_a_step_may_have_no_queries(kind):
    mask = build(kind, arguments(kind, ([0, 0, 0], *BEFORE[1:])), 0)
    assert not attention(*qkv(1, QUERIES, KEYS), mask).any()


def test_the_tables_may_address_more_than_int32_counts():
    table = torch.zeros(3, 2**10, dtype=torch.int32, device="meta")
    mask = build("paged", [*arguments("paged", device="meta")[:2], table, 2**20])
    q, k = (torch.empty(1, n, 8, device="meta") for n in (QUERIES, 2**20))
    assert lower(mask, q, k).layout.max_k == 2**30


@every_kind
def test_a_chunk_under_alibi_leaves_spare_rows_out(kind):
    inputs, slopes = qkv(1, QUERIES, KEYS), torch.rand(2, device=DEVICE)
    mask = CLASSES[kind].__base__.from_cu_seqlens(*arguments(kind), max_seqlen_q=BOUND)
    given = [ints(x) if x is TABLE else x for x in listed_arguments(kind, BEFORE)]
    listed = CLASSES[kind].__base__.from_seqlens(*given, device=DEVICE)
    rows = 14, *[30 if kind == "packed" else KEYS] * 2
    options = {"alibi_slopes": slopes, "keys_after": 3, "op": PORTABLE}
    out, lse = fmha.memory_efficient_attention_partial(*inputs, mask, **options)
    owned = (x[:, :n] for x, n in zip(inputs, rows, strict=True))
    expected = fmha.memory_efficient_attention_partial(*owned, listed, **options)
    torch.testing.assert_close((out[:, :14], lse[..., :14]), expected)
    assert not out[:, 14:].any() and lse[..., 14:].isneginf().all()


def test_split_leaves_spare_rows_out():
    mask = ab.BlockDiagonalMask.from_cu_seqlens(arguments("packed")[0], max_seqlen_q=BOUND)
    assert [x.shape[1] for x in mask.split(torch.zeros(1, QUERIES))] == BEFORE[0]


@every_kind
def test_it_is_rebuilt_for_an_op_that_reads_its_inputs(kind):
    inputs = qkv(1, QUERIES, KEYS)
    rebuilt = rebuild_bias(lower(build(kind), *inputs[:2]), 4, KEYS, inputs[0].shape[1])
    assert type(rebuilt) is CLASSES[kind] and layout_of(rebuilt).max_q == BOUND
    judge(attention(*inputs, rebuilt), inputs, kind)


@pytest.mark.parametrize("compiled", [False, True])
def test_an_op_that_goes_by_the_class_refuses_it(compiled):
    def step(mask):
        return attention(*inputs, mask, op=(ApplyFwOp, None))

    step = torch.compile(step, backend="eager", fullgraph=True) if compiled else step
    inputs, cls = qkv(1, 8, 8), ab.BlockDiagonalCausalMask
    step(cls.from_seqlens([3, 5], device=DEVICE))  # Its plan must not serve the next call.
    with pytest.raises(ValueError, match="is from from_cu_seqlens"):
        step(cls.from_cu_seqlens(ints([0, 2, 7]), max_seqlen_q=5))
